"""What offloading keeps in the hosts' memory, and whether that fits."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from whale.costmodel.simulate import Simulation
from whale.costmodel.workload import variables_of
from whale.inputs.units import format_size
from whale.ir.cluster import Cluster
from whale.ir.program import Program

OFFLOADING = "Offloading keeps"  # starts the note of a plan that offloads


class HostLoad(NamedTuple):
    held_bytes: int
    capacity_bytes: int | None  # None where the cluster does not say

    @property
    def shortfall_bytes(self) -> int:
        return 0 if self.capacity_bytes is None else max(0, self.held_bytes - self.capacity_bytes)

    def in_words(self) -> str:
        held = f"{OFFLOADING} {format_size(self.held_bytes)} in a host's memory"
        if self.capacity_bytes is None:
            return f"{held}. With host_memory in a cluster file, plans stay within it."
        return f"{held}, of {format_size(self.capacity_bytes)}."


def fullest_host(program: Program, cluster: Cluster) -> HostLoad:
    """The host that overflows the most. If none does, the one that holds the most."""
    by_node: Counter[int] = Counter()
    for stage, size in _offloaded_bytes(program).items():
        for device in program.meshes[stage].devices:
            by_node[cluster.node_of(device)] += size
    loads = (HostLoad(size, cluster.group_of(node).host_memory_bytes) for node, size in by_node.items())
    return max(loads, key=lambda load: (load.shortfall_bytes, load.held_bytes), default=HostLoad(0, None))


def within_hosts(simulation: Simulation, cluster: Cluster) -> Simulation:
    """The simulator judges only the devices' memory, so a plan that overflows a host is marked here."""
    is_limited = any(group.host_memory_bytes for group in cluster.groups)
    if is_limited and simulation.estimate.fits and fullest_host(simulation.program, cluster).shortfall_bytes:
        return replace(simulation, estimate=replace(simulation.estimate, fits=False))
    return simulation


def _offloaded_bytes(program: Program) -> Counter[int]:
    """For each stage, what one of its devices keeps on its host."""
    graph, sizes = program.graph, Counter[int]()
    stages = range(len(program.assignment.starts)) if program.assignment.savers.offload != "none" else ()
    for stage, index, copies in ((at, *held) for at in stages for held in variables_of(program, at).items()):
        variable = graph.variables[index]
        holders, whole = program.holders(index), max(graph.tensors[variable.tensor].bytes, 1)
        weight, gradient, update = (program.shard_bytes(variable.tensor, at) * at.offloaded for at in holders[stage])
        if variable.update:
            is_owner = stage == next(iter(holders))
            weight += gradient + is_owner * (variable.update.state_bytes * update // whole)
        sizes[stage] += copies * weight
    return sizes
