"""LoRA: freeze a model, train adapters on its attention, and keep them in a file of their own.

The file's tensors have PEFT's names and shapes. Where Transformers fuses several projections, their adapters stand side
by side, as one of a higher rank.
"""

from __future__ import annotations

import json
import math
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import keras
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from whale.errors import InputError
from whale.inputs.adapters import METADATA_KEY, AdapterNotes, read_notes
from whale.inputs.architecture import Architecture
from whale.inputs.published import open_file
from whale.ir import records
from whale.profiler import keras_internals
from whale.profiler.keras_adapters import AdaptedDense, adapt
from whale.profiler.zoo.places import Place, place_of

_PREFIX = "base_model.model."


class _Adapted(NamedTuple):
    spec: Architecture
    rank: int
    base: str | None  # where the frozen weights were published


# By adapted layer, since a parallel model is another object with the same layers.
_origins: WeakKeyDictionary[AdaptedDense, _Adapted] = WeakKeyDictionary()


def add(model: keras.Model, spec: Architecture, rank: int) -> None:
    """Call it before `compile`. A classifier is trained too, since a new task has new classes."""
    # In every family, attention's projections are the only layers of this class.
    projections = [layer for layer in keras_internals.layers_of(model) if type(layer) is keras.layers.EinsumDense]
    if not projections:
        raise InputError(f"--lora trains adapters on attention, and {spec.name} has none. Leave it out.")
    if rank > spec.hidden:
        raise InputError(f"--lora {rank} is more than the width of {spec.name}, {spec.hidden}. Lower it.")
    for weight in model.weights:
        weight.trainable = weight.path.startswith("classifier/")
    for layer in projections:
        adapt(layer, rank)
        _origins[layer] = _Adapted(spec, rank, None)


def note_base(model: keras.Model, base: str) -> None:
    for layer in _adapted_layers(model):
        _origins[layer] = _origins[layer]._replace(base=base)


def write(model: keras.Model, path: Path) -> None:
    rank = _origin(model).rank
    tensors: dict[str, np.ndarray] = {}
    for module, parts in _modules(model).items():
        first = np.concatenate([layer.lora_a.numpy().reshape(-1, rank).T for layer, _ in parts])
        second = np.zeros((_outputs(*parts[0]), len(first)), np.float32)
        for at, (layer, place) in enumerate(parts):
            second[_rows(place), at * rank : (at + 1) * rank] = layer.lora_b.numpy().reshape(rank, -1).T
        tensors |= {f"{module}.lora_A.weight": first, f"{module}.lora_B.weight": second}
    tensors |= {name: weight.numpy().T for name, weight in _head(model).items()}
    notes = json.dumps(records.to_json(AdapterNotes(rank, _base_checksum(model))))
    try:
        named = {_PREFIX + name: np.ascontiguousarray(values) for name, values in tensors.items()}
        save_file(named, path, {"format": "pt", METADATA_KEY: notes})
    except SafetensorError as error:
        raise OSError(str(error)) from error


def peft_config(model: keras.Model) -> dict[str, object]:
    """The adapter_config.json with which PEFT reads the file. Each adapter's alpha is its rank, for a scale of one."""
    spec, rank, base = _origin(model)
    modules = _modules(model)
    higher = {module: rank * len(parts) for module, parts in modules.items() if len(parts) > 1}
    return {
        "peft_type": "LORA",
        "task_type": None if spec.image or spec.segments else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": higher,
        "alpha_pattern": higher,
        "target_modules": list(modules),
        "modules_to_save": ["classifier"] if _head(model) else None,
        "fan_in_fan_out": spec.family == "gpt2",
    }


def load(model: keras.Model, path: Path) -> None:
    spec, rank, _ = _origin(model)
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in open_file(path).tensors.items()}

    def take(name: str, *shape: int) -> np.ndarray:
        if name not in tensors or tensors[name].shape != shape:
            raise InputError(
                f"{path} has no {name} of shape {shape}, so it is not for {spec.name}. Name its own model."
            )
        return np.array(tensors.pop(name).read(), np.float32)

    for module, parts in _modules(model).items():
        inputs, ranks = math.prod(parts[0][0].lora_a.shape[:-1]), rank * len(parts)
        first = take(f"{module}.lora_A.weight", ranks, inputs)
        second = take(f"{module}.lora_B.weight", _outputs(*parts[0]), ranks)
        for at, (layer, place) in enumerate(parts):
            own = slice(at * rank, (at + 1) * rank)
            layer.lora_a.assign(first[own].T.reshape(layer.lora_a.shape))
            layer.lora_b.assign(second[_rows(place), own].T.reshape(layer.lora_b.shape))
    for name, weight in _head(model).items():
        weight.assign(take(name, *reversed(weight.shape)).T)
    if tensors or read_notes(path).base_checksum != _base_checksum(model):
        raise InputError(
            f"The adapters in {path} were trained on other weights than those of {spec.name}. Name the same model and "
            "revision or, if its weights were random, pass the same --seed."
        )


def _adapted_layers(model: keras.Model) -> list[AdaptedDense]:
    return [layer for layer in keras_internals.layers_of(model) if isinstance(layer, AdaptedDense)]


def _origin(model: keras.Model) -> _Adapted:
    layers = _adapted_layers(model)
    if not layers:
        raise InputError(f"{model.name} has no adapters to save. Build it with lora=RANK, or save the whole model.")
    return _origins[layers[0]]


def _modules(model: keras.Model) -> dict[str, list[tuple[AdaptedDense, Place]]]:
    """The adapted layers, by the published module that each is, or is a part of."""
    found = defaultdict(list)
    for layer in sorted(_adapted_layers(model), key=lambda layer: str(layer.kernel.path)):
        place = place_of(_origins[layer].spec, layer.kernel.path) or Place(layer.path.replace("/", "."))
        found[place.module].append((layer, place))
    return found


def _head(model: keras.Model) -> dict[str, keras.Variable]:
    names = {"classifier/kernel": "classifier.weight", "classifier/bias": "classifier.bias"}
    return {names[weight.path]: weight for weight in model.weights if weight.path in names}


def _outputs(layer: AdaptedDense, place: Place) -> int:
    return place.width or math.prod(layer.lora_b.shape[1:])


def _rows(place: Place) -> np.ndarray | slice:
    return slice(None) if place.rows is None else place.rows


def _base_checksum(model: keras.Model) -> int:
    (layer, _), *_ = next(iter(_modules(model).values()))
    return zlib.crc32(np.ascontiguousarray(layer.kernel.numpy()).data)
