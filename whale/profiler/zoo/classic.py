"""BERT, RoBERTa, GPT-2 and ViT, from the layers of Keras and keras-hub alone."""

from __future__ import annotations

from typing import Any

import keras

from whale.inputs.architecture import Architecture
from whale.profiler.zoo.parts import activation, hub_block_arguments, initializer, layer_norm, token_embedding


def bert(spec: Architecture, inputs: dict[str, Any]) -> Any:
    from keras_hub.layers import PositionEmbedding, TransformerEncoder

    embedding = token_embedding(spec)
    tokens = embedding(inputs["token_ids"])
    # Without ids, one lookup serves a whole sample: a sparse gradient keeps a row for each lookup until the step ends.
    segment_ids = inputs["segment_ids"] if "segment_ids" in inputs else keras.ops.zeros_like(inputs["token_ids"][:, :1])
    segments = keras.layers.Embedding(
        spec.segments, spec.hidden, embeddings_initializer=initializer(spec), name="segment_embedding"
    )(segment_ids)
    positions = _positions(spec, tokens) if spec.padding_id is None else _unpadded_positions(spec, inputs["token_ids"])
    x = keras.layers.Add(name="embeddings_add")([tokens, positions, segments])
    x = layer_norm(spec, "embeddings_layer_norm")(x)
    x = keras.layers.Dropout(spec.embedding_dropout, name="embeddings_dropout")(x)
    for index in range(spec.layers):
        block = TransformerEncoder(num_heads=spec.heads, dropout=spec.dropout, **hub_block_arguments(spec, index))
        x = block(x, padding_mask=inputs.get("padding_mask"))

    # keras-hub's MaskedLMHead gathers chosen positions; this is the same head over all of them.
    of_head = "gelu" if spec.family == "roberta" else activation(spec)
    x = keras.layers.Dense(spec.hidden, activation=of_head, kernel_initializer=initializer(spec), name="mlm_dense")(x)
    logits = embedding(layer_norm(spec, "mlm_layer_norm")(x), reverse=True)
    # Keras has no layer that is only a bias. A table of one position is one, and reads only its input's shape.
    bias = PositionEmbedding(1, initializer="zeros", name="mlm_bias")(logits[:, :1])
    return keras.layers.Add(name="mlm_logits")([logits, bias])


def gpt2(spec: Architecture, inputs: dict[str, Any]) -> Any:
    from keras_hub.layers import TransformerDecoder

    embedding = token_embedding(spec)
    tokens = embedding(inputs["token_ids"])
    x = keras.layers.Add(name="embeddings_add")([tokens, _positions(spec, tokens)])
    x = keras.layers.Dropout(spec.embedding_dropout, name="embeddings_dropout")(x)
    for index in range(spec.layers):
        block = TransformerDecoder(
            num_heads=spec.heads, dropout=spec.dropout, normalize_first=True, **hub_block_arguments(spec, index)
        )
        x = block(x, decoder_padding_mask=inputs.get("padding_mask"))
    return embedding(layer_norm(spec, "layer_norm")(x), reverse=True)


def vit(spec: Architecture, images: Any) -> Any:
    """keras-hub's own layer of patches cannot be loaded from a saved file."""
    from keras_hub.layers import PositionEmbedding, TransformerEncoder

    patches = keras.layers.Conv2D(
        spec.hidden,
        spec.patch,
        strides=spec.patch,
        data_format="channels_last",
        kernel_initializer=initializer(spec),
        name="patch_embedding",
    )(images)
    x = keras.layers.Reshape((patches.shape[1] * patches.shape[2], spec.hidden), name="patches")(patches)
    first = PositionEmbedding(1, initializer=initializer(spec), name="class_token")(x[:, :1])
    x = keras.layers.Concatenate(axis=1, name="tokens")([first, x])
    positions = PositionEmbedding(x.shape[1], initializer=initializer(spec), name="position_embedding")(x)
    x = keras.layers.Add(name="embeddings_add")([x, positions])
    x = keras.layers.Dropout(spec.embedding_dropout, name="embeddings_dropout")(x)
    for index in range(spec.layers):
        x = TransformerEncoder(
            num_heads=spec.heads, dropout=spec.dropout, normalize_first=True, **hub_block_arguments(spec, index)
        )(x)
    class_token = layer_norm(spec, "layer_norm")(x[:, 0])
    return keras.layers.Dense(spec.classes, kernel_initializer=initializer(spec), name="classifier")(class_token)


def _positions(spec: Architecture, tokens: Any) -> Any:
    from keras_hub.layers import PositionEmbedding

    return PositionEmbedding(spec.positions, initializer=initializer(spec), name="position_embedding")(tokens)


def _unpadded_positions(spec: Architecture, token_ids: Any) -> Any:
    """RoBERTa counts only real tokens, from after the padding's id, which is also the position of all padding."""
    is_real = keras.ops.cast(keras.ops.not_equal(token_ids, spec.padding_id), "int32")
    positions = keras.ops.cumsum(is_real, axis=1) * is_real + spec.padding_id
    return keras.layers.Embedding(
        spec.positions, spec.hidden, embeddings_initializer=initializer(spec), name="position_embedding"
    )(positions)
