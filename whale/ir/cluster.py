"""The devices and links that a plan runs on. Devices are numbered node by node, from 0."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from whale.ir.runtime import Runtime


@dataclass(frozen=True)
class Device:
    """One kind of device. Rates are dense peaks."""

    name: str
    kind: str  # "gpu" or "cpu"
    memory_bytes: int
    memory_bytes_per_s: float
    float32_flops_per_s: float  # of matrix products as TensorFlow runs them: TF32 where the device has it
    float16_flops_per_s: float
    bfloat16_flops_per_s: float | None  # None: no hardware support
    # "measured", "datasheet", "assumed", "given" by a cluster file, or "unknown" until a local GPU is measured
    source: str
    pool_bytes: int | None = None  # what TensorFlow really gets, where the GPU was asked


@dataclass(frozen=True)
class Link:
    """A connection, by its one-way rate."""

    bytes_per_s: float
    latency_s: float
    kind: str = "network"  # or "nvlink", "pcie" or "memory"
    peer_access: bool = True  # on PCIe. Without it, all that GPUs exchange passes through the host's memory


@dataclass(frozen=True)
class NodeGroup:
    """`count` equal nodes."""

    device: Device
    devices: int  # in each node
    count: int
    link: Link  # of each device, to the others in its node
    network: Link  # of each node, shared by its devices
    price_per_hour: float | None = None  # of each node
    # Logical CPU devices of one host take turns on its cores: `device` then describes one core, and this counts them.
    shared_cores: int | None = None
    # Measured: how much longer a step's kernels take than each alone, on one device and on all of a node's.
    step_factors: tuple[float, float] | None = None
    kernel_s: float | None = None  # measured on a CPU: what each kernel adds to a step, beyond its own time
    host_memory_bytes: int | None = None  # of each node, for offloading
    # How many neighbouring devices NVLink joins, if not a node's: whole nodes of a rack, or the cards under a bridge.
    nvlink_domain: int | None = None
    bus: Link | None = None  # between the domains of one node
    network_cards: int | None = None  # of each node. None: as many of the device's usual cards as `network` takes

    @property
    def island(self) -> int:
        """How many neighbouring devices `link` joins."""
        return self.nvlink_domain or self.devices

    def with_steps_of(self, other: NodeGroup) -> NodeGroup:
        """With what timing whole steps has shown of the other."""
        return replace(self, step_factors=other.step_factors, kernel_s=other.kernel_s)

    def __post_init__(self) -> None:
        counts = (self.nvlink_domain, self.network_cards)
        if any(count is not None and not 1 <= count <= 2**20 for count in counts):
            raise ValueError("nvlink_domain and network_cards must be counts")
        if self.nvlink_domain and (self.island % max(1, self.devices) if self.island >= self.devices else not self.bus):
            raise ValueError("nvlink_domain must be whole nodes, or a part of one that has a bus")
        if not all(1e-3 <= factor <= 1e3 for factor in self.step_factors or ()):
            raise ValueError("step_factors must be from 0.001 to 1000")
        if not 0 <= (self.kernel_s or 0) <= 1:
            raise ValueError("kernel_s must be from 0 to 1")


@dataclass(frozen=True)
class OpTime:
    """One op as it was timed on a device of this machine. A CPU's time is for one core."""

    device: str
    type: str
    dtype: str
    flops: float
    bytes: float  # that its forward pass reads and writes
    forward_s: float
    backward_s: float
    gradients: int  # how many of its inputs got one


@dataclass(frozen=True)
class Cluster:
    """Groups of nodes, with what was assumed to describe them, and the software that trains on them."""

    name: str
    groups: tuple[NodeGroup, ...]
    assumptions: tuple[str, ...] = ()
    runtime: Runtime | None = None  # None: what `whale run` would use
    op_times: tuple[OpTime, ...] = field(default=(), repr=False, compare=False)  # from the database; no plan keeps them

    @cached_property
    def _first_devices(self) -> list[int]:
        return [0, *accumulate(group.devices * group.count for group in self.groups)]

    @property
    def is_local(self) -> bool:
        """Whether a machine described itself, as `local` or `local:N`."""
        return self.name.partition(":")[0] == "local"

    @property
    def size(self) -> int:
        return self._first_devices[-1]

    def group_of(self, device: int) -> NodeGroup:
        return self.groups[bisect_right(self._first_devices, device) - 1]

    def node_of(self, device: int) -> int:
        """Identify a device's node by the node's first device."""
        index = bisect_right(self._first_devices, device) - 1
        return device - (device - self._first_devices[index]) % self.groups[index].devices

    def nodes(self, devices: np.ndarray) -> np.ndarray:
        """`node_of` for many devices."""
        return self._firsts(devices, [group.devices for group in self.groups])

    def islands(self, devices: np.ndarray) -> np.ndarray:
        """For each device, the first of those that its `link` reaches."""
        starts = self.nodes(devices)
        wide = self._firsts(devices, [max(group.island, group.devices) for group in self.groups])
        sizes = np.array([group.island for group in self.groups])[self.group_indices(devices)]
        return np.where(devices - starts >= sizes, devices - (devices - starts) % sizes, wide)

    def group_indices(self, devices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_devices, devices, side="right") - 1

    def _firsts(self, devices: np.ndarray, sizes: list[int]) -> np.ndarray:
        index = self.group_indices(devices)
        return devices - (devices - np.array(self._first_devices)[index]) % np.array(sizes)[index]

    def devices_of(self, group_index: int) -> range:
        return range(self._first_devices[group_index], self._first_devices[group_index + 1])
