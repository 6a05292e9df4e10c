"""Low-rank adapters (LoRA) on a layer that is already built. It rests on private calls into Keras.

Keras's own `enable_lora` factors only a kernel's last dim, so an adapter on attention is not of low rank, and it adds
the product to the kernel, so a step pays for the whole kernel's gradient.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np


class AdaptedDense(keras.layers.EinsumDense):
    """`x kernel + (x lora_a) lora_b`. It is saved as the plain layer whose kernel gives the same."""

    lora_a: keras.Variable  # (*inputs, rank)
    lora_b: keras.Variable  # (rank, *outputs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        plain = super().call(inputs)  # first, so that a plan's name for the layer still means its kernel
        operands, result = self.equation.split("->")
        x, kernel = operands.split(",")
        summed = len(self.lora_a.shape) - 1
        narrow = keras.ops.einsum(f"{x},{kernel[:summed]}z->{x[:-summed]}z", inputs, self.lora_a)
        return plain + keras.ops.einsum(f"{x[:-summed]}z,z{kernel[summed:]}->{result}", narrow, self.lora_b)

    def save_own_variables(self, store: Any) -> None:
        store["0"] = self.kernel.numpy() + np.tensordot(self.lora_a.numpy(), self.lora_b.numpy(), 1)
        if self.bias is not None:
            store["1"] = self.bias

    def load_own_variables(self, store: Any) -> None:
        self.kernel.assign(store["0"])
        if self.bias is not None:
            self.bias.assign(store["1"])
        self.lora_b.assign(np.zeros(self.lora_b.shape))


def adapt(layer: keras.layers.EinsumDense, rank: int) -> None:
    """The layer's equation must sum over the last dims of its input and the first of its kernel."""
    x, kernel = layer.equation.split("->")[0].split(",")
    summed, shape = len(set(x) & set(kernel)), tuple(layer.kernel.shape)
    bound = math.prod(shape[:summed]) ** -0.5  # as PEFT starts them
    layer.__class__ = AdaptedDense
    with ExitStack() as scopes:
        for name in layer.kernel.path.split("/")[:-2]:
            scopes.enter_context(keras.name_scope(name))
        layer._tracker.unlock()
        scopes.callback(layer._tracker.lock)
        uniform = keras.initializers.RandomUniform(-bound, bound)
        layer.lora_a = layer.add_weight(shape=(*shape[:summed], rank), initializer=uniform, name="lora_a")
        layer.lora_b = layer.add_weight(shape=(rank, *shape[summed:]), initializer="zeros", name="lora_b")
