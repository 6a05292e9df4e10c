"""Build the user's model, and refuse one that cannot be trained as `fit` would train it."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.inputs.configs import read_architecture, weights_of
from whale.inputs.hub import HubModel
from whale.inputs.model_formats import AS_KERAS
from whale.inputs.models import Buildable, Code, Config, KerasFile
from whale.inputs.published import open_model
from whale.profiler import keras_internals, overrides, zoo
from whale.profiler.saved import load_saved
from whale.profiler.user_code import blaming, load_function
from whale.profiler.zoo import adapters, pretrained

Scopes = Callable[[], AbstractContextManager[None]]
_WITH_CODE = re.compile(r"(.+\.keras):(.+\.py)", re.I)
_plain_builders: WeakKeyDictionary[keras.Model, Callable[[], keras.Model]] = WeakKeyDictionary()


def is_instance(source: Buildable) -> bool:
    return isinstance(source, Code) and isinstance(source.value, keras.Model)


def set_seed(seed: int | None) -> None:
    if seed is not None:
        keras.utils.set_random_seed(int(seed))


def load_model(source: Buildable, batch: Any = None, seq_len: int | None = None, trains: bool = True) -> keras.Model:
    """Return a model whose new weights take no device's memory. A config takes its inputs from `batch`."""
    before = random.getstate(), np.random.get_state()
    model = _load(source, batch, seq_len, _whales_scopes)
    if trains:
        overrides.refuse_untrainable(model, describe(source))
    if not is_instance(source):
        _plain_builders[model] = partial(_load_plain, source, batch, seq_len, before)
    return model


def plain_twin(model: keras.Model) -> keras.Model | None:
    """Build a model of `load_model` again, as a script without Whale would, from the same random numbers."""
    return _plain_builders[model]() if model in _plain_builders else None


def _load_plain(source: Buildable, batch: Any, seq_len: int | None, random_states: tuple[Any, Any]) -> keras.Model:
    later = random.getstate(), np.random.get_state()
    try:
        _set_random_states(*random_states)
        return _load(source, batch, seq_len, nullcontext)
    finally:
        _set_random_states(*later)


def _set_random_states(of_python: Any, of_numpy: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)


@contextmanager
def _whales_scopes() -> Iterator[None]:
    with keras_internals.fresh_names(), keras_internals.without_allocating():
        yield


def _load(source: Buildable, batch: Any, seq_len: int | None, scopes: Scopes) -> keras.Model:
    if isinstance(source, KerasFile):
        with scopes():
            model = load_saved(source.path)
    elif isinstance(source, Config):
        model = _from_config(source, batch, seq_len, scopes)
    elif is_instance(source):
        model = source.value
    elif isinstance(source.value, str) and (paths := _WITH_CODE.fullmatch(source.value)):
        with scopes():
            model = load_saved(Path(paths[1]).expanduser(), Path(paths[2]))
    else:
        builder = load_function(source.value) if isinstance(source.value, str) else source.value
        model = _built(builder, describe(source), scopes)
    _check(model, describe(source))
    return model


def _from_config(source: Config, batch: Any, seq_len: int | None, scopes: Scopes) -> keras.Model:
    x = keras.utils.unpack_x_y_sample_weight(batch)[0] if batch is not None else None
    architecture = read_architecture(source.source, config_seq_len(source, batch, seq_len))
    with scopes():
        model = zoo.build(architecture, source.precision, tuple(x) if isinstance(x, dict) else (), source.lora)
    if not source.needs_values:
        return model
    if weights := weights_of(source.source):
        pretrained.load(model, architecture, open_model(weights, architecture.fp8_block))
        adapters.note_base(model, weights.repository if isinstance(weights, HubModel) else str(weights))
    if source.adapters:
        adapters.load(model, source.adapters)
    return model


def _built(builder: Any, name: str, scopes: Scopes) -> Any:
    if isinstance(builder, keras.Layer) or _is_module(builder):  # a model, where its builder belongs
        return builder
    failure = blaming(f"{name} raised an error", "It must take no arguments and return a model")
    with failure, scopes():
        return builder()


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
        paths = _WITH_CODE.fullmatch(source.value)
        return Path(paths[1] if paths else source.value).name
    return str(source.value.name if is_instance(source) else getattr(source.value, "__name__", "model"))


def _check(model: object, name: str) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} returned a {type(model).__name__}, not a Keras 3 model. {_way_round(model)}.")
    for layer in keras_internals.layers_of(model):
        if isinstance(layer, keras.layers.TFSMLayer) and layer.trainable_weights:
            raise InputError(
                f"The layer {layer.name} is a SavedModel, whose variables Whale cannot train. {AS_KERAS}. "
                "To keep it frozen, set its trainable to False."
            )


def _is_module(value: object) -> bool:
    """What `tf.saved_model.load` returns is no tf.Module, but has signatures."""
    return isinstance(value, tf.Module) or hasattr(value, "signatures")


def _way_round(given: object) -> str:
    first = given[0] if isinstance(given, tuple | list) and given else given  # as in `return module, loss`
    packages = {kind.__module__.partition(".")[0] for kind in type(first).__mro__}
    if "tf_keras" in packages:
        return "It is Keras 2's. Import keras in place of tf_keras, and unset TF_USE_LEGACY_KERAS"
    if isinstance(first, keras.Layer) and not isinstance(first, keras.Model):
        return "Put the layer in a keras.Sequential, and compile that"
    if _is_module(first):
        return f"Whale cannot place the tf.Variables of a tf.Module or a SavedModel. {AS_KERAS}"
    return "Return the compiled model alone"
