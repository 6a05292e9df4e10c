"""The time of each instruction, and of the work on each variable at the end of a step."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from whale.costmodel.hardware import Site, link_between, transfer_s
from whale.ir.gradients import has_dense_gradient, sparse_rows
from whale.ir.graph import elements, traffic_bytes
from whale.ir.instructions import HOST, Compute, Home, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of, largest_shard
from whale.ir.program import Program

HOST_BYTES_PER_S = 12e9  # assumed: from the host to one device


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
        return site.launch_s + arriving / HOST_BYTES_PER_S
    if source.stage != target.stage:
        return transfer_s(link_between(site.cluster, program.meshes[source.stage], site.mesh), arriving)
    leaving = program.shard_bytes(tensor, source._replace(row_dim=target.row_dim))
    changed = [axis for axis, (a, b) in enumerate(zip(source.layout, target.layout, strict=True)) if a != b]
    if move.is_all_reduce:
        return site.launch_s + site.all_reduce_s(leaving, tuple(changed))
    exchanged = tuple(axis for axis in changed if source.layout[axis] != REPLICATED)
    copy_s = site.kernels_s(1, 0, "", leaving + arriving)
    return copy_s + site.all_gather_s(max(leaving, arriving), exchanged)


class Upkeep(NamedTuple):
    """What one variable costs one device of a stage that holds it."""

    weight_bytes: int
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    compute_s: float = 0.0
    communication_s: float = 0.0  # apart from its share of a bucket
    bucketed: tuple[int, ...] = ()  # the axes along which its bucket is all-reduced


def upkeep(programs: Sequence[Program], site: Site, stage: int, index: int) -> Upkeep:
    """`programs` has the program of each micro-batch."""
    program = programs[0]
    variable, holders = program.graph.variables[index], program.holders(index)
    whole = program.graph.tensors[variable.tensor]
    size = program.shard_bytes(variable.tensor, Home(stage, holders[stage]))
    if variable.update is None:
        return Upkeep(size)
    owner, share = next(iter(holders)), size / max(whole.bytes, 1)
    replicas = axes_of(holders[stage], REPLICATED, site.mesh.shape)
    compute_s = communication_s = 0.0
    if stage == owner:
        compute_s = site.kernels_s(variable.update.kernels, 0, "", variable.update.traffic_bytes * share)
    else:  # it sends the owner its gradient, and gets the new weights
        communication_s = 2 * transfer_s(link_between(site.cluster, program.meshes[owner], site.mesh), size)
    state_bytes = round(variable.update.state_bytes * share) if stage == owner else 0
    if has_dense_gradient(program, index):
        if len(programs) > 1:  # each micro-batch adds to it
            compute_s += len(programs) * site.kernels_s(1, 0, "", 3 * size)
        return Upkeep(size, size, state_bytes, compute_s, communication_s, replicas)
    gradient_bytes = 0
    for lookup in program.structure.sparse_lookups[index]:
        rows = sparse_rows(programs, lookup)
        if rows.stage == stage:
            shape = (rows.length * rows.ways, *whole.shape[1:])
            held = elements(largest_shard(shape, rows.layout, site.mesh.shape)) * whole.item_bytes
            axes = tuple(axis for axis, placement in enumerate(rows.layout) if placement.dim == 0)
            gathered = rows.travels_as_rows(whole.shape[0])
            gradient_bytes += held * rows.ways if gathered else held
            dense_s = variable.update.densifications * site.all_reduce_s(size, axes)
            communication_s += site.all_gather_s(held * rows.ways, axes) if gathered else dense_s
    return Upkeep(size, gradient_bytes, state_bytes, compute_s, communication_s)
