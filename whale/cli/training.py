"""The commands that train. Their flags are a request's fields, and are passed on by name."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from whale.api.trace import chrome_trace
from whale.cli import jobs, training_views
from whale.cli.console import show, working, write_document
from whale.cli.options import (
    Cluster,
    Json,
    LocalBatchNorm,
    Lora,
    Model,
    Plan,
    Precision,
    RequiredData,
    Strategy,
    request_fields,
)
from whale.errors import InputError
from whale.ir.results import EpochReport, describe_epoch

Seed = Annotated[int | None, typer.Option(help="As keras.utils.set_random_seed, before the model is built.")]
Steps = Annotated[int | None, typer.Option(help="Train for so many batches.")]
Epochs = Annotated[int | None, typer.Option(help="Train for so many passes over the data; 1 by default.")]
StepsPerEpoch = Annotated[int | None, typer.Option(help="End each epoch after so many batches, as for endless data.")]
BatchSize = Annotated[int | None, typer.Option(help="For data that is arrays; 32 by default.")]
Shuffle = Annotated[bool, typer.Option(help="Shuffle arrays, and the batches of a PyDataset, as fit does.")]
ValidationData = Annotated[
    str | None, typer.Option(metavar="DATA", help="file.py:function with the data to evaluate after each epoch.")
]
ValidationSteps = Annotated[int | None, typer.Option(help="Validate on only so many batches.")]
Callbacks = Annotated[
    str | None, typer.Option(metavar="FUNCTION", help="file.py:function that returns a list of Keras callbacks.")
]
LogDir = Annotated[Path | None, typer.Option(help="Write history.csv and logs for TensorBoard in this folder.")]
Save = Annotated[
    Path | None, typer.Option(help="Write a .keras or .weights.h5 file, or the adapters of --lora as .safetensors.")
]
CheckpointDir = Annotated[Path | None, typer.Option(help="Write checkpoints here, and resume from the newest.")]
CheckpointEvery = Annotated[int | None, typer.Option(help="Steps between checkpoints. By default, every 10 minutes.")]


def run(
    model: Model,
    data: RequiredData,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    batch_size: BatchSize = None,
    shuffle: Shuffle = True,
    validation_data: ValidationData = None,
    validation_steps: ValidationSteps = None,
    callbacks: Callbacks = None,
    log_dir: LogDir = None,
    seed: Seed = None,
    save: Save = None,
    precision: Precision = None,
    lora: Lora = None,
    local_batch_norm: LocalBatchNorm = False,
    checkpoint_dir: CheckpointDir = None,
    checkpoint_every: CheckpointEvery = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on the nodes of this Ray cluster.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the last step, as measured, as a Chrome trace.")] = None,
    as_json: Json = False,
) -> None:
    """Train on this machine, on Ray, or on the hosts of TF_CONFIG. It plans first, unless given a strategy or plan."""
    fields = request_fields(locals())
    fields["trace"] = trace is not None
    with working(as_json):
        from whale.remote import dispatch
        from whale.service.training import hosts, runs
        from whale.service.training.request import RunRequest

        request = RunRequest(**fields)
        if trace and not trace.expanduser().parent.is_dir():
            raise InputError(f"Cannot write the trace to {trace}. Name a file in a folder that exists.")
        is_first = ray is not None or hosts.is_first()
        result = dispatch.train(request, runs.Watcher(on_epoch=_print_epoch) if is_first else runs.Watcher())
        if not is_first:
            return
        write_document(trace, lambda: chrome_trace(replace(result.plan, timeline=result.timeline)))
    show(as_json, result.to_dict, lambda: training_views.run(result, save))


def _print_epoch(report: EpochReport) -> None:
    if len(report.metrics) > 1:  # the progress of each step has the loss
        print(describe_epoch(report.number, report.metrics), file=sys.stderr)


def verify(
    model: Model,
    data: RequiredData,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    steps: Annotated[int, typer.Option(help="Compare after so many batches.")] = 5,
    batch_size: BatchSize = None,
    seed: Seed = None,
    precision: Precision = None,
    lora: Lora = None,
    local_batch_norm: LocalBatchNorm = False,
    as_json: Json = False,
) -> None:
    """Train a few steps under the plan and in stock Keras, and print the largest difference."""
    fields = request_fields(locals())
    with working(as_json):
        from whale.service.training import runs
        from whale.service.training.request import RunRequest

        result = runs.verify(RunRequest(**fields))
    show(as_json, result.to_dict, lambda: training_views.verification(result))
    raise typer.Exit(0 if result.passed else 1)


def submit(
    model: Model,
    data: RequiredData,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    batch_size: BatchSize = None,
    shuffle: Shuffle = True,
    validation_data: ValidationData = None,
    validation_steps: ValidationSteps = None,
    callbacks: Callbacks = None,
    log_dir: LogDir = None,
    seed: Seed = None,
    save: Save = None,
    precision: Precision = None,
    lora: Lora = None,
    local_batch_norm: LocalBatchNorm = False,
    checkpoint_every: CheckpointEvery = None,
    name: Annotated[str | None, typer.Option(help="What lists call the job; MODEL by default.")] = None,
    key: Annotated[str | None, typer.Option(help="Submitting again with this key returns the same job.")] = None,
    wait: Annotated[bool, typer.Option(help="Stream the logs, and exit with the job's result.")] = True,
    as_json: Json = False,
) -> None:
    """Upload the current folder, and have the service train as `whale run` would."""
    fields = request_fields(locals(), "name", "key", "wait")
    with working(as_json):
        from whale.remote import commands
        from whale.remote.client import check_unused
        from whale.service.training.request import RunRequest
        from whale.service.training.runs import check_saving

        request = RunRequest(**fields)
        destination = save and check_saving(request, save)
        if log_dir := log_dir and log_dir.expanduser():
            check_unused(log_dir)
        client = jobs.connect()
        job = commands.submit(client, request, name=name, key=key)
    if wait:
        jobs.see_through(client, job, destination, log_dir, as_json)
    else:
        jobs.leave_running(job, save, log_dir, as_json)
