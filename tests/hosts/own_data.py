"""Run as a program on each of two hosts, in one folder: data that differs by host, and callbacks that write."""

import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.saving import saving_lib

import whale

RANK = int(os.environ["RANK"])
X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = (X[:, :1] > 0).astype("float32")
SHARDED = "has other examples than the first host"
Dataset = tf.data.Dataset


def build():
    model = keras.Sequential([keras.Input((3,)), keras.Sequential([keras.layers.Dense(4)]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def noisy(x, y):
    return x + tf.random.normal((3,)), y


def row_named(name):
    row = tf.strings.to_number(name, tf.int32)
    return tf.gather(X, row), tf.gather(Y, row)


def in_its_own_order():
    for rows in np.random.default_rng().permutation(24).reshape(-1, 4):
        yield X[rows], Y[rows]


class Writer(keras.callbacks.Callback):
    first_host_only = True

    def on_epoch_end(self, epoch, logs):
        with Path("epochs.txt").open("a") as file:
            print(RANK, epoch, file=file)
        self.model.weights[-1].assign([epoch + 7.0])


def callbacks_write_once():
    def save(*_):
        saver.model.layers[0].save_weights("inner.weights.h5")
        saver.model.save_weights("whole.weights.h5")

    saver = keras.callbacks.LambdaCallback(on_epoch_end=save)
    with mock.patch.object(saving_lib, "save_weights_only", wraps=saving_lib.save_weights_only) as written:
        run = whale.run(build, in_its_own_order, strategy="dp=2", epochs=3, callbacks=[Writer(), saver])
        assert run.model.weights[-1].numpy() == [9] and Path("epochs.txt").read_text() == "0 0\n0 1\n0 2\n"
        model = whale.parallelize(build, strategy="tp=2")
        model.fit(Dataset.from_tensor_slices((X, Y)).map(noisy).batch(4), epochs=3, callbacks=[saver], verbose=0)
    assert written.call_count == (0 if RANK else 12)
    return model


def shards_are_refused(model):
    own, order = (X[RANK::2], Y[RANK::2]), np.random.default_rng(RANK).permutation(24)
    for data in (
        Dataset.from_tensor_slices((X, Y)).shard(2, RANK).shuffle(9).map(noisy).batch(4),
        Dataset.from_tensor_slices(own).batch(4),
        Dataset.from_tensor_slices([str(n) for n in range(RANK, 24, 2)]).map(row_named).batch(4),
    ):
        with pytest.raises(whale.InputError, match=SHARDED):
            model.fit(data)
    with pytest.raises(whale.InputError, match=SHARDED):
        model.predict(own[0])
    model.fit(X[order[:20]], Y[order[:20]], batch_size=4, verbose=0)  # such as an unseeded split
    model.fit(Dataset.from_tensor_slices([f"{'0' * RANK}{n}" for n in range(8)]).map(row_named).batch(4), verbose=0)
    with pytest.raises(whale.InputError, match=SHARDED):
        model.fit(((x, y) for x, y in itertools.cycle([own])), steps_per_epoch=40, verbose=0)


def jittered(rows, labels):
    """In an order and with noise that are this host's own."""
    own = np.random.default_rng()
    for batch in own.permutation(rows).reshape(-1, 4):
        yield X[batch] + own.normal(size=(4, 3)).astype("float32"), labels[batch]


class Jittered(keras.utils.PyDataset):
    def __init__(self, rows, labels):
        super().__init__()
        self.read = list(jittered(rows, labels)).__getitem__

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.read(index)


def hidden_shards_are_refused(model):
    """Augmented, and read only once."""
    labels, shard, whole = np.arange(24, dtype="int32") // 6, range(12 * RANK, 12 * RANK + 12), range(0, 24, 2)
    signature = tf.TensorSpec((4, 3)), tf.TensorSpec((4,), tf.int32)
    for data in (
        jittered,
        Jittered,
        lambda *given: Dataset.from_generator(lambda: jittered(*given), output_signature=signature).map(noisy),
    ):
        model.fit(data(whole, labels), verbose=0)
        with pytest.raises(whale.InputError, match=SHARDED):
            model.fit(data(shard, labels), verbose=0)
    whale.run(build, lambda: jittered(whole, labels), strategy="dp=2")
    with pytest.raises(whale.InputError, match=SHARDED):  # the last test, since the hosts of a failed run part
        whale.run(build, lambda: jittered(shard, labels), strategy="dp=2")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    trained = callbacks_write_once()
    shards_are_refused(trained)
    hidden_shards_are_refused(trained)
