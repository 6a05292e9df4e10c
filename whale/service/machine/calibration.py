"""What was measured on this machine: keep it, and let later estimates use it."""

from __future__ import annotations

import platform
import re
from dataclasses import replace
from math import isclose

from whale.costmodel.runtimes import runtime_of
from whale.inputs.local_cluster import usable_cores
from whale.ir import records
from whale.ir.cluster import Cluster, NodeGroup
from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.service.machine.local_gpus import measure_unknown, with_pools
from whale.store import measurements

# What a description of this machine says only while its rates are assumed.
_ASSUMED = re.compile(r", at an assumed .*(?=\.$)|.* (are joined by .* at|is not in the catalogue) .*")


def machine() -> str:
    """A measurement holds for one host with one count of cores."""
    return records.digest([platform.node(), platform.machine(), usable_cores()])


def for_pricing(profile: Profile, cluster: Cluster) -> tuple[Profile, Cluster]:
    """Settle the runtime, and add what was measured on this machine."""
    runtime = runtime_of(cluster, profile.jit_compile)
    priced = profile.with_kernels(fusion=runtime.fusion, fused_loss=runtime.fused_loss, selective=runtime.selective)
    return priced, replace(as_it_is_now(cluster), runtime=runtime)


def as_it_is_now(cluster: Cluster) -> Cluster:
    """A cluster with all that this machine can tell: rates, also of a GPU that nobody knows, and free memory."""
    found = calibrated(cluster)
    for index, group in enumerate(found.groups):
        if group.device.source == "unknown":
            measurements.save_calibration(machine(), measure_unknown(found, index))
            found = calibrated(cluster)
    return with_pools(found)


def calibrated(cluster: Cluster) -> Cluster:
    """A GPU's op times hold for every device of its name. A CPU's hold only here, and in the file that we wrote."""
    nodes, is_local = measurements.calibrations(machine()), cluster.is_local

    def is_ours(group: NodeGroup) -> bool:
        node = nodes.get(group.device.name)
        rates = [found.device.float32_flops_per_s for found in (group, node) if found]
        return is_local or (node is not None and isclose(*rates, rel_tol=1e-3))

    def measured(group: NodeGroup) -> NodeGroup:
        node = nodes.get(group.device.name)
        if node is None or not is_ours(group):
            return group
        group = group.with_steps_of(node)
        device = replace(node.device, memory_bytes=group.device.memory_bytes, pool_bytes=group.device.pool_bytes)
        return replace(group, device=device, link=node.link) if is_local else group

    names = {group.device.name for group in cluster.groups if group.device.kind == "gpu" or is_ours(group)}
    times = tuple(found for found in measurements.op_times(machine()) if found.device in names)
    assumptions = cluster.assumptions
    if is_local and all(group.device.name in nodes for group in cluster.groups):
        assumptions = tuple(filter(None, (_ASSUMED.sub("", line) for line in assumptions)))
    return replace(cluster, groups=tuple(map(measured, cluster.groups)), assumptions=assumptions, op_times=times)


def record_run(plan: Plan, step_time_s: float) -> None:
    """Keep a finished run's measured step time beside the predicted one."""
    if step_time_s > 0:
        measurements.save_run(machine(), plan, step_time_s)
