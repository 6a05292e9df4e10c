"""`whale evaluate` and `whale predict`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from whale.cli import training_views
from whale.cli.console import show, working
from whale.cli.options import Cluster, Json, Lora, Model, Plan, Precision, RequiredData, Strategy, request_fields
from whale.cli.training import BatchSize, Seed

Weights = Annotated[Path | None, typer.Option(help="Load the weights of this .weights.h5 or .keras file.")]
CheckpointDir = Annotated[Path | None, typer.Option(help="Load the weights of the newest checkpoint in this folder.")]
Steps = Annotated[int | None, typer.Option(help="Stop after so many batches.")]


def evaluate(
    model: Model,
    data: RequiredData,
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    weights: Weights = None,
    checkpoint_dir: CheckpointDir = None,
    batch_size: BatchSize = None,
    steps: Steps = None,
    seed: Seed = None,
    precision: Precision = None,
    lora: Lora = None,
    as_json: Json = False,
) -> None:
    """Print the loss and the compiled metrics on some data, with the model split over the devices."""
    fields = request_fields(locals())
    with working(as_json):
        from whale.service.training import hosts, inference
        from whale.service.training.request import InferenceRequest

        result = inference.evaluate(InferenceRequest(**fields))
    if hosts.is_first():
        show(as_json, result.to_dict, lambda: training_views.evaluation(result))


def predict(
    model: Model,
    data: RequiredData,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .npy file, or a .npz file for several outputs.")],
    cluster: Cluster = None,
    strategy: Strategy = None,
    plan: Plan = None,
    weights: Weights = None,
    checkpoint_dir: CheckpointDir = None,
    batch_size: BatchSize = None,
    steps: Steps = None,
    seed: Seed = None,
    precision: Precision = None,
    lora: Lora = None,
    as_json: Json = False,
) -> None:
    """Write the predictions for some data, in its order, with the model split over the devices."""
    fields = request_fields(locals())
    with working(as_json):
        from whale.service.training import hosts, inference
        from whale.service.training.request import InferenceRequest

        result = inference.predict(InferenceRequest(**fields))
    if hosts.is_first():
        show(
            as_json, lambda: result.to_dict() | {"file": str(output)}, lambda: training_views.prediction(result, output)
        )
