"""A seat is one device's place in one mesh. Seats that would be priced alike are one object."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whale.costmodel.hardware import Site
from whale.ir.cluster import Cluster
from whale.ir.layout import REPLICATED, Mesh, Placement, shard
from whale.ir.members import members


@dataclass(frozen=True, eq=False)
class Seat:
    mesh: Mesh
    rank: int
    site: Site
    engine: int  # equal for seats whose kernels take equal time

    @cached_property
    def place(self) -> tuple[int, int]:
        return divmod(self.rank, self.mesh.shape[1])

    @cached_property
    def inner(self) -> object:
        """Equal for seats that hold the same part along the inner axis, and exchange it at the same cost."""
        shares = self.mesh.shares and self.mesh.shares[1]
        probes = (self.site.all_reduce_s(size, (1,)) for size in (1 << 10, 1 << 26))
        return self.mesh.shape[1], shares, self.place[1], *probes

    @property
    def once_s(self) -> float:
        """What a step costs besides its passes and its variables."""
        return self.site.call_s + self.site.runtime.step_s * self.site.on_gpu

    @property
    def room_bytes(self) -> int:
        return self.site.capacity_bytes - self.site.reserve_bytes

    def samples(self, rows: int) -> int:
        """Its replica's share of a micro-batch."""
        layout = (Placement("sharded", 0, rows), REPLICATED)
        return shard((rows,), layout, self.mesh.shape, self.place, self.mesh.shares)[0]


class Seating:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._shares_cores = any(group.shared_cores for group in cluster.groups)
        sizes = [group.devices for group in cluster.groups for _ in range(group.count)]
        self.node = np.repeat(np.arange(len(sizes)), sizes)  # by device
        self.group = np.repeat(np.arange(len(cluster.groups)), [g.devices * g.count for g in cluster.groups])
        self._by_mesh: dict[object, tuple[Seat, ...]] = {}
        self._by_form: dict[object, tuple[Seat, ...]] = {}
        self._engines: dict[object, int] = {}

    def seats(self, mesh: Mesh, devices_used: int) -> tuple[Seat, ...]:
        """One seat for each class of a mesh's devices. They may belong to an earlier mesh of the same form."""
        crowd = devices_used * self._shares_cores
        if (mesh, crowd) not in self._by_mesh:
            devices = np.array(mesh.devices)
            edges = np.diff(self.node[devices]) != 0
            form = (mesh.shape, mesh.shares, crowd, self.group[devices].tobytes(), edges.tobytes())
            if form not in self._by_form:
                self._by_form[form] = tuple(
                    self._seat(mesh, rank, devices_used, crowd) for rank in members(self.cluster, mesh)
                )
            self._by_mesh[mesh, crowd] = self._by_form[form]
        return self._by_mesh[mesh, crowd]

    def _seat(self, mesh: Mesh, rank: int, devices_used: int, crowd: int) -> Seat:
        group = self.cluster.group_of(mesh.devices[rank])
        engine = (group.device, group.shared_cores and (group.shared_cores, min(crowd, group.devices)))
        site = Site(self.cluster, mesh, devices_used, rank)
        return Seat(mesh, rank, site, self._engines.setdefault(engine, len(self._engines)))

    def nearness(self, first: Mesh, second: Mesh) -> bytes:
        """Equal for pairs of meshes whose counterparts share nodes in the same way."""
        count = min(len(first.devices), len(second.devices))
        if self.node[first.devices[-1]] < self.node[second.devices[0]] and len(self.cluster.groups) == 1:
            return b""
        same = self.node[list(first.devices[:count])] == self.node[list(second.devices[:count])]
        return bytes(same.tobytes()) if same.any() else b""
