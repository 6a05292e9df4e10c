"""A use of each layer that Keras exports. A name's suffix marks options that give the layer other ops."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import layers, ops

from tests.models import integers, normal

BATCH = 14  # no other size here divides by 7, so a dim that does holds the samples
ROWS = 2 * BATCH
WORDS = np.array(["ant", "bee", "cat", "dog", "eel", "fox"], object)


def _uniform(*shape):
    return np.random.default_rng(2).uniform(0.05, 0.95, (ROWS, *shape)).astype("float32")


def _padded(values):
    """Zeros after each sample's own length."""
    kept = np.arange(values.shape[1]) <= integers(values.shape[1], ROWS, 1, seed=3)
    return values * kept.reshape(*kept.shape, *[1] * (values.ndim - 2)).astype(values.dtype)


DATA = {
    "vector": normal(ROWS, 6),
    "series": normal(ROWS, 6, 4),
    "padded": _padded(normal(ROWS, 6, 4)),
    "image": _uniform(6, 6, 3),
    "grey": _uniform(8, 6, 1),
    "volume": normal(ROWS, 4, 4, 4, 2),
    "film": normal(ROWS, 2, 3, 3, 3, 2),
    "sound": normal(ROWS, 48, 1),
    "boxes": _uniform(3, 4),
    "tokens": _padded(1 + integers(10, ROWS, 6)),
    "token": integers(5, ROWS, 1),
    "words": WORDS[integers(6, ROWS, 3)],
    "text": np.array(
        [" ".join(WORDS[integers(6, 1 + row % 4, seed=row)]).title() + "!" for row in range(ROWS)], object
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    reads: tuple[str, ...]  # keys of DATA
    use: Callable  # takes the export, and then a tensor for each of `reads`
    behind_weights: bool = True  # whether a float input first passes a Dense layer, which needs the gradient

    @property
    def export(self):
        return self.name.partition(":")[0]

    def on_data(self):
        return replace(self, behind_weights=False)


class Inside(keras.Layer):
    """Calls a layer whose output a functional model gets wrong. AugMix also draws from Python's generator."""

    def __init__(self, layer, seed=3):
        super().__init__()
        self.layer, self.seed = layer, seed

    def call(self, x):
        random.seed(self.seed)
        return self.layer(x)


def plain(name, read, *args, **options):
    return Case(name, (read,), lambda kind, x: kind(*args, **options)(x))


def custom(name, reads, use):
    return Case(name, tuple(reads.split()), use)


def picture(name, *args, **options):
    return plain(name, "image", *args, value_range=(0, 1), **options)


def masked(tokens):
    return layers.Embedding(11, 4, mask_zero=True)(tokens)


def both_ways(embedding, tokens):
    return embedding(ops.tanh(embedding(tokens)), reverse=True)


def adapted(layer, key):
    layer.adapt(DATA[key])
    return layer


def with_boxes(layer, images, boxes):
    made = layer({"images": images, "bounding_boxes": {"boxes": boxes, "labels": boxes[..., 0]}})
    return made["bounding_boxes"]["boxes"]


def with_labels(layer, images, labels):
    made = layer({"images": images, "labels": labels})
    return ops.concatenate([layers.Flatten()(made["images"]), made["labels"]], -1)


def one_step(cell, x):
    return cell(x, [ops.tanh(x)] * len(keras.tree.flatten(cell.state_size)))[0]


def two_cells():
    return [layers.SimpleRNNCell(2), layers.SimpleRNNCell(2)]


def mel(kind, sound, **options):
    return 0.05 * kind(16, 8, num_mel_bins=3, sampling_rate=800, **options)(sound[..., 0])


def embedded(ids):
    return layers.Embedding(12, 3)(ids)


BY_RANK = {"1D": "series", "2D": "image", "3D": "volume"}
EQUALIZING = 0  # a seed under which AugMix chooses Equalization
VOCABULARY = list(WORDS[:4])
ACTIVATIONS = sorted({name for name in dir(keras.activations) if name.islower() and not name.startswith("_")}
                     - {"get", "serialize", "deserialize", "glu", "threshold"})  # fmt: skip


def ranks(pattern, *args, only=tuple(BY_RANK), **options):
    return [plain(pattern.format(rank), BY_RANK[rank], *args, **options) for rank in only]


MERGES = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")

LAYERS = {
    "activations": [
        *(plain(f"Activation:{name}", "vector", name) for name in ACTIVATIONS),
        plain("Activation:threshold", "vector", lambda x: keras.activations.threshold(x, 0.1, 0.5)),
        custom("Activation:glu", "vector", lambda kind, x: Inside(kind("glu"))(x)),
        plain("ELU", "vector", 0.5),
        plain("LeakyReLU", "vector"),
        plain("PReLU", "series", "random_normal", shared_axes=[1]),
        plain("ReLU", "vector", max_value=1.0, negative_slope=0.1, threshold=0.2),
        plain("Softmax", "image", axis=(1, 2)),
        custom("Softmax:masked", "tokens", lambda kind, x: kind(axis=1)(masked(x), mask=(x > 0)[..., None])),
    ],
    "core": [
        plain("Dense", "series", 3),
        plain("Dense:lora", "vector", 4, lora_rank=2),
        plain("EinsumDense", "series", "abc,cde->abde", (6, 2, 3), bias_axes="de"),
        plain("Embedding", "tokens", 11, 4),
        custom("ReversibleEmbedding", "tokens", lambda kind, x: both_ways(kind(11, 4, logit_soft_cap=2.0), x)),
        plain("Identity", "vector"),
        plain("Lambda", "vector", ops.square),
        custom("Masking", "padded", lambda kind, x: layers.GlobalAveragePooling1D()(kind()(x))).on_data(),
        custom("Masking:inner", "series", lambda kind, x: layers.GlobalAveragePooling1D()(kind()(ops.relu(x)))),
        *(custom(name, "series series", lambda kind, *x: kind()(list(x))) for name in MERGES),
        *(custom(name.lower(), "vector vector", lambda merge, *x: merge(list(x))) for name in MERGES),
        custom("Concatenate:masked", "tokens series", lambda kind, a, b: kind(1)([masked(a), b])),
        custom("Add:broadcast", "series", lambda kind, x: kind()([x, x[:, 0]])),
        custom("Dot", "series series", lambda kind, *x: kind(2, normalize=True)(list(x))),
        custom("dot", "vector vector", lambda dot, *x: dot(list(x), axes=1)),
    ],
    "attention and norms": [
        custom("AdditiveAttention", "series tokens", lambda kind, a, b: kind(dropout=0.2)([a, masked(b)])),
        custom("Attention", "series series", lambda kind, *x: kind(True, dropout=0.2)(list(x), use_causal_mask=True)),
        custom("Attention:concat", "series series", lambda kind, *x: kind(score_mode="concat")(list(x))),
        custom("GroupQueryAttention", "series tokens", lambda kind, a, b: kind(2, 4, 2)(a, masked(b))),
        custom("GroupQueryAttention:dropout", "series", lambda kind, x: kind(2, 4, 2, 0.2)(x, x, use_causal_mask=True)),
        custom("MultiHeadAttention", "series tokens", lambda kind, a, b: kind(2, 3)(a, masked(b))),
        custom("MultiHeadAttention:window", "series", lambda kind, x: kind(2, 3, sliding_window=2)(x, x)),
        custom("MultiHeadAttention:axes", "image", lambda kind, x: kind(2, 2, dropout=0.2)(x, x)),
        plain("BatchNormalization:frozen", "image", trainable=False),
        plain("GroupNormalization", "series", 2),
        plain("LayerNormalization", "series"),
        plain("LayerNormalization:axes", "image", axis=(1, 2)),
        plain("RMSNormalization", "series"),
        plain("UnitNormalization", "series"),
        plain("ActivityRegularization", "series", 0.01, 0.01),
        plain("AlphaDropout", "series", 0.3),
        plain("Dropout", "series", 0.3),
        plain("Dropout:shared", "series", 0.3, noise_shape=(1, 6, 1)),
        plain("GaussianDropout", "series", 0.3),
        plain("GaussianNoise", "image", 0.3),
        *ranks("SpatialDropout{}", 0.3),
    ],
    "convolutions": [
        *ranks("Conv{}", 2, 2),
        *ranks("Conv{}Transpose", 2, 2, strides=2),
        *ranks("DepthwiseConv{}", 2, depth_multiplier=2, only=("1D", "2D")),
        *ranks("SeparableConv{}", 2, 2, only=("1D", "2D")),
        plain("Conv1D:causal", "series", 2, 2, padding="causal", dilation_rate=2),
        plain("Conv1D:grouped", "series", 4, 2, groups=2),
        plain("Conv2D:dilated", "image", 2, 2, dilation_rate=2),
        plain("Conv2D:grouped", "image", 3, 2, groups=3),
        plain("Conv3D:dilated", "volume", 2, 2, dilation_rate=2),
        plain("DepthwiseConv2D:dilated", "image", 2, dilation_rate=2),
        plain("SeparableConv1D:dilated", "series", 2, 2, dilation_rate=2),
        plain("SeparableConv2D:dilated", "image", 2, 2, dilation_rate=2),
    ],
    "pooling": [
        *(case for kind in ("Average", "Max") for case in ranks(f"Adaptive{kind}Pooling{{}}", 3)),
        *(case for kind in ("Average", "Max") for case in ranks(f"{kind}Pooling{{}}", 3, padding="same")),
        *(case for kind in ("Average", "Max") for case in ranks(f"Global{kind}Pooling{{}}")),
        plain("MaxPooling2D:channels_first", "image", data_format="channels_first"),
    ],
    "reshaping": [
        *ranks("Cropping{}", 1),
        *ranks("UpSampling{}"),
        *ranks("ZeroPadding{}"),
        *(plain(f"UpSampling2D:{way}", "image", interpolation=way) for way in ("bilinear", "bicubic", "lanczos3")),
        plain("Flatten", "image", "channels_first"),
        plain("Permute", "image", (3, 1, 2)),
        plain("RepeatVector", "vector", 3),
        plain("Reshape", "series", (3, -1)),
    ],
    "recurrent": [
        custom("Bidirectional", "tokens", lambda kind, x: kind(layers.SimpleRNN(3, return_sequences=True))(masked(x))),
        plain("ConvLSTM1D", "image", 2, 2),
        plain("ConvLSTM2D", "volume", 2, 2, dropout=0.2),
        plain("ConvLSTM3D", "film", 2, 2),
        plain("GRU", "series", 3, dropout=0.2, recurrent_dropout=0.2),
        plain("LSTM", "series", 3, go_backwards=True),
        plain("SimpleRNN", "series", 3, unroll=True),
        *(
            custom(f"{name}Cell", "vector", lambda kind, x: one_step(kind(6), x))
            for name in ("GRU", "LSTM", "SimpleRNN")
        ),
        custom("RNN", "series", lambda kind, x: kind(layers.SimpleRNNCell(3))(x)),
        custom("StackedRNNCells", "series", lambda kind, x: layers.RNN(kind(two_cells()))(x)),
        custom("TimeDistributed", "volume", lambda kind, x: kind(layers.Conv2D(2, 2))(x)),
    ],
    "with state": [
        plain("SimpleRNN:stateful", "series", 3, stateful=True),
        custom("SpectralNormalization", "image", lambda kind, x: kind(layers.Conv2D(2, 2))(x)),
    ],
    "features": [
        *(plain(f"CategoryEncoding:{mode}", "tokens", 11, mode) for mode in ("one_hot", "multi_hot", "count")),
        plain("CategoryEncoding:sparse", "token", 6, "one_hot", sparse=True),
        custom("Discretization", "vector", lambda kind, x: x + embedded(kind([-0.5, 0.0, 0.5])(x))[..., 0]),
        plain("Discretization:count", "vector", [-0.5, 0.0, 0.5], output_mode="count").on_data(),
        custom("HashedCrossing", "token token", lambda kind, *x: kind(6, "one_hot")(x)),
        custom("Hashing", "words", lambda kind, x: embedded(kind(12)(x))),
        plain("Hashing:integers", "tokens", 6, output_mode="multi_hot"),
        custom("IntegerLookup", "tokens", lambda kind, x: embedded(kind(vocabulary=[3, 1, 8, 9])(x))),
        custom("StringLookup", "words", lambda kind, x: embedded(kind(vocabulary=VOCABULARY, num_oov_indices=2)(x))),
        custom("StringLookup:tf_idf", "words", lambda kind, x: adapted(kind(output_mode="tf_idf"), "words")(x)),
        custom(
            "TextVectorization", "text", lambda kind, x: embedded(adapted(kind(output_sequence_length=3), "text")(x))
        ),
        custom("TextVectorization:count", "text", lambda kind, x: kind(vocabulary=VOCABULARY, output_mode="count")(x)),
        custom(
            "TextVectorization:any_length",
            "text",
            lambda kind, x: layers.GlobalAveragePooling1D()(embedded(kind(vocabulary=VOCABULARY)(x))),
        ),
        custom("Normalization", "vector", lambda kind, x: adapted(kind(), "vector")(x)),
        plain("Rescaling", "image", 2.0, -1.0),
        custom("Pipeline", "image", lambda kind, x: kind([layers.RandomFlip(), layers.Rescaling(2.0)])(x)),
        custom("MelSpectrogram:power", "sound", lambda kind, x: mel(kind, x, power_to_db=False)),
        plain("STFTSpectrogram", "sound", "magnitude", 16, 16),
    ],
    "colours": [
        *(picture(name) for name in ("AutoContrast", "RandomErasing")),
        custom("ContrastLimitedAdaptiveHistogramEqualization", "image", lambda kind, x: x + kind((0, 1), 4, (2, 4))(x)),
        *(picture(f"Random{name}", 0.4) for name in ("Brightness", "ColorDegeneration", "Contrast", "Hue", "Invert")),
        *(picture(f"Random{name}", 0.8) for name in ("GaussianBlur", "Saturation", "Sharpness")),
        picture("RandomColorJitter", brightness_factor=0.2, contrast_factor=0.2, saturation_factor=0.6, hue_factor=0.2),
        custom("AugMix:without_equalization", "image", lambda kind, x: Inside(kind((0, 1), 2, 2))(x)),
        plain("RandomGrayscale", "image"),
        picture("RandomPosterization", 3),
        picture("Solarization", 0.2, 0.5),
    ],
    "geometry": [
        plain("CenterCrop", "image", 4, 3),
        plain("CenterCrop:larger", "image", 8, 4),
        custom(
            "MaxNumBoundingBoxes", "image boxes", lambda kind, *x: with_boxes(kind(4, bounding_box_format="xyxy"), *x)
        ),
        plain("RandomCrop", "image", 4, 3),
        plain("RandomElasticTransform", "grey", (0.8, 1.0), (0.8, 1.0), "nearest", "constant", 0.5, (0, 1)),
        plain("RandomFlip", "image"),
        custom(
            "RandomFlip:boxes", "image boxes", lambda kind, *x: with_boxes(kind(bounding_box_format="rel_xyxy"), *x)
        ),
        plain("RandomPerspective", "image", scale=0.3),
        plain("RandomRotation", "image", 0.2),
        plain("RandomShear", "image", 0.2, 0.2),
        plain("RandomTranslation", "image", 0.2, 0.2),
        plain("RandomZoom", "image", 0.2),
        plain("Resizing", "image", 4, 3, antialias=True),
        plain("Resizing:padded", "image", 4, 8, pad_to_aspect_ratio=True),
        plain("Resizing:cropped", "image", 4, 8, "nearest", crop_to_aspect_ratio=True),
    ],
}

# Each of these makes one sample's output depend on the others.
MIXING = [
    plain("BatchNormalization", "image"),
    custom("CutMix", "image vector", lambda kind, *x: with_labels(kind(), *x)),
    custom("MixUp", "image vector", lambda kind, *x: with_labels(kind(), *x)),
    custom("MelSpectrogram", "sound", mel),
    custom("Equalization", "image", lambda kind, x: x + Inside(kind((0, 1)))(x)),
    picture("RandAugment", num_ops=1),
    custom("AugMix", "image", lambda kind, x: Inside(kind((0, 1), 1, 1), seed=EQUALIZING)(x)),
]
