"""Parity under cp, ep, attention in blocks, and the other keys that came with today's models."""

import random

import pytest

import whale
from tests import long_models, models, tiny_configs
from tests.parity import assert_parity
from whale.ir.schedule import SCHEDULES

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "strategy",
    [
        "cp=3,attention_blocks=true",
        pytest.param("cp=3", marks=slow),
        pytest.param("cp=3,cp_mode=all_to_all", marks=slow),
        pytest.param("cp=3,tp=2,cp_mode=all_to_all,sequence_parallel=true", marks=slow),
        pytest.param("dp=2,cp=2,tp=2,zero=3,shard_group=2,sequence_parallel=true", marks=slow),
        pytest.param("dp=2,cp=2,pp=2,micro_batch_size=2,recompute=selective", marks=slow),
        pytest.param(
            "cp=2,pp=2,micro_batch_size=3,cp_mode=all_to_all,attention_blocks=true,recompute=full", marks=slow
        ),
    ],
)
def test_a_split_sequence_with_causal_windowed_and_padded_attention(strategy):
    run = assert_parity(long_models.decoder, long_models.padded_data, strategy)
    assert not run.plan.whole_ops


@pytest.mark.parametrize(
    "strategy",
    [
        "ep=3",
        pytest.param("dp=1", marks=slow),
        pytest.param("dp=2,tp=2,ep=2", marks=slow),
        pytest.param("dp=4,tp=2,ep=4,etp=1,zero=1", marks=slow),
        pytest.param("dp=2,cp=2,pp=2,ep=4,micro_batch_size=2,recompute=full", marks=slow),
    ],
)
def test_experts_with_uneven_loads_and_one_without_a_token(strategy):
    run = assert_parity(long_models.mixture, long_models.padded_data, strategy)
    assert run.plan.model.active_parameters == run.plan.model.parameters - 4 * (2 * 240 + 12)


@slow
@pytest.mark.parametrize(
    "strategy",
    [
        "cp=3,attention_blocks=true",
        "dp=2,recompute=full,recompute_blocks=1,zero=3",
        "recompute=selective,recompute_blocks=1",
        "dp=2,pp=3,micro_batch_size=1,schedule=zero_bubble",
        "tp=2,pp=2,interleave=2,micro_batch_size=3,schedule=zero_bubble,recompute=full",
    ],
)
def test_keras_own_attention_with_dropout(strategy):
    assert_parity(three_blocks, models.transformer_data, strategy)


def three_blocks():
    return models.transformer(blocks=3)


@slow
@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "gpt_oss", "llama4_text"])
def test_each_form_of_experts_in_a_config(kind):
    def data():
        tokens = models.integers(51, 12, 9)
        return models.batches(tokens[:, :-1], tokens[:, 1:], batch=4)

    strategy = "cp=2,ep=2,attention_blocks=true"
    result = whale.verify(tiny_configs.TINY[kind], data, "local:8", strategy=strategy, seed=1, steps=3)
    assert result.passed, result.failed
    assert result.plan.model.active_parameters < result.plan.model.parameters


def test_a_mixture_that_gives_every_expert_some_weight_stays_dense():
    profile = whale.profile(lambda: long_models.decoder((None,), ({"leaks": True},)), batch_size=2)
    assert profile.active_parameters == profile.parameters
    with pytest.raises(whale.InputError, match="ep=2 shares out experts, but the model routes its tokens to none"):
        whale.estimate(profile, "local:2", batch_size=2, strategy="ep=2")


def random_strategy(seed):
    draw = random.Random(seed)
    dp, cp, tp, pp = draw.choice([(4, 1, 1, 1), (2, 2, 1, 2), (4, 1, 2, 1), (2, 2, 2, 1), (2, 3, 1, 1), (4, 1, 1, 2)])
    zero, recompute = draw.randrange(4), draw.choice(["none", "selective", "full"])
    ep = draw.choice([ways for ways in (1, 2, 3, 4) if dp * cp % ways == 0])
    return {"dp": dp, "cp": cp, "tp": tp, "pp": pp, "ep": ep, "zero": zero, "recompute": recompute} | {
        "cp_mode": draw.choice(["ring", "all_to_all"]) if cp > 1 else None,
        "shard_group": draw.choice([2, 2, None]) if zero and cp != 3 else None,
        "recompute_blocks": draw.choice([1, None]) if recompute == "full" else None,
        "attention_blocks": draw.random() < 0.3,
        "offload": draw.choice(["none", "none", "optimizer"]),
        "micro_batch_size": draw.choice([1, None]),
        "schedule": draw.choice(list(SCHEDULES)) if pp > 1 else None,
    }


@slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_mix_of_the_keys_has_parity(seed):
    assert_parity(long_models.mixture, long_models.padded_data, random_strategy(seed))
