"""Fit each chip's efficiencies and the regressor to the kernel timings, and score them on what they have not seen."""

import warnings
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from benchmarks.accuracy.tables import Row, entry_of, read_rows
from whale.costmodel import kernels
from whale.costmodel.kernels import Product, Rates

ROLES = {"conv_fwd": "convolution", "conv_bwd_data": "input gradient", "conv_bwd_filter": "filter gradient"}
PASSES = {"add": 3, "mul": 3, "div": 3, "add_scalar": 2, "mul_scalar": 2, "div_scalar": 2, "relu": 2, "tanh": 2}
HIDDEN_UNITS = 16


class Timing(NamedTuple):
    source: str
    chip: str
    peak: Rates  # from the datasheet
    product: Product | None
    bytes: float
    seconds: float


def read_timings(folder: Path) -> list[Timing]:
    plain = {entry_of(row["gpu"]).device.name: float(row["fp32_tflops"]) * 1e12 for row in read_rows(folder, "gpus")}
    found = []
    for row in read_rows(folder, "gpu_ops"):
        device, half = entry_of(row["gpu"]).device, row["dtype"] != "fp32"
        tensor_cores = row["dtype"] in ("fp16", "bf16")
        flops = device.float16_flops_per_s if tensor_cores else plain[device.name]
        product = _product(row, 2 if half else 4)
        if product and product.role != "matrix" and not half and device.bfloat16_flops_per_s:
            flops, tensor_cores = device.float32_flops_per_s, True  # PyTorch convolves in TF32 by default
        if product or row["op"] in PASSES:
            size = product.bytes if product else PASSES[row["op"]] * 4 * float(row["m"]) * float(row["n"])
            peak = Rates(flops, device.memory_bytes_per_s, 0.0, tensor_cores)
            found.append(
                Timing(row["source"], kernels.chip_of(device), peak, product, size, float(row["time_ms"]) / 1e3)
            )
    return found


def _product(row: Row, item_bytes: int) -> Product | None:
    if row["op"] in ("linear", "matmul", "bmm"):
        batch, m, n, k = (float(row[key] or 1) for key in ("batch", "m", "n", "k"))
        batch, m = (batch, m) if row["op"] == "bmm" else (1, batch * m)
        return Product(batch, m, n, k, item_bytes * batch * (m * k + k * n + m * n))
    if row["op"] not in ROLES:
        return None
    at = {key: int(float(value)) for key, value in row.items() if value and key[-2:] in ("_h", "_w", "ch")}
    positions = np.prod([(at[f"in_{s}"] + 2 * at[f"pad_{s}"] - at[f"filt_{s}"]) // at[f"stride_{s}"] + 1 for s in "hw"])
    taps, m = at["filt_h"] * at["filt_w"], at["batch"] * int(positions)
    size = at["batch"] * at["in_h"] * at["in_w"] * at["in_ch"] + (taps * at["in_ch"] + m) * at["out_ch"]
    return Product(
        1, m, at["out_ch"], taps * at["in_ch"], item_bytes * size, ROLES[row["op"]], taps, at["stride_h"] > 1
    )


def fit_kernels(timings: list[Timing]) -> dict:
    chips = _efficiencies(timings)
    # Only one source times kernels without their launch, which is the runtime's to pay for.
    floors = defaultdict(list)
    for timing in timings:
        floors[timing.source].append(timing.seconds)
    floor_s = min(float(np.quantile(seconds, 0.03)) for seconds in floors.values())
    numbers = {"kernel_floor_s": floor_s, "chips": chips}
    products = [t for t in timings if t.product]
    rates = [_rates(timing, numbers) for timing in products]
    inputs = np.array([kernels.features(rate, t.product) for rate, t in zip(rates, products, strict=True)])
    rooflines = np.array(
        [kernels.roofline_s(r, t.product.flops, t.bytes) for r, t in zip(rates, products, strict=True)]
    )
    seconds = np.maximum([t.seconds - _floor_s(t, numbers) for t in products], 0.3 * rooflines)
    # A step's time is in its long kernels, so they count for more.
    weights = np.clip(np.sqrt(seconds / 2e-4), 0.3, 2)
    model = MLPRegressor(
        hidden_layer_sizes=(HIDDEN_UNITS,), activation="tanh", solver="lbfgs", alpha=3, max_iter=250, random_state=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(inputs, np.clip(np.log(seconds / rooflines), -1.2, 2.5), sample_weight=weights)
    layers = zip(model.coefs_, model.intercepts_, strict=True)
    return numbers | {"regressor": [{"weights": w.round(4).tolist(), "biases": b.round(4).tolist()} for w, b in layers]}


def _floor_s(timing: Timing, numbers: dict) -> float:
    """The sources that time through a framework also count its launch, which is assumed here."""
    return {"aiconfigurator": 0.0, "deepbench": 5e-6}.get(timing.source, 15e-6) + numbers["kernel_floor_s"]


def _efficiencies(timings: list[Timing]) -> dict[str, dict[str, float]]:
    """What a chip's large kernels reach of its datasheet: the upper quartile of those bound by each limit."""
    reached = defaultdict(list)
    for _, chip, peak, product, size, seconds in timings:
        compute_s, memory_s = product.flops / peak.flops_per_s if product else 0, size / peak.bytes_per_s
        if product and product.role == "matrix" and compute_s > max(3 * memory_s, 2e-4):
            reached[chip, "tensor_efficiency" if peak.tensor_cores else "plain_efficiency"].append(compute_s / seconds)
        elif memory_s > max(5 * compute_s, 1e-4) and (not product or product.batch == 1):
            reached[chip, "memory_efficiency"].append(memory_s / seconds)
    chips: dict[str, dict[str, float]] = defaultdict(dict)
    for (chip, key), values in sorted(reached.items()):
        if len(values) >= 10:
            chips[chip][key] = round(float(np.quantile(values, 0.75)), 4)
    keys = sorted({key for found in chips.values() for key in found})
    return {
        "any": {key: round(float(np.median([c[key] for c in chips.values() if key in c])), 4) for key in keys},
        **chips,
    }


def _rates(timing: Timing, numbers: dict) -> Rates:
    chip, peak = numbers["chips"]["any"] | numbers["chips"].get(timing.chip, {}), timing.peak
    flops_per_s = peak.flops_per_s * chip["tensor_efficiency" if peak.tensor_cores else "plain_efficiency"]
    return replace(peak, flops_per_s=flops_per_s, bytes_per_s=peak.bytes_per_s * chip["memory_efficiency"])


def errors(timings: list[Timing], numbers: dict, corrected: bool = True) -> np.ndarray:
    layers = kernels.as_arrays(numbers["regressor"])
    found = []
    for timing in timings:
        rates = _rates(timing, numbers)
        seconds = kernels.roofline_s(rates, timing.product.flops, timing.bytes)
        seconds *= kernels.correction(layers, rates, timing.product) if corrected else 1
        found.append((seconds + _floor_s(timing, numbers)) / timing.seconds - 1)
    return np.abs(found)


def score_kernels(folder: Path) -> list[tuple[str, int, float, float]]:
    """For shapes and chips that the fit has not seen: the products, and the error without and with the regressor."""
    timings = read_timings(folder)
    held_out = {
        "A fifth of the shapes": lambda t: zlib.crc32(repr(t.product[:4]).encode()) % 5 == 0 if t.product else False
    }
    held_out |= {
        f"{chip}, by its datasheet alone": lambda t, chip=chip: t.chip == chip for chip in ("V100", "L40S", "B200")
    }
    scores = []
    for name, is_held in held_out.items():
        numbers = fit_kernels([timing for timing in timings if not is_held(timing)])
        held = [timing for timing in timings if timing.product and is_held(timing)]
        scores.append((name, len(held), errors(held, numbers, False).mean(), errors(held, numbers).mean()))
    return scores
