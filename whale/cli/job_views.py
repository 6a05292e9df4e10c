"""Jobs as a table, and one job in a few lines."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from whale.ir.results import describe_epoch

_COLOURS = {"running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "yellow"}


def _status(job: dict[str, Any]) -> Text:
    return Text(job["status"], _COLOURS.get(job["status"], ""))


def _steps(job: dict[str, Any]) -> str:
    return f"{job['steps_done']:,}" + (f" of {job['steps_total']:,}" if job["steps_total"] else "")


def _loss(job: dict[str, Any]) -> str:
    return f"{job['loss']:.4f}" if job["loss"] is not None else "not finite" if job["steps_done"] else ""


def jobs(page: dict[str, Any]) -> RenderableType:
    if not page["items"]:
        return "There are no such jobs. `whale submit` starts one."
    more = f"The newest {len(page['items'])} of {page['total']:,}" if page["total"] > len(page["items"]) else None
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=more, caption_justify="left")
    for header in ("ID", "Name", "Status", "Submitted", "Steps", "Loss"):
        justify: Any = "right" if header in ("Steps", "Loss") else "left"
        table.add_column(header, justify=justify, no_wrap=header == "ID", overflow="fold")
    for item in page["items"]:
        submitted = f"{datetime.fromisoformat(item['created_at']).astimezone():%Y-%m-%d %H:%M}"
        table.add_row(item["id"], Text(item["name"]), _status(item), submitted, _steps(item), _loss(item))
    return table


def job(found: dict[str, Any]) -> RenderableType:
    lines = [Text.assemble((f"Job {found['id']}", "bold"), f" ({found['name']}): ", _status(found))]
    if found["progress"]:
        lines.append(Text("Stopping" if found["cancel_requested"] else found["progress"]))
    if found["plan"]:
        lines.append(Text(f"Plan {found['plan_id']}: {found['plan']['strategy']}"))
    if found["steps_done"]:
        lines.append(Text(f"Trained {_steps(found)} steps; the last loss is {_loss(found)}."))
    for epoch in found.get("epochs", [])[-1:]:
        lines.append(Text(describe_epoch(epoch["epoch"], epoch["metrics"])))
    if found.get("attempt_count", 0) > 1:
        lines += map(_attempt, found["attempts"])
    if found["measured_step_time_s"]:
        measured, predicted = (found[f"{kind}_step_time_s"] * 1e3 for kind in ("measured", "predicted"))
        lines.append(Text(f"Step time: {measured:,.1f} ms measured, {predicted:,.1f} ms predicted."))
    if found["error"]:
        lines.append(Text(found["error"], "red"))
    return Group(*lines, *map(Text, ways_on(found)))


def _attempt(attempt: dict[str, Any]) -> Text:
    until = "" if attempt["to_step"] is None else f" to {attempt['to_step']:,}"
    span = f"from step {attempt['from_step']:,}{until}, {attempt['run_time_s']:,.0f} s"
    return Text(f"Attempt {attempt['number']} ({span}): {attempt['status']}. {attempt['cause'] or ''}".rstrip())


def ways_on(found: dict[str, Any]) -> list[str]:
    """What can be done with the model, and with the checkpoint of a job that ended early."""
    lines = []
    if found["model_file"]:
        lines.append(f"To fetch the model: whale jobs download {found['id']}")
    if found.get("has_log_dir"):
        lines.append(f"To fetch the logs for TensorBoard: whale jobs download {found['id']} --logs")
    if found.get("checkpoint_step") and found["status"] in ("failed", "cancelled"):
        lines.append(f"To go on from step {found['checkpoint_step']:,}: whale jobs retry {found['id']}")
        lines.append(f"To fetch that checkpoint: whale jobs download {found['id']} --checkpoint")
    return lines
