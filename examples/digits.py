"""A plain Keras classifier for scikit-learn's handwritten digits. Nothing here knows about Whale."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def model() -> keras.Model:
    network = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(32, 3, activation="relu", name="edges"),
            layers.Conv2D(32, 3, activation="relu", name="strokes"),
            layers.Flatten(name="flatten"),
            layers.Dense(512, activation="relu", name="wide"),
            layers.Dropout(0.2, name="dropout"),
            layers.Dense(512, activation="relu", name="deep"),
            layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    network.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return network


def split() -> list[np.ndarray]:
    """Training images, held-out images, training labels and held-out labels."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    return train_test_split(images, digits.target, test_size=0.25, random_state=0)


def data() -> tf.data.Dataset:
    images, _, labels, _ = split()
    return tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(labels)).batch(64)
