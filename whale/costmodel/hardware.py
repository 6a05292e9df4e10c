"""What a mesh's devices and links can do: a roofline for kernels, and latency and bandwidth for collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import ceil, log2, prod

from whale.ir.cluster import Cluster, Link
from whale.ir.layout import Mesh

# Measured: medians over the large kernels and collectives of the published timings that docs/cost-model.md credits.
PRODUCT_EFFICIENCY = 0.70
MEMORY_EFFICIENCY = 0.82
LINK_EFFICIENCY = 0.72
# Assumed.
LAUNCH_S = {"gpu": 8e-6, "cpu": 6e-6}  # to dispatch one kernel from TensorFlow's executor
CALL_S = 3e-4  # to call one routine from Python
HOST_LINK_BYTES_PER_S = 12e9  # between the host and one device
HOST_MEMORY_BYTES_PER_S = 10e9  # one device's share, for an offloaded update
RESERVE_BYTES = {"gpu": 2**30, "cpu": 0}  # CUDA's context, and the workspaces of cuDNN and NCCL


class Site:
    """One stage's mesh. Its devices work in step, so the slowest sets the pace and the smallest the capacity."""

    def __init__(self, cluster: Cluster, mesh: Mesh, devices_used: int) -> None:
        self.cluster, self.mesh = cluster, mesh
        groups = list({id(group): group for group in map(cluster.group_of, mesh.devices)}.values())
        devices = [group.device for group in groups]
        speed = min(g.shared_cores / min(devices_used, g.devices) if g.shared_cores else 1.0 for g in groups)
        self.kind = (tuple(devices), speed, mesh.shape)
        self.overlaps = all(device.kind == "gpu" for device in devices)  # a CPU's copies take its own cores
        self.capacity_bytes = min(device.memory_bytes for device in devices)
        self.reserve_bytes = max(RESERVE_BYTES[device.kind] for device in devices)
        self.launch_s = max(LAUNCH_S[device.kind] for device in devices) / min(speed, 1)
        self._bytes_per_s = min(device.memory_bytes_per_s for device in devices) * MEMORY_EFFICIENCY * speed
        scale = PRODUCT_EFFICIENCY * speed
        self._flops_per_s = {
            "float32": scale * min(device.float32_flops_per_s for device in devices),
            "float16": scale * min(device.float16_flops_per_s for device in devices),
            "bfloat16": scale * min(device.bfloat16_flops_per_s or device.float32_flops_per_s for device in devices),
        }
        self._links: dict[tuple[int, ...], Link] = {}

    def roofline_s(self, flops: float, dtype: str, traffic_bytes: float) -> float:
        rate = self._flops_per_s.get(dtype, self._flops_per_s["float32"])
        return max(flops / rate, traffic_bytes / self._bytes_per_s)

    def kernels_s(self, kernels: int, flops: float, dtype: str, traffic_bytes: float) -> float:
        return max(kernels * self.launch_s, self.roofline_s(flops, dtype, traffic_bytes)) if kernels else 0.0

    def ways(self, axes: Sequence[int]) -> int:
        return prod(self.mesh.shape[axis] for axis in axes)

    def all_reduce_s(self, size_bytes: float, axes: tuple[int, ...]) -> float:
        return 2 * self.all_gather_s(size_bytes, axes)

    def all_gather_s(self, whole_bytes: float, axes: tuple[int, ...]) -> float:
        """A ring's bandwidth and a tree's latency. A reduce-scatter costs the same, and an all-to-all of this size."""
        ways = self.ways(axes)
        if ways == 1:
            return 0.0
        link = self._link_along(axes)
        return ceil(log2(ways)) * link.latency_s + whole_bytes * (ways - 1) / ways / link.bytes_per_s

    def _link_along(self, axes: tuple[int, ...]) -> Link:
        """The slowest group's link. Groups that leave a node at once share its network card."""
        if axes not in self._links:
            devices = [[self.mesh.devices[rank] for rank in ranks] for ranks in self.mesh.groups(axes)]
            self._links[axes] = _slowest(self.cluster, devices)
        return self._links[axes]


def _slowest(cluster: Cluster, groups: Sequence[Sequence[int]]) -> Link:
    spans = [{cluster.node_of(device) for device in devices} for devices in groups]
    leaving = Counter(node for nodes in spans if len(nodes) > 1 for node in nodes)
    links = [cluster.group_of(node).link for node in set().union(*spans)]
    for node, count in leaving.items():
        network = cluster.group_of(node).network
        links.append(Link(network.bytes_per_s / count, network.latency_s))
    return Link(LINK_EFFICIENCY * min(link.bytes_per_s for link in links), max(link.latency_s for link in links))


@lru_cache(maxsize=4096)
def link_between(cluster: Cluster, source: Mesh, target: Mesh) -> Link:
    """The link on which each device of `target` reads from its counterpart in `source`, all at once."""
    count = max(len(source.devices), len(target.devices))
    pairs = [(source.devices[i % len(source.devices)], target.devices[i % len(target.devices)]) for i in range(count)]
    return _slowest(cluster, pairs)


def transfer_s(link: Link, size_bytes: float) -> float:
    return link.latency_s + size_bytes / link.bytes_per_s
