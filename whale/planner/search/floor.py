"""The first bounds on an arrangement, which need none of its pipelines to be priced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf, prod
from typing import NamedTuple

import numpy as np

from whale.ir.axes import divide
from whale.ir.layout import Axis, Mesh
from whale.ir.schedule import ScheduleName
from whale.ir.strategy import Savers
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Turns
from whale.planner.pipeline.rough import NO_EFFECTS, Holdings, Passes, Rough
from whale.planner.pipeline.spreading import bubble_factor, most_in_flight, spread
from whale.planner.search.space import Arrangement
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import Labels
from whale.planner.tables.least_costs import of_passes
from whale.planner.tables.seats import Seat
from whale.planner.tables.unit_costs import CutEffects, Precision, UnitCosts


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
        counts = cache.seating.counts_of(devices)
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
        if self.has_equal_stages and not cache.structure.fewest_experts:  # some replica has a whole number of samples
            self.step_s *= -(-cache.batch_size // arrangement.dp) * arrangement.dp / cache.batch_size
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
        holdings: Callable[[int], Sequence[Holdings | None]],
    ) -> None:
        """Without `labels` it leaves out bridges, and without `cuts` the bubble. With `shares`, replicas divide the
        batch freely. `holdings` gives the ways to keep the variables, for some rows."""
        self._cache, self._arrangement, self._floor, self._labels = cache, arrangement, floor, labels
        self._cuts, self._shares, self._holdings = cuts, shares, holdings
        self._seats = cache.seating.of_pipeline(arrangement.meshes)
        self._firsts = [arrangement.meshes[at] for at in accumulate(self._seats.lengths[:-1], initial=0)]
        self._room_bytes, self._one_sample = functools.cache(self._find_room_bytes), functools.cache(self._passes)

    def could_fit(self, savers: Savers, rows: int, schedule: ScheduleName) -> bool:
        kept_bytes = self._cache.sample_bytes(savers.recompute, savers.attention_blocks) * rows
        return kept_bytes <= self._room_bytes(schedule, -(-self._cache.batch_size // rows))

    def _find_room_bytes(self, schedule: ScheduleName, micro_batches: int) -> float:
        """For all that one micro-batch keeps, in all stages."""
        return float((self._rooms / most_in_flight(schedule, len(self._rooms), micro_batches)).sum())

    @functools.cached_property
    def _rooms(self) -> np.ndarray:
        by_group, arrangement = np.zeros(len(self._cache.cluster.groups)), self._arrangement
        by_group[list(self._floor.seats)] = [seat.room_bytes() for seat in self._floor.seats.values()]
        firsts = np.cumsum([0, *(len(mesh.devices) for mesh in arrangement.meshes[:-1])])
        return np.add.reduceat(by_group[self._cache.seating.groups_of(arrangement.devices)], firsts)

    def step_s(
        self, savers: Savers, rows: int, turns: Sequence[Turns], is_partial: bool, closely: bool = False
    ) -> float:
        """It leaves out the variables, unless it looks `closely`."""
        cache, (full, rest) = self._cache, divmod(self._cache.batch_size, rows)
        if self._cuts is None:
            return 0.0
        cache.spend(50)
        rough, passes = Rough(self._seats, self._cuts, turns), self._one_sample(of_passes(savers))
        samples, last = ([self._samples(mesh, count) for mesh in self._firsts] for count in (rows, rest))
        shares, forward_s = rough.shares(passes, samples), passes[0].forward_s * samples[0]
        ends = rough.shares(passes, last) if rest else [(0.0, 0.0)] * len(passes)
        options = self._holdings(rows) if closely else [None]
        return min([rough.step_s(full, shares, ends, forward_s, held) for held in options], default=inf)

    def _samples(self, mesh: Mesh, rows: int) -> float:
        """The slowest replica has its even share, but for rounding. Mixed ones with shares count as one."""
        if self._shares:
            return rows
        return -(-rows // mesh.dp) if len(self._cache.seating.census(mesh)[0]) == 1 else rows // mesh.dp

    def _passes(self, savers: Savers) -> list[Passes]:
        """Those of one sample, on each stretch of like meshes."""
        cache, found, at = self._cache, [], 0
        for mesh, length in zip(self._firsts, self._seats.lengths, strict=True):
            kind, at = self._seats.by_mesh[at], at + length
            is_plain = len(kind) == 1 and not self._shares
            replica = (cache.pricing.replica_kind(kind[0]), bool(mesh.roles)) if is_plain else kind
            if (key := (replica, self._shares, self._labels, savers, self._cuts)) not in cache.passes:
                cache.spend(300)
                cache.passes[key] = self._stretch(mesh, savers)
            found.append(cache.passes[key])
        return found

    def _stretch(self, mesh: Mesh, savers: Savers) -> Passes:
        cache, cuts = self._cache, self._cuts
        assert cuts is not None
        groups, counts = cache.seating.census(mesh)
        if tables := self._tables(mesh, groups, savers):
            times = [table.passes("bridges") for table in tables]
            kinds = [found.all_s / tables[0].rows for found in times]
        else:
            seats = (self._floor.seats[group] for group in groups.tolist())
            kinds = [cache.least_s(seat) / (mesh.tp * mesh.cp * cache.batch_size) for seat in seats]
        totals = np.maximum(np.array(kinds) @ cache.folding.copies, 1e-30)
        slowest, forward_s, effects = int(totals.argmax()), 0.0, NO_EFFECTS
        column = kinds[slowest]
        if self._shares:  # as in `spread`
            column = (kinds / totals[:, None]).min(axis=0) / (counts / mesh.tp / totals).sum()
        elif tables:
            forward_s = float(times[slowest].forward_s @ cache.folding.copies) / tables[0].rows
        if tables and cuts.count > 2:  # with shares, the slowest replica has no more than an even one
            sizes, saved_s = (part / tables[0].rows for part in tables[slowest].cut_effects(cuts, "bridges"))
            effects = CutEffects(0 * sizes, saved_s / mesh.dp) if self._shares else CutEffects(sizes, saved_s)
        return Passes(cache, cuts, column, forward_s, effects)

    def _tables(self, mesh: Mesh, groups: np.ndarray, savers: Savers) -> list[UnitCosts]:
        """Those of one replica on each group of nodes. There are none if a mixed mesh's replicas span several."""
        cache, used = self._cache, len(self._arrangement.devices)
        if mesh.roles or self._labels is None:
            return []
        if len(groups) > 1 and np.diff(cache.seating.groups_of(mesh.devices).reshape(mesh.shape), axis=Axis.TP).any():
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
            precision: Precision = "all" if closely else "products"
            times, cuts = (table.priced if closely else table.quick).all_s, self._cuts
            saved_s = float(table.cut_effects(cuts, precision).saved_s.max(initial=0)) if cuts.count > 2 else 0.0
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
