"""A plan's simulated step in the Chrome trace format, with one track for each group of devices."""

from __future__ import annotations

from typing import Any

from whale.inputs.units import counted
from whale.ir.plan import Plan
from whale.planner.report.side_by_side import mesh_count


def chrome_trace(plan: Plan) -> dict[str, Any]:
    def metadata(kind: str, track: int, **args: object) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": args}

    groups = mesh_count(plan)
    noun = "Stage" if groups == len(plan.stages) else "Group"
    events = [metadata("process_name", 0, name=f"{plan.model.name}: {plan.strategy}")]
    for number, stage in enumerate(plan.stages[:groups]):
        track, devices = number + 1, counted(len(stage.devices), "device")
        events.append(metadata("thread_name", track, name=f"{noun} {number} ({devices})"))
        events.append(metadata("thread_sort_index", track, sort_index=number))
        own = ((event, at) for at in range(number, len(plan.timeline), groups) for event in plan.timeline[at])
        for event, at in sorted(own, key=lambda pair: (pair[0].start_s, pair[0].end_s)):
            # Whole microseconds, because viewers drop a slice that overlaps its neighbour by a rounding error.
            start, end = round(event.start_s * 1e6), round(event.end_s * 1e6)
            name = event.kind if event.micro_batch is None else f"{event.kind} {event.micro_batch}"
            place = {"pid": 1, "tid": track, "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": name, "cat": event.kind, **place, "args": {"stage": at}})
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {"plan": plan.id, "cluster": plan.cluster.name},
    }
