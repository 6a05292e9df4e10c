"""Measure this machine, and let later estimates use the results."""

from __future__ import annotations

import platform
from dataclasses import replace
from typing import Any

from whale.costmodel.runtimes import runtime_of
from whale.errors import InputError
from whale.inputs.local_cluster import local_cluster, usable_cores
from whale.inputs.models import Buildable
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.service.progress import report
from whale.store import measurements

_MEASURED_BATCH = 8  # when none is given
_LARGEST_OP_BYTES = {"gpu": 2**32, "cpu": 2**28}


def _machine() -> str:
    """A measurement holds for one host with one count of cores."""
    return records.digest([platform.node(), platform.machine(), usable_cores()])


def for_pricing(profile: Profile, cluster: Cluster) -> tuple[Profile, Cluster]:
    """Settle the runtime, and add what was measured on this machine."""
    runtime = runtime_of(cluster, profile.jit_compile)
    cluster = replace(cluster, runtime=runtime, op_times=measurements.op_times(_machine()))
    return profile.with_kernels(runtime.fusion, profile.graph.flash_attention), cluster


def record_run(plan: Plan, step_time_s: float) -> None:
    """Keep a finished run's measured step time beside the predicted one."""
    if step_time_s > 0:
        measurements.save_run(_machine(), plan, step_time_s)


def measure_ops(source: Buildable, spec: Any, batch_size: int | None, seq_len: int | None) -> str:
    """Time a model's distinct ops on this machine's first device, store the times, and say what was done."""
    report("Building the model to time its ops")
    from whale.profiler import timing
    from whale.profiler.batches import resized, spec_from_model, tensors_of
    from whale.profiler.models import load_model
    from whale.profiler.trace import trace_model

    device = local_cluster().groups[0].device
    model = load_model(source, spec, seq_len)
    spec = spec_from_model(model, seq_len) if spec is None else spec
    capture = trace_model(model, resized(spec, batch_size or tensors_of(spec)[0].shape[0] or _MEASURED_BATCH)).capture
    ops = timing.distinct_ops(capture, min(_LARGEST_OP_BYTES[device.kind], device.memory_bytes // 4))
    times = []
    for found in timing.time_ops(capture, ops, f"/device:{device.kind.upper()}:0", device.name):
        times.append(found)
        report(f"Timing op {len(times)} of {len(ops)} on {device.name}")
    if not times:
        raise InputError(f"No op of the model could be timed on {device.name}. Try a smaller --batch-size.")
    measurements.save_op_times(_machine(), times)
    return f"Timed {len(times)} distinct ops on {device.name}. Estimates for that device now use these times."
