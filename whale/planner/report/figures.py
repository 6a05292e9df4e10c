"""What a buyer of GPU hours asks: tokens a second, MFU, and the time and the cost of a whole training."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, floor
from typing import NamedTuple
from weakref import WeakKeyDictionary

from whale.costmodel.simulate import Simulation
from whale.errors import InputError
from whale.inputs.failures import Failures
from whale.ir.attention import visible_share
from whale.ir.cluster import Cluster
from whale.ir.graph import Graph
from whale.ir.plan import Aim, Alternative, Checkpoints, Estimate, Plan, Totals
from whale.ir.profile import Profile
from whale.ir.structure import Structure

HOUR_S = 3600
_LARGEST = 1e29  # that a plan's file can hold

_flops: WeakKeyDictionary[Structure, float] = WeakKeyDictionary()


def tokens_per_sample(graph: Graph) -> int | None:
    """None unless it is a language model: one that looks up a sequence of ids in a table."""
    lookups = (op for op in graph.ops if op.rule.family == "lookup" and op.inputs[0] not in graph.from_data)
    embedded = {graph.tensors[op.outputs[0]].shape[:-1] for op in lookups}
    inputs = (graph.tensors[tensor] for tensor in graph.inputs)
    return next((ids.shape[1] for ids in inputs if len(ids.shape) == 2 and ids.shape in embedded), None)


def training_flops(structure: Structure) -> float:
    """Of one step's products, forwards and backwards. Masked scores and recomputation do not count."""
    if structure not in _flops:
        graph = structure.graph
        shares = {op: visible_share(graph, found) for found in structure.attentions for op in (found.scores, found.mix)}
        _flops[structure] = sum(
            op.flops * shares.get(index, 1.0) * (1 + (op.backward.flops_ratio if op.backward else 0))
            for index, op in enumerate(graph.ops)
            if op.rule.family == "product"
        )
    return _flops[structure]


def with_rates(simulation: Simulation, cluster: Cluster) -> Estimate:
    """The simulation's estimate, with a language model's tokens a second and, on GPUs, its MFU."""
    estimate = replace(simulation.estimate, narrow_gradients=simulation.narrow_gradients)
    structure = simulation.program.structure
    tokens = tokens_per_sample(structure.graph)
    if tokens is None:
        return estimate
    step_s, step_tokens = estimate.step_time_s, tokens * structure.graph.batch_size
    short_s, long_s = estimate.step_time_range_s or (step_s, step_s)
    rates = (step_tokens / long_s, step_tokens / short_s)
    estimate = replace(estimate, tokens_per_s=step_tokens / step_s, tokens_per_s_range=rates)
    devices = [cluster.group_of(device).device for device in simulation.devices]
    if any(device.kind != "gpu" for device in devices):
        return estimate
    ideal_s = training_flops(structure) / sum(device.float16_flops_per_s for device in devices)
    return replace(estimate, mfu=ideal_s / step_s, mfu_range=(ideal_s / long_s, ideal_s / short_s))


def in_steps(aim: Aim, profile: Profile, batch_size: int) -> Aim:
    """The aim with its tokens turned into whole steps."""
    if aim.tokens is None:
        return aim
    tokens = tokens_per_sample(profile.graph)
    if tokens is None:
        raise InputError(f"{profile.name} is no language model, so it has no tokens to count. Pass --steps.")
    return replace(aim, steps=-(-aim.tokens // (tokens * batch_size)))


def with_totals(plan: Plan) -> Plan:
    aim = plan.search.aim
    return replace(plan, totals=totals(plan, aim, aim.steps) if aim and aim.steps else None)


def totals(found: Plan | Alternative, aim: Aim, steps: int) -> Totals:
    """For `steps` steps, with the aim's failures if it has any."""
    step_s, price = found.estimate.step_time_s, found.price_per_hour
    failures = Failures.of(aim, found.devices_used)
    time_s, checkpoints = steps * step_s, None
    low_s, high_s = (steps * end_s for end_s in found.estimate.step_time_range_s or (step_s, step_s))
    if failures:
        best = _best_training(failures, steps, step_s)
        low_s, high_s = (_best_training(failures, steps, end_s / steps).time_s for end_s in (low_s, high_s))
        count = best.time_s / failures.between_s
        checkpoints = Checkpoints(best.interval, best.interval * step_s, count, best.time_s - time_s)
        time_s = best.time_s

    def at(per_hour: float) -> tuple[float, tuple[float, float]]:
        likely, low, high = (min(seconds / HOUR_S * per_hour, _LARGEST) for seconds in (time_s, low_s, high_s))
        return likely, (low, high)

    tokens = found.estimate.tokens_per_s and steps * round(found.estimate.tokens_per_s * step_s)
    cost, cost_range = (None, None) if price is None else at(price)
    return Totals(
        steps, int(tokens or 0) or None, *at(HOUR_S), *at(found.devices_used), cost, cost_range, checkpoints=checkpoints
    )


class _Training(NamedTuple):
    time_s: float
    interval: int  # steps between two checkpoints


def _best_training(failures: Failures, steps: int, step_s: float) -> _Training:
    def with_interval(interval: int) -> _Training:
        whole, rest = divmod(steps, interval)
        last_s = failures.expected_s(rest * step_s) if rest else 0.0
        return _Training(min(whole * failures.expected_s(interval * step_s) + last_s, _LARGEST / 1e9), interval)

    # A short training has few intervals, which are best made equal.
    count = steps * step_s / failures.best_interval_s
    options = {ceil(steps / max(1, near(count))) for near in (floor, ceil)}
    options |= {min(steps, max(1, near(steps / count))) for near in (floor, ceil)}
    return min(map(with_interval, options))
