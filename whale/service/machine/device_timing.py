"""Measure the rates of this machine's devices, and of the links between them."""

from __future__ import annotations

from dataclasses import replace

from whale.costmodel import kernels
from whale.costmodel.topology import efficiency_of, ends_efficiency
from whale.errors import InputError
from whale.ir.cluster import Cluster, Device, Link, NodeGroup
from whale.service.progress import report

_STREAM_BYTES = {"cpu": 2**24, "gpu": 2**28}
_LINK_TEST_BYTES = 64 << 20


def measure_group(cluster: Cluster, index: int) -> NodeGroup:
    """One group of this machine's devices, with the measured rates of its products, its memory and its link."""
    group = cluster.groups[index]
    report(f"Measuring {group.device.name}")
    names = [device_name(cluster, device) for device in cluster.devices_of(index)]
    device = measured_device(group, names[0])
    return replace(group, device=device, link=measured_link(group, names) if len(names) > 1 else group.link)


def device_name(cluster: Cluster, device: int) -> str:
    """TensorFlow's name for a device of this machine."""
    from whale.profiler.timing import count_devices

    found = cluster.group_of(device).device
    if count_devices(found.kind) <= device:
        raise InputError(
            f"TensorFlow does not see {found.kind.upper()} {device} ({found.name}), so it cannot be measured. Install "
            "whale-planner[gpu], or set CUDA_VISIBLE_DEVICES to nothing to measure the CPU."
        )
    return f"/device:{found.kind.upper()}:{device}"


def measured_device(group: NodeGroup, name: str) -> Device:
    """The peaks at which the cost model's roofline gives what was measured."""
    from whale.profiler import rates, tf_gpus

    device, cores = group.device, group.shared_cores or 1
    if device.source == "unknown" and not tf_gpus.has_bfloat16(int(name.rpartition(":")[2])):
        device = replace(device, bfloat16_flops_per_s=None)

    def peak(dtype: str) -> float:
        efficiency = kernels.rates_of(device, dtype).flops_per_s / kernels.peak_flops_per_s(device, dtype)
        return rounded(rates.flops_per_s(name, dtype) / cores / efficiency)

    efficiency = kernels.rates_of(device, "float32").bytes_per_s / device.memory_bytes_per_s
    return replace(
        device,
        memory_bytes_per_s=rounded(rates.bytes_per_s(name, _STREAM_BYTES[device.kind]) / cores / efficiency),
        float32_flops_per_s=peak("float32"),
        float16_flops_per_s=peak("float16"),
        bfloat16_flops_per_s=device.bfloat16_flops_per_s and peak("bfloat16"),
        source="measured",
    )


def measured_link(group: NodeGroup, names: list[str]) -> Link:
    """Between the first and the last device."""
    from whale.executor.links import nccl_bytes_per_s
    from whale.executor.network import Network
    from whale.profiler import rates

    if group.device.kind == "gpu":  # a call's time is mostly TensorFlow's own, so the latency stays as it is assumed
        rate = nccl_bytes_per_s((names[0], names[-1]), Network.current, link_test_bytes(group))
        return replace(group.link, bytes_per_s=rounded(rate / ends_efficiency(group)))
    size = _STREAM_BYTES["cpu"]
    small_s, large_s = (rates.round_trip_s(names[0], names[-1], size_bytes) for size_bytes in (64, size))
    rate = size / max(large_s - small_s, large_s / 10) / efficiency_of(group.link, on_gpus=False)
    return replace(group.link, bytes_per_s=rounded(rate), latency_s=rounded(small_s / 2))


def link_test_bytes(node: NodeGroup) -> int:
    """Enough to fill a fast link, and little of a GPU's memory."""
    return min(_LINK_TEST_BYTES, (node.device.pool_bytes or node.device.memory_bytes) // 16)


def rounded(value: float) -> float:
    """To the four digits that a measurement is worth."""
    return float(f"{value:.4g}")
