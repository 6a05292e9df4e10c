"""A plan's simulated step in the Chrome trace format, with one track for each group of devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from whale.inputs.units import counted
from whale.ir.plan import Plan
from whale.planner.report.side_by_side import mesh_count, micro_batches


@dataclass(frozen=True)
class LeftOut:
    """The middle of a long step. Its micro-batches are not in the plan's timeline, but its devices are not idle."""

    name: str
    spans_s: tuple[tuple[float, float], ...]  # for each group of devices


def left_out(plan: Plan) -> LeftOut | None:
    shown = {event.micro_batch for events in plan.timeline for event in events}
    missing = [number for number in range(micro_batches(plan)) if number not in shown]
    if not missing or missing[0] - 1 not in shown or missing[-1] + 1 not in shown:
        return None
    groups, spans = mesh_count(plan), []
    for group in range(groups):
        events = [event for own in plan.timeline[group::groups] for event in own]
        before = (event.end_s for event in events if event.micro_batch == missing[0] - 1)
        after = (event.start_s for event in events if event.micro_batch == missing[-1] + 1)
        spans.append((min(before), max(after)))
    return LeftOut(f"Micro-batches {missing[0]:,} to {missing[-1]:,}, not shown", tuple(spans))


def chrome_trace(plan: Plan) -> dict[str, Any]:
    def metadata(kind: str, track: int, **args: object) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": args}

    def complete(name: str, kind: str, track: int, start_s: float, end_s: float, **args: object) -> dict[str, Any]:
        # Whole microseconds, because viewers drop a slice that overlaps its neighbour by a rounding error.
        start, end = round(start_s * 1e6), round(end_s * 1e6)
        return {
            "ph": "X",
            "name": name,
            "cat": kind,
            "pid": 1,
            "tid": track,
            "ts": start,
            "dur": end - start,
            "args": args,
        }

    groups, middle = mesh_count(plan), left_out(plan)
    noun = "Stage" if groups == len(plan.stages) else "Group"
    events = [metadata("process_name", 0, name=f"{plan.model.name}: {plan.strategy}")]
    for number, stage in enumerate(plan.stages[:groups]):
        track, devices = number + 1, counted(len(stage.devices), "device")
        events.append(metadata("thread_name", track, name=f"{noun} {number} ({devices})"))
        events.append(metadata("thread_sort_index", track, sort_index=number))
        own = [(event, at) for at in range(number, len(plan.timeline), groups) for event in plan.timeline[at]]
        slices = []
        if middle:
            start_s, end_s = middle.spans_s[number]
            own = [(event, at) for event, at in own if not start_s <= event.start_s < end_s]
            slices.append(complete(middle.name, "left out", track, start_s, end_s))
        for event, at in own:
            name = event.kind if event.micro_batch is None else f"{event.kind} {event.micro_batch}"
            slices.append(complete(name, event.kind, track, event.start_s, event.end_s, stage=at))
        events += sorted(slices, key=lambda one: (one["ts"], one["dur"]))
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {"plan": plan.id, "cluster": plan.cluster.name},
    }
