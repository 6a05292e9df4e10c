"""The two instructions that a plan lowers to: compute an op on shards, and move a tensor to another placement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from whale.ir.graph import Op
from whale.ir.layout import PARTIAL, REPLICATED, Layout, Placement, summed

HOST = -1  # the stage number of the host, a mesh of one device
POSITIONS = -2  # stands for the factor in a split that each operand's placement describes by itself

MoveKind = Literal["all_reduce", "reduce_scatter", "all_to_all", "all_gather", "slice", "send"]
# What each kind does to the placement on an axis, from the cheapest for a bridge to begin with.
_CHANGES: dict[tuple[str, str], MoveKind] = {
    ("partial", "replicated"): "all_reduce",
    ("replicated", "sharded"): "slice",
    ("partial", "sharded"): "reduce_scatter",
    ("sharded", "sharded"): "all_to_all",
    ("sharded", "replicated"): "all_gather",
}


class Home(NamedTuple):
    """Where a tensor is, and in what form."""

    stage: int
    layout: Layout
    row_dim: int | None = None  # the dim of which it holds one micro-batch
    offloaded: bool = False  # each device's shard is in the host's memory


class Split(NamedTuple):
    """What one mesh axis splits in an op."""

    factor: int
    parts: int


class Compute(NamedTuple):
    op: int
    splits: tuple[Split | None, ...]  # by mesh axis
    homes: tuple[Home, ...]  # by operand


class Move(NamedTuple):
    """One step of a bridge: one collective along some axes of a mesh, a local slice, or a send to another stage."""

    tensor: int
    source: Home
    target: Home

    @property
    def axes(self) -> tuple[int, ...]:
        """Those on which the placement changes."""
        return tuple(axis for axis, at in enumerate(self.source.layout) if at != self.target.layout[axis])

    @property
    def kind(self) -> MoveKind:
        if self.source.stage != self.target.stage:
            return "send"
        for before, after in zip(self.source.layout, self.target.layout, strict=True):
            if before != after:
                return _CHANGES[before.kind, after.kind]
        return "slice"

    @property
    def is_transfer(self) -> bool:
        """Whether it goes from one stage of a pipeline to another."""
        return self.source.stage not in (HOST, self.target.stage) and self.target.stage != HOST


Instruction = Compute | Move


@cache
def on_host(axes: int) -> Home:
    return Home(HOST, (REPLICATED,) * axes)


def place(op: Op, stage: int, splits: Sequence[Split | None], row_factor: int | None = None) -> tuple[Home, ...]:
    """Return the home of each operand of an op that runs under `splits`."""
    return _place(op.rule.dims, op.rule.sums, len(op.inputs), stage, tuple(splits), row_factor)


@lru_cache(maxsize=1 << 14)
def _place(
    dims: tuple[tuple[int, ...], ...],
    sums: tuple[int, ...],
    inputs: int,
    stage: int,
    splits: tuple[Split | None, ...],
    row_factor: int | None,
) -> tuple[Home, ...]:
    homes = []
    for position, factors in enumerate(dims):
        layout = []
        for split in splits:
            if split and split.factor in factors:
                layout.append(Placement("sharded", factors.index(split.factor), split.parts))
            elif split and split.factor in sums and position >= inputs:
                layout.append(PARTIAL)
            else:
                layout.append(REPLICATED)
        homes.append(Home(stage, tuple(layout), factors.index(row_factor) if row_factor in factors else None))
    return tuple(homes)


def bridge(tensor: int, source: Home, target: Home) -> list[Move]:
    """Return the moves from one home to another. Partial sums are added up before they leave for another stage."""
    return [Move(tensor, a, b) for a, b in _homes_between(source, target)]


@lru_cache(maxsize=1 << 14)
def _homes_between(source: Home, target: Home) -> tuple[tuple[Home, Home], ...]:
    if source.stage != target.stage:
        homes = [source, source if target.stage == HOST else source._replace(layout=summed(source.layout)), target]
    else:
        pairs = zip(source.layout, target.layout, strict=True)
        layout = tuple(REPLICATED if (a, b) == (PARTIAL, REPLICATED) else a for a, b in pairs)
        homes = [source, source._replace(layout=layout)]
        while layout != target.layout and (layout := _next_layout(layout, target.layout)) != target.layout:
            homes.append(target._replace(layout=layout, offloaded=False))
        homes.append(target)
    return tuple((a, b) for a, b in pairwise(homes) if a != b)


def _next_layout(layout: Layout, target: Layout) -> Layout:
    """Go towards the target with one kind of move.

    Axes that split the same dim nest, the first outermost, so a move can only add or remove the innermost of them.
    Where that rules out the direct way, the shards are gathered and then cut anew.
    """
    dims = {placement for placement in (*layout, *target) if placement.kind == "sharded"}
    for change in _CHANGES:
        after = tuple(b if (a.kind, b.kind) == change else a for a, b in zip(layout, target, strict=True))
        if after != layout and all(_nests(*(_splitting(at, dim) for at in (layout, after, target))) for dim in dims):
            return after
    kept = (_splitting(layout[: axis + 1], at) == _splitting(target[: axis + 1], at) for axis, at in enumerate(layout))
    gathered = tuple(at if keep or at.kind != "sharded" else REPLICATED for at, keep in zip(layout, kept, strict=True))
    return gathered if gathered != layout else summed(layout)


_Splitting = list[tuple[int, Placement]]  # the axes that split one dim


def _splitting(layout: Layout, like: Placement) -> _Splitting:
    """The pieces of runs count as a dim of their own."""
    return [(axis, at) for axis, at in enumerate(layout) if (at.dim, at.run) == (like.dim, like.run)]


def _nests(before: _Splitting, after: _Splitting, target: _Splitting) -> bool:
    """Whether a dim only loses its innermost axes, or only gains those that come next in the target."""
    return before[: len(after)] == after or (after[: len(before)] == before and target[: len(after)] == after)
