"""The feed-forward layers of a `DecoderBlock`: a dense one, or a mixture of experts.

A mixture is written as if every expert saw every token, with zero weight on those that were not chosen. That is the
form in which the profiler recognises routed experts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from whale.inputs.architecture import Architecture
from whale.profiler.zoo.parts import built, initializer

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu": lambda x: ops.gelu(x, approximate=False),
    "gelu_tanh": lambda x: ops.gelu(x, approximate=True),
    "relu": ops.relu,
    "relu2": lambda x: ops.square(ops.relu(x)),
    "silu": ops.silu,
}


def balancing_weight(spec: Architecture) -> float:
    """keras-hub's loss sums over layers and averages over the chosen experts; the config's weight means the reverse."""
    return spec.router_loss_weight * spec.experts_per_token / max(spec.layers - len(spec.dense_layers), 1)


def _gated(spec: Architecture, gate: Any, linear: Callable[[], Any]) -> Any:
    """The linear half is made last, so that the gate's ops stay with the product that they follow."""
    if spec.gate_limit is None:
        # In float32, as PyTorch's kernels compute it inside.
        return ops.cast(_ACTIVATIONS[spec.activation](ops.cast(gate, "float32")), gate.dtype) * linear()
    gate = ops.minimum(gate, spec.gate_limit)
    return gate * ops.sigmoid(gate * spec.gate_slope) * (ops.clip(linear(), -spec.gate_limit, spec.gate_limit) + 1)


class Feedforward(keras.Layer):
    def __init__(self, spec: Architecture, width: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec, self.width = spec, width

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        if self.spec.gated:
            self.gate = built(self._dense("gate", self.width), x_shape)
        self.widen = built(self._dense("intermediate", self.width), x_shape)
        self.narrow = built(self._dense("output", self.spec.hidden), (*x_shape[:-1], self.width))

    def _dense(self, role: str, width: int) -> keras.Layer:
        return keras.layers.Dense(
            width,
            use_bias=self.spec.feedforward_bias,
            kernel_initializer=initializer(self.spec),
            dtype=self.dtype_policy,
            name=f"feedforward_{role}_dense",
        )

    def call(self, x: Any) -> Any:
        if self.spec.gated:
            return self.narrow(_gated(self.spec, self.gate(x), lambda: self.widen(x)))
        return self.narrow(_ACTIVATIONS[self.spec.activation](self.widen(x)))


class Experts(keras.Layer):
    """Gated feed-forward layers, stacked. It gives (experts, tokens, hidden), from that or from (tokens, hidden)."""

    def __init__(self, spec: Architecture, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec = spec

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        hidden, width = self.spec.hidden, self.spec.expert_intermediate
        self.gate, self.gate_bias = self._weights("gate", hidden, width)
        self.widen, self.widen_bias = self._weights("intermediate", hidden, width)
        self.narrow, self.narrow_bias = self._weights("output", width, hidden)

    def _weights(self, role: str, before: int, after: int) -> tuple[keras.Variable, keras.Variable | None]:
        spec, name = self.spec, f"expert_feedforward_{role}"
        kernel = self.add_weight(
            shape=(spec.experts, before, after), initializer=initializer(spec), name=f"{name}_dense"
        )
        if not spec.feedforward_bias:
            return kernel, None
        return kernel, self.add_weight(shape=(spec.experts, 1, after), initializer="zeros", name=f"{name}_bias")

    def call(self, x: Any) -> Any:
        def product(x: Any, kernel: keras.Variable, bias: keras.Variable | None) -> Any:
            x = ops.einsum("th,ehm->etm" if len(x.shape) == 2 else "eth,ehm->etm", x, kernel)
            return x if bias is None else x + bias

        inner = _gated(
            self.spec, product(x, self.gate, self.gate_bias), lambda: product(x, self.widen, self.widen_bias)
        )
        return product(inner, self.narrow, self.narrow_bias)


class Mixture(keras.Layer):
    """Routed experts, beside any shared ones.

    `correction` is no weight, here as in Transformers: it is neither counted nor trained.
    """

    def __init__(self, spec: Architecture, balancing: float, correction: list[float] | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec, self.balancing = spec, balancing
        self.correction = np.array(correction or [0] * (spec.experts if spec.router_correction else 0), "float32")

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        spec, dtype = self.spec, self.dtype_policy
        tokens = (None, spec.hidden)
        router = keras.layers.Dense(
            spec.experts,
            use_bias=spec.router_bias,
            kernel_initializer=initializer(spec),
            dtype="float32",
            name="router",
        )
        self.router = built(router, tokens)
        self.experts = built(Experts(spec, name="experts", dtype=dtype), tokens)
        if spec.shared_intermediate:
            self.shared = built(Feedforward(spec, spec.shared_intermediate, name="shared", dtype=dtype), x_shape)

    def call(self, x: Any, padding_mask: Any = None, training: bool | None = None) -> Any:
        spec = self.spec
        tokens = ops.reshape(x, (-1, spec.hidden))
        logits = self.router(tokens)
        weights, indices = self._choose(logits)
        chosen = ops.one_hot(indices, spec.experts, dtype="float32")
        routing = self._by_expert(chosen * weights[..., None])
        if spec.router_scales_input:
            outputs = self.experts(tokens[None] * routing) * self._by_expert(chosen)
        else:
            outputs = self.experts(tokens) * routing
        routed = ops.reshape(ops.sum(outputs, axis=0), ops.shape(x))
        if training and self.balancing:
            from keras_hub.src.models.mixtral.mixtral_decoder import compute_load_balancing_loss

            loss = compute_load_balancing_loss(logits, spec.experts, spec.experts_per_token, padding_mask)
            self.add_loss(self.balancing * loss)
        return routed + self.shared(x) if spec.shared_intermediate else routed

    def _by_expert(self, choices: Any) -> Any:
        """From (tokens, choices, experts) to (experts, tokens, 1)."""
        return ops.cast(ops.transpose(ops.sum(choices, axis=1)), self.compute_dtype)[:, :, None]

    def _choose(self, logits: Any) -> tuple[Any, Any]:
        """Each token's experts, and before them their weights."""
        spec, count = self.spec, self.spec.experts_per_token
        if spec.router_correction or spec.expert_groups > 1:
            scores = ops.sigmoid(logits) if spec.router_scores == "sigmoid" else ops.softmax(logits)
            _, indices = ops.top_k(self._ranking(ops.stop_gradient(scores)), count)
            weights = ops.take_along_axis(scores, indices, axis=1)
        elif spec.router_scores == "sigmoid":  # which would round large logits to a tie
            best, indices = ops.top_k(logits, count)
            weights = ops.sigmoid(best)
        else:
            weights, indices = ops.top_k(ops.softmax(logits), count)
        if spec.router_normalises:
            weights /= ops.sum(weights, axis=-1, keepdims=True) + 1e-20
        return (weights if spec.router_scale == 1 else weights * spec.router_scale), indices

    def _ranking(self, scores: Any) -> Any:
        """DeepSeek chooses by corrected scores, among the experts of a token's best groups."""
        spec = self.spec
        if spec.router_correction:
            scores += self.correction
        if spec.expert_groups == 1:
            return scores
        grouped = ops.reshape(scores, (-1, spec.expert_groups, spec.experts // spec.expert_groups))
        leaders, _ = ops.top_k(grouped, 2 if spec.router_correction else 1)  # V3 rates a group by two, V2 by one
        _, groups = ops.top_k(ops.sum(leaders, axis=-1), spec.groups_per_token)
        is_open = ops.sum(ops.one_hot(groups, spec.expert_groups, dtype="float32"), axis=1) > 0
        return ops.reshape(ops.where(is_open[:, :, None], grouped, -np.inf), (-1, spec.experts))
