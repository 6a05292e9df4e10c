"""Repeated blocks, found by structure, and the segments that recomputation replays."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import isqrt

import numpy as np

from whale.ir.graph import Graph
from whale.ir.units import Unit

_LONGEST_BLOCK = 400  # units
_AFTER_ATTENTION = 3  # weighted units: its output's projection, and two of a feed-forward part


@dataclass(frozen=True)
class Repeat:
    """`count` equal blocks of `length` units each, from unit `start`."""

    start: int
    length: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.count


def crossing_bytes(graph: Graph, units: Sequence[Unit], unit_of_op: Sequence[int]) -> np.ndarray:
    """For each position, the bytes made before that unit and needed from it on. A loop's state cannot cross at all."""
    change, barred = [0.0] * (len(units) + 2), [0] * (len(units) + 2)
    for tensor, index in graph.producer.items():
        first, last = unit_of_op[index] + 1, unit_of_op[graph.consumers.get(tensor, [index])[-1]] + 1
        if first == last:
            continue
        if graph.tensors[tensor].dtype == "variant":
            barred[first] += 1
            barred[last] -= 1
        else:
            change[first] += graph.tensors[tensor].bytes
            change[last] -= graph.tensors[tensor].bytes
    return np.where(np.cumsum(barred) > 0, np.inf, np.cumsum(change))[:-1]


def find_repeats(
    graph: Graph, units: Sequence[Unit], crossing: np.ndarray, named: Sequence[range] = ()
) -> tuple[Repeat, ...]:
    """Where it can, a repeat starts with one of the `named` blocks."""
    widths = crossing.copy()
    widths[[block.start for block in named]] = -1
    kinds: dict[object, int] = {}
    signature = np.array([kinds.setdefault(_structure(graph, unit, i), len(kinds)) for i, unit in enumerate(units)])
    weighted = np.cumsum([0, *(unit.is_weighted for unit in units)])
    found: list[Repeat] = []
    pending = [(0, len(units))]
    while pending:
        low, high = pending.pop()
        repeat = _longest_repeat(signature, weighted, widths, low, high)
        if repeat:
            found.append(repeat)
            pending += [(low, repeat.start), (repeat.stop, high)]
    return tuple(sorted(found, key=lambda repeat: repeat.start))


def _structure(graph: Graph, unit: Unit, index: int) -> object:
    ops, tensors = graph.ops[unit.ops.start : unit.ops.stop], graph.tensors
    # The tensors' shapes and the gradient's presence decide an op's cost; its own constants do not.
    kinds = tuple([(op.type, op.backward is None, len(op.inputs)) for op in ops])
    described = kinds, *[(tensors[t].shape, tensors[t].dtype) for op in ops for t in op.inputs + op.outputs]
    return described, unit.leader == index, tuple(unit.weight_splits), unit.pin


def _longest_repeat(
    signature: np.ndarray, weighted: np.ndarray, crossing: np.ndarray, low: int, high: int
) -> Repeat | None:
    best, spare = None, 0
    for length in range(1, min((high - low) // 2, _LONGEST_BLOCK) + 1):
        same = signature[low : high - length] == signature[low + length : high]
        edges = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2)
        if not len(edges):
            continue
        first, last = map(int, edges[np.argmax(edges[:, 1] - edges[:, 0])])
        count, rest = divmod(last - first + length, length)
        start = low + first
        covers_more = best is None or count * length > best.count * best.length
        if count > 1 and covers_more and weighted[start + length] > weighted[start]:
            best, spare = Repeat(start, length, count), rest
    if best is None:
        return None
    # Where the run allows several phases, blocks meet where the least crosses.
    shift = int(np.argmin(crossing[best.start + best.length :][: spare + 1]))
    return Repeat(best.start + shift, best.length, best.count)


def named_blocks(units: Sequence[Unit], attending: Sequence[int]) -> tuple[range, ...]:
    """The model's own layers that hold an attention and its feed-forward part, if every attention has one.

    `attending` has the unit of each attention. A block that predicts further tokens belongs to the head.
    """
    paths = [tuple(unit.name.partition("#")[0].split("/")) for unit in units]
    spans: dict[tuple[str, ...], range] = {}
    for index, path in enumerate(paths):
        for depth in range(1, len(path) + 1):
            spans[path[:depth]] = range(spans.get(path[:depth], range(index, index)).start, index + 1)
    weighted = np.cumsum([0, *(unit.is_weighted for unit in units)])
    found: Counter[range] = Counter()
    for at in (at for at in attending if not any(name.startswith("mtp_") for name in paths[at])):
        around = (spans[paths[at][:depth]] for depth in range(len(paths[at]), 0, -1))
        block = next((span for span in around if weighted[span.stop] - weighted[at + 1] >= _AFTER_ATTENTION), None)
        if block is None:
            return ()
        found[block] += 1
    are_apart = all(first.stop <= second.start for first, second in pairwise(found))
    # A decoder's block has two attentions, but a layer that has all of a model's is no block.
    return tuple(found) if are_apart and max(found.values(), default=0) <= min(2, len(found)) else ()


def find_blocks(
    graph: Graph, units: Sequence[Unit], repeats: Sequence[Repeat], attending: Sequence[int]
) -> tuple[range, ...]:
    """The units of each block as people count them, in a model whose layers do not say.

    Where blocks alternate, as with and without a window, a repeat's period has several, and a few may be left over.
    Each starts like the period does, and has an attention with a feed-forward part after it.
    """
    periods = tuple(range(at, at + r.length) for r in repeats for at in range(r.start, r.stop, r.length))
    if not periods or len(attending) <= len(periods):
        return periods
    longest = max(repeats, key=lambda repeat: repeat.length * repeat.count)
    opening, closing = (_structure(graph, units[at], at) for at in (longest.start, longest.stop - 1))

    def like(kind: object, among: range) -> list[int]:
        return [at for at in among if _structure(graph, units[at], at) == kind]

    found = [like(opening, range(before + 1, at + 1)) for before, at in pairwise((-1, *attending))]
    ends = like(closing, range(attending[-1], len(units)))
    if not all(found) or not ends:
        return periods
    starts = [
        next((at for at in options if any(at == units_of.start for units_of in periods)), options[-1])
        for options in found
    ]
    blocks = tuple(range(a, b) for a, b in pairwise((*starts, max(longest.stop, ends[-1] + 1))))
    after = (
        sum(unit.is_weighted for unit in units[at + 1 : block.stop])
        for at, block in zip(attending, blocks, strict=True)
    )
    return blocks if min(after) >= _AFTER_ATTENTION else periods


def find_segments(units: Sequence[Unit], blocks: Sequence[range], crossing: np.ndarray) -> tuple[int, ...]:
    """Return the first unit of each segment: a block, or about the square root of the other leaders."""
    leaders = [index for index, unit in enumerate(units) if unit.is_weighted]
    size = max(1, min(4, isqrt(len(leaders))))
    starts = {at for block in blocks for at in (block.start, block.stop)}
    loose = sorted(set(leaders).difference(*blocks))
    stride = max(size, isqrt(len(loose)))
    for at in range(stride, len(loose), stride):
        starts.add(min(loose[at : at + (stride + 1) // 2], key=lambda index: crossing[index]))
    chosen = [0]
    for start in sorted(starts):
        enough = bisect_left(leaders, start) - bisect_left(leaders, chosen[-1]) >= size
        if start < len(units) and enough and np.isfinite(crossing[start]):
            chosen.append(start)
    return tuple(chosen)
