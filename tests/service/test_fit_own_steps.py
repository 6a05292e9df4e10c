"""Models with their own steps and several optimizers, through `whale run`, a resume, `export` and `evaluate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import whale
from tests import own_steps
from tests.fit_script import assert_as_in_keras
from whale.service.training import runs


def optimizer_state(model):
    named = [getattr(model, name) for name in ("d_optimizer", "g_optimizer") if hasattr(model, name)]
    optimizers = named or list(getattr(model, "optimizers", {}).values()) or [model.optimizer]
    return [variable.numpy() for optimizer in optimizers for variable in optimizer.variables]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), [("gan", "images"), ("vae", "images"), ("simclr", "labelled")])
def test_a_resumed_run_trains_what_fit_does(tmp_path, name, data):
    build, data = getattr(own_steps, name), getattr(own_steps, data)
    validation = None if name == "gan" else data
    keras.utils.set_random_seed(1)
    stock = build()
    stock.fit(data(), validation_data=validation and validation(), epochs=2, verbose=0)

    given = {"seed": 1, "validation_data": validation, "checkpoint_dir": tmp_path / "checkpoints"}
    # The GAN draws from `tf.random`, which has new numbers after a resume. So it is resumed only at its end.
    whale.run(build, data, "local:2", strategy="dp=2", steps=6 if name == "gan" else 4, **given)
    saved, exported = tmp_path / "saved.weights.h5", tmp_path / "exported.weights.h5"
    result = whale.run(build, data, "local:2", strategy="dp=1", steps=6, save=saved, **given)
    assert_as_in_keras(stock, result.model, result.history)
    for ours, theirs in zip(optimizer_state(result.model), optimizer_state(stock), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)

    with pytest.raises(whale.InputError, match="Pass --data"):
        runs.export(build, given["checkpoint_dir"], exported)
    runs.export(build, given["checkpoint_dir"], exported, data=data)
    result.model.set_weights([0 * weight for weight in result.model.get_weights()])
    result.model.load_weights(exported)
    assert_as_in_keras(stock, result.model, result.history)
    if name == "vae":
        found = whale.predict(build, data, "local:2", strategy="dp=2", weights=saved)
        np.testing.assert_allclose(found["code"], stock.predict(data(), verbose=0)["code"], rtol=1e-4, atol=1e-5)
    tf.random.set_seed(None)
