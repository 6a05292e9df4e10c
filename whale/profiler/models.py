"""Build the user's model, and refuse one that cannot be trained as `fit` would train it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras

from whale.errors import InputError
from whale.inputs.configs import read_architecture
from whale.inputs.models import Buildable, Code, Config, KerasFile
from whale.profiler import keras_internals, zoo
from whale.profiler.user_code import blaming, load_function


def is_instance(source: Buildable) -> bool:
    return isinstance(source, Code) and isinstance(source.value, keras.Model)


def set_seed(seed: int | None) -> None:
    if seed is not None:
        keras.utils.set_random_seed(int(seed))


def load_model(source: Buildable, batch: Any = None, seq_len: int | None = None) -> keras.Model:
    """Return a compiled model whose new weights are not yet allocated. A config takes its inputs from `batch`."""
    if isinstance(source, KerasFile):
        with blaming(f"Keras cannot load {source.path}", "For custom layers, load it in a file.py:function"):
            model = keras.saving.load_model(source.path)
    elif isinstance(source, Config):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0] if batch is not None else None
        architecture = read_architecture(source.source, config_seq_len(source, batch, seq_len))
        with keras_internals.fresh_names(), keras_internals.without_allocating():
            model = zoo.build(architecture, source.precision, tuple(x) if isinstance(x, dict) else ())
    elif is_instance(source):
        model = source.value
    else:
        builder = load_function(source.value) if isinstance(source.value, str) else source.value
        failure = blaming(f"{describe(source)} raised an error", "It must take no arguments and return a model")
        with failure, keras_internals.fresh_names(), keras_internals.without_allocating():
            model = builder()
    _check(model, describe(source))
    return model


def config_seq_len(source: Config, batch: Any, seq_len: int | None) -> int | None:
    if batch is None or read_architecture(source.source).seq_len is None:
        return seq_len
    shape = keras.tree.flatten(batch)[0].shape
    if len(shape) != 2:
        raise InputError(f"A language model takes token ids of shape (batch, length), but the data has {tuple(shape)}.")
    return int(shape[1])


def describe(source: Buildable) -> str:
    if isinstance(source, Config):
        return read_architecture(source.source).name
    if isinstance(source, KerasFile):
        return source.path.name
    if isinstance(source.value, str):
        return Path(source.value).name
    return str(source.value.name if is_instance(source) else getattr(source.value, "__name__", "model"))


def _check(model: object, name: str) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} returned a {type(model).__name__}, not a Keras 3 model. Return the compiled model.")
    if not model.compiled or model.optimizer is None:
        raise InputError(f"The model from {name} is not compiled. Call model.compile(optimizer, loss) on it first.")
    keras_internals.refuse_own_step(model, "train_step")
