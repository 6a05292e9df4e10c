"""What routed experts cost a library's host, its links and its device."""

from functools import cache

import pytest

import whale

MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
}


@cache
def profile(chosen):
    return whale.profile(MIXTRAL | {"num_experts_per_tok": chosen}, seq_len=2048, precision="mixed_bfloat16")


def estimate(chosen, strategy, runtime, **options):
    strategy += ",micro_batch_size=1"
    return whale.estimate(
        profile(chosen), "8xH100", batch_size=16, strategy=strategy, runtime=runtime, attention="flash", **options
    ).estimate


def test_work_follows_the_chosen_experts():
    two, eight = (estimate(chosen, "tp=8", "megatron").step_time_s for chosen in (2, 8))
    assert 0.25 < two / eight < 0.6


def test_megatron_gathers_a_copy_of_a_token_for_each_of_its_split_experts():
    once = {"base": "megatron", "gathers_routed": False}
    two, eight = (
        estimate(chosen, "tp=8", "megatron").communication_s - estimate(chosen, "tp=8", once).communication_s
        for chosen in (2, 8)
    )
    assert two > 0 and eight / two == pytest.approx(7, rel=0.15)


def test_the_host_starts_each_of_a_devices_experts():
    def added_s(ep, **options):
        runtimes = ({"base": "megatron-core", "expert_launch_s": seconds} for seconds in (1, 2))
        quick, slow = (estimate(2, f"dp=8,ep={ep}", runtime, **options).step_time_s for runtime in runtimes)
        return slow - quick

    # Two micro-batches through four layers, with one product forwards and two backwards.
    assert added_s(8) == pytest.approx(2 * 4 * 3, rel=0.01)
    assert added_s(2) == pytest.approx(4 * added_s(8), rel=0.01)
    assert added_s(8, precision="fp8") == pytest.approx(7 / 3 * added_s(8), rel=0.01)
