"""The bodies of requests for profiles and plans."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from whale.api.schemas.common import CLUSTER_HELP, PLAN_HELP, Body, Count, Precision, Text, TextOrContent

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ModelRequest(Body):
    model: TextOrContent = Field(
        description="A preset's name, a config.json's content, a profile's content or a stored profile's id.",
        examples=["gpt2"],
    )
    batch_size: Count | None = Field(None, description="The global batch size.", examples=[64])
    seq_len: Count | None = Field(None, examples=[1024])
    precision: Precision | None = Field(None, description="For presets and configs.")
    lora: Count | None = Field(None, description="For presets and configs: train only adapters of this rank.")


class ProfileRequest(ModelRequest):
    measure: bool = Field(
        False, description="Time each distinct op of a preset or a config on the service's CPU, for later estimates."
    )


class _PricedRequest(ModelRequest):
    attention: Literal["standard", "flash"] | None = Field(None, description="flash prices it as one fused kernel.")
    runtime: TextOrContent | None = Field(
        None,
        description="tensorflow, xla, megatron-core, torchtitan, megatron, fsdp, or a runtime file's content.",
        examples=["xla"],
    )
    cluster: TextOrContent | None = Field(None, description=CLUSTER_HELP, examples=["8xA100-40GB"])
    local_batch_norm: bool = False
    steps: Count | None = Field(None, description="The amount of training, for its total time and cost.")
    tokens: Text | _Positive | None = Field(None, description="In place of steps, for a language model, as in 1T.")
    mtbf: Text | _Positive | None = Field(
        None, description="The mean time between one device's failures: seconds, or a time such as 50000h."
    )
    checkpoint_time: Text | _Positive | None = Field(None, description="How long a checkpoint holds training up.")
    restart_time: Text | _Positive | None = Field(None, description="How long it takes to go on after a failure.")


class PlanRequest(_PricedRequest):
    strategy: TextOrContent | None = Field(None, description="Pins. The other keys are searched.", examples=["pp=1"])
    time_limit: float | None = Field(None, gt=0, allow_inf_nan=False, description="Seconds.", examples=[60])
    memory_margin: Text | Annotated[float, Field(ge=0, le=0.5)] | None = Field(
        None, description="The part of each device to leave free, as in 10%."
    )
    minimize: Literal["time", "cost"] = "time"
    budget: float | None = Field(
        None, gt=0, allow_inf_nan=False, description="In the currency of the cluster's prices."
    )
    deadline: Text | _Positive | None = Field(None, description="Seconds, or a time such as 36h.")
    frontier: bool = Field(False, description="Also plan for smaller parts of the cluster.")


class EstimateRequest(_PricedRequest):
    strategy: TextOrContent | None = Field(None, description="A key left out is off.", examples=["dp=4,tp=2"])
    plan: TextOrContent | None = Field(None, description=PLAN_HELP, examples=[None])
