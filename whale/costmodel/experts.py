"""The time of routed experts. The tokens are taken to choose all experts equally often."""

from __future__ import annotations

from typing import NamedTuple

from whale.costmodel import kernels
from whale.costmodel.hardware import Site
from whale.ir.graph import elements
from whale.ir.instructions import Compute
from whale.ir.program import Program

_KERNELS_OF_AN_EXPERT = 16  # in each turn of Whale's loop, beside its products: picking tokens, and the activation


class Grouped(NamedTuple):
    """One device's products for its experts."""

    product: kernels.Product  # one of one expert
    experts: int
    products: int  # of each
    trains_weights: bool


def grouped_products(program: Program, compute: Compute) -> Grouped | None:
    graph, op = program.graph, program.graph.ops[compute.op]
    assert op.routing is not None
    experts_factor = op.rule.sums[0]
    at = next(at for at, t in enumerate(op.inputs) if t not in graph.from_data and experts_factor in op.rule.dims[at])
    experts = program.shard_shape(op.inputs[at], compute.homes[at])[op.rule.dims[at].index(experts_factor)]
    outer = graph.tensors[op.outputs[1]].shape[-1] // 2
    inner = program.shard_shape(op.outputs[2], compute.homes[-1])[-1]
    each = elements((2, experts, op.routing.products, outer, inner))
    rows = op.flops * program.share(compute) / each if each else 0
    size = graph.tensors[op.outputs[0]].item_bytes * (rows * (outer + inner) + outer * inner)
    product = kernels.Product(1, round(rows, 3), inner, outer, size)
    trains_weights = bool(op.backward and op.backward.flops_ratio > 1)
    return Grouped(product, experts, op.routing.products, trains_weights) if rows else None


def grouped_times(
    grouped: Grouped, site: Site, dtype: str, traffic_bytes: tuple[float, float], has_gradient: bool
) -> tuple[float, float]:
    """Forwards and backwards. `traffic_bytes` is that of each pass, apart from the weights."""
    product, experts, products, trains_weights = grouped
    is_loop = site.runtime.traits.tensorflow_transport  # Whale's executor takes the experts in turn, and twice
    if not is_loop:  # a library's one kernel fills the device with all experts' tiles
        product = product._replace(m=product.m * experts, bytes=product.bytes * experts)
    rates, calls = site.rates(dtype), products * (experts if is_loop else 1)
    gradients = [product.gradient(operand) for operand in range(1 + trains_weights)]
    count = calls + _KERNELS_OF_AN_EXPERT * (experts if is_loop else 1)

    def one_pass(made: list[kernels.Product], size: float) -> float:
        products_s = calls * sum(kernels.product_s(rates, found) for found in made) * site.product_factor
        device_s = products_s + site.stream_s(count * len(made), size)
        launches_s = count * len(made) * (site.launch_s if site.on_gpu else site.kernel_s)
        return max(device_s, launches_s) if site.on_gpu else device_s + launches_s

    forward_s = one_pass([product], traffic_bytes[0])
    return forward_s, (forward_s * is_loop + one_pass(gradients, traffic_bytes[1])) if has_gradient else 0.0
