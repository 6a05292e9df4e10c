"""The arguments and flags that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        show_default=False,
        help="file.py:function, module:function, model.keras (or model.keras:layers.py, with its custom layers), "
        "a config.json, a preset, or a profile's file or id.",
    ),
]
_DATA = typer.Option("--data", metavar="DATA", help="file.py:function that returns the batched tf.data.Dataset.")
Data = Annotated[str | None, _DATA]
RequiredData = Annotated[str, _DATA]
Cluster = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="CLUSTER",
        help="local (the default), local:4, 64xA100-80GB, 8xV100-32GB+8xP100, or a YAML or JSON file.",
    ),
]
BatchSize = Annotated[int | None, typer.Option(help="The global batch size, when there is no --data.")]
SeqLen = Annotated[int | None, typer.Option(help="The sequence length, where the model leaves it open.")]
Precision = Annotated[
    str | None, typer.Option(help="For presets and configs: float32 (the default), mixed_float16 or mixed_bfloat16.")
]
Attention = Annotated[
    str | None, typer.Option(help="standard (the default), or flash to price attention as one fused kernel.")
]
Runtime = Annotated[
    str | None,
    typer.Option(help="tensorflow, xla, megatron, fsdp, or a file. By default, what `whale run` would use."),
]
Strategy = Annotated[
    str | None, typer.Option(help="Such as dp=4,tp=2,pp=2,micro_batch_size=2. A key that is left out is off.")
]
Pins = Annotated[str | None, typer.Option("--strategy", help="Pins, such as tp=8. The other keys are searched.")]
Plan = Annotated[str | None, typer.Option("--plan", help="A plan's file or id.")]
LocalBatchNorm = Annotated[
    bool,
    typer.Option("--local-batch-norm", help="Let BatchNorm use one replica's micro-batch. This changes the maths."),
]
Seed = Annotated[int | None, typer.Option(help="As keras.utils.set_random_seed, before the model is built.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Also write the JSON document to this file.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on standard output.")]
Steps = Annotated[int | None, typer.Option(help="Train for so many batches.")]
Epochs = Annotated[int | None, typer.Option(help="Train for so many passes over the data; 1 by default.")]
Save = Annotated[Path | None, typer.Option(help="Write the result to a .keras or .weights.h5 file.")]
