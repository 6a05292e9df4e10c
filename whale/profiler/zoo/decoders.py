"""The decoders with rotary positions. A model takes keras-hub's blocks if they can express its config."""

from __future__ import annotations

from typing import Any

import keras

from whale.inputs.architecture import Architecture, Llama3Scaling
from whale.profiler.zoo.blocks import DecoderBlock, LookaheadLoss
from whale.profiler.zoo.feedforward import balancing_weight
from whale.profiler.zoo.parts import block_name, hub_block_arguments, initializer, norm, token_embedding


def decoder(spec: Architecture, inputs: dict[str, Any]) -> Any:
    on_hub = _hub_can_build(spec)
    if on_hub and spec.rope_llama3:
        return _scaled_llama(spec, spec.rope_llama3, inputs)
    embedding = token_embedding(spec)
    x = _embedded(spec, embedding, inputs["token_ids"], "embeddings")
    for index in range(spec.layers):
        block = _hub_block(spec, index) if on_hub else DecoderBlock.of(spec, index, block_name(index))
        x = block(x, decoder_padding_mask=inputs.get("padding_mask"))
        if on_hub and spec.experts:
            _adjust_router(block._sparse_moe_block, spec)
    logits = embedding(norm(spec, "sequence_output_layernorm")(x), reverse=True)
    for depth in range(1, spec.mtp_layers + 1):
        x = _one_token_further(spec, depth, embedding, x, inputs)
        further = embedding(norm(spec, f"mtp_{depth}_output_layernorm")(x), reverse=True)
        loss = LookaheadLoss(depth + 1, spec.mtp_loss_weight / spec.mtp_layers, name=f"mtp_{depth}_loss")
        logits = loss(logits, further, inputs["token_ids"], inputs.get("padding_mask"))
    return logits


def _embedded(spec: Architecture, embedding: keras.Layer, token_ids: Any, name: str) -> Any:
    x = embedding(token_ids)
    if spec.embedding_scale != 1:
        x = keras.layers.Rescaling(spec.embedding_scale, name=f"{name}_scale")(x)
    if spec.embedding_dropout:
        x = keras.layers.Dropout(spec.embedding_dropout, name=f"{name}_dropout")(x)
    return x


def _one_token_further(spec: Architecture, depth: int, embedding: keras.Layer, x: Any, inputs: dict[str, Any]) -> Any:
    """A module of DeepSeek-V3's multi-token prediction: one more block, which also sees the token `depth` ahead."""
    name = f"mtp_{depth}"
    ahead = _embedded(spec, embedding, keras.ops.roll(inputs["token_ids"], -depth, axis=1), f"{name}_embeddings")
    both = [norm(spec, f"{name}_embeddings_layernorm")(ahead), norm(spec, f"{name}_hidden_layernorm")(x)]
    x = keras.layers.Concatenate(name=f"{name}_concatenate")(both)
    x = keras.layers.Dense(spec.hidden, use_bias=False, kernel_initializer=initializer(spec), name=f"{name}_dense")(x)
    return DecoderBlock.of(spec, spec.layers - 1, f"{name}_block")(x, decoder_padding_mask=inputs.get("padding_mask"))


def _hub_can_build(spec: Architecture) -> bool:
    """Its blocks for the other families are not exact: Qwen3's, for one, fixes the epsilon of its heads' norms."""
    if spec.family not in ("llama", "mistral", "qwen2", "mixtral", "phi3") or spec.activation == "relu2":
        return False
    if spec.output_bias or spec.feedforward_bias or spec.dropout or spec.attention_dropout:
        return False
    if spec.rope_yarn or spec.rope_long or spec.rope_dim != spec.head_dim:
        return False
    has_plain_heads = spec.head_dim * spec.heads == spec.hidden
    if scaling := spec.rope_llama3:
        has_ramp = scaling.high_freq_factor >= scaling.low_freq_factor + 1e-3
        is_plain_llama = spec.family == "llama" and has_plain_heads and spec.activation == "silu"
        return is_plain_llama and has_ramp and not spec.mtp_layers
    if spec.family == "mixtral":
        return has_plain_heads and spec.activation == "silu"
    return has_plain_heads or spec.family != "qwen2"


def _adjust_router(mixture: keras.Layer, spec: Architecture) -> None:
    # keras-hub's balancing loss mixes float32 with the router's output, and fails to trace when that has 16 bits.
    mixture._sparse_feedforward_gate_dense.dtype_policy = "float32"
    if not spec.router_loss_weight:
        # Even at weight zero that loss couples the samples of a batch, which forbids micro-batches.
        mixture.add_loss = lambda loss: None


def _scaled_llama(spec: Architecture, scaling: Llama3Scaling, inputs: dict[str, Any]) -> Any:
    """Only Llama's own block has this rope scaling, and it can be saved only inside its own model."""
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    backbone = LlamaBackbone(
        vocabulary_size=spec.classes,
        num_layers=spec.layers,
        num_query_heads=spec.heads,
        num_key_value_heads=spec.key_value_heads,
        hidden_dim=spec.hidden,
        intermediate_dim=spec.intermediate,
        rope_max_wavelength=spec.rope_theta,
        rope_frequency_adjustment_factor=scaling.factor,
        rope_low_freq_factor=scaling.low_freq_factor,
        rope_high_freq_factor=scaling.high_freq_factor,
        rope_pretraining_sequence_length=scaling.original_positions,
        layer_norm_epsilon=spec.norm_epsilon,
        tie_word_embeddings=spec.tied,
    )
    backbone.token_embedding.reverse_dtype = backbone.compute_dtype
    mask = inputs["padding_mask"] if "padding_mask" in inputs else keras.ops.ones_like(inputs["token_ids"])
    return LlamaCausalLM(backbone, compile=False)({"token_ids": inputs["token_ids"], "padding_mask": mask})


def _hub_block(spec: Architecture, index: int) -> keras.Layer:
    # keras-hub exports only whole backbones of these families.
    from keras_hub.src.models.mistral.mistral_transformer_decoder import MistralTransformerDecoder
    from keras_hub.src.models.mixtral.mixtral_decoder import MixtralTransformerDecoder
    from keras_hub.src.models.qwen.qwen_decoder import QwenTransformerDecoder

    window = None if index in spec.full_attention_layers else spec.sliding_window
    arguments = hub_block_arguments(spec, index) | {
        "num_query_heads": spec.heads,
        "num_key_value_heads": spec.key_value_heads,
        "rope_max_wavelength": spec.rope_theta,
        "rope_scaling_factor": spec.rope_linear_factor,
    }
    if spec.family == "qwen2":
        return QwenTransformerDecoder(
            use_sliding_window_attention=window is not None, sliding_window_size=window, **arguments
        )
    if spec.family == "mixtral":
        return MixtralTransformerDecoder(
            num_experts=spec.experts,
            top_k=spec.experts_per_token,
            router_aux_loss_coef=balancing_weight(spec),
            sliding_window=window,
            **arguments,
        )
    # Without a window this is Llama's block too. keras-hub's own ignores head_dim and cannot be saved by itself.
    return MistralTransformerDecoder(head_dim=spec.head_dim, sliding_window=window, **arguments)
