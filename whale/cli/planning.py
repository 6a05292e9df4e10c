"""The commands that profile and plan. Their flags are a request's fields, and are passed on by name."""

from __future__ import annotations

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

import whale
from whale.cli import views
from whale.cli.console import show, working, write_document
from whale.cli.options import (
    Cluster,
    Data,
    Json,
    LocalBatchNorm,
    Lora,
    Model,
    Plan,
    Precision,
    Strategy,
    planner,
    request_fields,
)

BatchSize = Annotated[int | None, typer.Option(help="The global batch size, when there is no --data.")]
SeqLen = Annotated[int | None, typer.Option(help="The sequence length, where the model leaves it open.")]
Attention = Annotated[
    str | None, typer.Option(help="standard (the default), or flash to price attention as one fused kernel.")
]
Runtime = Annotated[
    str | None,
    typer.Option(
        help="tensorflow, xla, megatron-core, torchtitan, the older megatron and fsdp, or a file. By default, what "
        "`whale run` would use."
    ),
]
Pins = Annotated[str | None, typer.Option("--strategy", help="Pins, such as tp=8. The other keys are searched.")]
Steps = Annotated[int | None, typer.Option(help="The amount of training, for its total time and cost.")]
Tokens = Annotated[str | None, typer.Option(help="In place of --steps, for a language model, as in 300B or 1T.")]
Mtbf = Annotated[
    str | None, typer.Option(help="The mean time between one device's failures, as in 50000h, to count their cost.")
]
CheckpointTime = Annotated[str | None, typer.Option(help="With --mtbf: how long a checkpoint holds training up.")]
RestartTime = Annotated[str | None, typer.Option(help="With --mtbf: how long it takes to go on after a failure.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Also write the JSON document to this file.")]


def profile(
    model: Model,
    data: Data = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    precision: Precision = None,
    lora: Lora = None,
    attention: Attention = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Time each distinct op on this machine's device, for later estimates.")
    ] = False,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Capture a model's ops with their FLOPs, bytes and shapes, and store them."""
    fields = request_fields(locals(), "output")
    with working(as_json):
        from whale.service.profiles import profile_of
        from whale.service.requests import ModelRequest

        found = profile_of(ModelRequest(**fields))
        write_document(output, found.profile.to_dict)
    show(as_json, found.profile.to_dict, lambda: views.profile(found.profile, found.reused, found.measured))


def plan(
    model: Model,
    cluster: Cluster = None,
    data: Data = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    precision: Precision = None,
    lora: Lora = None,
    attention: Attention = None,
    runtime: Runtime = None,
    strategy: Pins = None,
    local_batch_norm: LocalBatchNorm = False,
    time_limit: Annotated[float | None, typer.Option(help="Stop searching after so many seconds.")] = None,
    memory_margin: Annotated[
        str | None,
        typer.Option(
            help="The part of each device to leave free, as in 10%. By default, what measured errors call for."
        ),
    ] = None,
    minimize: Annotated[str, typer.Option(help="time, or cost: the step time by the price of the nodes.")] = "time",
    steps: Steps = None,
    tokens: Tokens = None,
    mtbf: Mtbf = None,
    checkpoint_time: CheckpointTime = None,
    restart_time: RestartTime = None,
    budget: Annotated[float | None, typer.Option(help="The most that the training may cost.")] = None,
    deadline: Annotated[str | None, typer.Option(help="The longest the training may take, as in 36h.")] = None,
    frontier: Annotated[
        bool, typer.Option("--frontier", help="Also plan for smaller parts of the cluster, and show time against cost.")
    ] = False,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Find the fastest or the cheapest plan that fits in the cluster's memory."""
    fields = request_fields(locals(), "output")
    fields["cluster"] = cluster or "local"
    with working(as_json):
        service = planner()
        from whale.service.requests import PlanRequest

        found = service.find_plan(PlanRequest.for_search(**fields))
        write_document(output, found.to_dict)
    _show_plan(found, as_json)


def estimate(
    model: Model,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    data: Data = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    precision: Precision = None,
    lora: Lora = None,
    attention: Attention = None,
    runtime: Runtime = None,
    local_batch_norm: LocalBatchNorm = False,
    steps: Steps = None,
    tokens: Tokens = None,
    mtbf: Mtbf = None,
    checkpoint_time: CheckpointTime = None,
    restart_time: RestartTime = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Predict the step time and memory of a strategy or a plan."""
    fields = request_fields(locals(), "output")
    with working(as_json):
        service = planner()
        from whale.service.requests import PlanRequest

        found = service.estimate_plan(PlanRequest.for_estimate(**fields))
        write_document(output, found.to_dict)
    _show_plan(found, as_json)


def _show_plan(found: whale.Plan, as_json: bool) -> None:
    atexit.register(gc.freeze)  # or Python spends up to a second on collecting the search's tables as it ends
    show(as_json, found.to_dict, lambda: views.plan(found))
