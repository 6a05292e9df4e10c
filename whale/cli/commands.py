"""Thin commands: each calls one function of `whale.service` and shows its result."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Annotated

import typer

import whale
from whale.cli import jobs, options, views
from whale.cli.console import results, to_text, working, write_document
from whale.cli.serve import serve

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"whale-planner {whale.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Plan and run hybrid-parallel training for an unchanged Keras model."""


@app.command(epilog="Example: whale profile bert-large --seq-len 384")
def profile(
    model: options.Model,
    data: options.Data = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    precision: options.Precision = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Capture a model's ops with their FLOPs, bytes and shapes, and store them."""
    with working(as_json):
        from whale.service.profiles import profile_of

        found = profile_of(model, data, batch_size, seq_len, precision)
        write_document(output, found.profile.to_dict)
    if as_json:
        print(to_text(found.profile.to_dict()))
    else:
        results().print(views.profile(found.profile, found.reused))


@app.command(epilog="Example: whale plan resnet50-100k --cluster 64xV100-16GB --batch-size 2048")
def plan(
    model: options.Model,
    cluster: options.Cluster = None,
    data: options.Data = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    precision: options.Precision = None,
    strategy: options.Pins = None,
    local_batch_norm: options.LocalBatchNorm = False,
    time_limit: Annotated[float | None, typer.Option(help="Stop searching after so many seconds.")] = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest plan that fits in the cluster's memory."""
    with working(as_json):
        found = _planner().plan(
            model,
            cluster or "local",
            data=data,
            batch_size=batch_size,
            seq_len=seq_len,
            precision=precision,
            strategy=strategy,
            local_batch_norm=local_batch_norm,
            time_limit=time_limit,
        )
        write_document(output, found.to_dict)
    _show_plan(found, as_json)


@app.command(epilog="Example: whale estimate gpt2 --cluster 8xA100-40GB --batch-size 64 --strategy dp=4,tp=2")
def estimate(
    model: options.Model,
    cluster: options.Cluster = None,
    strategy: options.Strategy = None,
    plan: options.Plan = None,
    data: options.Data = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    precision: options.Precision = None,
    local_batch_norm: options.LocalBatchNorm = False,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Predict the step time and memory of a strategy or a plan."""
    with working(as_json):
        found = _planner().estimate(
            model,
            cluster,
            strategy=strategy,
            plan=plan,
            data=data,
            batch_size=batch_size,
            seq_len=seq_len,
            precision=precision,
            local_batch_norm=local_batch_norm,
        )
        write_document(output, found.to_dict)
    _show_plan(found, as_json)


def _planner() -> ModuleType:
    """Both modules have `plan` and `estimate`."""
    if not os.environ.get("WHALE_SERVER", "").strip():
        return whale
    from whale.service import remote

    return remote


def _show_plan(found: whale.Plan, as_json: bool) -> None:
    if as_json:
        print(to_text(found.to_dict()))
    else:
        results().print(views.plan(found))


@app.command(epilog="Example: whale run digits.py:model --data digits.py:data --cluster local:4 --strategy dp=2,tp=2")
def run(
    model: options.Model,
    data: options.RequiredData,
    cluster: options.Cluster = None,
    strategy: options.Strategy = None,
    plan: options.Plan = None,
    steps: options.Steps = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    save: options.Save = None,
    precision: options.Precision = None,
    local_batch_norm: options.LocalBatchNorm = False,
    as_json: options.Json = False,
) -> None:
    """Train on this machine's devices. It plans first, unless it is given a strategy or a plan."""
    with working(as_json):
        result = whale.run(
            model,
            data,
            cluster,
            strategy=strategy,
            plan=plan,
            steps=steps,
            epochs=epochs,
            seed=seed,
            save=save,
            precision=precision,
            local_batch_norm=local_batch_norm,
        )
    if as_json:
        print(to_text(result.to_dict()))
    else:
        results().print(views.run(result, save))


@app.command(epilog="Example: whale verify digits.py:model --data digits.py:data --cluster local:2 --strategy tp=2")
def verify(
    model: options.Model,
    data: options.RequiredData,
    cluster: options.Cluster = None,
    strategy: options.Strategy = None,
    plan: options.Plan = None,
    steps: Annotated[int, typer.Option(help="Compare after so many batches.")] = 5,
    seed: options.Seed = None,
    precision: options.Precision = None,
    local_batch_norm: options.LocalBatchNorm = False,
    as_json: options.Json = False,
) -> None:
    """Train a few steps under the plan and in stock Keras, and print the largest difference."""
    with working(as_json):
        result = whale.verify(
            model,
            data,
            cluster,
            strategy=strategy,
            plan=plan,
            steps=steps,
            seed=seed,
            precision=precision,
            local_batch_norm=local_batch_norm,
        )
    if as_json:
        print(to_text(result.to_dict()))
    else:
        results().print(views.verification(result))
    raise typer.Exit(0 if result.passed else 1)


app.command(epilog="Example: whale serve --port 8000")(serve)
app.command(epilog="Example: whale submit digits.py:model --data digits.py:data --cluster local:2")(jobs.submit)
app.add_typer(jobs.app, name="jobs")
