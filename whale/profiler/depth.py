"""Extend the graph of a few of a config's blocks to its full depth, which is far quicker than tracing them all."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from whale.inputs.architecture import Architecture
from whale.ir.graph import Graph, Op, Variable

_BLOCK = re.compile(r"(?:^|/)transformer_layer_(\d+)(?:/|$)")

Key = tuple[int, int | None]  # a tensor of the short graph, and the block of the deep one that has this copy of it


class Sample(NamedTuple):
    """The blocks to trace: the first, whose input differs, and then two of each kind, ending like the whole model."""

    layers: list[int]  # for each traced block, a block of the whole model that is built like it
    templates: list[int]  # for each block of the whole model, the traced one that stands for it


def sample(architecture: Architecture) -> Sample:
    kinds = [architecture.kind_of(layer) for layer in range(architecture.layers)]
    last_of_kind = {kind: layer for layer, kind in enumerate(kinds) if layer}
    chosen = sorted(last_of_kind.values())
    template_of = {kinds[layer]: 2 * at + 2 for at, layer in enumerate(chosen)}
    return Sample([0, *sorted(2 * chosen)], [0, *(template_of[kind] for kind in kinds[1:])])


def deepen(graph: Graph, templates: list[int]) -> Graph | None:
    """Return what tracing the whole model would give, or None if the short graph's blocks are not plain repeats."""
    short = _ShortGraph(graph, templates)
    return short.extended() if short.repeats() else None


def _block_of(path: str) -> int | None:
    match = _BLOCK.search(path)
    return int(match[1]) if match else None


def _continued(before: str, name: str, steps: int) -> str:
    """Continue Keras's automatic names by `steps` blocks: after dense_4 and dense_6 comes dense_8."""
    pairs = zip(re.split(r"(\d+)", before), re.split(r"(\d+)", name), strict=True)
    return "".join(b if a == b else str(int(b) + (int(b) - int(a)) * steps) for a, b in pairs)


class _Block(NamedTuple):
    ops: list[Op]
    variables: list[Variable]
    results: set[int]  # its tensors that are read outside it


class _ShortGraph:
    """The traced graph. Each block of the deep one is a copy of a traced block, and reads the copy before it."""

    def __init__(self, graph: Graph, templates: list[int]) -> None:
        self._graph, self._templates = graph, templates
        owners: dict[int, int | None] = {}  # the block of each tensor
        self._op_blocks: list[int | None] = []
        for op in graph.ops:
            block = _block_of(op.layer)
            for tensor in op.inputs:
                if tensor in graph.variable_of:
                    owners.setdefault(tensor, block)
            # A seed's next value is computed after the loss, and belongs to the block that draws from the seed.
            if block is None and op.outputs[0] not in graph.from_weights:
                block = next((owners[t] for t in op.inputs if owners.get(t) is not None), None)
            self._op_blocks.append(block)
            owners.update(dict.fromkeys(op.outputs, block))
        # The first block is never copied, so all may read a mask that it makes.
        owners = {t: block for t, block in owners.items() if block or t in graph.from_weights or t in graph.variable_of}
        self._owners = owners
        self._variable_blocks = [owners.get(variable.tensor) for variable in graph.variables]
        self._blocks = [_Block([], [], set()) for _ in range(max(templates) + 1)]
        for op, block in zip(graph.ops, self._op_blocks, strict=True):
            if block is not None:
                self._blocks[block].ops.append(op)
            for tensor in op.inputs:
                if (owner := owners.get(tensor)) is not None and owner != block:
                    self._blocks[owner].results.add(tensor)
        for variable, block in zip(graph.variables, self._variable_blocks, strict=True):
            if block is not None:
                self._blocks[block].variables.append(variable)
        # A block and its twin share small constants. Each has its own copy of a large one.
        for twin, template, index in self._twins():
            for a, b in zip(twin.ops, template.ops, strict=False):
                differing = (own for other, own in zip(a.inputs, b.inputs, strict=False) if own != other)
                owners.update((tensor, index) for tensor in differing if graph.is_constant(tensor))

    def _twins(self) -> list[tuple[_Block, _Block, int]]:
        """Each template but the first, after the block of its kind that was traced before it."""
        return [(self._blocks[index - 1], self._blocks[index], index) for index in sorted(set(self._templates[1:]))]

    def repeats(self) -> bool:
        """Whether each template is a copy of its twin, and the blocks are a chain that passes on one tensor."""

        def outline(op: Op) -> object:
            tensors = [self._graph.tensors[tensor] for tensor in op.operands]
            return replace(op, name="", layer=re.sub(r"\d+", "", op.layer), inputs=(), outputs=()), tensors

        for before, block, _ in self._twins():
            if list(map(outline, before.ops)) != list(map(outline, block.ops)):
                return False
            if len(before.variables) != len(block.variables):
                return False
        for op, reader in zip(self._graph.ops, self._op_blocks, strict=True):
            previous = (len(self._blocks) if reader is None else reader) - 1
            if any(self._owners.get(tensor) not in (None, reader, previous) for tensor in op.inputs):
                return False
        is_chain = all(len(block.results) == 1 for block in self._blocks)
        return is_chain and all(map(self._comes_in_sweeps, (self._op_blocks, self._variable_blocks)))

    def _comes_in_sweeps(self, blocks: list[int | None]) -> bool:
        """Whether the blocks' ops or variables are listed block by block, once or several times over."""
        runs = [block for block, _ in groupby(blocks) if block is not None]
        return runs == list(range(len(self._blocks))) * (len(runs) // len(self._blocks))

    def _order(self, blocks: list[int | None]) -> list[Key]:
        """List the deep graph's ops or variables, given the block of each, as (position in the short graph, block)."""
        listed: list[Key] = []
        sweep: dict[int, list[int]] = {}
        for block, positions in groupby(range(len(blocks)), key=blocks.__getitem__):
            if block is None:
                listed += ((at, None) for at in positions)
                continue
            sweep[block] = list(positions)
            if block == len(self._blocks) - 1:
                listed += ((at, copy) for copy, template in enumerate(self._templates) for at in sweep[template])
        return listed

    def _key(self, tensor: int, copy: int | None) -> Key:
        """Find what a block of the deep graph, or with None the rest of it, uses in place of `tensor`."""
        owner = self._owners.get(tensor)
        if owner is None:
            return tensor, None
        if copy is not None and owner == self._templates[copy]:
            return tensor, copy
        previous = (len(self._templates) if copy is None else copy) - 1
        (result,) = self._blocks[self._templates[previous]].results
        return result, previous

    def extended(self) -> Graph:
        graph = self._graph
        numbers: dict[Key, int] = {}
        earlier_names: dict[int, str] = {}  # by a template's variable or first output, the name of its twin's
        for before, block, _ in self._twins():
            earlier_names.update((b.outputs[0], a.layer) for a, b in zip(before.ops, block.ops, strict=True))
            earlier_names.update((b.tensor, a.name) for a, b in zip(before.variables, block.variables, strict=True))

        def numbered(tensors: Iterable[int], copy: int | None) -> tuple[int, ...]:
            return tuple(numbers.setdefault(self._key(tensor, copy), len(numbers)) for tensor in tensors)

        def renamed(name: str, tensor: int, copy: int | None) -> str:
            return _continued(earlier_names[tensor], name, copy - self._templates[copy]) if copy else name

        inputs = numbered(graph.inputs, None)
        listed = [(graph.variables[at], copy) for at, copy in self._order(self._variable_blocks)]
        tensors = [numbered([variable.tensor], copy)[0] for variable, copy in listed]
        ops: list[Op] = []
        for at, copy in self._order(self._op_blocks):
            op = graph.ops[at]
            layer = renamed(op.layer, op.outputs[0], copy)
            name = f"{layer}/{op.type}_{len(ops)}".lstrip("/")
            reads, writes = numbered(op.inputs, copy), numbered(op.outputs, copy)
            ops.append(replace(op, name=name, layer=layer, inputs=reads, outputs=writes))
        variables = []
        for (v, copy), tensor in zip(listed, tensors, strict=True):
            assigned = None if v.assigned is None else numbered([v.assigned], copy)[0]
            variables.append(replace(v, name=renamed(v.name, v.tensor, copy), tensor=tensor, assigned=assigned))
        loss = None if graph.loss is None else numbered([graph.loss], None)[0]
        shapes = tuple(graph.tensors[tensor] for tensor, _ in numbers)
        return replace(graph, tensors=shapes, ops=tuple(ops), inputs=inputs, variables=tuple(variables), loss=loss)
