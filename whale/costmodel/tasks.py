"""An instruction as the work that one device does for it, in terms that hold on any hardware."""

from __future__ import annotations

from typing import NamedTuple

from whale.costmodel.collectives import Kind
from whale.costmodel.fusion import charge_of
from whale.costmodel.kernels import Product
from whale.ir.graph import elements, traffic_bytes
from whale.ir.instructions import HOST, Compute, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of
from whale.ir.program import Program


class Pass(NamedTuple):
    kernels: float
    launches: float  # its part of the host's work
    bytes: float


class Kernels(NamedTuple):
    """An op's kernels in both passes."""

    type: str
    dtype: str
    forward: Pass
    backward: Pass
    gradients: tuple[int, ...]  # the inputs that get one
    own_bytes: int | None  # its traffic if it runs by itself, as it did when it was measured
    product: Product | None = None
    siblings: int = 1
    flash: float = 0.0
    exchange: Traffic | None = None


class Traffic(NamedTuple):
    kind: Kind
    bytes: int
    axes: tuple[int, ...] = ()
    source: int | None = None  # of a transfer: how many stages earlier it starts, or None for the host
    copied_bytes: int = 0  # by a kernel that cuts or joins the pieces
    fetched_bytes: int = 0  # from the host's memory
    has_gradient: bool = False
    of_weights: bool = False


Task = Kernels | Traffic


def describe(program: Program, instruction: Instruction) -> Task:
    return _kernels(program, instruction) if isinstance(instruction, Compute) else _traffic(program, instruction)


def _kernels(program: Program, compute: Compute) -> Kernels:
    graph = program.graph
    op, charge = graph.ops[compute.op], charge_of(program.structure, compute.op)
    dtype, is_product = graph.tensors[op.outputs[0]].dtype, op.rule.family == "product"
    runs = charge.forward_kernels or charge.backward_kernels or any(charge.forward) or any(charge.backward)
    if not runs:
        return Kernels("", "", Pass(0, charge.forward_launches, 0), Pass(0, charge.backward_launches, 0), (), None)
    sizes = [program.shard_bytes(tensor, home) for tensor, home in zip(op.operands, compute.homes, strict=True)]
    forward, backward = (
        sum(map(float.__mul__, map(float, passes), sizes)) for passes in (charge.forward, charge.backward)
    )
    exchange = None
    if "CrossEntropy" in op.type:  # sharded classes exchange one number a row
        mesh_shape = program.meshes[compute.homes[-1].stage].shape
        if axes := axes_of(compute.homes[len(op.inputs)].layout, PARTIAL, mesh_shape):
            exchange = Traffic("all_reduce", sizes[len(op.inputs)] * elements(mesh_shape[at] for at in axes), axes)
    is_own = (graph.fusion == "none" or is_product) and not charge.flash and charge.siblings == 1
    return Kernels(
        op.type,
        dtype,
        Pass(charge.forward_kernels, charge.forward_launches, forward),
        Pass(charge.backward_kernels, charge.backward_launches, backward),
        op.backward.gradients if op.backward and compute.op not in program.structure.row_gradient_ops else (),
        traffic_bytes(op, sizes) if is_own else None,
        _product(program, compute, sizes) if is_product else None,
        charge.siblings,
        charge.flash,
        exchange,
    )


def _product(program: Program, compute: Compute, sizes: list[int]) -> Product | None:
    """Each side follows from the multiplications and the size of the operand that lacks it."""
    op, tensors = program.graph.ops[compute.op], program.graph.tensors
    volume = op.flops * program.share(compute) / 2
    positions = (2, 1, 3) if "BackpropInput" in op.type else (0, len(op.inputs) - 1, len(op.inputs))
    left, right, result = (sizes[at] // tensors[op.operands[at]].item_bytes for at in positions)
    if not (volume and left and right and result):
        return None
    m, k, size = volume / right, volume / result, sum(sizes)
    if "Conv" not in op.type:
        n = volume / left
        return Product(max(1, round(volume / (m * n * k), 3)), round(m, 3), round(n, 3), round(k, 3), size)
    image, kernel, output = (tensors[op.operands[at]].shape for at in positions)
    strided = elements(image[1:-1]) > 3 * elements(output[1:-1])
    return Product(
        1, round(m, 3), round(result / m, 3), round(k, 3), size, "convolution", elements(kernel[:-2]), strided
    )


def _traffic(program: Program, move: Move) -> Traffic:
    tensor, source, target = move
    graph, arriving = program.graph, program.shard_bytes(tensor, target)
    has_gradient, of_weights = tensor in graph.differentiated, tensor in graph.variable_of
    if source.stage == HOST:
        is_needed = tensor in graph.from_data or graph.fusion != "library"  # which keeps its seeds on the device
        return Traffic("transfer", arriving * is_needed, has_gradient=has_gradient)
    if source.stage != target.stage:
        copies = axes_of(target.layout, REPLICATED, program.meshes[target.stage].shape)
        return Traffic("transfer", arriving, copies, target.stage - source.stage, has_gradient=has_gradient)
    leaving = program.shard_bytes(tensor, source._replace(row_dim=target.row_dim))
    changed = tuple(axis for axis, (a, b) in enumerate(zip(source.layout, target.layout, strict=True)) if a != b)
    if move.is_all_reduce:
        # Our graph sums a flattened product whole and then cuts its sequence, where a library scatters the sum.
        scatters = graph.fusion == "library" and program.assignment.savers.sequence_parallel and has_gradient
        return Traffic("all_gather" if scatters else "all_reduce", leaving, changed, has_gradient=has_gradient)
    axes = tuple(axis for axis in changed if source.layout[axis] != REPLICATED)
    swaps = axes and all(source.layout[axis].kind == target.layout[axis].kind for axis in axes)
    kind: Kind = "all_to_all" if swaps else "all_gather"
    fetched = source.offloaded * arriving
    return Traffic(kind, max(leaving, arriving), axes, None, leaving + arriving, fetched, has_gradient, of_weights)
