"""Op rules that no architecture in the other tests reaches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests import models
from tests.parity import assert_parity


def test_binary_crossentropy_takes_micro_batches():
    def build():
        inputs = keras.Input((6,))
        return models.compiled(inputs, layers.Dense(1, activation="sigmoid")(layers.Dense(4)(inputs)), loss="bce")

    def data():
        return models.batches(models.normal(50, 6), models.integers(2, 50, 1).astype("float32"))

    assert_parity(build, data, "pp=2,micro_batch_size=5")


def by_first_dim(x):
    return tf.raw_ops.Select(condition=x[:, 0] > 0, x=x, y=2 * x)


def by_bits(x):
    halves = tf.bitcast(tf.stop_gradient(x), tf.int16)
    return x * tf.cast(tf.bitwise.right_shift(halves[..., 1], 15), x.dtype)


def scattered(x):
    totals = tf.scatter_nd(ops.argmax(x[:, :3], -1)[:, None], x, (3, 12))
    return x + 0.1 * ops.sum(totals * np.arange(3, dtype="float32")[:, None], 0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [by_first_dim, by_bits, scattered])
def test_an_op_splits_by_rows_and_columns(function):
    def build():
        inputs = keras.Input((6,))
        x = layers.Lambda(function, output_shape=(12,))(layers.Dense(12, **models.biased())(inputs))
        return models.compiled(inputs, layers.Dense(5)(x))

    assert not assert_parity(build, models.mlp_data, "dp=3,tp=2").plan.whole_ops


def square(x):
    """A matrix for each sample that is far from singular, and symmetric."""
    matrices = tf.reshape(tf.tanh(x), (-1, 3, 2, 2))
    return matrices @ tf.linalg.matrix_transpose(matrices) + tf.linalg.diag([1.0, 4.0])


def spectrum(x):
    return tf.abs(tf.signal.fft(tf.complex(x, x * x))) + tf.signal.irfft(tf.signal.rfft(x) * 1j)


STACKED = [
    spectrum,
    lambda x: tf.math.real(tf.signal.fft2d(tf.cast(square(x), tf.complex64))),
    lambda x: tf.linalg.inv(square(x)) + tf.linalg.cholesky(square(x)),
    lambda x: tf.linalg.solve(square(x), square(-x)[..., ::-1]),
    lambda x: tf.linalg.det(square(x)) + tf.linalg.slogdet(square(x))[1],
    lambda x: tf.linalg.svd(square(x), compute_uv=False) + tf.linalg.eigh(square(x))[0],
    lambda x: tf.linalg.diag(tf.linalg.diag_part(square(x))) + tf.linalg.set_diag(square(x), square(x)[..., 0]),
    lambda x: tf.linalg.cross(tf.reshape(x, (-1, 4, 3)), tf.reshape(x * x, (-1, 4, 3))),
    lambda x: tf.math.cumulative_logsumexp(x, 1) + tf.math.reduce_euclidean_norm(x, 1, keepdims=True),
    lambda x: tf.reverse_sequence(x, 1 + tf.argmax(x[:, :5], 1), seq_axis=1),
    lambda x: x * tf.cast(tf.searchsorted(tf.cumsum(x * x, 1), x), x.dtype),
    lambda x: tf.math.bessel_i0e(x) + tf.math.zeta(2.0, 1 + x * x),
]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["dp=3,tp=2", "pp=2,micro_batch_size=4"])
def test_ops_on_stacks_of_vectors_and_matrices_split(strategy):
    def build():
        inputs, heads = keras.Input((6,)), []
        for function in STACKED:
            x = layers.Lambda(function)(layers.Dense(12, **models.biased())(inputs))
            heads.append(layers.Dense(5, kernel_initializer="random_normal")(layers.Flatten()(x)))
        return models.compiled(inputs, layers.Average()(heads))

    assert not assert_parity(build, models.mlp_data, strategy).plan.whole_ops
