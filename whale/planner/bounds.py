"""Bounds that cost far less than the stage DP, and hold for every way to cut a model into an arrangement's stages."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from whale.ir.layout import Mesh
from whale.ir.schedule import ScheduleName, warm_up
from whale.ir.storage import Savers
from whale.planner.bench import Bench
from whale.planner.cuts import Cuts
from whale.planner.folding import Labels
from whale.planner.loads import Pipeline
from whale.planner.ranges import Spans
from whale.planner.replay import in_flight_by_turn
from whale.planner.seats import Seat, Seated
from whale.planner.space import Arrangement
from whale.planner.tables import Table

_STRETCHES = 1.004 ** (np.arange(24) ** 1.7)  # step times that a sweep tries, as multiples of the least: 1 to 2.3


def spread(
    columns: Sequence[np.ndarray] | np.ndarray, amounts: Sequence[float] | np.ndarray, copies: np.ndarray
) -> float:
    """The least load on the fullest of some kinds of holder, of which there are `amounts`, if units could be divided.

    `columns` has each unit's load on each kind. With several kinds this is a feasible point of the linear program's
    dual, which weighs each kind by the inverse of its total.
    """
    if len(columns) == 1:
        return float(columns[0] @ copies / amounts[0])
    loads = np.array(columns)
    totals = np.maximum(loads @ copies, 1e-30)
    return float((loads / totals[:, None]).min(axis=0) @ copies / (amounts / totals).sum())


def bubble_factor(stages: int, count: int) -> float:
    """How much longer than its even share a pipeline takes at least. Each stage waits for all those before it."""
    return stages / count / (1 - (1 - 1 / count) ** stages)


def in_runs(
    cuts: Cuts, columns: Sequence[np.ndarray], stages: Sequence[int], count: int | None, extra_s: np.ndarray
) -> float:
    """The least time for `count` micro-batches, if runs of equal stages take consecutive parts of the model.

    A column has one micro-batch's time for each unit on a run's meshes, and `extra_s` what each stage adds to that.
    Without a count they are a whole step's, and no stage waits for another.
    """
    factors = [(count * bubble_factor(size, count) if count else 1) / size for size in stages]
    if len(columns) == 1:
        return float(columns[0] @ cuts.counts[-1] + extra_s.sum()) * factors[0]
    before = np.array(columns) @ cuts.counts.T
    waits = (cuts.counts @ np.min(columns, axis=0) + np.minimum(extra_s, 0).sum()) * bool(count)
    extras_s = np.add.reduceat(extra_s, list(accumulate(stages[:-1], initial=0)))
    best = (before[0] + extras_s[0]) * factors[0]
    for totals, more_s, factor in zip(before[1:-1], extras_s[1:-1], factors[1:-1], strict=True):
        loads = ((totals + more_s) * factor) + (waits - totals * factor)[:, None]
        best = np.maximum(loads, best[:, None]).min(axis=0)
    return float(np.maximum(best, (before[-1, -1] - before[-1] + extras_s[-1]) * factors[-1] + waits).min())


class Ending:
    """What a step costs once, whatever its micro-batches: reducing the gradients, and the update."""

    def __init__(self, pipeline: Pipeline, cuts: Cuts) -> None:
        # Under shares, one device's part of ZeRO's update says nothing of the largest.
        updates = [pipeline.table(seats[0]).update_s * (len(seats) == 1) for seats in pipeline.kinds]
        update_s = spread(updates, list(pipeline.kinds.values()), pipeline.bench.folding.copies)
        self.after_s = max(update_s, pipeline.ends_exchange_s(cuts, len(pipeline.seats))) + pipeline.once_s
        self.reduce_s = [_least([pipeline.table(seats[0]).reduce_s for seats in run]) for run in pipeline.runs[0]]
        self._cuts, self._stages = cuts, pipeline.runs[1]

    def step_s(self, columns: Sequence[np.ndarray], count: int, extra_s: np.ndarray) -> float:
        """With arguments as for `in_runs`. A reduction hides behind one micro-batch at most."""
        totals = [(count - 1) * column + reduce_s for column, reduce_s in zip(columns, self.reduce_s, strict=True)]
        return in_runs(self._cuts, totals, self._stages, None, (count - 1) * extra_s) + self.after_s


@lru_cache(maxsize=4096)
def flights(schedule: ScheduleName, stages: int, count: int) -> np.ndarray:
    """How many micro-batches each stage has in flight at most."""
    return np.array([warm_up(schedule, stage, stages, 1, count) for stage in range(stages)])


Entering = tuple[np.ndarray, np.ndarray]  # as from `Table.entering`


def entering_s(seated: Seated, by_run: Sequence[Entering], turns: int = 1) -> np.ndarray:
    """The least by which its cuts lengthen each stage's micro-batch: its transfers, less what they replace."""
    if len(seated.seats) == 1:
        return np.zeros(1)
    stops = list(accumulate(seated.runs[1]))
    spans = zip(by_run, [0, *stops], stops, strict=False)
    parts = [(seated.byte_s[a:b, None] * sizes - saved_s).min(axis=1) for (sizes, saved_s), a, b in spans]
    found = np.concatenate(parts * turns)
    found[0] = -by_run[0][1].min()  # the first stage receives nothing, but may be spared replays
    return found


class Floor:
    """The ops at their best, with nothing else to pay for."""

    def __init__(self, bench: Bench, arrangement: Arrangement) -> None:
        self._bench, self._arrangement = bench, arrangement
        self._groups = bench.seating.group[list(arrangement.devices)]
        counts, copies = np.bincount(self._groups), bench.folding.copies
        self._seats = {int(group): bench.alone(int(group), len(self._groups)) for group in np.flatnonzero(counts)}
        seats, counts = list(self._seats.values()), counts[counts > 0]
        self.is_mixed = len({seat.engine for seat in seats}) > 1
        self.is_plain = not self.is_mixed and len({run.shape for run in arrangement.runs}) == 1  # all stages are alike
        self.call_s, self.once_s = min(seat.site.call_s for seat in seats), min(seat.once_s for seat in seats)
        self.step_s = spread([bench.least_s(seat).sum(axis=0) for seat in seats], counts, copies)

    def rooms(self) -> np.ndarray:
        """The bytes that each mesh has for tensors."""
        by_group = np.array([self._seats[g].room_bytes if g in self._seats else 0 for g in range(max(self._seats) + 1)])
        sizes = [len(mesh.devices) for mesh in self._arrangement.meshes]
        return np.add.reduceat(by_group[self._groups], np.cumsum([0, *sizes[:-1]]))

    def runs(
        self, labels: Labels | None, savers: Savers, cuts: Cuts, shares: bool
    ) -> tuple[list[np.ndarray], list[Entering]]:
        """For each run of like meshes and one sample of a micro-batch: each unit's least time, and what cuts change.

        With `labels` it includes their bridges and replays. With `shares`, a mesh's replicas divide the batch freely.
        """
        bench, columns, entering = self._bench, [], []
        seated, nothing = bench.seating.of(self._arrangement.meshes), np.zeros(1)
        for mesh in (self._arrangement.meshes[at] for at in accumulate(seated.runs[1][:-1], initial=0)):
            replicas, width = mesh.shape
            groups, counts = bench.seating.census(mesh)
            tables = self._tables(mesh, groups, labels, savers) if labels else []
            least = (
                bench.least_s(self._seats[group]).sum(axis=0) / (width * bench.batch_size) for group in groups.tolist()
            )
            kinds = [table.floor_s / table.rows for table in tables] or list(least)
            totals = np.maximum(np.array(kinds) @ bench.folding.copies, 1e-30)
            if shares:  # as in `spread`
                columns.append((kinds / totals[:, None]).min(axis=0) / (counts / width / totals).sum())
            else:  # the slowest replica has its even share, but for rounding
                rounding = 1 if len(kinds) == 1 else bench.batch_size // replicas * replicas / bench.batch_size
                columns.append(kinds[int(totals.argmax())] * rounding / replicas)
            entering.append((nothing, nothing))
            if tables and cuts.count > 2:  # some replica has an even share or more, and the slowest no more than that
                table = tables[int(totals.argmax())]
                sizes, saved_s = (part / (table.rows * replicas) for part in table.entering(cuts))
                entering[-1] = sizes * (not shares), saved_s
        return columns, entering

    def _tables(self, mesh: Mesh, groups: np.ndarray, labels: Labels, savers: Savers) -> list[Table]:
        """For a lone replica on each group's first devices, unless the mesh's replicas span groups or nodes."""
        bench, width = self._bench, mesh.shape[1]
        nodes = bench.seating.nodes(mesh).reshape(mesh.shape)
        if width > 1 and (nodes[:, 0] != nodes[:, -1]).any() and len(groups) > 1:
            return []
        rows = bench.batch_size - (not bench.micro_batch_obstacle and bench.batch_size > 1)
        firsts = (
            bench.cluster.devices_of(group)[:width] if len(groups) > 1 else mesh.devices[:width]
            for group in groups.tolist()
        )
        seats = (bench.seating.seats(Mesh(tuple(devices), (1, width)), len(self._groups))[0] for devices in firsts)
        return [bench.tables.table(seat, rows, labels, savers) for seat in seats]


class Totals:
    """Each kind of stage's time for each unit in one whole micro-batch, and in all of them.

    The times are the tables' rough ones. With `upkeep` they include the work on weights.
    """

    def __init__(self, pipeline: Pipeline, upkeep: bool) -> None:
        self._pipeline, self._copies = pipeline, pipeline.bench.folding.copies
        self._whole = pipeline.count - (pipeline.last_rows != pipeline.setting.rows)  # micro-batches
        self._tables, self._ops, self._one, self._all = {}, {}, {}, {}
        for seats in pipeline.kinds:
            by_seat = {seat: self._columns(seat, upkeep) for seat in seats}
            slowest = max(seats, key=lambda seat: by_seat[seat][2] @ self._copies) if len(seats) > 1 else seats[0]
            self._tables[seats] = pipeline.table(slowest)
            self._ops[seats], self._one[seats], self._all[seats] = by_seat[slowest]
        self._amounts, self._update_s = list(pipeline.kinds.values()), 0.0
        if upkeep:
            self._update_s = spread([table.update_s for table in self._tables.values()], self._amounts, self._copies)

    def _columns(self, seat: Seat, upkeep: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ops alone and everything, for one micro-batch; and everything, for all."""
        pipeline = self._pipeline
        table, bench = pipeline.table(seat), pipeline.bench
        ops, one = table.rough_s
        one = one + table.accumulate_s if upkeep else one
        total = self._whole * one
        if self._whole < pipeline.count and not seat.is_uneven:
            total += bench.least_s(seat).sum(axis=0) * (
                seat.samples(pipeline.last_rows) / bench.batch_size * seat.inner_share
            )
        return ops, one, total

    def _extra_s(self, cuts: Cuts, turns: int = 1) -> np.ndarray:
        """What each stage adds to its units' time in a whole micro-batch."""
        pipeline = self._pipeline
        if len(pipeline.seats) == 1:
            return np.full(turns, 2 * pipeline.call_s)
        by_run = []
        for run in pipeline.runs[0]:
            (sizes, saved_s), *others = (self._tables[seats].entering(cuts) for seats in run)
            # Given cuts need not have weights on both sides, and then less may cross.
            is_usual = cuts.count - 1 > len(pipeline.seats) * turns and cuts.has_weights_for(
                len(pipeline.seats) * turns
            )
            by_run.append(
                (sizes * is_usual, np.max([saved_s, *(other[1] for other in others)], axis=0) if others else saved_s)
            )
        return entering_s(pipeline.seated, by_run, turns) + 2 * pipeline.call_s

    def _after_s(self, cuts: Cuts, stages: int) -> float:
        return (
            max(self._update_s, self._update_s and self._pipeline.ends_exchange_s(cuts, stages)) + self._pipeline.once_s
        )

    def balanced_s(self, cuts: Cuts) -> float:
        """The step time if each stage had its exact share."""
        pipeline, (runs, sizes), extra_s = self._pipeline, self._pipeline.runs, self._extra_s(cuts)
        columns = [_least([self._one[seats] for seats in run]) for run in runs]
        busy_s = in_runs(cuts, columns, sizes, self._whole, extra_s)
        if extra_s.min() * pipeline.count < -0.1 * busy_s:  # a cut may save bridges, but it never shortens an op
            busy_s = max(busy_s, in_runs(cuts, [self._ops[run[0]] for run in runs], sizes, self._whole, 0 * extra_s))
        if self._whole < pipeline.count:
            total_s = spread(list(self._all.values()), self._amounts, self._copies)
            busy_s = max(busy_s, total_s + self._whole * extra_s.min())
        step_s = busy_s + self._after_s(cuts, len(pipeline.seats))
        return max(step_s, Ending(pipeline, cuts).step_s(columns, self._whole, extra_s)) if self._update_s else step_s

    def along_s(self, spans: Spans) -> float:
        """The busiest mesh's time under these cuts, with its wait for the first stages of the meshes before it."""
        meshes = len(self._pipeline.seats)
        ops_s, one_s, all_s = (spans.sum(_least(list(kind.values()))) for kind in (self._ops, self._one, self._all))
        extra_s = np.maximum(self._extra_s(spans.cuts, len(one_s) // meshes), ops_s - one_s)
        one_s, all_s = one_s + extra_s, all_s + extra_s * self._whole
        by_mesh = self._whole * one_s.reshape(-1, meshes).sum(axis=0)
        by_mesh[1:] += one_s[: meshes - 1].cumsum() * spans.is_chain
        busy_s = max(by_mesh.max(), all_s.reshape(-1, meshes).sum(axis=0).max())
        return float(busy_s) + self._after_s(spans.cuts, len(one_s))

    def swept_s(self, cuts: Cuts, least_s: float, in_flight: np.ndarray | None) -> float:
        """Raise a bound by what whole pieces rule out, and by what memory does with so many micro-batches in flight.

        For each of some step times, every stage in turn takes as much as that time and its memory allow. A time is too
        short if the last stage does not reach the model's end.
        """
        pipeline = self._pipeline
        extra_s = self._extra_s(cuts)
        own_s = extra_s + (extra_s.cumsum() - extra_s) / self._whole  # with the wait for those before
        steps_s = least_s * _STRETCHES
        allowed = (steps_s - self._after_s(cuts, len(own_s))) / self._whole
        waits = cuts.counts @ _least(list(self._one.values())) / self._whole
        kinds = {}
        for seats, table in self._tables.items():
            times, static, kept = np.array([self._one[seats], table.static_bytes, table.kept_bytes]) @ cuts.counts.T
            reducing = (self._whole - 1) * times + cuts.counts @ table.reduce_s  # as in `Ending`
            kinds[seats] = times, times - waits, reducing, static, kept, table.seat.room_bytes
        reach = np.zeros(len(steps_s), dtype=int)
        for stage, (seats, taken_s) in enumerate(zip(pipeline.seats, own_s.tolist(), strict=True)):
            times, starts, reducing, static, kept, room = kinds[seats]
            stops = times.searchsorted(starts[reach] + (allowed - taken_s), "right")
            left_s = self._whole * allowed - (self._whole - 1) * extra_s[stage]
            stops = np.minimum(stops, reducing.searchsorted(reducing[reach] + left_s, "right"))
            if in_flight is not None:
                held = static + in_flight[stage] * kept
                stops = np.minimum(stops, held.searchsorted(held[reach] + room, "right"))
            reach = np.maximum(stops - 1, reach)
        too_short = int((reach < cuts.count - 1).sum())
        return float(steps_s[max(too_short - 1, 0)])


def _least(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.min(columns, axis=0)


def least_excess_bytes(pipeline: Pipeline, spans: Spans) -> float:
    """How far the first mesh's weights, with what it keeps for its backward passes, are over its memory."""
    setting, seat, meshes = pipeline.setting, pipeline.seats[0][0], len(pipeline.seats)
    table, held = (
        pipeline.table(seat),
        in_flight_by_turn(setting.schedule, setting.interleave, meshes, pipeline.count, 0),
    )
    kept_bytes = (held @ spans.sum(table.kept_bytes)[::meshes]).max()
    return float(spans.sum(table.static_bytes)[::meshes].sum() + kept_bytes - seat.room_bytes)


def fullness(pipeline: Pipeline, activations: bool) -> float:
    """Above 1, no cuts leave every stage within its memory, unless they are interleaved."""
    rooms = np.array([max(seats[0].room_bytes, 1) for seats in pipeline.seats])
    tables = {seats: pipeline.table(seats[0]) for seats in pipeline.kinds}
    columns = np.array([tables[seats].static_bytes for seats in pipeline.seats])
    if activations:
        in_flight = flights(pipeline.setting.schedule, len(rooms), pipeline.count)
        columns += in_flight[:, None] * np.array([tables[seats].kept_bytes for seats in pipeline.seats])
    return spread(columns, rooms, pipeline.bench.folding.copies)
