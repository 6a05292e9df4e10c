"""A plain Keras U-Net that finds discs in noisy images."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SIDE = 32


def model() -> keras.Model:
    x = images = keras.Input((SIDE, SIDE, 1))
    skips = []
    for filters in (8, 16):
        skips.append(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skips[-1])
    x = layers.Conv2D(256, 3, padding="same", activation="relu")(x)
    x = layers.Conv2D(128, 3, padding="same", activation="relu")(x)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(layers.concatenate([x, skip]))
    unet = keras.Model(images, layers.Conv2D(2, 1)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    unet.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    return unet


def discs(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    row, column, radius = rng.uniform((8, 8, 8), (24, 24, 14), (count, 3)).T[..., None, None]
    rows, columns = np.indices((SIDE, SIDE))
    inside = np.hypot(rows - row, columns - column) < radius
    return (inside + rng.normal(0, 0.5, inside.shape)).astype("float32")[..., None], inside.astype("int32")


def data() -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(discs(256, seed=0)).shuffle(256).batch(8)
