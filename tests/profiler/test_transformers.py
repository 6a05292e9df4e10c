"""A tiny model of each type gives the logits of Transformers from the same weights, and PEFT reads its adapters."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from tests.tiny_configs import TINY
from whale.executor import saving
from whale.inputs.configs import read_architecture
from whale.inputs.models import Config
from whale.profiler import keras_internals
from whale.profiler.models import load_model

PYTHON = os.environ.get("WHALE_STACKS_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="set WHALE_STACKS_PYTHON to a Python with torch, transformers and peft"),
]

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8}
CONFIGS = TINY | {
    "bert/untied": TINY["bert"] | {"tie_word_embeddings": False},
    "gemma3/nested": {
        "model_type": "gemma3",
        "text_config": TINY["gemma3_text"],
        "vision_config": VISION | {"patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}
WITH_PEFT = ("llama", "gpt2", "phi3", "gpt_neox", "deepseek_v3", "bert")
LENGTH = 10
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(51, size=(3, LENGTH))
TOKENS[0, 2] = 1  # RoBERTa's padding
MASK = (np.arange(LENGTH) < np.array([[10], [7], [9]])).astype("int64")
IMAGES = RANDOM.normal(size=(3, 8, 8, 3)).astype("float32")


def in_transformers(command, folder):
    script = Path(__file__).parents[1] / "transformers_side.py"
    done = subprocess.run([PYTHON, "-I", script, command, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    found = {name: root / name.replace("/", "-") for name in CONFIGS}
    for name, folder in found.items():
        folder.mkdir()
        (folder / "given.json").write_text(json.dumps(CONFIGS[name]))
        images = {"pixel_values": IMAGES.transpose(0, 3, 1, 2)}
        np.savez(folder / "inputs.npz", **images if name == "vit" else {"input_ids": TOKENS, "attention_mask": MASK})
    in_transformers("save", root)
    return found


def inputs_of(name):
    return IMAGES if name == "vit" else {"token_ids": TOKENS.astype("int32"), "padding_mask": MASK.astype("int32")}


def assert_same_logits(model, name, expected):
    real = slice(None) if name == "vit" else MASK.astype(bool)
    np.testing.assert_allclose(np.asarray(model(inputs_of(name)))[real], expected[real], atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_published_weights_give_the_same_logits(folders, name, tmp_path):
    expected = np.load(folders[name] / "expected.npz")
    model = load_model(Config(str(folders[name]), "float32"), (inputs_of(name), None))
    assert not any(map(keras_internals.is_allocated, model.weights))
    assert_same_logits(model, name, expected["logits"])
    model.save(tmp_path / "model.keras")
    assert_same_logits(keras.saving.load_model(tmp_path / "model.keras"), name, expected["logits"])
    if name in TINY:  # Transformers counts the others' images, and a bias that an untied head does not use
        assert model.count_params() == expected["parameters"]


@pytest.mark.parametrize("name", [name for name in TINY if "/" not in name or "rope" in name])
def test_a_config_as_typed_means_what_transformers_writes_for_it(folders, name):
    """Transformers writes every default, and the rotation's settings in their newer form."""
    written = read_architecture(folders[name])
    assert replace(read_architecture(CONFIGS[name]), name=written.name) == written


def test_peft_reads_the_adapters(folders):
    models = {}
    for name in WITH_PEFT:
        model = models[name] = load_model(Config(str(folders[name]), "float32", lora=2), (inputs_of(name), None))
        for weight in model.trainable_weights:
            weight.assign(RANDOM.normal(scale=0.3, size=weight.shape))
        (folders[name] / "peft").mkdir()
        saving.write(model, folders[name] / "peft/adapter_model.safetensors")
        saving.write_companions(model, folders[name] / "peft/adapter_model.safetensors")
    in_transformers("adapt", folders["llama"].parent)
    for name, model in models.items():
        adapted = np.load(folders[name] / "adapted.npy")
        assert np.abs(adapted - np.load(folders[name] / "expected.npz")["logits"]).max() > 0.01
        assert_same_logits(model, name, adapted)
