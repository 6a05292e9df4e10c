"""Any strategy that a plan shows can be given back."""

import keras
import pytest

import whale
from whale.inputs.strategy import read_strategy

GPT = {"model_type": "gpt2", "vocab_size": 2048, "n_embd": 512, "n_layer": 4, "n_head": 4, "n_positions": 256}


def wide_head():
    layers = keras.layers
    stack = [layers.Conv2D(32, 3), layers.Conv2D(64, 3), layers.GlobalAveragePooling2D(), layers.Dense(200_000)]
    model = keras.Sequential([keras.Input((64, 64, 3)), *stack])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.parametrize(
    ("model", "cluster", "pins", "words"),
    [
        (wide_head, "8xT4", None, "hybrid"),
        pytest.param(GPT, "2xV100-16GB+2xT4", "dp=4", "uneven shares", marks=pytest.mark.slow),
        pytest.param(GPT, "1xA100-40GB+4xT4", "pp=2", "meshes", marks=pytest.mark.slow),
    ],
)
def test_a_strategy_in_words_is_priced_as_the_plan_that_it_came_from(model, cluster, pins, words):
    profile = whale.profile(model)
    plan = whale.plan(profile, cluster, batch_size=128, strategy=pins)
    shown = [found for found in (plan, *plan.runners_up) if words in found.strategy]
    assert shown
    for found in shown:
        again = whale.estimate(profile, cluster, batch_size=128, strategy=found.strategy.replace(",", ", "))
        assert again.strategy == found.strategy
        assert again.estimate.step_time_s <= found.estimate.step_time_s * 1.001


@pytest.mark.parametrize(
    ("text", "shapes", "rows"),
    [
        ("meshes 4x2 | 3 of 4x1, micro-batches of 6,zero=1, uneven shares", ((4, 2), (4, 1), (4, 1), (4, 1)), 6),
        ("hybrid: dp=8 with a/b, c split 4 ways, pp=2, zero=1", ((2, 4), (2, 4)), None),
    ],
)
def test_the_words_are_read_beside_the_keys(text, shapes, rows):
    strategy = read_strategy(text)
    assert (strategy.outline.shapes, strategy.outline.rows, strategy.zero) == (shapes, rows, 1)
    assert read_strategy(strategy.text) == strategy
