"""The attention of a `DecoderBlock`, as a product, masks, one softmax and a product.

That is the form in which the profiler recognises attention. Each projection keeps the heads as a dim of its kernel, so
that `tp` splits them.
"""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from whale.inputs.architecture import Architecture
from whale.profiler.zoo.parts import built, initializer, rms_norm
from whale.profiler.zoo.rotation import rotated

_HIDDEN_SCORE = -1e9
_LATENT_EPSILON = 1e-6  # DeepSeek's norms of the latents do not follow the config


class _Attention(keras.Layer):
    """`spec` describes a model of one block. A subclass projects the queries, keys and values."""

    def __init__(self, spec: Architecture, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec = spec

    def build_projections(self) -> None:
        raise NotImplementedError

    def project(self, x: Any) -> tuple[Any, Any, Any]:
        """Queries, keys and values, each (batch, length, heads, size)."""
        raise NotImplementedError

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        spec = self.spec
        self.build_projections()
        if spec.sinks:
            self.sinks = self.add_weight(shape=(spec.heads,), initializer=initializer(spec), name="sinks")
        self.softmax = keras.layers.Softmax(dtype="float32", name="attention_softmax")
        self.dropout = keras.layers.Dropout(spec.attention_dropout, dtype=self.dtype_policy, name="attention_dropout")
        mixed = (spec.heads, spec.value_dim or spec.head_dim)
        self.combine = self._projection("attention_output", "bquh,uhm->bqm", mixed, (spec.hidden,), spec.output_bias)

    def _projection(
        self, name: str, equation: str, before: tuple[int, ...], after: tuple[int, ...], bias: bool
    ) -> keras.Layer:
        layer = keras.layers.EinsumDense(
            equation,
            (None, *after),
            bias_axes=equation[-len(after) :] if bias else None,
            kernel_initializer=initializer(self.spec),
            dtype=self.dtype_policy,
            name=name,
        )
        return built(layer, (None, None, *before))

    def _to_heads(self, name: str, width: int, heads: int, size: int, bias: bool = False) -> keras.Layer:
        return self._projection(name, "bqm,muh->bquh", (width,), (heads, size), bias)

    def call(self, x: Any, padding_mask: Any = None, training: bool | None = None) -> Any:
        spec = self.spec
        query, key, value = self.project(x)
        scores = ops.einsum("bquh,bkuh->buqk", query, key)
        scale = spec.score_scale or spec.head_dim**-0.5
        scores = ops.tanh(scores * (scale / spec.score_cap)) * spec.score_cap if spec.score_cap else scores * scale
        visible = self._visible(ops.shape(x)[1], padding_mask)
        weights = self._softmax_with_sinks(scores, visible) if spec.sinks else self.softmax(scores, visible)
        weights = self.dropout(ops.cast(weights, self.compute_dtype), training=training)
        return self.combine(ops.einsum("buqk,bkuh->bquh", weights, value))

    def _visible(self, length: Any, padding_mask: Any) -> Any:
        """Which keys each query sees, as (batch or 1, 1, queries, keys)."""
        spec = self.spec
        queries, keys = ops.arange(length)[:, None], ops.arange(length)[None, :]
        visible = queries >= keys
        if spec.sliding_window and not spec.full_attention_layers:
            visible = ops.logical_and(visible, queries < keys + spec.sliding_window)
        if spec.attention_chunk and not spec.full_attention_layers:
            visible = ops.logical_and(visible, ops.equal(queries // spec.attention_chunk, keys // spec.attention_chunk))
        visible = visible[None, None]
        if padding_mask is None:
            return visible
        return ops.logical_and(visible, ops.cast(padding_mask, "bool")[:, None, None, :])

    def _softmax_with_sinks(self, scores: Any, visible: Any) -> Any:
        """A head's sink is the score of one more key, which has no value."""
        scores = ops.where(visible, ops.cast(scores, "float32"), _HIDDEN_SCORE)
        sinks = ops.broadcast_to(ops.cast(self.sinks, "float32")[None, :, None, None], (*ops.shape(scores)[:3], 1))
        return self.softmax(ops.concatenate([scores, sinks], axis=-1))[..., :-1]


class GroupedAttention(_Attention):
    """Several query heads may share one head of keys and values."""

    def build_projections(self) -> None:
        spec = self.spec
        self.query = self._to_heads("query", spec.hidden, spec.heads, spec.head_dim, spec.qkv_bias)
        self.key = self._to_heads("key", spec.hidden, spec.key_value_heads, spec.head_dim, spec.qkv_bias)
        self.value = self._to_heads("value", spec.hidden, spec.key_value_heads, spec.head_dim, spec.qkv_bias)
        self.query_norm = self._norm("query_layernorm", spec.heads)
        self.key_norm = self._norm("key_layernorm", spec.key_value_heads)

    def _norm(self, name: str, heads: int) -> keras.Layer | None:
        spec, dtype = self.spec, self.dtype_policy
        shape = (None, None, heads, spec.head_dim)
        if spec.qk_norm == "all_heads":
            return built(keras.layers.RMSNormalization([-2, -1], spec.norm_epsilon, name=name, dtype=dtype), shape)
        return built(rms_norm(spec.norm_epsilon, name, dtype), shape) if spec.qk_norm == "head" else None

    def project(self, x: Any) -> tuple[Any, Any, Any]:
        query = self._prepared(self.query(x), self.query_norm)
        if self.spec.unrotated_layers and self.spec.temperature:
            steps = ops.cast((ops.arange(ops.shape(x)[1]) + 1) // self.spec.temperature_step, "float32")
            query *= ops.cast(1 + self.spec.temperature * ops.log1p(steps), query.dtype)[None, :, None, None]
        key = self._prepared(self.key(x), self.key_norm)
        value = self.value(x)
        groups = self.spec.heads // self.spec.key_value_heads
        if groups > 1:
            key, value = ops.repeat(key, groups, axis=2), ops.repeat(value, groups, axis=2)
        return query, key, value

    def _prepared(self, x: Any, norm: keras.Layer | None) -> Any:
        """Normalise and rotate queries or keys."""
        spec = self.spec
        x = norm(x) if norm else x
        if spec.unrotated_layers:
            return x
        if spec.rope_dim == spec.head_dim:
            x = rotated(spec, x)
        else:
            turning, fixed = ops.split(x, [spec.rope_dim], axis=-1)
            x = ops.concatenate([rotated(spec, turning), fixed], axis=-1)
        return ops.rms_normalization(x, epsilon=spec.norm_epsilon) if spec.qk_norm == "rotated" else x


class LatentAttention(_Attention):
    """DeepSeek's: all heads' keys and values come from one narrow latent, and share the rotated end of their keys."""

    def build_projections(self) -> None:
        spec = self.spec
        if spec.query_rank:
            self.query_latent = self._to_latent("query_latent", spec.query_rank)
            self.query_norm = self._latent_norm("query_layernorm", spec.query_rank)
        self.query = self._to_heads("query", spec.query_rank or spec.hidden, spec.heads, spec.head_dim)
        self.key_value_latent = self._to_latent("key_value_latent", spec.key_value_rank + spec.rope_dim)
        self.key_value_norm = self._latent_norm("key_value_layernorm", spec.key_value_rank)
        size = spec.head_dim - spec.rope_dim + spec.value_dim
        self.key_value = self._to_heads("key_value", spec.key_value_rank, spec.heads, size)

    def _to_latent(self, name: str, width: int) -> keras.Layer:
        return self._projection(name, "bqm,mr->bqr", (self.spec.hidden,), (width,), self.spec.qkv_bias)

    def _latent_norm(self, name: str, width: int) -> keras.Layer:
        return built(rms_norm(_LATENT_EPSILON, name, self.dtype_policy), (None, None, width))

    def project(self, x: Any) -> tuple[Any, Any, Any]:
        spec = self.spec
        fixed_dim = spec.head_dim - spec.rope_dim
        query = self.query(self.query_norm(self.query_latent(x)) if spec.query_rank else x)
        fixed, turning = ops.split(query, [fixed_dim], axis=-1)
        query = ops.concatenate([fixed, rotated(spec, turning)], axis=-1)

        latent, turning = ops.split(self.key_value_latent(x), [spec.key_value_rank], axis=-1)
        shared = rotated(spec, turning[:, :, None, :])
        fixed, value = ops.split(self.key_value(self.key_value_norm(latent)), [fixed_dim], axis=-1)
        shared = ops.broadcast_to(shared, (*ops.shape(fixed)[:3], spec.rope_dim))
        return query, ops.concatenate([fixed, shared], axis=-1), value
