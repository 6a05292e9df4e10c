"""Between a plan's layer names and a graph's units. Op placements are never stored: they are derived on load."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from math import prod

from whale.errors import InputError
from whale.ir import records
from whale.ir.axes import read_roles
from whale.ir.layout import Axis, Mesh
from whale.ir.plan import Layer, Plan
from whale.ir.program import Assignment
from whale.ir.strategy import Savers
from whale.ir.structure import Structure
from whale.ir.units import BATCH, NOTHING


def layers_digest(structure: Structure) -> str:
    return records.digest([unit.name for unit in structure.units])


def name_layers(structure: Structure, assignment: Assignment) -> list[tuple[Layer, ...]]:
    spans = pairwise((*assignment.starts, len(structure.units)))
    return [tuple(Layer(structure.units[i].name, assignment.splits.get(i)) for i in range(*span)) for span in spans]


def bind(plan: Plan, structure: Structure) -> Assignment:
    """Check a plan against a graph, and return its decisions. It may have been edited, or made by another Keras."""
    meshes = _meshes(plan)
    axes = len(Axis) if meshes[0].roles else len(meshes[0].shape)
    structure.check_stages(len(meshes))
    listed = [(number, layer) for number, stage in enumerate(plan.stages) for layer in stage.layers]
    by_name = {layer.name: (number, layer) for number, layer in listed}
    if len(by_name) < len(listed):
        twice = next(layer.name for number, layer in listed if by_name[layer.name][1] is not layer)
        raise InputError(f"The plan lists the layer {twice} twice. Keep it in one stage.")
    units = structure.units
    same_graph = plan.model.layers_digest == layers_digest(structure)
    required = set() if same_graph else _units_to_place(structure)
    renamed = any(units[index].name not in by_name for index in _weighted_leaders(structure))
    if renamed and not same_graph and len(listed) == len(units):  # as when Keras numbers a second copy's layers on
        by_name = {unit.name: found for unit, found in zip(units, listed, strict=True)}
    elif same_graph and (unknown := by_name.keys() - {unit.name for unit in units}):
        raise InputError(f"The plan lists {min(unknown)}, which is no layer of the model. Correct or remove it.")
    starts: list[int] = []
    splits: dict[int, tuple[str, ...]] = {}
    for index, unit in enumerate(units):
        if unit.name not in by_name and (same_graph or index in required):
            raise InputError(f"The plan does not place the layer {unit.name}. Add it to a stage, or plan again.")
        stage, layer = by_name.get(unit.name, (max(len(starts) - 1, 0), Layer(unit.name)))
        if not same_graph and not unit.variables:  # an optional unit's number may have shifted, so it opens no gap
            stage = stage if stage == len(starts) else max(len(starts) - 1, 0)
        if stage < len(starts) - 1 or (stage > len(starts) and same_graph):
            raise InputError(f"The plan puts {unit.name} in stage {stage}, out of the model's order. Keep that order.")
        starts += [index] * (stage + 1 - len(starts))
        if unit.leader == index:
            splits[index] = _split(layer, list(unit.weight_splits), axes, same_graph)
        elif layer.split is not None and same_graph:
            raise InputError(f"{unit.name} splits as its input does, so the plan cannot set its split. Remove that.")
    if len(starts) < len(meshes) and same_graph:
        raise InputError(f"Stage {len(starts)} of the plan has no layer of the model. Give it one, or remove it.")
    starts += [len(units)] * (len(meshes) - len(starts))  # such as a stage of the loss, when predicting
    for start in starts:
        if structure.crossing_bytes[start] == float("inf"):
            raise InputError(f"The plan starts a stage at {units[start].name}, inside a loop. Move the cut.")
    if plan.micro_batch_samples < 1:
        raise InputError(f"The plan's micro_batch_samples is {plan.micro_batch_samples}. Make it at least 1.")
    if plan.recompute_blocks is not None and plan.recompute_blocks < 1:
        raise InputError(f"The plan's recompute_blocks is {plan.recompute_blocks}. Make it at least 1, or null.")
    rows = plan.micro_batch_samples if plan.micro_batch_samples < plan.batch_size else None
    savers = Savers.of(plan)
    return Assignment(meshes, tuple(starts), splits, rows, plan.schedule, savers)


def _weighted_leaders(structure: Structure) -> list[int]:
    return [index for index in structure.leaders if structure.units[index].weight_splits]


def _units_to_place(structure: Structure) -> set[int]:
    """A plan is made for the loss, so it lacks a head that only metrics or predictions need."""
    graph = structure.graph
    ops = graph.upstream([] if graph.loss is None else [graph.loss])
    return {structure.unit_of_op[op] for op in ops}.intersection(_weighted_leaders(structure))


def _meshes(plan: Plan) -> tuple[Mesh, ...]:
    meshes = [Mesh(stage.devices, stage.mesh, stage.shares if any(stage.shares) else ()) for stage in plan.stages]
    distinct = list(dict.fromkeys(meshes))
    devices = [device for mesh in distinct for device in mesh.devices]
    if not devices or len(set(devices)) < len(devices) or meshes != distinct * (len(meshes) // len(distinct)):
        raise InputError(
            "The plan's stages must have devices, and share none, unless they go round the same meshes in whole "
            "turns. Give each device to one mesh."
        )
    if min(devices) < 0 or max(devices) >= plan.cluster.size:
        raise InputError(
            f"The plan uses devices {min(devices)} to {max(devices)}, but {plan.cluster.name} has only 0 to "
            f"{plan.cluster.size - 1}. Use the cluster that it was made for, or plan again."
        )
    for number, stage in enumerate(plan.stages):
        if min(stage.mesh, default=0) < 1 or prod(stage.mesh) != len(stage.devices):
            raise InputError(
                f"Stage {number} has {len(stage.devices)} devices, but its mesh is {list(stage.mesh)}. Make them agree."
            )
        lengths = [len(weights) or size for weights, size in zip(stage.shares, stage.mesh, strict=False)]
        weights = [weight for along in stage.shares for weight in along]
        if weights and (len(stage.shares) != len(stage.mesh) or lengths != list(stage.mesh) or min(weights) < 1):
            raise InputError(
                f"Stage {number}'s shares do not match its mesh of {list(stage.mesh)}. Give a list for each axis: "
                "empty, or with a whole number from 1 for each of its positions."
            )
        if len(stage.mesh) != len(plan.stages[0].mesh):
            raise InputError(f"Stage {number}'s mesh has another number of axes than stage 0's. Add axes of size 1.")
        if stage.axes != plan.stages[0].axes or (stage.axes and weights):
            raise InputError(f"Stage {number} must have the same axes as stage 0, and with those no shares.")
    roles = (read_roles(stage.axes, stage.mesh, f"Stage {number}") for number, stage in enumerate(plan.stages))
    return tuple(replace(mesh, roles=found) for mesh, found in zip(meshes, roles, strict=True))


def _split(layer: Layer, weight_splits: list[str], axes: int, same_graph: bool) -> tuple[str, ...]:
    if layer.split is None and not same_graph:
        return (BATCH, *[NOTHING] * (axes - 1))
    options = [BATCH, NOTHING, *weight_splits]
    if layer.split is not None and len(layer.split) == axes and not same_graph:  # its ops may now split otherwise
        is_gone = (":" in choice and choice not in options for choice in layer.split)
        nearest = (options[-1] if gone else choice for choice, gone in zip(layer.split, is_gone, strict=True))
        layer = replace(layer, split=tuple(nearest))
    if layer.split is None or len(layer.split) != axes or not set(layer.split) <= set(options):
        raise InputError(
            f"The plan's split for {layer.name} is {list(layer.split or ())}. "
            f"Give one of {', '.join(options)} for each of the mesh's {axes} axes."
        )
    return layer.split
