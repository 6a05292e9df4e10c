"""The two instructions that a plan lowers to: compute an op on shards, and move a tensor to another placement."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from whale.ir.graph import Op
from whale.ir.layout import PARTIAL, REPLICATED, Layout, Placement, summed

HOST = -1  # the stage number of the host, a mesh of one device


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
    """A bridge: an all-reduce, or a route of pieces (all-gather, all-to-all, reduce-scatter, slice or transfer)."""

    tensor: int
    source: Home
    target: Home

    @property
    def is_all_reduce(self) -> bool:
        return any(
            a == PARTIAL and b == REPLICATED for a, b in zip(self.source.layout, self.target.layout, strict=True)
        )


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
    """Return the moves from one home to another. Partial sums are added up before they leave their stage."""
    if source.stage == target.stage:
        pairs = zip(source.layout, target.layout, strict=True)
        layout = tuple(REPLICATED if (a, b) == (PARTIAL, REPLICATED) else a for a, b in pairs)
    else:
        layout = summed(source.layout)
    middle = source._replace(layout=layout)
    return [Move(tensor, a, b) for a, b in ((source, middle), (middle, target)) if a != b]
