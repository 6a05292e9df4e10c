"""How far an estimate can be trusted: its error range, and what no measurement backs."""

from __future__ import annotations

from whale.costmodel.fitted import NUMBERS
from whale.costmodel.kernels import chip_of
from whale.costmodel.runtimes import EXECUTED, RUNTIMES, runtime_of
from whale.ir.cluster import Cluster, NodeGroup
from whale.ir.program import Assignment, Program
from whale.ir.units import splits_weight

# Measured: the ninth decile of the error on published runs of models that the fit left out, rounded up.
TIME_ERRORS = {"tensorflow": 0.25, "xla": 0.25, "megatron": 0.25, "fsdp": 0.2, "megatron-core": 0.3, "torchtitan": 0.3}
MEMORY_ERROR = 0.3
# Assumed.
UNBACKED_TIME_ERROR = 0.5
CPU_TIME_ERRORS = {True: 0.5, False: 2.0}  # by whether it was calibrated
CPU_MEMORY_ERROR = 0.25  # measured: `python -m benchmarks.accuracy --only local`

_BACKED_SAVERS = {"megatron": ("recompute", "zero", "sequence_parallel"), "fsdp": ("recompute", "zero")}
_ASSUMED = {
    "none": "prices kernels one by one",
    "compiler": "fuses ops as a compiler would",
    "library": "fuses ops as handwritten layers would",
}


def _groups(assignment: Assignment, cluster: Cluster) -> list[NodeGroup]:
    groups = map(cluster.group_of, assignment.devices)
    return list({id(group): group for group in groups}.values())


def _unmeasured(program: Program, name: str) -> list[str]:
    """The parts of a strategy that no published run of a known runtime has."""
    assignment, found = program.assignment, []
    if name != "megatron":
        has_tp = any(len(mesh.devices) > mesh.dp for mesh in assignment.meshes)
        if has_tp and any(splits_weight(choice) for choices in assignment.splits.values() for choice in choices):
            found.append("split weights")
        if len(assignment.meshes) > 1:
            found.append("a pipeline")
    elif assignment.savers.zero > 1:
        found.append(f"zero={assignment.savers.zero}")
    found += [key for key in assignment.savers.in_use() if key not in _BACKED_SAVERS.get(name, ())]
    if program.graph.flash_attention and name in EXECUTED:
        found.append("flash attention")
    return found


def caveats(program: Program, cluster: Cluster) -> list[str]:
    name = runtime_of(cluster).name
    gpus = [group for group in _groups(program.assignment, cluster) if group.device.kind == "gpu"]
    if not gpus:
        return []
    if name not in RUNTIMES:
        return [f"No GPU measurement backs the runtime {name}: its numbers are its file's and its base's."]
    notes = []
    if parts := _unmeasured(program, name):
        reason = " All its published runs are data parallel." if name in EXECUTED else ""
        notes.append(f"No GPU measurement backs the {name} runtime with {', '.join(parts)}.{reason}")
    if unknown := sorted(
        {g.device.name for g in gpus if chip_of(g.device) not in NUMBERS["chips"] and not g.step_factors}
    ):
        notes.append(f"No GPU measurement backs the speed of {' or '.join(unknown)}: it follows from the peak rates.")
    return notes


def assumptions(program: Program, cluster: Cluster) -> list[str]:
    runtime, groups = runtime_of(cluster), _groups(program.assignment, cluster)
    found = [f"The {runtime.name} runtime {_ASSUMED[runtime.fusion]}, and the input pipeline keeps up."]
    if runtime.headroom and any(group.device.kind == "gpu" for group in groups):
        found.append(f"A plan fits if it leaves {runtime.headroom:.0%} of a device's memory free.")
    if calibrated := sorted({group.device.name for group in groups if group.step_factors}):
        found.append(f"{' and '.join(calibrated)} runs as `whale calibrate` measured it.")
    elif cluster.op_times:
        found.append("Ops take the times that `whale profile --measure` found for ops like them.")
    return found


def memory_margin(cluster: Cluster) -> float:
    """The part of each device's capacity to leave free, so that nine peaks in ten stay within it."""
    if any(group.device.kind == "cpu" for group in cluster.groups):
        return 0.0
    return 0.05


def error_of(program: Program, cluster: Cluster) -> tuple[float, float]:
    """The factors, less one, by which the step time and the peak memory may be off either way."""
    cpus = [group for group in _groups(program.assignment, cluster) if group.device.kind == "cpu"]
    if cpus:
        return CPU_TIME_ERRORS[all(group.step_factors for group in cpus)], CPU_MEMORY_ERROR
    return UNBACKED_TIME_ERROR if caveats(program, cluster) else TIME_ERRORS[runtime_of(cluster).name], MEMORY_ERROR
