"""Adapters on published weights, trained by two hosts that stop and resume."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import whale
from tests import models
from tests.hosts.jobs import Job

WIDTH, INNER, VOCABULARY = 16, 24, 51
CONFIG = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": INNER}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 4, "tie_word_embeddings": True}
SHAPES = {
    "embed_tokens": (VOCABULARY, WIDTH),
    "norm": (WIDTH,),
    **{f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")},
    **{f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"layers.0.mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")},
    "layers.0.mlp.down_proj": (WIDTH, INNER),
}


def data():
    tokens = models.integers(VOCABULARY, 16, 9)
    return models.batches(tokens[:, :-1], tokens[:, 1:], batch=4)


def publish(folder):
    random = np.random.default_rng(0)
    tensors = {f"model.{name}.weight": random.normal(0, 0.5, shape).astype("float32") for name, shape in SHAPES.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.mark.slow
def test_two_hosts_train_the_adapters_of_one_device(tmp_path):
    model, saved = publish(tmp_path / "tiny"), tmp_path / "hosts.safetensors"
    line = ["-m", "whale", "run", model, "--data", f"{__file__}:data", "--lora", 2, "--seed", 3]
    line += ["--checkpoint-dir", tmp_path / "run", "--save", saved]
    for steps, strategy in ((2, "tp=2"), (4, "dp=2,zero=3")):
        with Job(tmp_path, *[[*line, "--steps", steps, "--strategy", strategy]] * 2) as job:
            job.succeeds()
    whale.run(model, data, "local:1", lora=2, seed=3, steps=4, save=tmp_path / "alone.safetensors")
    found, expected = load_file(saved), load_file(tmp_path / "alone.safetensors")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(values).max() > 1e-5
        np.testing.assert_allclose(found[name], values, atol=1e-6, rtol=1e-3, err_msg=name)
