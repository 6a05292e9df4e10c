"""Small models and their data, in plain Keras."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

BATCH = 10  # splits unevenly over three replicas, and into unequal micro-batches


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def adam():
    return keras.optimizers.Adam(1e-3)


def biased(**settings):
    """A bias that starts at zero would hide one that is added twice."""
    return {"bias_initializer": keras.initializers.RandomNormal(stddev=0.1), **settings}


def compiled(inputs, outputs, optimizer=sgd, loss=None):
    model = keras.Model(inputs, outputs)
    model.compile(optimizer(), loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def batches(*arrays, batch=BATCH, drop=False):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(batch, drop_remainder=drop)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def integers(limit, *shape, seed=1):
    return np.random.default_rng(seed).integers(limit, size=shape).astype("int32")


def cnn(optimizer=sgd, batch_norm=False):
    x = images = keras.Input((8, 8, 3))
    for filters in (6, 10):
        x = layers.Conv2D(filters, 3, padding="same", **biased())(x)
        x = layers.BatchNormalization()(x) if batch_norm else x
        x = layers.MaxPooling2D()(layers.ReLU()(x))
    x = layers.Dropout(0.25)(layers.Dense(16, activation="tanh", **biased())(layers.Flatten()(x)))
    return compiled(images, layers.Dense(7, name="head", **biased())(x), optimizer)


def cnn_data():
    return batches(normal(50, 8, 8, 3), integers(7, 50))


class TiedEmbedding(layers.Layer):
    def __init__(self, vocabulary, width, **kwargs):
        super().__init__(**kwargs)
        self.table = self.add_weight(shape=(vocabulary, width), initializer="random_normal", name="table")

    def call(self, x, reverse=False):
        return keras.ops.matmul(x, keras.ops.transpose(self.table)) if reverse else keras.ops.take(self.table, x, 0)


def block(x, heads=4):
    width = x.shape[-1]
    normed = layers.LayerNormalization()(x)
    x += layers.MultiHeadAttention(heads, width // heads, dropout=0.1, **biased())(normed, normed, use_causal_mask=True)
    wide = layers.Dense(4 * width, activation="gelu", **biased())(layers.LayerNormalization()(x))
    return x + layers.Dropout(0.1)(layers.Dense(width, **biased())(wide))


def transformer(optimizer=sgd, blocks=2, length=7):
    tokens = keras.Input((length,), dtype="int32")
    embedding = TiedEmbedding(31, 16, name="embedding")
    x = embedding(tokens)
    for _ in range(blocks):
        x = block(x)
    return compiled(tokens, embedding(layers.LayerNormalization()(x), reverse=True), optimizer)


def transformer_data():
    tokens = integers(31, 50, 8)
    return batches(tokens[:, :-1], tokens[:, 1:])


def unet(optimizer=sgd):
    x = images = keras.Input((8, 8, 2))
    skips = []
    for filters in (4, 8):
        skips.append(layers.Conv2D(filters, 3, padding="same", activation="relu", **biased())(x))
        x = layers.MaxPooling2D()(skips[-1])
    x = layers.Conv2D(12, 3, padding="same", activation="relu", **biased())(x)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2, **biased())(x)
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu", **biased())(
            layers.concatenate([x, skip])
        )
    return compiled(images, layers.Conv2D(3, 1, **biased())(x), optimizer)


def unet_data():
    return batches(normal(50, 8, 8, 2), integers(3, 50, 8, 8))


def mlp(optimizer=sgd, classes=5, loss=None, **settings):
    x = inputs = keras.Input((6,))
    for width in (12, 9):
        x = layers.Dense(width, activation="tanh", **biased(**settings))(x)
    return compiled(inputs, layers.Dense(classes, name="head", **biased(**settings))(x), optimizer, loss)


def mlp_data():
    return batches(normal(50, 6), integers(5, 50))
