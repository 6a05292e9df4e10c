"""Describe this machine, without importing TensorFlow."""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from whale.errors import InputError
from whale.inputs.catalogue import CPU, CPU_LINK, CPU_NETWORK, PLAIN_NODE, find_device
from whale.inputs.cuda_driver import ask_driver
from whale.inputs.units import counted, format_bytes_rate, format_size
from whale.ir.cluster import Cluster, NodeGroup

MAX_CPU_DEVICES = 256
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

_LISTED_GPU = re.compile(r"GPU (\d+):")
_LISTED_SLICE = re.compile(r" *MIG ((?:\dc\.)?\dg\.(\d+)gb)\S* +Device +\d+: \(UUID: ([^)]*)\)")


@dataclass(frozen=True)
class _Gpu:
    index: str
    uuid: str
    name: str
    memory_bytes: int | None  # nvidia-smi may hide that of a GPU in MIG mode
    is_slice: bool = False


def local_cluster() -> Cluster:
    """This machine's visible GPUs, else its CPU as one device."""
    try:
        gpus = _usable(_installed_gpus())
    except (OSError, subprocess.SubprocessError, ValueError):
        cpu = _cpu_cluster("local", 1)
        return replace(cpu, assumptions=("nvidia-smi failed, so no GPU is used.", *cpu.assumptions))
    return _gpu_cluster(gpus) if gpus else _cpu_cluster("local", 1)


def local_cpu_cluster(count: str) -> Cluster:
    """`local:N`: N CPU devices that share this machine's cores and memory."""
    count = count.strip()
    if not (count.isdecimal() and len(count) < 10 and 1 <= int(count) <= MAX_CPU_DEVICES):
        raise InputError(f"local:{count} needs a count of CPU devices from 1 to {MAX_CPU_DEVICES}, as in local:4.")
    return _cpu_cluster(f"local:{int(count)}", int(count))


def allowed_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """As many of those as any container's quota lets it keep busy."""
    quotas = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed_cores(), *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory_bytes() -> int:
    """This machine's memory, within any container's limit."""
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def _cgroup_limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in the named files, for our cgroup and each parent that sets a limit. Version 2 is controller ""."""
    own = Path()
    with contextlib.suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    for group in (own, *own.parents):
        # No limit is written "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            folder = CGROUP_ROOT / controller / group
            numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _cpu_cluster(name: str, devices: int) -> Cluster:
    cores, memory = usable_cores(), host_memory_bytes()
    device = replace(CPU, memory_bytes=memory // devices)
    holders = f"{devices} CPU devices share" if devices > 1 else "One CPU device has"
    assumption = (
        f"{holders} this machine's {counted(cores, 'core')} and {format_size(memory)}, "
        f"at an assumed {CPU.float32_flops_per_s / 1e9:g} GFLOP/s a core."
    )
    return Cluster(name, (NodeGroup(device, devices, 1, CPU_LINK, CPU_NETWORK, shared_cores=cores),), (assumption,))


def _gpu_cluster(gpus: list[_Gpu]) -> Cluster:
    groups: list[NodeGroup] = []
    assumptions: list[str] = []
    for name, run in groupby(gpus, key=lambda gpu: gpu.name):
        # A GPU without memory of its own, such as the GB10, uses the host's.
        sizes = [gpu.memory_bytes or host_memory_bytes() for gpu in run]
        if found := find_device(name):
            entry = found.entry
            device = replace(entry.device, memory_bytes=min(sizes))
        else:
            entry = PLAIN_NODE
            device = replace(entry.device, name=name, memory_bytes=min(sizes), source="unknown")
            assumptions.append(f"{name} is not in the catalogue and is measured before its first plan.")
        if entry.is_mig_slice:
            assumptions.append(f"One MIG slice is used, {device.name}, with its share of the whole GPU's rates.")
        if len(sizes) > 1:
            rate = format_bytes_rate(entry.link.bytes_per_s)
            assumptions.append(f"{device.name} devices are joined by {entry.link_name} at {rate}.")
        # A node holds one kind of device, so a mixed machine becomes several nodes whose network is its bus.
        host_bytes = host_memory_bytes() * len(sizes) // len(gpus)
        groups.append(NodeGroup(device, len(sizes), 1, entry.link, entry.bus, host_memory_bytes=host_bytes))
    if len(groups) > 1:
        assumptions.append("Different GPUs are joined by PCIe.")
    return Cluster("local", tuple(groups), tuple(dict.fromkeys(assumptions)))


def _installed_gpus() -> list[_Gpu]:
    command = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except FileNotFoundError:
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines() if line.strip()]
    return [_Gpu(index, uuid, name, int(mib) * 2**20 if mib.isdecimal() else None) for index, uuid, name, mib in rows]


def _usable(installed: list[_Gpu]) -> list[_Gpu]:
    """The devices that TensorFlow will see, in its order."""
    if not installed:
        return []
    slices = _mig_slices(installed)
    visible = _visible(installed, slices)
    # CUDA prefers a slice to any whole GPU, and NCCL cannot join it to another device.
    for gpu in visible:
        if gpu.is_slice:
            return [gpu]
        if part := next((part for part in slices if part.index == gpu.index), None):
            return [part]
    by_name = {gpu.name: gpu for gpu in installed}
    if len(by_name) > 1:  # CUDA puts the fastest first, and nvidia-smi goes by the bus
        names = [gpu.name for gpu in ask_driver()]
        if names and all(name in by_name for name in names):
            return [by_name[name] for name in names]
    return visible


def _mig_slices(installed: list[_Gpu]) -> list[_Gpu]:
    """The MIG slices that `nvidia-smi -L` lists, each with the index of its GPU."""
    output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False, timeout=30).stdout
    names = {gpu.index: gpu.name for gpu in installed}
    slices, index = [], ""
    for line in output.splitlines():
        if gpu := _LISTED_GPU.match(line):
            index = gpu[1]
        elif index in names and (part := _LISTED_SLICE.match(line)):
            profile, gigabytes, uuid = part.groups()
            slices.append(_Gpu(index, uuid, f"{names[index]} MIG {profile}", int(gigabytes) * 2**30, is_slice=True))
    return slices


def _visible(gpus: list[_Gpu], slices: list[_Gpu]) -> list[_Gpu]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: indices or UUID prefixes, up to the first that names nothing."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return gpus
    visible: list[_Gpu] = []
    for word in map(str.strip, setting.split(",")):
        if word.startswith(("GPU-", "MIG-")):
            named = [gpu for gpu in (*gpus, *slices) if gpu.uuid.startswith(word)]
        else:
            named = [gpu for gpu in gpus if word == gpu.index]
        if len(named) != 1 or named[0] in visible:
            break
        visible.append(named[0])
    return visible
