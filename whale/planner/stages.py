"""Cut the units into stages by dynamic programming.

With load[s, i, j] the time that stage s is busy in a step if it takes the units from cut i to cut j, or infinity when
they do not fit in its memory:

    best[s, j] = min over i of max(best[s - 1, i], load[s, i, j])

Among the cuts with that bottleneck, a second pass takes the most even, by the sum of squares.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from whale.costmodel.hardware import CALL_S, Site, link_between
from whale.costmodel.simulate import UPDATE_COPIES
from whale.errors import InputError
from whale.ir.schedule import ScheduleName, warm_up
from whale.ir.structure import Structure
from whale.planner.tables import Table

Goal = Literal["fit", "time", "memory"]  # the fastest that fits, the fastest of all, or the smallest
_WINDOWS = 96  # in a long graph, the best cut in each of this many windows is a candidate, with each block's start


@dataclass(frozen=True)
class Cut:
    starts: tuple[int, ...]
    step_s: float  # from the tables; the simulator has the last word
    excess_bytes: float  # over the capacity, on the worst stage


def candidate_cuts(structure: Structure, stages: int) -> np.ndarray:
    crossing, count = structure.crossing_bytes, len(structure.units)
    if stages == 1:
        return np.array([0, count])
    windows = np.array_split(np.arange(1, count), max(1, min(count - 1, max(_WINDOWS, 2 * stages))))
    cuts = {*structure.segments, *(window[np.argmin(crossing[window])] for window in windows if len(window))}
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


class StageCosts:
    """Time and memory of every range of units on one kind of stage, as matrices over pairs of cuts."""

    def __init__(self, structure: Structure, table: Table, cuts: np.ndarray) -> None:
        def summed(column: np.ndarray) -> np.ndarray:
            before = np.concatenate([[0], np.cumsum(column)])[cuts]
            return before[None, :] - before[:, None]

        def most(column: np.ndarray) -> np.ndarray:
            between = np.concatenate([[0], np.maximum.reduceat(column, cuts[:-1])])
            return np.maximum.accumulate(np.triu(np.tile(between, (len(cuts), 1)), 1), axis=1)

        self.pass_s = summed(table.pass_s) + 2 * CALL_S
        self.reduce_s, self.update_s = summed(table.reduce_s), summed(table.update_s) + CALL_S
        self.static_bytes = summed(table.static_bytes)
        for units, size in table.shared:
            used = np.searchsorted(units, cuts)  # how many of its units lie before each cut
            self.static_bytes += size * ((used[None, :] > used[:, None]) & (used[:, None] > 0))
        self.kept_bytes = summed(table.kept_bytes)
        by_segment = np.add.reduceat(table.passing_bytes, structure.segments)
        passing = most(np.repeat(by_segment, np.diff([*structure.segments, len(structure.units)])))
        self.working_bytes = most(table.working_bytes) + np.minimum(passing, summed(table.passing_bytes))
        self.updating_bytes = UPDATE_COPIES * most(table.largest_bytes)


@dataclass(frozen=True)
class Pipeline:
    sites: Sequence[Site]
    costs: Sequence[StageCosts]  # by site
    rows: int
    schedule: ScheduleName
    interleave: int


def cut_stages(structure: Structure, pipeline: Pipeline, cuts: np.ndarray, goal: Goal) -> Cut | None:
    """Interleaved stages share their mesh's memory equally."""
    turns, meshes, batch_size = pipeline.interleave, len(pipeline.sites), structure.graph.batch_size
    sites, costs, count = [*pipeline.sites] * turns, [*pipeline.costs] * turns, -(-batch_size // pipeline.rows)
    crossing = np.append(structure.crossing_bytes[:-1], 0)[cuts] * pipeline.rows / batch_size / sites[0].mesh.shape[0]
    links = [link_between(sites[0].cluster, a.mesh, b.mesh) for a, b in pairwise(sites)]
    barred = np.tril(np.full((len(cuts), len(cuts)), np.inf))
    weighted = np.cumsum([0, *(bool(unit.weight_splits) for unit in structure.units)])[cuts]
    if len(set(weighted)) > len(sites):  # a stage without weights would save no memory
        barred[weighted[None, :] == weighted[:, None]] = np.inf
    pass_s, excess, loads = [], [], []
    for stage, (cost, site) in enumerate(zip(costs, sites, strict=True)):
        pass_s.append(cost.pass_s + (2 * crossing[:, None] / links[stage - 1].bytes_per_s if stage else 0))
        in_flight = warm_up(pipeline.schedule, stage % meshes, meshes, turns, count)
        active = in_flight * (cost.kept_bytes + crossing[None, :]) + cost.working_bytes
        peak = turns * cost.static_bytes + np.maximum(active, cost.updating_bytes) + site.reserve_bytes
        excess.append(peak - site.capacity_bytes)
        load = excess[-1] if goal == "memory" else count * pass_s[-1] + cost.reduce_s + cost.update_s
        loads.append(barred + (np.where(excess[-1] > 0, np.inf, load) if goal == "fit" else load))
    bottleneck, path = _best_path(loads, np.maximum)
    if not np.isfinite(bottleneck):
        return None
    if goal != "memory" and len(sites) > 2:
        _, path = _best_path([np.where(load <= bottleneck, load, np.inf) ** 2 for load in loads], np.add)
    spans = list(enumerate(pairwise(path)))
    times, reduces, updates = (
        np.reshape([matrices[stage][span] for stage, span in spans], (turns, meshes)).sum(axis=0)
        for matrices in (pass_s, [cost.reduce_s for cost in costs], [cost.update_s for cost in costs])
    )
    exposed_s = max(reduces.max() - sites[0].overlaps * times[0] / 2 / turns, 0.1 * reduces.max())
    step_s = count * times.max() + (times.sum() - times.max()) / turns + exposed_s + updates.max()
    return Cut(tuple(int(cuts[at]) for at in path[:-1]), step_s, max(excess[stage][span] for stage, span in spans))


def _best_path(loads: list[np.ndarray], combine: Callable[..., np.ndarray]) -> tuple[float, list[int]]:
    best, choices = loads[0][0], []
    for load in loads[1:]:
        totals = combine(best[:, None], load)
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    path = [len(best) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), [0, *reversed(path)]
