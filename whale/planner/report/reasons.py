"""Say why one plan loses to another, from their documents alone."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from whale.inputs.units import counted, format_size
from whale.ir.plan import Plan
from whale.ir.strategy import KEYS
from whale.ir.units import splits_weight
from whale.planner.report.side_by_side import format_time, mesh_count, micro_batches

_NOTICEABLE = 0.05  # of the difference between two plans


def lack_of_memory(plan: Plan) -> str:
    """Of a plan that does not fit."""
    held = plan.fullest
    if held.excess_bytes <= 0:
        return "it offloads more than a host's memory holds."
    parts = {"weights": held.weight_bytes, "gradients": held.gradient_bytes}
    parts |= {"optimizer state": held.optimizer_bytes, "activations": held.activation_bytes}
    name = max(parts, key=parts.__getitem__)
    return f"a device lacks {format_size(held.excess_bytes)}. The most goes to {name}, {format_size(parts[name])}."


def why_slower(plan: Plan, best: Plan, more_s: dict[str, float], per: str) -> Iterator[str]:
    """`more_s` has how much longer each part of `plan` takes, `per` step or sample. The weightiest comes first."""
    causes = {"Compute": _compute, "Communication": _communication, "Host transfers": _host, "Bubble": _bubble}
    least_s, unit = _NOTICEABLE * sum(more_s.values()), " a sample" if per == "sample" else ""
    for part in sorted(more_s, key=more_s.__getitem__, reverse=True):
        seconds = more_s[part]
        if seconds > least_s:
            because = "; ".join(causes[part](plan, best))
            takes = "take" if part.endswith("s") else "takes"
            yield f"{part} {takes} {format_time(seconds)} longer{unit}" + (f": {because}." if because else ".")
        elif seconds < -least_s:
            yield f"It saves {format_time(-seconds)} of {part.lower()}{unit}, which does not make up for that."


def _split_ways(plan: Plan) -> list[int]:
    """For each layer that splits a weight, into how many parts."""
    return [
        size
        for stage in plan.stages
        for layer in stage.layers
        for split, size in zip(layer.split or (), (1, stage.mesh[-1]) if stage.axes else stage.mesh, strict=False)
        if splits_weight(split) and size > 1
    ]


def _degree(plan: Plan, role: str) -> int:
    """Of cp or ep."""
    first = plan.stages[0]
    return prod(size for size, name in zip(first.mesh, first.axes, strict=False) if role in name.split("+"))


def _imbalance(plan: Plan) -> float:
    busy = [stage.estimate.compute_s for stage in plan.stages[: mesh_count(plan)] if stage.estimate]
    return max(busy) * len(busy) / sum(busy) if sum(busy) else 1.0


def _compute(plan: Plan, best: Plan) -> Iterator[str]:
    levels = KEYS["recompute"].choices
    if plan.devices_used < best.devices_used:
        yield f"it uses {plan.devices_used} of the other's {best.devices_used} devices"
    if (ours := _device_names(plan)) != (theirs := _device_names(best)):
        yield f"it runs on {ours}, not {theirs}"
    for setting in ("precision", "runtime", "attention"):
        if getattr(plan, setting) != getattr(best, setting):
            yield f"its {setting} is {getattr(plan, setting)}, not {getattr(best, setting)}"
    if levels.index(plan.recompute) > levels.index(best.recompute):
        yield f"it recomputes ({plan.recompute})"
    if plan.offload != "none" and best.offload == "none":
        yield "the host runs its optimizer"
    if _imbalance(plan) > 1.05 * _imbalance(best):
        yield f"its busiest stage computes {_imbalance(plan) - 1:.0%} more than the average one"
    for stage in plan.stages:
        if len({plan.cluster.group_of(device).device for device in stage.devices}) > 1 and not any(stage.shares):
            yield "it splits the work evenly over devices of different speeds"
            break
    if max(_split_ways(plan), default=1) > max(_split_ways(best), default=1):
        yield "every device of a split repeats the ops that are not split"
    if _samples_per_pass(plan) * 2 <= _samples_per_pass(best):
        yield "each device's kernels are smaller"


def _device_names(plan: Plan) -> str:
    used = {plan.cluster.group_of(device).device.name for stage in plan.stages for device in stage.devices}
    return " and ".join(sorted(used))


def _samples_per_pass(plan: Plan) -> float:
    return plan.micro_batch_samples / len(plan.stages[0].devices)


def _communication(plan: Plan, best: Plan) -> Iterator[str]:
    split, best_split = _split_ways(plan), _split_ways(best)
    layers, ways = len(split), max(split, default=1)
    if layers > len(best_split) or ways > max(best_split, default=1):
        yield f"splitting {counted(layers, 'layer')} {ways} ways exchanges activations in every pass"
    if (cp := _degree(plan, "cp")) > _degree(best, "cp"):
        yield f"attention reaches across the {cp} devices that split each sequence"
    if (ep := _degree(plan, "ep")) > _degree(best, "ep"):
        yield f"tokens travel to their experts on {ep} devices, and back"
    ours, theirs = (found.estimate.memory.weight_bytes for found in (plan, best))
    if ours > 1.1 * theirs and plan.devices_used > ways * mesh_count(plan):
        yield f"each device reduces the gradients of {format_size(ours)} of weights, not of {format_size(theirs)}"
    if plan.batch_size < best.batch_size and plan.devices_used > ways * mesh_count(plan):
        yield f"it reduces its gradients after every {plan.batch_size:,} samples, not every {best.batch_size:,}"
    if len(plan.stages) > len(best.stages):
        yield f"activations travel between {len(plan.stages)} stages"
    if plan.zero > best.zero:
        yield f"ZeRO-{plan.zero} gathers weights {'in every pass' if plan.zero == 3 else 'after the update'}"
    if plan.offload != "none" and plan.offload != best.offload:
        yield "weights and gradients travel to the host and back"
    if plan.devices_used > best.devices_used:
        yield f"it spans {plan.devices_used} devices, not {best.devices_used}"


def _host(plan: Plan, _best: Plan) -> Iterator[str]:
    if plan.offload != "none":
        yield "it offloads to the host's memory"


def _bubble(plan: Plan, best: Plan) -> Iterator[str]:
    count = micro_batches(plan)
    if mesh_count(plan) > 1:
        what = "stages" if mesh_count(plan) == len(plan.stages) else "device groups"
        yield f"{mesh_count(plan)} {what} fill and drain with {counted(count, 'micro-batch', 'micro-batches')}"
    if plan.schedule != best.schedule and mesh_count(best) > 1:
        yield f"its schedule is {plan.schedule}, not {best.schedule}"
    if len(plan.stages) // mesh_count(plan) < len(best.stages) // mesh_count(best):
        yield "the other interleaves more"
