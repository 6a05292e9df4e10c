"""Some of Keras's layers treat each sample apart, but with ops that hide it. A trace gets ops that show it.

An image layer takes its functions from its private `backend`, so an upgrade that moves that breaks the sweep's test.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from whale.profiler import images, keras_internals

# By the layer's own class, since a subclass may call the functions in other ways: a module, and a function in it.
_RESTATED: dict[type, tuple[str, str, Callable[..., tf.Tensor]]] = {
    layers.RandomCrop: ("image", "resize", images.sized_crop),
    layers.ContrastLimitedAdaptiveHistogramEqualization: ("numpy", "take", images.take_from_own_table),
    layers.RandomElasticTransform: ("image", "elastic_transform", images.elastic_transform),
}


@contextmanager
def restating_layers(model: keras.Model) -> Iterator[None]:
    """The layers are restored afterwards."""
    with ExitStack() as stack:
        for layer in keras_internals.layers_of(model):
            if type(layer) in _RESTATED:
                module, name, function = _RESTATED[type(layer)]
                functions = _Overlay(getattr(layer.backend, module), {name: function})
                stack.enter_context(_replaced(layer, "backend", _Overlay(layer.backend, {module: functions})))
            elif type(layer) is layers.TextVectorization:
                stack.enter_context(_replaced(layer, "call", _with_known_rows(layer.call)))
        yield


class _Overlay:
    """Shows an object's attributes, but for some."""

    def __init__(self, below: object, attributes: Mapping[str, object]) -> None:
        vars(self).update(attributes, _below=below)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._below, name)


@contextmanager
def _replaced(layer: keras.Layer, name: str, value: object) -> Iterator[None]:
    own = {name: vars(layer)[name]} if name in vars(layer) else {}
    vars(layer)[name] = value
    try:
        yield
    finally:
        del vars(layer)[name]
        vars(layer).update(own)


def _with_known_rows(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Splitting text into words makes TensorFlow forget how many texts there were."""

    @functools.wraps(call)
    def vectorize(inputs: Any) -> Any:
        outputs = call(inputs)
        if all(isinstance(tensor, tf.Tensor) and tensor.shape.rank for tensor in (inputs, outputs)):
            outputs.set_shape(inputs.shape[:1] + outputs.shape[1:])
        return outputs

    return vectorize
