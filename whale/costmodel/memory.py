"""The activations that a stage keeps between a micro-batch's two passes, and those that it needs for a moment."""

from __future__ import annotations

from collections.abc import Iterator

from whale.ir.instructions import HOST, Compute, Home, Move
from whale.ir.program import Program, Segment

Buffer = tuple[int, Home]


def buffer_of(program: Program, tensor: int, home: Home) -> Buffer | None:
    """Follow views back to the memory that they share. Weights and constants are no activations, so give None."""
    graph = program.graph
    while tensor in graph.producer and graph.ops[graph.producer[tensor]].rule.family == "view":
        op, compute = graph.ops[graph.producer[tensor]], program.compute(graph.producer[tensor])
        position = op.outputs.index(tensor)
        if compute.homes[len(op.inputs) + position] != home:  # a bridge's copy
            break
        tensor, home = op.inputs[position], compute.homes[position]
    is_weight = tensor in graph.variable_of and program.home(tensor, home.stage) == home
    return None if is_weight or home.stage == HOST or graph.is_constant(tensor) else (tensor, home)


def residuals(program: Program, segment: Segment) -> Iterator[tuple[int, Buffer]]:
    """Yield each buffer that the backward pass reads, once, with the op that first saves it."""
    seen: set[Buffer | None] = {None}
    for step in segment:
        if isinstance(step, Compute) and (op := program.graph.ops[step.op]).backward:
            saves = (1,) if step.op in program.structure.row_gradient_ops else op.backward.saves
            for position in saves:
                buffer = buffer_of(program, op.operands[position], step.homes[position])
                if buffer not in seen and buffer is not None:
                    seen.add(buffer)
                    yield step.op, buffer


def checkpoints(program: Program, segment: Segment) -> set[Buffer]:
    """The buffers from which a segment is recomputed."""
    made: set[Buffer] = set()
    read: set[Buffer] = set()
    for step in segment:
        if isinstance(step, Move):
            read.add((step.tensor, step.source))
            made.add((step.tensor, step.target))
        else:
            op = program.graph.ops[step.op]
            read.update(zip(op.inputs, step.homes, strict=False))
            made.update(zip(op.outputs, step.homes[len(op.inputs) :], strict=True))
    return {buffer for tensor, home in read - made if (buffer := buffer_of(program, tensor, home))}


def working_bytes(program: Program, compute: Compute) -> int:
    """What an op needs beyond its residuals while it runs: its activations, or the gradients of its operands."""
    graph = program.graph
    op = graph.ops[compute.op]
    if op.rule.family == "view":
        return 0
    operands = [
        (tensor, program.shard_bytes(tensor, home)) for tensor, home in zip(op.operands, compute.homes, strict=True)
    ]
    forward = sum(size for tensor, size in operands if tensor not in graph.variable_of)
    sparse = compute.op in program.structure.row_gradient_ops
    return max(forward, 0 if sparse else sum(size for tensor, size in operands if tensor in graph.differentiated))
