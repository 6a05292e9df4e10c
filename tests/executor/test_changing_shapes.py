"""Batches whose length or size changes from step to step."""

from dataclasses import replace
from functools import cache, partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import whale
from tests import own_steps
from whale.executor.trainer import Trainer

LENGTHS, VOCABULARY = (5, 7, 3, 8, 1, 6), 12


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((16, shape[-1]))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]

    def compute_mask(self, inputs, mask=None):
        return mask


def language_model(kind=keras.Model, recurrent=False):
    ids = keras.Input((None,), dtype="int32")
    x = Positions()(layers.Embedding(VOCABULARY, 8, mask_zero=True)(ids))
    mixed = layers.GRU(8, return_sequences=True)(x) if recurrent else None
    x += mixed if recurrent else layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.Dropout(0.2)(layers.Dense(6, "gelu")(layers.LayerNormalization()(x)))
    model = kind(ids, layers.Dense(VOCABULARY)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(own_steps.adam(), loss, weighted_metrics=["accuracy"])
    return model


def sentences(lengths=LENGTHS):
    def batches():
        rng = np.random.default_rng(0)
        for length in lengths:
            yield tuple(rng.integers(VOCABULARY, size=(2, 6, length), dtype="int32"))

    spec = tf.TensorSpec((6, None), tf.int32)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=(spec, spec))
    return dataset.apply(tf.data.experimental.assert_cardinality(len(lengths)))


def fitted(build, data, **options):
    keras.utils.set_random_seed(0)
    model = whale.parallelize(build, "local:4", **options) if options else build()
    return model, model.fit(data(), epochs=2, shuffle=False, verbose=0).history


stock = cache(fitted)


@pytest.fixture
def builds(monkeypatch):
    """The steps that have been compiled."""
    found, build = [], Trainer._build
    monkeypatch.setattr(Trainer, "_build", lambda *arguments: found.append(build(*arguments)) or found[-1])
    return found


def assert_same_fit(build, data, strategy):
    (theirs, their_logs), (ours, our_logs) = stock(build, data), fitted(build, data, strategy=strategy)
    for name in their_logs:
        np.testing.assert_allclose(our_logs[name], their_logs[name], 1e-4, 1e-5, err_msg=name)
    for own, other in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(own.numpy(), other.numpy(), 1e-4, 1e-5, err_msg=own.path)
    return ours


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["dp=1", "dp=4,zero=3", "dp=2,tp=2", "pp=2,micro_batch_size=4"])
def test_all_lengths_after_the_first_share_one_step(strategy, builds):
    model = assert_same_fit(language_model, sentences, strategy)
    assert [step.trace.varying is not None for step in builds] == [False, True]
    assert model.plan.seq_len == max(LENGTHS)
    for ids, _ in sentences((4, 9, 2)):
        np.testing.assert_allclose(model.predict_on_batch(ids), model.keras_model(ids), 1e-4, 1e-5)
    assert len(builds) == 4


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.slow
def test_a_models_own_step_takes_all_lengths_and_makes_room_for_longer_ones(builds):
    assert_same_fit(partial(language_model, OwnStep), partial(sentences, (3, 4, 2, 9, 13)), "dp=2")
    assert len(builds) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "count"), [("dp=1", 2), ("dp=2", 3)])
def test_a_recurrent_layer_is_split_only_at_fixed_lengths(strategy, count, builds):
    assert_same_fit(RECURRENT, THREE_LENGTHS, strategy)
    assert len(builds) == count


RECURRENT, THREE_LENGTHS = partial(language_model, recurrent=True), partial(sentences, (4, 2, 3))


class Noisy(layers.Layer):
    def call(self, x):
        shape = tf.shape(x)
        noise = tf.random.normal(shape) + tf.random.uniform(shape) + tf.random.truncated_normal(shape, seed=3)
        return x + noise * tf.cast(tf.random.uniform(shape, 0, 3, tf.int32), x.dtype)


def test_random_ops_go_on_where_they_stopped_after_a_short_batch():
    def build():
        model = keras.Sequential([keras.Input((3,)), Noisy(), layers.Dense(3)])
        model.compile("sgd", "mse")
        return model

    rows = np.ones((5, 3), "float32")
    assert_same_fit(build, lambda: tf.data.Dataset.from_tensor_slices((rows, rows)).batch(3), "dp=1")


def attending():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 4)(ids)
    model = keras.Model(ids, layers.Dense(VOCABULARY)(layers.MultiHeadAttention(2, 2)(x, x)))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.slow
def test_a_batch_that_would_not_fit_brings_a_new_plan():
    data = partial(sentences, (4, 6, 300))
    long = whale.estimate(attending, "local:1", strategy="dp=1", data=data)
    assert long.seq_len == 300
    (group,), memory = long.cluster.groups, long.estimate.memory
    small = replace(
        group.device, memory_bytes=group.device.memory_bytes + memory.excess_bytes - memory.activation_bytes // 2
    )
    model = whale.parallelize(attending, replace(long.cluster, groups=(replace(group, device=small),)))
    sizes = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: sizes.append(model.plan.micro_batch_samples)
    )
    model.fit(data(), callbacks=[record], shuffle=False, verbose=0)
    assert sizes[0] == 6 and model.plan.seq_len == 300 and model.plan.estimate.fits
    assert model.plan.estimate.memory.activation_bytes < memory.activation_bytes
