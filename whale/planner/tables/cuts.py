"""Where stages may meet, and what crosses there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from whale.errors import InputError
from whale.ir.structure import Structure
from whale.planner.tables.folding import Folding

Read = tuple[int, int]  # an op, and the position of one of its inputs
_WINDOWS = 96  # in a longer graph, the narrowest cut in each of this many windows is a candidate
_MOST_SEGMENTS = 192  # and so is the start of each segment, up to this many


def candidate_cuts(structure: Structure, stages: int) -> np.ndarray:
    crossing, count = structure.crossing_bytes, len(structure.units)
    windows = np.array_split(np.arange(1, count), max(1, min(count - 1, max(_WINDOWS, 2 * stages))))
    segments = structure.segments[:: -(-len(structure.segments) // max(_MOST_SEGMENTS, stages))]
    cuts = {*segments, *(window[np.argmin(crossing[window])] for window in windows if len(window))}
    return np.array([*sorted(cut for cut in cuts if np.isfinite(crossing[cut])), count])


def cuts_between_blocks(structure: Structure) -> list[int]:
    """The embedding and the head may each have a stage to themselves."""
    blocks = structure.blocks
    cuts = {0, *(block.start for block in blocks), *(block.stop for block in blocks[-1:]), len(structure.units)}
    return sorted(cut for cut in cuts if np.isfinite(structure.crossing_bytes[cut]))


def starts_for_layers(structure: Structure, layers: Sequence[int]) -> list[int]:
    """The first unit of each stage, if it has so many of the model's blocks."""
    edges = [*(block.start for block in structure.blocks), structure.blocks[-1].stop]
    return [0, *(edges[before] for before in accumulate(layers[:-1]))]


def cuts_for_layers(structure: Structure, layers: Sequence[int]) -> np.ndarray:
    blocks = structure.blocks
    if len(blocks) != sum(layers) or not blocks:
        found = f"{len(blocks)}, from {structure.units[blocks[0].start].name}" if blocks else "none"
        raise InputError(
            f"layers adds up to {sum(layers)} repeated blocks, but the model has {found}. Make them agree."
        )
    cuts = np.array([*starts_for_layers(structure, layers), len(structure.units)])
    if np.any(np.diff(cuts) <= 0):
        raise InputError("layers leaves a stage with nothing to do. Give it at least one block.")
    return cuts


class Crossings(NamedTuple):
    """Parallel arrays, with an element for each read of a tensor across each cut."""

    cut: np.ndarray
    read: np.ndarray  # its place in `Cuts.reads`
    reader: np.ndarray  # pieces
    maker: np.ndarray
    is_first: np.ndarray  # whether no piece between the cut and the reader reads the tensor too


class Cuts:
    """Cuts are numbered from 0, the model's start, to its end. A piece is what lies between one and the next."""

    def __init__(self, folding: Folding, units: np.ndarray, host_ops: frozenset[int]) -> None:
        self.folding, self.units, self.count = folding, units, len(units)
        structure = folding.structure
        self.positions = np.append(folding.position[units[:-1]], 0)  # in the folding, of the unit after each cut
        self._piece_of_unit = np.repeat(np.arange(self.count - 1), np.diff(units))
        # For each cut, how many units before it each of the folding's stands for.
        self.counts = np.zeros((self.count, len(folding.copies)))
        np.add.at(self.counts, (self._piece_of_unit + 1, folding.position), 1)
        self.counts = self.counts.cumsum(axis=0)
        self.weighted = np.cumsum([0, *(unit.is_weighted for unit in structure.units)])[units]  # units before each cut
        self._weighted_pieces = int(np.count_nonzero(np.diff(self.weighted)))
        # For each cut, the first piece that reads a result of the piece before the cut.
        self.first_reader = np.full(self.count, self.count)
        self.first_reader[0] = 0
        self.reads: list[Read] = []  # those that may cross a cut, each for all its repeats
        self.numbers: dict[Read, int] = {}  # their places in that list, by the op that stands in
        self.crossings = self._find_crossings(host_ops)
        cuts, _ = np.unique([self.crossings.cut, self.crossings.read], axis=1)
        self.most_crossing = int(np.bincount(cuts).max(initial=0))  # distinct reads, at any one cut

    @cached_property
    def sorts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each sort of cut and each read: how often a stage that starts there surely receives it, and at most.

        Cuts are of one sort if the same reads cross them. Those that leave a side without weights are left out.
        """
        cut, read, reader, maker, is_first = self.crossings
        counts = np.zeros((self.count, 2, len(self.reads)))
        np.add.at(counts[:, 0], (cut, read), is_first & (reader <= self.first_reader[cut]) & (maker == cut - 1))
        np.add.at(counts[:, 1], (cut, read), 1)
        usual = (self.weighted > 0) & (self.weighted < self.weighted[-1]) & (self.first_reader < self.count)
        counts = np.unique(counts[usual if usual.any() else slice(1, -1)], axis=0) if self.reads else counts[:1]
        surely, at_most = counts.swapaxes(0, 1)
        return surely, at_most

    @cached_property
    def sample_bytes(self) -> np.ndarray:
        """For each read, the bytes of one sample that travel forwards and back."""
        structure, graph = self.folding.structure, self.folding.structure.graph
        tensors = [graph.ops[op].inputs[position] for op, position in self.reads]
        sizes = [graph.tensors[t].bytes if structure.has_batch(t) else 0 for t in tensors]
        return np.array(sizes) * [2 if t in graph.differentiated else 1 for t in tensors] / graph.batch_size

    def is_in_first_stage(self, unit: int) -> bool:
        """Whether it is there under any cuts, given that every stage has weights."""
        return not self.weighted[self._piece_of_unit[unit]]

    def is_in_last_stage(self, unit: int, stages: int) -> bool:
        piece = self._piece_of_unit[unit]
        return piece == self.count - 2 or (
            self.weighted[piece + 1] == self.weighted[-1] and self.has_weights_for(stages)
        )

    def has_weights_for(self, stages: int) -> bool:
        return self._weighted_pieces >= stages

    def _find_crossings(self, host_ops: frozenset[int]) -> Crossings:
        graph, numbers, found = self.folding.structure.graph, self.numbers, [np.zeros((5, 0), dtype=int)]
        piece = self._piece_of_unit[self.folding.structure.unit_of_op].tolist()
        for tensor, readers in graph.consumers.items() if self.count > 2 else ():
            maker = graph.producer.get(tensor)
            if maker is None or piece[readers[-1]] == piece[maker] or maker in host_ops:
                continue
            reached = made = piece[maker]
            for reader in (op for op in readers if piece[op] > made and op not in host_ops):
                read = (reader, graph.ops[reader].inputs.index(tensor))
                number = numbers.setdefault((self.folding.twin(reader), read[1]), len(numbers))
                if number == len(self.reads):
                    self.reads.append(read)
                cuts = np.arange(made + 1, piece[reader] + 1)
                found.append(np.stack(np.broadcast_arrays(cuts, number, piece[reader], made, cuts > reached)))
                self.first_reader[made + 1] = min(self.first_reader[made + 1], piece[reader])
                reached = piece[reader]
        return Crossings(*np.concatenate(found, axis=1))
