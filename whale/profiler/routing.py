"""Replace each mixture of routed experts in a capture by one op, whose work follows the chosen experts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whale.ir.experts import Routed, find_routed
from whale.ir.graph import WHOLE, Backward, Graph, Op, Routing, Rule, Tensor, elements
from whale.ir.units import applies_weights
from whale.profiler.nodes import Capture, Mixture, Node


def with_routed_experts(capture: Capture) -> Capture:
    graph = capture.graph
    if not any(op.type == "OneHot" for op in graph.ops):
        return capture
    found = list(find_routed(graph, lambda t: t in capture.constants and not np.any(capture.constants[t])))
    tensors = list(graph.tensors)
    placed = {index: [pair] for index, pair in enumerate(zip(graph.ops, capture.nodes, strict=True))}
    for routed in found:
        op, last = _as_one_op(graph, routed, tensors), routed.ops[-1]
        node = Node(capture.nodes[last].source, op.type, capture.nodes[last].origin, mixture=Mixture(capture, routed))
        # The casts of its weights go with it, so that they are split as it is.
        casts = _own_ancestors(graph, routed)
        moved = [(replace(graph.ops[at], layer=op.layer, pin=op.pin), capture.nodes[at]) for at in casts]
        placed |= {index: [] for index in (*casts, *routed.ops)} | {last: [*moved, (op, node)]}
    return _renumbered(capture, tensors, [pair for pairs in placed.values() for pair in pairs]) if found else capture


def _own_ancestors(graph: Graph, routed: Routed) -> list[int]:
    own = set(routed.ops)
    weights = (t for t in routed.inputs(graph) if t in graph.from_weights and t not in graph.from_data)
    for index in sorted(graph.upstream(weights), reverse=True):
        if all(own.issuperset(graph.consumers.get(t, ())) and t not in graph.results for t in graph.ops[index].outputs):
            own.add(index)
    return sorted(own.difference(routed.ops))


def _as_one_op(graph: Graph, routed: Routed, tensors: list[Tensor]) -> Op:
    """Its two stand-ins are added to `tensors`."""
    ops, ids = [graph.ops[index] for index in routed.ops], graph.tensors[routed.chosen].shape
    products, result = [op for op in ops if applies_weights(graph, op)], ops[-1].outputs[0]
    tokens = tuple(ids[dim] for dim in routed.token_dims)
    made = products[-1].outputs[0]
    experts = graph.tensors[made].shape[routed.dims[made][0] or 0]
    chosen, pairs = min(experts, elements(ids) // elements(tokens)), experts * elements(tokens)
    outer = elements(graph.tensors[made].shape) // pairs
    inner = max(1, products[-1].flops // (2 * pairs * outer))
    flops = sum(op.flops for op in products)
    count = max(1, round(flops / products[-1].flops))

    # The factors are the experts, each dim of the tokens, and then an expert's width.
    width = len(tokens) + 1

    def factors(tensor: int) -> tuple[int, ...]:
        named = {dim: factor for factor, dim in enumerate(routed.dims[tensor])} | {routed.width_dims.get(tensor): width}
        return tuple(named.get(dim, WHOLE) for dim in range(len(graph.tensors[tensor].shape)))

    inputs, of_tokens, dtype = routed.inputs(graph), tuple(range(1, width)), graph.tensors[made].dtype
    tensors += [Tensor((*tokens, chosen, 2 * outer), dtype), Tensor((*tokens, chosen * count, inner), dtype)]
    dims = (
        tuple(routed.token_dims.index(dim) + 1 if dim in routed.token_dims else WHOLE for dim in range(len(ids))),
        *map(factors, (*inputs, result)),
        (*of_tokens, WHOLE, WHOLE),
        (*of_tokens, WHOLE, width if routed.width_dims else WHOLE),
    )
    trained = {op.inputs[position] for op in ops if op.backward for position in op.backward.gradients}
    gradients = tuple(position for position, tensor in enumerate(inputs, 1) if tensor in trained)
    trains_weights = any(tensor in trained and tensor not in graph.from_data for tensor in inputs)
    passes = (0.0, *(2.0 if tensor in trained else 1.0 for tensor in inputs), 1.0, 2.0, 3.0)
    kernels = sum(op.backward.kernels for op in ops if op.backward)
    backward = Backward(gradients, tuple(range(1 + len(inputs))), kernels, 1 + trains_weights, passes)
    return Op(
        "",
        "Experts",
        products[0].layer,
        (routed.chosen, *inputs),
        (result, len(tensors) - 2, len(tensors) - 1),
        Rule("product", dims, (0, width)),
        flops // experts * chosen,
        backward if gradients else None,
        pin=products[0].pin,
        routing=Routing(experts, chosen, count),
    )


def _renumbered(capture: Capture, tensors: list[Tensor], pairs: list[tuple[Op, Node]]) -> Capture:
    """Number the tensors that are left in order of first use, as a trace does."""
    graph = capture.graph
    used = [*graph.inputs, *(v.tensor for v in graph.variables), *(t for op, _ in pairs for t in op.operands)]
    used += [t for t in (graph.loss, *graph.outputs, *(v.assigned for v in graph.variables)) if t is not None]
    number = {tensor: position for position, tensor in enumerate(dict.fromkeys(used))}

    def all_of(found: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(number[tensor] for tensor in found)

    def one(tensor: int | None) -> int | None:
        return None if tensor is None else number[tensor]

    ops = (
        replace(op, name=f"{op.layer}/{op.type}_{at}".lstrip("/"), inputs=all_of(op.inputs), outputs=all_of(op.outputs))
        for at, (op, _) in enumerate(pairs)
    )
    renumbered = Graph(
        tuple(tensors[tensor] for tensor in number),
        tuple(ops),
        all_of(graph.inputs),
        tuple(replace(v, tensor=number[v.tensor], assigned=one(v.assigned)) for v in graph.variables),
        one(graph.loss),
        all_of(graph.outputs),
    )
    constants = {number[tensor]: value for tensor, value in capture.constants.items() if tensor in number}
    return Capture(renumbered, [node for _, node in pairs], constants)
