"""What a run stores is finite, and of use afterwards."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import whale
from tests.service.test_runs import Root, X, data, folder, model, run, steps_in  # noqa: F401
from tests.tiny_configs import TINY


def test_a_nan_in_accumulated_gradients_reaches_no_checkpoint(folder):  # noqa: F811
    def accumulating():
        return model(Root(), optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=8))

    x = np.where(np.arange(32)[:, None] == 9, 0, X).astype("float32")
    with pytest.raises(whale.DivergedError, match="accumulator is not finite after step 3"):
        run(accumulating, data(x), checkpoint_dir=folder, checkpoint_every=1)
    assert steps_in(folder) == [1, 2]


@pytest.mark.parametrize("hook", ["on_train_batch_end", pytest.param("on_train_end", marks=pytest.mark.slow)])
def test_a_nan_that_a_callback_assigns_is_not_stored(folder, hook):  # noqa: F811
    spoiler = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: spoiler.model.weights[1].assign([np.nan])})
    with pytest.raises(whale.DivergedError, match="bias is not finite after step 1"):
        run(model, data, steps=1, callbacks=[spoiler], checkpoint_dir=folder, save="out.keras")
    assert steps_in(folder) == ([1] if hook == "on_train_end" else []) and not Path("out.keras").exists()


class Wrapping(keras.optimizers.Optimizer):
    """Keras does not list the variables of the optimizer inside it."""

    def __init__(self, rate):
        super().__init__(lambda: rate * 1, name="wrapping")
        self.inner = keras.optimizers.Adam()

    def build(self, variables):
        super().build(variables)
        self.inner.build(variables)

    def update_step(self, gradient, variable, learning_rate):
        self.inner.update_step(gradient, variable, learning_rate)


def with_unlisted_variables(factor=1.0):
    centre, weight, rate = keras.Variable([0.0], trainable=False), tf.Variable(1.0), tf.Variable(0.1)
    setting = tf.Variable(factor)

    def loss(y, predicted):
        centre.assign(centre / 2 + tf.reduce_mean(predicted, 0))
        return setting * weight * tf.reduce_mean((y - predicted - centre) ** 2, -1)

    built = model(optimizer=Wrapping(rate), loss=loss)
    built.anneal = lambda: [variable.assign(variable * 0.8) for variable in (weight, rate)]
    return built


class Annealing(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        self.model.anneal()


def test_variables_that_the_model_does_not_list_survive_a_resume_unless_they_are_settings(folder):  # noqa: F811
    def losses(steps, factor=1.0, strategy="dp=1", **options):
        return run(
            with_unlisted_variables(factor), data, strategy, steps=steps, callbacks=[Annealing()], **options
        ).losses

    unbroken = losses(7)
    losses(3, checkpoint_dir=folder)
    assert losses(6, strategy="dp=2,zero=1", checkpoint_dir=folder) == pytest.approx(unbroken[3:6], rel=1e-5)
    assert losses(7, factor=2.0, checkpoint_dir=folder) == pytest.approx([2 * unbroken[6]], rel=1e-5)


def test_adapters_are_not_trained_on_weights_that_cannot_be_made_again():
    with pytest.raises(whale.InputError, match=r"random weights.*--seed"):
        run(TINY["llama"], data, lora=2, save="adapters.safetensors")


def test_a_folder_with_weights_in_another_format_does_not_start_from_random_ones(tmp_path):
    Path("config.json").write_text(json.dumps(TINY["llama"]))
    Path("pytorch_model.bin").touch()
    tokens = np.ones((2, 4), "int32")
    with pytest.raises(whale.InputError, match=r"has pytorch_model\.bin, but Whale reads only model\.safetensors"):
        run(tmp_path, (tokens, tokens))
