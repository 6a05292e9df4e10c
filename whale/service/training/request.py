"""What a user asks of a run."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from whale.errors import InputError
from whale.service.requests import PlanRequest, check_counts

Destination = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class RunRequest(PlanRequest):
    """Training under the request's strategy or plan, or else under the best plan."""

    steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    shuffle: bool = True  # arrays and a PyDataset, as in `fit`
    validation_data: Any = None
    validation_steps: int | None = None
    callbacks: Any = None
    log_dir: Destination | None = None
    seed: int | None = None
    save: Destination | None = None
    checkpoint_dir: Destination | None = None
    checkpoint_every: int | None = None
    ray: str | None = None  # the address of the Ray cluster to train on
    trace: bool = False  # whether the last step's timeline is measured

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(steps=self.steps, epochs=self.epochs, checkpoint_every=self.checkpoint_every)
        check_counts(steps_per_epoch=self.steps_per_epoch, validation_steps=self.validation_steps)
        if self.validation_steps and self.validation_data is None:
            raise InputError("--validation-steps has nothing to count. Add --validation-data.")
        if self.steps and self.epochs:
            raise InputError("Pass only one of --steps and --epochs.")
        _check_seed(self.seed)


@dataclass(frozen=True, kw_only=True)
class InferenceRequest(PlanRequest):
    """Evaluation or prediction, with the model's own weights or with those of a file or a checkpoint."""

    weights: Destination | None = None
    checkpoint_dir: Destination | None = None
    steps: int | None = None
    seed: int | None = None
    output: Destination | None = None  # for the predictions

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(steps=self.steps)
        if self.weights is not None and self.checkpoint_dir is not None:
            raise InputError("Pass only one of --weights and --checkpoint-dir.")
        _check_seed(self.seed)


def _check_seed(seed: int | None) -> None:
    if seed is not None and not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
