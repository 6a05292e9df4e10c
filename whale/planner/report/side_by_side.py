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
from whale.ir.plan import Plan
from whale.ir.strategy import KEYS, as_text
from whale.planner.report.options import HOUR_S, ROUNDING, step_parts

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


def hours_for(plan: Plan, samples: float) -> float:
    return samples / plan.estimate.samples_per_s / HOUR_S


def asked_samples(plans: Sequence[Plan]) -> int | None:
    """The amount of training that the plans were asked for, if that is one amount."""
    asked = {aim.steps * plan.batch_size for plan in plans if (aim := plan.search.aim) and aim.steps}
    return asked.pop() if len(asked) == 1 else None


def limits_kept(plans: Sequence[Plan]) -> dict[str, list[bool]]:
    """For each deadline and budget that any of the plans was given, whether each of them keeps to it."""
    kept: dict[str, list[bool]] = {}
    if (samples := asked_samples(plans)) is None:
        return kept
    hours = [hours_for(plan, samples) / ROUNDING for plan in plans]
    for aim in filter(None, (plan.search.aim for plan in plans)):
        if aim.deadline_s:
            kept[f"the deadline of {format_duration(aim.deadline_s)}"] = [h * HOUR_S <= aim.deadline_s for h in hours]
        if aim.budget and all(plan.price_per_hour is not None for plan in plans):
            costs = (own * (plan.price_per_hour or 0) for own, plan in zip(hours, plans, strict=True))
            kept[f"the budget of {format_money(aim.budget)}"] = [cost <= aim.budget for cost in costs]
    return kept


def rows_of(plans: Sequence[Plan], per: Per, same_work: bool) -> tuple[Row, ...]:
    """A plan that does not fit wins nothing, and neither does any where the plans do different work."""
    contenders = [at for at, plan in enumerate(plans) if same_work and plan.estimate.fits]

    def row(figure: _Figure) -> Row:
        return Row(
            figure.name, tuple(map(figure.format, figure.values)), tuple(figure.values), _best(figure, contenders)
        )

    settings = (Row(name, tuple(map(read, plans))) for name, read in _settings(plans))
    kept = limits_kept(plans).items() if same_work else ()
    limits = (Row(f"Keeps to {limit}", tuple("Yes" if one else "No" for one in each)) for limit, each in kept)
    return (*map(row, _predictions(plans, per, same_work)), *limits, *settings, *map(row, _memories(plans)))


def _best(figure: _Figure, contenders: Sequence[int]) -> tuple[int, ...]:
    if not (figure.better and contenders):
        return ()
    values = [round(value, 9) for value in figure.values]
    top = (min if figure.better == "lower" else max)(values[at] for at in contenders)
    level = [at for at, value in enumerate(values) if max(value, top) <= min(value, top) * TIE]
    return () if len(level) == len(values) else tuple(at for at in level if at in contenders)


def _predictions(plans: Sequence[Plan], per: Per, same_work: bool) -> Iterator[_Figure]:
    estimates = [plan.estimate for plan in plans]
    # A smaller batch has a shorter step and needs less memory, which is no merit of its plan.
    lower: Literal["lower"] | None = "lower" if per == "step" else None
    yield _Figure("Step time", [found.step_time_s for found in estimates], format_time, lower)
    yield _Figure("Samples a second", [found.samples_per_s for found in estimates], format_number, "higher")
    yield from _totals(plans, asked_samples(plans) if same_work else None)
    yield _Figure("Peak memory", [found.peak_memory_bytes for found in estimates], format_size, lower)
    parts = parts_of(plans, per)
    for name in parts[0]:
        # Less compute is no merit: the stage that it is counted on may only be waiting more.
        better = lower if name in ("Communication", "Bubble") else None
        yield _Figure(name if per == "step" else f"{name} a sample", [own[name] for own in parts], format_time, better)


def _totals(plans: Sequence[Plan], samples: int | None) -> Iterator[_Figure]:
    """For so many samples, or else for a million."""
    amount = "1M samples"
    if samples:
        is_one_batch = len({plan.batch_size for plan in plans}) == 1
        amount = f"{samples // plans[0].batch_size:,} steps" if is_one_batch else f"{samples:,} samples"
    hours = [hours_for(plan, samples or _MILLION) for plan in plans]
    if samples:
        yield _Figure(f"Time for {amount}", [HOUR_S * own for own in hours], format_time, "lower")
    if all(plan.price_per_hour is not None for plan in plans):
        costs = [own * (plan.price_per_hour or 0) for own, plan in zip(hours, plans, strict=True)]
        yield _Figure(f"Cost of {amount}", costs, format_money, "lower")
    used = [own * plan.devices_used for own, plan in zip(hours, plans, strict=True)]
    yield _Figure(f"Device-hours for {amount}", used, format_money, "lower")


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
    aim = plan.search.aim
    if aim is None:
        return "A given strategy"
    words = [f"The least {aim.minimize}"]
    if aim.steps:
        words.append(f"for {aim.steps:,} steps")
    if aim.deadline_s:
        words.append(f"within {format_duration(aim.deadline_s)}")
    if aim.budget:
        words.append(f"on a budget of {format_money(aim.budget)}")
    return " ".join(words)


def _shapes(plan: Plan) -> str:
    sizes = (zip_longest(stage.axes, stage.mesh, fillvalue="") for stage in plan.stages)
    shapes = list(dict.fromkeys(" x ".join(f"{role} {size}".strip() for role, size in axes) for axes in sizes))
    return ", ".join([*shapes[:4], "..."] if len(shapes) > 4 else shapes)
