"""Place an op on the axes that split a sequence or deal out experts, once its batch and its weights are placed."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from whale.errors import InputError
from whale.ir.graph import Shape
from whale.ir.instructions import POSITIONS, Compute, Home, Split
from whale.ir.layout import PARTIAL, REPLICATED, Mesh, Placement
from whale.ir.positions import Attending, Placements
from whale.ir.strategy import ContextMode
from whale.ir.structure import Structure

Splits = tuple[Split | None, ...]


def subdivide(structure: Structure, compute: Compute, mesh: Mesh, mode: ContextMode, along_sequence: bool) -> Compute:
    """With `along_sequence`, a tp axis that splits nothing else in the op splits its sequence."""
    graph, op = structure.graph, structure.graph.ops[compute.op]
    context, experts, last = mesh.axes_for("cp"), mesh.axes_for("ep"), len(mesh.shape) - 1
    by_heads = bool(context) and mode == "all_to_all"
    positions = structure.positions(by_heads)
    if by_heads and compute.op in positions.attending:
        return _by_heads(structure, compute, mesh, positions.attending[compute.op])
    # A library sends each token to its experts from inside the op. Whale's executor gathers the tokens first.
    exchanges = bool(op.routing and experts) and not graph.traits.tensorflow_transport
    if exchanges and last in experts:
        compute = _on(compute, (last,), None, (REPLICATED,) * len(op.operands))
    is_idle = mesh.shape[last] > 1 and not compute.splits[last] and op.outputs[0] in graph.from_weights
    takes_last = (along_sequence and op.trait != "statistic") or (exchanges and last in experts)
    axes = (*context, last) if is_idle and takes_last else context
    if axes and (found := positions.of_op.get(compute.op)):
        compute = Compute(compute.op, *_by_positions(compute.splits, compute.homes, mesh.shape, axes, found))
    return _dealt(structure, compute, mesh, exchanges) if experts else compute


@lru_cache(maxsize=1 << 14)
def _by_positions(
    splits: Splits, homes: tuple[Home, ...], mesh_shape: Shape, axes: tuple[int, ...], placements: Placements
) -> tuple[Splits, tuple[Home, ...]]:
    parts = max(at.parts for at in placements)
    if parts < prod(mesh_shape[axis] for axis in axes) or _collides(homes, placements):
        return splits, homes
    return _replaced(splits, homes, axes, Split(POSITIONS, parts), placements)


def _on(compute: Compute, axes: tuple[int, ...], split: Split | None, placements: Placements) -> Compute:
    return Compute(compute.op, *_replaced(compute.splits, compute.homes, axes, split, placements))


@lru_cache(maxsize=1 << 14)
def _replaced(
    splits: Splits, homes: tuple[Home, ...], axes: tuple[int, ...], split: Split | None, placements: Placements
) -> tuple[Splits, tuple[Home, ...]]:
    return tuple([split if axis in axes else found for axis, found in enumerate(splits)]), tuple(
        Home(stage, tuple([new if axis in axes else at for axis, at in enumerate(layout)]), row_dim, offloaded)
        for (stage, layout, row_dim, offloaded), new in zip(homes, placements, strict=True)
    )


def _collides(homes: tuple[Home, ...], placements: Placements) -> bool:
    """Whether another axis splits the sequence already, as a weight's dim."""
    pairs = zip(homes, placements, strict=True)
    return any(at.dim == new.dim for home, new in pairs if new.parts and not new.run for at in home.layout)


def _dealt(structure: Structure, compute: Compute, mesh: Mesh, exchanges: bool) -> Compute:
    """Split the experts, in their op and in those that prepare their weights."""
    graph, unit = structure.graph, structure.units[structure.unit_of_op[compute.op]]
    op, axes = graph.ops[compute.op], mesh.axes_for("ep")
    factor = unit.dimensions.factor(compute.op, unit.experts) if unit.experts else None
    if factor is None or unit.experts is None or not (op.routing or op.outputs[0] not in graph.from_data):
        return compute
    split, last = Split(factor, unit.dimensions.parts[unit.experts]), len(mesh.shape) - 1
    shares_them = last not in axes and (tp_split := compute.splits[last]) and tp_split.factor == factor
    if shares_them and split.parts < mesh.shape[last] * prod(mesh.shape[axis] for axis in axes):
        compute = _on(compute, (last,), None, (REPLICATED,) * len(op.operands))
    lacking = [PARTIAL if at >= len(op.inputs) else REPLICATED for at in range(len(op.operands))]
    placements = tuple(
        Placement("sharded", factors.index(factor), split.parts) if factor in factors else otherwise
        for factors, otherwise in zip(op.rule.dims, lacking, strict=True)
    )
    dealt = _on(compute, axes, split, placements)
    if not exchanges:
        return dealt
    staying = _on(compute, tuple(axis for axis in axes if not compute.splits[axis]), split, placements)
    homes = ((staying if tensor in graph.from_data else dealt).homes[at] for at, tensor in enumerate(op.operands))
    return staying._replace(homes=tuple(homes))


def _by_heads(structure: Structure, compute: Compute, mesh: Mesh, attending: Attending) -> Compute:
    """Split the heads that the tp axis leaves to a device. Keys that too few heads share are repeated first."""
    graph, op, axes = structure.graph, structure.graph.ops[compute.op], mesh.axes_for("cp")
    factors, heads = _heads(structure, attending, mesh)
    if compute.op not in factors:
        found = structure.positions(False).before_gathering.get(compute.op)
        is_split = found and found[0].parts >= mesh.cp and not _collides(compute.homes, found)
        return _on(compute, axes, Split(POSITIONS, found[0].parts), found) if found and is_split else compute
    factor, tp_split = factors[compute.op], compute.splits[-1]
    runs = mesh.tp if tp_split and tp_split.factor == factor else 1
    placements = []
    for tensor, dims in zip(op.operands, op.rule.dims, strict=True):
        dim = dims.index(factor) if factor in dims else None
        run = 0 if dim is None or runs == 1 else graph.tensors[tensor].shape[dim] // runs
        placements.append(REPLICATED if dim is None else Placement("sharded", dim, heads // runs, run))
    return _on(compute, axes, Split(POSITIONS, heads // runs), tuple(placements))


def _heads(structure: Structure, attending: Attending, mesh: Mesh) -> tuple[dict[int, int], int]:
    """The factor of the heads in each op that is split by them, and how many there are."""
    for groups, count, factors in structure.positions(True).heads(attending):
        if count >= mesh.cp * mesh.tp and (groups % mesh.tp == 0 or groups < mesh.tp):
            return factors, count
    scores = structure.graph.ops[attending.attention.scores]
    raise InputError(
        f"cp_mode=all_to_all deals out the heads of {scores.layer or 'attention'}, of which there are too few for "
        f"cp={mesh.cp} and tp={mesh.tp}, or not a multiple of tp. Use cp_mode=ring."
    )
