"""The commands that train. Their flags are a request's fields, and are passed on by name."""

from __future__ import annotations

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

Seed = Annotated[int | None, typer.Option(help="As keras.utils.set_random_seed, before the model is built.")]
Steps = Annotated[int | None, typer.Option(help="Train for so many batches.")]
Epochs = Annotated[int | None, typer.Option(help="Train for so many passes over the data; 1 by default.")]
Save = Annotated[Path | None, typer.Option(help="Write the result to a .keras or .weights.h5 file.")]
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
        result = dispatch.train(request, runs.Watcher())
        if ray is None and not hosts.is_first():
            return
        write_document(trace, lambda: chrome_trace(replace(result.plan, timeline=result.timeline)))
    show(as_json, result.to_dict, lambda: training_views.run(result, save))


def verify(
    model: Model,
    data: RequiredData,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    steps: Annotated[int, typer.Option(help="Compare after so many batches.")] = 5,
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
        from whale.service.training.destinations import check_destination
        from whale.service.training.request import RunRequest

        destination = save and check_destination(save)
        client = jobs.connect()
        job = commands.submit(client, RunRequest(**fields), name=name, key=key)
    if wait:
        jobs.see_through(client, job, destination, as_json)
    else:
        jobs.leave_running(job, save, as_json)
