"""What a rule sees of an op, what it answers, and the table in which rules are found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from whale.ir.graph import UNKNOWN, WHOLE, Family, Rule, Shape


@dataclass(frozen=True)
class Call:
    """One use of an op, as far as a rule can see it."""

    type: str
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    attrs: Mapping[str, Any]
    constants: Mapping[int, Any]  # by input position, as Python numbers and lists


@dataclass(frozen=True)
class Factors:
    """A rule's answer. Operands left out at the end of `inputs`, or given as `()`, stay whole."""

    family: Family
    inputs: Sequence[Sequence[int]]
    outputs: Sequence[Sequence[int]]
    sums: Iterable[int] = ()
    flops: int = 0


Describe = Callable[[Call], Factors | None]
_TABLE: dict[str, Describe] = {}


def rule(types: str) -> Callable[[Describe], Describe]:
    def register(function: Describe) -> Describe:
        _TABLE.update(dict.fromkeys(types.split(), function))
        return function

    return register


def describe(call: Call) -> tuple[Rule, int]:
    """Return the op's rule and FLOPs. An op that no rule covers stays whole, which is always correct."""
    shapes = [*call.inputs, *call.outputs]
    factors, is_sized = None, not any(UNKNOWN in shape for shape in shapes)
    if call.type in _TABLE and (is_sized or (call.type == "GatherV2" and UNKNOWN not in call.inputs[0])):
        try:
            factors = _TABLE[call.type](call)
        except KeyError:  # an axis or a size that is known only when the op runs
            factors = None
    if factors is None or not is_sized:
        # A lookup keeps its sums, which show that its gradient is a list of rows, however many ids there are.
        sums = tuple(factors.sums) if factors else ()
        return Rule("whole", tuple((WHOLE,) * len(shape) for shape in shapes), sums), 0
    given = [*factors.inputs, *[()] * (len(call.inputs) - len(factors.inputs)), *factors.outputs]
    # A dim of size one is broadcast or trivial, so it carries no factor.
    dims = tuple(
        tuple(named[dim] if named and size > 1 else WHOLE for dim, size in enumerate(shape))
        for named, shape in zip(given, shapes, strict=True)
    )
    return Rule(factors.family, dims, tuple(factors.sums)), factors.flops


def all_but(rank: int, fixed: Iterable[int]) -> list[int]:
    whole = {dim % rank for dim in fixed}
    return [WHOLE if dim in whole else dim for dim in range(rank)]


def listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]


def trailing(shape: Shape, rank: int) -> range:
    return range(rank - len(shape), rank)
