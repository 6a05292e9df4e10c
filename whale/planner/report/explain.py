"""Why a plan is what it is: its bottleneck, and the devices that it leaves out."""

from __future__ import annotations

from collections import Counter

from whale.costmodel.simulate import Simulation
from whale.inputs.aims import format_duration
from whale.inputs.units import counted, format_size
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim
from whale.planner.search.goal import Goal

_SMALL = 0.1  # of a step: less than this is no bottleneck


def bottleneck(simulation: Simulation, cluster: Cluster) -> str:
    """Name the largest loss on the busiest mesh, and what memory has forced."""
    assignment, step_s = simulation.program.assignment, simulation.estimate.step_time_s
    meshes = len(set(assignment.meshes))
    busiest = min(simulation.stages[:meshes], key=lambda stage: stage.bubble_s)
    number = simulation.stages.index(busiest)
    compute, communication, idle = (s / step_s for s in (busiest.compute_s, busiest.communication_s, busiest.bubble_s))
    count = len(assignment.micro_batches(simulation.program.graph.batch_size))
    mesh, is_interleaved = assignment.meshes[number], assignment.interleave > 1
    group, groups = ("group of devices", "device groups") if is_interleaved else ("stage", "meshes")
    if max(communication, idle) < _SMALL:
        cause = "Compute"
    elif idle > communication:
        cause = f"The pipeline's bubble, with {counted(count, 'micro-batch', 'micro-batches')} on {meshes} {groups}"
    elif len(simulation.devices) == 1:
        cause = "Transfers to the host"
    else:
        nodes = len(set(map(cluster.node_of, mesh.devices if meshes == 1 else simulation.devices)))
        cause = f"Communication {f'among {nodes} nodes' if nodes > 1 else 'inside one node'}"
    subject = f"the busiest {group}, number {number}," if meshes > 1 else "a device"
    text = f"{cause}: {subject} computes for {compute:.0%} of a step and communicates for {communication:.0%}"
    text += f", and waits for {idle:.0%}." if meshes > 1 else "."
    savers = assignment.savers
    in_use = {
        "recomputation": savers.recompute != "none",
        "offloading": savers.offload != "none",
        f"ZeRO-{savers.zero}": savers.zero > 1,
    }
    if costly := [name for name, is_used in in_use.items() if is_used]:
        memory = simulation.estimate.memory
        held = f"{format_size(memory.peak_bytes)} of {format_size(memory.capacity_bytes)}"
        text += f" That includes {' and '.join(costly)}, with which the fullest device holds {held}."
    return text


def left_out(best: Simulation, everyone: Simulation, cluster: Cluster, aim: Aim) -> list[str]:
    """`everyone` is data parallelism on as many devices as the batch allows."""
    used = set(best.devices)
    if len(used) == cluster.size:
        return []
    idle = Counter(cluster.group_of(device).device.name for device in range(cluster.size) if device not in used)
    names = " and ".join(f"{count} x {name}" for name, count in idle.items())
    start = f"It uses {len(used)} of {cluster.size} devices, and leaves out {names}: "
    if Goal(cluster, aim).weighs_cost:
        return [start + "with more, training is predicted to cost more."]
    text = start + "with more, communication, waiting and starting kernels are predicted to outweigh the compute saved."
    estimate, count = everyone.estimate, len(everyone.devices)
    if count > len(used) and estimate.fits:
        text += (
            f" Data parallelism on {count} takes {format_duration(estimate.step_time_s)} a step, of which "
            f"{format_duration(estimate.communication_s)} is communication."
        )
    elif count > len(used):
        text += f" Data parallelism on {count} does not fit in memory."
    return [text]
