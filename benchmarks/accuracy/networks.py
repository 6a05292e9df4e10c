"""The image models of the published runs that are no preset, as those runs define them."""

import keras
from keras import layers


def _compiled(images, features):
    model = keras.Model(images, layers.Dense(1001)(features))
    model.compile(keras.optimizers.SGD(momentum=0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def _classifier(images, x):
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dropout(0.5)(layers.Dense(4096, "relu")(x))
    return _compiled(images, x)


def alexnet():
    images = keras.Input((227, 227, 3))
    x = layers.MaxPool2D(3, 2)(layers.Conv2D(64, 11, 4, activation="relu")(images))
    x = layers.MaxPool2D(3, 2)(layers.Conv2D(192, 5, padding="same", activation="relu")(x))
    for filters in (384, 384, 256):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    return _classifier(images, layers.MaxPool2D(3, 2)(x))


def vgg16():
    images = x = keras.Input((224, 224, 3))
    for count, filters in ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512)):
        for _ in range(count):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.MaxPool2D()(x)
    return _classifier(images, x)


def resnet50():
    """Version 1.5, which strides in the 3 x 3 convolution."""

    def convolve(x, filters, size, stride=1):
        return layers.BatchNormalization()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(x))

    images = keras.Input((224, 224, 3))
    x = layers.MaxPool2D(3, 2, "same")(layers.ReLU()(convolve(images, 64, 7, 2)))
    for count, filters in ((3, 64), (4, 128), (6, 256), (3, 512)):
        for block in range(count):
            stride = 2 if block == 0 and filters > 64 else 1
            shortcut = x if block else convolve(x, 4 * filters, 1, stride)
            x = layers.ReLU()(convolve(layers.ReLU()(convolve(x, filters, 1)), filters, 3, stride))
            x = layers.ReLU()(layers.Add()([shortcut, convolve(x, 4 * filters, 1)]))
    return _compiled(images, layers.GlobalAveragePooling2D()(x))
