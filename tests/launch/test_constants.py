"""A recipe trains the config's own model, with its rotary positions and norms, or is refused."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import whale
from tests.launch.conftest import LLAMA
from tests.launch.test_stacks import YARN
from whale.inputs.configs import read_architecture
from whale.inputs.titan_models import FLAVORS, config_of
from whale.profiler.zoo.rotation import _frequencies
from whale.service.launch import megatron, titan
from whale.service.launch.job import Places, job_of

PYTHON = os.environ.get("WHALE_STACKS_PYTHON")
LLAMA3 = {"rope_type": "llama3", "factor": 16, "low_freq_factor": 1, "original_max_position_embeddings": 8192}


def built_in(name, flavor, **changes):
    return config_of(name, FLAVORS[name][flavor]) | changes


@pytest.fixture
def launch(priced):
    """The model's flags follow from its config alone, so one small plan serves for all."""

    def launch(stack, config):
        plan = priced("dp=16", "torchtitan" if stack is titan else "megatron-core")
        return stack.launch(replace(job_of(plan, stack.STACK), model=read_architecture(config)), Places())

    return launch


def test_a_built_in_flavor_gets_the_configs_constants(launch):
    found = launch(titan, built_in("llama3", "8B", rope_theta=12345, rms_norm_eps=3e-7))
    assert {"8B", "whale_flavor"} <= set(found.argv)
    assert all(
        words in found.files["whale_flavor.py"]
        for words in ('["8B"]', "rope_theta=12345", "norm_eps=3e-07", "'scaling_factor': 1.0")
    )


def test_what_a_stack_would_leave_out_is_refused(launch):
    for stack, config, words in [
        (megatron, LLAMA | {"rope_scaling": YARN}, "stretch of its rotary positions"),
        (megatron, LLAMA | {"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "stretch of its rotary positions"),
        (titan, built_in("qwen3", "8B", rope_scaling=YARN), "stretch of its rotary positions"),
        (titan, built_in("llama4", "17bx16e_irope"), "use_qk_norm, or for these no_rope_layers"),
    ]:
        with pytest.raises(whale.InputError, match=words):
            launch(stack, config)
    assert "--use-rope-scaling" not in launch(megatron, LLAMA | {"rope_scaling": {"rope_type": "default"}}).argv


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="set WHALE_STACKS_PYTHON to a Python with torchtitan")
def test_torchtitan_turns_positions_as_the_config_says(launch):
    own = {"rope_theta": 20000, "rms_norm_eps": 3e-7}
    scout = {"use_qk_norm": False, "no_rope_layers": [0, 1, 1] * 16, "rope_scaling": LLAMA3 | {"high_freq_factor": 1}}
    configs = [
        built_in("llama3", "8B", **own),
        built_in("qwen3", "8B", **own),
        built_in("deepseek_v3", "671B", rope_scaling=YARN, **own),
        built_in("gpt_oss", "20b", **own),
        built_in("llama4", "17bx16e_irope", **scout, **own),
    ]
    launches = [{"argv": found.argv, "files": found.files} for found in (launch(titan, config) for config in configs)]
    script = Path(__file__).with_name("stacks_side.py")
    done = subprocess.run(
        [PYTHON, "-P", script, "constants"], input=json.dumps(launches), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for config, found in zip(configs, json.loads(done.stdout.splitlines()[-1]), strict=True):
        model = read_architecture(config)
        assert found["norm_eps"] == model.norm_epsilon
        assert not model.key_value_rank or found["score_scale"] == pytest.approx(model.score_scale)
        np.testing.assert_allclose(found["frequencies"], _frequencies(model, 1)[0], rtol=1e-4, err_msg=model.family)
