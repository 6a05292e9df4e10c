"""Splitting the batch over time, which no collective can undo.

In one micro-batch a tensor is a slice of rows, a partial sum, or the same as in every other. Partial sums pass only
through linear ops, so the loss is the sum of the micro-batches' shares. A sum over the batch that needs no weights,
such as a loss's divisor, is found first, on the host. Anything else that couples samples is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from whale.errors import InputError
from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import Graph, Op, elements

_ADDITIVE = {"Add", "AddV2", "AddN", "Sub", "Pack"}
_SCALING = {"Mul", "MulNoNan"}
_VIEWS = {"Reshape", "ExpandDims", "Squeeze", "StopGradient", "Transpose"}
_LINEAR_IN_FIRST = {"RealDiv", "DivNoNan", "Neg", "Sum", "Mean", "Cast", *_VIEWS}
_SEED_ELEMENTS = 4


class CoupledError(InputError):
    """The model couples the samples of a batch."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Micro-batches would change the result: {cause}. Leave micro_batch_size out.")
        self.cause = cause

    def __reduce__(self) -> tuple[type[CoupledError], tuple[str]]:
        return CoupledError, (self.cause,)


@dataclass(frozen=True)
class Timing:
    host_ops: frozenset[int]  # run once a step, on the host, on the whole batch
    factors: Mapping[int, int] = field(default_factory=dict)  # for each op, the factor that is split over time
    row_dims: Mapping[int, int] = field(default_factory=dict)  # for each sliced tensor, the dim that is sliced
    partial: frozenset[int] = frozenset()  # tensors that are sums over the micro-batches
    counted_once: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # op inputs added to a partial sum


def whole_in_time(graph: Graph) -> Timing:
    return Timing(frozenset(_host_ops(graph)))


def split_in_time(graph: Graph, dimensions: Dimensions, batch: Dim, whole: Timing) -> Timing:
    if dimensions.parts[batch] != graph.batch_size:
        raise CoupledError("the model regroups the samples of a batch")
    # The first pass finds the ops that need the whole batch, and the second runs with their ancestors on the host.
    factors = dimensions.factors(batch)
    timing = _propagate(graph, factors, set(whole.host_ops))
    host = _with_unruled_sequels(graph, graph.upstream(graph.ops[index].outputs[0] for index in timing.host_ops))
    return timing if host == timing.host_ops else _propagate(graph, factors, host)


def _host_ops(graph: Graph) -> set[int]:
    """Seeds, strings, tables and stateful random numbers live on the host, with everything that they need."""
    seeded = graph.downstream(variable.tensor for variable in graph.variables if variable.role == "seed")
    roots = []
    for index, op in enumerate(graph.ops):
        output = op.outputs[0]
        if op.trait in ("host", "random") and output in graph.from_weights:
            what = "draws random numbers without a seed" if op.trait == "random" else "uses strings or a resource"
            way = "Use keras.random with a SeedGenerator" if op.trait == "random" else "Move it into the dataset"
            raise InputError(f"Replicas could disagree: {_named(op)} {what}, and depends on the weights. {way}.")
        only_seeds = output in seeded and output not in graph.from_data and output not in graph.from_weights
        if op.trait in ("host", "random") or (only_seeds and _is_seed_arithmetic(graph, op)):
            roots.append(index)
    return _with_unruled_sequels(graph, graph.upstream(graph.ops[index].outputs[0] for index in roots))


def _with_unruled_sequels(graph: Graph, host: set[int]) -> set[int]:
    """Add the ops without a rule that finish the host's work on the data, as the padding of ragged text does."""
    prepared = {tensor for index in host for tensor in graph.ops[index].outputs} & graph.from_data
    for index, op in enumerate(graph.ops if prepared else ()):
        is_sequel = not prepared.isdisjoint(op.inputs) and op.outputs[0] not in graph.from_weights
        if is_sequel and op.rule.family == "whole" and index not in host:
            host |= graph.upstream(op.outputs)
            prepared.update(op.outputs)
    return host


def _is_seed_arithmetic(graph: Graph, op: Op) -> bool:
    tensors = [graph.tensors[tensor] for tensor in op.outputs]
    return all("int" in tensor.dtype and elements(tensor.shape) <= _SEED_ELEMENTS for tensor in tensors)


def _propagate(graph: Graph, batch_factors: Mapping[int, int], host: set[int]) -> Timing:
    factors: dict[int, int] = {}
    row_dims: dict[int, int] = {}
    counted_once: dict[int, tuple[int, ...]] = {}
    summed_by: dict[int, Op] = {}
    for index, op in enumerate(graph.ops):
        if index in host:
            continue
        factor, dims, couples, sums = batch_factors.get(index), op.rule.dims, False, []
        for position, tensor in enumerate(op.inputs):
            if tensor in row_dims and dims[position][row_dims[tensor]] != factor:
                couples = True
            if tensor in summed_by:
                sums.append(position)
        is_summed = factor in op.rule.sums
        couples |= is_summed and "CrossEntropy" in op.type  # its classes need an exchange
        if (couples or is_summed) and op.outputs[0] not in graph.from_weights:
            host.add(index)
            continue
        if couples or (factor is None and op.backward and not op.backward.linear):
            raise _coupled(op)
        if sums:
            origin = summed_by[op.inputs[sums[0]]]
            if factor is not None or not _is_linear(graph, op, sums):
                raise _coupled(origin)
            summed_by[op.outputs[0]] = origin
            if op.type in _ADDITIVE:
                counted_once[index] = tuple(position for position in range(len(op.inputs)) if position not in sums)
        if factor is not None:
            factors[index] = factor
            for position, tensor in enumerate(op.outputs, len(op.inputs)):
                if factor in dims[position]:
                    row_dims[tensor] = dims[position].index(factor)
                elif is_summed:
                    summed_by[tensor] = op
    return Timing(frozenset(host), factors, row_dims, frozenset(summed_by), counted_once)


def _is_linear(graph: Graph, op: Op, positions: list[int]) -> bool:
    if op.type == "Cast" and "float" not in graph.tensors[op.outputs[0]].dtype:
        return False
    scaled = op.type in _SCALING and len(positions) == 1
    return op.type in _ADDITIVE or scaled or (op.type in _LINEAR_IN_FIRST and positions == [0])


def _named(op: Op) -> str:
    return f"the {op.type} op in {op.layer or 'the model'}"


def _coupled(op: Op) -> CoupledError:
    if op.trait == "statistic":
        cause = f"BatchNorm layer {op.layer} takes its statistics over the whole batch"
        return CoupledError(f"{cause} (--local-batch-norm lifts that, and changes the maths)")
    if op.rule.family == "whole":
        return CoupledError(f"{_named(op)} has no rule, so it needs the whole batch at once")
    return CoupledError(f"{_named(op)} needs all samples of the batch together")
