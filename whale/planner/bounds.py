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


def in_runs(cuts: Cuts, columns: Sequence[np.ndarray], stages: Sequence[int], count: int, extra_s: np.ndarray) -> float:
    """The least time for `count` micro-batches, if runs of equal stages take consecutive parts of the model.

    A column has one micro-batch's time for each unit on a run's meshes, and `extra_s` what each stage adds to that.
    """
    if len(columns) == 1:
        return float(columns[0] @ cuts.counts[-1] + extra_s.sum()) / stages[0] * count * bubble_factor(stages[0], count)
    before = np.array(columns) @ cuts.counts.T
    waits = cuts.counts @ np.min(columns, axis=0) + np.minimum(extra_s, 0).sum()
    best, extras_s = None, np.add.reduceat(extra_s, list(accumulate(stages[:-1], initial=0)))
    for number, (totals, size) in enumerate(zip(before, stages, strict=True)):
        first, last = slice(None) if number else slice(1), slice(-1, None) if number == len(stages) - 1 else slice(None)
        loads = (totals[last] - totals[first, None] + extras_s[number]) * (count * bubble_factor(size, count) / size)
        best = loads[0] if best is None else np.maximum(loads + waits[:, None], best[:, None]).min(axis=0)
    return float(best[-1])  # type: ignore[index]


@lru_cache(maxsize=4096)
def flights(schedule: ScheduleName, stages: int, count: int) -> np.ndarray:
    """How many micro-batches each stage has in flight at most."""
    return np.array([warm_up(schedule, stage, stages, 1, count) for stage in range(stages)])


def receiving_s(seated: Seated, cuts: Cuts, stages: int) -> np.ndarray:
    """The least that each stage spends on transfers in a step."""
    size = cuts.least_crossing_bytes if stages > 1 and cuts.has_weights_for(stages) else 0
    found = (
        np.concatenate([seated.least_transfers_s(size)] * (stages // len(seated.seats))) if size else np.zeros(stages)
    )
    found[0] = 0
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

    def runs(self, labels: Labels | None, savers: Savers, cuts: Cuts, shares: bool) -> tuple[list[np.ndarray], float]:
        """For each run of like meshes, each unit's least time for a sample; and what a cut may save of that.

        With `labels` it includes their bridges and replays. With `shares`, a mesh's replicas divide the batch freely.
        """
        bench, columns, saved_s = self._bench, [], 0.0
        seated = bench.seating.of(self._arrangement.meshes)
        for mesh in (self._arrangement.meshes[at] for at in accumulate(seated.runs[1][:-1], initial=0)):
            replicas, width = mesh.shape
            groups, counts = np.unique(bench.seating.group[list(mesh.devices)], return_counts=True)
            kinds = [
                bench.least_s(self._seats[group]).sum(axis=0) / (width * bench.batch_size) for group in groups.tolist()
            ]
            for number, table in enumerate(self._tables(mesh, groups, labels, savers) if labels else ()):
                kinds[number], saved_s = table.floor_s / table.rows, max(saved_s, table.most_saved_s(cuts) / table.rows)
            totals = np.maximum(np.array(kinds) @ bench.folding.copies, 1e-30)
            if shares:  # as in `spread`
                columns.append((kinds / totals[:, None]).min(axis=0) / (counts / width / totals).sum())
            else:  # a later replica may have a sample less, so the first one counts
                columns.append(kinds[int(np.searchsorted(groups, bench.seating.group[mesh.devices[0]]))] / replicas)
        return columns, saved_s / min(run.shape[0] for run in self._arrangement.runs)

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
        if self._whole < pipeline.count and not (seat.mesh.shares and seat.mesh.shares[1]):
            total += bench.least_s(seat).sum(axis=0) * (
                seat.samples(pipeline.last_rows) / bench.batch_size * seat.inner_share
            )
        return ops, one, total

    def _saved_s(self, cuts: Cuts) -> float:
        """A cut replaces bridges with transfers, but never shortens an op."""
        return max(table.most_saved_s(cuts) for table in self._tables.values()) if cuts.count > 2 else 0.0

    def _extra_s(self, cuts: Cuts, stages: int) -> np.ndarray:
        """Each stage's calls and transfers in a whole micro-batch."""
        pipeline = self._pipeline
        part = pipeline.setting.rows / pipeline.bench.batch_size
        part *= cuts.count - 1 > stages  # given cuts need not have weights on both sides
        return receiving_s(pipeline.seated, cuts, stages) * part + 2 * pipeline.call_s

    def _after_s(self, cuts: Cuts, stages: int) -> float:
        return (
            max(self._update_s, self._update_s and self._pipeline.ends_exchange_s(cuts, stages)) + self._pipeline.once_s
        )

    def balanced_s(self, cuts: Cuts) -> float:
        """The step time if each stage had its exact share."""
        pipeline, saved_s = self._pipeline, self._saved_s(cuts)
        runs, sizes = pipeline.runs
        calls_s = self._extra_s(cuts, len(pipeline.seats))
        busy_s = in_runs(
            cuts, [_least([self._one[s] for s in run]) for run in runs], sizes, self._whole, calls_s - saved_s
        )
        if saved_s * pipeline.count > 0.1 * busy_s:
            busy_s = max(busy_s, in_runs(cuts, [self._ops[run[0]] for run in runs], sizes, self._whole, calls_s))
        if self._whole < pipeline.count:
            total_s = spread(list(self._all.values()), self._amounts, self._copies)
            busy_s = max(busy_s, total_s + self._whole * calls_s.min() - pipeline.count * saved_s)
        return busy_s + self._after_s(cuts, len(pipeline.seats))

    def along_s(self, spans: Spans) -> float:
        """The busiest mesh's time under these cuts, with its wait for the first stages of the meshes before it."""
        pipeline, meshes, extra_s = (
            self._pipeline,
            len(self._pipeline.seats),
            self._extra_s(spans.cuts, len(spans.starts)),
        )
        ops_s, one_s, all_s = (spans.sum(_least(list(kind.values()))) for kind in (self._ops, self._one, self._all))
        saved_s = np.minimum(self._saved_s(spans.cuts), one_s - ops_s)
        one_s, all_s = one_s + (extra_s - saved_s), all_s + extra_s * self._whole - saved_s * pipeline.count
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
        extra_s = self._extra_s(cuts, len(pipeline.seats)) - self._saved_s(cuts)
        own_s = extra_s + (extra_s.cumsum() - extra_s) / self._whole  # with the wait for those before
        steps_s = least_s * _STRETCHES
        allowed = (steps_s - self._after_s(cuts, len(own_s))) / self._whole
        waits = cuts.counts @ _least(list(self._one.values())) / self._whole
        kinds = {}
        for seats, table in self._tables.items():
            times, static, kept = np.array([self._one[seats], table.static_bytes, table.kept_bytes]) @ cuts.counts.T
            kinds[seats] = times, times - waits, static, kept, table.seat.room_bytes
        reach = np.zeros(len(steps_s), dtype=int)
        for stage, (seats, taken_s) in enumerate(zip(pipeline.seats, own_s.tolist(), strict=True)):
            times, starts, static, kept, room = kinds[seats]
            stops = times.searchsorted(starts[reach] + (allowed - taken_s), "right")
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
