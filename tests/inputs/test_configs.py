import json
from dataclasses import replace

import pytest

from whale.errors import InputError
from whale.inputs.configs import PRESETS, Architecture, read_architecture
from whale.ir.records import from_json, to_json

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "rope_scaling": None,
    "torch_dtype": "bfloat16",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read(**settings):
    return read_architecture(LLAMA | settings)


def test_presets_have_their_lengths_and_survive_json():
    models = [read_architecture(name) for name in PRESETS]
    assert {model.name: model.seq_len for model in models} == {
        "bert-large": 512,
        "gpt2": 1024,
        "llama3-8b": 8192,
        "gpt3-175b": 2048,
        "resnet50": None,
        "resnet50-100k": None,
    }
    for model in [*models, read(rope_scaling=LLAMA3_ROPE)]:
        assert from_json(Architecture, json.loads(json.dumps(to_json(model))), "record") == model


def test_a_file_its_folder_and_its_content_agree(tmp_path):
    folder = tmp_path / "my-llama"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    for source in (folder, str(folder), folder / "config.json"):
        assert read_architecture(source) == replace(read(), name="my-llama")


def test_only_learned_positions_limit_the_sequence():
    assert read().seq_len == 8192
    assert read_architecture("llama3-8b", 20_000).seq_len == 20_000
    assert read_architecture("GPT2", 128).seq_len == 128
    for name, length, cause in [
        ("gpt2", 1025, "1024 positions"),
        ("gpt2", 0, "seq_len is 0.*equal to 1"),
        ("gpt2", 2.5, "whole number"),
        ("resnet50", 8, "images"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_architecture(name, length)


def test_a_null_differs_from_a_missing_key_as_in_transformers():
    assert read(model_type="mistral").sliding_window == 4096
    assert read(model_type="mistral", sliding_window=None).sliding_window is None
    assert read(model_type="qwen2", num_key_value_heads=None).key_value_heads == 8
    assert read(head_dim=None).head_dim == 8


def test_gpt2_takes_the_other_families_keys_and_lets_them_win():
    model = read(model_type="gpt2", n_layer=12, n_inner=None, max_position_embeddings=32)
    assert (model.layers, model.hidden, model.heads, model.intermediate, model.positions) == (3, 64, 8, 256, 32)


def test_both_layouts_of_rope_settings_agree():
    old = read(rope_theta=5e5, rope_scaling=LLAMA3_ROPE)
    assert old == read(rope_parameters=LLAMA3_ROPE | {"rope_theta": 5e5})
    assert (old.rope_theta, old.rope_llama3.factor) == (5e5, 8)


def test_qwen2_windows_only_the_layers_that_the_config_names():
    qwen = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16}
    assert read(**qwen, max_window_layers=2).full_attention_layers == (0, 1)
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    assert read(**qwen, layer_types=kinds).full_attention_layers == (1,)


def test_a_nested_text_config_is_the_model_and_takes_what_it_lacks_from_the_outer_one():
    inner = {key: value for key, value in LLAMA.items() if key != "torch_dtype"} | {"model_type": "qwen3_vl_moe_text"}
    outer = {"model_type": "qwen3_vl_moe", "dtype": "float16", "tie_word_embeddings": True, "hidden_size": 7}
    model = read_architecture(outer | {"text_config": inner, "vision_config": {"depth": 27}})
    assert (model.family, model.hidden, model.dtype, model.tied) == ("qwen3_moe", 64, "float16", True)
    assert model.router_normalises


def test_transformers_private_keys_are_no_slips():
    assert read(model_type="gemma3_text", num_hidden_layers=6, _sliding_window_pattern=6).full_attention_layers == (5,)


def test_multi_token_prediction_is_built_only_when_megatrons_key_asks():
    assert read(model_type="deepseek_v3", num_nextn_predict_layers=1).mtp_layers == 0
    assert read(model_type="deepseek_v3", mtp_num_layers=1).mtp_layers == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba'.*bert, gpt2, llama"),
        ({"model_type": None}, "no model_type"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.*less than or equal to 1024"),
        ({"vocab_size": -5}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_attention_heads": 6}, "does not divide hidden_size"),
        ({"num_key_value_heads": 3}, "does not divide num_attention_heads"),
        ({"head_dim": 7}, "even head_dim"),
        ({"tie_word_embedding": True}, "Did you mean 'tie_word_embeddings'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "llama rotates whole heads"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"text_config": [1]}, "text_config"),
        ({"text_config": {"model_type": "mamba"}}, "'mamba'"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "list 4"),
        ({"model_type": "gemma2", "layer_types": ["full_attention"]}, "all 3 layers"),
        ({"model_type": "gemma3", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "deepseek_v3", "n_routed_experts": 20}, "n_group .8. must divide"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "vit", "patch_size": 300}, "patch_size"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"model_type": "gpt2", "attn_pdrop": 0}, "resid_pdrop.*attn_pdrop"),
    ],
)
def test_what_cannot_be_built_faithfully_is_refused_by_name(settings, cause):
    with pytest.raises(InputError, match=cause):
        read(**settings)


def test_a_misspelt_preset_and_a_folder_without_a_config_are_explained(tmp_path):
    with pytest.raises(InputError, match="Did you mean llama3-8b"):
        read_architecture("llama-3-8b")
    with pytest.raises(InputError, match=r"has no config\.json"):
        read_architecture(tmp_path)


SMALL = {"model_type": "llama", "vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 16}
SMALL |= {"num_attention_heads": 4, "intermediate_size": 32}


@pytest.mark.parametrize("typed", ["rope_thata", "rope_tehta", "rope_thet", "rope_thetas"])
def test_a_slip_in_an_optional_key_is_not_ignored(typed):
    with pytest.raises(InputError, match="Did you mean 'rope_theta'"):
        read_architecture(SMALL | {typed: 500000})


def test_a_folder_of_the_hub_cache_stands_for_its_config(tmp_path):
    for revision in ("a1", "b2"):
        (tmp_path / "snapshots" / revision).mkdir(parents=True)
    (tmp_path / "snapshots/a1/config.json").write_text(json.dumps({key.upper(): SMALL[key] for key in SMALL}))
    assert read_architecture(tmp_path).hidden == 16
    (tmp_path / "snapshots/b2/config.json").write_text(json.dumps(SMALL))
    with pytest.raises(InputError, match="several configs"):
        read_architecture(tmp_path)
