"""Extend the graph of a config's first few blocks to its full depth, which is far quicker than tracing them all."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from whale.ir.graph import Graph, Op, Tensor, Variable

TRACED_BLOCKS = 4  # the first differs in its input, and the last in its output
_BLOCK = re.compile(r"(?:^|/)transformer_layer_(\d+)(?:/|$)")

Key = tuple[int, int]  # a tensor of the short graph, and how many blocks further on its copy is


def deepen(graph: Graph, blocks: int) -> Graph | None:
    """Return what tracing so many blocks would give, or None if the short graph's blocks are not plain repeats."""
    found = _Blocks(graph)
    return found.extended(blocks - TRACED_BLOCKS) if found.repeat() else None


def _block(path: str) -> int | None:
    match = _BLOCK.search(path)
    return int(match[1]) if match else None


def _continued(before: str, name: str, steps: int) -> str:
    """Count on in each number that grew from `before` to `name`, as Keras's automatic names do."""
    pairs = zip(re.split(r"(\d+)", before), re.split(r"(\d+)", name), strict=True)
    return "".join(b if a == b else str(int(b) + (int(b) - int(a)) * steps) for a, b in pairs)


class _Blocks:
    """Copies of the last block follow it, and whatever came after it reads the last copy."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        owners: dict[int, int | None] = {}  # by tensor
        self._op_blocks: list[int | None] = []
        for op in graph.ops:
            block = _block(op.layer)
            for tensor in op.inputs:
                if tensor in graph.variable_of:
                    owners.setdefault(tensor, block)
            # A seed's next value is computed after the loss, and belongs to the block that draws from the seed.
            if block is None and op.outputs[0] not in graph.from_weights:
                block = next((owners[t] for t in op.inputs if owners.get(t) is not None), None)
            self._op_blocks.append(block)
            owners.update(dict.fromkeys(op.outputs, block))
        self._variable_blocks = [owners.get(variable.tensor) for variable in graph.variables]
        self._ops = [[op for op, at in zip(graph.ops, self._op_blocks, strict=True) if at == k] for k in (2, 3)]
        self._variables = [
            [v for v, at in zip(graph.variables, self._variable_blocks, strict=True) if at == k] for k in (2, 3)
        ]
        before, last = (
            [*(v.tensor for v in variables), *(tensor for op in ops for tensor in op.outputs)]
            for ops, variables in zip(self._ops, self._variables, strict=True)
        )
        self._next, self._last = dict(zip(before, last, strict=False)), set(last)
        self._inner = {tensor for tensor, block in owners.items() if block is not None} - self._last

    def repeat(self) -> bool:
        def outline(op: Op) -> object:
            return (
                op.type,
                op.rule,
                op.backward,
                [self._graph.tensors[t] for t in op.operands],
                re.sub(r"\d+", "", op.layer),
            )

        outside = (op for op, block in zip(self._graph.ops, self._op_blocks, strict=True) if block is None)
        if any(self._inner.intersection(op.inputs) for op in outside) or len(self._variables[0]) != len(
            self._variables[1]
        ):
            return False
        if not self._ops[1] or list(map(outline, self._ops[0])) != list(map(outline, self._ops[1])):
            return False
        reads = (pair for a, b in zip(*self._ops, strict=True) for pair in zip(a.inputs, b.inputs, strict=True))
        return all(a == b or b in self._next or self._next.get(a) == b for a, b in reads)

    def _key(self, tensor: int, copy: int) -> Key:
        if tensor in self._next and copy:
            return self._next[tensor], copy - 1
        return tensor, copy * (tensor in self._last)

    def extended(self, more: int) -> Graph:
        graph = self._graph
        numbers: dict[Key, int] = {}

        def numbered(tensors: Iterable[int], copy: int) -> tuple[int, ...]:
            return tuple(numbers.setdefault(self._key(tensor, copy), len(numbers)) for tensor in tensors)

        inputs = numbered(graph.inputs, 0)
        names = {b.tensor: a.name for a, b in zip(*self._variables, strict=True)}
        listed = [(graph.variables[at], copy) for at, copy in _order(self._variable_blocks, more)]
        tensors = [numbered([variable.tensor], copy)[0] for variable, copy in listed]
        layers = {b.outputs: a.layer for a, b in zip(*self._ops, strict=True)}
        ops: list[Op] = []
        for at, copy in _order(self._op_blocks, more):
            op = graph.ops[at]
            layer = _continued(layers[op.outputs], op.layer, copy) if op.outputs in layers else op.layer
            name = f"{layer}/{op.type}_{len(ops)}".lstrip("/")
            reads, writes = numbered(op.inputs, copy), numbered(op.outputs, copy)
            ops.append(Op(name, op.type, layer, reads, writes, op.rule, op.flops, op.backward, op.trait, op.pin))
        variables = (
            Variable(
                _continued(names[v.tensor], v.name, copy) if v.tensor in names else v.name,
                tensor,
                v.role,
                None if v.assigned is None else numbered([v.assigned], copy)[0],
                v.update,
            )
            for (v, copy), tensor in zip(listed, tensors, strict=True)
        )
        loss = None if graph.loss is None else numbered([graph.loss], more)[0]
        shapes: tuple[Tensor, ...] = tuple(graph.tensors[tensor] for tensor, _ in numbers)
        return replace(graph, tensors=shapes, ops=tuple(ops), inputs=inputs, variables=tuple(variables), loss=loss)


def _order(blocks: list[int | None], more: int) -> list[tuple[int, int]]:
    """Each item's position and copy: a run of the last block's items is followed by its copies."""
    found: list[tuple[int, int]] = []
    run: list[int] = []
    for at, block in enumerate([*blocks, None]):
        if block == TRACED_BLOCKS - 1:
            run.append(at)
            continue
        found += [(member, copy) for copy in range(more + 1) for member in run]
        found += [(at, more if block is None else 0)] * (at < len(blocks))
        run = []
    return found
