"""Looking for weights that are not finite brings no weight to the host."""

import tempfile

import pytest

from tests.gpu import stand_in

WIDTH, STEPS = 256, 6


def bytes_to_host():
    """By the end of each step, for a model whose weights are looked at in every step."""
    import keras
    import tensorflow as tf

    from whale.service.training import runs
    from whale.service.training.request import RunRequest

    def model():
        built = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH), keras.layers.Dense(1)])
        built.compile("sgd", "mse")
        return built

    def data():
        return tf.data.Dataset.from_tensors((tf.ones((4, WIDTH)), tf.ones((4, 1))))

    copied = []
    watcher = runs.Watcher(on_step=lambda _: copied.append(stand_in.counts()["device_to_host"]["bytes"]))
    with tempfile.TemporaryDirectory() as folder:
        runs.execute(RunRequest(model=model, data=data, strategy="dp=2", steps=STEPS, checkpoint_dir=folder), watcher)
    return copied


@pytest.mark.slow
def test_ordinary_steps_copy_only_sums_from_the_gpus():
    (copied,) = stand_in.call(bytes_to_host, gpus=2)
    assert len(copied) == STEPS and 0 < (copied[-1] - copied[0]) / (STEPS - 1) < 200
