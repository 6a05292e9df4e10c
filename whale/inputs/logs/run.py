"""What a log says of a run, whichever stack wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from whale.errors import InputError
from whale.ir.runtime import Selective, Stack

NUMBER = r"(\d{1,15}(?:\.\d{1,20})?(?:[eE][+-]?\d{1,2})?)(?![\d.])"
MOST_LAYERS = 1024
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class LoggedRun:
    stack: Stack
    config: dict[str, Any]  # a config.json of the model's shape
    seq_len: int
    batch_size: int
    precision: str
    attention: str
    strategy: dict[str, object]
    devices: int
    step_s: float
    reserved_bytes: dict[int, float]  # the most that PyTorch's allocator held, by rank
    selective: Selective | None = None  # where it is not the stack's usual kind
    narrow_gradients: bool = False  # whether it added up its gradients in bfloat16
    device: str | None = None  # the GPU's name, if the log has it


def steady_step_s(seconds: Mapping[int, float], how_to_get: str) -> float:
    """The median over the later half of the reports, given by their steps. The first one includes the start."""
    if not seconds:
        raise InputError(f"it lacks the step times. {how_to_get}")
    later = [seconds[step] for step in sorted(seconds)[1:] if step > _WARM_UP_STEPS]
    if not later or not median(later[len(later) // 2 :]) > 0:
        raise InputError(
            f"it lacks step times after the warm-up, since it ends at step {max(seconds)}. Run for 30 steps or more, "
            "and log every 10."
        )
    return median(later[len(later) // 2 :])


def whole(name: str, text: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if not (str(text).isascii() and str(text).isdigit() and len(str(text)) < 12 and least <= int(str(text)) <= most):
        raise InputError(f"its {name} is {str(text)[:50]!r}, and not a whole number from {least} to {most:,}.")
    return int(str(text))
