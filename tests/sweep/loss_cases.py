"""A use of each loss that Keras exports, as a class and as a function."""

from dataclasses import dataclass, field
from functools import partial

import keras
import numpy as np
from keras import layers

from tests.models import biased, integers, normal
from tests.sweep.layer_cases import DATA, ROWS

REAL = normal(ROWS, 3, seed=4)
POSITIVE = 0.5 + np.abs(REAL)
BITS = integers(2, ROWS, 3).astype("float32")
CLASS = integers(3, ROWS)
ONE_HOT = np.eye(3, dtype="float32")[CLASS]
# Keras's hinge reads 0 as -1 only if the whole batch holds nothing but 0 and 1. Here one sample decides that.
ALMOST_BITS = np.concatenate([-BITS[:1] - 1, BITS[1:]])
PHRASES = DATA["tokens"][:, :3] % 3  # with repeats, and with blanks inside and after


@dataclass(frozen=True, eq=False)
class LossCase:
    name: str
    labels: np.ndarray
    activation: str | None = None
    options: dict = field(default_factory=dict)

    @property
    def export(self):
        return self.name.partition(":")[0]

    def loss(self):
        found = getattr(keras.losses, self.export)
        if isinstance(found, type):
            return found(**self.options)
        return (lambda y, predicted: found(y, predicted, **self.options)) if self.options else found

    def head(self, series, name=None):
        dense = partial(layers.Dense, 3, name=name, **biased())
        if self.labels is PHRASES:
            return dense()(series)
        if self.activation == "unit":
            return layers.UnitNormalization()(dense()(series[:, 0]))
        return dense(self.activation)(series[:, 0])


def pair(kind, function, labels, activation=None, **options):
    return [LossCase(name, labels, activation, options) for name in (kind, function)]


LOGITS = {"from_logits": True}
SMOOTH = {"from_logits": True, "label_smoothing": 0.1}

LOSSES = [
    *pair("BinaryCrossentropy", "binary_crossentropy", BITS, "sigmoid"),
    LossCase("BinaryCrossentropy:logits", BITS, None, SMOOTH),
    LossCase("BinaryCrossentropy:chances", BITS, "hard_sigmoid"),
    *pair("BinaryFocalCrossentropy", "binary_focal_crossentropy", BITS, "sigmoid", apply_class_balancing=True),
    *pair("CategoricalCrossentropy", "categorical_crossentropy", ONE_HOT, "softmax"),
    LossCase("CategoricalCrossentropy:logits", ONE_HOT, None, SMOOTH),
    LossCase("CategoricalCrossentropy:chances", ONE_HOT, "softplus"),
    *pair("CategoricalFocalCrossentropy", "categorical_focal_crossentropy", ONE_HOT, "softmax"),
    *pair("CategoricalGeneralizedCrossEntropy", "categorical_generalized_cross_entropy", CLASS, "softmax", q=0.5),
    *pair("CategoricalHinge", "categorical_hinge", ONE_HOT),
    *pair("CosineSimilarity", "cosine_similarity", REAL),
    *pair("CTC", "ctc", PHRASES),
    *pair("Dice:axis", "dice:axis", BITS, "sigmoid", axis=1),
    *pair("Hinge", "hinge", BITS),
    LossCase("Hinge:signs", ALMOST_BITS),
    *pair("Huber", "huber", REAL),
    *pair("KLDivergence", "kl_divergence", ONE_HOT, "softmax"),
    *pair("LogCosh", "log_cosh", REAL),
    *pair("MeanAbsoluteError", "mean_absolute_error", REAL),
    *pair("MeanAbsolutePercentageError", "mean_absolute_percentage_error", 100 * POSITIVE),
    *pair("MeanSquaredError", "mean_squared_error", REAL),
    *(
        LossCase(f"MeanSquaredError:{way}", REAL, None, {"reduction": way})
        for way in ("sum", "mean_with_sample_weight")
    ),
    *pair("MeanSquaredLogarithmicError", "mean_squared_logarithmic_error", POSITIVE, "softplus"),
    *pair("Poisson", "poisson", POSITIVE, "exponential"),
    *pair("SparseCategoricalCrossentropy", "sparse_categorical_crossentropy", CLASS, "softmax"),
    LossCase("SparseCategoricalCrossentropy:ignoring", CLASS, None, {**LOGITS, "ignore_class": 1}),
    *pair("SquaredHinge", "squared_hinge", BITS),
    *pair("Tversky:axis", "tversky:axis", BITS, "sigmoid", axis=1),
]

# These are no sums over the samples.
BATCH_WIDE = [
    *pair("Circle", "circle", CLASS, "unit", gamma=2.0),
    *pair("Dice", "dice", BITS, "sigmoid"),
    *pair("Tversky", "tversky", BITS, "sigmoid"),
]
