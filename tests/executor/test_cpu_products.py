"""Products that a CPU runs in another form give the same numbers, and only CPUs get those forms."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import whale
from tests.parity import assert_parity
from whale.profiler import cpu_products


@pytest.fixture
def forms(monkeypatch):
    """Whether each product that was rewritten is swapped, and whether it is padded, under one thread."""
    found, multiply = set(), cpu_products.multiply

    def recording(product, operands):
        found.add((product.is_swapped, product.is_padded))
        return multiply(product, operands)

    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "1")
    monkeypatch.setattr(cpu_products, "multiply", recording)
    return found


def product_op(left, right, transpose_a=False, transpose_b=False, dtype="float32"):
    with tf.Graph().as_default():
        operands = (tf.compat.v1.placeholder(dtype, shape) for shape in (left, right))
        return tf.raw_ops.MatMul(
            a=next(operands), b=next(operands), transpose_a=transpose_a, transpose_b=transpose_b
        ).op


def test_every_form_gives_the_product(forms):
    rng = np.random.default_rng(0)
    sides = [(65, 130, 512), (3, 40, 257), (64, 128, 512), (512, 1024, 1030)]
    for (rows, inner, columns), flips in itertools.product(sides, itertools.product((False, True), repeat=2)):
        left, right = (rng.integers(-3, 4, shape).astype("float32") for shape in ((rows, inner), (inner, columns)))
        operands = [
            tf.constant(matrix.T if flip else matrix) for matrix, flip in zip((left, right), flips, strict=True)
        ]
        if product := cpu_products.slow_product(product_op(*(t.shape for t in operands), *flips), "/device:CPU:0"):
            np.testing.assert_array_equal(cpu_products.multiply(product, operands), left @ right)
    assert len(forms) == 4


@pytest.mark.parametrize(
    ("left", "right", "dtype", "device"),
    [
        ((64, 128), (512, 128), "float32", "/device:GPU:0"),
        ((64, 128), (512, 128), "complex64", "/device:CPU:0"),
        ((None, 128), (512, 128), "float32", "/device:CPU:0"),
        ((0, 128), (512, 128), "float32", "/device:CPU:0"),
        ((64, 128), (2**18, 128), "float32", "/device:CPU:0"),  # its copies would take memory that no plan counts
    ],
)
def test_other_products_stay_as_they_are(forms, left, right, dtype, device):
    assert cpu_products.slow_product(product_op(left, right, transpose_b=True, dtype=dtype), device) is None


def wide():
    model = keras.Sequential([keras.Input((128,)), *(keras.layers.Dense(512, "tanh") for _ in range(2))])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model


def wide_data():
    rng = np.random.default_rng(0)
    return tf.data.Dataset.from_tensor_slices(tuple(rng.random((512, n), "float32") for n in (128, 512))).batch(256)


def test_a_step_with_both_forms_has_parity(forms):
    assert_parity(wide, wide_data, "pp=2,micro_batch_size=128,schedule=zero_bubble")
    assert {(False, True), (True, True)} <= forms


def test_ops_are_timed_in_the_form_in_which_they_run(forms, tmp_path, monkeypatch):
    monkeypatch.setenv("WHALE_HOME", str(tmp_path))
    monkeypatch.delenv("WHALE_DATABASE_URL", raising=False)
    whale.profile(wide, batch_size=128, measure=True)
    assert {(False, True), (True, True)} <= forms
