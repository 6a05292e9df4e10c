"""Where stages may meet, what crosses there, and sums over every range between two such cuts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from whale.errors import InputError
from whale.ir.structure import Structure
from whale.planner.folding import Folding

_WINDOWS = 96  # in a longer graph, the narrowest cut in each of this many windows is a candidate
_MOST_SEGMENTS = 192  # and so is the start of each segment, up to this many


def candidate_cuts(structure: Structure, stages: int) -> np.ndarray:
    crossing, count = structure.crossing_bytes, len(structure.units)
    windows = np.array_split(np.arange(1, count), max(1, min(count - 1, max(_WINDOWS, 2 * stages))))
    segments = structure.segments[:: -(-len(structure.segments) // max(_MOST_SEGMENTS, stages))]
    cuts = {*segments, *(window[np.argmin(crossing[window])] for window in windows if len(window))}
    return np.array([*sorted(cut for cut in cuts if np.isfinite(crossing[cut])), count])


def cuts_for_layers(structure: Structure, layers: Sequence[int]) -> np.ndarray:
    """The cuts that give each stage so many of the model's repeated blocks."""
    repeat = max(structure.repeats, key=lambda found: found.count * found.length, default=None)
    if repeat is None or repeat.count != sum(layers):
        found = f"{repeat.count}, from {structure.units[repeat.start].name}" if repeat else "none"
        raise InputError(
            f"layers adds up to {sum(layers)} repeated blocks, but the model has {found}. Make them agree."
        )
    cuts = np.array([0, *(repeat.start + repeat.length * np.cumsum(layers[:-1], dtype=int)), len(structure.units)])
    if np.any(np.diff(cuts) <= 0):
        raise InputError("layers leaves a stage with nothing to do. Give it at least one block.")
    return cuts


class Cuts:
    """Cuts are numbered from 0, the model's start, to its end. A piece is what lies between one and the next."""

    def __init__(self, folding: Folding, units: np.ndarray, host_ops: frozenset[int]) -> None:
        self.folding, self.units, self.count = folding, units, len(units)
        structure = folding.structure
        self._piece_of_unit = np.repeat(np.arange(self.count - 1), np.diff(units))
        self._counts = np.zeros((self.count, len(folding.copies)))
        np.add.at(self._counts, (self._piece_of_unit + 1, folding.position), 1)
        self._counts = self._counts.cumsum(axis=0)
        self.weighted = np.cumsum([0, *(bool(unit.weight_splits) for unit in structure.units)])[units]
        # For each cut, the first piece that reads a result of the piece before the cut.
        self.first_reader = np.full(self.count, self.count)
        self.first_reader[0] = 0
        self.reads: list[tuple[int, int]] = []  # an op and the position of an input that may cross a cut
        self.numbers: dict[tuple[int, int], int] = {}  # their places in that list, by the op that stands in
        self.most_crossing = 0
        self._crossings = self._find_crossings(host_ops)
        self.band = cache(lambda width: Band(self, width))

    def _find_crossings(self, host_ops: frozenset[int]) -> np.ndarray:
        """Rows of: the cut, the reader's piece, its place in `reads`, and whether it is the first after the cut."""
        graph, numbers, found = self.folding.structure.graph, self.numbers, [np.zeros((4, 0), dtype=int)]
        piece = self._piece_of_unit[self.folding.structure.unit_of_op].tolist()
        for tensor, readers in graph.consumers.items() if self.count > 2 else ():
            maker = graph.producer.get(tensor)
            if maker is None or piece[readers[-1]] == piece[maker] or maker in host_ops:
                continue
            reached = made = piece[maker]
            for reader in (op for op in readers if piece[op] > made and op not in host_ops):
                read = (reader, graph.ops[reader].inputs.index(tensor))
                number = numbers.setdefault((self.folding.twin(reader), read[1]), len(numbers))
                self.reads[number:number] = [read] * (number == len(self.reads))
                cuts = np.arange(made + 1, piece[reader] + 1)
                found.append(np.stack(np.broadcast_arrays(cuts, piece[reader], number, cuts > reached)))
                self.first_reader[made + 1] = min(self.first_reader[made + 1], piece[reader])
                reached = piece[reader]
        crossings = np.concatenate(found, axis=1)
        distinct = np.unique(crossings[0] * len(self.reads) + crossings[2]) // max(len(self.reads), 1)
        self.most_crossing = int(np.bincount(distinct).max(initial=0))
        return crossings

    def before(self, column: np.ndarray) -> np.ndarray:
        """The sum of a table's column up to each cut."""
        return self._counts @ column

    def most_by_piece(self, column: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(column[self.folding.position], self.units[:-1])


class Band:
    """Every range of up to `width` pieces. An array over it is indexed by the length less one, then the first cut."""

    def __init__(self, cuts: Cuts, width: int) -> None:
        self.cuts, self.width = cuts, width
        self.first, lengths = np.arange(cuts.count), np.arange(1, width + 1)[:, None]
        self.valid = self.first + lengths < cuts.count
        self.last = np.minimum(self.first + lengths, cuts.count - 1)
        self._arriving = np.where(self.first >= lengths, (lengths - 1) * cuts.count + self.first - lengths, -1)

    @cached_property
    def is_linked(self) -> np.ndarray:
        """Whether a range reads from the piece before it, and so must wait for the previous stage."""
        return self.last > self.cuts.first_reader

    @cached_property
    def has_weights(self) -> np.ndarray:
        return self.cuts.weighted[self.last] > self.cuts.weighted

    def by_end(self, values: np.ndarray) -> np.ndarray:
        """Index by a range's last cut instead. The very last cell is no range, and must be infinite."""
        return values.ravel()[self._arriving]

    def sum(self, column: np.ndarray) -> np.ndarray:
        before = self.cuts.before(column)
        return before[self.last] - before

    def most(self, column: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(self.cuts.most_by_piece(column)[self.last - 1])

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

    def crossing(self, first: np.ndarray, every: np.ndarray) -> np.ndarray:
        """Sum amounts by `Cuts.reads`: `every` for each read across a range's start, and `first` for each tensor."""
        cut, piece, read, is_first = self._crossings
        amounts = every[read] + first[read] * is_first
        cells = np.bincount((piece - cut) * self.cuts.count + cut, amounts, self.last.size)
        return cells.reshape(self.last.shape).cumsum(axis=0)

    @cached_property
    def _crossings(self) -> np.ndarray:
        found = self.cuts._crossings
        return found[:, found[1] - found[0] < self.width]

    def holds_without_owning(self, users: Sequence[int]) -> np.ndarray:
        """Whether a range has a user of a weight, but not its first."""
        seen = np.searchsorted(users, self.cuts.units)
        return (seen[self.last] > seen) & (seen > 0)
