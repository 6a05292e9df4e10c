"""What a run stores is finite, and of use afterwards."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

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


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_end"])
def test_a_nan_that_a_callback_assigns_is_not_stored(folder, hook):  # noqa: F811
    spoiler = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: spoiler.model.weights[1].assign([np.nan])})
    with pytest.raises(whale.DivergedError, match="bias is not finite after step 1"):
        run(model, data, steps=1, callbacks=[spoiler], checkpoint_dir=folder, save="out.keras")
    assert steps_in(folder) == ([1] if hook == "on_train_end" else []) and not Path("out.keras").exists()


def test_adapters_are_not_trained_on_weights_that_cannot_be_made_again():
    with pytest.raises(whale.InputError, match=r"random weights.*--seed"):
        run(TINY["llama"], data, lora=2, save="adapters.safetensors")


def test_a_folder_with_weights_in_another_format_does_not_start_from_random_ones(tmp_path):
    Path("config.json").write_text(json.dumps(TINY["llama"]))
    Path("pytorch_model.bin").touch()
    tokens = np.ones((2, 4), "int32")
    with pytest.raises(whale.InputError, match=r"has pytorch_model\.bin, but Whale reads only model\.safetensors"):
        run(tmp_path, (tokens, tokens))
