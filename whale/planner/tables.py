"""Each unit's cost on one mesh, as arrays that the stage search can add up over any range."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from whale.costmodel import memory
from whale.costmodel.hardware import Site
from whale.costmodel.time import instruction_time, upkeep
from whale.ir.gradients import BUCKET_BYTES
from whale.ir.instructions import Compute, Home
from whale.ir.program import Program
from whale.planner.folding import Folding


@dataclass(frozen=True)
class Table:
    shared: list[tuple[list[int], int]]  # weights of several units: those units, and the bytes for a second holder
    forward_s: np.ndarray  # of one micro-batch
    backward_s: np.ndarray
    step_s: np.ndarray  # once a step: reducing and applying gradients
    static_bytes: np.ndarray  # weights, gradients and optimizer state
    saved_bytes: np.ndarray  # residuals of one micro-batch
    checkpoint_bytes: np.ndarray  # what is kept instead under recomputation
    working_bytes: np.ndarray
    reduced_bytes: np.ndarray  # gradients that are copied into buckets
    largest_bytes: np.ndarray  # the largest trained weight


def variable_cost(program: Program, site: Site, variable: int, micro_batches: int) -> tuple[int, float]:
    """The bytes that a variable holds for good, and its time in each step."""
    cost = upkeep([program] * micro_batches, site, 0, variable)
    bucket_bytes = max(BUCKET_BYTES, cost.weight_bytes)
    reduce_s = site.all_reduce_s(bucket_bytes, cost.bucketed) * cost.weight_bytes / bucket_bytes
    return (
        cost.weight_bytes + cost.gradient_bytes + cost.optimizer_bytes,
        cost.compute_s + cost.communication_s + reduce_s,
    )


def tabulate(folding: Folding, site: Site, program: Program) -> Table:
    """`program` has every unit in one stage."""
    structure, graph = folding.structure, program.graph
    forward, backward, step, static, saved, checkpoint, working, reduced, largest = np.zeros((9, len(structure.units)))
    instructions = program.lower(index for index in folding.ops if index not in program.timing.host_ops)
    unit = 0
    kept = set()
    for instruction in reversed(instructions):  # a bridge is charged to the op after it
        if isinstance(instruction, Compute):
            unit = structure.unit_of_op[instruction.op]
            working[unit] = max(working[unit], memory.working_bytes(program, instruction))
            start = structure.units[structure.segments[bisect_right(structure.segments, unit) - 1]].ops.start
            for tensor in graph.ops[instruction.op].inputs:
                if graph.producer.get(tensor, start) < start and (tensor, start) not in kept:
                    kept.add((tensor, start))
                    checkpoint[unit] += program.shard_bytes(tensor, program.home(tensor, 0))
        time = instruction_time(program, site, instruction)
        forward[unit] += time.forward_s
        backward[unit] += time.backward_s
    for op, buffer in memory.residuals(program, instructions):
        saved[structure.unit_of_op[op]] += program.shard_bytes(*buffer)
    shared = []
    for variable in folding.variables:
        unit, *others = folding.users[variable]
        held_bytes, step_s = variable_cost(program, site, variable, -(-graph.batch_size // program.rows))
        static[unit] += held_bytes
        step[unit] += step_s
        record = graph.variables[variable]
        size = program.shard_bytes(record.tensor, Home(0, program.holders(variable)[0]))
        if record.update:
            reduced[unit] += size * (len(site.mesh.devices) * size > graph.tensors[record.tensor].bytes)
            largest[unit] = max(largest[unit], size)
        if others:
            shared.append(([unit, *others], size * (2 if record.update else 1)))
    columns = (forward, backward, step, static, saved, checkpoint, working, reduced, largest)
    return Table(shared, *(column[folding.stand_in] for column in columns))
