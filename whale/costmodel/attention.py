"""Find attention by its structure: a product of activations, a softmax, and a product with the result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from whale.ir.graph import Graph, elements


class Attention(NamedTuple):
    scores: int  # ops
    softmax: int
    mix: int
    between: frozenset[int]  # the ops that make or mask the scores
    causal: bool


def find_attention(graph: Graph, ops: range) -> Iterator[Attention]:
    found = (_around(graph, index) for index in ops if graph.ops[index].type == "Softmax")
    return (attention for attention in found if attention and attention.scores in ops and attention.mix in ops)


def _around(graph: Graph, softmax: int) -> Attention | None:
    size = elements(graph.tensors[graph.ops[softmax].outputs[0]].shape)

    def walk(forwards: bool) -> list[int]:
        """The ops from the softmax to the next product, along tensors as large as the scores."""
        chain = [softmax]
        while graph.ops[chain[-1]].rule.family != "product":
            op = graph.ops[chain[-1]]
            tensors = [t for t in (op.outputs if forwards else op.inputs) if t in graph.from_weights]
            tensors = [t for t in tensors if elements(graph.tensors[t].shape) == size and t in graph.producer]
            following = [
                at for t in tensors for at in (graph.consumers.get(t, ()) if forwards else [graph.producer[t]])
            ]
            if len(following) != 1:
                return []
            chain += following
        return chain if graph.from_data.issuperset(graph.ops[chain[-1]].inputs) else []

    before, after = walk(False), walk(True)
    if not (before and after):
        return None
    between = {*before[:-1], *after[:-1]}
    pending = [tensor for index in between for tensor in graph.ops[index].inputs]
    while pending:  # masks, and dropout's random numbers
        tensor = pending.pop()
        index = graph.producer.get(tensor)
        if index is not None and index not in between and tensor not in graph.from_weights and index > before[-1]:
            between.add(index)
            pending += graph.ops[index].inputs
    masks = [graph.ops[index] for index in between if graph.ops[index].outputs[0] not in graph.from_weights]
    causal = any(op.type in ("Range", "Cumsum", "MatrixBandPart") for op in masks)  # made from positions
    return Attention(before[-1], softmax, after[-1], frozenset(between), causal)
