"""Build the user's model, and refuse one that cannot be trained as `fit` would train it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.inputs.configs import read_architecture
from whale.inputs.model_formats import AS_KERAS
from whale.inputs.models import Buildable, Code, Config, KerasFile
from whale.profiler import keras_internals, zoo
from whale.profiler.saved import load_saved
from whale.profiler.user_code import blaming, load_function

_WITH_CODE = re.compile(r"(.+\.keras):(.+\.py)", re.I)


def is_instance(source: Buildable) -> bool:
    return isinstance(source, Code) and isinstance(source.value, keras.Model)


def set_seed(seed: int | None) -> None:
    if seed is not None:
        keras.utils.set_random_seed(int(seed))


def load_model(source: Buildable, batch: Any = None, seq_len: int | None = None) -> keras.Model:
    """Return a compiled model whose new weights are not yet allocated. A config takes its inputs from `batch`."""
    if isinstance(source, KerasFile):
        model = load_saved(source.path)
    elif isinstance(source, Config):
        x = keras.utils.unpack_x_y_sample_weight(batch)[0] if batch is not None else None
        architecture = read_architecture(source.source, config_seq_len(source, batch, seq_len))
        with keras_internals.fresh_names(), keras_internals.without_allocating():
            model = zoo.build(architecture, source.precision, tuple(x) if isinstance(x, dict) else ())
    elif is_instance(source):
        model = source.value
    elif isinstance(source.value, str) and (paths := _WITH_CODE.fullmatch(source.value)):
        model = load_saved(Path(paths[1]).expanduser(), Path(paths[2]))
    else:
        model = _built(load_function(source.value) if isinstance(source.value, str) else source.value, describe(source))
    _check(model, describe(source))
    return model


def _built(builder: Any, name: str) -> Any:
    if isinstance(builder, keras.Layer) or _is_module(builder):  # a model, where its builder belongs
        return builder
    failure = blaming(f"{name} raised an error", "It must take no arguments and return a model")
    with failure, keras_internals.fresh_names(), keras_internals.without_allocating():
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
    if not model.compiled or model.optimizer is None:
        raise InputError(
            f"The model from {name} is not compiled. Call model.compile(optimizer, loss) before you return or save it."
        )
    keras_internals.refuse_own_step(model, "train_step")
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
