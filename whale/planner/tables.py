"""Each unit's cost on one mesh, as arrays that the stage search can add up over any range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whale.costmodel import memory
from whale.costmodel.hardware import Site
from whale.costmodel.time import instruction_time
from whale.costmodel.upkeep import Upkeep, upkeep
from whale.ir.gradients import BUCKET_BYTES, bucket_axes
from whale.ir.instructions import Compute
from whale.ir.program import Program
from whale.planner.folding import Folding


@dataclass(frozen=True)
class Table:
    shared: list[tuple[list[int], int]]  # weights of several units: those units, and the bytes for a second holder
    pass_s: np.ndarray  # both passes of one micro-batch
    reduce_s: np.ndarray  # once a step
    update_s: np.ndarray
    static_bytes: np.ndarray  # weights, gradients and optimizer state
    kept_bytes: np.ndarray  # for each micro-batch in flight
    passing_bytes: np.ndarray  # made again for the backward pass of the unit's segment
    working_bytes: np.ndarray
    largest_bytes: np.ndarray  # the largest shard that the optimizer works on


def variable_cost(program: Program, site: Site, variable: int) -> Upkeep:
    """A variable's upkeep in a program of one stage, with its share of a bucket."""
    cost = upkeep([program] * -(-program.graph.batch_size // program.rows), site, 0, variable)
    size = program.shard_bytes(program.graph.variables[variable].tensor, program.holders(variable)[0].gradient)
    bucket_bytes = max(BUCKET_BYTES, size)
    cost.reduce_s += site.all_reduce_s(bucket_bytes, bucket_axes(program, variable, 0)) * size / bucket_bytes
    return cost


def tabulate(folding: Folding, site: Site, program: Program) -> Table:
    """`program` has every unit in one stage."""
    structure, full = folding.structure, program.assignment.savers.recompute == "full"
    columns = np.zeros((8, len(structure.units)))
    pass_s, reduce_s, update_s, static, kept, passing, working, largest = columns
    instructions = program.lower(index for index in folding.ops if index not in program.timing.host_ops)
    residuals = memory.residuals(program, instructions)
    unit = 0
    checkpointed = set()
    for instruction in reversed(instructions):  # a bridge is charged to the op after it
        if isinstance(instruction, Compute):
            unit, segment = structure.unit_of_op[instruction.op], structure.segment_of_op(instruction.op)
            working[unit] = max(working[unit], memory.working_bytes(program, instruction))
            for tensor in program.graph.ops[instruction.op].inputs if full else ():
                earlier = structure.segment_of_op(program.graph.producer.get(tensor, instruction.op)) < segment
                if earlier and (tensor, segment) not in checkpointed:
                    checkpointed.add((tensor, segment))
                    kept[unit] += program.shard_bytes(tensor, program.home(tensor, 0))
        time = instruction_time(program, site, instruction)
        pass_s[unit] += sum(time) + time.forward_s * (full or instruction in residuals.replayed)
    for column, buffers in ((passing if full else kept, residuals.kept), (passing, residuals.remade)):
        for buffer, op in buffers.items():
            column[structure.unit_of_op[op]] += program.shard_bytes(*buffer)
    shared = []
    for variable in folding.variables:
        unit, *others = folding.users[variable]
        cost = variable_cost(program, site, variable)
        static[unit] += cost.static_bytes
        pass_s[unit] += cost.accumulate_s + cost.scatter_s
        reduce_s[unit] += cost.reduce_s
        update_s[unit] += cost.update_s + cost.exchange_s
        largest[unit] = max(largest[unit], cost.updated_bytes)
        if others:
            shared.append(([unit, *others], cost.weight_bytes + cost.gradient_bytes))
    return Table(shared, *columns[:, folding.stand_in])
