"""Data parallelism: each device has the whole model and a share of the batch."""

import keras
import numpy as np
from keras import layers

import whale

CLASSES = 20_000


def build() -> keras.Model:
    images = keras.Input((16, 16, 3))
    with whale.replicate():
        x = layers.Conv2D(16, 3, activation="relu")(images)
        x = layers.Conv2D(64, 3, activation="relu")(x)
        x = layers.GlobalAveragePooling2D()(x)
        logits = layers.Dense(CLASSES, name="head")(x)
    model = keras.Model(images, logits)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


keras.utils.set_random_seed(0)
model = whale.parallelize(build, cluster="local:4")
x, y = np.random.normal(size=(128, 16, 16, 3)), np.random.randint(CLASSES, size=128)
print(model.fit(x, y, batch_size=32, epochs=2, verbose=0).history["loss"])
