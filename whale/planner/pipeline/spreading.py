"""How evenly work can be spread over a pipeline at best, whatever its cuts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from whale.ir.schedule import SCHEDULES, ScheduleName, warm_up
from whale.planner.cache import SearchCache
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.seats import PipelineSeats
from whale.planner.tables.unit_costs import CutEffects

# A stretch that takes a part x of the model needs at least x times the first of these, plus the second.
Share = tuple[float, float]
_LEAST = 1e-30


def spread(
    columns: Sequence[np.ndarray] | np.ndarray, amounts: Sequence[float] | np.ndarray, copies: np.ndarray
) -> float:
    """A lower bound on the fullest holder's load, if every unit could be divided freely among the holders.

    There are `amounts` holders of each kind, and `columns` has each unit's load on each kind. With several kinds the
    bound is a feasible point of the linear program's dual, which weighs each kind by the inverse of its total.
    """
    if len(columns) == 1:
        return float(columns[0] @ copies / amounts[0])
    loads = np.array(columns)
    totals = np.maximum(loads @ copies, 1e-30)
    return float((loads / totals[:, None]).min(axis=0) @ copies / (amounts / totals).sum())


def bubble_factor(stages: int, micro_batches: int) -> float:
    """How much longer than its even share a pipeline takes at least. Each stage waits for all those before it."""
    return stages / micro_batches / (1 - (1 - 1 / micro_batches) ** stages)


class Load(NamedTuple):
    """A column over the whole model, as if it grew evenly with `SearchCache.progress`."""

    total: float
    low: float  # the least and the most by which its sum up to any cut is above that even growth
    high: float

    @classmethod
    def of(cls, cache: SearchCache, cuts: Cuts, column: np.ndarray) -> Load:
        before = cuts.counts @ column
        above = (before - before[-1] * cache.progress(cuts)).tolist()
        return cls(float(before[-1]), min(above), max(above))

    def share(self, stretch: int, stretches: int) -> Share:
        return self.total, (self.low if stretch < stretches - 1 else 0.0) - (self.high if stretch else 0.0)


def piped_s(shares: Sequence[Share], lengths: Sequence[int], micro_batches: int) -> float:
    """A lower bound on a pipeline's time, in which each stretch of like meshes takes the next part of the model.

    The shares are for one micro-batch. In a time T, a stretch of n meshes can take a load of T (1 - (1 - 1/m)^n) at
    most, and leaves the later ones T less that load. A slow one may do best to take nothing.
    """
    reach, needed, kept = 0.0, 1.0, 1 - 1 / micro_batches
    for (whole_s, more_s), length in zip(reversed(shares), reversed(lengths), strict=True):
        whole_s, left = whole_s or _LEAST, kept**length
        reach = max(reach, (1 - left) / whole_s + left * reach)
        needed += more_s / whole_s
    return needed / reach


def side_by_side_s(shares: Sequence[Share], lengths: Sequence[int], spare: float = 0.0) -> float:
    """The same if no stage waits for another, and the first can take `spare` times more than the others."""
    reach, needed = spare / (shares[0][0] or _LEAST), 1.0
    for (whole_s, more_s), length in zip(shares, lengths, strict=True):
        reach += length / (whole_s or _LEAST)
        needed += more_s / (whole_s or _LEAST)
    return needed / reach


@lru_cache(maxsize=4096)
def most_in_flight(schedule: ScheduleName, stages: int, micro_batches: int) -> np.ndarray:
    """For each stage of a pipeline that is not interleaved."""
    return np.array([warm_up(schedule, stage, stages, 1, micro_batches) for stage in range(stages)])


def cut_costs_s(seats: PipelineSeats, by_stretch: Sequence[CutEffects], schedule: ScheduleName) -> np.ndarray:
    """For each mesh, the least by which a cut before it lengthens a micro-batch: transfers, less what they replace."""
    byte_s = np.zeros_like(seats.byte_s) if SCHEDULES[schedule].receives_ahead else seats.byte_s
    spans = zip(by_stretch, pairwise(accumulate(seats.lengths, initial=0)), strict=True)
    return np.concatenate([(byte_s[a:b, None] * cut.transfer_bytes - cut.saved_s).min(axis=1) for cut, (a, b) in spans])
