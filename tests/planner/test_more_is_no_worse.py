"""More devices, more memory or a faster link never give a slower plan, beyond the stated gap."""

import random
from functools import cache
from math import inf

import pytest

import whale
from whale.inputs.clusters import load_cluster
from whale.ir.strategy import Strategy
from whale.planner.problem import Problem
from whale.service.machine.calibration import for_pricing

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


@pytest.mark.parametrize("devices", [1, 4, 6, 8])
def test_a_cluster_tries_all_that_a_smaller_one_does(devices):
    problem, before = None, set()
    for count in [*range(1, 14), 31, 32, 34, 64, 77]:
        cluster = load_cluster({"nodes": [{"device": "V100-16GB", "devices": devices, "count": count}]})
        profile, cluster = for_pricing(gpt(), cluster)
        problem = problem.on(cluster) if problem else Problem(profile, cluster, 600)
        tried = {found.groups for found in problem.tree(Strategy()).arrangements()}
        assert before < tried and max(len(groups[0].devices) for groups in tried) == cluster.size, count
        before = tried


@pytest.mark.slow
def test_zero_2_within_nodes_is_found_where_memory_is_ample():
    node = {"device": "V100-32GB", "devices": 8, "count": 2, "network": "100 Gbit/s"}
    options = {"cluster": {"nodes": [node]}, "batch_size": 32}
    grouped, plain = (
        whale.estimate(gpt(), strategy=f"dp=16,{savers}", **options).estimate.step_time_s
        for savers in ("zero=2,shard_group=8", "zero=1")
    )
    assert whale.plan(gpt(), strategy="dp=16", **options).estimate.step_time_s <= grouped < plain
