"""A job: its request, its state and its output."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from whale.api.schemas.common import CLUSTER_HELP, PLAN_HELP, Body, Count, Precision, Text, TextOrContent
from whale.ir.results import DeviceReport
from whale.store.tables import JobStatus


class JobRequest(Body):
    """The arguments of `whale run`. Paths start from the uploaded folder."""

    model: Text = Field(min_length=1)
    data: Text = Field(min_length=1)
    cluster: TextOrContent | None = Field(None, description=CLUSTER_HELP)
    strategy: Text | None = None
    plan: TextOrContent | None = Field(None, description=PLAN_HELP)
    steps: Count | None = None
    epochs: Count | None = None
    steps_per_epoch: Count | None = None
    batch_size: Count | None = Field(None, description="For data that is arrays; 32 by default.")
    shuffle: bool = Field(True, description="Arrays and a PyDataset, as in Keras's `fit`.")
    validation_data: Text | None = Field(None, min_length=1, description="file.py:function, as `data` is.")
    validation_steps: Count | None = None
    callbacks: Text | None = Field(None, min_length=1, description="file.py:function that returns Keras callbacks.")
    seed: int | None = Field(None, ge=0, lt=2**32)
    precision: Precision | None = None
    lora: Count | None = None
    local_batch_norm: bool = False
    checkpoint_every: Count | None = Field(None, description="Steps between checkpoints; by default, 10 minutes.")
    weights_only: bool = Field(False, description="Keep a .weights.h5 file in place of a .keras file.")
    adapters_only: bool = Field(False, description="Keep only the adapters of `lora`, as a .safetensors file.")
    name: Text | None = Field(None, max_length=200)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give only one of steps and epochs")
        if self.weights_only and self.adapters_only:
            raise ValueError("give only one of weights_only and adapters_only")
        if self.validation_steps and not self.validation_data:
            raise ValueError("validation_steps needs validation_data")
        return self


class JobSummary(BaseModel):
    id: str
    name: str
    status: JobStatus
    created_at: datetime
    started_at: datetime | None = Field(description="When its first attempt started.")
    finished_at: datetime | None
    attempt_count: int
    run_time_s: float | None = Field(description="Of all its attempts, so far.")
    progress: str = Field(description="What it is doing or waiting for.")
    cancel_requested: bool
    error: str | None
    exit_status: int | None = Field(description="That of `whale run`, once the job has ended.")
    plan_id: str | None
    steps_done: int
    steps_total: int | None
    loss: float | None = Field(description="The last step's; null if it is not finite.")
    predicted_step_time_s: float | None
    measured_step_time_s: float | None = Field(description="The median after warm-up, so far.")
    model_file: str | None = Field(description="The name of the trained model, once it can be downloaded.")


class Attempt(BaseModel):
    """One start of a job's processes."""

    number: int
    status: Literal["running", "interrupted", "succeeded", "failed", "cancelled"]
    cause: str | None = Field(description="Why it was interrupted, or failed.")
    started_at: datetime
    finished_at: datetime | None
    run_time_s: float
    from_step: int = Field(description="That of the checkpoint from which it went on, or 0.")
    to_step: int | None = Field(description="The last that it reported, once it has ended.")


class Epoch(BaseModel):
    epoch: int = Field(description="From 1.")
    step: int = Field(description="Its last.")
    metrics: dict[str, float | None] = Field(description="Keras's logs that are one number; null if not finite.")


class Job(JobSummary):
    request: JobRequest
    attempts: list[Attempt]
    epochs: list[Epoch] = Field(description="The last 1,000.")
    has_log_dir: bool = Field(description="Whether this service has logs for TensorBoard, or other files, to download.")
    checkpoint_step: int | None = Field(description="The step of its last checkpoint, if this service holds one.")
    devices: list[DeviceReport] = Field(description="What each device held, once the job has succeeded.")
    plan: dict[str, Any] | None = Field(description="The plan that `plan_id` names.")


class Logs(BaseModel):
    text: str = Field(description="Plain lines, as a terminal would show them.")
    open_line: str = Field(description="What follows the last line, such as a progress bar. The job may draw over it.")
    next: int = Field(description="Pass it as `after` to read on.")
    done: bool = Field(description="The job has ended, and nothing follows.")


class Step(BaseModel):
    step: int
    loss: float | None = Field(description="Null if it is not finite.")
    step_time_s: float
    samples_per_s: float


class Steps(BaseModel):
    items: list[Step]
    next: int = Field(description="Pass it as `after` to read on.")
    done: bool = Field(description="The job has ended, and nothing follows.")
