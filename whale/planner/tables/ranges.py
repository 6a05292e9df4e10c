"""Sums of a table's columns over ranges of units: over all that the stage DP may choose, or over one plan's."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from whale.planner.tables.cuts import Crossings, Cuts

Path = tuple[int, ...]  # the number of each stage's first cut, and then the end's


class _Ranges:
    def __init__(self, cuts: Cuts, first: np.ndarray, last: np.ndarray) -> None:
        self.cuts, self.first, self.last = cuts, first, last

    @cached_property
    def is_linked(self) -> np.ndarray:
        """Whether a range reads from the piece before it, and so must wait for the previous stage."""
        return self.last > self.cuts.first_reader[self.first]

    def sum(self, column: np.ndarray) -> np.ndarray:
        before = self.cuts.counts @ column
        return before[self.last] - before[self.first]

    def sum_of_first(self, column: np.ndarray, blocks: int | np.ndarray) -> np.ndarray:
        """The sum over so many of each range's first blocks, which are those that `recompute_blocks` names."""
        folding, starts = self.cuts.folding, self.cuts.units[self.first]
        stops, until = folding.recomputed_until
        last = np.minimum(np.searchsorted(stops, starts, side="right") + blocks - 1, len(stops) - 1)
        before = np.concatenate([[0], np.cumsum(column[folding.position])])
        return before[np.minimum(until[last], self.cuts.units[self.last])] - before[starts]

    def holds_without_owning(self, users: Sequence[int]) -> np.ndarray:
        """Whether a range has a user of a weight, but not its first."""
        seen = np.searchsorted(users, self.cuts.units)
        return (seen[self.last] > seen[self.first]) & (seen[self.first] > 0)


class Spans(_Ranges):
    """The stages of one path. It has the methods of a `Band`, and its arrays are by stage."""

    def __init__(self, cuts: Cuts, path: Path, nodes: tuple[int, ...] = ()) -> None:
        """Under interleaving, `nodes` has each stage's first node."""
        super().__init__(cuts, np.array(path[:-1]), np.array(path[1:]))
        self._nodes = np.array(nodes or range(len(path) - 1))
        self.starts = tuple(cuts.units[self.first].tolist())
        self.counts = cuts.counts[self.last] - cuts.counts[self.first]
        self.is_chain = bool(self.is_linked.all())

    def sum(self, column: np.ndarray) -> np.ndarray:
        return self.counts @ column

    def most(self, column: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(column[self.cuts.folding.position], self.starts)

    def most_by_segment(self, column: np.ndarray) -> np.ndarray:
        edges, firsts = self._segments
        return np.maximum.reduceat(np.add.reduceat(column[self.cuts.folding.position], edges), firsts)

    @cached_property
    def _segments(self) -> tuple[np.ndarray, np.ndarray]:
        edges = np.union1d(self.starts, self.cuts.folding.structure.segments)
        return edges, np.searchsorted(edges, self.starts)

    def crossing(self, first: np.ndarray, every: np.ndarray, further: float) -> np.ndarray:
        from_before, from_further, all_reads = self._reads
        return (from_before + further * from_further) @ first + all_reads @ every

    @cached_property
    def _reads(self) -> np.ndarray:
        """For each stage and read: how often it is the first of a tensor from the stage before, or of one from further
        back, and how often it enters."""
        cut, read, reader, maker, is_first = self.cuts.crossings
        stage, source = (np.asarray(np.searchsorted(self.last, piece, side="right")) for piece in (reader, maker))
        enters = self.first[stage] == cut
        # A transfer from an earlier turn on the same node may be much faster, and so counts for nothing.
        is_further = (source < stage - 1) & (self._nodes[source] != self._nodes[stage])
        found = np.zeros((3, len(self.first), len(self.cuts.reads)))
        for counts, amounts in zip(
            found, (is_first & (source == stage - 1), is_first & is_further, enters), strict=True
        ):
            np.add.at(counts, (stage[enters], read[enters]), amounts[enters])
        return found


class Band(_Ranges):
    """Every range of up to `width` pieces. An array over it is indexed by the length less one, then the first cut."""

    def __init__(self, cuts: Cuts, width: int) -> None:
        first, lengths = np.arange(cuts.count), np.arange(1, width + 1)[:, None]
        super().__init__(cuts, first, np.minimum(first + lengths, cuts.count - 1))
        self.valid = first + lengths < cuts.count
        self._arriving = np.where(first >= lengths, (lengths - 1) * cuts.count + first - lengths, -1)
        is_near = cuts.crossings.reader - cuts.crossings.cut < width
        self._crossings = Crossings(*(part[is_near] for part in cuts.crossings))

    @cached_property
    def has_weights(self) -> np.ndarray:
        return self.cuts.weighted[self.last] > self.cuts.weighted

    def by_end(self, values: np.ndarray) -> np.ndarray:
        """Index by a range's last cut instead. The very last cell is no range, and must be infinite."""
        return values.ravel()[self._arriving]

    def most(self, column: np.ndarray) -> np.ndarray:
        by_piece = np.maximum.reduceat(column[self.cuts.folding.position], self.cuts.units[:-1])
        return np.maximum.accumulate(by_piece[self.last - 1])

    def most_by_segment(self, column: np.ndarray) -> np.ndarray:
        """The largest sum over what a range holds of one segment."""
        units, folding = self.cuts.units, self.cuts.folding
        if not column.any():
            return np.zeros(self.last.shape)
        before = np.concatenate([[0], np.cumsum(column[folding.position])])
        segments = np.array([*folding.structure.segments, units[-1]])
        edges = np.union1d(units, segments)
        inside = np.maximum.reduceat(np.diff(before[edges]), np.searchsorted(edges, units[:-1]))[self.last - 1]
        start = units[self.last - 1]  # of the last piece, whose segment may have begun in an earlier one
        number = np.searchsorted(segments, start, side="right")
        run = before[np.minimum(segments[number], units[self.last])] - before[np.maximum(segments[number - 1], units)]
        return np.maximum.accumulate(np.maximum(inside, run))

    def crossing(self, first: np.ndarray, every: np.ndarray, further: float) -> np.ndarray:
        """Add up what enters each range: `every` for each read, and `first` once a tensor. Both are by `Cuts.reads`.

        A tensor that may come from before the previous stage pays the part `further` of `first`.
        """
        cut, read, reader, maker, is_first = self._crossings
        amounts = every[read] + is_first * first[read] * np.where(maker == cut - 1, 1, further)
        cells = np.bincount((reader - cut) * self.cuts.count + cut, amounts, self.last.size)
        return cells.reshape(self.last.shape).cumsum(axis=0)


Ranges = Band | Spans
