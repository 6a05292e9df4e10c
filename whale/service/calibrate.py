"""`whale calibrate`: measure this machine's devices, links, ops and whole steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from whale.costmodel.measured import STREAM
from whale.inputs.local_cluster import local_cluster, local_cpu_cluster
from whale.inputs.units import format_bits_rate
from whale.ir.cluster import Cluster, OpTime
from whale.service.machine.calibration import calibrated, machine
from whale.service.machine.device_timing import device_name, measure_group, rounded
from whale.service.machine.op_timing import time_models
from whale.service.reference_steps import BATCH, ReferenceSteps
from whale.service.training import hosts
from whale.store import measurements

_MOST_CPU_DEVICES = 8  # to run at once, in the step that shows what sharing the cores costs


def calibrate() -> Cluster:
    """Store what was measured, and return this machine as it was measured."""
    cluster = local_cluster()
    if cores := cluster.groups[0].shared_cores:
        cluster = local_cpu_cluster(str(max(2, min(cores, _MOST_CPU_DEVICES))))
    hosts.join(cluster.size if cores else 1)
    for index in range(len(cluster.groups)):
        _calibrate_group(cluster, index)
    return calibrated(local_cluster())


def _calibrate_group(cluster: Cluster, index: int) -> None:
    node = measure_group(cluster, index)
    measurements.save_calibration(machine(), node)
    # A CPU's speed drifts, so its steps take turns with its ops. A GPU may not have the memory for both at once.
    steps = ReferenceSteps(cluster) if node.device.kind == "cpu" else None
    streams, turns = list[list[OpTime]](), itertools.count()

    def between() -> None:
        if steps:
            steps.time_round()
        if next(turns) % 2 and (steps or not streams):
            streams.append(_stream_times(cluster, index))

    time_models(_references(BATCH[node.device.kind]), cluster, index, between)
    by_size = (sorted(found, key=attrgetter("forward_s")) for found in zip(*streams, strict=True))
    measurements.save_op_times(machine(), [found[len(found) // 2] for found in by_size])
    if index == 0:  # a plan starts from the first device
        measurements.save_calibration(machine(), (steps or ReferenceSteps(cluster)).fit(node))


def _references(size: int) -> Iterator[tuple[Any, Any]]:
    """Each reference model with the spec of a small batch, and with that of a whole one."""
    from whale.profiler import rates
    from whale.profiler.batches import spec_of

    for build in rates.REFERENCES:
        model = build()
        yield from ((model, spec_of(rates.batch_for(model, rows))) for rows in (size // 8, size))


def _stream_times(cluster: Cluster, index: int) -> list[OpTime]:
    """Time an op that only reads and writes memory, from a size that fits in a cache to one that does not."""
    from whale.profiler import rates

    group, name = cluster.groups[index], device_name(cluster, cluster.devices_of(index)[0])
    stream = partial(OpTime, group.device.name, STREAM, "float32", flops=0, backward_s=0, gradients=0)
    sizes = (2**power for power in range(12, 27, 2))
    return [stream(bytes=3 * size, forward_s=rates.chained_s(name, size) * (group.shared_cores or 1)) for size in sizes]


def cluster_file(cluster: Cluster) -> dict[str, Any]:
    """The content of a cluster file for these nodes."""
    nodes = []
    for group in cluster.groups:
        device = group.device
        flops = {
            f"{dtype}_tflops": getattr(device, f"{dtype}_flops_per_s") for dtype in ("float32", "float16", "bfloat16")
        }
        nodes.append(
            {
                "device": device.name,
                "devices": group.devices,
                "count": group.count,
                **({"cores": group.shared_cores} if group.shared_cores else {}),
                "memory": f"{device.memory_bytes // 2**20} MiB",
                "memory_bandwidth": f"{device.memory_bytes_per_s / 1e9:g} GB/s",
                **{key: rounded(rate / 1e12) for key, rate in flops.items() if rate},
                "link": f"{group.link.bytes_per_s / 1e9:g} GB/s",
                "link_latency": f"{group.link.latency_s * 1e6:g} us",
            }
        )
        if sum(found.count for found in cluster.groups) > 1:
            nodes[-1]["network"] = format_bits_rate(rounded(group.network.bytes_per_s))
            nodes[-1]["network_latency"] = f"{rounded(group.network.latency_s) * 1e6:g} us"
    return {"format": 1, "name": "calibrated", "nodes": nodes}
