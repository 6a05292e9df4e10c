"""How gradients travel at the end of a step: dense ones in fused buckets, sparse ones as rows or summed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from whale.ir.graph import elements
from whale.ir.layout import REPLICATED, Layout, Placement, axes_of, largest_shard, summed
from whale.ir.program import Program

BUCKET_BYTES = 32 << 20


class Bucket(NamedTuple):
    """Gradients that one all-reduce sums."""

    axes: tuple[int, ...]
    variables: tuple[int, ...]
    bytes: int


def has_dense_gradient(program: Program, variable: int) -> bool:
    trained = program.graph.variables[variable].tensor in program.graph.differentiated
    return trained and variable not in program.structure.sparse_lookups


def bucket_axes(program: Program, variable: int, stage: int) -> tuple[int, ...]:
    """The axes along which a gradient is all-reduced. ZeRO scatters it instead, within each of its groups."""
    if not has_dense_gradient(program, variable):
        return ()
    return axes_of(program.holders(variable)[stage].update.layout, REPLICATED, program.meshes[stage].shape)


def buckets(program: Program, stage: int) -> list[Bucket]:
    """Fill buckets in the order in which the backward pass completes the gradients."""
    found: list[Bucket] = []
    filling: dict[tuple[tuple[int, ...], str], int] = {}
    graph = program.graph
    held = [
        index for index, holders in program.stored.items() if stage in holders and bucket_axes(program, index, stage)
    ]
    for index in sorted(held, key=lambda index: -graph.consumers[graph.variables[index].tensor][0]):
        tensor, axes = graph.variables[index].tensor, bucket_axes(program, index, stage)
        size = program.shard_bytes(tensor, program.holders(index)[stage].update)
        kind = (axes, program.graph.tensors[tensor].dtype)
        if kind not in filling or found[filling[kind]].bytes + size > BUCKET_BYTES:
            filling[kind] = len(found)
            found.append(Bucket(axes, (), 0))
        bucket = found[filling[kind]]
        found[filling[kind]] = Bucket(axes, (*bucket.variables, index), bucket.bytes + size)
    return found


class Rows(NamedTuple):
    """A lookup's gradient over a whole step, as a list of table rows. Devices pad theirs with zeros to one length."""

    stage: int
    layout: Layout  # of the values; the ids have the same on dim 0
    length: int  # on each device
    ways: int  # how many devices hold different rows

    def travels_as_rows(self, table_rows: int) -> bool:
        """Whether gathering the rows moves less than an all-reduce of the table, which sends it twice."""
        return self.length * self.ways < 2 * table_rows


def sparse_rows(programs: Sequence[Program], lookup: int) -> Rows:
    """Describe a lookup's gradient, given the program of each micro-batch."""
    first = programs[0]
    ids = first.graph.ops[lookup].inputs[1]
    id_rank = len(first.graph.tensors[ids].shape)
    home = first.compute(lookup).homes[-1]
    mesh_shape = first.meshes[home.stage].shape
    listing = [axis for axis, at in enumerate(home.layout) if at.kind == "sharded" and at.dim < id_rank]
    ways = elements(mesh_shape[axis] for axis in listing)
    layout = tuple(
        Placement("sharded", 0, ways) if axis in listing else at._replace(dim=at.dim - id_rank + 1) if at.parts else at
        for axis, at in enumerate(summed(home.layout))
    )
    length = 0
    for program, count in Counter(programs if home.row_dim is not None else [first]).items():
        ids_home = program.compute(lookup).homes[1]
        shape, shares = program.shape(ids, ids_home), first.meshes[home.stage].shares
        length += count * elements(largest_shard(shape, ids_home.layout, mesh_shape, shares))
    return Rows(home.stage, layout, length, ways)
