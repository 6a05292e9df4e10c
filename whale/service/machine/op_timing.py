"""Time a model's distinct ops on this machine, and store the times."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from whale.errors import InputError
from whale.inputs.local_cluster import local_cluster
from whale.inputs.models import Buildable
from whale.ir.cluster import Cluster
from whale.service.machine.calibration import machine
from whale.service.machine.device_timing import device_name
from whale.service.progress import report
from whale.service.requests import ModelRequest
from whale.store import measurements

if TYPE_CHECKING:
    from whale.profiler.timing import OpTimers

_DEFAULT_BATCH = 8
_ROUNDS = 3
_LARGEST_OP_BYTES = {"gpu": 2**32, "cpu": 2**28}


def measure_ops(request: ModelRequest, source: Buildable, spec: Any) -> str:
    """Time the ops on each kind of device, and say what was done."""
    report("Building the model to time its ops")
    from whale.profiler.batches import resized, spec_from_model, tensors_of
    from whale.profiler.models import load_model
    from whale.profiler.preprocessing import preprocessed_spec

    cluster, model = local_cluster(), load_model(source, spec, request.seq_len)
    spec = spec_from_model(model, request.seq_len) if spec is None else preprocessed_spec(model, spec)
    spec = resized(spec, request.batch_size or tensors_of(spec)[0].shape[0] or _DEFAULT_BATCH)
    count = sum(time_models([(model, spec)], cluster, index) for index in range(len(cluster.groups)))
    names = " and ".join(dict.fromkeys(group.device.name for group in cluster.groups))
    if not count:
        raise InputError(f"No op of the model could be timed on {names}. Try a smaller --batch-size.")
    return f"Timed {count} distinct ops on {names}. Estimates for that device now use these times."


def time_models(
    models: Iterable[tuple[Any, Any]], cluster: Cluster, group_index: int, between: Callable[[], None] = lambda: None
) -> int:
    """Time the ops of models, each given with its batch's spec, and return how many were timed.

    A machine's speed drifts, so the models take turns, and `between` runs twice in each round.
    """
    group = cluster.groups[group_index]
    timers = [_timers(model, spec, cluster, group_index) for model, spec in models]
    for number in range(_ROUNDS):
        report(f"Timing the ops on {group.device.name}, round {number + 1} of {_ROUNDS}")
        for half in (timers[::2], timers[1::2]):
            for found in half:
                found.time_round()
            between()
    cores = group.shared_cores or 1  # a CPU's times are stored as if one core had done all the work
    times = [
        replace(timed, forward_s=timed.forward_s * cores, backward_s=timed.backward_s * cores)
        for found in timers
        for timed in found.times(group.device.name)
    ]
    measurements.save_op_times(machine(), times)
    return len(times)


def _timers(model: Any, spec: Any, cluster: Cluster, group_index: int) -> OpTimers:
    from whale.profiler import timing
    from whale.profiler.trace import trace_model

    device, capture = cluster.groups[group_index].device, trace_model(model, spec).capture
    ops = timing.distinct_ops(capture, min(_LARGEST_OP_BYTES[device.kind], device.memory_bytes // 4))
    where, numbers = device_name(cluster, cluster.devices_of(group_index)[0]), itertools.count(1)
    return timing.OpTimers(capture, ops, where, lambda: report(f"Preparing op {next(numbers)} of {len(ops)}"))
