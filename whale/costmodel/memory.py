"""The activations that a stage keeps between a micro-batch's two passes, and those that it needs for a moment."""

from __future__ import annotations

from dataclasses import dataclass, field

from whale.costmodel.fusion import charge_of, prepares_weights
from whale.costmodel.kernels import FORMAT_BYTES
from whale.ir.blockwise import block_count, blocked
from whale.ir.graph import Graph
from whale.ir.instructions import HOST, Compute, Home, Instruction, Move
from whale.ir.program import Program, Segment
from whale.ir.recomputation import is_dropped, passes_keys
from whale.ir.strategy import Savers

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
    if (
        graph.traits.handwritten_layers
        and tensor in graph.producer
        and prepares_weights(graph, graph.ops[graph.producer[tensor]])
    ):
        return None if not program.assignment.savers.fetches_weights else (tensor, home)
    is_table = tensor not in graph.from_data and tensor not in graph.from_weights and tensor in graph.producer
    if graph.traits.handwritten_layers and is_table and graph.selective == "ops":  # all blocks share one of positions
        return None
    is_weight = tensor in graph.variable_of and program.home(tensor, home.stage) == home
    return None if is_weight or home.stage == HOST or graph.is_constant(tensor) else (tensor, home)


@dataclass
class Residuals:
    """What a segment's backward pass reads. Each entry names the op that first needs it."""

    kept: dict[Buffer, int] = field(default_factory=dict)
    remade: dict[Buffer, int] = field(default_factory=dict)  # activations that the backward pass makes again
    replayed: dict[Instruction, int] = field(default_factory=dict)


def residuals(program: Program, segment: Segment) -> Residuals:
    found, graph = Residuals(), program.graph
    steps = segment if program.assignment.savers != Savers() or program.assignment.meshes[0].cp > 1 else ()
    dropped = {value: step for step in steps if _is_dropped(program, step) for value in program.written(step)}
    for step in segment:
        if not isinstance(step, Compute):
            continue
        saves = charge_of(program.structure, step.op).saves
        pending = [(graph.ops[step.op].operands[position], step.homes[position]) for position in saves]
        for value in pending:
            maker = dropped.get(value)
            is_in_kernel = maker and graph.traits.handwritten_layers and passes_keys(program, maker)
            if isinstance(maker, Compute) and value[0] in graph.from_data and not is_in_kernel:
                found.remade.setdefault(buffer_of(program, *value) or value, step.op)
        while pending:
            value = pending.pop()
            if graph.traits.handwritten_layers:  # a view of what is dropped keeps nothing
                value = value if value in dropped else buffer_of(program, *value) or value
            if value not in dropped:
                if buffer := buffer_of(program, *value):
                    found.kept.setdefault(buffer, step.op)
            elif dropped[value] not in found.replayed:
                found.replayed[dropped[value]] = step.op
                pending += program.read(dropped[value])
    return found


def _is_dropped(program: Program, step: Instruction) -> bool:
    """Each library has its own kind of selective recomputation. Flash attention has no scores to drop."""
    graph, savers = program.graph, program.assignment.savers
    if isinstance(step, Move) and graph.traits.handwritten_layers and step.tensor not in graph.from_weights:
        # It makes only its own part of a mask, so the cut is no step of its own.
        maker = graph.producer.get(step.tensor)
        return maker is not None and _is_dropped(program, program.compute(maker))
    if isinstance(step, Move) or program.recompute_of(step) != "selective" or passes_keys(program, step):
        return is_dropped(program, step)
    op, charge = graph.ops[step.op], charge_of(program.structure, step.op)
    if charge.in_attention and graph.flash_attention:
        return False
    if not graph.traits.handwritten_layers or blocked(program, step.op):
        return is_dropped(program, step)
    return charge.is_selected or (savers.fetches_weights and prepares_weights(graph, op))


def remakes_by_unit(graph: Graph, savers: Savers) -> bool:
    """Whale makes a dropped result again only when a gradient needs it, so few outlast the unit that reads them."""
    return savers.recompute == "selective" and not graph.traits.handwritten_layers


def live_bytes(program: Program, tensor: int, home: Home) -> int:
    """What a device holds of a tensor at once: of one inside attention's blocks, a single block."""
    size, maker = program.shard_bytes(tensor, home), program.graph.producer.get(tensor)
    if maker is not None and program.graph.traits.handwritten_layers:
        size = round(size * _kept_part(program, maker, tensor))
    found = None if maker is None else blocked(program, maker)
    return size // block_count(program, found) if found and maker != found.mix else size


def _kept_part(program: Program, maker: int, tensor: int) -> float:
    """A library keeps a narrow product's input in that format. Of a routed op's two stand-ins it keeps the experts'
    inputs but not their results, and the inner products' results with the activation's."""
    graph, charge = program.graph, charge_of(program.structure, maker)
    op, narrow = graph.ops[maker], FORMAT_BYTES.get(graph.product_format or "", 2) / 2
    if not op.routing or tensor == op.outputs[0]:
        return narrow if charge.is_kept_narrow else 1.0
    narrow = narrow if charge.is_narrow else 1.0
    if tensor == op.outputs[1]:
        return narrow / 2
    is_remade = graph.selective == "activations" and program.recompute_of(program.compute(maker)) == "selective"
    return (op.routing.products - 1 + (0 if is_remade else narrow)) / op.routing.products


def is_replayed(program: Program, step: Instruction) -> bool:
    """Whether full recomputation runs a step again. A library does so only inside repeated blocks."""
    if not program.graph.traits.handwritten_layers:
        return not (isinstance(step, Move) and step.is_transfer)
    if isinstance(step, Move) and step.source.stage != step.target.stage:
        return False
    graph, structure = program.graph, program.structure
    op = step.op if isinstance(step, Compute) else graph.consumers.get(step.tensor, [0])[0]
    return structure.block_of_unit[structure.unit_of_op[op]] >= 0


def checkpoints(program: Program, segment: Segment) -> set[Buffer]:
    """The buffers from which a segment is recomputed."""
    made = {value for step in segment for value in program.written(step)}
    read = {value for step in segment for value in program.read(step)}
    return {buffer for value in read - made if (buffer := buffer_of(program, *value))}


def working_bytes(program: Program, step: Instruction) -> int:
    """What an op needs beyond its residuals while it runs: its activations, or the gradients of its operands."""
    graph = program.graph
    if isinstance(step, Move) or graph.ops[step.op].rule.family == "view":
        return 0
    forward = backward = fetched = 0
    charge = charge_of(program.structure, step.op)
    operands = zip(graph.ops[step.op].operands, step.homes, charge.forward, strict=True)
    for tensor, home, passes in operands:
        if (
            not passes
            and (graph.fusion != "none" or graph.fused_loss or charge.in_attention)
            and tensor not in graph.variable_of
        ):
            continue  # it never leaves its kernel
        size = live_bytes(program, tensor, home)
        if graph.ops[step.op].routing and tensor in graph.ops[step.op].outputs[1:]:  # only its own experts' part
            size = round(graph.tensors[tensor].bytes * program.share(step))
        if tensor not in graph.variable_of:
            forward += size
        elif program.home(tensor, home.stage) != home:
            fetched += size
        if tensor in graph.differentiated and step.op not in program.structure.row_gradient_ops:
            backward += size
    return fetched + max(forward, backward)
