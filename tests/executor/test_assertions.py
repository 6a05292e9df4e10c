"""A model's assertions run under a plan, and do not limit it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import whale
from tests import models

X, Y = models.normal(8, 6), models.integers(5, 8)


def asserting(check, metrics=None):
    class Guard(layers.Layer):
        def call(self, x):
            check(x)
            return x

    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(5)(Guard(name="guard")(layers.Dense(12)(inputs))))
    model.compile(models.sgd(), keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=metrics)
    return model


def each_element(x):
    tf.debugging.assert_less(tf.abs(x), 100.0, "too large")


def whole_batch(x):
    tf.debugging.Assert(tf.math.reduce_std(x) < 100, ["too large"])


def with_a_huge_last_row():
    return np.concatenate([X[:-1], X[-1:] * 1e5])


def test_an_assertion_sees_every_device_and_micro_batch():
    model = whale.parallelize(asserting(each_element), "local:4", strategy="dp=2,pp=2,micro_batch_size=2")
    assert np.isfinite(model.train_on_batch(X, Y))
    before = [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]
    with pytest.raises(whale.WhaleError, match=r"^An assertion in guard failed: too large\. Correct"):
        model.train_on_batch(with_a_huge_last_row(), Y)
    np.testing.assert_equal([variable.numpy() for variable in (*model.weights, *model.optimizer.variables)], before)
    assert np.isfinite(model.train_on_batch(X, Y))


@pytest.mark.slow
@pytest.mark.parametrize("check", [whole_batch, tf.function(each_element)])
def test_assertions_run_beside_metrics_and_predictions(check):
    stock = asserting(check, ["accuracy"])
    model = whale.parallelize(asserting(check, ["accuracy"]), "local:2", strategy="dp=2,micro_batch_size=2")
    model.set_weights(stock.get_weights())
    np.testing.assert_allclose(model.train_on_batch(X, Y), stock.train_on_batch(X, Y), rtol=1e-4)
    np.testing.assert_allclose(model.predict_on_batch(X), stock.predict_on_batch(X), rtol=1e-4, atol=1e-5)
    with pytest.raises(whale.WhaleError, match="guard failed: too large"):
        model.predict_on_batch(with_a_huge_last_row())
    with pytest.raises(whale.WhaleError, match="guard failed: too large"):
        model.train_on_batch(with_a_huge_last_row(), Y)


class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0]))
        gradients = tape.gradient(loss, self.trainable_weights)
        tf.debugging.assert_less(tf.linalg.global_norm(gradients), 100.0, "too large")
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}


def with_own_step():
    plain = asserting(lambda _: None)
    model = OwnStep(plain.input, plain.output)
    model.compile(plain.optimizer, plain.loss)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: asserting(each_element, ["accuracy"]), with_own_step])
def test_a_run_whose_data_fails_an_assertion_keeps_its_last_whole_step(build, tmp_path):
    def run(*inputs, **options):
        return whale.run(build, lambda: ((x, Y) for x in inputs), "local:2", strategy="dp=2,zero=1", seed=1, **options)

    with pytest.raises(whale.WhaleError, match="failed: too large"):
        run(X, X, with_a_huge_last_row(), checkpoint_dir=tmp_path)
    resumed = run(X, X, X, checkpoint_dir=tmp_path)
    assert resumed.resumed_at_step == 2
    np.testing.assert_equal(resumed.model.get_weights(), run(X, X, X).model.get_weights())


def test_an_assertion_that_only_a_branch_holds_is_refused():
    def sometimes(x):
        tf.cond(x[0, 0] > 0, lambda: each_element(x), lambda: None)

    with pytest.raises(whale.InputError, match="guard has a condition or a loop that holds nothing but assertions"):
        whale.profile(asserting(sometimes), batch_size=8)
