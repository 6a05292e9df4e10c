"""Small models with attention and routed experts, written in several of the ways that people do."""

import keras
import numpy as np
from keras import layers, ops

from tests import models

LENGTH, WIDTH, VOCABULARY = 7, 12, 19


class Attention(layers.Layer):
    """Causal, with grouped heads, and optionally a window."""

    def __init__(self, heads=6, groups=2, window=None):
        super().__init__()
        self.heads, self.groups, self.window = heads, groups, window
        self.query, self.key, self.value = (
            layers.EinsumDense("btw,whd->bthd", (None, n, 2)) for n in (heads, groups, groups)
        )
        self.out = layers.EinsumDense("bthd,hdw->btw", (None, WIDTH))

    def call(self, x, keep):
        key, value = (ops.repeat(made(x), self.heads // self.groups, 2) for made in (self.key, self.value))
        distance = ops.arange(x.shape[1])[:, None] - ops.arange(x.shape[1])
        seen = ops.logical_and(distance >= 0, distance < (self.window or x.shape[1]))
        seen = ops.logical_and(seen[None, None], keep[:, None, None, :])
        scores = ops.where(seen, ops.einsum("bqhd,bkhd->bhqk", self.query(x), key) * 0.7, -1e9)
        return self.out(ops.einsum("bhqk,bkhd->bqhd", ops.softmax(scores), value))


class Experts(layers.Layer):
    """The last expert gets no token, and the first most of them. `flat` takes the tokens as one list."""

    def __init__(self, count=6, flat=True, biased=False, leaks=False):
        super().__init__()
        self.count, self.flat, self.leaks = count, flat, leaks
        self.router = layers.Dense(count, use_bias=False)
        self.up, self.down = self.add_weight((count, WIDTH, 10)), self.add_weight((count, 10, WIDTH))
        self.bias = self.add_weight((count, 1, WIDTH)) if biased else None

    def call(self, x):
        tokens = ops.reshape(x, (-1, WIDTH)) if self.flat else x
        favour = np.array([1.0] + [0.0] * (self.count - 2) + [-50.0], "float32")
        shares, chosen = ops.top_k(ops.softmax(self.router(tokens) + favour), 2)
        routing = ops.sum(ops.one_hot(chosen, self.count) * shares[..., None], -2)
        routing = routing + 0.01 if self.leaks else routing
        if not self.flat:
            made = ops.einsum("ebtm,emw->ebtw", ops.gelu(ops.einsum("btw,ewm->ebtm", tokens, self.up)), self.down)
            return ops.einsum("ebtw,bte->btw", made, routing)
        made = ops.einsum("etm,emw->etw", ops.gelu(ops.einsum("tw,ewm->etm", tokens, self.up)), self.down)
        made = made if self.bias is None else made + self.bias
        return ops.reshape(ops.sum(made * ops.transpose(routing)[:, :, None], 0), ops.shape(x))


def decoder(windows=(None, 3), experts=None):
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for number, window in enumerate(windows):
        x += Attention(window=window)(layers.RMSNormalization()(x), ops.not_equal(tokens, 0))
        x += Experts(**experts[number])(x) if experts else layers.Dense(WIDTH)(layers.Dense(16, "gelu")(x))
    return models.compiled(tokens, layers.Dense(VOCABULARY)(x))


def mixture():
    return decoder(experts=({"biased": True}, {"flat": False}))


def padded_data():
    """Each row ends in its own amount of padding, which the loss leaves out."""
    tokens = 1 + models.integers(VOCABULARY - 1, 30, LENGTH + 1)
    tokens[np.arange(LENGTH + 1) > 3 + np.arange(30)[:, None] % 5] = 0
    return models.batches(tokens[:, :-1], tokens[:, 1:], (tokens[:, 1:] > 0).astype("float32"), batch=6)
