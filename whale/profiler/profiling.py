"""From a model to its profile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import Graph, Update
from whale.ir.structure import Structure
from whale.profiler import keras_internals, optimizer
from whale.profiler.batches import resized, tensors_of
from whale.profiler.trace import Mode, Trace, trace_model

# A prime batch size marks every size that grows with the batch. A second and third show that it is no accident.
_PRIMES = (509, 521, 523, 541, 547, 557)


class Profiler:
    def __init__(self, model: keras.Model, spec: Any, batch_size: int | None, mode: Mode = "train") -> None:
        """A profile for another mode than training has no backward pass and no update."""
        self._model, self._spec, self._mode = model, spec, mode
        self._batch_size = batch_size
        sizes = [size for tensor in (*model.weights, *tensors_of(spec)) for size in tensor.shape if size]
        self._primes = [prime for prime in _PRIMES if all(size % prime for size in sizes)][:3]

    @property
    def jit_compile(self) -> bool | None:
        """Whether the model asks for XLA. Without a GPU, Keras turns "auto" into False, which then says nothing."""
        if self._model.jit_compile:
            return True
        return False if tf.config.list_physical_devices("GPU") else None

    def probe(self) -> Graph | None:
        """Trace at a prime batch size; None if the model works only at its own."""
        if len({tensor.shape[0] for tensor in tensors_of(self._spec)}) > 1:  # as when datasets are zipped
            return None
        try:
            return self._graph(self._primes[0])
        except InputError:
            if self._batch_size is None:
                raise
            return None

    def confirm(self, probed: Graph | None) -> Graph | None:
        """Return a graph that serves every batch size, if traces at two primes show that there is one."""
        if probed is None:
            return None
        for prime in self._primes[1:]:
            try:
                other = self._graph(prime)
            except InputError:
                break
            if _outline(probed.with_batch_size(prime)) == _outline(other):
                return probed
            probed = other
        return None

    def fixed(self) -> Graph:
        if self._batch_size is None:
            raise InputError(f"The graph of {self._model.name} changes with the batch size. Pass --batch-size.")
        return self._graph(self._batch_size)

    def _graph(self, batch_size: int) -> Graph:
        spec = self._spec if tensors_of(self._spec)[0].shape[0] == batch_size else resized(self._spec, batch_size)
        trace = trace_model(self._model, spec, self._mode, self._mode == "predict")
        return _with_updates(self._model, trace) if self._mode == "train" else trace.capture.graph


def _outline(graph: Graph) -> object:
    return graph.tensors, [(op.type, op.operands, op.rule, op.flops) for op in graph.ops]


def _with_updates(model: keras.Model, trace: Trace) -> Graph:
    """Add what the update spends on each trained variable."""
    graph = trace.capture.graph
    trained = {
        i: trace.variables[i] for i, record in enumerate(graph.variables) if record.tensor in graph.differentiated
    }
    if trace.own:
        costs = trace.own.update.costs(list(trained.values()), trace.own.optimizers)
    else:
        costs = _optimizers_costs(model.optimizer, graph, trained)
    updates = {index: costs.get(id(variable), Update(0, 0, 0)) for index, variable in trained.items()}
    variables = (replace(record, update=updates.get(index)) for index, record in enumerate(graph.variables))
    return replace(graph, variables=tuple(variables))


def _optimizers_costs(
    applied: keras.Optimizer, graph: Graph, trained: Mapping[int, keras.Variable]
) -> dict[int, Update]:
    """By each variable's id. Variables of one shape share a trace."""
    sparse = Structure(graph).sparse_lookups
    kinds: dict[object, optimizer.Gradient] = {}  # that of the first variable of each kind
    first_alike: dict[int, int] = {}
    for index, variable in trained.items():
        inner = keras_internals.optimizer_for(applied, variable)
        kind = (graph.tensors[graph.variables[index].tensor], index in sparse, type(variable.constraint), inner)
        first = kinds.setdefault(kind, optimizer.Gradient(variable, (2,) if index in sparse else ()))
        first_alike[id(variable)] = id(first.variable)
    costs = optimizer.costs_of(applied, list(kinds.values()))
    return {key: costs[first] for key, first in first_alike.items() if first in costs}
