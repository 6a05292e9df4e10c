"""A user's file with validation data and callbacks. It overfits, so that EarlyStopping ends it."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

_random = np.random.default_rng(0)
X = _random.normal(size=(36, 6)).astype("float32")
Y = (X[:, 0] + _random.normal(size=36) > 0).astype("int32")
EPOCHS, SEED, STEPS_AN_EPOCH = 30, 3, 3


def model():
    layers = [keras.layers.Dense(12, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(2)]
    built = keras.Sequential([keras.Input((6,)), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    built.compile(keras.optimizers.SGD(0.3, momentum=0.9), loss, metrics=["accuracy"])
    return built


def data():
    return tf.data.Dataset.from_tensor_slices((X[:24], Y[:24])).shuffle(24).map(lambda x, y: (2 * x, y)).batch(8)


def validation():
    return 2 * X[24:], Y[24:]


class Shrink(keras.callbacks.Callback):
    """Its state decides the weights and the logs."""

    def on_train_begin(self, logs=None):
        self.first_bias, self.losses = self.model.layers[-1].bias.numpy(), []

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])

    def on_epoch_end(self, epoch, logs=None):
        bias = self.model.layers[-1].bias
        bias.assign((bias.numpy() + self.first_bias) / (2 + np.mean(self.losses)))
        logs["batches"] = len(self.losses)


class KillOnce(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 14 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


def stock_callbacks():
    return [
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
        keras.callbacks.CSVLogger("own.csv"),
    ]


def callbacks():
    return [Shrink(), *stock_callbacks()]


def deadly_callbacks():
    return [KillOnce(), *callbacks()]


def in_stock_keras(callbacks=callbacks, **options):
    """It writes its files in the current folder."""
    keras.utils.set_random_seed(SEED)
    stock = model()
    stock.fit(data(), validation_data=validation(), callbacks=callbacks(), verbose=0, **{"epochs": EPOCHS} | options)
    return stock


def assert_as_in_keras(stock, trained, history):
    assert set(history) == set(stock.history.history)
    for name, values in stock.history.history.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
    for ours, theirs in zip(trained.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
