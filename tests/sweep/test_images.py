"""The restated image functions against those of Keras, at sizes and settings that the sweep does not reach."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from tests.models import normal
from whale.profiler import images


@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "wrap", "reflect"])
@pytest.mark.parametrize(
    ("interpolation", "sigma", "data_format"),
    [("bilinear", 0.6, "channels_last"), ("bilinear", 2.0, "channels_first"), ("nearest", 1.4, "channels_last")],
)
def test_the_elastic_transform_is_that_of_keras(fill_mode, interpolation, sigma, data_format):
    pictures = tf.constant(normal(2, 40, 44, 2) if data_format == "channels_last" else normal(2, 2, 40, 44))
    settings = {"alpha": tf.constant(4.0), "sigma": tf.constant(sigma), "seed": 1, "data_format": data_format}
    settings |= {"interpolation": interpolation, "fill_mode": fill_mode, "fill_value": 0.5}
    expected = ops.image.elastic_transform(pictures, **settings)
    np.testing.assert_allclose(images.elastic_transform(pictures, **settings), expected, atol=1e-4)
