"""More devices, more memory or a faster link never give a slower plan, beyond the stated gap."""

import random
from functools import cache
from math import inf

import pytest

import whale

GPT = {"model_type": "gpt2", "n_layer": 6, "n_embd": 1024, "n_head": 16, "vocab_size": 32000, "n_positions": 1024}
MORE = {
    "count": lambda count, draw: count + draw.choice([1, 2, 4]),
    "memory": lambda gib, draw: gib + draw.choice([1, 4]),
    "network": lambda gbit, draw: gbit * draw.choice([2, 10]),
}


@cache
def gpt():
    return whale.profile(GPT, precision="mixed_float16")


def step_and_bound_s(node, **options):
    units = {"memory": f"{node['memory']} GiB", "network": f"{node['network']} Gbit/s"}
    try:
        plan = whale.plan(gpt(), {"nodes": [node | units]}, **options)
    except whale.NoFitError:
        return inf, inf
    return plan.estimate.step_time_s, plan.estimate.step_time_s / (1 + plan.search.gap)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_a_better_cluster_gets_no_slower_plan(seed):
    draw = random.Random(seed)
    node = {"device": draw.choice(["V100-16GB", "A100-40GB"]), "devices": draw.choice([1, 2, 4])}
    node |= {"count": draw.choice([1, 2, 3]), "memory": draw.choice([4, 5, 8]), "network": draw.choice([10, 100])}
    runtime = ["megatron-core", None, "torchtitan", None][seed % 4]
    options = {"batch_size": draw.choice([12, 32, 50]), "runtime": runtime}
    before_s, _ = step_and_bound_s(node, **options)
    for key, more in MORE.items():
        step_s, bound_s = step_and_bound_s(node := node | {key: more(node[key], draw)}, **options)
        assert bound_s <= before_s * (1 + 1e-6), (key, node, options)
        before_s = step_s
    assert before_s < inf
