"""Between torchtitan's arguments of a model, as version 0.2.2 names them, and a config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple
from math import log, sqrt
from typing import Any

from whale.inputs.architecture import Architecture
from whale.inputs.configs import read_architecture

Arguments = dict[str, Any]

# torchtitan's name for each family.
NAMES = {"llama": "llama3", "mistral": "llama3", "qwen3": "qwen3", "qwen3_moe": "qwen3", "llama4": "llama4"}
NAMES |= {"deepseek_v2": "deepseek_v3", "deepseek_v3": "deepseek_v3", "gpt_oss": "gpt_oss"}

_DEFAULTS: dict[str, Arguments] = {
    "llama3": {"vocab_size": 128256, "multiple_of": 256},
    "llama4": {"vocab_size": 202048, "interleave_moe_layer_step": 2, "num_shared_experts": 1, "top_k": 1},
    "qwen3": {"vocab_size": 151936, "head_dim": 128, "top_k": 8},
    "deepseek_v3": {"vocab_size": 102400, "kv_lora_rank": 512, "q_lora_rank": 1536, "n_dense_layers": 1},
    "gpt_oss": {"vocab_size": 201088, "head_dim": 64, "top_k": 4, "moe_inter_dim": 2880, "sliding_window_size": 128},
}


def _shape(dim: int, layers: int, heads: int, kv_heads: int = 8, **others: Any) -> Arguments:
    return {"dim": dim, "n_layers": layers, "n_heads": heads, "n_kv_heads": kv_heads, **others}


_DEEPSEEK_V2: Arguments = {"num_shared_experts": 2, "top_k": 6, "score_func": "softmax"}
_DEEPSEEK_V3: Arguments = {
    "num_shared_experts": 1,
    "top_k": 8,
    "score_func": "sigmoid",
    "n_dense_layers": 3,
    "vocab_size": 129280,
}
_LLAMA4 = _shape(5120, 48, 40, ffn_dim_multiplier=1.2, multiple_of=2048)
# The published models that torchtitan has built in.
FLAVORS: dict[str, dict[str, Arguments]] = {
    "llama3": {
        "8B": _shape(4096, 32, 32, ffn_dim_multiplier=1.3, multiple_of=1024),
        "70B": _shape(8192, 80, 64, ffn_dim_multiplier=1.3, multiple_of=4096),
        "405B": _shape(16384, 126, 128, ffn_dim_multiplier=1.2, multiple_of=4096),
    },
    "llama4": {
        "17bx16e_irope": _LLAMA4 | {"num_experts": 16, "interleave_moe_layer_step": 1},
        "17bx128e_irope": _LLAMA4 | {"num_experts": 128},
    },
    "qwen3": {
        "0.6B": _shape(1024, 28, 16, hidden_dim=3072, enable_weight_tying=True),
        "1.7B": _shape(2048, 28, 16, hidden_dim=6144, enable_weight_tying=True),
        "4B": _shape(2560, 36, 32, hidden_dim=9728, enable_weight_tying=True),
        "8B": _shape(4096, 36, 32, hidden_dim=12288),
        "14B": _shape(5120, 40, 40, hidden_dim=17408),
        "32B": _shape(5120, 64, 64, hidden_dim=25600),
        "30B-A3B": _shape(2048, 48, 32, 4, hidden_dim=6144, moe_enabled=True, moe_inter_dim=768, num_experts=128),
        "235B-A22B": _shape(4096, 94, 64, 4, hidden_dim=12288, moe_enabled=True, moe_inter_dim=1536, num_experts=128),
    },
    "deepseek_v3": {
        "16B": _shape(2048, 27, 16, inter_dim=10944, moe_inter_dim=1408, num_experts=64, q_lora_rank=0, **_DEEPSEEK_V2),
        "236B": _shape(5120, 60, 128, inter_dim=12288, moe_inter_dim=1536, num_experts=160, **_DEEPSEEK_V2),
        "671B": _shape(7168, 61, 128, inter_dim=18432, moe_inter_dim=2048, num_experts=256, **_DEEPSEEK_V3),
    },
    "gpt_oss": {"20b": _shape(2880, 24, 64, num_experts=32), "120b": _shape(2880, 36, 64, num_experts=128)},
}


def config_of(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a model's cost. `arguments` include those of `moe_args`. A KeyError names a missing one."""
    given = _DEFAULTS[name] | dict(arguments)
    config = {
        "vocab_size": given["vocab_size"],
        "hidden_size": given["dim"],
        "num_hidden_layers": given["n_layers"],
        "num_attention_heads": given["n_heads"],
        "num_key_value_heads": given.get("n_kv_heads") or given["n_heads"],
        "tie_word_embeddings": bool(given.get("enable_weight_tying")),
    }
    if name == "llama3":
        return config | {"model_type": "llama", "intermediate_size": _llama_width(given)}
    if name == "qwen3":
        config |= {"model_type": "qwen3", "head_dim": given["head_dim"], "intermediate_size": given["hidden_dim"]}
        if not given.get("moe_enabled"):
            return config
    config |= {"num_experts": given["num_experts"], "num_experts_per_tok": given["top_k"]}
    if name == "qwen3":
        config["norm_topk_prob"] = given.get("route_norm", True)
        return config | {"model_type": "qwen3_moe", "moe_intermediate_size": given["moe_inter_dim"]}
    if name == "gpt_oss":
        config |= {"head_dim": given["head_dim"], "sliding_window": given["sliding_window_size"]}
        return config | {"model_type": "gpt_oss", "intermediate_size": given["moe_inter_dim"]}
    if name == "llama4":
        return config | {
            "model_type": "llama4",
            "head_dim": given["dim"] // given["n_heads"],
            "intermediate_size_mlp": _llama_width(given),
            "intermediate_size": _llama_width(given, given["top_k"] + given["num_shared_experts"]),
            "interleave_moe_layer_step": given["interleave_moe_layer_step"],
        }
    same = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return config | {
        "model_type": "deepseek_v3" if given["score_func"] == "sigmoid" else "deepseek_v2",
        "intermediate_size": given["inter_dim"],
        "moe_intermediate_size": given["moe_inter_dim"],
        "n_shared_experts": given["num_shared_experts"],
        "first_k_dense_replace": given["n_dense_layers"],
        "q_lora_rank": given["q_lora_rank"] or None,
        "n_group": given.get("num_expert_groups") or 1,
        "topk_group": given.get("num_limited_groups") or 1,
        **{key: given[key] for key in same if key in given},
    }


def _llama_width(given: Mapping[str, Any], sharers: int = 1) -> int:
    width = int(int((given.get("ffn_dim_multiplier") or 1) * int(8 * given["dim"] / 3)) / sharers)
    return int(width + -width % given["multiple_of"])


def flavor_of(model: Architecture) -> str | None:
    """The built-in flavor with this model's weights, if there is one."""
    name = NAMES[model.family]
    shapes = {flavor: _weights(read_architecture(config_of(name, given))) for flavor, given in FLAVORS[name].items()}
    return next((flavor for flavor, shape in shapes.items() if shape == _weights(model)), None)


def _weights(model: Architecture) -> tuple[object, ...]:
    names = "layers hidden heads key_value_heads head_dim classes tied activation qkv_bias feedforward_bias experts"
    names += " experts_per_token expert_intermediate shared_intermediate dense_layers query_rank key_value_rank"
    dense_width = model.intermediate if model.dense_layers or not model.experts else 0
    return dense_width, model.sliding_window, *(getattr(model, name) for name in names.split())


def arguments_of(model: Architecture) -> Arguments:
    """For a flavor of llama3, qwen3 or deepseek_v3 that is this model."""
    name = NAMES[model.family]
    found: Arguments = {"dim": model.hidden, "n_layers": model.layers, "n_heads": model.heads}
    found |= {"vocab_size": model.classes, **constants_of(model)}
    if name == "llama3":
        # Its width has no argument. A smaller one is rounded up to a multiple, so the multiple is the width.
        width = {"multiple_of": model.intermediate, "ffn_dim_multiplier": model.intermediate / model.hidden / 4}
        return found | width | {"n_kv_heads": model.key_value_heads}
    if model.experts:
        found["moe_inter_dim"] = model.expert_intermediate
    if name == "qwen3":
        found |= {"n_kv_heads": model.key_value_heads, "head_dim": model.head_dim, "hidden_dim": model.intermediate}
        return found | {"enable_weight_tying": model.tied, "moe_enabled": model.experts > 0}
    found |= {"inter_dim": model.intermediate, "n_dense_layers": len(model.dense_layers)}
    found |= {"q_lora_rank": model.query_rank, "kv_lora_rank": model.key_value_rank, "v_head_dim": model.value_dim}
    return found | {"qk_nope_head_dim": model.head_dim - model.rope_dim, "qk_rope_head_dim": model.rope_dim}


def constants_of(model: Architecture) -> Arguments:
    """The arguments in which models with the same shapes can differ."""
    name, yarn = NAMES[model.family], model.rope_yarn
    found: Arguments = {"norm_eps": model.norm_epsilon, "rope_theta": model.rope_theta}
    if name in ("llama3", "llama4"):
        keys = ("scaling_factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        scaling = astuple(model.rope_llama3) if model.rope_llama3 else (1.0, 1.0, 4.0)
        found["rope_scaling_args"] = dict(zip(keys, scaling, strict=False))
    if name == "llama4":
        unrotated = model.unrotated_layers
        found["every_n_layers_nope"] = (*unrotated, model.layers)[1] if unrotated else None
        found["fixed_attn_block_size"] = model.attention_chunk or model.positions
    elif name == "gpt_oss":
        found |= {"swiglu_limit": model.gate_limit, "rope_factor": yarn.factor if yarn else 1}
        if yarn:
            found |= {"original_seq_len": yarn.original_positions, "ntk_alpha": yarn.beta_slow}
            found["ntk_beta"] = yarn.beta_fast
    elif model.experts:
        found["moe_args"] = _routing(model)
    return found | _latent_stretch(model) if name == "deepseek_v3" else found


def _routing(model: Architecture) -> Arguments:
    groups = {"num_expert_groups": model.expert_groups, "num_limited_groups": model.groups_per_token}
    return {
        "num_experts": model.experts,
        "num_shared_experts": model.shared_intermediate // model.expert_intermediate,
        "top_k": model.experts_per_token,
        "score_func": model.router_scores,
        "route_norm": model.router_normalises,
        "route_scale": model.router_scale,
        "score_before_experts": False,
        **(groups if model.expert_groups > 1 else {}),
    }


def _latent_stretch(model: Architecture) -> Arguments:
    """torchtitan stretches only sequences over `original_seq_len`, and the config all of them.

    So that length is given as 1, with the betas for one position.
    """
    yarn = model.rope_yarn
    if not (yarn and model.score_scale and yarn.factor > 1):
        return {"rope_factor": 1}
    weight = (sqrt(model.score_scale * sqrt(model.head_dim)) - 1) / (0.1 * log(yarn.factor))
    betas = {"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
    turns = {key: beta / yarn.original_positions for key, beta in betas.items()}
    return {"rope_factor": yarn.factor, "mscale": round(weight, 6), "original_seq_len": 1, **turns}
