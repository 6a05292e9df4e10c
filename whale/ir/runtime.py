"""A runtime: what a training stack does with a plan. The cost model prices the same plan differently for each."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

# Which ops run as one kernel: none, what a compiler such as XLA merges, or a library's handwritten layers.
Fusion = Literal["none", "compiler", "library"]


@dataclass(frozen=True)
class Runtime:
    name: str
    fusion: Fusion = "none"
    launch_s: float = 8e-6  # the host's time to start one kernel on a GPU

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == "float" and not 0 <= value < 1e15:
                raise ValueError(f"{field.name} must be a number from 0 up")
