"""Price an op from the most similar op that was timed on its device."""

from __future__ import annotations

from collections.abc import Sequence
from math import log

from whale.costmodel import kernels
from whale.ir.cluster import Device, OpTime

STREAM = "stream"  # the type of a timing that is no op's: one of a chain of elementwise kernels
_FIXED_S = 5e-6  # what a kernel takes whatever its size, as far as scaling a measurement goes


class MeasuredOps:
    def __init__(self, times: Sequence[OpTime], device: Device) -> None:
        self._device = device
        self._alike: dict[tuple[str, str], list[OpTime]] = {}
        for found in times:
            if found.device == device.name:
                self._alike.setdefault((found.type, found.dtype), []).append(found)

    def __bool__(self) -> bool:
        return bool(self._alike)

    def times(self, type: str, dtype: str, flops: float, size: float, gradients: int) -> tuple[float, float] | None:
        """Forward and backward seconds: those of the nearest ops in FLOPs and bytes, scaled as their rooflines are."""
        alike = [found for found in self._alike.get((type, dtype), ()) if found.gradients or not gradients]
        if not alike:
            return None
        rates = kernels.rates_of(self._device, dtype)
        roofline_s = _FIXED_S + kernels.roofline_s(rates, flops, size)
        total = forward_s = backward_s = 0.0
        for found in alike:
            distance = abs(log((1 + flops) / (1 + found.flops))) + abs(log((1 + size) / (1 + found.bytes)))
            weight = (0.01 + distance + abs(gradients - found.gradients)) ** -3
            scale = weight * roofline_s / (_FIXED_S + kernels.roofline_s(rates, found.flops, found.bytes))
            forward_s += found.forward_s * scale
            backward_s += found.backward_s * scale * gradients / max(1, found.gradients)
            total += weight
        return forward_s / total, backward_s / total

    def least(self, type: str, dtype: str, flops: float, size: float, gradients: int) -> tuple[float, float] | None:
        """What `times` adds up to at least, however the op is cut into parts."""
        alike = [found for found in self._alike.get((type, dtype), ()) if found.gradients or not gradients]
        rates = kernels.rates_of(self._device, dtype)
        roofline_s = kernels.roofline_s(rates, flops, size)
        scales = [roofline_s / (_FIXED_S + kernels.roofline_s(rates, found.flops, found.bytes)) for found in alike]
        pairs = [
            (found.forward_s * scale, found.backward_s * scale * gradients / max(1, found.gradients))
            for found, scale in zip(alike, scales, strict=True)
        ]
        return (min(pair[0] for pair in pairs), min(pair[1] for pair in pairs)) if pairs else None
