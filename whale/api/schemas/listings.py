"""The rows of lists: stored plans, profiles and their ops, and the catalogue."""

from __future__ import annotations

from datetime import datetime

from pydantic import BaseModel, Field

from whale.api.schemas.common import Body, Text
from whale.ir.cluster import Device
from whale.ir.plan import Aim


class Label(Body):
    label: Text | None = Field(max_length=100, description="A name of your own. Null or blank removes it.")


class PlanSummary(BaseModel):
    id: str
    created_at: datetime
    model: str
    cluster: str
    strategy: str
    batch_size: int
    devices_used: int
    step_time_s: float
    peak_memory_bytes: int
    fits: bool
    label: str | None = Field(description="The name that someone gave it.")
    profile: str | None
    model_label: str | None = Field(description="The `label` of its profile.")
    seq_len: int | None
    precision: str | None
    runtime: str | None
    attention: str | None
    lora: int | None
    searched: bool = Field(description="False for an estimate, whose aim has only an amount of training.")
    aim: Aim | None


class ProfileSummary(BaseModel):
    id: str
    created_at: datetime
    name: str
    parameters: int
    flops_per_sample: float
    seq_len: int | None
    ops: int
    label: str | None = Field(description="The name that someone gave it.")
    trainable_parameters: int | None
    precision: str | None
    fixed_batch_size: int | None = Field(description="The only batch that it holds for, if it does not scale.")


class LayerRow(BaseModel):
    """The totals of a layer's ops, for one sample or for the profile's `fixed_batch_size`."""

    layer: str
    ops: int
    flops: float
    backward_flops: float
    bytes: float
    parameters: int


class OpRow(BaseModel):
    """Figures are for one sample, or for the profile's `fixed_batch_size`."""

    position: int
    name: str
    type: str
    layer: str
    flops: float
    backward_flops: float
    bytes: float
    parameters: int
    input_shapes: list[list[int | str]]
    output_shapes: list[list[int | str]]


class CatalogueEntry(BaseModel):
    device: Device
    devices_per_node: int
    link: str
    link_bytes_per_s: float
    network_bytes_per_s: float
    sources: dict[str, str] = Field(description="For each figure: measured, datasheet or assumed.")


class LocalDevices(BaseModel):
    """What jobs can run on."""

    gpus: list[str]
    cpu_devices: int


class Clusters(BaseModel):
    devices: list[CatalogueEntry]
    presets: list[str] = Field(description="The models that a request can name.")
    local: LocalDevices
    machine: str = Field(description="A digest by which a client can tell whether it runs on the same machine.")
