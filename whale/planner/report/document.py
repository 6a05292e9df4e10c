"""Turn simulations into the plan that users read: names, baselines, runners-up and notes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from whale.costmodel import confidence
from whale.costmodel.host_memory import fullest_host
from whale.costmodel.runtimes import runtime_of
from whale.costmodel.simulate import Simulation
from whale.ir import plan as documents
from whale.ir import stacks
from whale.ir.axes import UNDIVIDED
from whale.ir.binding import layers_digest, name_layers
from whale.ir.cluster import Cluster
from whale.ir.layout import Axis, Mesh
from whale.ir.plan import Alternative, Event, Plan
from whale.ir.program import Assignment, Program
from whale.ir.schedule import DEFAULT_SCHEDULE
from whale.ir.strategy import as_text
from whale.ir.units import BATCH, splits_weight
from whale.planner.problem import Problem
from whale.planner.report.explain import bottleneck
from whale.planner.report.figures import with_rates
from whale.planner.search.goal import price_per_hour

_NARROW = (
    "It fits only with gradients that are added up in bfloat16 and not in float32, which rounds more. Its recipe asks "
    "for those only under a runtime file with `allows_narrow_gradients: true`."
)


def describe(program: Program) -> str:
    """The strategy in the words that `--strategy` takes, and in plain words where those do not reach."""
    assignment = program.assignment
    meshes = list(dict.fromkeys(assignment.meshes))
    dp, tp, is_balanced = meshes[0].dp, meshes[0].tp, any(mesh.shares for mesh in meshes)
    has_degrees = False
    if len({mesh.shape for mesh in meshes}) > 1 or (program.axes > len(Axis) and not meshes[0].roles):
        words = [f"meshes {_shapes(meshes)}"]
    elif _is_hybrid(assignment):
        units = program.structure.units
        split = [units[index].name for index, choices in assignment.splits.items() if splits_weight(choices[Axis.TP])]
        named = ", ".join(split) if 0 < len(split) <= 2 else f"{len(split)} layers"
        words = [f"hybrid: dp={dp * tp} with {named} split {tp} ways"]
        if len(assignment.meshes) > 1:
            words.append(f"pp={len(meshes)}")
    else:
        words, has_degrees = [f"dp={dp}", f"tp={tp}", f"pp={len(meshes)}"], True
    division = meshes[0].division._asdict().items()
    words += [f"{name}={degree}" for name, degree in division if degree != getattr(UNDIVIDED, name)]
    splits_experts = tp > 1 and meshes[0].division.ep > 1 and not meshes[0].roles[Axis.TP].experts
    if splits_experts and program.graph.traits.handwritten_layers:  # a stack keeps them whole by default
        words.append(f"etp={tp}")
    if assignment.micro_batch_rows:
        is_even = has_degrees and program.rows % dp == 0 and not is_balanced
        words.append(f"micro_batch_size={program.rows // dp}" if is_even else f" micro-batches of {program.rows}")
    if assignment.schedule != DEFAULT_SCHEDULE:
        words.append(f"schedule={assignment.schedule}")
    if assignment.interleave > 1:
        words.append(f"interleave={assignment.interleave}")
    # A stack cuts between blocks, and evenly unless it is told otherwise.
    blocks = (
        stacks.stage_blocks(program.structure, assignment.starts) if program.graph.traits.handwritten_layers else ()
    )
    if has_degrees and blocks and len(set(blocks)) > 1:
        words.append(f"layers={':'.join(map(str, blocks))}")
    words += [f"{name}={as_text(choice)}" for name, choice in assignment.savers.in_use().items()]
    if is_balanced:
        words.append(" uneven shares")
    return ",".join(words)


def _shapes(meshes: Sequence[Mesh]) -> str:
    """As in "4x2 | 3 of 4x1"."""
    words = []
    for shape, alike in groupby("x".join(map(str, mesh.shape)) for mesh in meshes):
        count = len(list(alike))
        words += [f"{count} of {shape}"] if count > 2 else [shape] * count
    return " | ".join(words)


def _is_hybrid(assignment: Assignment) -> bool:
    """Whether some layer splits the batch on the tp axis too."""
    return assignment.meshes[0].tp > 1 and any(choices[Axis.TP] == BATCH for choices in assignment.splits.values())


def is_uniform_hybrid(simulation: Simulation) -> bool:
    """Whether a plan has tp or pp, and a strategy can name it."""
    assignment = simulation.program.assignment
    first = assignment.meshes[0]
    is_uniform = all(mesh.shape == first.shape and not mesh.shares for mesh in assignment.meshes)
    return is_uniform and len(assignment.devices) > first.dp and not _is_hybrid(assignment)


def alternative(name: str, simulation: Simulation, cluster: Cluster) -> Alternative:
    devices = simulation.devices
    price = price_per_hour(cluster, devices)
    return Alternative(name, describe(simulation.program), len(devices), with_rates(simulation, cluster), price)


def make_plan(problem: Problem, simulation: Simulation, search: documents.Search, notes: Sequence[str] = ()) -> Plan:
    """The plan has no id yet, since its baselines and alternatives are still to come."""
    program, profile = simulation.program, problem.profile
    assignment, graph = program.assignment, program.graph
    layers = name_layers(program.structure, assignment)
    stages = zip(assignment.meshes, layers, simulation.stages, strict=True)
    count = len(assignment.micro_batches(graph.batch_size))
    exact = not _has_local_statistics(program)
    whole = (op for i, op in enumerate(graph.ops) if op.rule.family == "whole" and i not in program.timing.host_ops)
    if outside := problem.outside(simulation):
        notes = [f"{runtime_of(problem.cluster).stack} cannot run this plan as it is. {' '.join(outside)}", *notes]
    if simulation.narrow_gradients:
        notes = [*notes, _NARROW]
    return Plan(
        format=documents.FORMAT,
        id="",
        model=documents.Model(
            profile.name,
            profile.parameters,
            profile.fingerprint,
            layers_digest(program.structure),
            profile.id,
            profile.active_parameters,
            profile.flops_per_sample,
            profile.architecture and _in_order(profile.architecture),
        ),
        strategy=describe(program),
        batch_size=graph.batch_size,
        seq_len=profile.seq_len,
        devices_used=len(simulation.devices),
        micro_batch_samples=program.rows,
        schedule=assignment.schedule,
        **vars(assignment.savers),
        local_batch_norm=problem.local_batch_norm,
        exact=exact,
        estimate=with_rates(simulation, problem.cluster),
        search=search,
        cluster=replace(problem.cluster, op_times=()),
        runtime=runtime_of(problem.cluster).name,
        precision=profile.precision,
        attention=profile.attention,
        lora=profile.lora,
        stages=tuple(
            documents.Stage(m.devices, m.shape, found, m.shares, estimate, tuple(map(str, m.roles)))
            for m, found, estimate in stages
        ),
        price_per_hour=price_per_hour(problem.cluster, simulation.devices),
        bottleneck=bottleneck(simulation, problem.cluster),
        whole_ops=tuple(op.name for op in whole if op.outputs[0] in graph.from_data),
        outside=tuple(outside),
        notes=(*notes, *_warnings(problem, program, count, exact), *confidence.caveats(program, problem.cluster)),
        assumptions=(*problem.cluster.assumptions, *confidence.assumptions(program, problem.cluster)),
        timeline=tuple(tuple(map(_rounded, events)) for events in simulation.timeline),
    )


def _in_order(record: dict[str, Any]) -> dict[str, Any]:
    """A database may list the keys in another order, which must not change the plan's id."""
    return json.loads(json.dumps(record, sort_keys=True))


def _has_local_statistics(program: Program) -> bool:
    for index in program.structure.local_statistics:
        split = {
            program.timing.factors.get(index),
            *(found and found.factor for found in program.compute(index).splits),
        }
        if split - {None, *program.graph.ops[index].rule.dims[-1]}:
            return True
    return False


def _rounded(event: Event) -> Event:
    return Event(event.kind, event.micro_batch, round(event.start_s, 7), round(event.end_s, 7))


def _warnings(problem: Problem, program: Program, count: int, exact: bool) -> list[str]:
    notes = []
    if len(program.assignment.meshes) > 1 and count == 1:
        notes.append("The pipeline has one micro-batch, so its stages take turns. A micro_batch_size overlaps them.")
    if program.assignment.savers.offload != "none":
        notes.append(fullest_host(program, problem.cluster).in_words())
    if not exact:
        notes.append("BatchNorm uses the statistics of one replica's micro-batch, so the result is not one device's.")
    if any(tensor.dtype == "bfloat16" for tensor in program.graph.tensors):
        devices = {problem.cluster.group_of(device).device for device in program.assignment.devices}
        for name in sorted(device.name for device in devices if device.bfloat16_flops_per_s is None):
            notes.append(f"{name} has no bfloat16 hardware, so it is priced at its float32 rate. Use mixed_float16.")
    return notes
