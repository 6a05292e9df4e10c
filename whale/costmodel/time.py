"""The time of each instruction, and of the work on each variable at the end of a step."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from whale.costmodel.hardware import HOST_LINK_BYTES_PER_S, Site, link_between, transfer_s
from whale.ir.graph import traffic_bytes
from whale.ir.instructions import HOST, Compute, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of
from whale.ir.program import Program


class Time(NamedTuple):
    forward_s: float
    backward_s: float


def instruction_time(program: Program, site: Site, instruction: Instruction) -> Time:
    if isinstance(instruction, Compute):
        return _compute_time(program, site, instruction)
    seconds = _move_s(program, site, instruction)
    # A bridge's gradient is the same traffic the other way.
    return Time(seconds, seconds if instruction.tensor in program.graph.differentiated else 0.0)


def _compute_time(program: Program, site: Site, compute: Compute) -> Time:
    graph = program.graph
    op = graph.ops[compute.op]
    if op.rule.family == "view" and not (op.backward and op.backward.kernels):
        return Time(0.0, 0.0)
    sizes = [program.shard_bytes(tensor, home) for tensor, home in zip(op.operands, compute.homes, strict=True)]
    flops = op.flops * _share(program, site, compute) if op.rule.family == "product" else 0.0
    dtype = graph.tensors[op.outputs[0]].dtype
    forward_s = site.kernels_s(op.rule.family != "view", flops, dtype, traffic_bytes(op, sizes))
    if "CrossEntropy" in op.type:  # sharded classes exchange one number a row
        axes = axes_of(compute.homes[len(op.inputs)].layout, PARTIAL, site.mesh.shape)
        forward_s += site.all_reduce_s(sizes[len(op.inputs)] * site.ways(axes), axes)
    if not op.backward or compute.op in program.structure.row_gradient_ops:
        return Time(forward_s, 0.0)
    traffic = sum(passes * size for passes, size in zip(op.backward.passes, sizes, strict=True))
    return Time(forward_s, site.kernels_s(op.backward.kernels, flops * op.backward.flops_ratio, dtype, traffic))


def _share(program: Program, site: Site, compute: Compute) -> float:
    """The part of an op's work that its busiest device does in one micro-batch."""
    share = program.rows / program.graph.batch_size if compute.op in program.timing.factors else 1.0
    for split in set(filter(None, compute.splits)):
        ways = prod(size for found, size in zip(compute.splits, site.mesh.shape, strict=True) if found == split)
        share *= -(-split.parts // ways) / split.parts
    return share


def _move_s(program: Program, site: Site, move: Move) -> float:
    tensor, source, target = move
    arriving = program.shard_bytes(tensor, target)
    if source.stage == HOST:
        return site.launch_s + arriving / HOST_LINK_BYTES_PER_S
    if source.stage != target.stage:
        return transfer_s(link_between(site.cluster, program.meshes[source.stage], site.mesh), arriving)
    leaving = program.shard_bytes(tensor, source._replace(row_dim=target.row_dim))
    changed = [axis for axis, (a, b) in enumerate(zip(source.layout, target.layout, strict=True)) if a != b]
    if move.is_all_reduce:
        return site.launch_s + site.all_reduce_s(leaving, tuple(changed))
    exchanged = tuple(axis for axis in changed if source.layout[axis] != REPLICATED)
    copy_s = site.kernels_s(1, 0, "", leaving + arriving) + source.offloaded * arriving / HOST_LINK_BYTES_PER_S
    return copy_s + site.all_gather_s(max(leaving, arriving), exchanged)
