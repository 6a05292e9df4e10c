"""The chosen plans of large models, and their runners-up, pass their stacks' own validation."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import whale
from tests.launch.conftest import LLAMA
from tests.launch.test_recipes import read_back
from tests.tiny_configs import TINY
from whale.inputs.titan_models import FLAVORS, config_of
from whale.service.launch.job import job_of

PYTHON = os.environ.get("WHALE_STACKS_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="set WHALE_STACKS_PYTHON to a Python with megatron-core and torchtitan"),
]

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
MODELS = {
    "llama-8b": config_of("llama3", FLAVORS["llama3"]["8B"]),
    "llama-405b": config_of("llama3", FLAVORS["llama3"]["405B"]),
    "qwen3-235b": config_of("qwen3", FLAVORS["qwen3"]["235B-A22B"]),
    "deepseek-v3": config_of("deepseek_v3", FLAVORS["deepseek_v3"]["671B"])
    | {"n_group": 8, "topk_group": 4, "rope_scaling": YARN},
}
# The model, its GPUs, its length and its batch.
REQUESTS = [
    ("llama-8b", 8, 8192, 128),
    ("llama-8b", 64, 131072, 16),
    ("llama-405b", 1024, 8192, 2048),
    ("llama-405b", 4096, 131072, 128),
    ("qwen3-235b", 256, 4096, 2048),
    ("deepseek-v3", 2048, 4096, 8192),
]


def validate(plans):
    recipes = json.dumps([whale.recipe(plan).to_dict() for plan in plans])
    script = Path(__file__).with_name("stacks_side.py")
    done = subprocess.run([PYTHON, "-P", script], input=recipes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for plan, found in zip(plans, json.loads(done.stdout.splitlines()[-1]), strict=True):
        job, count = job_of(plan, plan.runtime), plan.batch_size // plan.micro_batch_samples
        assert "complaint" not in found, f"{plan.model.name}, {plan.strategy}: {found['complaint']}"
        assert (found["dp"], tuple(found["blocks"]), found["micro_batches"]) == (job.dp, job.blocks, count)
        # torchtitan keeps a router's correction apart from its weights, and ties embeddings only later.
        assert job.model.tied or found.get("parameters", plan.model.parameters) == pytest.approx(
            plan.model.parameters, abs=job.model.experts * job.model.layers
        )


@pytest.fixture(scope="module", params=["megatron-core", "torchtitan"])
def searched(request):
    """For each request, the chosen plan, and then the estimate of each runner-up's strategy."""
    found = []
    for name, gpus, seq_len, batch_size in REQUESTS:
        profile = whale.profile(MODELS[name] | {"whale_name": name}, seq_len=seq_len, precision="bf16")
        asked = {"model": profile, "cluster": f"{gpus}xH100", "batch_size": batch_size, "runtime": request.param}
        plan = whale.plan(**asked)
        found.append([plan, *(whale.estimate(**asked, strategy=other.strategy) for other in plan.runners_up)])
        print(
            name, gpus, seq_len, *(f"{one.estimate.step_time_s:.2f} s {one.strategy}" for one in found[-1]), sep="\n  "
        )
    return found


def test_chosen_plans_and_their_runners_up_are_valid(searched):
    validate([plan for plans in searched for plan in plans])


def test_a_runner_up_s_strategy_gives_its_estimate(searched):
    pairs = (pair for plan, *others in searched for pair in zip(plan.runners_up, others, strict=True))
    assert [listed.strategy for listed, again in pairs if listed.estimate != again.estimate] == []


def test_a_recipe_reads_back_to_its_estimate(searched):
    ratios = {plan.strategy: read_back(plan).estimate.step_time_s / plan.estimate.step_time_s for plan, *_ in searched}
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=1e-6)


def test_flavors_of_our_own_and_rarer_flags():
    dense = "dp=2,pp=2,micro_batch_size=1,zero=3,interleave=4,layers=1:1:1:1:1:1:1:1,schedule=zero_bubble"
    routed = TINY["qwen3_moe"] | {"mlp_only_layers": [], "attention_bias": False}
    latent = TINY["deepseek_v3"] | {"rope_scaling": YARN}
    requests = [(LLAMA, dense, "fp8"), (routed, "dp=2,ep=2,zero=3", None), (latent, "dp=1", None)]
    validate(
        [
            whale.estimate(model, "4xH100", batch_size=8, strategy=strategy, precision=precision, runtime="torchtitan")
            for model, strategy, precision in requests
        ]
    )
