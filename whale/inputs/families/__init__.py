"""What each model_type's config means. Defaults are those of Transformers' config classes.

A setting that Whale cannot build is refused by name: a model that is only similar would be planned and trained without
anyone noticing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Name, OpenDocument
from whale.inputs.families import classic, rotary, routed
from whale.inputs.families.base import OWN_MODEL, Family
from whale.ir.records import naming, plain_keys

# The families with a table of positions, and the key that sizes it.
LEARNED_POSITIONS = {"bert": "max_position_embeddings", "roberta": "max_position_embeddings", "gpt2": "n_positions"}

_FAMILIES: dict[str, type[Family]] = {
    "bert": classic.Bert,
    "gpt2": classic.Gpt2,
    "llama": rotary.Llama,
    "mistral": rotary.Mistral,
    "qwen2": rotary.Qwen2,
    "qwen3": rotary.Qwen3,
    "gemma2": rotary.Gemma2,
    "gemma3": rotary.Gemma3,
    "phi3": rotary.Phi3,
    "olmo2": rotary.Olmo2,
    "gpt_neox": rotary.GptNeoX,
    "nemotron": rotary.Nemotron,
    "mixtral": routed.Mixtral,
    "qwen3_moe": routed.Qwen3Moe,
    "deepseek_v2": routed.DeepseekV2,
    "deepseek_v3": routed.DeepseekV3,
    "gpt_oss": routed.GptOss,
    "llama4": routed.Llama4,
    "roberta": classic.Roberta,
    "vit": classic.Vit,
}
# Types that are another's model, each with the defaults in which it differs. For text, M-RoPE is plain rotation.
_VARIANTS: dict[str, tuple[str, dict[str, object]]] = {
    "kimi_k2": ("deepseek_v3", {}),
    "qwen2_vl": ("qwen2", {"rope_theta": 1e6}),
    "qwen2_5_vl": ("qwen2", {"rope_theta": 1e6}),
    "qwen3_vl": ("qwen3", {"rope_theta": 5e5}),
    "qwen3_vl_moe": ("qwen3_moe", {"rope_theta": 5e5, "norm_topk_prob": True}),
}
_OUTER_KEYS = ("model_type", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config")


class _Header(OpenDocument):
    model_type: Name = ""
    whale_name: Name | None = None  # for content, which has no file to be named after


def read_config(content: object, where: str, name: str | None) -> Architecture:
    """The model that a config describes; the caller settles its sequence length."""
    known = ", ".join(_FAMILIES)
    with naming(where):
        name = _Header.model_validate(content).whale_name or name
        assert isinstance(content, Mapping)
        values = _language_model(plain_keys(content))
        given = _Header.model_validate(values).model_type.lower()
        if not given:
            raise InputError(f"it has no model_type. Give a Hugging Face config.json of type {known}.")
        family = given.removesuffix("_text")
        family, defaults = _VARIANTS.get(family, (family, {}))
        if family not in _FAMILIES:
            raise InputError(f"model_type is {given!r}, which Whale does not know. Use one of {known}, {OWN_MODEL}")
        config = _FAMILIES[family].model_validate(defaults | values)
        shared = {field.name: vars(config)[field.name] for field in fields(Architecture) if field.name in vars(config)}
        return config.completed(Architecture(name or family, family, seq_len=None, **config.fixed, **shared))


def _language_model(values: dict[str, object]) -> dict[str, object]:
    """Of a model that also reads images or sound, Whale builds the language model."""
    inner = values.get("text_config")
    if inner is None:
        return values
    if not isinstance(inner, Mapping):
        raise InputError("text_config must hold keys with values. Write it as a mapping.")
    own = plain_keys(inner)
    return own | {key: values[key] for key in _OUTER_KEYS if key in values and own.get(key) is None}
