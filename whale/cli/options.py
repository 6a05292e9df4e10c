"""The arguments, flags and settings that commands in several files share."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Annotated, Any

import typer

from whale.ir.garbage import without_collection

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        show_default=False,
        help="file.py:function, module:function, model.keras (or model.keras:layers.py, with its custom layers), "
        "a config.json, hf://OWNER/NAME, a preset, or a profile's file or id. MODEL:adapters.safetensors adds saved "
        "adapters.",
    ),
]
_DATA = typer.Option(
    "--data",
    metavar="DATA",
    help="file.py:function that returns what fit takes: a tf.data.Dataset, a PyDataset, a generator or arrays.",
)
Data = Annotated[str | None, _DATA]
RequiredData = Annotated[str, _DATA]
Precision = Annotated[
    str | None,
    typer.Option(
        help="For presets and configs: float32 (fp32), mixed_float16 (fp16) or mixed_bfloat16 (bf16). For planning "
        "also fp8, mxfp8 or nvfp4. By default, the config's own where the devices have it."
    ),
]
Lora = Annotated[
    int | None, typer.Option(metavar="RANK", help="For presets and configs: freeze the weights, and train adapters.")
]
Cluster = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="CLUSTER",
        help="local (the default), local:4, 64xA100-80GB, 8xV100-32GB+8xP100, or a YAML or JSON file.",
    ),
]
Strategy = Annotated[
    str | None, typer.Option(help="Such as dp=4,tp=2,pp=2,micro_batch_size=2. A key that is left out is off.")
]
Plan = Annotated[str | None, typer.Option("--plan", help="A plan's file or id.")]
LocalBatchNorm = Annotated[
    bool,
    typer.Option("--local-batch-norm", help="Let BatchNorm use one replica's micro-batch. This changes the maths."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on standard output.")]


def request_fields(flags: dict[str, Any], *own: str) -> dict[str, Any]:
    """A command's flags, less --json and those that the command acts on itself."""
    return {name: value for name, value in flags.items() if name not in ("as_json", *own)}


def has_server() -> bool:
    return bool(os.environ.get("WHALE_SERVER", "").strip())


@without_collection()
def planner() -> ModuleType:
    """Plan here, or on WHALE_SERVER. Both modules have `find_plan`, `estimate_plan` and `compare_plans`."""
    if has_server():
        from whale.remote import commands

        return commands
    from whale.service import plans

    return plans
