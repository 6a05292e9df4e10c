"""Attention that runs on one block of queries at a time, and so keeps no scores. Its gradient makes them again."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from whale.ir.attention import Attention
from whale.ir.graph import elements
from whale.ir.program import Program

_BLOCK_SCORES = 1 << 24
_FEWEST_BLOCKS = 4


class Blocked(NamedTuple):
    query_dims: dict[int, tuple[int, ...]]  # for each op in order, and each of its operands; -1 without queries

    @property
    def mix(self) -> int:
        return next(reversed(self.query_dims))


_found: WeakKeyDictionary[Program, dict[Attention, Blocked | None]] = WeakKeyDictionary()


def blocked(program: Program, op: int) -> Blocked | None:
    """The attention in whose blocks an op runs, if it does."""
    if not program.assignment.savers.attention_blocks or program.graph.flash_attention:
        return None
    attention = program.structure.attention_of.get(op)
    if attention is None:
        return None
    known = _found.setdefault(program, {})
    if attention not in known:
        known[attention] = _body(program, attention)
    found = known[attention]
    return found if found and op in found.query_dims else None


def block_count(program: Program, found: Blocked) -> int:
    """How many blocks a device takes its queries in."""
    dims = found.query_dims[found.mix]
    at = next(at for at, dim in enumerate(dims) if dim >= 0)
    scores = program.shard_shape(program.graph.ops[found.mix].inputs[at], program.compute(found.mix).homes[at])
    return max(1, min(scores[dims[at]], max(_FEWEST_BLOCKS, elements(scores) // _BLOCK_SCORES)))


def _body(program: Program, attention: Attention) -> Blocked | None:
    """The chain, and as many of the masks' ops as can follow it block by block."""
    graph, structure = program.graph, program.structure
    by_query = structure.positions(False).of_op
    noise = (graph.ops[index].outputs[0] for index in attention.masks if "Random" in graph.ops[index].type)
    drawn, body = set(noise), [attention.mix]
    for index in sorted(attention.masks):
        if not drawn.isdisjoint(graph.ops[index].inputs):
            drawn.update(graph.ops[index].outputs)

    def joins(index: int) -> bool:
        op = graph.ops[index]
        tensor, readers = op.outputs[0], graph.consumers.get(op.outputs[0], [])
        if index not in by_query or op.type == "CustomGradient":
            return False
        operands = zip(op.operands, by_query[index], strict=True)
        if any(at.parts not in (0, graph.tensors[t].shape[at.dim]) for t, at in operands if at.parts):
            return False  # the queries share a dim with something else
        if len(op.outputs) > 1 or tensor in drawn or tensor in graph.results or not set(readers) <= set(body):
            return False
        home = program.compute(index).homes[-1]
        wanted = {program.compute(at).homes[graph.ops[at].inputs.index(tensor)] for at in readers}
        return wanted == {home} and structure.segment_of_op(index) == structure.segment_of_op(attention.mix)

    for index in sorted(attention.masks.union(attention.chain[:-1]), reverse=True):
        if joins(index):
            body.append(index)
    if attention.mix not in by_query or not set(attention.chain) <= set(body):
        return None
    return Blocked({index: tuple(at.dim for at in by_query[index]) for index in reversed(body)})
