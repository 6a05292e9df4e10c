"""Find routed experts by their structure, in a model that runs every expert on every token.

Keras has no grouped product, so such a model weights all experts' results by a routing matrix, and adds them up. If
that matrix is a one-hot of the chosen experts times anything, then the results of the others are multiplied by zero,
and so are their gradients. Leaving them out changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from whale.ir.dimensions import Dimensions
from whale.ir.graph import WHOLE, Graph, Op, elements
from whale.ir.units import applies_weights

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
_KEEP_ZEROS = (*_RESHAPES, "StridedSlice", "Cast", "Transpose", "Sum", "Mul", "RealDiv")
_LINEAR = (*_RESHAPES, "Cast", "Transpose", "Sum", "Mul")
# With elementwise ops and products, those that can run on any number of tokens.
_ANY_TOKENS = (*_RESHAPES, "Transpose", "Sum", "Mean", "Split", "SplitV", "StridedSlice", "ConcatV2", "Softmax")

Dims = tuple[int | None, ...]  # of one tensor: where it has the experts, and then each dim of the tokens


class Routed(NamedTuple):
    ops: tuple[int, ...]  # in order. The last adds up the experts' results
    chosen: int  # the tensor with each token's experts
    token_dims: tuple[int, ...]  # in that tensor
    dims: dict[int, Dims]  # for each operand of the ops
    width_dims: dict[int, int]  # where an expert's inner width lies in each, if devices can share it

    def inputs(self, graph: Graph) -> list[int]:
        """What the ops read and do not make, apart from constants that all experts and tokens share."""
        made = {tensor for index in self.ops for tensor in graph.ops[index].outputs}
        read = dict.fromkeys(t for index in self.ops for t in graph.ops[index].inputs if t not in made)
        is_shared = {t: set(self.dims[t]) == {None} and t not in self.width_dims for t in read}
        return [tensor for tensor in read if not (graph.is_constant(tensor) and is_shared[tensor])]


def find_routed(graph: Graph, is_zero: Callable[[int], bool]) -> Iterator[Routed]:
    """`is_zero` says whether a tensor is a constant zero."""
    taken: set[int] = set()
    for index, op in enumerate(graph.ops):
        if op.outputs[0] in graph.from_weights and (op.type == "Sum" or op.rule.family == "product"):
            found = next(filter(None, _ending_at(graph, index, is_zero)), None)
            if found and taken.isdisjoint(found.ops):
                taken.update(found.ops)
                yield found


def _ending_at(graph: Graph, last: int, is_zero: Callable[[int], bool]) -> Iterator[Routed | None]:
    """Try each operand of the weighting as the routing matrix."""
    op = graph.ops[last]
    if len(op.rule.sums) != 1 or (op.type != "Sum" and not graph.from_data.issuperset(op.inputs)):
        return
    index, dims = last, [at.index(op.rule.sums[0]) if op.rule.sums[0] in at else None for at in op.rule.dims]
    while graph.ops[index].rule.family != "product" and graph.ops[index].type != "Mul":
        source = graph.ops[index].inputs[0]
        if source not in graph.producer or dims[0] is None or graph.ops[graph.producer[source]].type not in _LINEAR:
            return
        index = graph.producer[source]
        dims = _matching(graph, graph.ops[index], len(graph.ops[index].inputs), dims[0])
    weighting = graph.ops[index]
    for position, (tensor, dim) in enumerate(zip(weighting.inputs, dims, strict=False)):
        others = [at for at, size in enumerate(graph.tensors[tensor].shape) if size > 1 and at != dim]
        if dim is not None and others and (source_of := _one_hot(graph, tensor, (dim, *others), is_zero)):
            yield _body(graph, last, index, position, (dim, *others), *source_of)


def _matching(graph: Graph, op: Op, operand: int, dim: int | None) -> list[int | None]:
    """For each operand, the dim that corresponds to one dim of one of them, element by element."""
    factor = WHOLE if dim is None else op.rule.dims[operand][dim]
    found = [factors.index(factor) if factor != WHOLE and factor in factors else None for factors in op.rule.dims]
    sizes = {graph.tensors[tensor].shape[at] for tensor, at in zip(op.operands, found, strict=True) if at is not None}
    return found if len(sizes) == 1 else [None] * len(found)


def _one_hot(graph: Graph, tensor: int, dims: Dims, is_zero: Callable[[int], bool]) -> tuple[int, Dims] | None:
    """The ids, and their dims of tokens, if the tensor is zero wherever an expert is not among a token's ids."""
    op = graph.ops[graph.producer[tensor]] if tensor in graph.producer else None
    if op is None or None in dims or op.type not in (*_KEEP_ZEROS, "OneHot"):
        return None
    by_operand = list(zip(*(_matching(graph, op, len(op.inputs), dim) for dim in dims), strict=True))
    if op.type == "OneHot":
        experts, *tokens = by_operand[0]
        return (
            (op.inputs[0], tuple(tokens)) if experts is None and None not in tokens and is_zero(op.inputs[3]) else None
        )
    sources = range(2 if op.type == "Mul" else 1)
    return next(filter(None, (_one_hot(graph, op.inputs[at], by_operand[at], is_zero) for at in sources)), None)


def _body(
    graph: Graph, last: int, weighting: int, position: int, routing_dims: Dims, chosen: int, token_dims: Dims
) -> Routed | None:
    """Collect the ops around the weighting that work for every expert and token."""
    dims: dict[int, Dims] = {}
    routing_size = elements(graph.tensors[graph.ops[weighting].inputs[position]].shape)

    def add(index: int, operand: int, known: Dims) -> bool:
        op = graph.ops[index]
        found = list(zip(*(_matching(graph, op, operand, dim) for dim in known), strict=True))
        outputs = [at[index == last :] for at in found[len(op.inputs) :]]
        inputs_are_sound = all(None not in at[1:] or set(at[1:]) == {None} for at in found)
        agrees = all(dims.get(tensor, at) == at for tensor, at in zip(op.operands, found, strict=True))
        if not (_takes_any_tokens(op) and inputs_are_sound and agrees) or any(None in at for at in outputs):
            return False
        dims.update(zip(op.operands, found, strict=True))
        return True

    body, index = {weighting}, weighting
    if not add(weighting, position, routing_dims):
        return None
    while index != last:
        tensor = graph.ops[index].outputs[0]
        index = graph.consumers[tensor][0]
        if len(graph.consumers[tensor]) > 1 or not add(index, 0, dims[tensor]):
            return None
        body.add(index)
    pending = list(graph.ops[weighting].inputs)
    while pending:
        tensor = pending.pop()
        index = graph.producer.get(tensor, weighting)
        is_wide = None not in dims[tensor] and elements(graph.tensors[tensor].shape) > routing_size
        op = graph.ops[index]
        if index not in body and is_wide and add(index, op.operands.index(tensor), dims[tensor]):
            body.add(index)
            pending += op.inputs
    made = [tensor for index in body - {last} for tensor in graph.ops[index].outputs]
    is_closed = all(body.issuperset(graph.consumers.get(t, ())) and t not in graph.results for t in made)
    products = [index for index in sorted(body) if applies_weights(graph, graph.ops[index])]
    if not is_closed or not products:
        return None
    ops = tuple(sorted(body))
    tokens = tuple(dim for dim in token_dims if dim is not None)
    return Routed(ops, chosen, tokens, dims, _width_dims(graph, ops, products[-1]))


def _takes_any_tokens(op: Op) -> bool:
    if op.type == "CustomGradient":  # as of SiLU
        return op.rule.family == "view" and (op.backward is None or op.backward.linear)
    return op.rule.family == "elementwise" or op.type in _ANY_TOKENS or "MatMul" in op.type or op.type == "Einsum"


def _width_dims(graph: Graph, ops: tuple[int, ...], product: int) -> dict[int, int]:
    """Devices can share the dim that the last product sums, if all ops before allow that and those after are linear."""
    op, dimensions = graph.ops[product], Dimensions(graph, ops)
    if len(op.rule.sums) != 1 or op.rule.sums[0] not in dimensions.classes(product):
        return {}
    name, found, partial = dimensions.classes(product)[op.rule.sums[0]], dict[int, int](), set(op.outputs)
    for index in ops:
        op = graph.ops[index]
        terms = sum(tensor in partial for tensor in op.inputs)
        if terms > 1 or (terms and op.type not in _LINEAR and op.rule.family != "product"):
            return {}
        partial.update(op.outputs if terms else ())
        for tensor, factors in zip(op.operands, op.rule.dims, strict=True):
            for dim in (dim for dim in range(len(factors)) if dimensions.of((tensor, dim)) == name):
                is_summed = factors[dim] in op.rule.sums and index != product
                if factors[dim] == WHOLE or is_summed or tensor in partial or found.setdefault(tensor, dim) != dim:
                    return {}
    return found if len({graph.tensors[tensor].shape[dim] for tensor, dim in found.items()}) == 1 else {}
