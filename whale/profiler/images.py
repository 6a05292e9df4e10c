"""Functions that give the values of some of Keras's, with ops that show that each image is treated apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import keras
import tensorflow as tf
from keras import ops


def sized_crop(images: tf.Tensor, size: Sequence[int], data_format: str) -> tf.Tensor:
    """A crop from a random corner has the size asked for. Keras cannot tell, and so resizes it."""
    if images.shape.is_fully_defined():
        return ops.image.resize(images, size, data_format=data_format)
    shape, height = images.shape.as_list(), -3 if data_format == "channels_last" else -2
    shape[height], shape[height + 1] = size
    images.set_shape(shape)
    return images


def take_from_own_table(tables: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Keras joins the tables of all images into one, and each image looks up its own part."""
    tables = tf.reshape(tables, [tf.shape(indices)[0], -1])
    return tf.gather(tables, indices % tf.shape(tables)[1], batch_dims=1)


def elastic_transform(
    images: tf.Tensor, alpha: tf.Tensor, sigma: tf.Tensor, seed: Any, data_format: str, **settings: Any
) -> tf.Tensor:
    """Keras makes ops of their own for each image and channel, so its graph grows with the batch."""
    if images.shape.rank != 4 or not images.shape.is_fully_defined():
        return ops.image.elastic_transform(images, alpha, sigma, seed=seed, data_format=data_format, **settings)
    if data_format == "channels_first":
        last = elastic_transform(tf.transpose(images, (0, 2, 3, 1)), alpha, sigma, seed, "channels_last", **settings)
        return tf.transpose(last, (0, 3, 1, 2))
    count, height, width, _ = images.shape
    noise = keras.random.normal((count, height, width), dtype=images.dtype.name, seed=seed) * sigma
    shift = alpha * _blurred(noise, sigma, max(height, width))  # Keras shifts both coordinates by the same noise
    rows, columns = tf.range(height, dtype=images.dtype)[:, None], tf.range(width, dtype=images.dtype)
    return _sampled(images, rows + shift, columns + shift, **settings)


def _blurred(noise: tf.Tensor, sigma: tf.Tensor, side: int) -> tf.Tensor:
    """Keras's kernel has a size that follows the random `sigma`. This one is as large as that can be."""
    largest = 3 * (side // 20)  # the layer's sigma is at most a twentieth of a side
    offsets = tf.range(-largest, largest + 1, dtype=noise.dtype)
    weights = tf.where(tf.abs(offsets) <= 3 * tf.floor(sigma), tf.exp(-0.5 * (offsets / sigma) ** 2), 0)
    weights /= tf.reduce_sum(weights)
    blurred = noise[..., None]
    for shape in ((-1, 1, 1, 1), (1, -1, 1, 1)):
        blurred = tf.nn.depthwise_conv2d(blurred, tf.reshape(weights, shape), [1, 1, 1, 1], "SAME")
    return blurred[..., 0]


def _sampled(
    images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor, interpolation: str, fill_mode: str, fill_value: float
) -> tf.Tensor:
    """Read each image at coordinates of its own. Keras says which pixel stands in for one beyond the edge."""
    count, height, width, channels = images.shape
    pixels, numbers = tf.reshape(images, (count, -1, channels)), tf.range(height * width, dtype=tf.float64)

    def neighbours(at: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        below = tf.floor(at)
        if interpolation == "nearest":
            return [(at, tf.ones_like(at))]
        return [(below, 1 - (at - below)), (below + 1, at - below)]

    terms = []
    for (row, row_weight), (column, column_weight) in product(neighbours(rows), neighbours(columns)):
        places = tf.cast(tf.stack([row, column]), tf.float64)
        found = ops.image.map_coordinates(tf.reshape(numbers, (height, width)), places, 0, fill_mode, -1)
        values = tf.gather(pixels, tf.cast(tf.maximum(found, 0), tf.int32), batch_dims=1)
        values = tf.where(found[..., None] < 0, tf.cast(fill_value, images.dtype), values)
        terms.append((row_weight * column_weight)[..., None] * values)
    return tf.add_n(terms)
