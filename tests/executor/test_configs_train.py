"""Configs become models that the executor really trains."""

import numpy as np
import pytest

import whale
from tests import models
from tests.tiny_configs import TINY

HYBRID = "dp=2,tp=2,pp=2,micro_batch_size=2"
TYPES = [name for name in TINY if "/" not in name]


def data_for(name):
    tokens = models.integers(51, 40, 9)
    images = np.random.default_rng(0).normal(size=(40, 8, 8, 3)).astype("float32")
    arrays = (images, tokens[:, 0] % 5) if name == "vit" else (tokens[:, :-1], tokens[:, 1:])
    return lambda: models.batches(*arrays, batch=8)


@pytest.mark.slow
@pytest.mark.parametrize("name", TYPES)
def test_a_config_trains_under_a_hybrid_plan_as_in_stock_keras(name):
    result = whale.verify(TINY[name], data_for(name), "local:8", strategy=HYBRID, seed=1)
    assert result.passed, result.failed
    assert not result.plan.whole_ops
    queries = [layer for stage in result.plan.stages for layer in stage.layers if layer.name.endswith("/query")]
    assert len(queries) == 2
    assert all(any(choice.startswith("kernel:") for choice in layer.split) for layer in queries)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "vit"])
def test_adapters_train_under_a_hybrid_plan_as_in_stock_keras(name):
    result = whale.verify(TINY[name], data_for(name), "local:8", strategy=HYBRID, seed=1, lora=2)
    assert result.passed, result.failed


@pytest.mark.slow
def test_multi_token_prediction_adds_its_loss():
    config = TINY["qwen3"] | {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.5}
    result = whale.verify(config, data_for("qwen3"), "local:8", strategy=HYBRID, seed=1)
    assert result.passed, result.failed
    # An untrained model guesses evenly, and six of the eight positions have a token two ahead.
    assert result.losses[0] == pytest.approx(np.log(51) * (1 + 0.5 * 6 / 8), rel=0.02)
