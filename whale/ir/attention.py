"""Find attention by its structure: a product of activations, a softmax, and a product with the result.

Its ops stay in the graph, since by default they run, and are priced, one by one. Flash kernels, blocks and context
parallelism treat them as one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from whale.ir.graph import Graph, Op, elements

_OF_POSITIONS = ("Range", "Cumsum", "MatrixBandPart")
_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")  # a short range is folded into a constant
_REARRANGING = ("Transpose", "Tile", "BroadcastTo")


class Attention(NamedTuple):
    chain: tuple[int, ...]  # the ops from the product that makes the scores to the one that mixes the values
    softmax: int
    masks: frozenset[int]  # the ops that make only its masks and its dropout's noise
    causal: bool

    @property
    def scores(self) -> int:
        return self.chain[0]

    @property
    def mix(self) -> int:
        return self.chain[-1]

    @property
    def between(self) -> frozenset[int]:
        """The ops that change or mask the scores."""
        return self.masks.union(self.chain[1:-1])


def find_attention(graph: Graph, ops: range) -> Iterator[Attention]:
    for softmax in (index for index in ops if graph.ops[index].type == "Softmax"):
        before, after = _walk(graph, softmax, forwards=False), _walk(graph, softmax, forwards=True)
        if before and after and before[-1] in ops and after[-1] in ops:
            chain = (*before[::-1], *after[1:])
            masking = masking_ops(graph, chain)
            own = set(chain)
            for index in sorted(masking, reverse=True):
                readers = [at for tensor in graph.ops[index].outputs for at in graph.consumers.get(tensor, ())]
                if index in ops and own.issuperset(readers):
                    own.add(index)
            causal = any(_compares_positions(graph, graph.ops[index]) for index in masking)
            yield Attention(chain, softmax, frozenset(own.difference(chain)), causal)


def _compares_positions(graph: Graph, op: Op) -> bool:
    """Dropout compares too, but with one number."""
    compares = op.type in _COMPARISONS and all(graph.tensors[tensor].shape for tensor in op.inputs)
    return op.type in _OF_POSITIONS or (compares and op.outputs[0] not in graph.from_data)


def masking_ops(graph: Graph, chain: tuple[int, ...]) -> set[int]:
    """All that goes into the masks of the scores, even if other layers share it."""
    read = (tensor for index in chain[1:-1] for tensor in graph.ops[index].inputs)
    return graph.upstream(tensor for tensor in read if tensor not in graph.from_weights)


def _walk(graph: Graph, softmax: int, forwards: bool) -> list[int]:
    """The ops from the softmax to the next product, along tensors about as large as the scores.

    An attention sink adds one column to them.
    """
    size, chain = elements(graph.tensors[graph.ops[softmax].outputs[0]].shape), [softmax]
    while graph.ops[chain[-1]].rule.family != "product":
        op = graph.ops[chain[-1]]
        tensors = [
            t for t in (op.outputs if forwards else op.inputs) if t in graph.from_weights and t in graph.from_data
        ]
        tensors = [t for t in tensors if size / 2 < elements(graph.tensors[t].shape) <= size and t in graph.producer]
        following = [at for t in tensors for at in (graph.consumers.get(t, ()) if forwards else [graph.producer[t]])]
        if len(following) != 1:
            return []
        chain += following
    return chain if graph.from_data.issuperset(graph.ops[chain[-1]].inputs) else []


def rearranges(op: Op) -> bool:
    return op.rule.family == "view" or op.type in _REARRANGING


def rearranging_ops(graph: Graph, tensor: int) -> list[int]:
    """The ops that only transpose or repeat something to make a tensor, as grouped heads repeat their keys."""
    found = []
    while tensor in graph.producer and len(graph.consumers[tensor]) == 1:
        op = graph.ops[graph.producer[tensor]]
        if not rearranges(op):
            break
        found.append(graph.producer[tensor])
        tensor = op.inputs[0]
    return found


def visible_share(graph: Graph, attention: Attention) -> float:
    """The part of the scores that no mask of positions removes."""
    softmax = graph.ops[attention.softmax]
    reach = min(1.0, softmax.window / graph.tensors[softmax.outputs[0]].shape[-1]) if softmax.window else 1.0
    return reach - reach * reach / 2 if attention.causal else 1.0
