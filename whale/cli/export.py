"""`whale export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from whale.cli import options
from whale.cli.console import to_text, working


def export(
    model: options.Model,
    checkpoint_dir: Annotated[Path, typer.Option(help="The folder that `whale run` wrote its checkpoints in.")],
    save: Annotated[Path, typer.Option(help="The .keras, .weights.h5 or .safetensors file to write.")],
    data: options.Data = None,
    precision: options.Precision = None,
    lora: options.Lora = None,
    as_json: options.Json = False,
) -> None:
    """Write the newest checkpoint as a file that stock Keras loads."""
    with working(as_json):
        from whale.service.training import runs

        step = runs.export(model, checkpoint_dir, save, data=data, precision=precision, lora=lora)
    print(to_text({"step": step, "file": str(save)}) if as_json else f"Saved the model after step {step} to {save}.")
