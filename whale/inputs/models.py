"""Tell the kinds of MODEL apart, without importing TensorFlow."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from whale.errors import InputError
from whale.inputs.adapters import read_notes
from whale.inputs.configs import PRESETS, read_architecture
from whale.inputs.files import read_json
from whale.inputs.hub import HubModel, is_on_hub
from whale.inputs.model_formats import refuse_other_formats
from whale.inputs.precision import PRODUCT_FORMATS, read_precision
from whale.ir.garbage import without_collection
from whale.ir.profile import Profile

_FORMS = (
    "Give file.py:function, module:function, a .keras file, a config.json, hf://OWNER/NAME, a profile's file or id, "
    f"or a preset: {', '.join(PRESETS)}."
)
_WITH_ADAPTERS = re.compile(r"(.+):(?!//)(.+\.safetensors)", re.I)


@dataclass(frozen=True)
class Config:
    """A preset's name, a model on the hub, or a config's path or content."""

    source: str | Mapping[str, object]
    precision: str
    lora: int | None = None
    adapters: Path | None = None  # trained ones, to start from
    needs_values: bool = True  # false for planning, which reads no weights


@dataclass(frozen=True)
class KerasFile:
    path: Path


@dataclass(frozen=True)
class Code:
    """A function's reference, a builder function, or a Keras model."""

    value: Any


@dataclass(frozen=True)
class StoredProfile:
    id: str


Buildable = Config | KerasFile | Code


def classify(model: object, precision: str | None, lora: int | None = None) -> Buildable | Profile | StoredProfile:
    """Nothing is downloaded. Without `precision` a config is in float32."""
    precision = read_precision(precision) if precision else None
    found = _classify(model, precision or "float32")
    if isinstance(found, Config):
        if found.lora and lora not in (None, found.lora):
            raise InputError(f"The adapters in {found.adapters} have rank {found.lora}, not {lora}. Leave --lora out.")
        return replace(found, lora=found.lora or (lora and int(lora)))
    if precision and precision not in PRODUCT_FORMATS:
        raise InputError(
            "--precision applies to presets and configs only. Your own model sets it, with "
            "keras.config.set_dtype_policy; a profile keeps the one that it was made with."
        )
    if lora and isinstance(found, KerasFile | Code):
        raise InputError(
            "--lora applies to presets and configs only. In your own model, call enable_lora on the layers to adapt "
            "and freeze the others."
        )
    return found


@without_collection()
def _classify(model: object, precision: str) -> Buildable | Profile | StoredProfile:
    if isinstance(model, Profile):
        return model
    if isinstance(model, Mapping):
        return Profile.from_dict(dict(model)) if "graph" in model else Config(model, precision)
    if not isinstance(model, str | os.PathLike):
        # The profiler tells a tf.Module or a loaded SavedModel the way round.
        if not (callable(model) or hasattr(model, "submodules") or hasattr(model, "signatures")):
            raise InputError(f"A {type(model).__name__} is not a model. {_FORMS}")
        return Code(model)
    text = os.fspath(model).strip()
    path = Path(text).expanduser()
    if (parts := _WITH_ADAPTERS.fullmatch(text)) and not os.path.exists(path):
        base, adapters = _classify(parts[1], precision), Path(parts[2]).expanduser()
        if not isinstance(base, Config) or base.adapters:
            raise InputError(f"Adapters go on a preset or a config, and {parts[1]} is neither. Name their own model.")
        return replace(base, lora=read_notes(adapters).rank, adapters=adapters.absolute())
    if is_on_hub(text):
        return Config(str(HubModel.of(text)), precision)
    if text.lower() in PRESETS:
        return Config(text.lower(), precision)
    if path.suffix.lower() == ".keras":
        if not path.is_file():
            raise InputError(f"There is no file {text}. Check the path, which starts from {Path.cwd()}.")
        return KerasFile(path)
    if path.suffix == ".py" or (re.fullmatch(r".+:\w*", text) and not os.path.exists(path)):
        return Code(text)
    if text and os.path.isdir(path):
        return Config(text, precision)
    if path.suffix.lower() == ".json" or (not path.suffix and os.path.isfile(path)):
        content = read_json(path, "model file")
        if isinstance(content, dict) and "graph" in content:
            return Profile.from_dict(content, f"The profile {text}")
        if isinstance(content, dict) and "stages" in content:
            raise InputError(f"{text} is a plan, not a model. Name the model, and pass this file with --plan.")
        read_architecture(path)
        return Config(text, precision)
    if re.fullmatch(r"[0-9a-f]{16}", text):
        return StoredProfile(text)
    refuse_other_formats(path)
    close = difflib.get_close_matches(text.lower(), PRESETS, n=1)
    raise InputError(f"Unknown model {text!r}. {f'Did you mean {close[0]}? ' if close else ''}{_FORMS}")
