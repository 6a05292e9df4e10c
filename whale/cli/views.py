"""Readable tables, in the user's layer names."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import prod
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from whale.inputs.aims import format_duration
from whale.inputs.units import format_size
from whale.ir.schedule import SCHEDULES

if TYPE_CHECKING:
    from whale.ir.plan import Alternative, Plan, Stage
    from whale.ir.profile import Profile

CANDIDATE_HEADERS = "|Strategy|Devices>|Step>|Compute>|Comm.>|Bubble>|Peak memory>"
_MOST_ROWS = 12
_TIMELINE_WIDTH = 96


def duration(value: float) -> str:
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s" if value < 999 else f"{value:,.0f} s"


def _amount(value: float, unit: str = "") -> str:
    power = next((power for power in range(6, 0, -1) if value >= 999.5 * 1000 ** (power - 1)), 0)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}".strip()


def table(title: str, headers: str, rows: Iterable[Sequence[str]]) -> Table:
    """A header that ends in > is a number's, and aligns right."""
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers.split("|"):
        table.add_column(header.rstrip(">"), justify="right" if header.endswith(">") else "left", overflow="fold")
    listed = list(rows)
    if len(listed) > _MOST_ROWS + 1:
        listed[_MOST_ROWS - 3 : -3] = [[f"({len(listed) - _MOST_ROWS} more)"]]
    for row in listed:
        table.add_row(*map(Text, row))
    return table


def profile(found: Profile, reused: bool, measured: str | None = None) -> RenderableType:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for row in found.op_rows():
        totals[row["layer"] or "(between layers)"].update(
            ops=1, parameters=row["parameters"], flops=row["flops"], bytes=row["bytes"]
        )
    heaviest = sorted(totals.items(), key=lambda item: -item[1]["flops"])[:_MOST_ROWS]
    rows = [
        (layer, str(total["ops"]), f"{total['parameters']:,}", _amount(total["flops"]), format_size(total["bytes"]))
        for layer, total in heaviest
    ]
    per = f"a batch of {found.graph.batch_size}" if found.fixed_batch else "one sample"
    return Group(
        Text(f"Profile {found.id} of {found.name} ({'already stored' if reused else 'stored'})", "bold"),
        f"{found.parameters:,} parameters, {found.trainable_parameters:,} trainable; {len(found.graph.ops):,} ops; "
        f"{_amount(found.flops_per_sample, 'FLOP')} a sample in forward products\n",
        table(f"The heaviest layers' forward pass, for {per}", "Layer|Ops>|Parameters>|FLOPs>|Traffic>", rows),
        *([Text(measured)] if measured else []),
    )


def headline_of(found: Plan) -> Text:
    length = f", length {found.seq_len}" if found.seq_len else ""
    model = found.model
    active = f", {model.active_parameters:,} active" if model.active_parameters not in (None, model.parameters) else ""
    return Text.assemble(
        (f"Plan {found.id}: {found.strategy}\n", "bold"),
        f"{model.name} ({model.parameters:,} parameters{active}), batch {found.batch_size}{length}, "
        f"on {found.devices_used} of {found.cluster.name}'s {found.cluster.size} devices\n",
    )


def _ranges(found: Plan) -> list[Text]:
    times, sizes = found.estimate.step_time_range_s, found.estimate.peak_memory_range_bytes
    if not (times and sizes):
        return []
    setting = f"runtime {found.runtime}, {found.precision}"
    if found.attention == "flash":
        setting += ", flash attention"
    expected = f"a step of {' to '.join(map(duration, times))} and a peak of {' to '.join(map(format_size, sizes))}"
    return [Text(f"Expect {expected} ({setting}).\n")]


def candidate(name: str, found: Plan | Alternative) -> list[str]:
    estimate = found.estimate
    times = map(duration, (estimate.step_time_s, estimate.compute_s, estimate.communication_s, estimate.bubble_s))
    memory = format_size(estimate.peak_memory_bytes) + ("" if estimate.fits else " (no fit)")
    return [name, _strategy(found), str(found.devices_used), *times, memory]


def _strategy(found: Plan | Alternative) -> str:
    """With a space after each comma, where a table's cell can wrap."""
    return re.sub(", ?", ", ", found.strategy)


def _rates(found: Plan) -> list[Text]:
    estimate = found.estimate
    if not (estimate.tokens_per_s and estimate.tokens_per_s_range):
        return []
    said = f"{_with_range('{:,.0f}'.format, estimate.tokens_per_s, estimate.tokens_per_s_range)} tokens a second"
    said += f", or {estimate.tokens_per_s / found.devices_used:,.0f} for each device"
    if estimate.mfu and estimate.mfu_range:
        said += f", at an MFU of {_with_range('{:.1%}'.format, estimate.mfu, estimate.mfu_range)}"
    return [Text(f"That is {said}.\n")]


def _with_range(form: Callable[[float], str], likely: float, ends: tuple[float, float]) -> str:
    return f"{form(likely)} ({' to '.join(map(form, ends))})"


def _large(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.2f}"


def _totals(found: Plan) -> list[RenderableType]:
    """The whole training under this plan."""
    totals = found.totals
    if totals is None:
        return []
    rows = [
        ["Time", *map(format_duration, (totals.time_s, *totals.time_range_s))],
        ["GPU-hours", *map(_large, (totals.gpu_hours, *totals.gpu_hours_range))],
    ]
    if totals.cost is not None and totals.cost_range:
        rows.append(["Cost", *map(_large, (totals.cost, *totals.cost_range))])
    title = f"{totals.steps:,} steps" + (f", {totals.tokens:,} tokens" if totals.tokens else "")
    shown: list[RenderableType] = [Text(title, "bold"), table("", "|Predicted>|Low>|High>", rows)]
    if saved := totals.checkpoints:
        added = f"{format_duration(saved.added_s)} ({saved.added_s / (totals.time_s - saved.added_s or 1):.1%})"
        advice = f"Write a checkpoint every {saved.interval_steps:,} steps ({format_duration(saved.interval_s)})."
        shown.append(Text(f"{advice} Those and {saved.failures:,.1f} expected failures add {added}, as counted.\n"))
    return shown


def _frontier(found: Plan) -> list[RenderableType]:
    """Time and cost of the plan, and along its frontier."""
    from whale.planner.report.figures import totals

    aim = found.search.aim
    if aim is None or not (aim.frontier or (aim.minimize == "cost" and not aim.steps)):
        return []
    steps, rows = aim.steps or 1000, []
    points: list[Plan | Alternative] = [found, *found.frontier]
    for point in (point for point in points if point is found or point.estimate != found.estimate):
        total = totals(point, aim, steps)
        cost = f"{total.gpu_hours if total.cost is None else total.cost:,.2f}"
        row = [_strategy(point), str(point.devices_used), format_duration(total.time_s), cost]
        rows.append((total.time_s, ["* this plan" if point is found else "", *row]))
    unit = "Device-hours" if found.price_per_hour is None else "Cost"
    return [table(f"{steps:,} steps", f"|Strategy|Devices>|Time>|{unit}>", (row for _, row in sorted(rows)))]


def _search(found: Plan) -> list[str]:
    search = found.search
    if search.gap is None:
        return []
    what = "cost" if search.aim and search.aim.minimize == "cost" else "step time"
    result = f"is at most {search.gap:.1%} above the least" if search.gap >= 5e-4 else "is the least"
    priced = f"Priced {search.candidates:,} candidates in {search.seconds:.1f} s."
    return [f"{priced} This plan's predicted {what} {result} in the search's space."]


def plan(found: Plan) -> RenderableType:
    candidates = [candidate("* this plan", found), *(candidate(a.name, a) for a in found.runners_up + found.baselines)]
    splits = _splits(found)
    return Group(
        headline_of(found),
        table("Predicted", CANDIDATE_HEADERS, candidates),
        *_ranges(found),
        *_rates(found),
        *([Text(f"Bottleneck. {found.bottleneck}\n")] if found.bottleneck else []),
        *_totals(found),
        *_frontier(found),
        table("Stages", "Stage|Devices|Mesh|Layers", (_stage(n, stage) for n, stage in enumerate(found.stages))),
        *([table("Split weights", "Layers|Mesh axes split", splits)] if splits else []),
        table(
            "Predicted memory of each stage's fullest device",
            "Stage|Weights>|Gradients>|Optimizer>|Activations>|Workspace>|Peak>|Capacity>",
            (
                [str(number), *map(format_size, vars(stage.estimate.memory).values())]
                for number, stage in enumerate(found.stages[: len({stage.devices for stage in found.stages})])
                if stage.estimate
            ),
        ),
        *([_timeline(found)] if len(found.stages) > 1 else []),
        *notes_of(found),
        *(f"Assumed: {assumption}" for assumption in found.assumptions),
        *_search(found),
    )


def notes_of(found: Plan) -> list[Text]:
    notes = [*found.notes]
    if not found.estimate.fits:
        memory = found.estimate.memory
        whose = "the devices'" if memory.peak_bytes > memory.capacity_bytes else "a host's"
        notes.insert(0, f"This plan does not fit in {whose} memory.")
    if found.whole_ops:
        more = f" and {len(found.whole_ops) - 5} more" if len(found.whole_ops) > 5 else ""
        notes.append(f"These ops have no rule and stay whole: {', '.join(found.whole_ops[:5])}{more}.")
    return [Text(f"Note: {note}", "yellow") for note in notes]


def _stage(number: int, stage: Stage) -> list[str]:
    rows = [[device for _, device in run] for _, run in groupby(enumerate(stage.devices), lambda at: at[1] - at[0])]
    ends = dict.fromkeys(layer.name.partition("#")[0] for layer in (stage.layers[0], stage.layers[-1]))
    devices = ", ".join(f"{row[0]}-{row[-1]}" if len(row) > 1 else str(row[0]) for row in rows)
    runs = ([(weight, len(list(run))) for weight, run in groupby(weights)] for weights in stage.shares if weights)
    shares = (" : ".join(f"{count} x {weight}" if count > 1 else str(weight) for weight, count in run) for run in runs)
    sizes = [f"{size} {role}" for size, role in zip(stage.mesh, stage.axes, strict=False) if size > 1]
    mesh = ", ".join([" x ".join(sizes or map(str, stage.mesh)), *(f"shares {said}" for said in shares)])
    return [str(number), devices, mesh, " to ".join(ends)]


def _splits(found: Plan) -> list[list[str]]:
    """Layers that differ only in their numbers share a row."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for stage in found.stages:
        # Under cp, ep or shard_group, a layer still chooses only for the replicas and for tp.
        sizes = (prod(stage.mesh[:-1]), stage.mesh[-1]) if stage.axes else stage.mesh
        for layer in stage.layers:
            axes = [(split, size) for split, size in zip(layer.split or (), sizes, strict=False) if size > 1]
            if any(":" in split for split, _ in axes):
                said = ", ".join(f"{split.replace(':', ' dim ')} x{size}" for split, size in axes if split != "none")
                names[re.sub(r"\d+", "*", layer.name), said].append(layer.name)
    return [
        [same[0] if len(same) == 1 else f"{pattern} ({len(same)})", said] for (pattern, said), same in names.items()
    ]


def _timeline(found: Plan) -> Table:
    """Each cell shows what fills most of its time."""
    from whale.api.trace import left_out

    rows, skipped = [], left_out(found)
    scale = _TIMELINE_WIDTH / found.estimate.step_time_s
    meshes = len({stage.devices for stage in found.stages})
    for number in range(meshes):  # interleaved stages share a row, as they share their devices
        events = (event for stage in found.timeline[number::meshes] for event in stage)
        cells: list[dict[str, float]] = [defaultdict(float) for _ in range(_TIMELINE_WIDTH)]
        for kind, _, start_s, end_s in events:
            for cell in range(int(start_s * scale), min(int(end_s * scale) + 1, _TIMELINE_WIDTH)):
                cells[cell][kind[0].upper()] += min(end_s * scale, cell + 1) - max(start_s * scale, cell)
        letters = [max(cell, key=cell.__getitem__) if sum(cell.values()) >= 0.5 else "." for cell in cells]
        for cell in range(*(round(end_s * scale) for end_s in skipped.spans_s[number])) if skipped else ():
            letters[cell] = "~" if letters[cell] == "." else letters[cell]
        rows.append([f"{number}, ..." if len(found.stages) > meshes else str(number), "".join(letters)])
    weights = " Weights' gradients," if SCHEDULES[found.schedule].defers else ""
    more = ", ~ more micro-batches" if skipped else ""
    return table(f"Simulated step: Forward, Backward,{weights} Reduce, Update, . idle{more}", "Stage|", rows)
