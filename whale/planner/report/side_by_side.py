"""Plans lined up field by field, with the best of each figure that can be compared."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import zip_longest
from typing import Literal, NamedTuple

from whale.inputs.aims import format_duration
from whale.inputs.units import counted, format_bits_rate, format_bytes_rate, format_size
from whale.ir.cluster import NodeGroup
from whale.ir.plan import Aim, Plan, Totals
from whale.ir.strategy import KEYS, as_text
from whale.planner.report.figures import HOUR_S, totals
from whale.planner.report.options import limits_kept, step_parts

Per = Literal["step", "sample"]

TIE = 1.01  # figures within this factor can read the same, so neither is the better
_MILLION = 1e6
_MEMORY_PARTS = {
    "Weights": "weight_bytes",
    "Gradients": "gradient_bytes",
    "Optimizer": "optimizer_bytes",
    "Activations": "activation_bytes",
    "Workspace": "workspace_bytes",
}


@dataclass(frozen=True)
class Row:
    """One field of all the plans, in the order in which they were given."""

    name: str
    texts: tuple[str, ...]
    values: tuple[float, ...] | None = None  # None for a setting
    best: tuple[int, ...] = ()  # positions


class _Figure(NamedTuple):
    name: str
    values: Sequence[float]
    format: Callable[[float], str]
    better: Literal["lower", "higher"] | None = None


def mesh_count(plan: Plan) -> int:
    """Interleaved stages go round the meshes, and so share devices."""
    return len({stage.devices for stage in plan.stages})


def micro_batches(plan: Plan) -> int:
    return -(-plan.batch_size // plan.micro_batch_samples)


def format_number(value: float) -> str:
    """Three digits or more, and never an exponent."""
    return f"{value:,.0f}" if value >= 999.5 else f"{Decimal(f'{value:.3g}'):f}"


def format_time(seconds: float) -> str:
    # A part of the step that is found by subtraction can be left with rounding error.
    return f"{format_number(round(seconds, 9) * 1e3)} ms" if seconds < 1e-3 else format_duration(seconds)


def format_money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.995 else format_number(amount)


def parts_of(plans: Sequence[Plan], per: Per) -> list[dict[str, float]]:
    """Each plan's time, in the parts that any of them has."""
    own = [step_parts(plan) for plan in plans]
    names = [name for name in ("Compute", "Communication", "Host transfers", "Bubble") if any(name in p for p in own)]
    return [
        {name: parts.get(name, 0.0) / (plan.batch_size if per == "sample" else 1) for name in names}
        for plan, parts in zip(plans, own, strict=True)
    ]


class Training(NamedTuple):
    """The plans' totals for one amount of training."""

    amount: str
    times_s: list[float]
    device_hours: list[float]
    costs: list[float] | None  # unless a plan has no prices
    is_asked_for: bool = False
    kept: tuple[tuple[str, list[bool]], ...] = ()  # each limit that any plan was given, and which plans keep to it


def training_of(plans: Sequence[Plan], same_work: bool) -> Training:
    """The amount that the plans were asked for, if that is one amount, and otherwise a million samples."""
    aims = [(aim, aim.steps * plan.batch_size) for plan in plans if (aim := plan.search.aim) and aim.steps]
    if not same_work or len({(aim.tokens, None if aim.tokens else samples) for aim, samples in aims}) != 1:
        times_s = [_MILLION / plan.estimate.samples_per_s for plan in plans]
        return _training("1M samples", plans, times_s)
    first, samples = aims[0]

    def whole(plan: Plan) -> Totals:
        aim = plan.search.aim
        return (
            totals(plan, aim, aim.steps) if aim and aim.steps else totals(plan, first, -(-samples // plan.batch_size))
        )

    wholes = list(map(whole, plans))
    kept: dict[str, list[bool]] = {}
    for aim, _ in aims:
        said = {"deadline": format_duration(aim.deadline_s or 0), "budget": format_money(aim.budget or 0)}
        each = [limits_kept(own, aim) for own in wholes]
        shared = (limit for limit in each[0] if all(limit in own for own in each))
        kept |= {f"the {limit} of {said[limit]}": [own[limit] for own in each] for limit in shared}
    amount = f"{first.steps:,} steps" if len({own.steps for own in wholes}) == 1 else f"{samples:,} samples"
    found = _training(f"{first.tokens:,} tokens" if first.tokens else amount, plans, [own.time_s for own in wholes])
    return found._replace(is_asked_for=True, kept=tuple(kept.items()))


def _training(amount: str, plans: Sequence[Plan], times_s: list[float]) -> Training:
    hours = [(plan, time_s / HOUR_S) for plan, time_s in zip(plans, times_s, strict=True)]
    costs = [own * plan.price_per_hour for plan, own in hours if plan.price_per_hour is not None]
    used = [own * plan.devices_used for plan, own in hours]
    return Training(amount, times_s, used, costs if len(costs) == len(plans) else None)


def rows_of(plans: Sequence[Plan], per: Per, training: Training, same_work: bool) -> tuple[Row, ...]:
    """A plan that does not fit wins nothing, and neither does any where the plans do different work."""
    contenders = [at for at, plan in enumerate(plans) if same_work and plan.estimate.fits]

    def row(figure: _Figure) -> Row:
        return Row(
            figure.name, tuple(map(figure.format, figure.values)), tuple(figure.values), _best(figure, contenders)
        )

    settings = (Row(name, tuple(map(read, plans))) for name, read in _settings(plans))
    limits = (Row(f"Keeps to {limit}", tuple("Yes" if one else "No" for one in each)) for limit, each in training.kept)
    return (*map(row, _predictions(plans, per, training)), *limits, *settings, *map(row, _memories(plans)))


def _best(figure: _Figure, contenders: Sequence[int]) -> tuple[int, ...]:
    if not (figure.better and contenders):
        return ()
    values = [round(value, 9) for value in figure.values]
    top = (min if figure.better == "lower" else max)(values[at] for at in contenders)
    level = [at for at, value in enumerate(values) if max(value, top) <= min(value, top) * TIE]
    return () if len(level) == len(values) else tuple(at for at in level if at in contenders)


def _predictions(plans: Sequence[Plan], per: Per, training: Training) -> Iterator[_Figure]:
    estimates = [plan.estimate for plan in plans]
    # A smaller batch has a shorter step and needs less memory, which is no merit of its plan.
    lower: Literal["lower"] | None = "lower" if per == "step" else None
    yield _Figure("Step time", [found.step_time_s for found in estimates], format_time, lower)
    yield _Figure("Samples a second", [found.samples_per_s for found in estimates], format_number, "higher")
    if all(found.tokens_per_s for found in estimates):
        yield _Figure("Tokens a second", [found.tokens_per_s or 0 for found in estimates], format_number, "higher")
    if all(found.mfu for found in estimates):
        yield _Figure("MFU", [found.mfu or 0 for found in estimates], "{:.1%}".format, "higher")
    yield from _totals(training)
    yield _Figure("Peak memory", [found.peak_memory_bytes for found in estimates], format_size, lower)
    parts = parts_of(plans, per)
    for name in parts[0]:
        # Less compute is no merit: the stage that it is counted on may only be waiting more.
        better = lower if name in ("Communication", "Bubble") else None
        yield _Figure(name if per == "step" else f"{name} a sample", [own[name] for own in parts], format_time, better)


def _totals(training: Training) -> Iterator[_Figure]:
    if training.is_asked_for:
        yield _Figure(f"Time for {training.amount}", training.times_s, format_time, "lower")
    if training.costs:
        yield _Figure(f"Cost of {training.amount}", training.costs, format_money, "lower")
    yield _Figure(f"Device-hours for {training.amount}", training.device_hours, format_money, "lower")


def _memories(plans: Sequence[Plan]) -> Iterator[_Figure]:
    for name, field in _MEMORY_PARTS.items():
        yield _Figure(f"{name} at the peak", [getattr(plan.estimate.memory, field) for plan in plans], format_size)
    yield _Figure("Capacity of a device", [plan.estimate.memory.capacity_bytes for plan in plans], format_size)


def _settings(plans: Sequence[Plan]) -> Iterator[tuple[str, Callable[[Plan], str]]]:
    def each_group(say: Callable[[NodeGroup], str]) -> Callable[[Plan], str]:
        return lambda plan: ", ".join(map(say, plan.cluster.groups))

    def key(name: str) -> Callable[[Plan], str]:
        return lambda plan: as_text(getattr(plan, name))

    yield "Fits in memory", lambda plan: "Yes" if plan.estimate.fits else "No"
    yield "Model", lambda plan: plan.model.name
    yield "Parameters", lambda plan: f"{plan.model.parameters:,}"
    yield "Forward FLOPs of a sample", lambda plan: _count(plan.model.flops_per_sample, "Unknown")
    yield "Cluster", lambda plan: plan.cluster.name
    yield "Nodes", each_group(lambda group: f"{counted(group.count, 'node')} of {group.devices} x {group.device.name}")
    yield "Link in a node", each_group(lambda group: format_bytes_rate(group.link.bytes_per_s))
    yield "Network of a node", each_group(lambda group: format_bits_rate(group.network.bytes_per_s))
    yield "Price of an hour", lambda plan: "None" if plan.price_per_hour is None else format_money(plan.price_per_hour)
    yield "Devices used", lambda plan: f"{plan.devices_used:,}"
    yield "Global batch size", lambda plan: f"{plan.batch_size:,}"
    yield "Sequence length", lambda plan: _count(plan.seq_len, "None")
    yield "Runtime", lambda plan: plan.runtime or "Unknown"
    yield "Precision", lambda plan: plan.precision or "Unknown"
    yield "Attention", lambda plan: plan.attention
    yield "LoRA rank", lambda plan: _count(plan.lora, "None")
    yield "Aim", _aim
    yield "Strategy", lambda plan: ", ".join(word.strip() for word in plan.strategy.split(","))
    yield "Stages", lambda plan: f"{len(plan.stages):,}"
    if any(mesh_count(plan) < len(plan.stages) for plan in plans):
        yield "Device groups", lambda plan: f"{mesh_count(plan):,}"
    yield "Mesh of a stage", _shapes
    yield "Micro-batches", lambda plan: f"{micro_batches(plan):,}"
    for name in (name for name in KEYS if hasattr(plans[0], name)):
        yield name, key(name)
    yield "Same weights as one device", lambda plan: "Yes" if plan.exact else "No"


def _count(value: int | None, otherwise: str) -> str:
    return f"{value:,}" if value else otherwise


def _aim(plan: Plan) -> str:
    aim = plan.search.aim or Aim()
    words = ["A given strategy" if plan.search.gap is None else f"The least {aim.minimize}"]
    if aim.steps:
        words.append(f"for {aim.tokens:,} tokens" if aim.tokens else f"for {aim.steps:,} steps")
    if aim.mtbf_s:
        words.append(f"with a failure of each device every {format_duration(aim.mtbf_s)}")
    if aim.deadline_s:
        words.append(f"within {format_duration(aim.deadline_s)}")
    if aim.budget:
        words.append(f"on a budget of {format_money(aim.budget)}")
    return " ".join(words)


def _shapes(plan: Plan) -> str:
    sizes = (zip_longest(stage.axes, stage.mesh, fillvalue="") for stage in plan.stages)
    shapes = list(dict.fromkeys(" x ".join(f"{role} {size}".strip() for role, size in axes) for axes in sizes))
    return ", ".join([*shapes[:4], "..."] if len(shapes) > 4 else shapes)
