"""The first bounds on an arrangement, which need none of its pipelines to be priced."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from whale.ir.axes import divide
from whale.ir.layout import Axis, Mesh
from whale.ir.schedule import ScheduleName
from whale.ir.strategy import Savers
from whale.planner.cache import SearchCache
from whale.planner.pipeline.bounds import UpdateBound
from whale.planner.pipeline.candidate import Turns
from whale.planner.pipeline.spreading import bubble_factor, cut_costs_s, most_in_flight, spread, stretches_s
from whale.planner.search.space import Arrangement
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import Labels
from whale.planner.tables.seats import Seat
from whale.planner.tables.unit_costs import CutEffects, UnitCosts


class _Pool(NamedTuple):
    """What all arrangements of the same devices have in common."""

    seats: dict[int, Seat]  # one for each group of nodes
    step_s: float
    call_s: float
    once_s: float
    is_alike: bool
    block_s: float  # the least time of any block in a step, on one device


def _pool(cache: SearchCache, devices: Sequence[int]) -> _Pool:
    if devices not in cache.pools:
        counts = np.bincount(cache.seating.groups_of(devices))
        seats = {group: cache.alone(group, len(devices)) for group in np.flatnonzero(counts).tolist()}
        columns, sites = [cache.least_s(seat) for seat in seats.values()], [seat.site for seat in seats.values()]
        cache.pools[devices] = _Pool(
            seats,
            spread(columns, counts[counts > 0], cache.folding.copies),
            min(site.call_s for site in sites),
            min(site.once_s for site in sites),
            len({seat.engine for seat in seats.values()}) == 1,
            min((cache.folding.block_counts @ np.min(columns, axis=0)).tolist(), default=0.0),
        )
        cache.spend(100)
    return cache.pools[devices]


class ComputeFloor:
    """Each op takes its least time, and the work is spread perfectly over the devices."""

    def __init__(self, cache: SearchCache, arrangement: Arrangement, whole_blocks: bool) -> None:
        self.seats, self.step_s, self.call_s, self.once_s, is_alike, block_s = _pool(cache, arrangement.devices)
        self.has_equal_stages = is_alike and len({(group.dp, group.tp) for group in arrangement.groups}) == 1
        if whole_blocks:
            most = -(-len(cache.structure.blocks) // arrangement.stages)
            self.step_s = max(self.step_s, most * block_s / arrangement.groups[0].mesh_size)


class SampleFloor:
    """Bounds a family for every size of micro-batch at once, by the least time and memory of one sample."""

    def __init__(
        self,
        cache: SearchCache,
        arrangement: Arrangement,
        floor: ComputeFloor,
        labels: Labels | None,
        cuts: Cuts | None,
        shares: bool,
        updates: Sequence[UpdateBound],
    ) -> None:
        """Without `labels` it leaves out bridges, and without `cuts` the bubble. With `shares`, replicas divide the
        batch freely."""
        self._cache, self._arrangement, self._floor, self._labels = cache, arrangement, floor, labels
        self._cuts, self._shares, self._updates = cuts, shares, updates
        self._seats = cache.seating.of_pipeline(arrangement.meshes)
        by_group = np.zeros(len(cache.cluster.groups))
        by_group[list(floor.seats)] = [seat.room_bytes() for seat in floor.seats.values()]
        firsts = np.cumsum([0, *(len(mesh.devices) for mesh in arrangement.meshes[:-1])])
        self._rooms = np.add.reduceat(by_group[cache.seating.groups_of(arrangement.devices)], firsts)
        self._one_sample = functools.cache(self._find_one_sample)

    def could_fit(self, savers: Savers, rows: int, schedule: ScheduleName) -> bool:
        in_flight = most_in_flight(schedule, len(self._rooms), -(-self._cache.batch_size // rows))
        kept_bytes = self._cache.sample_bytes(savers.recompute, savers.attention_blocks) * rows
        return bool(kept_bytes <= (self._rooms / in_flight).sum())

    def step_s(self, savers: Savers, rows: int, turns: Sequence[Turns], is_partial: bool) -> float:
        cache, floor, cuts, stages = self._cache, self._floor, self._cuts, self._arrangement.stages
        cache.spend(120)
        full, is_plain = cache.batch_size // rows, all(found.is_plain for found in turns)
        if cuts is None or not (floor.has_equal_stages or is_plain):
            return 0.0
        savers = savers.without("recompute", "recompute_blocks") if savers.recompute_blocks else savers
        columns, extra_s = self._one_sample(savers, turns[0].schedule, max(found.interleave for found in turns))
        columns, extra_s = [rows * column for column in columns], rows * extra_s + 2 * floor.call_s
        if self._updates and rows < cache.batch_size:  # ZeRO-1 accumulates the same whole gradients
            columns = [a + b for a, b in zip(columns, self._updates[0].accumulate_s, strict=True)]
        piped_s = stretches_s(cuts, columns, self._seats.lengths, full, extra_s)
        bound_s = piped_s if is_plain else piped_s / bubble_factor(stages, full)
        ended_s = (max(bound_s + found.after_s, found.step_s(columns, full, extra_s)) for found in self._updates)
        return min(ended_s, default=bound_s + floor.once_s)

    def _find_one_sample(
        self, savers: Savers, schedule: ScheduleName, interleave: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each unit's least time on each stretch of like meshes, and what each stage adds to that."""
        assert self._cuts is not None
        firsts = (self._arrangement.meshes[at] for at in accumulate(self._seats.lengths[:-1], initial=0))
        columns, effects = zip(*(self._stretch(mesh, savers, self._cuts) for mesh in firsts), strict=True)
        extra_s = cut_costs_s(self._seats, effects, schedule)
        has_weights = self._cuts.has_weights_for(self._arrangement.stages * interleave)
        return list(columns), np.minimum(extra_s if has_weights else 0, extra_s * interleave)

    def _stretch(self, mesh: Mesh, savers: Savers, cuts: Cuts) -> tuple[np.ndarray, CutEffects]:
        cache = self._cache
        groups, counts = cache.seating.census(mesh)
        if tables := self._tables(mesh, groups, savers):
            kinds = [table.floor_s / table.rows for table in tables]
        else:
            seats = (self._floor.seats[group] for group in groups.tolist())
            kinds = [cache.least_s(seat) / (mesh.tp * mesh.cp * cache.batch_size) for seat in seats]
        totals = np.maximum(np.array(kinds) @ cache.folding.copies, 1e-30)
        slowest = int(totals.argmax())
        if self._shares:  # as in `spread`
            column = (kinds / totals[:, None]).min(axis=0) / (counts / mesh.tp / totals).sum()
        else:  # the slowest replica has its even share, but for rounding
            rounding = 1 if len(kinds) == 1 else cache.batch_size // mesh.dp * mesh.dp / cache.batch_size
            column = kinds[slowest] * rounding / mesh.dp
        sizes = saved_s = np.zeros(1)
        if tables and cuts.count > 2:  # some replica has an even share or more, and the slowest no more than that
            sizes, saved_s = (part / (tables[slowest].rows * mesh.dp) for part in tables[slowest].cut_effects(cuts))
        return column, CutEffects(np.zeros_like(sizes) if self._shares else sizes, saved_s)

    def _tables(self, mesh: Mesh, groups: np.ndarray, savers: Savers) -> list[UnitCosts]:
        """Those of one replica on each group of nodes. There are none if a mixed mesh's replicas span nodes."""
        cache, used = self._cache, len(self._arrangement.devices)
        if mesh.roles or self._labels is None:
            return []
        if len(groups) > 1 and np.diff(cache.seating.nodes(mesh).reshape(mesh.shape), axis=Axis.TP).any():
            return []
        # One sample less than the batch gives the instructions of a step with micro-batches.
        rows = cache.batch_size if cache.micro_batch_obstacle else max(cache.batch_size - 1, 1)
        pools = map(cache.cluster.devices_of, groups.tolist()) if len(groups) > 1 else [mesh.devices]
        seats = (cache.seating.seats(Mesh.of(devices, tp=mesh.tp), used)[0] for devices in pools)
        return [cache.tables.table(seat, rows, self._labels, savers) for seat in seats]


class _Passes(NamedTuple):
    """One micro-batch's passes on a replica."""

    total_s: float
    block_s: float  # of the quickest block
    saved_s: float  # the most that a cut spares a stage


class ReplicaFloor:
    """Bounds each size of micro-batch by its price on two replicas alone, which all dp and pp have in common.

    It takes like devices and equal meshes.
    """

    def __init__(
        self,
        cache: SearchCache,
        arrangement: Arrangement,
        floor: ComputeFloor,
        labels: Labels,
        cuts: Cuts,
        leanest: Savers | None,
        whole_blocks: bool,
    ) -> None:
        """`leanest` has the strongest savers, if under those more replicas would hold no less of the variables."""
        self._cache, self._floor, self._labels, self._cuts = cache, floor, labels, cuts
        (group,), self._stages, self._whole_blocks = arrangement.groups, arrangement.stages, whole_blocks
        self._dp, self._seat = group.dp, _two_replicas(cache, arrangement)
        self._static_bytes = self._accumulate_s = 0.0
        if leanest:
            if (key := (self._seat, labels, leanest)) not in cache.replicas:
                table = self._table(leanest, group.dp)
                cache.replicas[key] = (
                    np.array([table.static_bytes, table.accumulate_s]) @ cache.folding.copies
                ).tolist()
            self._static_bytes, self._accumulate_s = cache.replicas[key]

    def _table(self, savers: Savers, rows: int) -> UnitCosts:
        own_rows = min(rows // self._dp * self._seat.mesh.dp, rows)
        return self._cache.tables.table(self._seat, own_rows, self._labels, savers)

    def _room_bytes(self, rows: int, schedule: ScheduleName) -> float:
        """For all that one micro-batch keeps, in all stages."""
        room_bytes = self._seat.room_bytes()
        if self._static_bytes > room_bytes * self._stages:
            return -1.0
        in_flight = most_in_flight(schedule, self._stages, -(-self._cache.batch_size // rows)).tolist()
        return sum(room_bytes / count for count in in_flight) - self._static_bytes / in_flight[0]

    def could_fit(self, savers: Savers, rows: int, schedule: ScheduleName) -> bool:
        room_bytes = self._room_bytes(rows, schedule)
        return room_bytes >= 0 and self._table(_of_a_replica(savers), rows).kept_batch_bytes <= room_bytes

    def step_s(
        self, savers: Savers, rows: int, turns: Sequence[Turns], is_partial: bool, closely: bool = False
    ) -> float:
        """It prices only products and bridges, unless it looks `closely`."""
        cache, floor, stages = self._cache, self._floor, self._stages
        cache.spend(40)
        table = self._table(_of_a_replica(savers), rows)
        plain = self._table(table.savers.without("recompute"), rows) if savers.recompute_blocks else table
        total_s, block_s, saved_s = self._passes(plain, closely)
        if rows < cache.batch_size:
            total_s += self._accumulate_s
        if is_partial:  # it must recompute enough to fit, at the best rate of any block
            counts, lacking = cache.folding.block_counts, plain.kept_batch_bytes
            lacking -= self._room_bytes(rows, turns[0].schedule)
            freed = np.maximum(counts @ (plain.kept_bytes - table.kept_bytes), 1)
            total_s += max(lacking, 0) * float((counts @ (table.quick.all_s - plain.quick.all_s) / freed).min())
        full, interleave = cache.batch_size // rows, max(found.interleave for found in turns)
        mesh_s = (total_s - saved_s * stages * interleave) / stages + 2 * floor.call_s
        step_s = full * mesh_s * (bubble_factor(stages, full) if all(found.is_plain for found in turns) else 1)
        if self._whole_blocks:
            step_s = max(step_s, full * -(-len(cache.structure.blocks) // stages) * (block_s - saved_s))
        return step_s + floor.once_s

    def _passes(self, table: UnitCosts, closely: bool) -> _Passes:
        cache = self._cache
        if (key := (table, self._cuts, closely)) not in cache.replicas:
            times, cuts = (table.priced if closely else table.quick).all_s, self._cuts
            saved_s = float(table.cut_effects(cuts).saved_s.max(initial=0)) if cuts.count > 2 else 0.0
            block_s = min((cache.folding.block_counts @ times).tolist(), default=0.0)
            cache.replicas[key] = _Passes(float(times @ cache.folding.copies), block_s, saved_s)
        return cache.replicas[key]


@functools.cache
def _of_a_replica(savers: Savers) -> Savers:
    return replace(savers, zero=0, offload="none", recompute_blocks=None)


def _two_replicas(cache: SearchCache, arrangement: Arrangement) -> Seat:
    """A seat on the start of the first mesh, with as few replicas as leave its instructions the same."""
    (group,) = arrangement.groups
    shape, roles = divide(group.dp, group.tp, group.division)
    if not roles or not (roles[Axis.DP].experts or roles[Axis.DP].shard_group):
        shape = (min(shape[Axis.DP], 2), *shape[1:])
    devices = group.devices[: prod(shape)]
    used = len(arrangement.devices) if cache.cluster.groups[0].shared_cores else 0
    if (key := (devices, shape, roles, used)) not in cache.replicas:
        cache.replicas[key] = cache.seating.seats(Mesh(tuple(devices), shape, (), roles), len(arrangement.devices))[0]
    return cache.replicas[key]
