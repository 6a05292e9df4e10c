"""A deep config's graph, made from a few of its blocks, is the very graph that a full trace gives."""

import pytest

from tests.tiny_configs import TINY
from whale.inputs.configs import read_architecture
from whale.inputs.models import Config
from whale.profiler import depth
from whale.profiler.batches import spec_from_model
from whale.profiler.models import load_model
from whale.profiler.profiling import Profiler
from whale.profiler.zoo_graphs import deep_graph

WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}
CASES = {
    **{name: {} for name in ("llama", "llama/llama3", "gpt2", "bert", "mixtral", "vit", "gemma2", "llama4_text")},
    "qwen2": WINDOWS,
    "deepseek_v3": {"first_k_dense_replace": 3, "n_routed_experts": 40, "mtp_num_layers": 1},
    "gpt_neox": {"hidden_dropout": 0.1},
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in CASES])
def test_it_equals_the_full_trace(name):
    config = TINY[name] | CASES[name] | {"num_hidden_layers": 5 if name == "llama" else 7}
    length = None if name == "vit" else 8
    model = load_model(Config(config, "mixed_float16"), seq_len=length)
    traced = Profiler(model, spec_from_model(model, length), None).probe()
    assert deep_graph(read_architecture(config, length), "mixed_float16") == traced


def test_two_blocks_of_each_kind_stand_for_the_rest():
    config = TINY["gemma3_text"] | {"num_hidden_layers": 62, "sliding_window_pattern": 6}
    sample = depth.sample(read_architecture(config))
    assert sample.layers == [0, 59, 59, 61, 61]
    assert sample.templates[:13] == [0, 4, 4, 4, 4, 2, 4, 4, 4, 4, 4, 2, 4]


def test_blocks_that_each_add_to_the_loss_are_all_traced():
    config = TINY["mixtral"] | {"num_hidden_layers": 7, "output_router_logits": True}
    assert deep_graph(read_architecture(config, 8), "float32") is None
