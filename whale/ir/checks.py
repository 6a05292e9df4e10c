"""Refuse values that have the right type but no meaning, as in an edited or damaged plan or profile."""

from __future__ import annotations

from dataclasses import astuple

from whale.errors import InputError
from whale.ir.cluster import Cluster, NodeGroup
from whale.ir.graph import UNKNOWN, Graph, Op

_MOST_DEVICES = 2**20
_MOST_ELEMENTS = 2**40  # along one dim


def check_cluster(cluster: Cluster, what: str) -> None:
    """A `Cluster` record, unlike a cluster file, has been through no check of its values."""
    if not cluster.groups or not all(map(_is_sound, cluster.groups)):
        raise InputError(f"{what} needs devices, and counts, sizes and rates above 0. Correct it.")
    if cluster.size > _MOST_DEVICES:
        raise InputError(f"{what} has {cluster.size:,} devices, over the limit of {_MOST_DEVICES:,}. Check each count.")


def _is_sound(group: NodeGroup) -> bool:
    links = (group.link, group.network, group.bus or group.link)
    amounts = [value for value in astuple(group.device) if isinstance(value, int | float)]
    amounts += [group.devices, group.count, *(link.bytes_per_s for link in links)]
    amounts += [] if group.shared_cores is None else [group.shared_cores]
    return (
        group.device.kind in ("cpu", "gpu")
        and all(1 <= amount < 1e20 for amount in amounts)
        and all(0 <= link.latency_s < 1e6 for link in links)
    )


def check_costs(graph: Graph, what: str) -> None:
    sizes = (size for tensor in set(graph.tensors) for size in tensor.shape)
    first_shape = graph.tensors[graph.inputs[0]].shape
    if not first_shape or first_shape[0] < 1 or not all(UNKNOWN <= size <= _MOST_ELEMENTS for size in sizes):
        raise InputError(f"{what} has a tensor of an impossible shape. Profile the model again.")
    for op in graph.ops:
        if not _costs_are_sound(op):
            raise InputError(
                f"{what}: the costs of the op {op.name} do not match its tensors. Profile the model again."
            )


def _costs_are_sound(op: Op) -> bool:
    backward = op.backward
    if op.loop and (min(op.loop.steps, op.loop.width) < 1 or min(astuple(op.loop)) < 0):
        return False
    if op.routing and (min(astuple(op.routing)) < 1 or len(op.outputs) != 3):
        return False
    return (
        op.flops >= 0
        and (op.window is None or op.window > 0)
        and (
            backward is None
            or (
                len(backward.passes) == len(op.operands)
                and all(0 <= position < len(op.inputs) for position in backward.gradients)
                and all(0 <= position < len(op.operands) for position in backward.saves)
                and min(backward.kernels, backward.flops_ratio, *backward.passes) >= 0
            )
        )
    )
