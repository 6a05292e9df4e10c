"""The time of each instruction on a site. Whatever a runtime hides behind compute is already taken off."""

from __future__ import annotations

from collections.abc import Mapping
from math import log2
from typing import NamedTuple

from whale.costmodel import kernels
from whale.costmodel.experts import dispatch_s, grouped_times, routing_times
from whale.costmodel.fusion import charge_of
from whale.costmodel.hardware import HOST_LINK_BYTES_PER_S, Site
from whale.costmodel.loops import loop_times
from whale.costmodel.tasks import Kernels, Task, Traffic, describe
from whale.ir.instructions import Compute, Instruction, MoveKind
from whale.ir.layout import Mesh
from whale.ir.program import Program
from whale.ir.structure import Structure

FLASH_BACKWARD = 2.5  # it makes the scores again, so five products follow the forward pass's two
_MERGE_PASSES = 5  # a merge reads a part in 16 bits, and reads and writes the sum in float32
LIBRARY_BUCKET_BYTES = 2**28  # assumed: a library sends a whole block's weights or gradients at once


class Time(NamedTuple):
    forward_s: float
    backward_s: float


def _both_ways(task: Traffic, forward_s: float, backward_s: float) -> Time:
    return Time(forward_s, backward_s if task.has_gradient else 0.0)


def instruction_time(program: Program, site: Site, instruction: Instruction) -> Time:
    stage = instruction.homes[-1].stage if isinstance(instruction, Compute) else instruction.target.stage
    return task_time(describe(program, instruction), site, program.meshes, stage, program.graph.half_dtype)


def task_time(task: Task, site: Site, meshes: Mapping[int, Mesh], stage: int, half: str | None) -> Time:
    if isinstance(task, Traffic):
        return _traffic_time(task, site, meshes, stage, half)
    if task not in site.priced:
        site.priced[task] = _kernels_time(task, site)
    (forward_s, backward_s), sent = site.priced[task], dispatch_time(task, site)
    return Time(forward_s + sent.forward_s, backward_s + sent.backward_s)


def dispatch_time(task: Kernels, site: Site) -> Time:
    """The part of an op's time in which its tokens travel."""
    if not (task.dispatch and task.grouped):
        return Time(0.0, 0.0)
    seconds = 2 * dispatch_s(site, task.dispatch.bytes, task.dispatch.axes, task.dispatch.pieces, task.grouped.chosen)
    return Time(seconds, seconds if task.gradients else 0.0)


def _kernels_time(task: Kernels, site: Site) -> Time:
    forward_s, backward_s = _measured(task, site) or _modelled(task, site)
    casts = _casts_time(task, site)
    forward_s += casts.forward_s + _exchange_s(task.exchange, site)
    backward_s += casts.backward_s + _exchange_s(task.gradient_exchange, site)
    if task.merges:  # each has a kernel of attention, and one that adds its result or its queries' gradient
        merging_s = site.stream_s(2 * task.merges, _MERGE_PASSES * task.merges * task.result_bytes)
        forward_s, backward_s = forward_s + merging_s, backward_s + (merging_s if task.gradients else 0.0)
    if not site.on_gpu:  # a CPU starts its kernels itself
        return Time(
            forward_s + task.forward.kernels * site.kernel_s, backward_s + task.backward.kernels * site.kernel_s
        )
    host = host_time(task, site)
    return Time(max(forward_s, host.forward_s * site.waits), max(backward_s, host.backward_s * site.waits))


def _casts_time(task: Kernels, site: Site) -> Time:
    """A narrow product reads its input in 16 bits and writes it twice, by rows and by columns. So does its gradient."""
    product = task.grouped.product if task.grouped else task.product
    if not (task.narrow and product):
        return Time(0.0, 0.0)
    forward, backward = product.m * product.k / task.siblings, product.m * product.n
    if task.grouped:  # a gated expert has one input for its first two products, and their gradients are as wide
        count, products = task.grouped.experts, task.grouped.products
        forward, backward = count * (forward + backward), count * (forward + (products - 1) * backward)
    size = (2 + 2 * kernels.FORMAT_BYTES[task.narrow]) * site.runtime.cast_factor
    return Time(site.stream_s(1, forward * size), site.stream_s(1, backward * size) if task.gradients else 0.0)


def _exchange_s(exchange: Traffic | None, site: Site) -> float:
    if exchange is None:
        return 0.0
    return max(site.all_reduce_s(exchange.bytes, exchange.axes), site.collective_launch_s * site.waits)


def _measured(task: Kernels, site: Site) -> tuple[float, float] | None:
    if not site.measured or task.own_bytes is None:
        return None
    flops = task.product.flops if task.product else 0.0
    found = site.measured.times(task.type, task.dtype, flops, task.own_bytes, len(task.gradients))
    return found and site.in_a_step(found)


def _modelled(task: Kernels, site: Site) -> tuple[float, float]:
    forward, backward, product = task.forward, task.backward, task.product
    if task.loop:
        return loop_times(
            task.loop, site, task.dtype, product, (forward.bytes, backward.bytes if task.gradients else 0)
        )
    if task.grouped:
        traffic = forward.bytes, backward.bytes
        return grouped_times(task.grouped, site, task.narrow or task.dtype, traffic, bool(task.gradients))
    if product is None:
        return site.stream_s(forward.kernels, forward.bytes), site.stream_s(backward.kernels, backward.bytes)
    rates = site.rates(task.narrow or task.dtype)
    floors = site.stream_s(forward.kernels, 0), site.stream_s(backward.kernels, 0)
    if task.flash:
        flops, factor = product.flops * task.flash * _flash_factor(site), site.product_factor
        forward_s = kernels.roofline_s(rates, flops, forward.bytes)
        backward_s = kernels.roofline_s(rates, flops * FLASH_BACKWARD, backward.bytes) if task.gradients else 0.0
        return floors[0] + forward_s * factor, floors[1] + backward_s * factor
    if task.siblings > 1:  # they read their common input once
        shared = product.bytes * product.m * product.k / (product.k * (product.m + product.n) + product.m * product.n)
        product = product._replace(n=product.n * task.siblings, bytes=shared + (product.bytes - shared) * task.siblings)
    if site.runtime.fusion != "none" and product.role == "matrix" and max(product.n, product.k) > 1024:
        product = _padded(product)
    factor = site.product_factor / task.siblings
    if product.batch > 1 and rates.tensor_cores:  # no such kernel was timed alone, so this comes from whole runs
        factor *= kernels.chip_number(site.device, "batched_factor")
    backward_s = sum(kernels.product_s(rates, product.gradient(min(operand, 1))) for operand in task.gradients)
    return floors[0] + kernels.product_s(rates, product) * factor, floors[1] + backward_s * factor


def _padded(product: kernels.Product) -> kernels.Product:
    """Compilers and libraries round a long side, such as a vocabulary, up to what tensor cores take."""
    n, k = (-(-side // 8) * 8 if side > 1024 else side for side in (product.n, product.k))
    return product._replace(n=n, k=k)


def _flash_factor(site: Site) -> float:
    """FlashAttention 2 was written for Ampere, and reaches less of each later chip's rate."""
    if not site.on_gpu:
        return 1.0
    of_chip = 1.0 if site.runtime.tuned_attention else kernels.chip_number(site.device, "attention_factor")
    return site.runtime.attention_factor * of_chip


def host_time(task: Task, site: Site) -> Time:
    """What a GPU's host needs to start a task. A pass is never shorter than the sum of these."""
    if isinstance(task, Kernels):
        forward_s, backward_s = task.forward.launches * site.launch_s, task.backward.launches * site.launch_s
        if not task.grouped:
            return Time(forward_s, backward_s)
        there_s, back_s = routing_times(task.grouped, site.runtime, bool(task.narrow))
        return Time(forward_s + there_s, backward_s + (back_s if task.gradients else 0.0))
    if task.source is not None or task.of_weights or task.beside == "products":  # which start those themselves
        return Time(0.0, 0.0)
    # It is a kernel's launch. Then every member waits for the latest host, and the more there are, the later that is.
    ways = site.ways(task.axes)
    seconds = site.launch_s * (ways > 1) + site.collective_launch_s * log2(ways)
    return _both_ways(task, seconds, seconds)


def weights_s(site: Site, float32_bytes: float, axes: tuple[int, ...], half: str | None, reduces: bool) -> float:
    """An all-reduce or else an all-gather of one weight or its gradient."""
    size = float32_bytes * (site.runtime.collective_bits / 32 if half else 1)
    whole = max(size, LIBRARY_BUCKET_BYTES) if site.runtime.traits.flat_buffers else size
    kind: MoveKind = "all_reduce" if reduces else "all_gather"
    return site.collective_s(kind, whole, axes, of_weights=True) * size / whole if size else 0.0


def hidden_time(task: Traffic, site: Site, half: str | None) -> Time:
    """How much of some traffic `task_time` left out, because the compute beside it would hide it."""
    if not (overlap := _overlap_beside(task, site)):
        seconds = _hidden_weights_s(task, site, half)
        return _both_ways(task, seconds, seconds)
    hiding, plain = _collective_time(task, site, overlap), _collective_time(task, site, 0.0)
    return Time(plain.forward_s - hiding.forward_s, plain.backward_s - hiding.backward_s)


def _overlap_beside(task: Traffic, site: Site) -> float:
    overlaps = {"products": site.runtime.product_overlap, "attention": site.runtime.ring_overlap, None: 0.0}
    return site.hidden(overlaps[task.beside])


def _collective_time(task: Traffic, site: Site, overlap: float) -> Time:
    there_s = site.collective_s(task.kind, task.bytes, task.axes) * (1 - overlap)
    back_s = site.collective_s(task.gradient_kind, task.gradient_bytes, task.axes)
    back_s *= 1 - max(overlap, site.hidden(site.runtime.tensor_overlap))
    least_s = site.collective_launch_s * site.waits
    return _both_ways(task, max(there_s, least_s), max(back_s, least_s))


def _hidden_weights_s(task: Traffic, site: Site, half: str | None) -> float:
    overlap = 0.0 if site.keeps_gathered else site.hidden(site.runtime.weight_overlap)
    return overlap * weights_s(site, task.bytes, task.axes, half, False) if task.of_weights and overlap else 0.0


def _traffic_time(task: Traffic, site: Site, meshes: Mapping[int, Mesh], stage: int, half: str | None) -> Time:
    """A bridge's gradient is the same traffic the other way."""
    traits = site.runtime.traits
    if task.kind == "send" and task.source is None:
        seconds = site.launch_s if task.bytes else 0.0  # the input pipeline is taken to copy ahead
    elif task.source is not None:
        axes = task.axes if traits.scatters_sends else ()
        seconds = task.pieces * site.transfer_s(meshes[stage - task.source], task.bytes / task.pieces / site.ways(axes))
        seconds = max(seconds + site.all_gather_s(task.bytes, axes), site.launch_s)
    else:
        seconds = task.fetched_bytes / HOST_LINK_BYTES_PER_S
        if task.copied_bytes and not traits.flat_buffers:
            seconds += site.stream_s(1, task.copied_bytes)
        if task.of_weights and site.keeps_gathered:  # it is gathered once a step, and its variable pays for that
            return _both_ways(task, seconds, seconds)
        if task.of_weights:
            seconds -= _hidden_weights_s(task, site, half)
            there_s, back_s = (
                weights_s(site, size, task.axes, half, False) for size in (task.bytes, task.gradient_bytes)
            )
            return _both_ways(task, seconds + there_s, seconds + back_s)
        if task.axes:
            there_s, back_s = _collective_time(task, site, _overlap_beside(task, site))
            return _both_ways(task, seconds + there_s, seconds + back_s)
    return _both_ways(task, seconds, seconds)


def least_time(structure: Structure, site: Site, index: int) -> Time:
    """What a whole op takes at best on this device: no way of cutting it into shards or micro-batches sums to less."""
    graph = structure.graph
    op, charge = graph.ops[index], charge_of(structure, index)
    sizes = [graph.tensors[tensor].bytes for tensor in op.operands]
    forward, backward = (sum(a * b for a, b in zip(at, sizes, strict=True)) for at in (charge.forward, charge.backward))
    dtype, is_product = graph.tensors[op.outputs[0]].dtype, op.rule.family == "product"
    flops, gradients = op.flops if is_product else 0, len(op.backward.gradients) if op.backward else 0
    is_own = (graph.fusion == "none" or is_product) and not (charge.flash or op.routing) and charge.siblings == 1
    if site.measured and is_own and not charge.is_narrow:
        least = site.measured.least(
            op.type, dtype, flops, forward, 0 if index in structure.row_gradient_ops else gradients
        )
        if least:
            return Time(*site.in_a_step(least))
    if not is_product:
        return Time(site.stream_s(0, forward), site.stream_s(0, backward))
    rates = site.rates(graph.product_format if charge.is_narrow and graph.product_format else dtype)
    if charge.flash:
        seconds = kernels.roofline_s(rates, flops * charge.flash * _flash_factor(site), 0) * site.product_factor
        return Time(seconds, seconds * FLASH_BACKWARD if gradients else 0.0)
    least_correction = kernels.LEAST_CORRECTION["convolution" if "Conv" in op.type else "matrix"] if site.on_gpu else 1
    seconds = kernels.roofline_s(rates, flops, forward / charge.siblings) * site.product_factor * least_correction
    if op.routing:
        seconds = kernels.roofline_s(rates, flops, 0) * site.product_factor * least_correction
        return Time(seconds, seconds * op.backward.flops_ratio if op.backward else 0.0)
    return Time(seconds, seconds * min(gradients, 2))  # a loop has more inputs, but two gradients for each product
