"""Run the user's optimizer on the shards."""

from __future__ import annotations

import keras
import tensorflow as tf

from whale.executor.context import Context
from whale.executor.emitter import Emitter
from whale.executor.meshes import Value, add_up
from whale.executor.results import Results
from whale.ir.gradients import has_dense_gradient, sparse_rows
from whale.ir.instructions import Home
from whale.ir.layout import REPLICATED
from whale.ir.update import UpdateProgram
from whale.profiler.optimizer import Gradient, trace_update

Placed = tuple[Home, Value]


def apply_optimizer(context: Context, results: Results, optimizer: keras.Optimizer) -> list[tf.Operation]:
    """Emit the update in the default graph, and return its assignments."""
    program, shards = results.programs[0], context.shards
    gradients, inputs = [], []
    for index, variable in enumerate(context.trace.variables):
        if has_dense_gradient(program, index):
            gradients.append(Gradient(variable))
            inputs.append(_dense_gradient(context, results, index))
        elif lookups := program.structure.sparse_lookups.get(index):
            found = [_sparse_gradient(context, results, lookup, variable) for lookup in lookups]
            gradients.append(Gradient(variable, tuple(count for count, _ in found)))
            inputs += [part for _, parts in found for part in parts]
    with tf.init_scope():
        trace = trace_update(optimizer, gradients)
    graph = trace.capture.graph
    holders = {id(variable): program.holders(index) for index, variable in enumerate(context.trace.variables)}
    variable_of = {record.tensor: variable for record, variable in zip(graph.variables, trace.variables, strict=True)}
    owners = {t: next(iter(holders[id(v)].values())) for t, v in variable_of.items() if id(v) in holders}
    arriving = dict(zip(graph.inputs, inputs, strict=True))
    settled = {t: homes[0] for t, v in variable_of.items() if t not in owners and (homes := shards.homes(v))}
    given = settled | {tensor: home for tensor, (home, _) in arriving.items()}
    update = UpdateProgram(graph, program.meshes, {tensor: owner.update for tensor, owner in owners.items()}, given)
    reads: dict[int, Value] = {}

    def fetch(tensor: int, home: Home) -> Value:
        if tensor in arriving:
            return arriving[tensor][1]
        stored = owners[tensor].weight if tensor in owners else home
        reads[tensor] = shards.read(variable_of[tensor], stored)
        return context.meshes.send(reads[tensor], graph.tensors[tensor].shape, stored, home)

    emitter = Emitter(trace.capture, context.meshes, fetch)
    emitter.run(update.instructions)
    effects = []
    for record, variable in zip(graph.variables, trace.variables, strict=True):
        if record.assigned is not None:
            home = update.homes[record.tensor]
            homes = (
                [storage.weight for storage in holders[id(variable)].values()] if record.tensor in owners else [home]
            )
            effects += shards.assign(
                variable, emitter.value(record.assigned, home), home, homes, reads.get(record.tensor)
            )
    return effects


def _dense_gradient(context: Context, results: Results, index: int) -> Placed:
    """Add up the reduced gradients of every stage that holds the variable, where it is updated."""
    homes = [storage.update for storage in results.programs[0].holders(index).values()]
    shape, last = tuple(context.trace.variables[index].shape), len(results.programs) - 1
    terms = []
    for home in homes:
        ranks = range(len(context.meshes.devices(home)))
        value = [results.take(last, ("gradient", index, home.stage, rank)) for rank in ranks]
        terms.append(context.meshes.send(value, shape, home, homes[0]))
    return homes[0], add_up(terms)


def _sparse_gradient(
    context: Context, results: Results, lookup: int, table: keras.Variable
) -> tuple[int, list[Placed]]:
    """Return how many rows a lookup's gradient has, and its values and ids."""
    rows, count = sparse_rows(results.programs, lookup), len(results.programs)
    sliced = results.programs[0].compute(lookup).homes[-1].row_dim is not None
    listing = tuple(placement if placement.dim == 0 else REPLICATED for placement in rows.layout)
    homes = Home(rows.stage, rows.layout), Home(rows.stage, listing)
    values, ids = [], []
    for rank, device in enumerate(context.meshes.devices(homes[0])):
        with tf.device(device):
            found = [tf.cast(results.take(number, ("rows", lookup, rank)), table.dtype) for number in range(count)]
            found = found if sliced else [tf.add_n(found)]
            tail = found[0].shape[len(found[0].shape) - len(table.shape) + 1 :]
            listed = tf.concat([tf.reshape(tensor, [-1, *tail]) for tensor in found], 0)
            numbers = [tf.reshape(results.take(number, ("ids", lookup, rank)), [-1]) for number in range(len(found))]
            padding = [(0, rows.length - listed.shape[0])]
            values.append(tf.pad(listed, padding + [(0, 0)] * len(tail)))
            ids.append(tf.pad(tf.cast(tf.concat(numbers, 0), tf.int32), padding))
    total, placed = rows.length * rows.ways, []
    for home, value, shape in zip(homes, (values, ids), ((total, *table.shape[1:]), (total,)), strict=True):
        gathered = home._replace(layout=tuple(REPLICATED if at.dim == 0 else at for at in home.layout))
        target = gathered if rows.travels_as_rows(table.shape[0]) else home
        placed.append((target, context.meshes.send(value, shape, home, target)))
    return total, placed
