"""Which results the backward pass makes again when it needs them, instead of keeping them."""

from __future__ import annotations

from whale.ir.blockwise import blocked
from whale.ir.instructions import Compute, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED
from whale.ir.program import Program
from whale.ir.units import applies_weights


def is_dropped(program: Program, instruction: Instruction) -> bool:
    """Gathered weights, sequences and keys, attention's blocks, and under selective recomputation all but the
    products of weights.

    Full recomputation replays whole segments, and so drops nothing else inside one.
    """
    savers, graph, recompute = program.assignment.savers, program.graph, program.recompute_of(instruction)
    if isinstance(instruction, Compute) and (found := blocked(program, instruction.op)):
        return instruction.op != found.mix
    if recompute == "full":
        return False
    if passes_keys(program, instruction):
        return True
    if isinstance(instruction, Move):
        tensor, source, target = instruction
        if source.stage != target.stage or PARTIAL in source.layout:
            return False
        if tensor not in graph.from_data:
            return savers.fetches_weights or recompute == "selective"
        gathers = source.layout[-1] != REPLICATED and target.layout[-1] == REPLICATED
        return savers.sequence_parallel and gathers
    op = graph.ops[instruction.op]
    if op.rule.family == "whole" or op.loop or op.routing or "CrossEntropy" in op.type:
        return False
    if op.outputs[0] in graph.from_weights and op.outputs[0] not in graph.from_data and savers.fetches_weights:
        return True
    if recompute != "selective" or applies_weights(graph, op):
        return False
    # What a later segment reads is kept, or recomputation would reach back along the whole residual stream.
    readers = (index for tensor in op.outputs for index in graph.consumers.get(tensor, ()))
    return len({program.structure.segment_of_op(index) for index in (instruction.op, *readers)}) == 1


def passes_keys(program: Program, instruction: Instruction) -> bool:
    """Whether it brings attention the keys or values of the other devices in a ring, or rearranges those."""
    context = program.assignment.meshes[0].axes_for("cp")
    if not context or program.assignment.savers.cp_mode != "ring":
        return False
    attending = program.structure.positions(False).attending
    if isinstance(instruction, Compute):
        return instruction.op in attending and instruction.op in attending[instruction.op].key_side
    is_gather = instruction.kind == "all_gather" and instruction.axes == context
    return is_gather and any(index in attending for index in program.graph.consumers.get(instruction.tensor, ()))
