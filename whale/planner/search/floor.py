"""The first bounds on an arrangement, which need no micro-batch to be priced."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from whale.ir.layout import Axis, Mesh
from whale.ir.strategy import Savers
from whale.planner.cache import SearchCache
from whale.planner.pipeline.spreading import spread
from whale.planner.search.space import Arrangement
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import Labels
from whale.planner.tables.unit_costs import CutEffects, UnitCosts


class ComputeFloor:
    """Each op takes its least time, and the work is spread perfectly over the devices."""

    def __init__(self, cache: SearchCache, arrangement: Arrangement) -> None:
        self._cache, self._arrangement = cache, arrangement
        self._groups = cache.seating.group[list(arrangement.devices)]
        counts, copies = np.bincount(self._groups), cache.folding.copies
        self._seats = {int(group): cache.alone(int(group), len(self._groups)) for group in np.flatnonzero(counts)}
        seats, counts = list(self._seats.values()), counts[counts > 0]
        shapes = {(group.dp, group.tp) for group in arrangement.groups}
        self.has_equal_stages = len({seat.engine for seat in seats}) == len(shapes) == 1
        self.call_s, self.once_s = min(seat.site.call_s for seat in seats), min(seat.site.once_s for seat in seats)
        self.step_s = spread([cache.least_s(seat) for seat in seats], counts, copies)

    def rooms(self) -> np.ndarray:
        """The bytes that each mesh has for tensors."""
        by_group = np.array([self._seats[g].room_bytes if g in self._seats else 0 for g in range(max(self._seats) + 1)])
        sizes = [len(mesh.devices) for mesh in self._arrangement.meshes]
        return np.add.reduceat(by_group[self._groups], np.cumsum([0, *sizes[:-1]]))

    def stretches(
        self, labels: Labels | None, savers: Savers, cuts: Cuts, shares: bool
    ) -> tuple[list[np.ndarray], list[CutEffects]]:
        """For each stretch of like meshes, and one sample: each unit's least time, and the effects of cuts.

        With `labels` the times include bridges and recomputation. With `shares`, replicas divide the batch freely.
        """
        cache, columns, effects = self._cache, [], []
        lengths = cache.seating.of_pipeline(self._arrangement.meshes).lengths
        for mesh in (self._arrangement.meshes[at] for at in accumulate(lengths[:-1], initial=0)):
            groups, counts = cache.seating.census(mesh)
            if tables := self._tables(mesh, groups, labels, savers) if labels else []:
                kinds = [table.floor_s / table.rows for table in tables]
            else:
                kinds = [
                    cache.least_s(self._seats[group]) / (mesh.tp * mesh.cp * cache.batch_size)
                    for group in groups.tolist()
                ]
            totals = np.maximum(np.array(kinds) @ cache.folding.copies, 1e-30)
            slowest = int(totals.argmax())
            if shares:  # as in `spread`
                columns.append((kinds / totals[:, None]).min(axis=0) / (counts / mesh.tp / totals).sum())
            else:  # the slowest replica has its even share, but for rounding
                rounding = 1 if len(kinds) == 1 else cache.batch_size // mesh.dp * mesh.dp / cache.batch_size
                columns.append(kinds[slowest] * rounding / mesh.dp)
            sizes = saved_s = np.zeros(1)
            if tables and cuts.count > 2:  # some replica has an even share or more, and the slowest no more than that
                sizes, saved_s = (part / (tables[slowest].rows * mesh.dp) for part in tables[slowest].cut_effects(cuts))
            effects.append(CutEffects(np.zeros_like(sizes) if shares else sizes, saved_s))
        return columns, effects

    def _tables(self, mesh: Mesh, groups: np.ndarray, labels: Labels, savers: Savers) -> list[UnitCosts]:
        """Those of one replica on each group of nodes. There are none if a mixed mesh's replicas span nodes."""
        cache = self._cache
        if mesh.roles:
            return []
        if len(groups) > 1 and np.diff(cache.seating.nodes(mesh).reshape(mesh.shape), axis=Axis.TP).any():
            return []
        # One sample less than the batch gives the instructions of a step with micro-batches.
        rows = cache.batch_size if cache.micro_batch_obstacle else max(cache.batch_size - 1, 1)
        pools = map(cache.cluster.devices_of, groups.tolist()) if len(groups) > 1 else [mesh.devices]
        seats = (cache.seating.seats(Mesh.of(devices, tp=mesh.tp), len(self._groups))[0] for devices in pools)
        return [cache.tables.table(seat, rows, labels, savers) for seat in seats]
