"""The gradients of one backward pass, in the form in which an update takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import tensorflow as tf

from whale.executor.context import Context
from whale.executor.meshes import Value, add_up
from whale.executor.moves import send
from whale.executor.routine import Key
from whale.ir.gradients import Rows, has_dense_gradient, sparse_rows
from whale.ir.graph import Tensor, elements
from whale.ir.instructions import Home
from whale.ir.layout import REPLICATED, extent
from whale.ir.program import Program
from whale.profiler.optimizer import RowCounts

Take = Callable[[int, Key], tf.Tensor]  # what a micro-batch's passes gave under a key


class Arriving(NamedTuple):
    """An input of an update. `value` emits it, when the update first needs it."""

    home: Home
    value: Callable[[], Value]


class PassGradients:
    """`programs` has the program of each micro-batch."""

    def __init__(self, context: Context, programs: Sequence[Program], take: Take) -> None:
        self._context, self._programs, self._program, self._take = context, programs, programs[0], take
        self._lookups = self._program.structure.sparse_lookups
        self.row_counts: dict[int, RowCounts] = {
            index: tuple(map(self._count, self._lookups.get(index, ())))
            for index in range(len(self._program.graph.variables))
            if index in self._lookups or has_dense_gradient(self._program, index)
        }

    def _rows(self, lookup: int) -> Rows:
        """Where lengths vary, there is room for the rows of the longest."""
        rows, graph = sparse_rows(self._programs, lookup), self._program.graph
        ids = graph.ops[lookup].inputs[1]
        longest = (self._context.trace.varying or {}).get(ids)
        return rows._replace(length=rows.length * longest // elements(graph.tensors[ids].shape)) if longest else rows

    def _count(self, lookup: int) -> int | None:
        """None if only the run knows the number of ids, and every device has all rows."""
        graph, rows = self._program.graph, self._rows(lookup)
        op = graph.ops[lookup]
        is_alone = len(self._program.assignment.devices) == 1
        is_padded = op.inputs[1] in (self._context.trace.varying or ()) and op.rule.family != "whole" and not is_alone
        return rows.length * rows.ways if is_padded or min(graph.tensors[op.inputs[1]].shape, default=0) >= 0 else None

    def arriving(self, variables: Iterable[int]) -> list[Arriving]:
        """For each variable, its dense gradient or else the values and ids of each lookup."""
        found = []
        for index in variables:
            if index not in self._lookups:
                home = next(iter(self._program.holders(index).values())).update
                found.append(Arriving(home, partial(self._dense, index)))
            for lookup in self._lookups.get(index, ()):
                found += self._sparse(lookup, self._program.graph.tensors[self._program.graph.variables[index].tensor])
        return found

    def _dense(self, index: int) -> Value:
        """Add up the reduced gradients of every stage that holds the variable, where it is updated."""
        homes = [storage.update for storage in self._program.holders(index).values()]
        graph, meshes, last = self._program.graph, self._context.meshes, len(self._programs) - 1
        terms = []
        for home in homes:
            value = {rank: self._take(last, ("gradient", index, home.stage, rank)) for rank in meshes.own(home)}
            terms.append(send(meshes, value, graph.tensors[graph.variables[index].tensor], home, homes[0]))
        return add_up(terms)

    def _sparse(self, lookup: int, table: Tensor) -> list[Arriving]:
        rows = self._rows(lookup)
        listing = tuple(placement if placement.dim == 0 else REPLICATED for placement in rows.layout)
        homes, total = (Home(rows.stage, rows.layout), Home(rows.stage, listing)), rows.length * rows.ways
        likes = Tensor((total, *table.shape[1:]), table.dtype), Tensor((total,), "int32")
        listed = cache(partial(self._listed, lookup, table, homes[0]))

        def sent(part: int, target: Home) -> Value:
            return send(self._context.meshes, listed()[part], likes[part], homes[part], target)

        gathered = (home._replace(layout=tuple(REPLICATED if a.dim == 0 else a for a in home.layout)) for home in homes)
        targets = gathered if rows.travels_as_rows(table.shape[0]) else homes
        return [Arriving(target, partial(sent, part, target)) for part, target in enumerate(targets)]

    def _listed(self, lookup: int, table: Tensor, home: Home) -> tuple[Value, Value]:
        """Each device's rows of all micro-batches, and their ids."""
        _, _, length, ways = self._rows(lookup)
        count, is_counted = len(self._programs), self._count(lookup) is not None
        sliced = self._program.compute(lookup).homes[-1].row_dim is not None
        values, ids = {}, {}
        for rank, device in self._context.meshes.own(home).items():
            with tf.device(device):
                found = [tf.cast(self._take(number, ("rows", lookup, rank)), table.dtype) for number in range(count)]
                found = found if sliced else [tf.add_n(found)]
                tail = extent(self._context.meshes.box((length * ways, *table.shape[1:]), home, rank))[1:]
                values[rank] = tf.concat([tf.reshape(tensor, [-1, *tail]) for tensor in found], 0)
                numbers = [tf.reshape(self._take(number, ("ids", lookup, rank)), [-1]) for number in range(len(found))]
                ids[rank] = tf.cast(tf.concat(numbers, 0), tf.int32)
                if is_counted:
                    values[rank], ids[rank] = _padded(values[rank], length), _padded(ids[rank], length)
        return values, ids


def _padded(rows: tf.Tensor, length: int) -> tf.Tensor:
    held = tf.shape(rows)[0] if rows.shape[0] is None else rows.shape[0]
    padded = tf.pad(rows, [(0, length - held)] + [(0, 0)] * (rows.shape.rank - 1))
    padded.set_shape((length, *rows.shape[1:]))
    return padded
