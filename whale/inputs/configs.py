"""Presets and Hugging Face configs, read without importing TensorFlow."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Document
from whale.inputs.families import LEARNED_POSITIONS, read_config
from whale.inputs.families.base import Positions
from whale.inputs.files import read_json
from whale.inputs.hub import HubModel, is_on_hub
from whale.inputs.model_formats import refuse_other_formats
from whale.ir.records import naming

__all__ = ["PRESETS", "Architecture", "as_data", "read_architecture", "weights_of"]

Source = str | os.PathLike[str] | Mapping[str, object]

# Long-context models are mostly trained at this length or less, and attention's memory grows with its square.
DEFAULT_SEQ_LEN_CAP = 8192

_MAX_BYTES = 16 * 2**20  # a classifier's config lists its labels

_CONFIGS: dict[str, dict[str, object]] = {
    "bert-large": {
        "model_type": "bert",
        "vocab_size": 30522,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
    "gpt2": {"model_type": "gpt2", "vocab_size": 50257, "n_layer": 12, "n_embd": 768, "n_head": 12},
    "llama3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000,
        "dtype": "bfloat16",
    },
    "gpt3-175b": {
        "model_type": "gpt2",
        "vocab_size": 50257,
        "n_layer": 96,
        "n_embd": 12288,
        "n_head": 96,
        "n_positions": 2048,
        "dtype": "float16",
    },
}
_RESNET_CLASSES = {"resnet50": 1000, "resnet50-100k": 100_000}

PRESETS = (*_CONFIGS, *_RESNET_CLASSES)


class _Length(Document):
    seq_len: Positions | None


def read_architecture(source: Source, seq_len: int | None = None) -> Architecture:
    """Read a preset's name, hf://OWNER/NAME, a config.json, its folder or its content."""
    architecture = _read(source)
    if architecture.image:
        if seq_len is not None:
            raise InputError(f"{architecture.name} takes images and has no sequence length. Leave --seq-len out.")
        return architecture
    positions = architecture.positions - (0 if architecture.padding_id is None else architecture.padding_id + 1)
    default = min(positions, DEFAULT_SEQ_LEN_CAP)
    with naming(architecture.name):
        length = _Length(seq_len=seq_len).seq_len or default
    if architecture.family in LEARNED_POSITIONS and length > positions:
        raise InputError(
            f"{architecture.name} has embeddings for {positions} positions, too few for a sequence of "
            f"{length}. Shorten the sequences, or raise {LEARNED_POSITIONS[architecture.family]} in a config."
        )
    if architecture.mtp_layers and length < architecture.mtp_layers + 2:
        raise InputError(
            f"{architecture.name} predicts further ahead than a sequence of {length} reaches. Lengthen it."
        )
    return replace(architecture, seq_len=length)


def as_data(source: Source) -> str | dict[str, Any]:
    """The same model as a request to the service can give it: never a path."""
    if isinstance(source, str) and (is_on_hub(source) or _is_preset(source)):
        return source.strip() if is_on_hub(source) else source.strip().lower()
    content, _, name = _find(source)
    assert isinstance(content, Mapping)
    return {**({"whale_name": name} if name else {}), **content}


def weights_of(source: Source) -> HubModel | Path | None:
    """Where the model's own weights are. A preset, a config's file and its content have none."""
    from whale.inputs.published import has_weights

    if isinstance(source, Mapping) or (isinstance(source, str) and _is_preset(source)):
        return None
    if isinstance(source, str) and is_on_hub(source):
        return HubModel.of(source)
    path = Path(os.path.expanduser(source)).absolute()
    return folder if path.is_dir() and has_weights(folder := _config_in(path).parent) else None


def _is_preset(source: str) -> bool:
    return source.strip().lower() in PRESETS


def _read(source: Source) -> Architecture:
    if isinstance(source, str) and (name := source.strip().lower()) in _RESNET_CLASSES:
        return Architecture(name, "resnet50", None, _RESNET_CLASSES[name], image=(224, 224, 3))
    return read_config(*_find(source))


def _find(source: Source) -> tuple[object, str, str | None]:
    """A config's content, what to call it in an error, and the model's name."""
    if isinstance(source, Mapping):
        return source, "The config", None
    if isinstance(source, str):
        if is_on_hub(source):
            model = HubModel.of(source)
            return read_json(model.config(), "config", _MAX_BYTES), f"The config of {model}", model.name
        name = source.strip().lower()
        if name in _CONFIGS:
            return _CONFIGS[name], name, name
        if not name or not (name.endswith(".json") or os.path.exists(os.path.expanduser(source))):
            close = difflib.get_close_matches(name[:100], PRESETS, n=1)
            guess = f" Did you mean {close[0]}?" if close else ""
            raise InputError(
                f"{source!r} is neither a preset nor a file.{guess} The presets are {', '.join(PRESETS)}. "
                "For another model, give hf://OWNER/NAME or the path of its config.json."
            )
    path = Path(os.path.expanduser(source))
    refuse_other_formats(path)
    if os.path.isdir(path):
        path = _config_in(path)
    name = path.absolute().parent.name if path.stem.lower() == "config" else path.stem
    return read_json(path, "config", _MAX_BYTES), f"The config {path}", name


def _config_in(folder: Path) -> Path:
    """A model's folder, or its folder in Hugging Face's cache, which keeps one for each revision."""
    found = sorted(folder.glob("[Cc]onfig.json")) or sorted(folder.glob("snapshots/*/config.json"))
    if not found:
        raise InputError(f"The folder {folder} has no config.json. Name the model's own folder, or its file.")
    if len({path.resolve() for path in found}) > 1:
        raise InputError(f"The folder {folder} has several configs. Name one, such as {found[0]}.")
    return found[0]
