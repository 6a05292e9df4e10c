"""What a variable costs a device that holds it: its bytes, and the work on its gradient and its update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from whale.costmodel.hardware import HOST_LINK_BYTES_PER_S, HOST_MEMORY_BYTES_PER_S, Site
from whale.costmodel.stage import UPDATE_COPIES
from whale.costmodel.tasks import wire_bytes
from whale.costmodel.time import LIBRARY_BUCKET_BYTES, weights_s
from whale.ir.gradients import BUCKET_BYTES, has_dense_gradient, sparse_rows
from whale.ir.graph import Update, elements
from whale.ir.instructions import Home
from whale.ir.layout import REPLICATED, Mesh, axes_of, largest_shard
from whale.ir.program import Program

Axes = tuple[int, ...]


class Rows(NamedTuple):
    """A lookup's sparse gradient on one device."""

    bytes: int
    axes: Axes
    gathered: int  # from how many devices; 0 if the table is all-reduced instead
    id_bytes: int


class Holding(NamedTuple):
    """A variable on one device, in terms that hold on any hardware."""

    weight_bytes: int
    gradient_bytes: int
    update_bytes: int
    update: Update | None  # of this shard
    weight_offloaded: bool
    gradient_offloaded: bool
    update_offloaded: bool
    half: str | None  # the type to which it is cast
    owner: int  # how many stages earlier it is updated
    accumulates: bool
    keeps_whole_gradient: bool  # beside ZeRO's part of it
    scatter_axes: Axes  # in each micro-batch
    reduce_axes: Axes  # an all-reduce once a step
    late_scatter_axes: Axes  # a reduce-scatter once a step
    gather_axes: Axes  # after the update
    rows: tuple[Rows, ...] | None  # None for a dense gradient
    gathered_bytes: int  # on the wire, with ZeRO's shards padded to one size
    scattered_bytes: int  # likewise, and in the dtype of a sum
    reduced_bytes: int
    fetched_bytes: int = 0  # under zero=3, the size of the shard once it is gathered
    fetch_axes: Axes = ()


@dataclass
class VariableCost:
    weight_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    updated_bytes: int = 0  # the update's temporaries take UPDATE_COPIES times this
    widening_bytes: int = 0  # what a float32 gradient takes more, where `gradient_bytes` is that of a narrow one
    accumulate_s: float = 0.0  # in each micro-batch's backward pass
    scatter_s: float = 0.0  # likewise
    reduce_s: float = 0.0  # once a step, apart from its share of a bucket
    bucket_s: float = 0.0  # that share
    update_s: float = 0.0
    exchange_s: float = 0.0  # around the update
    # What those times leave out, as far as the stage's backward and forward passes are long enough to hide it.
    hidden_reduce_s: float = 0.0
    hidden_gather_s: float = 0.0

    @property
    def static_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


def variable_cost(programs: Sequence[Program], site: Site, stage: int, index: int) -> VariableCost:
    """`programs` has the program of each micro-batch."""
    return price(holding(programs, stage, index), site, programs[0].meshes, stage)


def holding(programs: Sequence[Program], stage: int, index: int) -> Holding:
    program = programs[0]
    graph, variable, holders = program.graph, program.graph.variables[index], program.holders(index)
    weight, gradient, update = holders[stage]
    update_bytes = program.shard_bytes(variable.tensor, update)
    share, cost = update_bytes / max(graph.tensors[variable.tensor].bytes, 1), variable.update
    if cost:
        cost = Update(
            round(cost.state_bytes * share), cost.kernels, round(cost.traffic_bytes * share), cost.densifications
        )

    def spread(whole: Home, part: Home) -> Axes:
        return tuple(axis for axis, (a, b) in enumerate(zip(whole.layout, part.layout, strict=True)) if a != b)

    dense = has_dense_gradient(program, index) or graph.traits.flat_buffers
    replicas = axes_of(update.layout, REPLICATED, program.meshes[stage].shape)
    ways = elements(program.meshes[stage].shape[axis] for axis in spread(weight, update))
    count = elements(program.shard_shape(variable.tensor, update))
    # Only the first stage of a step without micro-batches reduces a gradient as soon as it has it.
    reduces_late = len(programs) > 1 or stage > 0 or graph.traits.flat_buffers
    used = _as_used(program, stage, index)
    return Holding(
        weight_bytes=program.shard_bytes(variable.tensor, weight),
        gradient_bytes=program.shard_bytes(variable.tensor, gradient),
        update_bytes=update_bytes,
        update=cost,
        weight_offloaded=weight.offloaded,
        gradient_offloaded=gradient.offloaded,
        update_offloaded=update.offloaded,
        half=graph.half_dtype if graph.tensors[variable.tensor].dtype == "float32" else None,
        owner=stage - next(iter(holders)),
        accumulates=len(programs) > 1,
        keeps_whole_gradient=gradient.layout != update.layout and reduces_late,
        scatter_axes=spread(weight, gradient),
        reduce_axes=replicas,
        late_scatter_axes=spread(gradient, update),
        gather_axes=spread(weight, update),
        rows=None if dense or not cost else _rows(programs, stage, index),
        gathered_bytes=wire_bytes(graph, variable.tensor, count * ways, "all_gather"),
        scattered_bytes=wire_bytes(graph, variable.tensor, count * ways, "reduce_scatter"),
        reduced_bytes=wire_bytes(graph, variable.tensor, count, "all_reduce"),
        fetched_bytes=program.shard_bytes(variable.tensor, used) if used else 0,
        fetch_axes=spread(used, weight) if used else (),
    )


def _as_used(program: Program, stage: int, index: int) -> Home | None:
    """Where a stage's ops need a weight that they gather under zero=3."""
    graph, tensor = program.graph, program.graph.variables[index].tensor
    readers = (at for at in graph.consumers.get(tensor, ()) if program.stage_of(at) == stage)
    if program.assignment.savers.zero < 3 or (reader := next(readers, None)) is None:
        return None
    return program.compute(reader).homes[graph.ops[reader].inputs.index(tensor)]


def _rows(programs: Sequence[Program], stage: int, index: int) -> tuple[Rows, ...]:
    program, found = programs[0], []
    whole = program.graph.tensors[program.graph.variables[index].tensor]
    for rows in (sparse_rows(programs, lookup) for lookup in program.structure.sparse_lookups[index]):
        if rows.stage == stage:
            shape = (rows.length * rows.ways, *whole.shape[1:])
            held = elements(largest_shard(shape, rows.layout, program.meshes[stage].shape)) * whole.item_bytes
            axes = tuple(axis for axis, placement in enumerate(rows.layout) if placement.dim == 0)
            found.append(Rows(held, axes, rows.ways if rows.travels_as_rows(whole.shape[0]) else 0, 4 * rows.length))
    return tuple(found)


def price(held: Holding, site: Site, meshes: Mapping[int, Mesh], stage: int) -> VariableCost:
    runtime, half = site.runtime, held.half
    has_master = bool(half) and runtime.weight_bits == 16
    cost = VariableCost(weight_bytes=0 if held.weight_offloaded else held.weight_bytes // (2 if has_master else 1))
    if site.keeps_gathered and held.fetch_axes:
        _add_kept_copy(cost, held, site)
    if held.update is None:
        return cost
    if held.owner:  # it sends the owner its gradient, and gets the new weights
        sizes = (
            size * (runtime.collective_bits / 32 if half else 1) for size in (held.update_bytes, held.weight_bytes)
        )
        cost.exchange_s += sum(site.transfer_s(meshes[stage - held.owner], size) for size in sizes)
    if held.update_offloaded and not held.owner:
        cost.update_s = held.update.traffic_bytes / HOST_MEMORY_BYTES_PER_S
        cost.exchange_s += 0.0 if held.weight_offloaded else 3 * held.update_bytes / HOST_LINK_BYTES_PER_S
    elif not held.update_offloaded and (not held.owner or runtime.traits.updates_every_copy):
        cost.update_s = _update_s(held, held.update, site)
        cost.optimizer_bytes = held.update.state_bytes + (held.update_bytes if has_master else 0)
        if not runtime.traits.flat_buffers:
            # Accumulated gradients are read as a copy, and ZeRO gathers the new weight beside the old.
            copies = (held.update_bytes if held.accumulates else 0) + (held.weight_bytes if held.gather_axes else 0)
            cost.updated_bytes = held.update_bytes + copies // UPDATE_COPIES
    gather_s = weights_s(site, held.gathered_bytes, held.gather_axes, half, False)
    cost.hidden_gather_s = gather_s * site.hidden(runtime.bucket_overlap)
    cost.exchange_s += gather_s - cost.hidden_gather_s
    if held.rows is None:
        _add_dense_gradient(cost, held, site)
    for rows in held.rows or ():
        cost.gradient_bytes += rows.bytes * max(1, rows.gathered)
        if rows.gathered:
            cost.exchange_s += sum(
                site.all_gather_s(size * rows.gathered, rows.axes) for size in (rows.bytes, rows.id_bytes)
            )
        else:
            cost.exchange_s += held.update.densifications * site.all_reduce_s(held.weight_bytes, rows.axes)
    return cost


def _add_kept_copy(cost: VariableCost, held: Holding, site: Site) -> None:
    """A whole weight and its float32 gradient stay through the step, and so each travels once."""
    once_s = weights_s(site, held.fetched_bytes, held.fetch_axes, held.half, False)
    cost.weight_bytes += round(held.fetched_bytes * (site.runtime.collective_bits / 32 if held.half else 1))
    cost.exchange_s += once_s * (1 - site.hidden(site.runtime.weight_overlap))
    if held.update:
        cost.gradient_bytes, cost.reduce_s = held.fetched_bytes, once_s


def _update_s(held: Holding, update: Update, site: Site) -> float:
    """Fused, it reads the gradient, and reads and writes the weight and the state."""
    fused = site.runtime.fusion != "none"
    count, traffic = (
        (1, 3 * held.update_bytes + 2 * update.state_bytes) if fused else (update.kernels, update.traffic_bytes)
    )
    if not site.on_gpu:
        clearing_s = (
            site.variable_kernels_s(1, 3 * held.gradient_bytes) if held.accumulates and held.rows is None else 0.0
        )
        return site.variable_kernels_s(count, traffic) + clearing_s
    return max(site.stream_s(count, traffic * site.runtime.update_factor), count * site.launch_s)


def _add_dense_gradient(cost: VariableCost, held: Holding, site: Site) -> None:
    runtime, half = site.runtime, held.half
    copies = {"float16": runtime.float16_gradient_copies, "bfloat16": runtime.bfloat16_gradient_copies}.get(
        half or "", 1
    )
    if runtime.traits.flat_buffers:  # ZeRO's part is a view of the whole
        size = held.gradient_bytes
    else:
        size = held.update_bytes + (held.gradient_bytes if held.keeps_whole_gradient else 0)
    size = 0 if held.gradient_offloaded else round(size * copies)
    if runtime.narrows_gradients and half == "bfloat16":
        cost.widening_bytes = size // 2
    cost.gradient_bytes += size - cost.widening_bytes
    factor = runtime.update_factor if site.on_gpu and not runtime.traits.flat_buffers else 1.0
    if held.accumulates:
        factor *= runtime.accumulate_factor if site.on_gpu else 1.0
        cost.accumulate_s = site.variable_kernels_s(1, 3 * held.gradient_bytes * min(copies, 1) * factor)
    scatter_s = weights_s(site, held.scattered_bytes, held.scatter_axes, half, False)
    cost.scatter_s = scatter_s * (1 - site.hidden(runtime.weight_overlap))
    bucket = max(held.reduced_bytes, LIBRARY_BUCKET_BYTES if runtime.traits.flat_buffers else BUCKET_BYTES)
    cost.bucket_s = weights_s(site, bucket, held.reduce_axes, half, True) * held.reduced_bytes / bucket
    if cost.bucket_s and not site.on_gpu:  # its cores also copy the gradient into its bucket, and out again
        cost.bucket_s += site.variable_kernels_s(2, 4 * held.gradient_bytes)
    cost.reduce_s += weights_s(site, held.scattered_bytes, held.late_scatter_axes, half, False)
    overlap = site.hidden(runtime.bucket_overlap)
    cost.hidden_reduce_s = (cost.reduce_s + cost.bucket_s) * overlap
    cost.reduce_s, cost.bucket_s = cost.reduce_s * (1 - overlap), cost.bucket_s * (1 - overlap)
