"""Where each of a model's weights lies among the tensors that Transformers saves.

keras-hub's converters know this for some families, but each fills a whole backbone of its own at once, where a weight
here is read only when its shards are made.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from whale.inputs.architecture import Architecture


class Place(NamedTuple):
    """A published module, by its name in the family's model with its head."""

    module: str
    rows: np.ndarray | None = None  # where several of our layers are fused in it, the outputs that are this one's
    width: int = 0  # and how many it has in all


_BERT = {
    "token_embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "segment_embedding": "embeddings.token_type_embeddings",
    "embeddings_layer_norm": "embeddings.LayerNorm",
    "block": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "self_attention_layer_norm": "attention.output.LayerNorm",
    "feedforward_intermediate_dense": "intermediate.dense",
    "feedforward_output_dense": "output.dense",
    "feedforward_layer_norm": "output.LayerNorm",
}
_LLAMA = {
    "body": "model",
    "token_embedding": "embed_tokens",
    "sequence_output_layernorm": "norm",
    "head": "/lm_head",
    "block": "layers",
    "self_attention": "self_attn",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.o_proj",
    "query_layernorm": "self_attn.q_norm",
    "key_layernorm": "self_attn.k_norm",
    "self_attention_layernorm": "input_layernorm",
    "feedforward_layernorm": "post_attention_layernorm",
    "self_attention_output_layernorm": "post_attention_layernorm",
    "feedforward_output_layernorm": "post_feedforward_layernorm",
    "feedforward_gate_dense": "mlp.gate_proj",
    "feedforward_intermediate_dense": "mlp.up_proj",
    "feedforward_output_dense": "mlp.down_proj",
    "router": "mlp.gate",
    "sparse_feedforward_gate_dense": "mlp.gate",
    "experts": "mlp.experts",
}
_GEMMA = _LLAMA | {"feedforward_layernorm": "pre_feedforward_layernorm"}
_DEEPSEEK = _LLAMA | {
    "query_latent": "self_attn.q_a_proj",
    "query_layernorm": "self_attn.q_a_layernorm",
    "key_value_latent": "self_attn.kv_a_proj_with_mqa",
    "key_value_layernorm": "self_attn.kv_a_layernorm",
    "key_value": "self_attn.kv_b_proj",
}
_QKV = ("query", "key", "value")
_GATED = ("feedforward_gate_dense", "feedforward_intermediate_dense")

# By the name of our layer. A module lies in its block, or else in the body, or with a slash in front beside the body.
_MODULES: dict[str, dict[str, str]] = {
    "bert": {
        **_BERT,
        "body": "bert",
        "mlm_dense": "/cls.predictions.transform.dense",
        "mlm_layer_norm": "/cls.predictions.transform.LayerNorm",
        "mlm_bias": "/cls.predictions",
        "head": "/cls.predictions.decoder",
    },
    "roberta": {
        **_BERT,
        "body": "roberta",
        "mlm_dense": "/lm_head.dense",
        "mlm_layer_norm": "/lm_head.layer_norm",
        "mlm_bias": "/lm_head",
        "head": "/lm_head.decoder",
    },
    "vit": {
        **_BERT,
        **{name: f"attention.attention.{name}" for name in _QKV},
        "body": "vit",
        "class_token": "embeddings",
        "patch_embedding": "embeddings.patch_embeddings.projection",
        "position_embedding": "embeddings",
        "self_attention_layer_norm": "layernorm_before",
        "feedforward_layer_norm": "layernorm_after",
        "layer_norm": "layernorm",
        "classifier": "/classifier",
    },
    "gpt2": {
        **dict.fromkeys(_QKV, "attn.c_attn"),
        "body": "transformer",
        "token_embedding": "wte",
        "position_embedding": "wpe",
        "layer_norm": "ln_f",
        "head": "/lm_head",
        "block": "h",
        "attention_output": "attn.c_proj",
        "self_attention_layer_norm": "ln_1",
        "feedforward_layer_norm": "ln_2",
        "feedforward_intermediate_dense": "mlp.c_fc",
        "feedforward_output_dense": "mlp.c_proj",
    },
    "gpt_neox": {
        **_LLAMA,
        **dict.fromkeys(_QKV, "attention.query_key_value"),
        "body": "gpt_neox",
        "token_embedding": "embed_in",
        "sequence_output_layernorm": "final_layer_norm",
        "attention_output": "attention.dense",
        "feedforward_intermediate_dense": "mlp.dense_h_to_4h",
        "feedforward_output_dense": "mlp.dense_4h_to_h",
    },
    "phi3": _LLAMA | dict.fromkeys(_QKV, "self_attn.qkv_proj") | dict.fromkeys(_GATED, "mlp.gate_up_proj"),
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
}
# What some families and older files call by another name.
_SYNONYMS = {
    r"\.(block_sparse_moe|feed_forward)\.": ".mlp.",
    r"\.mlp\.router\.": ".mlp.gate.",
    r"\.shared_expert\.": ".shared_experts.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^embed_out\.": "lm_head.",
}


def place_of(spec: Architecture, path: str) -> Place | None:
    """The module of the weight with this path, if Transformers has one."""
    *scopes, layer, weight = path.split("/")
    modules = _MODULES.get(spec.family, _LLAMA)
    module = modules.get("head" if weight == "reverse_embeddings" else layer)
    if module is None or path.startswith("mtp_"):
        return None
    if module.startswith("/"):
        return Place(module[1:])
    if layer == "query" and spec.query_rank:
        module = "self_attn.q_b_proj"
    if "shared" in scopes:
        module = module.replace("mlp.", "mlp.shared_experts.")
    if block := re.search(r"transformer_layer_(\d+)/", path):
        module = f"{modules['block']}.{block[1]}.{module}"
    fused = _fused_outputs(spec, layer)
    return Place(f"{modules['body']}.{module}", fused.get(layer), sum(map(len, fused.values())))


def _fused_outputs(spec: Architecture, layer: str) -> dict[str, np.ndarray]:
    """The outputs of each layer that is published in one module with this one."""
    if layer in _GATED and spec.family == "phi3":
        return dict(zip(_GATED, np.split(np.arange(2 * spec.intermediate), 2), strict=True))
    if layer not in _QKV or spec.family not in ("gpt2", "gpt_neox", "phi3"):
        return {}
    queries, keys = spec.heads * spec.head_dim, spec.key_value_heads * spec.head_dim
    outputs = np.arange(queries + 2 * keys)
    if spec.family == "gpt_neox":  # head by head
        return {name: outputs.reshape(spec.heads, 3, -1)[:, at].ravel() for at, name in enumerate(_QKV)}
    return dict(zip(_QKV, np.split(outputs, [queries, queries + keys]), strict=True))


def usual_names(spec: Architecture, names: list[str]) -> dict[str, str]:
    """Each tensor's name as `place_of` has it, with its name in the files.

    The files may hold the body alone, or the whole model inside a larger one that also reads images.
    """
    modules = _MODULES.get(spec.family, _LLAMA)
    anchor = "embeddings.cls_token" if spec.image else f"{modules['token_embedding']}.weight"
    prefix = min((name.removesuffix(anchor) for name in names if name.endswith(anchor)), key=len, default="")
    found = {}
    for name in names:
        usual = name
        for pattern, replacement in _SYNONYMS.items():
            usual = re.sub(pattern, replacement, usual)
        found[usual.removeprefix("language_model.")] = name
        if name.startswith(prefix):
            found[f"{modules['body']}.{usual.removeprefix(prefix)}"] = name
    return found
