"""Lower bounds on a candidate's time and memory. They hold for all its cuts, and cost far less than the stage DP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whale.ir.schedule import SCHEDULES
from whale.planner.pipeline.candidate import Pipeline, Turns
from whale.planner.pipeline.replay import in_flight_by_turn
from whale.planner.pipeline.spreading import cut_costs_s, most_in_flight, spread, stretches_s
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.ranges import Spans
from whale.planner.tables.seats import Seat
from whale.planner.tables.unit_costs import CutEffects, PassTimes, UnitCosts

_SWEEP = 1.004 ** (np.arange(24) ** 1.7)  # step times that a sweep tries, as multiples of the least: 1 to 2.3


def _least(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.min(columns, axis=0)


class UpdateBound:
    """What a step costs once, whatever its micro-batches: reducing the gradients, and the update."""

    def __init__(self, pipeline: Pipeline, cuts: Cuts) -> None:
        seats, copies = pipeline.seats, pipeline.cache.folding.copies
        tables = {kind: pipeline.table(kind[0]) for kind in seats.kinds}
        # Under shares, one device's part of ZeRO's update says nothing of the largest.
        updates = [table.update_s if len(kind) == 1 else np.zeros(len(copies)) for kind, table in tables.items()]
        update_s = spread(updates, list(seats.kinds.values()), copies)
        self.after_s = max(update_s, pipeline.tied_weights_s(cuts, pipeline.meshes)) + seats.once_s
        self.accumulate_s = [_least([tables[kind].accumulate_s for kind in found.kinds]) for found in seats.stretches]
        self._reduce_s = [_least([tables[kind].reduce_s for kind in found.kinds]) for found in seats.stretches]
        self._cuts, self._lengths = cuts, seats.lengths

    def step_s(self, columns: Sequence[np.ndarray], micro_batches: int, extra_s: np.ndarray) -> float:
        """With arguments as for `stretches_s`. A stage's reduction hides behind one micro-batch at most."""
        others = micro_batches - 1
        totals = [others * column + reduce_s for column, reduce_s in zip(columns, self._reduce_s, strict=True)]
        return stretches_s(self._cuts, totals, self._lengths, None, others * extra_s) + self.after_s


class _Work(NamedTuple):
    """Each unit's time on one kind of mesh."""

    table: UnitCosts
    ops_s: np.ndarray  # the ops alone, in one micro-batch
    one_s: np.ndarray  # everything, in one micro-batch
    all_s: np.ndarray  # everything, in all of them
    forward_s: np.ndarray  # the ops' forward passes, in one micro-batch
    recomputed: UnitCosts  # for the blocks that `recompute_blocks` names


class StepBounds:
    """Lower bounds on a candidate's step time. Unless they are `exact`, they use quick times and omit the update."""

    def __init__(self, pipeline: Pipeline, exact: bool) -> None:
        self._pipeline, self._seats, self._copies = pipeline, pipeline.seats, pipeline.cache.folding.copies
        self._exact, self._extras = exact, dict[object, np.ndarray]()
        self._has_shorter_last = pipeline.last_rows != pipeline.candidate.rows
        self._full = pipeline.micro_batches - 1 if self._has_shorter_last else pipeline.micro_batches
        self._work = {}
        for kind in self._seats.kinds:
            by_seat = [self._work_of(seat) for seat in kind]
            self._work[kind] = max(by_seat, key=lambda work: work.all_s @ self._copies) if len(kind) > 1 else by_seat[0]
        self._update_s = self._spread([work.table.update_s for work in self._work.values()]) if exact else 0.0

    def _times(self, table: UnitCosts) -> PassTimes:
        """A stack's candidates have few distinct shards, so all their instructions are priced at once."""
        return table.exact if self._exact else table.priced if self._pipeline.cache.limits else table.quick

    def _work_of(self, seat: Seat) -> _Work:
        table, cache = self._pipeline.table(seat), self._pipeline.cache
        ops_s, one_s, forward_s = self._times(table)
        all_s = self._full * one_s
        if self._has_shorter_last and not seat.is_uneven:
            share = seat.samples(self._pipeline.last_rows) / cache.batch_size * seat.tp_share / seat.mesh.cp
            all_s += cache.least_s(seat) * (0 if seat.mesh.axes_for("ep") else share)
        return _Work(table, ops_s, one_s, all_s, forward_s, self._pipeline.recomputed(seat))

    def _spread(self, columns: list[np.ndarray]) -> float:
        return spread(columns, list(self._seats.kinds.values()), self._copies)

    def _extra_s(self, cuts: Cuts, interleave: int = 1) -> np.ndarray:
        """What each stage adds to its units' time in a full micro-batch: its cut, and the calls of its two passes."""
        if (cuts, interleave) not in self._extras:
            self._extras[cuts, interleave] = self._find_extra_s(cuts, interleave)
        return self._extras[cuts, interleave]

    def _find_extra_s(self, cuts: Cuts, interleave: int) -> np.ndarray:
        stages, calls_s = self._pipeline.meshes * interleave, 2 * self._seats.call_s
        if self._pipeline.meshes == 1:
            return np.full(interleave, calls_s)
        # Cuts that are given need not have weights on both sides, and then less may cross.
        is_usual = cuts.count - 1 > stages and cuts.has_weights_for(stages)
        by_stretch = []
        for stretch in self._seats.stretches:
            (sizes, saved_s), *others = (self._work[kind].recomputed.cut_effects(cuts) for kind in stretch.kinds)
            for other in others:
                saved_s = np.maximum(saved_s, other.saved_s)
            by_stretch.append(CutEffects(sizes if is_usual else np.zeros_like(sizes), saved_s))
        return cut_costs_s(self._seats, by_stretch, self._pipeline.candidate.schedule, interleave) + calls_s

    def _after_s(self, cuts: Cuts, stages: int) -> float:
        """What follows the last backward pass."""
        update_s = max(self._update_s, self._pipeline.tied_weights_s(cuts, stages)) if self._update_s else 0.0
        return update_s + self._seats.once_s

    def balanced_s(self, cuts: Cuts) -> float:
        """The step time if each stage could take its exact share of the model."""
        pipeline, stretches, lengths = self._pipeline, self._seats.stretches, self._seats.lengths
        columns = [_least([self._work[kind].one_s for kind in stretch.kinds]) for stretch in stretches]
        extra_s = self._extra_s(cuts)
        busy_s = stretches_s(cuts, columns, lengths, self._full, extra_s)
        if extra_s.min() * pipeline.micro_batches < -0.1 * busy_s:  # a cut may save bridges, but never shortens an op
            ops_s = [self._work[stretch.kinds[0]].ops_s for stretch in stretches]
            busy_s = max(busy_s, stretches_s(cuts, ops_s, lengths, self._full, np.zeros_like(extra_s)))
        if self._has_shorter_last:
            total_s = self._spread([work.all_s for work in self._work.values()])
            busy_s = max(busy_s, total_s + self._full * extra_s.min())
        step_s = busy_s + self._after_s(cuts, pipeline.meshes)
        return (
            max(step_s, UpdateBound(pipeline, cuts).step_s(columns, self._full, extra_s)) if self._update_s else step_s
        )

    def along_s(self, spans: Spans, turns: Turns, blocks: int | None) -> float:
        """The busiest mesh's time under these cuts, with its wait for the first stages of the meshes before it.

        So many `blocks` of each stage are recomputed, if not all or none.
        """
        meshes, works = self._pipeline.meshes, self._work.values()
        ops_s = spans.sum(_least([work.ops_s for work in works]))
        one_s = spans.sum(_least([work.one_s for work in works]))
        all_s = spans.sum(_least([work.all_s for work in works]))
        extra_s = np.maximum(self._extra_s(spans.cuts, turns.interleave), ops_s - one_s)
        if blocks:
            again = (self._times(work.recomputed) for work in works)
            more_s = _least([times.all_s - work.one_s for times, work in zip(again, works, strict=True)])
            extra_s = extra_s + spans.sum_of_first(more_s, blocks)
        waits_s = one_s + extra_s
        if SCHEDULES[turns.schedule].defers:  # a third pass, which takes the place of the wait for the way back
            waits_s = spans.sum(_least([work.forward_s for work in works]))
            extra_s = extra_s + self._seats.call_s * (spans.first > 0)
        one_s, all_s = one_s + extra_s, all_s + extra_s * self._full
        by_mesh = self._full * one_s.reshape(-1, meshes).sum(axis=0)
        if spans.is_chain:
            by_mesh[1:] += waits_s[: meshes - 1].cumsum()
        busy_s = max(by_mesh.max(), all_s.reshape(-1, meshes).sum(axis=0).max())
        return float(busy_s) + self._after_s(spans.cuts, len(one_s))

    def swept_s(self, cuts: Cuts, least_s: float, in_flight: np.ndarray | None) -> float:
        """Raise `least_s`, given that stages take whole pieces and, with `in_flight`, must fit their memory.

        For each of some step times, every stage in turn takes as much as that time and its memory allow. A time is too
        short if the last stage does not reach the model's end.
        """
        full, extra_s, steps_s = self._full, self._extra_s(cuts), least_s * _SWEEP
        own_s = extra_s + (extra_s.cumsum() - extra_s) / full  # with the wait for the stages before
        allowed = (steps_s - self._after_s(cuts, len(own_s))) / full
        waits = cuts.counts @ _least([work.one_s for work in self._work.values()]) / full
        totals = {}  # each is a sum over the units before each cut
        for kind, work in self._work.items():
            table = work.recomputed
            times, static, kept = np.array([work.one_s, table.static_bytes, table.kept_bytes]) @ cuts.counts.T
            reducing = (full - 1) * times + cuts.counts @ table.reduce_s  # as in `UpdateBound`
            totals[kind] = times, times - waits, reducing, static, kept, self._pipeline.room_bytes(table.seat)
        reach = np.zeros(len(steps_s), dtype=int)  # for each step time, the cut at which the stages so far end
        for stage, (kind, taken_s) in enumerate(zip(self._seats.by_mesh, own_s.tolist(), strict=True)):
            times, starts, reducing, static, kept, room = totals[kind]
            stops = times.searchsorted(starts[reach] + (allowed - taken_s), "right")
            left_s = full * allowed - (full - 1) * extra_s[stage]
            stops = np.minimum(stops, reducing.searchsorted(reducing[reach] + left_s, "right"))
            if in_flight is not None:
                held = static + in_flight[stage] * kept
                stops = np.minimum(stops, held.searchsorted(held[reach] + room, "right"))
            reach = np.maximum(stops - 1, reach)
        too_short = int((reach < cuts.count - 1).sum())
        return float(steps_s[max(too_short - 1, 0)])


def least_excess_bytes(pipeline: Pipeline, spans: Spans, turns: Turns, blocks: np.ndarray | None = None) -> np.ndarray:
    """How far the first mesh's variables and activations alone are over its memory, for each count of `blocks`."""
    meshes, seat = pipeline.meshes, pipeline.seats.by_mesh[0][0]
    in_flight = in_flight_by_turn(*turns, meshes, pipeline.micro_batches, 0)
    kept_bytes = (pipeline.kept_bytes(seat, spans, blocks)[..., ::meshes] @ in_flight.T).max(axis=-1)
    return spans.sum(pipeline.table(seat).static_bytes)[::meshes].sum() + kept_bytes - pipeline.room_bytes(seat)


def most_blocks(pipeline: Pipeline, turns: Turns) -> int:
    """With more blocks than this recomputed in each stage, nearly all would be."""
    return -(-len(pipeline.cache.structure.blocks) // (pipeline.meshes * turns.interleave))


def fewest_blocks(pipeline: Pipeline, spans: Spans, turns: Turns) -> int | None:
    """How many of each stage's blocks must be recomputed at least, if any number is enough."""
    counts = np.arange(1, most_blocks(pipeline, turns) + 1)
    fits = least_excess_bytes(pipeline, spans, turns, counts[:, None]) <= 0
    return int(counts[fits][0]) if fits.any() else None


def fullness(pipeline: Pipeline, activations: bool) -> float:
    """The least part of its memory that the fullest stage needs. Above 1, only an interleaved plan could fit."""
    by_kind = {kind: pipeline.recomputed(kind[0]) for kind in pipeline.seats.kinds}
    tables = [by_kind[kind] for kind in pipeline.seats.by_mesh]
    columns = np.array([table.static_bytes for table in tables])
    if activations:
        in_flight = most_in_flight(pipeline.candidate.schedule, pipeline.meshes, pipeline.micro_batches)
        columns += in_flight[:, None] * np.array([table.kept_bytes for table in tables])
    rooms = np.array([max(pipeline.room_bytes(table.seat), 1) for table in tables])
    return spread(columns, rooms, pipeline.cache.folding.copies)
