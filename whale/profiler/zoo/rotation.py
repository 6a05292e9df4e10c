"""Rotary positions, with each way to stretch them to a longer context."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from keras import ops

from whale.inputs.architecture import Architecture, Llama3Scaling, Yarn


def rotated(spec: Architecture, x: Any) -> Any:
    """Turn pairs of each head's dims by its position. `x` is (batch, length, heads, `rope_dim`).

    Interleaved pairs come out as two halves. That is the same for queries and keys, so no score changes.
    """
    length = ops.shape(x)[1]
    frequencies, amplitude = _frequencies(spec, length)
    angles = ops.arange(length, dtype="float32")[None, :, None, None] * ops.tile(frequencies, [2])
    cos, sin = (ops.cast(wave(angles) * amplitude, x.dtype) for wave in (ops.cos, ops.sin))
    if spec.rope_interleaved:
        first, second = x[..., 0::2], x[..., 1::2]
        x = ops.concatenate([first, second], axis=-1)
    else:
        first, second = ops.split(x, 2, axis=-1)
    return x * cos + ops.concatenate([-second, first], axis=-1) * sin


def _frequencies(spec: Architecture, length: Any) -> tuple[Any, float]:
    """In radians for each position, with the factor on the cosines and sines."""
    exponents = -np.arange(0, spec.rope_dim, 2) / spec.rope_dim
    if spec.window_rope_theta and not spec.full_attention_layers:
        return np.float32(spec.window_rope_theta**exponents), 1.0
    plain = spec.rope_theta**exponents
    if scaling := spec.rope_long:
        short, long = (np.float32(plain / factors) for factors in (scaling.short_factors, scaling.long_factors))
        return ops.where(length > scaling.original_positions, long, short), spec.rope_amplitude
    if spec.rope_yarn:
        factor, stretched = spec.rope_yarn.factor, _yarn_ramp(spec, spec.rope_yarn)
    elif spec.rope_llama3:
        factor, stretched = spec.rope_llama3.factor, _llama3_ramp(plain, spec.rope_llama3)
    else:
        factor, stretched = spec.rope_linear_factor, np.ones_like(plain)
    return np.float32(plain * (1 - stretched + stretched / factor)), spec.rope_amplitude


def _yarn_ramp(spec: Architecture, yarn: Yarn) -> np.ndarray:
    """How far each frequency is stretched, from 0 to 1."""

    def pair_that_turns(times: float) -> float:
        return spec.rope_dim / 2 * math.log(yarn.original_positions / (2 * math.pi * times), spec.rope_theta)

    start, end = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, spec.rope_dim - 1)
    return np.clip((np.arange(spec.rope_dim // 2) - start) / (end - start or 1e-3), 0, 1)


def _llama3_ramp(plain: np.ndarray, scaling: Llama3Scaling) -> np.ndarray:
    turns = plain * scaling.original_positions / (2 * math.pi)
    width = scaling.high_freq_factor - scaling.low_freq_factor
    return np.clip((scaling.high_freq_factor - turns) / (width or 1e-9), 0, 1)
