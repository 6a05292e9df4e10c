"""A config's `rope_scaling` or `rope_parameters`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from whale.errors import InputError
from whale.inputs.architecture import Architecture, Llama3Scaling, LongRope, Yarn
from whale.inputs.documents import Number, OpenDocument
from whale.inputs.families.base import OWN_MODEL, AtLeastOne, Choice, Positions, Positive

Fraction = Annotated[Positive, Field(le=1)]
_Factors = Annotated[tuple[Positive, ...], Field(max_length=2**19)]


class Rope(OpenDocument):
    rope_type: Choice | None = None
    type: Choice = "default"  # its older name
    rope_theta: AtLeastOne | None = None
    partial_rotary_factor: Fraction | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class _Linear(OpenDocument):
    factor: AtLeastOne


class _Llama3(_Linear):
    low_freq_factor: Annotated[Number, Field(ge=1e-3)]
    high_freq_factor: Number
    original_positions: Positions = Field(alias="original_max_position_embeddings")


class _Stretch(OpenDocument):
    factor: AtLeastOne | None = None  # by default, the model's length over the original
    attention_factor: Positive | None = None
    original_positions: Positions | None = Field(None, alias="original_max_position_embeddings")


class _Yarn(_Stretch):
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    mscale: Number = 0
    mscale_all_dim: Number = 0


class _Long(_Stretch):
    short_factor: _Factors
    long_factor: _Factors


def with_scaling(model: Architecture, content: object, original_positions: int | None) -> Architecture:
    """`model` has its `rope_theta` and `rope_dim`. `original_positions` is what the config's top level says."""
    kind = Rope.model_validate(content).kind
    if kind in ("default", "mrope"):  # M-RoPE differs only at the positions of images
        return model
    if kind == "linear":
        return replace(model, rope_linear_factor=_Linear.model_validate(content).factor)
    if kind == "llama3":
        scaling = Llama3Scaling(**_Llama3.model_validate(content).model_dump())
        if scaling.high_freq_factor < scaling.low_freq_factor:
            raise InputError(f"high_freq_factor is {scaling.high_freq_factor:g}. Raise it to low_freq_factor or more.")
        return replace(model, rope_llama3=scaling)
    if kind == "longrope" or (model.family == "phi3" and kind in ("su", "yarn")):  # Phi-3's older names for it
        return _with_long(model, _Long.model_validate(content), original_positions)
    if kind == "yarn":
        return _with_yarn(model, _Yarn.model_validate(content), original_positions)
    raise InputError(
        f"the type {kind!r} cannot be built. Use linear, llama3, yarn or longrope, or remove it, which changes no "
        f"parameter count or cost, {OWN_MODEL}"
    )


def _with_yarn(model: Architecture, given: _Yarn, original_positions: int | None) -> Architecture:
    if model.rope_theta <= 1:
        raise InputError("YaRN needs a rope_theta over 1. Raise it.")
    original = original_positions or given.original_positions or model.positions
    factor = given.factor or model.positions / original

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    is_weighted = given.mscale and given.mscale_all_dim
    amplitude = magnitude(given.mscale) / magnitude(given.mscale_all_dim) if is_weighted else magnitude(1)
    if model.key_value_rank:  # DeepSeek scales all of a score, and not just its rotated part
        model = replace(model, score_scale=magnitude(given.mscale_all_dim) ** 2 / math.sqrt(model.head_dim))
    yarn = Yarn(factor, given.beta_fast, given.beta_slow, original, given.truncate)
    return replace(model, rope_yarn=yarn, rope_amplitude=given.attention_factor or amplitude)


def _with_long(model: Architecture, given: _Long, original_positions: int | None) -> Architecture:
    if not len(given.short_factor) == len(given.long_factor) == model.rope_dim // 2:
        raise InputError(f"short_factor and long_factor must each list {model.rope_dim // 2} numbers. Correct them.")
    original = original_positions or given.original_positions or model.positions
    factor = given.factor or model.positions / original
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    scaling = LongRope(given.short_factor, given.long_factor, original)
    return replace(model, rope_long=scaling, rope_amplitude=given.attention_factor or amplitude)
