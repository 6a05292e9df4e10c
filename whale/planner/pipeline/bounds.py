"""Lower bounds on a candidate's time and memory. They hold for all its cuts, and cost far less than the stage DP."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from whale.ir.schedule import SCHEDULES
from whale.planner.pipeline.candidate import Pipeline, Turns
from whale.planner.pipeline.replay import in_flight_by_turn
from whale.planner.pipeline.spreading import Load, Share, cut_costs_s, most_in_flight, piped_s, side_by_side_s, spread
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.ranges import Spans
from whale.planner.tables.seats import MeshSeats, Seat
from whale.planner.tables.unit_costs import CutEffects, PassTimes, UnitCosts

_SWEEP = 1.002 ** (np.arange(64) ** 1.45)  # step times that a sweep tries, as multiples of the least: 1 to 2.3

Way = tuple[Spans, Turns, int | None]  # to run a candidate, with how many blocks of each stage are recomputed


def _least(columns: list[np.ndarray]) -> np.ndarray:
    return reduce(np.minimum, columns)


def _rising(values: np.ndarray) -> np.ndarray:
    """Each value, or the least of those after it."""
    return np.minimum.accumulate(values[::-1])[::-1]


class _Turnings:
    """The stages of several ways to cut one pipeline, end to end. An array over meshes has a row for each way."""

    def __init__(self, meshes: int, ways: Sequence[Way]) -> None:
        sizes = [len(spans.first) for spans, _, _ in ways]
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.counts = np.concatenate([spans.counts for spans, _, _ in ways]).T
        self.is_later = np.concatenate([spans.first > 0 for spans, _, _ in ways])
        self.firsts = self.starts[:, None] + np.arange(meshes)  # each mesh's first stage
        self.is_chain = np.array([[spans.is_chain] for spans, _, _ in ways])
        self.defers = np.array([[bool(SCHEDULES[turns.schedule].defers)] for _, turns, _ in ways])
        self.third_calls = np.repeat(self.defers[:, 0], sizes) & self.is_later
        self._cells = np.concatenate([way * meshes + np.arange(size) % meshes for way, size in enumerate(sizes)])

    def by_mesh(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cells, values).reshape(self.firsts.shape)

    def before(self, values: np.ndarray) -> np.ndarray:
        """For each mesh, the sum over the first stages of those that it waits for."""
        own = values[self.firsts]
        return (own.cumsum(axis=1) - own) * self.is_chain


class _Work(NamedTuple):
    """Each unit's time on one kind of mesh."""

    table: UnitCosts
    ops_s: np.ndarray  # the ops alone, in one micro-batch
    one_s: np.ndarray  # everything, in one micro-batch
    all_s: np.ndarray  # everything, in all of them
    forward_s: np.ndarray  # the ops' forward passes, in one micro-batch
    recomputed: UnitCosts  # for the blocks that `recompute_blocks` names


class StepBounds:
    """Lower bounds on a candidate's step time. Unless they are `exact`, they leave out the variables."""

    def __init__(self, pipeline: Pipeline, exact: bool) -> None:
        self._pipeline, self._seats, self._copies = pipeline, pipeline.seats, pipeline.cache.folding.copies
        self._exact, self._extras = exact, dict[object, tuple[np.ndarray, float]]()
        self._hidden = self._seats.hidden_part
        self._has_shorter_last = pipeline.last_rows != pipeline.candidate.rows
        self._full = pipeline.micro_batches - 1 if self._has_shorter_last else pipeline.micro_batches
        self._afters: dict[object, float] = {}
        self._work = {}
        for kind in self._seats.kinds:
            by_seat = [self._work_of(seat) for seat in kind]
            self._work[kind] = max(by_seat, key=lambda work: work.all_s @ self._copies) if len(kind) > 1 else by_seat[0]
        self._update_s = self._spread([work.table.update_s for work in self._work.values()]) if exact else 0.0

    def _times(self, table: UnitCosts) -> PassTimes:
        return table.exact if self._exact else table.priced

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
        stages = self._pipeline.meshes * interleave
        # Cuts that are given need not have weights on both sides, and then less may cross.
        if (key := (cuts, cuts.count - 1 > stages and cuts.has_weights_for(stages))) not in self._extras:
            self._extras[key] = self._find_extra_s(*key)
        by_mesh, first_s = self._extras[key]
        found = np.concatenate([by_mesh] * interleave)
        found[0] = first_s
        return found

    def _find_extra_s(self, cuts: Cuts, is_usual: bool) -> tuple[np.ndarray, float]:
        """For each mesh, and for the first stage, which receives nothing but may be spared recomputation."""
        calls_s, by_stretch = 2 * self._seats.call_s, []
        if self._pipeline.meshes == 1:
            return np.array([calls_s]), calls_s
        for stretch in self._seats.stretches:
            effects = [self._work[kind].recomputed.cut_effects(cuts, "all") for kind in stretch.kinds]
            saved_s = reduce(np.maximum, [found.saved_s for found in effects])
            by_stretch.append(CutEffects(effects[0].transfer_bytes * is_usual, saved_s))
        by_mesh = cut_costs_s(self._seats, by_stretch, self._pipeline.candidate.schedule)
        return by_mesh + calls_s, calls_s - by_stretch[0].saved_s.min()

    def _after_s(self, cuts: Cuts, stages: int) -> float:
        """What follows the last backward pass."""
        if (key := (cuts, stages)) not in self._afters:
            tied_s = self._pipeline.tied_weights_s(cuts, stages) if self._exact else 0.0
            self._afters[key] = max(self._update_s, tied_s) + self._seats.once_s
        return self._afters[key]

    def _shares(self, cuts: Cuts, columns: dict[MeshSeats, np.ndarray], extra_s: np.ndarray) -> list[Share]:
        stretches, found, at = self._seats.stretches, [], 0
        for number, (kinds, length) in enumerate(stretches):
            load = Load.of(self._pipeline.cache, cuts, _least([columns[kind] for kind in kinds]))
            whole_s, more_s = load.share(number, len(stretches))
            found.append((whole_s, more_s + sum(extra_s[at : at + length].tolist())))
            at += length
        return found

    def _busy_s(self, cuts: Cuts) -> float:
        """Until the first stage ends its last pass, if each stage could take its exact share of the model."""
        extra_s, lengths, works = self._extra_s(cuts), self._seats.lengths, self._work.items()
        busy_s = piped_s(self._shares(cuts, {kind: work.one_s for kind, work in works}, extra_s), lengths, self._full)
        least_s = min(extra_s.tolist())
        if least_s * self._pipeline.micro_batches < -0.1 * busy_s:  # a cut may save bridges, but never shortens an op
            shares = self._shares(cuts, {kind: work.ops_s for kind, work in works}, 0 * extra_s)
            busy_s = max(busy_s, piped_s(shares, lengths, self._full))
        if self._has_shorter_last:
            busy_s = max(busy_s, self._spread([work.all_s for _, work in works]) + self._full * least_s)
        return busy_s

    def balanced_s(self, cuts: Cuts) -> float:
        """The step time if each stage could take its exact share of the model."""
        busy_s = self._busy_s(cuts)
        if self._exact:
            totals = {kind: work.all_s + work.table.reduce_s for kind, work in self._work.items()}
            shares = self._shares(cuts, totals, self._full * self._extra_s(cuts))
            busy_s = max(busy_s, side_by_side_s(shares, self._seats.lengths, self._hidden / self._full))
        return busy_s + self._after_s(cuts, self._pipeline.meshes)

    def along_s(self, ways: Sequence[Way]) -> list[float]:
        """For each way, the busiest mesh's time, with its wait for the first stages of the meshes before it."""
        pipeline, works, full = self._pipeline, self._work.values(), self._full
        if (stages := pipeline.cache.turnings.get(key := tuple([way[:2] for way in ways]))) is None:
            stages = pipeline.cache.turnings[key] = _Turnings(pipeline.meshes, ways)
        columns = _least([np.array([work.ops_s, work.one_s, work.all_s, work.forward_s]) for work in works])
        ops_s, one_s, all_s, forward_s = columns @ stages.counts
        extra_s = np.concatenate([self._extra_s(spans.cuts, turns.interleave) for spans, turns, _ in ways])
        extra_s, again_s = np.maximum(extra_s, ops_s - one_s), np.zeros(len(one_s))
        if any(blocks for _, _, blocks in ways):
            more_s = _least([self._times(work.recomputed).all_s - work.one_s for work in works])
            again_s = np.concatenate([spans.sum_of_first(more_s, blocks or 0) for spans, _, blocks in ways])
        extra_s += again_s
        # Under a schedule that defers, a third pass takes the place of the wait for the way back.
        fill_s, waits_s = stages.before(forward_s), stages.before(one_s + extra_s)
        extra_s += self._seats.call_s * stages.third_calls
        own_s, total_s = stages.by_mesh(full * (one_s + extra_s)), stages.by_mesh(all_s + full * extra_s)
        ends_s = np.maximum(own_s + np.where(stages.defers, fill_s, waits_s), total_s)
        after_s = np.array([self._after_s(spans.cuts, len(spans.first)) for spans, _, _ in ways])
        if self._exact:
            table = self._work[self._seats.by_mesh[0]].table
            others = _least([np.array([work.table.reduce_s, work.table.update_s]) for work in works])
            reduce_s, update_s = others @ stages.counts
            own_reduce_s, backward_s = np.array([table.reduce_s, table.backward_s]) @ stages.counts[:, stages.starts]
            backward_s += again_s[stages.starts] + table.seat.site.call_s
            reduce_s[stages.starts] = late_s = np.maximum(own_reduce_s - self._hidden * backward_s, 0)
            drained_s = own_s + waits_s + late_s[:, None]
            ends_s = np.where(stages.is_chain & ~stages.defers, np.maximum(ends_s, drained_s), ends_s)
            ends_s = np.maximum(ends_s, total_s + fill_s + stages.by_mesh(reduce_s))
            after_s = np.maximum(after_s, stages.by_mesh(update_s).max(axis=1) + self._seats.once_s)
        return (ends_s.max(axis=1) + after_s).tolist()

    def swept_s(self, cuts: Cuts, least_s: float, in_flight: np.ndarray) -> tuple[float, float]:
        """Raise `least_s`, given that stages take whole pieces, and then also given that `in_flight` must fit.

        For each of some step times, every stage in turn takes as much as that time and its memory allow. A time is too
        short if the last stage does not reach the model's end.
        """
        full, extra_s, steps_s = self._full, self._extra_s(cuts), least_s * _SWEEP
        own_s = extra_s + (extra_s.cumsum() - extra_s) / full  # with the wait for the stages before
        left_s = np.tile(steps_s - self._after_s(cuts, len(own_s)), 2)
        allowed, spare_bytes = left_s / full, np.repeat([np.inf, 0], len(steps_s))
        passes = _least([np.array([work.one_s, work.forward_s]) for work in self._work.values()])
        waits, fill = passes @ cuts.counts.T
        totals = {}  # each is a sum over the units before each cut
        for kind, work in self._work.items():
            table = work.recomputed
            columns = [work.one_s, work.all_s + table.reduce_s, table.static_bytes, table.kept_bytes]
            times, reducing, static, kept = np.array(columns) @ cuts.counts.T
            room = spare_bytes + self._pipeline.room_bytes(table.seat)
            totals[kind] = times, times - waits / full, reducing, reducing - fill, static, kept, room
        reach = np.zeros(len(left_s), dtype=int)  # for each step time, the cut at which the stages so far end
        for stage, (kind, taken_s) in enumerate(zip(self._seats.by_mesh, own_s.tolist(), strict=True)):
            times, starts, reducing, filled, static, kept, room = totals[kind]
            stops = times.searchsorted(starts[reach] + (allowed - taken_s), "right")
            if stage:
                limits_s = filled[reach] + (left_s - full * extra_s[stage])
                stops = np.minimum(stops, reducing.searchsorted(limits_s, "right"))
            else:
                stops = np.minimum(stops, self._first_stops(cuts, reducing + full * extra_s[0], left_s))
            held = static + in_flight[stage] * kept
            stops = np.minimum(stops, held.searchsorted(held[reach] + room, "right"))
            reach = np.maximum(stops - 1, reach)
        roomy_s, fitting_s = steps_s[np.maximum((reach < cuts.count - 1).reshape(2, -1).sum(axis=1) - 1, 0)].tolist()
        return roomy_s, fitting_s

    def _first_stops(self, cuts: Cuts, reducing_s: np.ndarray, left_s: np.ndarray) -> np.ndarray:
        """What the first stage cannot hide of its reduction follows its own passes, and those of all the others."""
        table = self._work[self._seats.by_mesh[0]].recomputed
        hidden_s = self._hidden * (cuts.counts @ table.backward_s + table.seat.site.call_s)
        ends_s = np.maximum(reducing_s, self._busy_s(cuts) + cuts.counts @ table.reduce_s) - hidden_s
        return _rising(ends_s).searchsorted(left_s, "right")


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
    copies, rows, reach = pipeline.cache.folding.copies, [], 0.0
    in_flight = most_in_flight(pipeline.candidate.schedule, pipeline.meshes, pipeline.micro_batches).tolist()
    for kind, stages in pipeline.seats.stages_of.items():
        # As in `spread`, with each stage as a kind. A unit's least part is on one with the most or fewest in flight.
        table = min(map(pipeline.recomputed, kind), key=lambda found: found.seat.room_bytes())
        static, kept = table.static_bytes, table.kept_bytes if activations else 0 * copies
        all_static, all_kept = float(static @ copies) or 1.0, float(kept @ copies)
        room_bytes, counts = max(pipeline.room_bytes(table.seat), 1), [in_flight[stage] for stage in stages]
        reach += sum([room_bytes / (all_static + count * all_kept) for count in counts])
        rows += [(static + count * kept) / (all_static + count * all_kept) for count in {counts[0], counts[-1]}]
    return float(_least(rows) @ copies) / reach
