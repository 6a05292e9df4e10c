"""Run by every host of a job: each argument names a check, and the process fails if one does."""

import atexit
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import whale

RANK = int(os.environ["RANK"])


def parity(name, strategy, cluster):
    from tests import models
    from tests.parity import assert_parity

    run = assert_parity(getattr(models, name), getattr(models, f"{name}_data"), strategy or None, cluster)
    hosts = {device.name.partition("/device")[0] for device in run.devices if device.weight_bytes}
    assert len(hosts) == sum(group.count for group in run.plan.cluster.groups), hosts
    return run


def hybrid():
    run = parity("mlp", "tp=2,pp=2,micro_batch_size=3,schedule=eager_1f1b", "local:2")
    assert max(device.weight_bytes for device in run.devices) < 0.45 * 4 * run.model.count_params()


def chunks():
    """A gradient of over 4 MiB is swapped in chunks, which do not divide it evenly."""
    from tests import models
    from tests.parity import assert_parity

    def build():
        model = models.mlp(classes=120_003)
        assert max(np.prod(weight.shape) for weight in model.weights) > 2**20
        return model

    assert_parity(build, models.mlp_data, "dp=2", "local")


def architectures():
    parity("transformer", "dp=2,tp=2,pp=2,micro_batch_size=2", "local:4")
    parity("cnn", "tp=2", "local")
    parity("unet", "dp=2,zero=3,micro_batch_size=3", "local")


def compiled():
    from tests import models
    from tests.parity import assert_parity

    def with_xla(build):
        model = build()
        model.jit_compile = True
        return model

    for name, strategy in (("transformer", "tp=2,pp=2,micro_batch_size=5"), ("cnn", "dp=2,tp=2,zero=1")):
        build, data = getattr(models, name), getattr(models, f"{name}_data")
        assert assert_parity(partial(with_xla, build), data, strategy, "local:2", reference=build).plan.runtime == "xla"


def scenarios():
    from tests import models
    from tests import test_scenarios as cases
    from tests.parity import assert_parity

    clipped = partial(cases.recommender, cases.OPTIMIZERS["global_clipnorm"])
    assert_parity(clipped, cases.repeated_ids, "dp=2,tp=3,micro_batch_size=2", "local:2")
    assert_parity(cases.NORMALISED, models.cnn_data, "dp=3,offload=all", "local")
    assert_parity(
        partial(cases.tagger, "mean_with_sample_weight"), cases.padded_tokens, "pp=3,micro_batch_size=2", "local"
    )
    strategy = "pp=2,tp=3,interleave=2,micro_batch_size=5,recompute=full"
    assert_parity(partial(models.transformer, blocks=4), models.transformer_data, strategy, "local:2")
    assert_parity(cases.applying(cases.looped), models.mlp_data, "dp=3,pp=2", "local:2")
    assert_parity(wide, models.mlp_data, "dp=3", "local")


def wide():
    """Its gradients are large enough to go round a ring."""
    from tests import models

    return models.mlp(classes=3000)


def twelve():
    from tests import models
    from tests.parity import assert_parity

    assert_parity(wide, models.mlp_data, "dp=3,tp=2,pp=2,micro_batch_size=2", "local")
    assert_parity(wide, models.mlp_data, "tp=12", "local")
    assert_parity(
        wide, partial(models.batches, models.normal(65, 6), models.integers(5, 65), batch=13), "dp=12", "local"
    )


def shuffles():
    """A layer counts the examples that it meets, and the loss is 0 only where labels belong to their inputs."""
    import keras
    import tensorflow as tf

    class Census(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

        def call(self, x):
            self.seen.assign_add(keras.ops.sum(x, 0))
            return x

    def build():
        same = [keras.layers.Dense(23, kernel_initializer="identity") for _ in range(2)]
        model = keras.Sequential([keras.Input((23,)), Census(), *same])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    def by_tensorflow():
        return tf.data.Dataset.from_tensor_slices((np.eye(23, dtype="float32"),) * 2).shuffle(23).batch(6)

    def by_chance():
        def examples():
            return ((row, row) for row in np.random.default_rng().permutation(np.eye(23, dtype="float32")))

        return tf.data.Dataset.from_generator(examples, output_signature=(tf.TensorSpec((23,)),) * 2).batch(6)

    for data, strategy in ((by_tensorflow, "dp=2"), (by_chance, "pp=2,micro_batch_size=3")):
        run = whale.run(build, data, strategy=strategy, epochs=2)
        assert run.losses == (0,) * 8
        np.testing.assert_array_equal(run.model.layers[0].seen.numpy(), 2)


def decoding():
    """Each host decodes its own rows, also where the examples come in an order of its own."""
    import tensorflow as tf

    from tests import models
    from tests.parity import assert_parity
    from whale.executor.trainer import Trainer

    texts = [tf.io.serialize_tensor(row).numpy() for row in models.normal(75, 6)]

    def data(order):
        examples = tf.data.Dataset.from_tensor_slices((texts, models.integers(5, 75))).skip(3 * order).take(68)
        parsed = examples.map(lambda text, label: (tf.reshape(tf.io.parse_tensor(text, tf.float32), [6]), label))
        return parsed.map(lambda x, label: (tf.tanh(x), label), num_parallel_calls=2).batch(16).repeat()

    distinct, train = [], Trainer.run

    def counting(trainer, batch, *others, **named):
        distinct.append(len(np.unique(batch[0], axis=0)))
        return train(trainer, batch, *others, **named)

    Trainer.run = counting
    assert_parity(models.mlp, partial(data, 0), "dp=2,micro_batch_size=3", "local")
    assert distinct[3:] == [8 + RANK, 4], distinct
    run = whale.run(models.mlp, partial(data, RANK), strategy="dp=2", steps=5, seed=7)
    np.testing.assert_allclose(run.losses, assert_parity(models.mlp, partial(data, 0), "dp=2", "local").losses)
    Trainer.run = train


def callbacks():
    import keras

    from tests import models

    def fit(model, path):
        watching = {"monitor": "val_loss", "patience": 1}
        chosen = [
            keras.callbacks.ReduceLROnPlateau(**watching, factor=0.5, min_delta=10),
            keras.callbacks.EarlyStopping(**watching | {"patience": 2}, min_delta=10, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(path),
        ]
        data = models.mlp_data()
        return model.fit(data, epochs=9, validation_data=data, callbacks=chosen, verbose=0).history

    folder = Path(os.environ["MARKS"])
    keras.utils.set_random_seed(1)
    stock = models.mlp()
    keras.utils.set_random_seed(1 + RANK)  # a model that is built already starts from the first host's weights
    ours = whale.parallelize(models.mlp(), strategy="tp=2")
    found, expected = fit(ours, folder / "shared.keras"), fit(stock, folder / f"stock-{RANK}.keras")
    assert found.keys() == expected.keys() and len(found["loss"]) == 3
    np.testing.assert_allclose(list(found.values()), [expected[name] for name in found], rtol=1e-4)
    saved = [keras.saving.load_model(folder / name) for name in ("shared.keras", f"stock-{RANK}.keras")]
    for first, second in ((ours, stock), saved):
        for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
    x = models.normal(7, 6)
    np.testing.assert_allclose(ours.predict(x, verbose=0), stock.predict(x, verbose=0), rtol=1e-4, atol=1e-5)
    ours.optimizer.learning_rate = 0.1 * (1 + RANK)
    with pytest.raises(whale.WhaleError, match="learning rates differ"):
        ours.train_on_batch(x, models.integers(5, 7))


def alone():
    """One host at a time reads, writes or saves, while the other waits outside Whale, trains on, or has ended."""
    import gc

    import keras

    from tests.executor.test_own_objects import FIT, X, Y, assert_close, autoencoder
    from tests.hosts.jobs import until

    folder = Path(os.environ["MARKS"])

    def script(wrap, rank):
        keras.utils.set_random_seed(1)
        model, encoder = autoencoder(keras.optimizers.Adam(0.05))
        second = keras.Sequential([keras.Input((6,)), encoder, keras.layers.Dense(3)])
        second.compile("sgd", "mse")
        model, second, seen = wrap(model, "tp=2"), wrap(second, "pp=2"), []

        def look(batch, logs):
            if rank in (0, None):
                seen.append([encoder(X), model.get_weights(), model.optimizer.variables[-2].numpy()])

        def write(epoch, logs):
            if rank in (1, None):
                encoder.weights[0].assign(encoder.weights[0] / 2)

        watcher = keras.callbacks.LambdaCallback(on_train_batch_end=look, on_epoch_end=write)
        model.fit(X, Y, epochs=2, callbacks=[watcher], **FIT)
        second.train_on_batch(X, Y)
        model.train_on_batch(X, Y)
        return model, seen

    stock, expected = script(lambda model, _: model, None)
    ours, seen = script(lambda model, strategy: whale.parallelize(model, strategy=strategy), RANK)
    if RANK == 0:
        assert_close(seen, expected)
        ours.save(folder / "alone.keras")
        (folder / "saved").touch()
    until((folder / "saved").exists, "the first host to save")
    assert_close(keras.saving.load_model(folder / "alone.keras").get_weights(), stock.get_weights())
    if RANK == 1:
        del ours
        gc.collect()
        atexit.register((folder / "ending").touch)
    else:
        until((folder / "ending").exists, "the second host to end")
        time.sleep(3)
        assert_close(ours.get_weights(), stock.get_weights())


if __name__ == "__main__":
    whale.use_cpu_devices(4)
    for check in sys.argv[1:]:
        globals()[check]()
        print(check)
