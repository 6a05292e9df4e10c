"""What a device of a mesh, and the mesh's links, can do under a runtime."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from whale.costmodel import kernels, shared_cores
from whale.costmodel.capacity import usable_bytes
from whale.costmodel.collectives import collective_s
from whale.costmodel.measured import STREAM, MeasuredOps
from whale.costmodel.runtimes import runtime_of
from whale.costmodel.topology import Spread, Topology, spread, wired
from whale.ir.cluster import Cluster
from whale.ir.instructions import MoveKind
from whale.ir.layout import Mesh
from whale.ir.plan import Memory
from whale.ir.schedule import SCHEDULES, ScheduleName

# Assumed.
CALL_S = 3e-4  # to call one routine from Python, on a CPU
CPU_LAUNCH_S = 6e-6  # for TensorFlow's executor to dispatch one kernel
HOST_LINK_BYTES_PER_S = 12e9  # between the host and one device
HOST_MEMORY_BYTES_PER_S = 10e9  # one device's share, for an offloaded update

# Measured on two one-core hosts: how much longer a pass takes when gRPC moves a pipeline's tensors on the same core.
RELAY_S = 5e-3
# Likewise: the gradients that one core can exchange through gRPC and add up, if it does nothing else.
TCP_CORE_BYTES_PER_S = 1.5e8


class Site:
    """One device of a stage's mesh, with the links of the whole mesh."""

    def __init__(self, cluster: Cluster, mesh: Mesh, devices_used: int, rank: int = 0) -> None:
        self.cluster, self.mesh, self.runtime = cluster, mesh, runtime_of(cluster)
        group, runtime = cluster.group_of(mesh.devices[rank]), self.runtime
        self.device, self.on_gpu = group.device, group.device.kind == "gpu"
        at_work = min(devices_used, group.devices)
        self._cores, self.speed = shared_cores.cores_each(group, at_work), shared_cores.speed(group, at_work)
        self.kind = (self.device, self.speed, group.kernel_s, mesh.shape)
        self.overlaps = self.on_gpu  # a CPU's copies take its own cores
        self.uses_tensorflow_nccl = self.on_gpu and runtime.traits.tensorflow_transport
        self.call_s = runtime.call_s if self.on_gpu else CALL_S
        self.once_s = self.call_s + (runtime.step_s if self.on_gpu else 0.0)  # besides the passes and the variables
        self.launch_s = runtime.launch_s if self.on_gpu else CPU_LAUNCH_S / min(self.speed, 1)
        self.kernel_s = (group.kernel_s or 0.0) / min(self._cores, 1)
        self.collective_launch_s = runtime.collective_launch_s if self.on_gpu else self.launch_s
        self.waits = 1 - runtime.run_ahead if self.on_gpu else 1.0  # for this part of an op's own launches
        # The allocator's waste is charged to the capacity, so that the planner can add up plain tensors.
        self.waste = 1 + runtime.fragmentation if self.on_gpu else 1.0
        self.usable_bytes = usable_bytes(self.device, runtime)
        self.capacity_bytes = int(self.usable_bytes / self.waste)
        self.reserve_bytes = int(runtime.reserve_bytes / self.waste) if self.on_gpu else 0
        self.product_factor, self.traffic_factor = 1 / self.speed, 1 / self.speed
        if self.on_gpu:
            self.product_factor *= runtime.product_factor * kernels.chip_number(self.device, "sustained_factor")
            self.traffic_factor *= runtime.traffic_factor
        self.keeps_gathered = runtime.keeps_gathered and devices_used > len(mesh.devices)
        self.expert_factor = runtime.expert_factor if self.on_gpu else 1.0
        self.priced: dict[object, tuple[float, float]] = {}  # for those who price tasks here
        self._rates: dict[str, kernels.Rates] = {}
        self._topologies: dict[object, Topology] = {}

    @cached_property
    def measured(self) -> MeasuredOps:
        return MeasuredOps(self.cluster.op_times, self.device)

    def in_a_step(self, timed_s: tuple[float, float]) -> tuple[float, float]:
        """What an op's two passes take in a step, given their times alone."""
        return timed_s[0] / self.speed, timed_s[1] / self.speed

    def rates(self, dtype: str) -> kernels.Rates:
        if dtype not in self._rates:
            self._rates[dtype] = kernels.rates_of(self.device, dtype)
        return self._rates[dtype]

    def stream_s(self, count: float, traffic_bytes: float) -> float:
        """The device's time for so many kernels that only pass over memory."""
        rates = self.rates("float32")
        return count * (rates.floor_s or self.launch_s) + traffic_bytes / rates.bytes_per_s * self.traffic_factor

    def variable_kernels_s(self, count: int, traffic_bytes: float) -> float:
        """The same for a chain of kernels on one variable. Calibration times those as they run in a step."""
        found = (
            self.measured.times(STREAM, "float32", 0, traffic_bytes / count, 0) if count and not self.on_gpu else None
        )
        return count * found[0] / self._cores if found else self.stream_s(count, traffic_bytes)

    def hidden(self, overlap: float) -> float:
        """The part of some communication that compute hides on this device, given the runtime's part."""
        return overlap if self.overlaps else 0.0

    def ways(self, axes: Sequence[int]) -> int:
        return prod(self.mesh.shape[axis] for axis in axes)

    def all_reduce_s(self, size_bytes: float, axes: tuple[int, ...]) -> float:
        return self.collective_s("all_reduce", size_bytes, axes)

    def all_gather_s(self, whole_bytes: float, axes: tuple[int, ...]) -> float:
        return self.collective_s("all_gather", whole_bytes, axes)

    def collective_s(self, kind: MoveKind, size_bytes: float, axes: tuple[int, ...], of_weights: bool = False) -> float:
        if self.ways(axes) == 1:
            return 0.0
        return collective_s(*self.as_issued(kind, size_bytes, axes), self.topology(axes, of_weights))

    def as_issued(self, kind: MoveKind, size_bytes: float, axes: tuple[int, ...]) -> tuple[MoveKind, float]:
        """TensorFlow has no all-to-all between hosts' GPUs, so Whale gathers all members' buffers in its place."""
        if kind == "all_to_all" and self.uses_tensorflow_nccl and _along(self._wiring, self.mesh, axes).spans_nodes:
            return "all_gather", size_bytes * self.ways(axes)
        return kind, size_bytes

    def topology(self, axes: tuple[int, ...], of_weights: bool = False) -> Topology:
        """The wires along some axes, as the runtime uses them."""
        if (key := (axes, of_weights)) not in self._topologies:
            factor = self.runtime.reduction_factor if of_weights else 1.0
            self._topologies[key] = self._as_used(_along(self._wiring, self.mesh, axes), factor)
        return self._topologies[key]

    def _as_used(self, found: Spread, between_factor: float) -> Topology:
        where, runtime = wired(found), self.runtime
        if not self.on_gpu:
            return where
        inside = where.inside.slowed(runtime.collective_factor)
        is_network = any(link.kind == "network" for link, _ in found.between)
        factor = runtime.network_factor * between_factor if is_network else runtime.collective_factor
        return where._replace(inside=inside, between=where.between.slowed(factor))

    @cached_property
    def _wiring(self) -> Cluster:
        return Cluster("", self.cluster.groups)

    def transfer_s(self, source: Mesh, size_bytes: float) -> float:
        """Each device reads so much from its counterpart in another mesh, all at once."""
        seconds = collective_s("send", size_bytes, self._as_used(_across(self._wiring, source, self.mesh), 1.0))
        return seconds * self.runtime.send_factor if self.on_gpu else seconds

    def relay_s(self, meshes: Sequence[Mesh]) -> float:
        """What each pass loses to its transfers, in a pipeline across hosts' CPUs. No schedule hides this."""
        if self.on_gpu or len({self.cluster.node_of(mesh.devices[0]) for mesh in meshes}) == 1:
            return 0.0
        return RELAY_S / max(1, self._cores)

    @cached_property
    def tcp_bytes_per_s(self) -> float | None:
        """The most gradients that its cores can reduce, if it is a CPU whose mesh spans hosts."""
        spans_hosts = not self.on_gpu and len(set(map(self.cluster.node_of, self.mesh.devices))) > 1
        return TCP_CORE_BYTES_PER_S * self._cores if spans_hosts else None

    def receives_ahead(self, source: Mesh, schedule: ScheduleName) -> bool:
        """Whether what comes from another mesh travels while this one computes. Whale's executor does that between
        hosts' CPUs, and the eager schedule leaves it the time."""
        if self.on_gpu or not (SCHEDULES[schedule].receives_ahead and self.runtime.traits.tensorflow_transport):
            return False
        return _across(self._wiring, source, self.mesh).spans_nodes


def fullest_of(memories: Sequence[Memory]) -> Memory:
    """The device that overflows the most. If all fit, the one that fills the largest part of its capacity."""
    return max(
        memories,
        key=lambda held: (max(0, held.excess_bytes), held.peak_bytes / held.capacity_bytes),
    )


@lru_cache(maxsize=1024)
def wiring_of_stages(cluster: Cluster, meshes: tuple[Mesh, ...]) -> tuple[int, ...]:
    """A number for each mesh of a pipeline. Two share one if they and the meshes before them are wired alike."""
    if len(meshes) < 3:
        return tuple(range(len(meshes)))
    found, numbers = [], dict[bytes, int]()
    for before, mesh in zip((meshes[-1], *meshes[:-1]), meshes, strict=True):
        devices = np.array([*before.devices, *mesh.devices])
        nodes, islands = cluster.nodes(devices), cluster.islands(devices)
        places = [devices - nodes[-1], nodes - nodes[-1], islands - islands[-1], cluster.group_indices(devices)]
        found.append(numbers.setdefault(np.array(places).tobytes(), len(numbers)))
    return tuple(found)


@lru_cache(maxsize=4096)
def _along(cluster: Cluster, mesh: Mesh, axes: tuple[int, ...]) -> Spread:
    devices = np.moveaxis(np.reshape(mesh.devices, mesh.shape), axes, range(-len(axes), 0))
    return spread(cluster, devices.reshape(-1, prod(mesh.shape[axis] for axis in axes)))


@lru_cache(maxsize=4096)
def _across(cluster: Cluster, source: Mesh, target: Mesh) -> Spread:
    count = max(len(source.devices), len(target.devices))
    return spread(cluster, np.column_stack([np.resize(mesh.devices, count) for mesh in (source, target)]))
