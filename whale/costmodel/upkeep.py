"""What a variable costs a device that holds it: its bytes, and the work on its gradient and its update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from whale.costmodel.hardware import HOST_LINK_BYTES_PER_S, HOST_MEMORY_BYTES_PER_S, Site, link_between, transfer_s
from whale.ir.gradients import bucket_axes, has_dense_gradient, sparse_rows
from whale.ir.graph import elements
from whale.ir.instructions import Home
from whale.ir.layout import largest_shard
from whale.ir.program import Program


@dataclass
class Upkeep:
    weight_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    updated_bytes: int = 0  # of the shard that the optimizer works on
    accumulate_s: float = 0.0  # in each micro-batch's backward pass
    scatter_s: float = 0.0  # likewise
    reduce_s: float = 0.0  # once a step, apart from its share of a bucket
    update_s: float = 0.0
    exchange_s: float = 0.0  # around the update

    @property
    def static_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


def upkeep(programs: Sequence[Program], site: Site, stage: int, index: int) -> Upkeep:
    """`programs` has the program of each micro-batch."""
    program = programs[0]
    variable, holders = program.graph.variables[index], program.holders(index)
    weight, gradient, update = holders[stage]
    size = {home: program.shard_bytes(variable.tensor, home) for home in holders[stage]}
    cost = Upkeep(weight_bytes=0 if weight.offloaded else size[weight])
    if variable.update is None:
        return cost

    def spreading_s(whole: Home, spread: Home) -> float:
        """A reduce-scatter, or the all-gather that undoes it."""
        axes = tuple(axis for axis, (a, b) in enumerate(zip(whole.layout, spread.layout, strict=True)) if a != b)
        return site.all_gather_s(size[whole], axes) + site.launch_s * bool(axes)

    owner = next(iter(holders))
    share = size[update] / max(program.graph.tensors[variable.tensor].bytes, 1)
    if stage != owner:  # it sends the owner its gradient, and gets the new weights
        link = link_between(site.cluster, program.meshes[owner], site.mesh)
        cost.exchange_s = transfer_s(link, size[update]) + transfer_s(link, size[weight])
    elif update.offloaded:
        cost.update_s = variable.update.traffic_bytes * share / HOST_MEMORY_BYTES_PER_S
        cost.exchange_s = 3 * size[update] / HOST_LINK_BYTES_PER_S * (not weight.offloaded)
    else:
        cost.update_s = site.kernels_s(variable.update.kernels, 0, "", variable.update.traffic_bytes * share)
        cost.optimizer_bytes, cost.updated_bytes = round(variable.update.state_bytes * share), size[update]
    cost.exchange_s += spreading_s(weight, update)
    if not has_dense_gradient(program, index):
        _add_rows(cost, programs, site, stage, index, size[weight])
        return cost
    cost.gradient_bytes = 0 if gradient.offloaded else size[gradient]
    cost.accumulate_s = site.kernels_s(len(programs) > 1, 0, "", 3 * size[gradient])
    cost.scatter_s = spreading_s(weight, gradient)
    cost.reduce_s = 0.0 if bucket_axes(program, index, stage) else spreading_s(gradient, update)
    return cost


def _add_rows(cost: Upkeep, programs: Sequence[Program], site: Site, stage: int, index: int, table_bytes: int) -> None:
    variable = programs[0].graph.variables[index]
    whole = programs[0].graph.tensors[variable.tensor]
    for rows in (sparse_rows(programs, lookup) for lookup in programs[0].structure.sparse_lookups[index]):
        if rows.stage != stage or variable.update is None:
            continue
        shape = (rows.length * rows.ways, *whole.shape[1:])
        held = elements(largest_shard(shape, rows.layout, site.mesh.shape)) * whole.item_bytes
        axes = tuple(axis for axis, placement in enumerate(rows.layout) if placement.dim == 0)
        if rows.travels_as_rows(whole.shape[0]):
            cost.gradient_bytes += held * rows.ways
            cost.exchange_s += site.all_gather_s(held * rows.ways, axes)
        else:
            cost.gradient_bytes += held
            cost.exchange_s += variable.update.densifications * site.all_reduce_s(table_bytes, axes)
