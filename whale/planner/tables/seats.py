"""A seat is one device's place in one mesh. Seats that would be priced alike are one object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, chain, groupby, pairwise
from math import lcm
from typing import NamedTuple

import numpy as np

from whale.costmodel.hardware import Site
from whale.costmodel.runtimes import runtime_of
from whale.ir.cluster import Cluster, Device
from whale.ir.layout import REPLICATED, Axis, Mesh, Placement, by_axis, shard
from whale.ir.members import members

_LARGE_BYTES = 1 << 40


def joined(parts: Sequence[Sequence[int]]) -> Sequence[int]:
    """Some runs of devices as one. Neighbours stay a range, which costs nothing to slice or to hash."""
    if all(isinstance(part, range) for part in parts) and all(a[-1] + 1 == b[0] for a, b in pairwise(parts)):
        return range(parts[0][0], parts[-1][-1] + 1)
    return tuple(chain(*parts))


@dataclass(frozen=True, eq=False)
class Seat:
    mesh: Mesh
    rank: int
    site: Site
    engine: int  # equal for seats whose kernels take equal time
    _samples: dict[int, int] = field(default_factory=dict, repr=False)

    @cached_property
    def place(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.rank, self.mesh.shape)))

    @cached_property
    def tp_key(self) -> object:
        """Equal for seats that hold the same part along the tp axis, and exchange it at the same cost."""
        axis, context = len(self.mesh.shape) - 1, self.mesh.axes_for("cp")
        with_context = self._probes((*context, axis)) if context else ()
        return self.mesh.tp, self.mesh.shares_on(Axis.TP), self.place[Axis.TP], self._probes((axis,)), with_context

    @cached_property
    def cp_key(self) -> object:
        """The same for its part of the sequence."""
        return (self.mesh.cp, self._probes(self.mesh.axes_for("cp"))) if self.mesh.cp > 1 else None

    def _probes(self, axes: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(self.site.all_reduce_s(size, axes) for size in (1 << 10, 1 << 26))

    @cached_property
    def is_uneven(self) -> bool:
        """Whether the tp axis has shares. Rounding may then leave a shard smaller than `tp_share` says."""
        return bool(self.mesh.shares_on(Axis.TP))

    @cached_property
    def tp_share(self) -> float:
        weights = self.mesh.shares_on(Axis.TP)
        return weights[self.place[Axis.TP]] / sum(weights) if weights else 1 / self.mesh.tp

    def room_bytes(self, margin: float = 0.0) -> float:
        """What is left for tensors, if this part of the capacity stays free."""
        return self.site.capacity_bytes * (1 - margin) - self.site.reserve_bytes

    def samples(self, rows: int) -> int:
        """Its replica's share of a micro-batch."""
        if not self.mesh.shares:
            return -(-(rows - self._replica) // self.mesh.dp)
        if rows not in self._samples:
            layout = by_axis(dp=Placement("sharded", 0, rows), tp=REPLICATED)
            self._samples[rows] = shard((rows,), layout, self.mesh.shape, self.place, self.mesh.shares)[0]
        return self._samples[rows]

    @cached_property
    def _replica(self) -> int:
        return self.rank // (self.mesh.tp * self.mesh.cp)


Links = tuple[tuple[float, int], ...]  # times for a byte, each with how many meshes receive at it
MeshSeats = tuple[Seat, ...]  # one for each class of a mesh's devices. Meshes that are priced alike have the same


class Stretch(NamedTuple):
    """Neighbouring meshes of a pipeline that compute alike, and differ at most in their links."""

    kinds: list[MeshSeats]
    length: int


class PipelineSeats:
    """The seats of all meshes of a pipeline, and the links between those."""

    def __init__(self, seating: Seating, meshes: tuple[Mesh, ...]) -> None:
        self._seating, self._meshes = seating, meshes
        used = sum(len(mesh.devices) for mesh in meshes)
        self.by_mesh = [seating.seats(mesh, used) for mesh in meshes]
        self.kinds = Counter(self.by_mesh)
        self.stages_of = {kind: [at for at, own in enumerate(self.by_mesh) if own is kind] for kind in self.kinds}
        alike = groupby(self.by_mesh, lambda kind: [(seat.engine, seat.mesh.shape, seat.mesh.shares) for seat in kind])
        neighbours = [list(found) for _, found in alike]
        self.stretches = [Stretch(list(dict.fromkeys(found)), len(found)) for found in neighbours]
        self.lengths = [stretch.length for stretch in self.stretches]
        sites = [seat.site for kind in self.kinds for seat in kind]
        self.call_s, self.once_s = min(site.call_s for site in sites), min(site.once_s for site in sites)

    @cached_property
    def hidden_part(self) -> float:
        """The most of the first stage's last backward pass that can hide its reduction."""
        site = self.by_mesh[0][0].site
        return site.runtime.gradient_overlap if site.overlaps or site.tcp_bytes_per_s else 0.0

    @cached_property
    def from_previous(self) -> list[object]:
        """For each mesh, a key of its link from the mesh before. Links that cost the same have equal keys."""
        return [self._link(at - 1, at) for at in range(len(self.by_mesh))]

    @cached_property
    def from_first(self) -> list[object]:
        """The same for its link from the first mesh, which may own some of its weights."""
        return [self._link(0, at) for at in range(len(self.by_mesh))]

    @cached_property
    def byte_s(self) -> np.ndarray:
        """For each mesh, the least time for each of its devices to receive a byte from the mesh before."""
        return np.array([self._byte_s(link, at - 1, at) for at, link in enumerate(self.from_previous)])

    @cached_property
    def from_further(self) -> list[float]:
        """For each mesh, the least part of that time for a byte from further back. A network may beat a node's PCIe."""
        sources = [stages[0] for stages in self.stages_of.values()]
        return [
            min([own_s, *(self._byte_s(self._link(source, at), source, at) for source in sources if source < at - 1)])
            / (own_s or 1)
            for at, own_s in enumerate(self.byte_s.tolist())
        ]

    def _byte_s(self, link: object, source: int, target: int) -> float:
        known = self._seating.byte_s
        if link not in known:
            site = Site(self._seating.cluster, self._meshes[target], 1)
            known[link] = site.transfer_s(self._meshes[source], _LARGE_BYTES) / _LARGE_BYTES
        return known[link]

    @cached_property
    def links(self) -> list[Links]:
        """For each stretch, `byte_s` of its meshes, without the pipeline's first."""
        byte_s = self.byte_s.tolist() if len(self.by_mesh) > 1 else []
        spans = pairwise(accumulate(self.lengths, initial=0))
        return [tuple(Counter(byte_s[max(start, 1) : stop]).items()) for start, stop in spans]

    def _link(self, source: int, target: int) -> object:
        ours, theirs = self._seating.places(self._meshes[source]), self._seating.places(self._meshes[target])
        if ours[-1] < theirs[0] or theirs[-1] < ours[0]:
            return self.by_mesh[source], self.by_mesh[target], None
        near = [self._seating.by_device(self._meshes[at]) for at in (source, target)]
        is_near = near[0][: len(near[1])] == near[1][: len(near[0])]
        return self.by_mesh[source], self.by_mesh[target], is_near.tobytes() if is_near.any() else None


class Seating:
    """Makes the seats of one cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._shares_cores = any(group.shared_cores for group in cluster.groups)
        self._keeps_gathered = runtime_of(cluster).keeps_gathered
        sizes = [group.devices for group in cluster.groups for _ in range(group.count)]
        self.node = np.repeat(np.arange(len(sizes)), sizes)  # by device
        self.group = np.repeat(np.arange(len(cluster.groups)), [g.devices * g.count for g in cluster.groups])
        self._island = cluster.islands(np.arange(cluster.size))
        self._near = np.column_stack([self.node, self._island])
        self._numbers = cache(lambda mesh: np.fromiter(mesh.devices, int, len(mesh.devices)))
        self.by_device = cache(lambda mesh: self._near[self._numbers(mesh)])
        self.places, self.census = cache(self._places), cache(self._census)
        self.of_pipeline = cache(lambda meshes: PipelineSeats(self, meshes))
        self.byte_s: dict[object, float] = {}
        self.devices_seated = 0
        self._by_mesh: dict[object, MeshSeats] = {}
        self._by_pattern: dict[object, MeshSeats] = {}
        self._engines: dict[object, int] = {}
        self._patterns: dict[object, tuple[bytes, bytes]] = {}

    def seats(self, mesh: Mesh, devices_used: int) -> MeshSeats:
        """They may belong to an earlier mesh that has the same shape, and lies on its nodes in the same way."""
        crowd = devices_used if self._shares_cores else 0  # other devices matter only where they share cores
        is_stage = self._keeps_gathered and devices_used > len(mesh.devices)
        if (key := (mesh, crowd, is_stage)) not in self._by_mesh:
            self.devices_seated += len(mesh.devices)
            pattern = mesh.shape, mesh.shares, mesh.roles, crowd, is_stage, self._pattern(mesh)
            if pattern not in self._by_pattern:
                ranks = members(self.cluster, mesh)
                self._by_pattern[pattern] = tuple(self._seat(mesh, rank, devices_used, crowd) for rank in ranks)
            self._by_mesh[key] = self._by_pattern[pattern]
        return self._by_mesh[key]

    def _pattern(self, mesh: Mesh) -> tuple[bytes, bytes]:
        """Its devices' groups, and where their nodes and islands change. A run of devices repeats that of another."""
        first, count, key = mesh.devices[0], len(mesh.devices), object()
        if self.group[first] == self.group[mesh.devices[-1]] and mesh.devices == tuple(range(first, first + count)):
            group = self.cluster.group_of(first)
            offset = first - self.cluster.devices_of(self.group[first]).start
            key = int(self.group[first]), offset % lcm(group.devices, group.island), count
        if key not in self._patterns:
            self._patterns[key] = (
                self.group[self._numbers(mesh)].tobytes(),
                (np.diff(self.by_device(mesh), axis=0) != 0).tobytes(),
            )
        return self._patterns[key]

    def _places(self, mesh: Mesh) -> tuple[int, int]:
        """From the start of its first node or island to its last device. Meshes share neither unless these overlap."""
        first, last = min(mesh.devices), max(mesh.devices)
        return min(self.cluster.node_of(first), int(self._island[first])), last

    def _census(self, mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
        """A mesh's groups of nodes, and how many of its devices each has."""
        counts = np.bincount(self.group[self._numbers(mesh)])
        return np.flatnonzero(counts), counts[counts > 0]

    def counts_of(self, devices: Sequence[int]) -> np.ndarray:
        """How many of some devices each group of nodes has."""
        if not isinstance(devices, range):
            return np.bincount(self.groups_of(devices))
        spans = map(self.cluster.devices_of, range(len(self.cluster.groups)))
        return np.array([len(range(max(span.start, devices.start), min(span.stop, devices.stop))) for span in spans])

    def groups_of(self, devices: Sequence[int]) -> np.ndarray:
        return self.group[slice(devices.start, devices.stop) if isinstance(devices, range) else list(devices)]

    def mix(self, mesh: Mesh) -> frozenset[Device]:
        groups, _ = self.census(mesh)
        return frozenset(self.cluster.groups[group].device for group in groups)

    def _seat(self, mesh: Mesh, rank: int, devices_used: int, crowd: int) -> Seat:
        group = self.cluster.group_of(mesh.devices[rank])
        engine = (group.device, group.shared_cores and (group.shared_cores, min(crowd, group.devices)))
        site = Site(self.cluster, mesh, devices_used, rank)
        return Seat(mesh, rank, site, self._engines.setdefault(engine, len(self._engines)))
