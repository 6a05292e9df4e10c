"""How far an estimate can be trusted: its error range, and what no measurement backs."""

from __future__ import annotations

from whale.costmodel.runtimes import EXECUTED, runtime_of
from whale.ir.cluster import Cluster
from whale.ir.program import Program


def caveats(program: Program, cluster: Cluster) -> list[str]:
    runtime, assignment = runtime_of(cluster), program.assignment
    on_gpus = any(group.device.kind == "gpu" for group in cluster.groups)
    if on_gpus and runtime.name in EXECUTED and (len(assignment.meshes) > 1 or assignment.meshes[0].shape[-1] > 1):
        return [f"No GPU measurement backs this strategy under the {runtime.name} runtime."]
    return []


def assumptions(program: Program, cluster: Cluster) -> list[str]:
    return [f"The runtime is {runtime_of(cluster).name}."]


def error_of(program: Program, cluster: Cluster) -> tuple[float, float]:
    """The factors, less one, by which the step time and the peak memory may be off either way."""
    return (0.5, 0.3) if caveats(program, cluster) else (0.25, 0.15)
