"""Lists of the distinct things that need a price: instructions, buffers or variables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from whale.ir.instructions import Home
from whale.ir.layout import REPLICATED, Axis

T = TypeVar("T")
# What a price depends on besides the device: nothing, the replica's samples, also the size of the whole micro-batch,
# the whole mesh alone, or that and the micro-batch. `ON_TP` is added if it also depends on the seat's part of tp.
ON_NOTHING, ON_SAMPLES, ON_ROWS, ON_MESH, ON_ALL, ON_TP = range(6)


class Entry(NamedTuple, Generic[T]):
    kind: int  # equal for things that cost the same, in any list
    depends: int
    example: T


class PriceList(Generic[T]):
    def __init__(self, kinds: dict[object, int]) -> None:
        self._kinds = kinds
        self._positions: dict[int, int] = {}
        self.entries: list[Entry[T]] = []
        self.priced: dict[object, np.ndarray] = {}  # of all entries or of a group, by all that they depend on

    def add(self, description: object, homes: Sequence[Home], example: T, depends: int | None = None) -> int:
        """Return the position of the entry with this description. `homes` are those of its operands."""
        kind = self._kinds.setdefault((description, depends), len(self._kinds))
        if kind not in self._positions:
            depends = max(map(_depends, homes), default=ON_NOTHING) if depends is None else depends
            if any(home.layout[Axis.TP] != REPLICATED for home in homes):
                depends += ON_TP
            self._positions[kind] = len(self.entries)
            self.entries.append(Entry(kind, depends, example))
        return self._positions[kind]

    def part(self, positions: Iterable[int]) -> PriceList[T]:
        found = PriceList[T](self._kinds)
        found.entries = [self.entries[position] for position in positions]
        return found

    @cached_property
    def groups(self) -> dict[int, np.ndarray]:
        """The entries' positions, by what they depend on."""
        depends = np.array([entry.depends for entry in self.entries])
        return {found: np.flatnonzero(depends == found) for found in np.unique(depends).tolist()}


def _depends(home: Home) -> int:
    if home.layout[Axis.DP].kind == "sharded":
        return ON_SAMPLES
    return ON_NOTHING if home.row_dim is None else ON_ROWS
