"""What a user asks of a run."""

from __future__ import annotations

import os
from dataclasses import dataclass

from whale.errors import InputError
from whale.service.requests import PlanRequest, check_counts

Destination = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class RunRequest(PlanRequest):
    """Training under the request's strategy or plan, or else under the best plan."""

    steps: int | None = None
    epochs: int | None = None
    seed: int | None = None
    save: Destination | None = None
    checkpoint_dir: Destination | None = None
    checkpoint_every: int | None = None
    ray: str | None = None  # the address of the Ray cluster to train on
    trace: bool = False  # whether the last step's timeline is measured

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(steps=self.steps, epochs=self.epochs, checkpoint_every=self.checkpoint_every)
        if self.steps and self.epochs:
            raise InputError("Pass only one of --steps and --epochs.")
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
