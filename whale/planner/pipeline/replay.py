"""Bound one plan's step time and memory from the tables, by following its schedule."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from whale.ir.schedule import SCHEDULES, ScheduleName, make_schedule, pass_order, warm_up
from whale.planner.pipeline.candidate import Pipeline
from whale.planner.pipeline.stage_costs import StageMemory, StageTimes, stage_costs
from whale.planner.tables.ranges import Spans
from whale.planner.tables.seats import Seat

_MOST_ACTIONS = 4_000  # with more, the bubble is too small to be worth following
_FIELDS = (*StageTimes._fields, "weights_s", "last_weights_s")


class Replay:
    def __init__(self, pipeline: Pipeline, spans: Spans) -> None:
        self._pipeline, self.starts = pipeline, spans.starts
        self._costs, self._linked = stage_costs(pipeline, spans), tuple(spans.is_linked.tolist())
        rows = {costs: np.array(costs.times).T.tolist() for costs in dict.fromkeys(self._costs)}
        self._times = [rows[costs][stage] for stage, costs in enumerate(self._costs)]  # by stage, then by field
        self._by_mesh = np.reshape(self._times, (-1, pipeline.meshes, len(StageTimes._fields))).sum(axis=0)
        self._update_s = StageTimes(*self._by_mesh.T).update_s.max() + pipeline.seats.once_s
        self._defers = SCHEDULES[pipeline.candidate.schedule].defers
        self.actions = min(2 * pipeline.micro_batches * pipeline.stages, _MOST_ACTIONS)

    def busiest_s(self) -> float:
        """A quick bound: each mesh's own work, after the way to it and before the way back."""
        longest_s = fill_s = drain_s = 0.0
        for mesh, total in enumerate(map(StageTimes._make, self._by_mesh.tolist())):
            if not self._linked[mesh]:
                fill_s = drain_s = 0.0
            busy_s = total.busy_s(self._pipeline.micro_batches)
            if self._defers:  # it fills the way back with the weights' gradients
                drain_s = 0.0
            longest_s = max(longest_s, fill_s + busy_s + max(drain_s, total.reduce_s))
            first = StageTimes._make(self._times[mesh])  # of the mesh's stages
            fill_s, drain_s = fill_s + first.forward_s, max(drain_s, first.reduce_s) + first.last_backward_s
        return float(longest_s + self._update_s)

    def step_s(self) -> float:
        pipeline = self._pipeline
        is_mixed = any(len(seats) > 1 for seats in pipeline.seats.kinds)
        if 2 * pipeline.micro_batches * pipeline.stages > _MOST_ACTIONS or (self._defers and is_mixed):
            return self.busiest_s()
        seconds = [part for times in self._with_weights() for part in times]
        ends, free_s = [0.0], [0.0] * pipeline.meshes
        for mesh, work, needed in _order(
            pipeline.candidate.schedule, self._linked, pipeline.meshes, pipeline.micro_batches
        ):
            ready_s, own_s = ends[needed], free_s[mesh]
            free_s[mesh] = end_s = (ready_s if ready_s > own_s else own_s) + seconds[work]
            ends.append(end_s)
        free_s[0] += StageTimes._make(self._times[0]).reduce_s
        return float(max(free_s) + self._update_s)

    def _with_weights(self) -> Iterator[list[float]]:
        """Each stage's `_FIELDS`. Where the schedule puts off the weights' gradients, they leave the backward pass."""
        deferring = dict.fromkeys(self._costs[1:] if self._defers else ())
        put_off = {costs: np.array([costs.put_off_s(False), costs.put_off_s(True)]).T.tolist() for costs in deferring}
        call_s = self._pipeline.seats.call_s
        for stage, (row, costs) in enumerate(zip(self._times, self._costs, strict=True)):
            if costs in put_off:
                times, (full_s, last_s) = StageTimes._make(row), put_off[costs][stage]
                backward = {"backward_s": times.backward_s - full_s, "last_backward_s": times.last_backward_s - last_s}
                yield [*times._replace(**backward), full_s + call_s, last_s + call_s]
            else:
                yield [*row, 0.0, 0.0]

    def excess_bytes(self) -> float:
        """How far the fullest device is over its capacity."""
        pipeline, candidate, worst = self._pipeline, self._pipeline.candidate, -np.inf
        by_stage = {
            (costs, seat): np.array(held).T
            for costs in dict.fromkeys(self._costs)
            for seat, held in costs.memory.items()
        }
        for mesh, seats in enumerate(pipeline.seats.by_mesh):
            stages = range(mesh, pipeline.stages, pipeline.meshes)
            in_flight = in_flight_by_turn(
                candidate.schedule, len(stages), pipeline.meshes, pipeline.micro_batches, mesh
            )
            for seat in seats:
                own = np.array([by_stage[self._costs[stage], seat][stage] for stage in stages])
                each, most = StageMemory(*own.T), StageMemory(*own.max(axis=0).tolist())
                together = most._replace(static_bytes=each.static_bytes.sum())
                worst = max(
                    worst, together.excess_bytes(pipeline.room_bytes(seat), (in_flight @ each.kept_bytes).max())
                )
        return float(worst)

    def first_memory(self) -> dict[Seat, StageMemory]:
        """That of the first stage."""
        return {seat: StageMemory(*(part[0] for part in held)) for seat, held in self._costs[0].memory.items()}


@lru_cache(maxsize=32)
def _order(name: ScheduleName, linked: tuple[bool, ...], meshes: int, micro_batches: int) -> list[tuple[int, int, int]]:
    """The actions in an order that can run.

    Each is its mesh, its place among all stages' `StageTimes`, and the number of the action that it awaits, or 0.
    """
    sources = [[stage - 1] if stage > 0 and is_linked else [] for stage, is_linked in enumerate(linked)]
    found = []
    numbers: dict[tuple[str, int, int], int] = {}
    for action in make_schedule(name, sources, meshes, micro_batches).walk():
        kind, stage, micro_batch = action
        other = stage - 1 if kind == "forward" else stage + 1
        waits = kind in ("forward", "backward") and 0 <= other < len(linked) and linked[max(stage, other)]
        field = f"last_{kind}_s" if micro_batch == micro_batches - 1 and kind != "reduce" else f"{kind}_s"
        work = len(_FIELDS) * stage + _FIELDS.index(field)
        found.append((stage % meshes, work, numbers[kind, other, micro_batch] if waits else 0))
        numbers[action] = len(found)
    return found


@lru_cache(maxsize=4096)
def in_flight_by_turn(name: ScheduleName, interleave: int, meshes: int, micro_batches: int, mesh: int) -> np.ndarray:
    """How many micro-batches each of a mesh's stages holds, before each of the first rounds' backward passes."""
    if SCHEDULES[name].fills_waits and (interleave == 1 or micro_batches % meshes == 0):
        micro_batches = min(micro_batches, 6 * meshes)  # later rounds repeat these
    forward, backward = pass_order(micro_batches, meshes, interleave)
    ahead = warm_up(name, mesh, meshes, interleave, micro_batches)
    passes = np.arange(min(len(forward) - ahead + 1, 2 * interleave * meshes))
    started, ended = (
        np.cumsum(np.eye(interleave)[[turn for turn, _ in order[:stop]]], axis=0)
        for order, stop in ((forward, ahead + len(passes)), (backward, len(passes)))
    )
    return started[ahead - 1 + passes] - np.vstack([np.zeros(interleave), ended])[passes]
