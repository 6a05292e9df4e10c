"""Parity: after five float32 steps, the losses and every weight agree with stock Keras's `fit` on one device."""

import os
from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf

import whale

SEED, STEPS = 7, 5
ON_GPUS = os.environ.get("WHALE_TEST_GPU") == "1"


@cache
def stock(build, data, reorder=False):
    keras.utils.set_random_seed(SEED)
    model, dataset = build(), data()
    if reorder:
        dataset = dataset.map(lambda *batch: tf.nest.map_structure(lambda tensor: tensor[::-1], batch))
    losses = []

    def record(_, logs):
        losses.append(logs["loss"])
        model.reset_metrics()

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    model.fit(dataset.repeat().take(STEPS), verbose=0, shuffle=False, callbacks=[callback])
    return losses, model.get_weights()


def assert_parity(build, data, strategy=None, cluster="local:8", zero_gradients=(), reference=None, **options):
    """`zero_gradients` names weights whose true gradient is zero, where Adam turns rounding into steps."""
    if ON_GPUS and str(cluster).startswith("local:"):
        cluster = "local"
        try:
            whale.estimate(build, cluster, data=data, strategy=strategy or (None if options else "dp=1"), **options)
        except whale.InputError as error:
            pytest.skip(f"not on this machine's GPUs: {error}")
    run = whale.run(build, data, cluster, strategy=strategy, steps=STEPS, seed=SEED, **options)
    losses, weights = stock(reference or build, data)
    np.testing.assert_allclose(run.losses, losses, rtol=1e-4, atol=1e-5)
    for number, (ours, theirs) in enumerate(zip(run.model.weights, weights, strict=True)):
        allowed = 1e-5
        if any(name in ours.path for name in zero_gradients):
            allowed += 10 * np.abs(stock(build, data, reorder=True)[1][number] - theirs).max()
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=allowed, err_msg=ours.path)
    return run
