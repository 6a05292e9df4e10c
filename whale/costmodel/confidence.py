"""How far an estimate can be trusted: its error range, and what no measurement backs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whale.costmodel.fitted import NUMBERS
from whale.costmodel.kernels import chip_of
from whale.costmodel.runtimes import EXECUTED, RUNTIMES, runtime_of
from whale.ir.cluster import Cluster, NodeGroup
from whale.ir.program import Assignment, Program
from whale.ir.runtime import Runtime, Stack
from whale.ir.units import splits_weight

# Assumed. What is measured is in fitted.json: the ninth decile of the errors on sources that the fit left out.
UNBACKED_TIME_ERROR = 0.5
UNBACKED_WIDENING = 1.25  # of the runtime's own error, where that is the more
CPU_TIME_ERRORS = {True: 0.5, False: 2.0}  # by whether it was calibrated
MOST_MARGIN = 0.1
CPU_MEMORY_ERROR = 0.25  # measured: `python -m benchmarks.accuracy --only local`

# What the published runs of each stack have, beyond data parallelism and accumulation.
_SHARDED = ("recompute", "zero=1", "zero=2", "zero=3")
_PARALLEL = ("split weights", "a pipeline", "sequence_parallel")
_TODAY = (*_SHARDED, *_PARALLEL, "cp", "tp_overlap", "fp8")
_BACKED: dict[Stack | None, tuple[str, ...]] = {
    "megatron": (*_PARALLEL, "recompute", "zero=1"),
    "fsdp": _SHARDED,
    "megatron-core": (*_TODAY, "routed experts", "mxfp8", "nvfp4"),
    "torchtitan": (*_TODAY, "recompute_blocks"),
}
_ASSUMED = {
    "none": "prices kernels one by one",
    "compiler": "fuses ops as a compiler would",
    "library": "fuses ops as handwritten layers would",
}


def _groups(assignment: Assignment, cluster: Cluster) -> list[NodeGroup]:
    return [cluster.groups[at] for at in np.unique(cluster.group_indices(np.array(assignment.devices))).tolist()]


def _unmeasured(program: Program, stack: Stack | None) -> list[str]:
    """The parts of a plan that no published run of its stack has."""
    assignment, graph, savers = program.assignment, program.graph, program.assignment.savers
    has_tp = any(len(mesh.devices) > mesh.dp * mesh.cp for mesh in assignment.meshes)
    choices = (choice for choices in assignment.splits.values() for choice in choices)
    parts = {
        "split weights": has_tp and any(map(splits_weight, choices)),
        "a pipeline": len(assignment.meshes) > 1,
        "cp": assignment.meshes[0].cp > 1,
        "routed experts": program.structure.fewest_experts > 0,
        "schedule=zero_bubble": assignment.schedule == "zero_bubble",
        **{f"zero={savers.zero}" if key == "zero" else key: True for key in savers.in_use()},
        str(graph.product_format): graph.product_format is not None,
        "flash attention": graph.flash_attention and stack in EXECUTED,
    }
    return [part for part, is_used in parts.items() if is_used and part not in _BACKED.get(stack, ())]


def _has_known_numbers(runtime: Runtime) -> bool:
    """Whether they are its stack's, or were fitted to the user's own runs."""
    known = RUNTIMES[str(runtime.stack)]
    is_same = replace(runtime, name=known.name, selective=known.selective) == known
    return runtime.name in RUNTIMES or runtime.fitted_runs > 0 or is_same


def caveats(program: Program, cluster: Cluster) -> list[str]:
    runtime = runtime_of(cluster)
    gpus = [group for group in _groups(program.assignment, cluster) if group.device.kind == "gpu"]
    if not gpus:
        return []
    if not _has_known_numbers(runtime):
        return [f"No GPU measurement backs the runtime {runtime.name}: its numbers are its file's and its base's."]
    notes = []
    if parts := _unmeasured(program, runtime.stack):
        reason = " All its published runs are data parallel." if runtime.stack in EXECUTED else ""
        notes.append(f"No GPU measurement backs the {runtime.stack} runtime with {', '.join(parts)}.{reason}")
    if unknown := sorted(
        {g.device.name for g in gpus if chip_of(g.device) not in NUMBERS["chips"] and not g.step_factors}
    ):
        notes.append(f"No GPU measurement backs the speed of {' or '.join(unknown)}: it follows from the peak rates.")
    return notes


def assumptions(program: Program, cluster: Cluster) -> list[str]:
    runtime, groups = runtime_of(cluster), _groups(program.assignment, cluster)
    found = [f"The {runtime.name} runtime {_ASSUMED[runtime.fusion]}, and the input pipeline keeps up."]
    if runtime.fitted_runs:
        found.append(f"The runtime {runtime.name} was fitted to {runtime.fitted_runs} of your own runs.")
    if program.structure.fewest_experts:
        found.append("Tokens choose all experts equally often.")
    if runtime.headroom and any(group.device.kind == "gpu" for group in groups):
        found.append(f"A plan fits if it leaves {runtime.headroom:.0%} of a device's memory free.")
    if calibrated := sorted({group.device.name for group in groups if group.step_factors}):
        found.append(f"{' and '.join(calibrated)} runs as `whale calibrate` measured it.")
    elif cluster.op_times:
        found.append("Ops take the times that `whale profile --measure` found for ops like them.")
    return found


def case_of(stack: str | None, has_experts: bool) -> str:
    """The runs that share an error range."""
    return f"{stack} with experts" if has_experts else str(stack)


def _measured(what: str, case: str | None) -> float:
    """A case without runs of its own gets the largest."""
    errors = NUMBERS["errors"][what]
    return float(errors.get(case, max(errors.values())))


def memory_margin(cluster: Cluster) -> float:
    """The part of each device's capacity to leave free, so that nine peaks in ten stay within its memory."""
    if any(group.device.kind == "cpu" for group in cluster.groups):
        return 0.0
    runtime = runtime_of(cluster)
    excess = _measured("excess", runtime.stack)
    return min(MOST_MARGIN, max(0.0, excess / (1 + excess) - runtime.headroom))


def error_of(program: Program, cluster: Cluster) -> tuple[float, float]:
    """The factors, less one, by which the step time and the peak memory may be off either way."""
    cpus = [group for group in _groups(program.assignment, cluster) if group.device.kind == "cpu"]
    if cpus:
        return CPU_TIME_ERRORS[all(group.step_factors for group in cpus)], CPU_MEMORY_ERROR
    stack = runtime_of(cluster).stack
    time_error = _measured("time", case_of(stack, program.structure.fewest_experts > 0))
    if caveats(program, cluster):
        time_error = max(UNBACKED_TIME_ERROR, UNBACKED_WIDENING * time_error)
    return time_error, _measured("memory", stack)
