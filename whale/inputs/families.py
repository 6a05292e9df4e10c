"""What each model_type's config means. Defaults are those of Transformers' config classes.

A setting that keras-hub's layers cannot express is refused by name: a model that is only similar would be planned
and trained without anyone noticing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from whale.errors import InputError
from whale.inputs.architecture import Architecture, Llama3Scaling
from whale.inputs.fields import Fields

MAX_POSITIONS = 2**24
# The families with a table of positions, and the key that sizes it.
LEARNED_POSITIONS = {"bert": "max_position_embeddings", "gpt2": "n_positions"}

_MAX_LAYERS = 1024
_MAX_WIDTH = 2**20
_OWN_MODEL = "or build the model yourself and give it as file.py:function."
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def read_config(config: Fields, name: str | None) -> Architecture:
    """The model that a config describes; the caller settles its sequence length."""
    known = ", ".join(_READERS)
    if "model_type" not in config:
        raise InputError(f"{config.where} has no model_type. Give a Hugging Face config.json of type {known}.")
    family = config.text("model_type").lower()
    if family not in _READERS:
        raise config.error("model_type", f"Whale does not know this type. Use one of {known}, {_OWN_MODEL}")
    for key in ("quantization_config", "pruned_heads"):
        if config.values.get(key):
            raise config.error(key, f"Whale trains whole, unquantised weights. Remove it, {_OWN_MODEL}")
    _require_flag(config, "add_cross_attention", False)
    base = Architecture(
        name=name or family,
        family=family,
        seq_len=None,
        classes=config.whole("vocab_size", least=2, most=2**24),
        tied=config.flag("tie_word_embeddings", family in LEARNED_POSITIONS),
        initializer_stddev=config.number("initializer_range", 0.02, least=1e-9, most=10),
    )
    return _READERS[family](config, base)


def _bert(config: Fields, base: Architecture) -> Architecture:
    _require_flag(config, "is_decoder", False)
    if config.text("position_embedding_type", "absolute") != "absolute":
        raise config.error("position_embedding_type", f"only 'absolute' can be built. Use that, {_OWN_MODEL}")
    dropout = _block_dropout(config, "hidden_dropout_prob", "attention_probs_dropout_prob")
    return replace(
        _sized(config, base, "num_hidden_layers", "hidden_size", "num_attention_heads"),
        intermediate=config.whole("intermediate_size", most=_MAX_WIDTH),
        positions=config.whole("max_position_embeddings", 512, most=MAX_POSITIONS),
        segments=config.whole("type_vocab_size", 2, most=_MAX_WIDTH),
        activation=_activation(config, "hidden_act", "gelu"),
        norm_epsilon=_epsilon(config, "layer_norm_eps", 1e-12),
        dropout=dropout,
        embedding_dropout=dropout,
    )


def _gpt2(config: Fields, base: Architecture) -> Architecture:
    def key(own: str, common: str) -> str:
        # Transformers also takes the other families' names, and lets them win.
        return common if common in config else own

    _require_flag(config, "scale_attn_weights", True)
    _require_flag(config, "scale_attn_by_inverse_layer_idx", False)
    keys = key("n_layer", "num_hidden_layers"), key("n_embd", "hidden_size"), key("n_head", "num_attention_heads")
    sized = _sized(config, base, *keys)
    return replace(
        sized,
        intermediate=config.whole("n_inner", 4 * sized.hidden, most=4 * _MAX_WIDTH),
        positions=config.whole(key("n_positions", "max_position_embeddings"), 1024, most=MAX_POSITIONS),
        activation=_activation(config, "activation_function", "gelu_new"),
        norm_epsilon=_epsilon(config, "layer_norm_epsilon", 1e-5),
        dropout=_block_dropout(config, "resid_pdrop", "attn_pdrop"),
        embedding_dropout=config.number("embd_pdrop", 0.1, most=0.99),
    )


def _llama(config: Fields, base: Architecture) -> Architecture:
    _require_flag(config, "attention_bias", False)
    _require_flag(config, "mlp_bias", False)
    model = _rotary(config, base, key_value_heads=None, positions=2048)
    if model.rope_llama3:
        _require_plain_heads(config, model, "together with llama3 rope scaling")
        _require_silu(config, model, "together with llama3 rope scaling")
    return model


def _mistral(config: Fields, base: Architecture) -> Architecture:
    model = _rotary(config, base, key_value_heads=8, positions=131072)
    return _windowed(config, model, default=4096, first_layer=0)


def _qwen2(config: Fields, base: Architecture) -> Architecture:
    model = _rotary(config, base, key_value_heads=32, positions=32768)
    _require_plain_heads(config, model, "for qwen2")
    if not config.flag("use_sliding_window", False):
        return model
    first_layer = config.whole("max_window_layers", 28, least=0, most=_MAX_LAYERS)
    return _windowed(config, model, default=4096, first_layer=first_layer)


def _mixtral(config: Fields, base: Architecture) -> Architecture:
    model = _rotary(config, base, key_value_heads=8, positions=131072, epsilon=1e-5, theta=1e6)
    _require_plain_heads(config, model, "for mixtral")
    _require_number(config, "router_jitter_noise", 0)
    _require_silu(config, model, "for mixtral")
    experts = config.whole("num_local_experts", 8, most=4096)
    # Transformers adds the balancing loss only when the router's logits are asked for.
    balanced = config.flag("output_router_logits", False)
    return replace(
        _windowed(config, model, default=None, first_layer=0),
        experts=experts,
        experts_per_token=config.whole("num_experts_per_tok", 2, most=experts),
        router_loss_weight=config.number("router_aux_loss_coef", 0.001) if balanced else 0.0,
    )


_READERS: dict[str, Callable[[Fields, Architecture], Architecture]] = {
    "bert": _bert,
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "mixtral": _mixtral,
}


def _sized(config: Fields, base: Architecture, layers_key: str, hidden_key: str, heads_key: str) -> Architecture:
    hidden = config.whole(hidden_key, most=_MAX_WIDTH)
    heads = config.whole(heads_key, most=4096)
    if base.family not in LEARNED_POSITIONS and config.get("head_dim", "") != "":
        head_dim = config.whole("head_dim", most=_MAX_WIDTH)
    elif hidden % heads:
        raise config.error(heads_key, f"it does not divide {hidden_key} ({hidden}). Choose a divisor.")
    else:
        head_dim = hidden // heads
    layers = config.whole(layers_key, most=_MAX_LAYERS)
    return replace(base, layers=layers, hidden=hidden, heads=heads, key_value_heads=heads, head_dim=head_dim)


def _rotary(
    config: Fields,
    base: Architecture,
    *,
    key_value_heads: int | None,
    positions: int,
    epsilon: float = 1e-6,
    theta: float = 1e4,
) -> Architecture:
    # keras-hub would drop the attention's output, where the config means its probabilities.
    _require_number(config, "attention_dropout", 0)
    _require_number(config, "partial_rotary_factor", 1)
    model = _sized(config, base, "num_hidden_layers", "hidden_size", "num_attention_heads")
    if model.head_dim % 2:
        raise InputError(f"{config.where}: rotary positions need an even head_dim, not {model.head_dim}. Change it.")
    # An explicit null means one for each query head, whatever the family's default.
    default = model.heads if "num_key_value_heads" in config.values else key_value_heads or model.heads
    key_value_heads = config.whole("num_key_value_heads", default, most=4096)
    if model.heads % key_value_heads:
        raise InputError(
            f"{config.where}: num_key_value_heads ({key_value_heads}) does not divide num_attention_heads "
            f"({model.heads}). Set it to a divisor."
        )
    model = replace(
        model,
        key_value_heads=key_value_heads,
        intermediate=config.whole("intermediate_size", most=_MAX_WIDTH),
        positions=config.whole("max_position_embeddings", positions, most=MAX_POSITIONS),
        activation=_activation(config, "hidden_act", "silu"),
        norm_epsilon=_epsilon(config, "rms_norm_eps", epsilon),
    )
    return _with_rope(config, model, config.number("rope_theta", theta, least=1))


def _with_rope(config: Fields, model: Architecture, theta: float) -> Architecture:
    # Transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    key = "rope_scaling" if "rope_scaling" in config else "rope_parameters"
    rope = Fields(config.get(key, {}), f"{config.where}: {key}")
    _require_number(rope, "partial_rotary_factor", 1)
    model = replace(model, rope_theta=rope.number("rope_theta", theta, least=1))
    kind = rope.text("rope_type", rope.text("type", "default")).lower()
    if kind == "default":
        return model
    if kind == "linear":
        return replace(model, rope_linear_factor=rope.number("factor", least=1))
    if kind == "llama3" and model.family == "llama":
        low = rope.number("low_freq_factor", least=1e-3)
        scaling = Llama3Scaling(
            factor=rope.number("factor", least=1),
            low_freq_factor=low,
            high_freq_factor=rope.number("high_freq_factor", least=low + 1e-3),
            original_positions=rope.whole("original_max_position_embeddings", most=MAX_POSITIONS),
        )
        return replace(model, rope_llama3=scaling)
    raise InputError(
        f"{rope.where} of type {kind!r} cannot be built for {model.family}. "
        f"Remove it, which changes no parameter count or cost, {_OWN_MODEL}"
    )


def _windowed(config: Fields, model: Architecture, *, default: int | None, first_layer: int) -> Architecture:
    # An explicit null turns the window off, whatever the family's default.
    if "sliding_window" not in config and ("sliding_window" in config.values or default is None):
        return model
    kinds = config.get("layer_types", [])
    if not kinds:
        full = tuple(range(min(first_layer, model.layers)))
    elif isinstance(kinds, list) and kinds.count("full_attention") + kinds.count("sliding_attention") == model.layers:
        full = tuple(index for index, kind in enumerate(kinds) if kind == "full_attention")
    else:
        raise config.error("layer_types", f"list full_attention or sliding_attention for all {model.layers} layers.")
    window = config.whole("sliding_window", default, most=MAX_POSITIONS)
    return replace(model, sliding_window=window, full_attention_layers=full)


def _activation(config: Fields, key: str, default: str) -> str:
    name = config.text(key, default).lower()
    if name not in _ACTIVATIONS:
        raise config.error(key, f"Whale does not know it. Use one of {', '.join(_ACTIVATIONS)}, {_OWN_MODEL}")
    return _ACTIVATIONS[name]


def _epsilon(config: Fields, key: str, default: float) -> float:
    return config.number(key, default, least=1e-30, most=1)


def _block_dropout(config: Fields, residual_key: str, attention_key: str) -> float:
    residual, attention = (config.number(key, 0.1, most=0.99) for key in (residual_key, attention_key))
    if residual != attention:
        raise InputError(
            f"{config.where}: {residual_key} ({residual:g}) and {attention_key} ({attention:g}) differ, but "
            f"keras-hub's block has one dropout rate. Set both to the same value, {_OWN_MODEL}"
        )
    return residual


def _require_flag(config: Fields, key: str, value: bool) -> None:
    if config.flag(key, value) != value:
        raise config.error(key, f"keras-hub's layers cannot build this. Set it to {str(value).lower()}, {_OWN_MODEL}")


def _require_number(config: Fields, key: str, value: float) -> None:
    if config.number(key, value) != value:
        raise config.error(key, f"keras-hub's layers cannot build this. Set it to {value}, {_OWN_MODEL}")


def _require_plain_heads(config: Fields, model: Architecture, when: str) -> None:
    if model.head_dim * model.heads != model.hidden:
        raise config.error(
            "head_dim", f"keras-hub only builds hidden_size / num_attention_heads {when}. Use that, {_OWN_MODEL}"
        )


def _require_silu(config: Fields, model: Architecture, when: str) -> None:
    if model.activation != "silu":
        raise config.error("hidden_act", f"keras-hub only builds silu {when}. Use that, {_OWN_MODEL}")
