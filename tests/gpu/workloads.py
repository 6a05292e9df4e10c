"""Small models of the kinds that people train on GPUs."""

import keras
import keras_hub
from keras import layers

from tests import models

BATCH, LENGTH, VOCABULARY, CLASSES = 8, 16, 1000, 2003


def _compiled(inputs, logits, metrics):
    model = keras.Model(inputs, logits)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, metrics=metrics)
    return model


def llama(metrics=None, blocks=2):
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=VOCABULARY,
        num_layers=blocks,
        num_query_heads=4,
        num_key_value_heads=2,
        hidden_dim=128,
        intermediate_dim=256,
        dtype="mixed_bfloat16",
    )
    return _compiled(backbone.input, backbone.token_embedding(backbone.output, reverse=True), metrics)


def llama_data():
    tokens = models.integers(VOCABULARY, BATCH, LENGTH).astype("int32")
    inputs = {"token_ids": tokens, "padding_mask": (tokens >= 0).astype("int32")}
    return models.batches(inputs, tokens, batch=BATCH, drop=True)


def mixtral(metrics=None):
    sizes = {"num_query_heads": 4, "num_key_value_heads": 2, "hidden_dim": 128, "intermediate_dim": 256}
    backbone = keras_hub.models.MixtralBackbone(vocabulary_size=VOCABULARY, num_layers=1, num_experts=4, **sizes)
    return _compiled(backbone.input, backbone.token_embedding(backbone.output, reverse=True), metrics)


mixtral_data = llama_data


def cnn(metrics=None):
    """Its head has most of the weights, and a number of classes that no split divides."""
    x = images = keras.Input((16, 16, 3))
    for filters in (16, 32):
        x = layers.Conv2D(filters, 3, strides=2, activation="relu")(x)
    x = layers.Dense(128, activation="relu")(layers.Flatten()(x))
    return _compiled(images, layers.Dense(CLASSES, name="head")(x), metrics)


def cnn_data():
    return models.batches(models.normal(BATCH, 16, 16, 3), models.integers(CLASSES, BATCH), batch=BATCH, drop=True)


def wide():
    """Its activations are far larger than its weights."""
    x = inputs = keras.Input((4096, 8))
    for _ in range(6):
        x = layers.Dense(256, activation="tanh")(x)
    return _compiled(inputs, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)), None)


def wide_data():
    return models.batches(models.normal(BATCH, 4096, 8), models.integers(4, BATCH), batch=BATCH, drop=True)
