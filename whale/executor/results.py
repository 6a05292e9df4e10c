"""Collect what the micro-batches yield: the loss, the predictions, and the state that the forward pass assigned."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod

import tensorflow as tf

from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Value, add_up
from whale.executor.moves import send
from whale.executor.routine import Key, RoutineBuilder
from whale.ir.graph import UNKNOWN, Tensor
from whale.ir.instructions import HOST, Home, on_host
from whale.ir.layout import REPLICATED, axes_of
from whale.ir.program import Program
from whale.profiler.varying import FixedShapesError

LOSS: Key = ("loss",)


def whole_home(program: Program, tensor: int) -> Home:
    """A result stays where it is made, but for scalars, and for rows that the micro-batches must put together."""
    home = program.home(tensor, HOST)
    return home if program.graph.tensors[tensor].shape and home.row_dim is None else on_host(program.axes)


class Results:
    """`programs` and `offered` have an entry for each micro-batch. A key of one gains its number at the front."""

    def __init__(
        self,
        context: Context,
        builder: RoutineBuilder,
        programs: Sequence[Program],
        offered: Sequence[Mapping[Key, tf.Tensor]],
    ) -> None:
        self._context, self._builder, self.programs, self._offered = context, builder, programs, offered
        self._program, self._graph = programs[0], programs[0].graph
        means = (self._graph.ops[index].outputs[0] for index in self._program.structure.local_statistics)
        self._local = self._graph.downstream(means)
        self._on_host: dict[int, tf.Tensor] = {}

    def take(self, micro_batch: int, key: Key) -> tf.Tensor:
        return self._builder.take_like((micro_batch, *key), self._offered[micro_batch][key])

    def collect(self, updated: Collection[int] = (), reads: Mapping[int, Value] | None = None) -> None:
        """By their ids: the variables that the update has assigned instead, and what it has read of any."""
        for index, record in enumerate(self._graph.variables):
            variable = self._context.trace.variables[index]
            if record.assigned is not None and id(variable) not in updated:
                homes = [storage.weight for storage in self._program.holders(index).values()]
                value, home = self._whole(record.assigned, averaged=record.assigned in self._local)
                like, read = self._graph.tensors[record.tensor], (reads or {}).get(id(variable), {})
                self._builder.effects += self._context.assign(variable, like, value, home, homes, read)
        for position, tensor in enumerate(self._context.trace.predicted):
            self._builder.outputs["output", position] = self.on_host(tensor)
        if self._graph.loss is not None:
            total = self.on_host(self._graph.loss)
            with tf.device(HOST_DEVICE):
                self._builder.outputs[LOSS] = total / self._context.trace.loss_elements

    def _name(self, tensor: int) -> Key:
        return LOSS if tensor == self._graph.loss else ("result", tensor)

    def _of(self, number: int, name: Key, home: Home) -> Value:
        return {rank: self.take(number, (*name, rank)) for rank in self._context.meshes.own(home)}

    def whole(self, tensor: int) -> Value:
        """One of the graph's results for the whole batch, at `whole_home`."""
        if whole_home(self._program, tensor).stage == HOST:
            return {0: self.on_host(tensor)}
        return self._whole(tensor, averaged=tensor in self._local)[0]

    def on_host(self, tensor: int) -> tf.Tensor:
        """One of the graph's results, for the whole batch."""
        if tensor not in self._on_host:
            self._on_host[tensor] = self._brought(tensor)
        return self._on_host[tensor]

    def _brought(self, tensor: int) -> tf.Tensor:
        homes = [program.home(tensor, HOST) for program in self.programs]
        if homes[0].stage == HOST:
            return self._whole(tensor, averaged=False)[0][0]
        if tensor == self._graph.loss:  # no device needs the whole, so its terms are only added up here
            homes = [program.home(tensor, homes[0].stage) for program in self.programs]
        return self.gathered(
            self._name(tensor), self._graph.tensors[tensor], homes, tensor in self._program.timing.partial
        )

    def gathered(self, name: Key, like: Tensor, homes: Sequence[Home], is_sum: bool) -> tf.Tensor:
        """Bring what each rank offers under `name` to every host, given its home in each micro-batch.

        Unless the micro-batches hold rows of it, or terms of a sum, the first stands for all.
        """
        if min(like.shape, default=0) < UNKNOWN:
            raise FixedShapesError("A result's rows mix the batch with a dim that varies.")
        host, meshes, dim = on_host(self._program.axes), self._context.meshes, homes[0].row_dim
        if dim is None:  # micro-batches of another size may split it in another way
            numbers = range(len(homes) if is_sum else 1)
            terms = {
                home: [self._of(at, name, home) for at in numbers if homes[at] == home]
                for home in homes[: len(numbers)]
            }
            return add_up([send(meshes, add_up(found), like, home, host) for home, found in terms.items()])[0]
        parts = []
        for number, (program, home) in enumerate(zip(self.programs, homes, strict=True)):
            size = like.shape[dim] // self._graph.batch_size * program.rows
            rows = Tensor((*like.shape[:dim], size, *like.shape[dim + 1 :]), like.dtype)
            parts.append(send(meshes, self._of(number, name, home), rows, home, host)[0])
        with tf.device(HOST_DEVICE):
            return tf.concat(parts, dim)

    def _whole(self, tensor: int, averaged: bool) -> tuple[Value, Home]:
        """The value of a tensor for the whole batch."""
        home = self._program.home(tensor, HOST)
        if tensor in self._context.trace.capture.constants:
            with tf.device(HOST_DEVICE):
                return {0: self._context.trace.capture.constant(tensor)}, home
        if home.stage == HOST:
            return self._context.source(self._builder, tensor, home), home
        if home.row_dim is not None:  # a value for each sample, as a stateful recurrent layer keeps
            return {0: self.on_host(tensor)}, on_host(self._program.axes)
        averaged &= "float" in self._graph.tensors[tensor].dtype
        is_partial = tensor in self._program.timing.partial
        terms = [
            self._of(number, self._name(tensor), home)
            for number in range(len(self.programs) if is_partial or averaged else 1)
        ]
        if not averaged:
            return add_up(terms), home
        # Local statistics differ between replicas and micro-batches, so their mean is kept.
        mesh = self._program.meshes[home.stage]
        axes = axes_of(home.layout, REPLICATED, mesh.shape)
        share = 1 / (prod(mesh.shape[axis] for axis in axes) * (1 if is_partial else len(terms)))
        return self._context.meshes.all_reduce(add_up(terms, share), home.stage, axes), home
