"""What a runtime does only inside a model's repeated blocks: narrow products, and selective recomputation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from whale.costmodel.charge import Charge
from whale.ir.graph import Graph
from whale.ir.structure import Structure
from whale.ir.units import applies_weights


def mark_block(structure: Structure, charges: Mapping[int, Charge]) -> None:
    """`charges` has the ops of one segment."""
    graph, units = structure.graph, {structure.unit_of_op[index] for index in charges}
    for charge in charges.values():
        charge.is_selected = charge.in_attention and not graph.flash_attention and graph.selective == "attention"
    if not (graph.product_format or graph.selective != "attention"):
        return
    blocks = [block for block in structure.blocks if block.start <= max(units) and min(units) < block.stop]
    ops = [index for index in charges if any(structure.unit_of_op[index] in block for block in blocks)]
    ops = [index for index in ops if graph.ops[index].outputs[0] in graph.from_data]
    products = [at for at in ops if graph.ops[at].rule.family == "product" and applies_weights(graph, graph.ops[at])]
    for index in products if graph.product_format else ():
        op = graph.ops[index]
        charges[index].is_narrow = graph.tensors[op.outputs[0]].dtype == graph.half_dtype and "Conv" not in op.type
    # The results of norms and of activation functions. That of attention is kept by its own kernel too.
    feeding = [at for at in ops if _only_feeds(graph, at, products) and not _rearranges_product(graph, at)]
    for index in feeding if graph.product_format else ():
        charges[index].is_kept_narrow = all(charges[at].is_narrow for at in _readers(graph, index))
    for index in _selected(graph, charges, ops, products, feeding):
        charges[index].is_selected = True


def _selected(
    graph: Graph, charges: Mapping[int, Charge], ops: list[int], products: list[int], feeding: list[int]
) -> list[int]:
    if graph.selective == "attention":
        return []
    routed = [index for index in products if graph.ops[index].routing]
    cheap = [at for at in ops if graph.ops[at].rule.family != "product" and not _leaves(graph, at, charges)]
    if graph.selective == "ops":
        return [*cheap, *[index for index in products if index not in routed][1::2]]
    layers = {graph.ops[index].layer for index in feeding}
    if graph.selective == "experts":
        layers &= {graph.ops[index].layer for index in ops if graph.ops[index].rule.family == "reduction"}
    found = [index for index in cheap if graph.ops[index].layer in layers]
    return found + routed if graph.selective == "experts" else found


def _leaves(graph: Graph, index: int, inside: Mapping[int, Charge]) -> bool:
    """What a later segment reads is kept, or recomputation would reach back along the whole residual stream."""
    return any(at not in inside for tensor in graph.ops[index].outputs for at in graph.consumers.get(tensor, [-1]))


def _readers(graph: Graph, index: int) -> Iterator[int]:
    """Those that read an op's result, or a view of it."""
    for at in graph.consumers.get(graph.ops[index].outputs[0], ()):
        yield from _readers(graph, at) if graph.ops[at].rule.family == "view" else (at,)


def _only_feeds(graph: Graph, index: int, products: list[int]) -> bool:
    readers = list(_readers(graph, index))
    return bool(readers) and set(products).issuperset(readers)


def _rearranges_product(graph: Graph, index: int) -> bool:
    op = graph.ops[index]
    while (op.rule.family == "view" or op.type == "Transpose") and op.inputs[0] in graph.producer:
        op = graph.ops[graph.producer[op.inputs[0]]]
    return op.rule.family == "product"
