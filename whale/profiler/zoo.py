"""Build a preset or a config as a compiled Keras model.

keras-hub's backbones fix settings that configs vary (activation, epsilon, tying) and leave the sequence length open,
so the models here are assembled from their layers, under their names. No layer is our own: a saved model loads
without Whale.
"""

from __future__ import annotations

from typing import Any

import keras

from whale.errors import InputError
from whale.inputs.architecture import Architecture, Llama3Scaling

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")


def build(architecture: Architecture, precision: str, input_names: tuple[str, ...] = ()) -> keras.Model:
    """A Functional model that outputs logits. With `input_names` it takes a dictionary with those keys."""
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Use one of {', '.join(PRECISIONS)}.")
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        model = (_resnet50 if architecture.family == "resnet50" else _language_model)(architecture, input_names)
        model.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    finally:
        keras.config.set_dtype_policy(previous)
    return model


def _resnet50(spec: Architecture, input_names: tuple[str, ...]) -> keras.Model:
    if input_names:
        raise InputError(
            f"{spec.name} takes one tensor of images, but the data gives a dictionary of {', '.join(input_names)}. "
            "Make the dataset yield (images, labels)."
        )
    images = keras.Input((224, 224, 3), name="images")
    return keras.applications.ResNet50(
        weights=None, input_tensor=images, classes=spec.classes, classifier_activation=None
    )


def _language_model(spec: Architecture, input_names: tuple[str, ...]) -> keras.Model:
    allowed = ("token_ids", "padding_mask", "segment_ids") if spec.segments else ("token_ids", "padding_mask")
    if input_names and ("token_ids" not in input_names or set(input_names) - set(allowed)):
        raise InputError(
            f"The data gives {', '.join(input_names)}, but {spec.name} takes token_ids, optionally with "
            f"{' and '.join(allowed[1:])}. Rename or drop keys with dataset.map, or give the token ids alone."
        )
    inputs = {name: keras.Input((spec.seq_len,), dtype="int32", name=name) for name in input_names or ("token_ids",)}
    assemble = {"bert": _bert, "gpt2": _gpt2}.get(spec.family, _rotary_decoder)
    return keras.Model(inputs if input_names else inputs["token_ids"], assemble(spec, inputs), name=spec.family)


def _bert(spec: Architecture, inputs: dict[str, Any]) -> Any:
    from keras_hub.layers import PositionEmbedding, TransformerEncoder

    embedding = _token_embedding(spec)
    tokens = embedding(inputs["token_ids"])
    # Without ids, one lookup serves a whole sample: a sparse gradient keeps a row for each lookup until the step ends.
    segment_ids = inputs["segment_ids"] if "segment_ids" in inputs else keras.ops.zeros_like(inputs["token_ids"][:, :1])
    segments = keras.layers.Embedding(
        spec.segments, spec.hidden, embeddings_initializer=_initializer(spec), name="segment_embedding"
    )(segment_ids)
    x = keras.layers.Add(name="embeddings_add")([tokens, _positions(spec, tokens), segments])
    x = _layer_norm(spec, "embeddings_layer_norm")(x)
    x = keras.layers.Dropout(spec.embedding_dropout, name="embeddings_dropout")(x)
    for index in range(spec.layers):
        block = TransformerEncoder(num_heads=spec.heads, dropout=spec.dropout, **_block_arguments(spec, index))
        x = block(x, padding_mask=inputs.get("padding_mask"))

    # keras-hub's MaskedLMHead gathers chosen positions; this is the same head over all of them.
    x = keras.layers.Dense(
        spec.hidden, activation=_activation(spec), kernel_initializer=_initializer(spec), name="mlm_dense"
    )(x)
    logits = embedding(_layer_norm(spec, "mlm_layer_norm")(x), reverse=True)
    # Keras has no layer that is only a bias. A table of one position is one, and reads only its input's shape.
    bias = PositionEmbedding(1, initializer="zeros", name="mlm_bias")(logits[:, :1])
    return keras.layers.Add(name="mlm_logits")([logits, bias])


def _gpt2(spec: Architecture, inputs: dict[str, Any]) -> Any:
    from keras_hub.layers import TransformerDecoder

    embedding = _token_embedding(spec)
    tokens = embedding(inputs["token_ids"])
    x = keras.layers.Add(name="embeddings_add")([tokens, _positions(spec, tokens)])
    x = keras.layers.Dropout(spec.embedding_dropout, name="embeddings_dropout")(x)
    for index in range(spec.layers):
        block = TransformerDecoder(
            num_heads=spec.heads, dropout=spec.dropout, normalize_first=True, **_block_arguments(spec, index)
        )
        x = block(x, decoder_padding_mask=inputs.get("padding_mask"))
    return embedding(_layer_norm(spec, "layer_norm")(x), reverse=True)


def _rotary_decoder(spec: Architecture, inputs: dict[str, Any]) -> Any:
    from keras_hub.src.models.llama.llama_layernorm import LlamaLayerNorm

    if spec.rope_llama3:
        return _scaled_llama(spec, spec.rope_llama3, inputs)
    embedding = _token_embedding(spec)
    x = embedding(inputs["token_ids"])
    for index in range(spec.layers):
        block = _rotary_block(spec, index)
        x = block(x, decoder_padding_mask=inputs.get("padding_mask"))
        if spec.experts:
            _adjust_router(block._sparse_moe_block, spec)
    x = LlamaLayerNorm(epsilon=spec.norm_epsilon, name="sequence_output_layernorm")(x)
    return embedding(x, reverse=True)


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


def _rotary_block(spec: Architecture, index: int) -> keras.Layer:
    # keras-hub exports only whole backbones of these families.
    from keras_hub.src.models.mistral.mistral_transformer_decoder import MistralTransformerDecoder
    from keras_hub.src.models.mixtral.mixtral_decoder import MixtralTransformerDecoder
    from keras_hub.src.models.qwen.qwen_decoder import QwenTransformerDecoder

    window = None if index in spec.full_attention_layers else spec.sliding_window
    arguments = _block_arguments(spec, index) | {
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
        # keras-hub sums over layers and averages over the chosen experts; the config's weight means the reverse.
        weight = spec.router_loss_weight * spec.experts_per_token / spec.layers
        return MixtralTransformerDecoder(
            num_experts=spec.experts,
            top_k=spec.experts_per_token,
            router_aux_loss_coef=weight,
            sliding_window=window,
            **arguments,
        )
    # Without a window this is Llama's block too. keras-hub's own ignores head_dim and cannot be saved by itself.
    return MistralTransformerDecoder(head_dim=spec.head_dim, sliding_window=window, **arguments)


def _block_arguments(spec: Architecture, index: int) -> dict[str, Any]:
    return {
        "intermediate_dim": spec.intermediate,
        "activation": _activation(spec),
        "layer_norm_epsilon": spec.norm_epsilon,
        "kernel_initializer": _initializer(spec),
        "name": f"transformer_layer_{index}",
    }


def _token_embedding(spec: Architecture) -> keras.Layer:
    return keras.layers.ReversibleEmbedding(
        spec.classes,
        spec.hidden,
        tie_weights=spec.tied,
        # Left unset, the largest product of the model would run in float32 under mixed precision.
        reverse_dtype=keras.config.dtype_policy().compute_dtype,
        embeddings_initializer=_initializer(spec),
        name="token_embedding",
    )


def _positions(spec: Architecture, tokens: Any) -> Any:
    from keras_hub.layers import PositionEmbedding

    return PositionEmbedding(spec.positions, initializer=_initializer(spec), name="position_embedding")(tokens)


def _layer_norm(spec: Architecture, name: str) -> keras.Layer:
    return keras.layers.LayerNormalization(epsilon=spec.norm_epsilon, name=name)


def _activation(spec: Architecture) -> Any:
    from keras_hub.src.utils.keras_utils import gelu_approximate

    return gelu_approximate if spec.activation == "gelu_tanh" else spec.activation


def _initializer(spec: Architecture) -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=spec.initializer_stddev)
