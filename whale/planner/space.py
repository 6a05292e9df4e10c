"""The degrees of parallelism that the search tries, and a bound on what any of them can reach."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from whale.costmodel.hardware import Site
from whale.errors import InputError
from whale.inputs.strategy import Strategy
from whale.ir.cluster import Cluster
from whale.ir.graph import traffic_bytes
from whale.ir.layout import Mesh
from whale.ir.structure import Structure

_MOST_STAGES = 64


class Degrees(NamedTuple):
    dp: int
    tp: int
    pp: int
    hybrid: bool = False  # the inner axis may split the batch in some layers and weights in others
    annotated: int = 0  # when the model's annotations shape the meshes: the longest outer axis

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def batch_ways(self) -> int:
        return self.annotated or (self.dp * self.tp if self.hybrid else self.dp)


def check_pins(structure: Structure, cluster: Cluster, pins: Strategy) -> None:
    dp, tp, pp = pins.dp or 1, pins.tp or 1, pins.pp or 1
    batch_size, cuts = structure.graph.batch_size, sum(size < float("inf") for size in structure.crossing_bytes[:-1])
    if dp * tp * pp > cluster.size:
        raise InputError(
            f"dp={dp} x tp={tp} x pp={pp} needs {dp * tp * pp} devices, but {cluster.name} has {cluster.size}. "
            f"Lower a degree, or name a larger --cluster (local:{dp * tp * pp} gives that many CPU devices)."
        )
    if dp > batch_size:
        raise InputError(f"dp={dp} cannot split a batch of {batch_size}. Lower dp, or split the model with tp or pp.")
    if (pins.interleave or 1) > 1 and pins.pp == 1:
        raise InputError(f"interleave={pins.interleave} needs a pipeline. Give pp=2 or more, or leave it out.")
    if (stages := pp * (pins.interleave or 1)) > cuts:
        raise InputError(f"The strategy needs {stages} stages, but the model can be cut into at most {cuts}. Lower pp.")
    if tp > widest_split(structure):
        raise InputError(f"tp={tp} is more than any weight of the model can be split into. Lower tp, or use dp or pp.")


def widest_split(structure: Structure) -> int:
    dims = (dim for unit in structure.units for dim in unit.weight_splits.values())
    return max((structure.dimensions.parts[structure.dimensions.of(dim)] for dim in dims), default=1)


def device_order(cluster: Cluster) -> list[int]:
    """Devices of one kind stay together, and a plan that needs only some takes the fastest."""
    groups = sorted(range(len(cluster.groups)), key=lambda index: -cluster.groups[index].device.float16_flops_per_s)
    return [device for index in groups for device in cluster.devices_of(index)]


def meshes_for(order: list[int], degrees: Degrees) -> tuple[Mesh, ...]:
    size = degrees.dp * degrees.tp
    return tuple(Mesh(tuple(order[at : at + size]), degrees[:2]) for at in range(0, degrees.devices, size))


def _divisors(*numbers: int) -> set[int]:
    return {divisor for number in numbers for divisor in range(1, number + 1) if number % divisor == 0}


def all_degrees(structure: Structure, cluster: Cluster, pins: Strategy) -> Iterator[Degrees]:
    size, batch_size = cluster.size, structure.graph.batch_size
    node = max(group.devices for group in cluster.groups)
    weighted = structure.weighted_units // (pins.interleave or 1)
    blocks = max((repeat.count for repeat in structure.repeats), default=1)
    widest = widest_split(structure)
    stage_counts = {pp for pp in {*_divisors(size, blocks), 2, 3, 4} if pp <= min(max(weighted, 1), _MOST_STAGES)}
    # Sharded layers exchange activations all the time, so their axis spans a few nodes at most.
    widths = {tp for tp in _divisors(node, size) if tp <= min(widest, 4 * max(node, 4))}
    fastest = cluster.group_of(device_order(cluster)[0])
    if (pins.interleave or 1) > 1:
        stage_counts = stage_counts - {1} or {2}
    for pp in [pins.pp] if pins.pp else sorted(stage_counts):
        for tp in [pins.tp] if pins.tp else sorted(widths):
            most = min(size // (pp * tp), batch_size)
            halved = {most >> shift for shift in range(most.bit_length())}
            fills_the_fastest = min(fastest.devices * fastest.count // (pp * tp), most)
            for dp in [pins.dp] if pins.dp else sorted(halved | {fills_the_fastest}):
                if 1 <= dp <= most:
                    yield Degrees(dp, tp, pp)
    if not (pins.dp or pins.tp or pins.micro_batch_size) and 1 in ({pins.pp} if pins.pp else stage_counts):
        most = min(size, batch_size)
        for used in sorted({most >> shift for shift in range(most.bit_length() - 1)}):
            for tp in sorted({used, node} & _divisors(used) - {1}):
                yield Degrees(used // tp, tp, 1, hybrid=True)


def least_work_s(structure: Structure, site: Site) -> float:
    """One device's time for the ops on weights at the roofline, with no launch, traffic between devices or waiting."""
    graph, total = structure.graph, 0.0
    for index, op in enumerate(graph.ops):
        if op.outputs[0] in graph.from_weights:
            sizes = [graph.tensors[tensor].bytes for tensor in op.operands]
            flops, dtype = op.flops * (op.rule.family == "product"), graph.tensors[op.outputs[0]].dtype
            total += site.roofline_s(flops, dtype, traffic_bytes(op, sizes))
            if op.backward and op.backward.kernels and index not in structure.row_gradient_ops:
                traffic = sum(passes * size for passes, size in zip(op.backward.passes, sizes, strict=True))
                total += site.roofline_s(flops * op.backward.flops_ratio, dtype, traffic)
    return total


def lower_bound_s(structure: Structure, cluster: Cluster) -> float:
    """No plan's simulated step is shorter than the least work, spread perfectly over every device."""
    rate = 0.0
    for index, group in enumerate(cluster.groups):
        site = Site(cluster, Mesh((cluster.devices_of(index)[0],), (1,)), group.devices)
        rate += group.devices * group.count / least_work_s(structure, site)
    return 1 / rate
