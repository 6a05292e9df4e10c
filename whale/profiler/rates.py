"""Measure what a device and a link of this machine reach, and offer small models whose ops stand for most others'."""

from __future__ import annotations

from functools import partial

import keras
import tensorflow as tf
from keras import layers

from whale.profiler.timing import seconds_for

_LONG_ENOUGH_S = 0.02  # to time one call
_BUDGET_S = 0.3
_UNCACHED_BYTES, _MOST_VARIABLES = 32 << 20, 32
_UPDATE_PASSES = 10  # the twelve kernels of `chained_s` move as many bytes as ten sums of two variables


def flops_per_s(device: str, dtype: str) -> float:
    """Time a square matrix product, which grows until it takes long enough to measure."""
    side = 256
    with tf.device(device):
        while True:
            matrix = tf.cast(tf.random.stateless_normal((side, side), (0, 0)), dtype)
            product = partial(tf.function(tf.matmul).get_concrete_function(matrix, matrix), matrix, matrix)
            if seconds_for(product, 0) > _LONG_ENOUGH_S or side >= 8192:
                return 2 * side**3 / seconds_for(product, _BUDGET_S)
            side *= 2


def bytes_per_s(device: str, size_bytes: int) -> float:
    """Measure the memory's bandwidth, by adding two tensors that no cache holds."""
    with tf.device(device):
        left, right = tf.ones(size_bytes // 4), tf.ones(size_bytes // 4)
        return 3 * size_bytes / seconds_for(partial(tf.function(tf.add), left, right), _BUDGET_S)


def chained_s(device: str, size_bytes: int) -> float:
    """Time one kernel of an Adam-like update of variables of this size. As in a real step, no cache holds them all."""
    count = min(_MOST_VARIABLES, -(-_UNCACHED_BYTES // size_bytes))
    with tf.device(device):
        groups = [[tf.Variable(tf.ones(size_bytes // 4)) for _ in range(4)] for _ in range(count)]

        @tf.function(autograph=False)
        def update() -> None:
            for earlier, (weight, gradient, first, second) in zip([[], *groups], groups, strict=False):
                with tf.control_dependencies([variable.read_value() for variable in earlier[:1]]):
                    mean, square = first + (gradient - first) * 0.1, second + (tf.square(gradient) - second) * 0.01
                    first.assign(mean)
                    second.assign(square)
                    weight.assign(weight - mean * 1e-6 / (tf.sqrt(square) + 1e-7))

        return seconds_for(update, _BUDGET_S, quantile=0.5) / count / _UPDATE_PASSES


def round_trip_s(first: str, second: str, size_bytes: int) -> float:
    """How long it takes to combine one device's tensor with another's and hand the result back."""

    def trips(count: int) -> float:
        @tf.function
        def run(own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
            for _ in range(count):
                with tf.device(first):
                    total = tf.maximum(own, other)  # TensorFlow would merge a chain of sums
                with tf.device(second):
                    other = tf.identity(total)
            with tf.device(second):
                return other[:1]

        with tf.device(first):
            own = tf.ones(size_bytes // 4)
        with tf.device(second):
            other = tf.ones(size_bytes // 4)
        return seconds_for(partial(run, own, other), _BUDGET_S)

    return max(1e-7, (trips(9) - trips(1)) / 8)


def _compiled(inputs: keras.KerasTensor, features: keras.KerasTensor, classes: int) -> keras.Model:
    model = keras.Model(inputs, layers.Dense(classes)(features))
    model.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def attention_model() -> keras.Model:
    tokens = keras.Input((48,), dtype="int32")
    x = layers.Embedding(1000, 192)(tokens)
    for activation in ("gelu", "silu"):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 48)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(192)(layers.Dense(768, activation)(x)))
    return _compiled(tokens, layers.Dropout(0.1)(x), 1000)


def image_model() -> keras.Model:
    images = x = keras.Input((40, 40, 3))
    for filters in (24, 48, 96):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPool2D()(layers.Conv2D(filters, 1, activation="relu")(x))
    x = layers.Dense(1536, "tanh")(layers.Dense(1536, "sigmoid")(layers.GlobalAveragePooling2D()(x)))
    return _compiled(images, x, 2000)


def dense_model() -> keras.Model:
    """Its weights and their state are too many for a CPU's cache."""
    features = x = keras.Input((6, 1280))
    for _ in range(6):
        x = layers.Dense(1280, "relu")(x)
    return _compiled(features, x, 10)


REFERENCES = (attention_model, image_model, dense_model)


def batch_for(model: keras.Model, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Made-up inputs and labels for a reference model."""
    inputs = tf.random.stateless_uniform((size, *model.input_shape[1:]), (0, 0), maxval=2)
    return tf.cast(inputs, model.inputs[0].dtype), tf.zeros((size, *model.output_shape[1:-1]), tf.int32)
