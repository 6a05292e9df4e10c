"""LoRA and published weights, from the request to the saved files."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest

import whale
from tests import models
from tests.tiny_configs import TINY
from whale.executor import saving
from whale.inputs.configs import read_architecture, weights_of
from whale.inputs.models import Config, classify
from whale.inputs.published import open_file
from whale.profiler.models import load_model

ONE_BLOCK = TINY["qwen3"] | {"num_hidden_layers": 1}
TOKENS = models.integers(51, 16, 9)
SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


def data():
    return models.batches(TOKENS[:, :-1], TOKENS[:, 1:], batch=4)


def seeded(source, seed=3):
    keras.utils.set_random_seed(seed)
    return load_model(source, seq_len=None if read_architecture(source.source).image else 8)


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(ONE_BLOCK))
    return tmp_path / "tiny.json"


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "phi3")) for name in TINY])
def test_adapters_start_as_no_change_and_survive_their_file(name, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY[name]))
    x = np.ones((1, 8, 8, 3), "float32") if name == "vit" else TOKENS[:1, :8]
    plain, adapted = (seeded(Config(TINY[name], "float32", lora)) for lora in (None, 2))
    np.testing.assert_array_equal(plain(x), adapted(x))
    trained = {weight.name for weight in adapted.trainable_weights if not weight.path.startswith("classifier")}
    assert trained == {"lora_a", "lora_b"}
    for weight in adapted.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    assert np.abs(plain(x) - adapted(x)).max() > 1e-3
    saving.write(adapted, tmp_path / "a.safetensors")
    again = seeded(classify(f"{tmp_path}/tiny.json:{tmp_path}/a.safetensors", None))
    np.testing.assert_array_equal(again(x), adapted(x))


def test_adapters_are_refused_on_other_weights(config_file, tmp_path):
    path = tmp_path / "a.safetensors"
    saving.write(seeded(Config(ONE_BLOCK, "float32", 2)), path)
    with pytest.raises(whale.InputError, match=r"other weights.*--seed"):
        seeded(classify(f"{config_file}:{path}", None), seed=4)
    with pytest.raises(whale.InputError, match="rank 2, not 4"):
        classify(f"{config_file}:{path}", None, 4)
    config_file.write_text(json.dumps(ONE_BLOCK | {"hidden_size": 32}))
    with pytest.raises(whale.InputError, match="is not for tiny"):
        seeded(classify(f"{config_file}:{path}", None))


def test_lora_is_refused_where_it_cannot_apply():
    with pytest.raises(whale.InputError, match="presets and configs only"):
        whale.profile(data, lora=2)
    with pytest.raises(whale.InputError, match="more than the width"):
        whale.profile(ONE_BLOCK, lora=17)


def test_a_plan_keeps_its_rank():
    plan = whale.estimate(ONE_BLOCK, "local:2", strategy="dp=2", batch_size=4, seq_len=8, lora=2)
    # Each adapter has the rank times its inputs and outputs: queries and the output 16 + 32, keys and values 16 + 16.
    assert whale.profile(ONE_BLOCK, seq_len=8, lora=2).trainable_parameters == 2 * (2 * 48 + 2 * 32)
    assert plan.lora == 2
    assert whale.estimate(ONE_BLOCK, plan=plan).estimate == plan.estimate


@pytest.mark.slow
def test_a_run_trains_only_the_adapters_and_saves_them_alone_or_merged(config_file, tmp_path):
    path, x = tmp_path / "adapter_model.safetensors", TOKENS[:2, :8]
    run = whale.run(config_file, data, "local:2", strategy="tp=2", lora=2, steps=4, seed=3, save=path)
    start = seeded(Config(ONE_BLOCK, "float32", 2))
    changed = {a.name for a, b in zip(run.model.weights, start.weights, strict=True) if (a.numpy() != b.numpy()).any()}
    assert changed == {"lora_a", "lora_b"}
    assert all(".lora_" in name for name in open_file(path).tensors)
    assert json.loads(path.with_name("adapter_config.json").read_text())["r"] == 2
    np.testing.assert_array_equal(seeded(classify(f"{config_file}:{path}", None))(x), run.model(x))

    run.model.save(tmp_path / "merged.keras")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import keras, numpy, whale.layers; "
        "numpy.save('y.npy', keras.saving.load_model('merged.keras', compile=False)(numpy.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), run.model(x), atol=1e-6)
    assert np.abs(run.model(x) - start(x)).max() > 1e-5


@pytest.mark.slow
def test_smollm_fine_tunes_under_tp_3(tmp_path):
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(weights_of(SMOL).fetch("tokenizer.json")))
    except whale.InputError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    text = "The blue whale is the largest animal that has ever lived, and it feeds almost only on krill. " * 2
    tokens = np.array(tokenizer.encode(text).ids[:34], "int32").reshape(2, 17)
    path = tmp_path / "a.safetensors"

    def sentences():
        return models.batches(tokens[:, :-1], tokens[:, 1:], batch=2).repeat()

    run = whale.run(SMOL, sentences, "local:3", strategy="tp=3", lora=8, steps=4, seed=1, save=path)
    print("losses", run.losses, "bytes of the adapters", path.stat().st_size)
    assert run.losses[0] < 0.5 * np.log(49152), "random weights would guess evenly"
    assert run.losses[-1] < run.losses[0] - 0.1
    assert sum(np.prod(tensor.shape) for tensor in open_file(path).tensors.values()) == 921_600
