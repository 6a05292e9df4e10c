"""The dense decoders with rotary positions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Number, Whole
from whale.inputs.families.base import (
    OWN_MODEL,
    Activation,
    AtLeastOne,
    Dropout,
    Epsilon,
    Family,
    Heads,
    LayerIndex,
    Layers,
    Off,
    Positions,
    Positive,
    Vocabulary,
    Width,
    only,
)
from whale.inputs.families.rope import Fraction, Rope, with_scaling
from whale.ir.records import naming


class Rotary(Family):
    rotates_a_part: ClassVar[bool] = False  # whether `partial_rotary_factor` counts

    head_dim: Width | None = None
    key_value_heads: Heads | None = Field(None, alias="num_key_value_heads")  # null: one for each query head
    attention_dropout: Dropout = 0
    rope_theta: AtLeastOne = 1e4
    rope_scaling: object = None
    rope_parameters: object = Field({})  # Transformers 5 moved the two keys above into this
    partial_rotary_factor: Fraction = 1
    # Megatron's names. Transformers builds no such layers, whatever `num_nextn_predict_layers` says.
    mtp_layers: Annotated[Whole, Field(ge=0, le=8)] = Field(0, alias="mtp_num_layers")
    mtp_loss_scaling_factor: Positive = 0.1

    def completed(self, model: Architecture) -> Architecture:
        model = super().completed(model)
        if model.heads % model.key_value_heads:
            given = f"num_key_value_heads ({model.key_value_heads})"
            raise InputError(f"{given} does not divide {self.shown('heads')}. Change it.")
        key, content = self.rope_settings()
        with naming(key):
            rope = Rope.model_validate(content)
        part = rope.partial_rotary_factor or self.partial_rotary_factor
        if part != 1 and not self.rotates_a_part:
            raise InputError(f"partial_rotary_factor: {model.family} rotates whole heads. Set it to 1, {OWN_MODEL}")
        rope_dim = model.rope_dim or int(model.head_dim * part)
        if rope_dim % 2 or not rope_dim:
            rotated = "head_dim" if rope_dim == model.head_dim else "number of rotated dims in a head"
            raise InputError(f"rotary positions need an even {rotated}, not {rope_dim}. Change it.")
        model = replace(model, rope_theta=rope.rope_theta or model.rope_theta, rope_dim=rope_dim)
        if self.mtp_layers:
            model = replace(model, mtp_loss_weight=self.mtp_loss_scaling_factor)
        with naming(key):
            return with_scaling(model, content, self.original_positions())

    def rope_settings(self) -> tuple[str, object]:
        key = "rope_parameters" if self.rope_scaling is None else "rope_scaling"
        return key, getattr(self, key)

    def original_positions(self) -> int | None:
        return None


class Biased(Rotary):
    """One key gives all of attention's projections a bias."""

    qkv_bias: bool = Field(False, alias="attention_bias")

    def completed(self, model: Architecture) -> Architecture:
        return replace(super().completed(model), output_bias=self.qkv_bias)


class Windowed(Rotary):
    sliding_window: Positions | None = 4096  # null turns it off
    layer_types: object = None

    def completed(self, model: Architecture) -> Architecture:
        model = super().completed(model)
        if not self.window():
            return replace(model, sliding_window=None)
        full = full_layers(self.layer_types, "sliding_attention", self.layers)
        if full is None:
            full = tuple(filter(self.sees_everything, range(self.layers)))
        return replace(model, full_attention_layers=full)

    def window(self) -> int | None:
        return self.sliding_window

    def sees_everything(self, layer: int) -> bool:
        """Whether a layer ignores the window, where `layer_types` does not say."""
        return False


def full_layers(kinds: object, other: str, layers: int) -> tuple[int, ...] | None:
    """The layers with full attention, if `layer_types` was given. The rest must be of the `other` type."""
    if not kinds:
        return None
    if not isinstance(kinds, list) or not kinds.count("full_attention") + kinds.count(other) == len(kinds) == layers:
        raise InputError(f"layer_types: list full_attention or {other} for all {layers} layers.")
    return tuple(at for at, kind in enumerate(kinds) if kind == "full_attention")


class Llama(Biased):
    feedforward_bias: bool = Field(False, alias="mlp_bias")


class Mistral(Windowed):
    key_value_heads: Heads | None = Field(8, alias="num_key_value_heads")
    positions: Positions = Field(131072, alias="max_position_embeddings")


class Qwen(Windowed):
    key_value_heads: Heads | None = Field(32, alias="num_key_value_heads")
    positions: Positions = Field(32768, alias="max_position_embeddings")
    use_sliding_window: bool = False
    max_window_layers: LayerIndex = 28  # so many of the first layers have no window

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def sees_everything(self, layer: int) -> bool:
        return layer < self.max_window_layers


class Qwen2(Qwen):
    fixed: ClassVar = {"qkv_bias": True}


class Qwen3(Qwen, Biased):
    fixed: ClassVar = {"qk_norm": "head"}

    head_dim: Width | None = 128


class Gemma2(Windowed, Biased):
    fixed: ClassVar = {"norm_place": "both", "norm_offset": 1.0}

    head_dim: Width | None = 256
    key_value_heads: Heads | None = Field(4, alias="num_key_value_heads")
    positions: Positions = Field(8192, alias="max_position_embeddings")
    activation: Activation = Field("gelu_tanh", alias="hidden_activation")
    tied: bool = Field(True, alias="tie_word_embeddings")
    query_pre_attn_scalar: Positive = 256
    score_cap: Positive | None = Field(50, alias="attn_logit_softcapping")
    logit_cap: Positive | None = Field(30, alias="final_logit_softcapping")
    use_bidirectional_attention: Off = False

    def completed(self, model: Architecture) -> Architecture:
        model = super().completed(model)
        return replace(model, score_scale=self.query_pre_attn_scalar**-0.5, embedding_scale=math.sqrt(self.hidden))

    def sees_everything(self, layer: int) -> bool:
        return layer % 2 == 1


class Gemma3(Gemma2):
    fixed: ClassVar = {**Gemma2.fixed, "qk_norm": "head"}

    # The published configs leave these two out where they are at their defaults.
    classes: Vocabulary = Field(262208, alias="vocab_size")
    heads: Heads = Field(8, alias="num_attention_heads")
    positions: Positions = Field(131072, alias="max_position_embeddings")
    score_cap: Annotated[Positive | None, only(None)] = Field(None, alias="attn_logit_softcapping")
    logit_cap: Positive | None = Field(None, alias="final_logit_softcapping")
    rope_theta: AtLeastOne = 1e6
    window_rope_theta: AtLeastOne = Field(1e4, alias="rope_local_base_freq")
    sliding_window_pattern: Layers = 6

    def completed(self, model: Architecture) -> Architecture:
        with naming("rope_parameters.sliding_attention"):
            local = Rope.model_validate(self._rope_of("sliding_attention") or {})
            if local.kind != "default":
                raise InputError(f"Whale scales the rotation of full attention only. Use the type default, {OWN_MODEL}")
        return replace(super().completed(model), window_rope_theta=local.rope_theta or self.window_rope_theta)

    def rope_settings(self) -> tuple[str, object]:
        full = self._rope_of("full_attention")
        return ("rope_parameters.full_attention", full) if full and not self.rope_scaling else super().rope_settings()

    def _rope_of(self, layer_type: str) -> object:
        return self.rope_parameters.get(layer_type) if isinstance(self.rope_parameters, Mapping) else None

    def sees_everything(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern == 0


class Phi3(Windowed):
    rotates_a_part: ClassVar = True

    positions: Positions = Field(4096, alias="max_position_embeddings")
    original_max_position_embeddings: Positions = 4096
    norm_epsilon: Epsilon = Field(1e-5, alias="rms_norm_eps")
    sliding_window: Positions | None = None
    dropout: Dropout = Field(0, alias="resid_pdrop")

    def original_positions(self) -> int | None:
        return self.original_max_position_embeddings


class Olmo2(Biased):
    fixed: ClassVar = {"norm_place": "after", "qk_norm": "all_heads"}

    norm_epsilon: Epsilon = Field(1e-5, alias="rms_norm_eps")


class GptNeoX(Biased):
    fixed: ClassVar = {"norm": "layer", "gated": False, "feedforward_bias": True}
    rotates_a_part: ClassVar = True

    activation: Activation = Field("gelu", alias="hidden_act")
    norm_epsilon: Epsilon = Field(1e-5, alias="layer_norm_eps")
    qkv_bias: bool = Field(True, alias="attention_bias")
    dropout: Dropout = Field(0, alias="hidden_dropout")
    parallel_residual: bool = Field(True, alias="use_parallel_residual")
    rope_theta: AtLeastOne = Field(1e4, alias="rotary_emb_base")
    partial_rotary_factor: Fraction = Field(0.25, alias="rotary_pct")

    def completed(self, model: Architecture) -> Architecture:
        plain_heads = replace(model, head_dim=0, key_value_heads=0)  # whatever other keys say
        return replace(super().completed(plain_heads), embedding_dropout=self.dropout)


class Nemotron(Llama):
    fixed: ClassVar = {"norm": "layer", "norm_offset": 1.0, "gated": False}
    rotates_a_part: ClassVar = True

    positions: Positions = Field(4096, alias="max_position_embeddings")
    activation: Activation = Field("relu2", alias="hidden_act")
    norm_epsilon: Epsilon = Field(1e-5, alias="norm_eps")
    initializer_stddev: Annotated[Number, Field(ge=1e-9, le=10)] = Field(0.0134, alias="initializer_range")
    partial_rotary_factor: Fraction = 0.5
