"""`whale evaluate` and `whale predict`, against stock Keras."""

import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from typer.testing import CliRunner

import whale
from tests import fit_script as script
from tests.fit_script import X, Y
from whale.cli.commands import app
from whale.inputs.clusters import load_cluster
from whale.service.training import inference, runs
from whale.service.training.request import InferenceRequest, RunRequest

SPLIT = {"cluster": "local:2", "strategy": "tp=2"}
CONFIG = {"model_type": "gpt2", "vocab_size": 32, "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 16}
_IDS = np.random.default_rng(0).integers(32, size=(4, 9)).astype("int32")
TOKENS = _IDS[:, :-1], _IDS[:, 1:]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    tf.random.set_seed(None)


def command(name, *options):
    model, data = f"{script.__name__}:model", f"{script.__name__}:validation"
    return CliRunner().invoke(
        app, [name, model, "--data", data, "--cluster", "local:2", "--strategy", "tp=2", *options]
    )


def test_the_commands_use_saved_weights_and_keep_the_order_of_rows():
    stock, (x, y) = script.model(), script.validation()
    stock.save_weights("saved.weights.h5")
    found = json.loads(command("evaluate", "--weights", "saved.weights.h5", "--json").stdout)
    assert found["metrics"] == pytest.approx(stock.evaluate(x, y, verbose=0, return_dict=True), rel=1e-4)
    assert found["plan"]["devices_used"] == 2
    result = command("predict", "--weights", "saved.weights.h5", "--batch-size", "5", "-o", "out.npy")
    assert "Saved predictions of shape (12, 2) to out.npy" in result.stdout
    np.testing.assert_allclose(np.load("out.npy"), stock(x), rtol=1e-4, atol=1e-5)


class Late(keras.Model):
    """It makes its weights at its first batch."""

    def __init__(self):
        super().__init__()
        self.hidden, self.norm = keras.layers.Dense(8), keras.layers.BatchNormalization()
        self.dropout, self.head = keras.layers.Dropout(0.5), keras.layers.Dense(1, "sigmoid")
        self.compile("adam", "binary_crossentropy", metrics=["auc"])

    def call(self, x, training=False):
        return self.head(self.dropout(self.norm(self.hidden(x), training=training), training=training))


def batches():
    for start in range(0, 36, 16):
        yield X[start : start + 16], Y[start : start + 16]


@pytest.mark.slow
def test_a_checkpoint_gives_its_weights_to_the_same_model_only():
    trained = whale.run(Late, (X, Y), strategy="dp=1", epochs=2, checkpoint_dir="checkpoints").model
    expected = trained.evaluate(X, Y, batch_size=16, verbose=0, return_dict=True)
    assert whale.evaluate(Late, batches, checkpoint_dir="checkpoints", **SPLIT) == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(whale.predict(Late, X, checkpoint_dir="checkpoints", **SPLIT), trained(X), rtol=1e-4)
    with pytest.raises(whale.InputError, match="is of another model"):
        whale.predict(script.model, X, checkpoint_dir="checkpoints", **SPLIT)


@pytest.mark.slow
def test_several_outputs_go_into_a_npz_file():
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [keras.layers.Dense(size, name=name)(inputs) for name, size in [("a", 4), ("b", 2)]])
    model.compile("sgd", ["mse", "mse"])
    with pytest.raises(whale.InputError, match=r"has 2 outputs.* Name a \.npz file"):
        whale.predict(model, X, output="out.npy", **SPLIT)
    whale.predict(model, X, output="out.npz", **SPLIT)
    for name, expected in zip("ab", model(X), strict=True):
        np.testing.assert_allclose(np.load("out.npz")[name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_config_takes_its_length_from_the_data():
    config, data = CONFIG, TOKENS
    trained = whale.run(config, data, strategy="dp=1", save="saved.weights.h5").model
    found = whale.evaluate(config, data, weights="saved.weights.h5", **SPLIT)
    assert found == pytest.approx(trained.evaluate(*data, verbose=0, return_dict=True), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output": "out.csv"}, "End the name with .npy"),
        ({"output": "absent/out.npy"}, "Cannot save to"),
        ({"weights": "absent.weights.h5"}, "There is no file"),
        ({"checkpoint_dir": "."}, "There is no checkpoint"),
        ({"checkpoint_dir": ".", "weights": "a.keras"}, "only one of"),
        ({"data": lambda: script.data().repeat()}, "Pass --steps"),
        ({"data": lambda: script.data().take(0)}, "is empty"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(whale.InputError, match=words):
        whale.predict(script.model, **{"data": X} | options, **SPLIT)


@pytest.mark.slow
def test_adapters_are_saved_alone_and_exported_from_a_checkpoint():
    Path("config.json").write_text(json.dumps(CONFIG))
    given = {"lora": 2, "seed": 1, "checkpoint_dir": "checkpoints", "steps": 3}
    request = RunRequest(model="config.json", data=TOKENS, save="adapter_model.safetensors", **given, **SPLIT)
    assert runs.execute(request, runs.Watcher()).model is None and Path("adapter_config.json").is_file()
    runs.export("config.json", "checkpoints", "exported.safetensors", lora=2)
    saved, exported = (load_file(f"{name}.safetensors") for name in ("adapter_model", "exported"))
    assert all(values.any() and np.array_equal(values, exported[name]) for name, values in saved.items())
    with pytest.raises(whale.InputError, match="Pass --lora"):
        whale.run("config.json", TOKENS, save="none.safetensors")


@pytest.mark.slow
def test_a_model_that_fits_on_no_one_device_and_could_not_train_is_split_to_predict():
    def wide():
        return keras.Sequential([keras.Input((6,)), *(keras.layers.Dense(size) for size in (1024, 1024, 1024, 1))])

    cpus = load_cluster("local:2")
    (group,) = cpus.groups
    small = replace(group.device, memory_bytes=7 * 2**20)  # the weights take 8 MiB
    cluster = replace(cpus, name="small", groups=(replace(group, device=small),))
    found = inference.predict(InferenceRequest(model=wide, data=X[:5], batch_size=4, cluster=cluster, seed=1))
    keras.utils.set_random_seed(1)
    np.testing.assert_allclose(found.predictions, wide()(X[:5]), rtol=1e-3, atol=1e-5)
    assert found.plan.devices_used == 2
