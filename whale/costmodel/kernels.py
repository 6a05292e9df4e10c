"""One kernel's time on one device: a roofline with a floor, and for products a regressor's correction to it.

    time = floor + max(FLOPs / rate, bytes / bandwidth) * exp(correction)

The rates are a datasheet's, times what the chip's best kernels were measured to reach. The regressor sees only
features that lie between 0 and 1, none of which names a device, so a new shape or chip is never far from its data.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, exp
from typing import Any, Literal, NamedTuple

import numpy as np

from whale.costmodel.fitted import NUMBERS
from whale.errors import InputError
from whale.inputs.catalogue import CATALOGUE, find_device
from whale.ir.cluster import Device

Role = Literal["matrix", "convolution", "input gradient", "filter gradient"]
Layers = list[tuple[np.ndarray, np.ndarray]]

CPU_EFFICIENCY = 0.8  # assumed, for products and for traffic
LEAST_CORRECTION = {"matrix": 0.95, "convolution": 0.4}  # Winograd's convolutions need fewer FLOPs than we count
_MOST_CORRECTION = 12.0
_UNALIGNED_SLOWDOWN = 4.0  # assumed: the 16-bit rate without tensor cores
_TILE = 128  # of the output, along each side
_TENSOR_CORES_FLOPS_PER_S = 45e12  # no chip reaches this in 16 bits without them
_SAME_CHIPS = {"GH200": "H100", "H200": "H100", "H800": "H100", "A800": "A100", "V100S": "V100"}
# What an element takes in each narrow format, with its part of the scales.
FORMAT_BYTES = {"fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}


class Product(NamedTuple):
    """`batch` products of an m x k and a k x n matrix. A convolution is one, with a filter of `taps` positions."""

    batch: float
    m: float
    n: float
    k: float
    bytes: float
    role: Role = "matrix"
    taps: int = 1
    strided: bool = False

    @property
    def flops(self) -> float:
        return 2 * self.batch * self.m * self.n * self.k

    def gradient(self, operand: int) -> Product:
        """The product that gives the left or the right operand's gradient."""
        if self.role != "matrix":
            return self._replace(role="filter gradient" if operand else "input gradient")
        return self._replace(m=self.k, k=self.m) if operand else self._replace(n=self.k, k=self.n)


@dataclass(frozen=True)
class Rates:
    """What a device reaches with one type of number."""

    flops_per_s: float
    bytes_per_s: float
    floor_s: float
    tensor_cores: bool


def chip_of(device: Device) -> str:
    """Boards with one chip share its measurements."""
    name = device.name.upper().split("-")[0]
    return _SAME_CHIPS.get(name, name)


def chip_number(device: Device, key: str) -> float:
    """What was fitted for the device's chip, or else for all chips together."""
    chips = NUMBERS["chips"]
    return chips.get(chip_of(device), {}).get(key, chips["any"][key])


def format_speedup(device: Device, product_format: str) -> int:
    """A narrow format's peak rate, in multiples of the 16-bit one. An unknown GPU with bfloat16 is taken to have it."""
    if found := find_device(device.name):
        speedups = found.entry.format_speedups
    else:
        speedups = CATALOGUE["B200"].format_speedups if device.kind == "gpu" and device.bfloat16_flops_per_s else {}
    if product_format not in speedups:
        raise InputError(
            f"{device.name} has no products in {product_format}. Use --precision {' or '.join([*speedups, 'bf16'])}."
        )
    return speedups[product_format]


def peak_flops_per_s(device: Device, dtype: str) -> float:
    """`dtype` may also be a narrow format."""
    if dtype in FORMAT_BYTES:
        return device.float16_flops_per_s * format_speedup(device, dtype)
    half = {"float16": device.float16_flops_per_s, "bfloat16": device.bfloat16_flops_per_s}
    return half.get(dtype) or device.float32_flops_per_s


def rates_of(device: Device, dtype: str) -> Rates:
    peak = peak_flops_per_s(device, dtype)
    if device.kind == "cpu":
        return Rates(peak * CPU_EFFICIENCY, device.memory_bytes_per_s * CPU_EFFICIENCY, 0.0, False)
    # Chips with bfloat16 also run float32 products on their tensor cores, as TF32.
    tensor_cores = peak > _TENSOR_CORES_FLOPS_PER_S and (dtype != "float32" or bool(device.bfloat16_flops_per_s))
    efficiency = chip_number(device, "tensor_efficiency" if tensor_cores else "plain_efficiency")
    if dtype in FORMAT_BYTES:
        efficiency /= NUMBERS["formats"][dtype]["factor"]
    bandwidth = device.memory_bytes_per_s * chip_number(device, "memory_efficiency")
    return Rates(peak * efficiency, bandwidth, NUMBERS["kernel_floor_s"], tensor_cores)


def roofline_s(rates: Rates, flops: float, traffic_bytes: float) -> float:
    return max(flops / rates.flops_per_s, traffic_bytes / rates.bytes_per_s)


def features(rates: Rates, product: Product) -> list[float]:
    batch, m, n, k, size, role, taps, strided = product
    compute_s, memory_s = product.flops / rates.flops_per_s, size / rates.bytes_per_s
    tiles = batch * ceil(m / _TILE) * ceil(n / _TILE)
    convolves = role != "matrix"
    widths = (k / taps, n) if convolves else (k, n)
    return [
        compute_s / (compute_s + memory_s),
        *(1 / (1 + max(compute_s, memory_s) / scale_s) for scale_s in (5e-6, 1e-4)),
        *(1 - side / (ceil(side / _TILE) * _TILE) for side in sorted((m, n))),
        *(1 / (1 + side / scale) for side, scale in ((min(m, n), 128), (k, 64), (k, 1024), (tiles, 100))),
        rates.tensor_cores,
        rates.tensor_cores and any(round(side) % 8 for side in widths),
        batch > 1 and not rates.tensor_cores,  # no batch was timed on tensor cores
        convolves,
        role == "input gradient",
        role == "filter gradient",
        taps == 9 and not strided,
        taps > 9,
        strided,
        convolves / (1 + min(widths) / 16),
    ]


def as_arrays(regressor: list[dict[str, Any]]) -> Layers:
    return [(np.array(layer["weights"]), np.array(layer["biases"])) for layer in regressor]


def correction(layers: Layers, rates: Rates, product: Product) -> float:
    (inner, inner_biases), (outer, outer_biases) = layers
    output = float((np.tanh(np.array(features(rates, product)) @ inner + inner_biases) @ outer + outer_biases)[0])
    return min(
        _MOST_CORRECTION, max(exp(output), LEAST_CORRECTION["matrix" if product.role == "matrix" else "convolution"])
    )


_LAYERS = as_arrays(NUMBERS["regressor"])


def reload_regressor() -> None:
    """For a fit that has just changed the numbers."""
    _LAYERS[:] = as_arrays(NUMBERS["regressor"])
    product_s.cache_clear()


@lru_cache(maxsize=1 << 16)
def product_s(rates: Rates, product: Product) -> float:
    """Without the floor. CPUs have no regressor."""
    seconds = roofline_s(rates, product.flops, product.bytes)
    if not (rates.floor_s and seconds):
        return seconds
    seconds *= correction(_LAYERS, rates, product)
    return (
        max(seconds, product.flops / rates.flops_per_s * _UNALIGNED_SLOWDOWN)
        if _is_unaligned(rates, product)
        else seconds
    )


def _is_unaligned(rates: Rates, product: Product) -> bool:
    """Tensor cores load rows of whole 16 bytes. Hardly any timing has other rows, so the regressor cannot know."""
    batch, m, n, k, size, role, *_ = product
    item_bytes = round(size / (batch * (m * n + n * k + m * k)))
    return rates.tensor_cores and role == "matrix" and any(round(side) * item_bytes % 16 for side in (n, k))
