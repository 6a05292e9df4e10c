"""Price an op from the most similar ops that were timed on its device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import log
from statistics import pvariance
from typing import NamedTuple

from whale.costmodel import kernels
from whale.ir.cluster import Device, OpTime

STREAM = "stream"  # the type of a timing that is no op's: one kernel of an optimizer's update
_FIXED_S = 5e-6  # what a kernel takes whatever its size, as far as scaling a measurement goes
_TRAFFIC_WEIGHTS = (1.0, 0.5, 2.0, 0.25, 4.0, 8.0)
_LEAST_TO_FIT = 4


class _Curve(NamedTuple):
    """How a pass's time grows with its op. A CPU's product packs its operands first, so there the two terms add up."""

    rates: kernels.Rates
    traffic_weight: float | None  # None: a roofline

    def seconds(self, flops: float, size: float) -> float:
        if self.traffic_weight is None:
            return kernels.roofline_s(self.rates, flops, size)
        return flops / self.rates.flops_per_s + self.traffic_weight * size / self.rates.bytes_per_s

    def ratio(self, found: OpTime, seconds: float) -> float:
        return seconds / (_FIXED_S + self.seconds(found.flops, found.bytes))


class _Timed(NamedTuple):
    """An op's times as multiples of its curves. The backward one is for each gradient."""

    op: OpTime
    forward: float
    backward: float


def _curve(device: Device, timings: Sequence[tuple[OpTime, float]]) -> _Curve:
    """The one that leaves the timings' ratios closest together."""
    rates = kernels.rates_of(device, timings[0][0].dtype)
    products = [(found, seconds) for found, seconds in timings if found.flops and seconds > 0]
    if device.kind == "gpu" or len(products) < _LEAST_TO_FIT:
        return _Curve(rates, None)
    curves = (_Curve(rates, weight) for weight in _TRAFFIC_WEIGHTS)
    return min(curves, key=lambda curve: pvariance([log(curve.ratio(*timing)) for timing in products]))


@lru_cache(maxsize=1024)
def _fitted(device: Device, alike: tuple[OpTime, ...]) -> tuple[_Curve, _Curve, list[_Timed]]:
    forwards = [(found, found.forward_s) for found in alike]
    backwards = [(found, found.backward_s / max(1, found.gradients)) for found in alike]
    forward, backward = _curve(device, forwards), _curve(device, backwards)
    pairs = zip(forwards, backwards, strict=True)
    return (
        forward,
        backward,
        [_Timed(first[0], forward.ratio(*first), backward.ratio(*second)) for first, second in pairs],
    )


class MeasuredOps:
    def __init__(self, times: Sequence[OpTime], device: Device) -> None:
        self._device = device
        self._alike: dict[tuple[str, str], list[OpTime]] = {}
        for found in times:
            if found.device == device.name:
                self._alike.setdefault((found.type, found.dtype), []).append(found)

    def __bool__(self) -> bool:
        return bool(self._alike)

    def _like(self, type: str, dtype: str, gradients: int) -> tuple[_Curve, _Curve, list[_Timed]] | None:
        alike = tuple(found for found in self._alike.get((type, dtype), ()) if found.gradients or not gradients)
        return _fitted(self._device, alike) if alike else None

    def times(self, type: str, dtype: str, flops: float, size: float, gradients: int) -> tuple[float, float] | None:
        """Forward and backward seconds: those of the nearest ops in FLOPs and bytes, scaled along their curves."""
        if (like := self._like(type, dtype, gradients)) is None:
            return None
        total = forward = backward = 0.0
        for timed in like[2]:
            distance = abs(log((1 + flops) / (1 + timed.op.flops))) + abs(log((1 + size) / (1 + timed.op.bytes)))
            weight = (0.01 + distance + abs(gradients - timed.op.gradients)) ** -3
            forward += timed.forward * weight
            backward += timed.backward * weight
            total += weight
        forward_s, backward_s = (_FIXED_S + curve.seconds(flops, size) for curve in like[:2])
        return forward_s * forward / total, backward_s * gradients * backward / total

    def least(self, type: str, dtype: str, flops: float, size: float, gradients: int) -> tuple[float, float] | None:
        """What `times` adds up to at least, however the op is cut into parts."""
        if (like := self._like(type, dtype, gradients)) is None:
            return None
        forward, backward, alike = like
        return (
            forward.seconds(flops, size) * min(timed.forward for timed in alike),
            backward.seconds(flops, size) * gradients * min(timed.backward for timed in alike),
        )
