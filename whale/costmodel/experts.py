"""The time of routed experts. The tokens are taken to choose all experts equally often."""

from __future__ import annotations

from typing import NamedTuple

from whale.costmodel import kernels
from whale.costmodel.collectives import collective_s
from whale.costmodel.hardware import Site
from whale.ir.graph import elements
from whale.ir.instructions import Compute
from whale.ir.program import Program
from whale.ir.runtime import Runtime

_KERNELS_OF_AN_EXPERT = 16  # in each turn of Whale's loop, beside its products: picking tokens, and the activation
_KERNELS_OF_A_GROUP = 3  # a library's, beside its products: sorting the tokens, the activation, and summing the results
_CASTS_OF_AN_EXPERT = 2  # in each pass with narrow products: of the operand, and of its scales
_TILE_ROWS = 128


class Grouped(NamedTuple):
    """One device's products for its experts."""

    product: kernels.Product  # one of one expert
    experts: int
    products: int  # of each
    trains_weights: bool
    chosen: int  # by each token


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
    return Grouped(product, experts, op.routing.products, trains_weights, op.routing.chosen) if rows else None


def dispatch_s(site: Site, size_bytes: float, axes: tuple[int, ...], sharing: int, chosen: int) -> float:
    """The tokens' way to their experts, or back. `size_bytes` has a copy of each token for each of its experts.

    The `sharing` devices that split an expert each fetch a part of its tokens, and gather the rest. The plan's own
    collectives already gather each token once.
    """
    seconds = 0.0
    if axes:
        where = site.topology(axes)
        if site.runtime.dispatches_once and where.islands > 1:
            reached = where.islands * (1 - (1 - 1 / where.islands) ** chosen)
            where = where._replace(between=where.between.slowed(reached / chosen))
        seconds = collective_s("all_to_all", size_bytes / sharing, where)
        seconds *= site.runtime.dispatch_factor if site.on_gpu else 1.0
    if sharing > 1 and (axes or site.runtime.gathers_routed):
        along = (len(site.mesh.shape) - 1,)
        seconds += site.all_gather_s(size_bytes, along) - site.all_gather_s(size_bytes / chosen, along)
    return seconds


def routing_times(grouped: Grouped, runtime: Runtime, is_narrow: bool) -> tuple[float, float]:
    """What a library's host needs for a layer in each pass, beyond launching its router and its grouped kernel.

    It waits to learn how many tokens each expert got, and then starts the products and the casts expert by expert.
    """
    each_s, casts = grouped.experts * runtime.expert_launch_s, _CASTS_OF_AN_EXPERT * is_narrow
    return runtime.routing_s + (1 + casts) * each_s, runtime.routing_s + (1 + grouped.trains_weights + casts) * each_s


def _as_one(product: kernels.Product, experts: int) -> kernels.Product:
    """A library's one kernel fills the device with all experts' tiles. Each expert's last tile is half empty."""
    return product._replace(m=(product.m + _TILE_ROWS / 2) * experts, bytes=product.bytes * experts)


def grouped_times(
    grouped: Grouped, site: Site, dtype: str, traffic_bytes: tuple[float, float], has_gradient: bool
) -> tuple[float, float]:
    """Forwards and backwards. `traffic_bytes` is that of each pass, apart from the weights."""
    product, experts, products, trains_weights, _ = grouped
    is_loop = site.runtime.traits.tensorflow_transport  # Whale's executor takes the experts in turn, and twice
    rates, calls = site.rates(dtype), products * (experts if is_loop else 1)
    gradients = [product.gradient(operand) for operand in range(1 + trains_weights)]
    if not is_loop:
        product, *gradients = (_as_one(found, experts) for found in (product, *gradients))
    count = calls + (_KERNELS_OF_AN_EXPERT * experts if is_loop else _KERNELS_OF_A_GROUP)

    def one_pass(made: list[kernels.Product], size: float) -> float:
        products_s = calls * sum(kernels.product_s(rates, found) for found in made) * site.product_factor
        device_s = products_s + site.stream_s(count * len(made), size * site.expert_factor)
        if not site.on_gpu:
            return device_s + count * len(made) * site.kernel_s
        return max(device_s, count * len(made) * site.launch_s) if is_loop else device_s

    forward_s = one_pass([product], traffic_bytes[0])
    return forward_s, (forward_s * is_loop + one_pass(gradients, traffic_bytes[1])) if has_gradient else 0.0
