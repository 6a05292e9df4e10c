"""The types of fields, and the answers, that several routes share."""

from __future__ import annotations

import json
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

T = TypeVar("T")


def _storable(value: T) -> T:
    """Python's JSON parser lets through what neither JSON nor a database can hold."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("it holds NaN, an infinity or broken Unicode, or is nested too deeply") from None
    if b"\\u0000" in text.replace(b"\\\\", b""):
        raise ValueError("it holds a NUL character")
    return value


Text = Annotated[str, Field(max_length=10_000), AfterValidator(_storable)]
LongText = Annotated[str, Field(max_length=2**20), AfterValidator(_storable)]
TextOrContent = Annotated[str | dict[str, Any], AfterValidator(_storable)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1, strict=True)]
Precision = Literal["float32", "mixed_float16", "mixed_bfloat16", "fp8", "mxfp8", "nvfp4", "fp32", "fp16", "bf16"]

CLUSTER_HELP = (
    "A shorthand, a cluster file's content, a plan's `cluster`, or `local` or `local:N` for the service's machine."
)
PLAN_HELP = "A stored plan's id, or a plan's content."


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(BaseModel):
    code: str
    message: str
    field: str | None = Field(description="The request's field that is at fault, if one is.")
    form_message: str | None = Field(None, description="The message in the words of the dashboard, if those differ.")
    shortfall_bytes: int | None = Field(None, description="With the code `no_fit`: what the fullest device lacks.")


class Error(BaseModel):
    error: Problem


class Pending(BaseModel):
    id: str
    status: Literal["queued", "running"]
    progress: str
    location: str


class Page(BaseModel, Generic[T]):
    items: list[T]
    total: int
    limit: int
    offset: int


class Trace(BaseModel):
    """The Chrome trace format, which Perfetto opens."""

    traceEvents: list[dict[str, Any]]
    displayTimeUnit: str
    otherData: dict[str, str]


class DiskSpace(BaseModel):
    free_bytes: int
    total_bytes: int


class Health(BaseModel):
    status: Literal["ok"]
    version: str
    disk: DiskSpace = Field(description="The one that holds the jobs' files.")
