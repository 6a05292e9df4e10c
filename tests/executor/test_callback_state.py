"""What a checkpoint keeps of the user's callbacks."""

import collections
import os
import pickle
import random
import threading
from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf

from whale.executor.callback_state import CallbackStates


@dataclass
class Best:
    epoch: int
    weights: list


class Busy(keras.callbacks.Callback):
    def __init__(self, setting, shared):
        super().__init__()
        self.setting, self.shared, self.lock = setting, shared, threading.Lock()
        self.beta, self.teacher = tf.Variable(0.0), keras.layers.Dense(1)
        self.teacher.build((None, 2))
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.mixed = {"function": lambda: setting, "seen": collections.deque(maxlen=2)}

    def on_epoch_end(self, epoch, logs=None):
        draws = [generator.random() for generator in self.generators]
        self.shared.append(draws)
        self.mixed["seen"].append(np.float32(epoch))
        self.beta.assign_add(1.0)
        self.teacher.bias.assign_add([2.0])
        self.best = Best(epoch, [tf.constant(draws), tf.Variable(draws), keras.Variable(draws), np.array(draws).T])
        self.layer, self.later_lock = self.model.layers[0], threading.Lock()


def started(setting):
    model, shared, count = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), [], 0
    model.compile("sgd", "mse")

    def counting(*_):
        nonlocal count
        count += 1
        return count

    callbacks = [Busy(setting, shared), keras.callbacks.LambdaCallback(on_epoch_end=counting)]
    states = CallbackStates(callbacks, [model], model.variables)
    states.look()
    hooks = keras.callbacks.CallbackList(callbacks, model=model)
    states.look()
    return states, hooks, shared


def test_state_is_restored_and_settings_are_the_codes():
    states, hooks, shared = started("old")
    for epoch in range(3):
        hooks.on_epoch_end(epoch)
    stored, left_out = states.read()
    assert left_out == ["Busy.later_lock"]

    new_states, new_hooks, new_shared = started("new")
    assert new_states.restore(stored) == []
    busy, counter = new_hooks.callbacks
    assert (busy.setting, busy.mixed["function"](), list(busy.mixed["seen"])) == ("new", "new", [1, 2])
    assert (float(busy.beta), float(busy.teacher.bias[0]), counter.on_epoch_end()) == (3, 6, 4)
    assert busy.layer is busy.model.layers[0] and busy.best.epoch == 2
    np.testing.assert_allclose([np.asarray(found) for found in busy.best.weights], [shared[-1]] * 4, rtol=1e-6)
    hooks.on_epoch_end(3), new_hooks.on_epoch_end(3)
    assert new_shared == shared and len(shared) == 4


@pytest.mark.parametrize("function", [os.mkdir, open, np.save])
def test_a_checkpoint_cannot_run_code(tmp_path, function):
    class Call:
        def __reduce__(self):
            return function, (str(tmp_path / "made"), {open: "w", os.mkdir: 0o700}.get(function, 1))

    states, *_ = started("any")
    assert states.restore({"Busy.shared": pickle.dumps(Call())}) == ["Busy.shared"] and not os.listdir(tmp_path)
