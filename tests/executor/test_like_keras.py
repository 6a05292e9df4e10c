"""Habits of ordinary scripts, against stock Keras running the very same script."""

import pickle

import keras
import pytest
import tensorflow as tf
from keras import callbacks, layers

import whale
from tests.executor.test_own_objects import FIT, X, Y, same_as_stock


def compiled(*middle, optimizer="sgd"):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(6), *middle, layers.Dense(3)])
    model.compile(optimizer, "mse")
    return model


class Scaling(layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor


@pytest.mark.slow
def test_a_short_batch_does_not_see_an_attribute_that_keras_would_not():
    def script(wrap):
        model = wrap(compiled(scaling := Scaling()))
        halving = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(scaling, "factor", 0.5))
        history = model.fit(X, Y, callbacks=[halving], **FIT | {"batch_size": 5}).history
        return history, model.evaluate(X, Y, verbose=0), model.get_weights(), scaling.factor

    same_as_stock(script, "dp=2")


@pytest.mark.slow
def test_pickle_gives_the_plain_model():
    def script(wrap):
        model = wrap(compiled())
        model.fit(X, Y, **FIT)
        return pickle.loads(pickle.dumps(model)).get_weights()

    same_as_stock(script)


@pytest.mark.slow
def test_a_check_whose_result_is_unused_still_runs():
    def checked(x):
        tf.debugging.check_numerics(tf.math.log(x + 100), "the logarithm")
        return x

    model = whale.parallelize(compiled(layers.Lambda(checked, (6,))), "local:2", strategy="dp=2,micro_batch_size=3")
    model.train_on_batch(X, Y)
    with pytest.raises(whale.WhaleError, match="the logarithm: a value is not finite"):
        model.train_on_batch(X * 1e4, Y)


def test_an_assertion_in_an_optimizer_is_refused():
    class Wary(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            tf.debugging.assert_less(tf.norm(gradient), 10.0)
            super().update_step(gradient, variable, learning_rate)

    with pytest.raises(whale.InputError, match="Wary, or a constraint, has an assertion"):
        whale.profile(compiled(optimizer=Wary()), batch_size=4)
