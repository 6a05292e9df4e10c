"""The small layers and arguments that all families share."""

from __future__ import annotations

from typing import Any, TypeVar

import keras

from whale.inputs.architecture import Architecture

L = TypeVar("L", bound=keras.Layer)


def built(layer: L, shape: tuple[int | None, ...]) -> L:
    layer.build(shape)
    return layer


def block_name(index: int) -> str:
    return f"transformer_layer_{index}"


def hub_block_arguments(spec: Architecture, index: int) -> dict[str, Any]:
    return {
        "intermediate_dim": spec.intermediate,
        "activation": activation(spec),
        "layer_norm_epsilon": spec.norm_epsilon,
        "kernel_initializer": initializer(spec),
        "name": block_name(index),
    }


def token_embedding(spec: Architecture) -> keras.Layer:
    return keras.layers.ReversibleEmbedding(
        spec.classes,
        spec.hidden,
        tie_weights=spec.tied,
        # Left unset, the largest product of the model would run in float32 under mixed precision.
        reverse_dtype=keras.config.dtype_policy().compute_dtype,
        logit_soft_cap=spec.logit_cap,
        embeddings_initializer=initializer(spec),
        name="token_embedding",
    )


def layer_norm(spec: Architecture, name: str, dtype: Any = None) -> keras.Layer:
    return keras.layers.LayerNormalization(epsilon=spec.norm_epsilon, name=name, dtype=dtype)


def rms_norm(epsilon: float, name: str, dtype: Any = None) -> keras.Layer:
    from keras_hub.src.models.llama.llama_layernorm import LlamaLayerNorm

    return LlamaLayerNorm(epsilon=epsilon, name=name, dtype=dtype)


def norm(spec: Architecture, name: str, dtype: Any = None) -> keras.Layer:
    """A rotary decoder's norm. Its scale starts at one, and so includes the family's `norm_offset`."""
    return layer_norm(spec, name, dtype) if spec.norm == "layer" else rms_norm(spec.norm_epsilon, name, dtype)


def activation(spec: Architecture) -> Any:
    """As keras-hub's layers take it."""
    from keras_hub.src.utils.keras_utils import gelu_approximate

    return gelu_approximate if spec.activation == "gelu_tanh" else spec.activation


def initializer(spec: Architecture) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=spec.initializer_stddev)
