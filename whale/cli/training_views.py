"""How the results of training look in a terminal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from whale.cli.views import duration, headline_of, notes_of, table
from whale.inputs.units import format_size
from whale.ir.results import Evaluation, Prediction, Run, Verification

_EPOCHS = 10  # that the table shows


def run(result: Run, saved: Path | None) -> RenderableType:
    rows = [
        (device.name, str(device.stage), format_size(device.weight_bytes), format_size(device.optimizer_bytes))
        for device in result.devices
    ]
    return Group(
        headline_of(result.plan),
        table("Held by each device", "Device|Stage>|Weights>|Optimizer state>", rows),
        *notes_of(result.plan),
        *_history(result),
        *_progress(result),
        *(["A callback stopped training."] if result.stopped_early else []),
        *([f"Saved to {saved}."] if saved else []),
    )


def _history(result: Run) -> list[RenderableType]:
    """The metrics that have one number for each epoch."""
    epochs = max(map(len, result.history.values()), default=0)
    columns = {
        name: values
        for name, values in result.history.items()
        if len(values) == epochs and all(isinstance(value, float | None) for value in values)
    }
    if len(columns) < 2:
        return []
    shown = range(max(0, epochs - _EPOCHS), epochs)
    rows = [(str(epoch + 1), *(_number(values[epoch]) for values in columns.values())) for epoch in shown]
    headers = "|".join(f"{name.replace('|', '/')}>" for name in ("Epoch", *columns))
    return [table("Metrics" if epochs <= _EPOCHS else f"Metrics of the last {_EPOCHS} epochs", headers, rows)]


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else "not finite" if value is None else str(value)


def evaluation(result: Evaluation) -> RenderableType:
    rows = [(name, _number(value)) for name, value in result.metrics.items()]
    return Group(headline_of(result.plan), table("Metrics", "Name|Value>", rows))


def prediction(result: Prediction, saved: Path) -> RenderableType:
    arrays = ", ".join(f"{name} of shape {shape}" for name, shape in result.shapes.items())
    return Group(headline_of(result.plan), f"Saved {arrays} to {saved}.")


def _progress(result: Run) -> list[str]:
    if result.step_time_s is None:
        return [f"The checkpoint has {result.resumed_at_step} steps behind it, which leaves none to train."]
    recent = result.losses[-max(1, len(result.losses) // 10) :]
    resumed = f" after the checkpoint's {result.resumed_at_step}" if result.resumed_at_step else ""
    return [
        f"Trained {len(result.losses)} steps{resumed}. The loss was {result.losses[0]:.4f} at first, and "
        f"{sum(recent) / len(recent):.4f} over the last {len(recent)}.",
        f"Step time: {duration(result.step_time_s)} measured, {duration(result.plan.estimate.step_time_s)} predicted.",
    ]


def verification(result: Verification) -> RenderableType:
    pairs = enumerate(zip(result.losses, result.reference_losses, strict=True), 1)
    rows = [(str(step), f"{ours:.6f}", f"{theirs:.6f}") for step, (ours, theirs) in pairs]
    verdict = Text("Passed: the plan trains the weights that stock Keras does.", "green")
    if not result.passed:
        verdict = Text(f"Failed: {len(result.failed)} out of tolerance, first {', '.join(result.failed[:3])}.", "red")
    return Group(
        headline_of(result.plan),
        table("Losses", "Step>|Under the plan>|Stock Keras>", rows),
        *notes_of(result.plan),
        f"The largest difference after {result.steps} steps is {result.max_difference:.3g}, in {result.worst}.",
        verdict,
    )
