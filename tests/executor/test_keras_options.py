"""The options of Keras's optimizers and layers that keep state of their own."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, optimizers

import whale

RNG = np.random.default_rng(0)
IDS, Y = RNG.integers(9, size=(24, 3)).astype("int32"), RNG.normal(size=(24, 4)).astype("float32")


def network(optimizer, middle=lambda: layers.Dense(6, "tanh")):
    keras.utils.set_random_seed(0)
    hidden = [layers.Embedding(9, 4, name="body"), layers.Flatten(), middle(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *hidden])
    model.compile(optimizer(), "mse")
    return model


def assert_same_fit(build, strategy, callbacks=list, **options):
    models = build(), whale.parallelize(build, "local:4", strategy=strategy)
    options = {"batch_size": 6, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    stock, ours = (model.fit(IDS, Y, callbacks=callbacks(), **options).history for model in models)
    for name in stock:
        np.testing.assert_allclose(ours[name], stock[name], 1e-4, 1e-5, err_msg=name)
    for theirs, own in zip(*([*m.weights, *m.optimizer.variables] for m in models), strict=True):
        np.testing.assert_allclose(own.numpy(), theirs.numpy(), 1e-4, 1e-5, err_msg=own.path)
    return models[1]


def two_rates():
    body = optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5)
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1, momentum=0.9), {".*body/.*": body}))


def averaged_and_accumulated():
    return optimizers.AdamW(
        0.02, use_ema=True, ema_momentum=0.7, ema_overwrite_frequency=3, gradient_accumulation_steps=3, clipnorm=0.1
    )


def test_ema_and_accumulation_have_parity_with_swapped_weights():
    callbacks = lambda: [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]  # noqa: E731
    build = partial(network, averaged_and_accumulated)
    assert_same_fit(build, "dp=2,zero=1", callbacks, validation_data=(IDS[:6], Y[:6]))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["dp=2,tp=2,zero=3", "pp=2,micro_batch_size=2"])
@pytest.mark.parametrize(
    "optimizer", [two_rates, lambda: optimizers.LossScaleOptimizer(averaged_and_accumulated())], ids=["multi", "scaled"]
)
def test_optimizers_inside_optimizers_have_parity(optimizer, strategy):
    assert_same_fit(partial(network, optimizer), strategy)


def test_the_estimate_counts_each_inner_optimizers_state():
    plan = whale.estimate(partial(network, two_rates), "local:1", strategy="dp=1", batch_size=6)
    table, others = 9 * 4, 12 * 6 + 6 + 6 * 4 + 4
    assert plan.estimate.memory.optimizer_bytes == 4 * (3 * table + others)


class ActNorm(layers.Layer):
    """Its first batch sets a trainable weight."""

    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], "zeros")
        self.is_set = self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        def start():
            self.shift.assign(-ops.mean(x, 0))
            self.is_set.assign(1.0)

        if training:
            ops.cond(self.is_set > 0, lambda: None, start)
        return x + self.shift


def spectral():
    return layers.SpectralNormalization(layers.Dense(6, "tanh"), power_iterations=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "strategy"),
    [(spectral, "dp=2,tp=2,zero=3"), (spectral, "pp=2,micro_batch_size=2"), (ActNorm, "dp=3,zero=1")],
)
def test_a_layer_that_assigns_to_its_trainable_weight_has_parity(middle, strategy):
    assert_same_fit(partial(network, partial(optimizers.AdamW, 0.02), middle), strategy)


def test_a_table_that_is_assigned_and_then_looked_up_is_refused():
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.SpectralNormalization(layers.Embedding(9, 4))])
    model.compile("adam", "mse")
    with pytest.raises(whale.InputError, match="assigns to its trainable table"):
        whale.plan(model, "local:1", data=tf.data.Dataset.from_tensors((IDS, np.ones((24, 3, 4), "float32"))))


def test_a_model_that_is_not_compiled_predicts_under_a_plan_without_gradients():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(6, "tanh"), layers.Dense(2)])
    ours = whale.parallelize(model, "local:4", strategy="dp=2,pp=2")
    np.testing.assert_allclose(ours.predict(Y[:1], verbose=0), model(Y[:1]), 1e-4, 1e-5)
    memory = ours.plan.estimate.memory
    assert memory.weight_bytes and memory.gradient_bytes == memory.optimizer_bytes == 0
