"""The commands that train."""

from __future__ import annotations

from typing import Annotated

import typer

import whale
from whale.cli import options, training_views
from whale.cli.console import results, to_text, working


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
        results().print(training_views.run(result, save))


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
        results().print(training_views.verification(result))
    raise typer.Exit(0 if result.passed else 1)
