"""What a run and a verification report."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from whale.ir import records
from whale.ir.plan import Event, Plan

HISTORY_FILE = "history.csv"  # in a run's folder of logs
VALIDATING = "Validating"  # starts the line of progress for each batch of validation


class StepReport(NamedTuple):
    number: int
    total: int | None
    loss: float
    seconds: float
    samples: int
    is_warm: bool  # its shape has been run before


class EpochReport(NamedTuple):
    number: int  # from 1
    step: int  # its last
    metrics: dict[str, float | None]  # those of Keras's logs that are one number; None if it is not finite


def describe_epoch(number: int, metrics: Mapping[str, float | None]) -> str:
    values = (f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in metrics.items())
    return f"Epoch {number:,}: {', '.join(values)}"


@dataclass(frozen=True)
class DeviceReport:
    """Counted from the variables that a device really holds."""

    device: int
    name: str
    stage: int
    weight_bytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class Run:
    plan: Plan
    losses: tuple[float, ...]  # not finite, and null in JSON, only where loss scaling skipped the step
    step_time_s: float | None  # measured: the median after warm-up. None: a checkpoint left no step to run
    devices: tuple[DeviceReport, ...]
    resumed_at_step: int = 0  # how many steps a checkpoint had behind it
    timeline: tuple[tuple[Event, ...], ...] = field(default=(), repr=False)  # of the last step, by stage, if traced
    model: Any = field(default=None, repr=False, compare=False)  # the trained Keras model
    history: dict[str, list[Any]] = field(default_factory=dict)  # as Keras's, from the first epoch of the first run
    stopped_early: bool = False  # by a callback

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(replace(self, model=None))
        del document["model"]
        return document | {"plan": self.plan.to_dict(), **_as_json({"losses": self.losses, "history": self.history})}


@dataclass(frozen=True)
class Evaluation:
    plan: Plan
    metrics: dict[str, Any]  # as from Keras's `evaluate(return_dict=True)`

    def to_dict(self) -> dict[str, Any]:
        return {"metrics": _as_json(self.metrics), "plan": self.plan.to_dict()}


@dataclass(frozen=True)
class Prediction:
    plan: Plan
    predictions: Any  # as from Keras's `predict`
    shapes: dict[str, tuple[int, ...]]  # of the arrays that were saved, by name

    def to_dict(self) -> dict[str, Any]:
        return {"shapes": _as_json(self.shapes), "plan": self.plan.to_dict()}


@dataclass(frozen=True)
class Verification:
    plan: Plan
    passed: bool
    steps: int
    max_difference: float  # over the losses and every weight
    worst: str  # where that is
    failed: tuple[str, ...]  # the losses and weights that are out of tolerance
    losses: tuple[float, ...]
    reference_losses: tuple[float, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(self)
        return document | {
            "plan": self.plan.to_dict(),
            "max_difference": _as_json(self.max_difference),
            "losses": _as_json(self.losses),
            "reference_losses": _as_json(self.reference_losses),
        }


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {name: _as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
