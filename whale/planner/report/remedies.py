"""When nothing fits: the shortfall, and changes that have each been checked to yield a plan."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from whale.costmodel.capacity import taken_bytes
from whale.costmodel.host_memory import OFFLOADING
from whale.errors import InputError, NoFitError
from whale.inputs.catalogue import CATALOGUE
from whale.inputs.clusters import from_shorthand
from whale.inputs.units import format_size
from whale.ir.cluster import Cluster
from whale.ir.plan import Plan
from whale.ir.strategy import Strategy
from whale.planner.problem import Problem

_MOST_DEVICES = 16_384
_SHORTHAND = re.compile(r"(\d+)(x[^+]+)")


def require_fit(plan: Plan, searched: bool, remedies: tuple[str, ...] = ()) -> None:
    if plan.estimate.fits:
        return
    worst, shortfall = plan.fullest, plan.fullest.excess_bytes
    if shortfall <= 0:
        load = "".join(f" {note}" for note in plan.notes if note.startswith(OFFLOADING))
        raise NoFitError(f"{plan.strategy} does not fit its hosts.{load} Add zero=3, or let `whale plan` set offload.")
    fixed = worst.weight_bytes + worst.gradient_bytes + worst.optimizer_bytes
    if not searched:
        way_out = "Let `whale plan` search, or add tp, pp, a micro_batch_size or recompute=full"
    elif remedies:
        way_out = f"Each of these yields a plan: {'; '.join(remedies)}"
    else:
        way_out = "More devices, larger ones and a smaller batch yield none either. Shrink the model or its inputs"
    if taken := max(taken_bytes(group.device) for group in plan.cluster.groups):
        way_out += f". Other processes, or a limit set in TensorFlow, keep {format_size(taken)} of a GPU from this one"
    subject = f"No plan for {plan.model.name} fits on {plan.cluster.name}. The closest" if searched else "This plan"
    raise NoFitError(
        f"{subject}, {plan.strategy}, is {format_size(shortfall)} short: a device of "
        f"{format_size(worst.capacity_bytes)} needs {format_size(worst.peak_bytes)}, of which weights, gradients and "
        f"optimizer state take {format_size(fixed)} and activations {format_size(worst.activation_bytes)}. {way_out}.",
        shortfall,
    )


def find_remedies(problem: Problem, pins: Strategy) -> tuple[str, ...]:
    """Of each sort of change, the smallest that works."""
    sorts = [_more_devices(problem), _larger_devices(problem), _smaller_batches(problem, pins)]
    if problem.has_batch_norm and not problem.local_batch_norm:
        sorts.append(iter([("--local-batch-norm, which changes the maths", problem.with_local_batch_norm())]))
    found = [next((text for text, changed in sort if _has_plan(changed, pins)), None) for sort in sorts]
    if pins != Strategy() and _has_plan(replace(problem, layer_pins=()), Strategy()):
        found.insert(0, "no --strategy")
    return tuple(filter(None, found))


def _has_plan(problem: Problem, pins: Strategy) -> bool:
    """A search that finds nothing else falls back on the leanest plan, so it is enough that this one fits."""
    try:
        return problem.leanest(pins).estimate.fits
    except InputError:
        return False


def _on(problem: Problem, cluster: Cluster) -> Problem:
    kept = problem.cluster
    return problem.on(replace(cluster, runtime=kept.runtime, op_times=kept.op_times))


def _is_shorthand(cluster: Cluster) -> bool:
    """Whether the name describes the nodes. A file's name may only look so, as in 2xlab.yaml."""
    try:
        named = from_shorthand(cluster.name)
    except InputError:
        return False
    unmeasured = tuple(group.with_steps_of(named.groups[0]) for group in cluster.groups)
    return (named.name, named.groups) == (cluster.name, unmeasured)


def _more_devices(problem: Problem) -> Iterator[tuple[str, Problem]]:
    cluster = problem.cluster
    for times in (2, 4, 8, 16, 64):
        if cluster.size * times > _MOST_DEVICES or any(group.shared_cores for group in cluster.groups):
            return
        if _is_shorthand(cluster):
            name = "+".join(f"{int(count) * times}{kind}" for count, kind in _SHORTHAND.findall(cluster.name))
            yield f"--cluster {name}", _on(problem, from_shorthand(name))
        else:
            groups = tuple(replace(group, count=group.count * times) for group in cluster.groups)
            yield f"{times} times as many nodes", problem.on(replace(cluster, groups=groups))


def _larger_devices(problem: Problem) -> Iterator[tuple[str, Problem]]:
    cluster = problem.cluster
    smallest = min(group.device.memory_bytes for group in cluster.groups)
    devices = [entry.device for entry in reversed(CATALOGUE.values()) if entry.nvlink]
    by_memory = {device.memory_bytes: device for device in devices if device.memory_bytes > smallest}
    for size in sorted(by_memory):
        name = f"{cluster.size}x{by_memory[size].name}"
        yield f"--cluster {name}", _on(problem, from_shorthand(name))


def _smaller_batches(problem: Problem, pins: Strategy) -> Iterator[tuple[str, Problem]]:
    """Of use only where micro-batches cannot do the same."""
    if (problem.cache.micro_batch_obstacle or pins.micro_batch_size) and not problem.profile.fixed_batch:
        for shift in range(1, problem.batch_size.bit_length()):
            yield (
                f"--batch-size {problem.batch_size >> shift}",
                replace(problem, batch_size=problem.batch_size >> shift),
            )
