"""What helps to choose a plan and to ask for the next one."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, Field

from whale.api.schemas.common import Body, Count, LongText, Text
from whale.api.trace import LeftOut
from whale.planner.report.options import Options
from whale.service.launch.recipes import Recipe


class Overview(BaseModel):
    options: Options
    lack_of_memory: str | None = Field(description="Why the plan does not fit, if it does not.")
    left_out: LeftOut | None = Field(description="The part of a long step that the plan's timeline lacks.")
    notes: list[str] = Field(description="The plan's notes, in the words of the dashboard.")
    assumptions: list[str]


class Launch(BaseModel):
    """A plan's recipe, or else why it has none. Notes and refusals are in the words of the dashboard."""

    recipe: Recipe | None = None
    refusal: str | None = None


class PastRequest(BaseModel):
    """Post `body` to `route` to get the plan again."""

    route: Literal["plans", "estimates"]
    body: dict[str, Any]
    cluster_text: str = Field(description="The body's `cluster` as a shorthand or a cluster file, to edit.")


class ImportRequest(Body):
    text: LongText = Field(
        description="What nvidia-smi, sinfo or nccl-tests printed, or a hostfile.",
        examples=["GPU 0: Tesla T4 (UUID: GPU-1)"],
    )
    device: Text | None = Field(None, description="The GPU, where the text does not name it.")
    nodes: Count | None = Field(None, description="The number of equal nodes.")
    network: Text | None = Field(None, description="Each node's total rate.", examples=["100 Gbit/s"])
    price_per_hour: float | None = Field(None, ge=0, allow_inf_nan=False, description="Of each node.")


class ImportedCluster(BaseModel):
    text: str = Field(description="A cluster file, which says where each figure comes from.")
    read: list[str]
    remarks: list[str]
