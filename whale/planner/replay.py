"""Bound one plan's step time and memory from the tables, by following its schedule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from whale.ir.schedule import Schedule, ScheduleName, make_schedule
from whale.planner.cuts import Band
from whale.planner.loads import Bytes, Load, Pipeline
from whale.planner.stages import Path

_MOST_ACTIONS = 20_000  # with more, the bubble is too small to be worth following
_KINDS = {"forward": 0, "backward": 1, "reduce": 4}  # positions in `Times`; the last micro-batch's passes are 2 and 3


class Replay:
    def __init__(self, pipeline: Pipeline, band: Band, loads: Sequence[Load], path: Path) -> None:
        self._pipeline, self._meshes = pipeline, len(pipeline.seats)
        self.starts = tuple(int(band.cuts.units[cut]) for cut in path[:-1])
        self._cells = [(load, (stop - at - 1, at)) for load, (at, stop) in zip(loads, pairwise(path), strict=True)]
        self._linked = tuple(bool(band.is_linked[cell]) for _, cell in self._cells)
        self._times = [[float(part[cell]) for part in load.times] for load, cell in self._cells]
        updates = (sum(times[5] for times in self._times[mesh :: self._meshes]) for mesh in range(self._meshes))
        self._update_s = max(updates) + pipeline.once_s
        self.actions = 2 * pipeline.count * pipeline.stages

    def busiest_s(self) -> float:
        """A quick bound: each mesh's own work, after the way to it and before the way back."""
        longest_s = fill_s = drain_s = 0.0
        for mesh in range(self._meshes):
            own = self._times[mesh :: self._meshes]
            if not self._linked[mesh]:
                fill_s = drain_s = 0.0
            busy_s = sum((self._pipeline.count - 1) * (t[0] + t[1]) + t[2] + t[3] for t in own)
            longest_s = max(longest_s, fill_s + busy_s + max(drain_s, sum(times[4] for times in own)))
            fill_s, drain_s = fill_s + own[0][0], max(drain_s, own[0][4]) + own[0][3]
        return longest_s + self._update_s

    def step_s(self) -> float:
        if self.actions > _MOST_ACTIONS:
            return self.busiest_s()
        seconds = [part for times in self._times for part in times]
        ends, free_s = [0.0], [0.0] * self._meshes
        for mesh, work, needed in _order(*self._key):
            ready_s, own_s = ends[needed], free_s[mesh]
            free_s[mesh] = end_s = (ready_s if ready_s > own_s else own_s) + seconds[work]
            ends.append(end_s)
        free_s[0] += self._times[0][4]
        return max(free_s) + self._update_s

    def excess_bytes(self) -> float:
        """How far the fullest device is over its capacity."""
        name, _, meshes, count = self._key
        worst = -np.inf
        for mesh in range(meshes):
            own = self._cells[mesh::meshes]
            for seat, first in enumerate(own[0][0].memory):
                parts = np.array([[part[cell] for part in load.memory[seat][:-1]] for load, cell in own])
                held = (_in_flight(name, len(self._cells), meshes, min(count, 4 * meshes), mesh) @ parts[:, 1]).max()
                held = count * parts[:, 1].sum() if name == "gpipe" else held
                worst = max(worst, Bytes(parts[:, 0].sum(), *parts[:, 1:].max(axis=0), first.room).excess(held))
        return float(worst)

    def first_memory(self) -> list[Bytes]:
        """By seat, the first stage's."""
        load, cell = self._cells[0]
        return [Bytes(*(part[cell] for part in held[:-1]), held.room) for held in load.memory]

    @property
    def _key(self) -> tuple[ScheduleName, tuple[bool, ...], int, int]:
        return self._pipeline.setting.schedule, self._linked, self._meshes, self._pipeline.count


@lru_cache(maxsize=16)
def _chain(name: ScheduleName, linked: tuple[bool, ...], meshes: int, count: int) -> Schedule:
    return make_schedule(name, [[stage - 1] * (stage > 0 and on) for stage, on in enumerate(linked)], meshes, count)


@lru_cache(maxsize=32)
def _order(name: ScheduleName, linked: tuple[bool, ...], meshes: int, count: int) -> list[tuple[int, int, int]]:
    """Each action in an order that can run: its mesh, its place among the times, and which other it waits for."""
    schedule, found = _chain(name, linked, meshes, count), []
    place: dict[tuple[str, int, int], int] = {}
    for action in schedule.walk():
        kind, stage, number = action
        other = stage - 1 if kind == "forward" else stage + 1
        waits = kind != "reduce" and 0 <= other < len(linked) and linked[max(stage, other)]
        work = _KINDS[kind] + 2 * (number == count - 1 and kind != "reduce")
        found.append((stage % meshes, 6 * stage + work, place[kind, other, number] if waits else 0))
        place[action] = len(found)
    return found


@lru_cache(maxsize=4096)
def _in_flight(name: ScheduleName, stages: int, meshes: int, count: int, mesh: int) -> np.ndarray:
    """Each distinct count of the micro-batches that a mesh's stages hold at once."""
    actions = _chain(name, (True,) * stages, meshes, count).actions[mesh]
    signs = {"forward": 1, "backward": -1, "reduce": 0}
    held = [accumulate(signs[a.kind] * (a.stage == stage) for a in actions) for stage in range(mesh, stages, meshes)]
    return np.array(list(set(zip(*held, strict=True))))
