"""One decoder block for every family that keras-hub's blocks cannot express. Its `Architecture` says what it has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras
from keras import ops

from whale.inputs.architecture import Architecture
from whale.ir import records
from whale.profiler.zoo.attention import GroupedAttention, LatentAttention
from whale.profiler.zoo.feedforward import Feedforward, Mixture, balancing_weight
from whale.profiler.zoo.parts import built, norm


@keras.saving.register_keras_serializable("whale")
class DecoderBlock(keras.Layer):
    """Attention and then a feed-forward layer, each of which adds to the residual stream.

    `architecture` describes a model of this one block, as JSON values. `correction` is its router's fixed bias.
    """

    def __init__(
        self,
        architecture: dict[str, Any],
        balancing: float = 0.0,
        correction: list[float] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self.spec = records.from_json(Architecture, architecture, f"The layer {self.name}")
        self.mixture: Mixture | None = None
        if self.spec.experts and not self.spec.dense_layers:
            self.mixture = Mixture(self.spec, balancing, correction, name="mixture", dtype=self.dtype_policy)

    @classmethod
    def of(cls, spec: Architecture, index: int, name: str) -> DecoderBlock:
        alone = replace(spec.with_layers([index]), name=spec.family, seq_len=None)
        return cls(records.to_json(alone, compact=True), balancing_weight(spec), name=name)

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        spec, dtype = self.spec, self.dtype_policy
        attention = LatentAttention if spec.key_value_rank else GroupedAttention
        self.attention = built(attention(spec, name="self_attention", dtype=dtype), x_shape)
        if self.mixture:
            self.mixture.build(x_shape)
        else:
            self.feedforward = built(Feedforward(spec, spec.intermediate, name="feedforward", dtype=dtype), x_shape)
        names = []
        if spec.norm_place != "after":
            names += ["self_attention_layernorm", "feedforward_layernorm"]
        if spec.norm_place != "before":
            names += ["self_attention_output_layernorm", "feedforward_output_layernorm"]
        self.norms = {name: built(norm(spec, name, dtype), x_shape) for name in names}
        self.dropout = keras.layers.Dropout(spec.dropout, name="residual_dropout", dtype=dtype)

    def call(self, x: Any, decoder_padding_mask: Any = None, training: bool | None = None) -> Any:
        attended = self.attention(self._normed(x, "self_attention_layernorm"), decoder_padding_mask, training=training)
        stream = x + self.dropout(self._normed(attended, "self_attention_output_layernorm"), training=training)
        x = self._normed(x if self.spec.parallel_residual else stream, "feedforward_layernorm")
        x = self.mixture(x, decoder_padding_mask, training=training) if self.mixture else self.feedforward(x)
        return stream + self.dropout(self._normed(x, "feedforward_output_layernorm"), training=training)

    def _normed(self, x: Any, name: str) -> Any:
        return self.norms[name](x) if name in self.norms else x

    def compute_output_shape(self, x_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return x_shape

    def get_config(self) -> dict[str, Any]:
        config = {"architecture": records.to_json(self.spec, compact=True)}
        if self.mixture:
            config |= {"balancing": self.mixture.balancing, "correction": self.mixture.correction.tolist()}
        return super().get_config() | config


@keras.saving.register_keras_serializable("whale")
class LookaheadLoss(keras.Layer):
    """Add the loss of `further` as a guess at the tokens `ahead` positions on, and pass `logits` through."""

    def __init__(self, ahead: int, weight: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.ahead, self.weight = ahead, weight

    def call(self, logits: Any, further: Any, token_ids: Any, padding_mask: Any, training: bool | None = None) -> Any:
        if training:
            targets, length = ops.roll(token_ids, -self.ahead, axis=1), ops.shape(token_ids)[1]
            losses = ops.sparse_categorical_crossentropy(targets, ops.cast(further, "float32"), from_logits=True)
            losses *= ops.cast(ops.arange(length) < length - self.ahead, "float32")  # the last have no target
            if padding_mask is not None:
                losses *= ops.cast(ops.roll(padding_mask, -self.ahead, axis=1), "float32")
            self.add_loss(self.weight * ops.mean(losses))
        return logits

    def compute_output_spec(self, logits: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        return keras.KerasTensor(logits.shape, logits.dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"ahead": self.ahead, "weight": self.weight}
