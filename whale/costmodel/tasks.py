"""An instruction as the work that one device does for it, in terms that hold on any hardware."""

from __future__ import annotations

from typing import Literal, NamedTuple

from whale.costmodel.experts import Grouped, grouped_products
from whale.costmodel.fusion import charge_of, choices_of
from whale.costmodel.kernels import Product
from whale.costmodel.loops import step_product
from whale.ir.blockwise import block_count, blocked
from whale.ir.graph import Graph, Loop, Op, Shape, elements, traffic_bytes
from whale.ir.instructions import HOST, Compute, Instruction, Move, MoveKind
from whale.ir.layout import PARTIAL, REPLICATED, axes_of
from whale.ir.program import Program
from whale.ir.recomputation import passes_keys
from whale.ir.units import applies_weights
from whale.ir.wire import wire_item_bytes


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
    gradient_exchange: Traffic | None = None
    loop: Loop | None = None  # with it, `product` is that of one step
    grouped: Grouped | None = None
    dispatch: Traffic | None = None  # of routed tokens, to their experts and again back, in each pass
    narrow: str | None = None  # the format of its products, if it is not `dtype`
    for_weights: float = 0.0  # the part of its backward pass that makes the gradient of weights
    merges: int = 0  # of flash attention in a ring: how often each pass adds another device's part to its result
    result_bytes: int = 0


class Traffic(NamedTuple):
    kind: MoveKind
    bytes: int  # the whole buffer on the wire, as in nccl-tests
    axes: tuple[int, ...] = ()
    source: int | None = None  # of a send: how many stages earlier it starts, or None for the host
    copied_bytes: int = 0  # by a kernel that cuts or joins the pieces
    fetched_bytes: int = 0  # from the host's memory
    has_gradient: bool = False
    of_weights: bool = False
    gradient_bytes: int = 0  # on the wire, where a sum may need a wider dtype
    # Of a send: from how many devices the bytes come, one after another. Of a dispatch: how many share each expert.
    pieces: int = 1
    # What it may run beside: the products next to it under tp_overlap, or attention in a ring.
    beside: Literal["products", "attention"] | None = None

    @property
    def gradient_kind(self) -> MoveKind:
        return _GRADIENT_KINDS.get(self.kind, self.kind)


_GRADIENT_KINDS: dict[MoveKind, MoveKind] = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


Task = Kernels | Traffic


def describe(program: Program, instruction: Instruction) -> Task:
    if isinstance(instruction, Compute):
        return _kernels(program, instruction)
    traffic = _traffic(program, instruction)
    if passes_keys(program, instruction):
        return traffic._replace(beside="attention")
    is_tp = traffic.axes == (program.axes - 1,) and traffic.source is None and not traffic.of_weights
    return traffic._replace(beside="products") if is_tp and program.assignment.savers.tp_overlap else traffic


def _kernels(program: Program, compute: Compute) -> Kernels:
    graph = program.graph
    op, charge = graph.ops[compute.op], charge_of(program.structure, compute.op)
    dtype, is_product = graph.tensors[op.outputs[0]].dtype, op.rule.family == "product"
    runs = charge.forward_kernels or charge.backward_kernels or any(charge.forward) or any(charge.backward)
    if not runs:
        launches = Pass(0, charge.forward_launches, 0), Pass(0, charge.backward_launches, 0)
        return Kernels("", "", *launches, (), None, gradient_exchange=_gradient_exchange(program, compute))
    sizes = [program.shard_bytes(tensor, home) for tensor, home in zip(op.operands, compute.homes, strict=True)]
    if op.routing:  # a device makes what the stand-ins hold for its own experts alone
        share = program.share(compute)
        sizes[-2:] = (round(graph.tensors[tensor].bytes * share) for tensor in op.outputs[-2:])
        sizes[-2] *= _sharing(program, compute)  # each of those that split an expert has its tokens at full width
    forward, backward = (
        sum(map(float.__mul__, map(float, passes), sizes)) for passes in (charge.forward, charge.backward)
    )
    exchange = None
    if "CrossEntropy" in op.type:  # sharded classes exchange one number a row
        mesh_shape = program.meshes[compute.homes[-1].stage].shape
        if axes := axes_of(compute.homes[len(op.inputs)].layout, PARTIAL, mesh_shape):
            rows = elements(program.shard_shape(op.outputs[0], compute.homes[len(op.inputs)]))
            item_bytes = max(4, graph.tensors[op.outputs[0]].item_bytes)
            exchange = Traffic("all_reduce", rows * item_bytes * elements(mesh_shape[at] for at in axes), axes)
    is_own = (graph.fusion == "none" or is_product) and not charge.flash and charge.siblings == 1
    turns = block_count(program, found) if (found := blocked(program, compute.op)) else 1
    merges = _merges(program, compute) if charge.flash else 0
    return Kernels(
        op.type,
        dtype,
        Pass(charge.forward_kernels * turns, charge.forward_launches, forward),
        Pass(charge.backward_kernels * turns, charge.backward_launches, backward),
        op.backward.gradients if op.backward and compute.op not in program.structure.row_gradient_ops else (),
        traffic_bytes(op, sizes) if is_own and not (op.routing or charge.is_narrow) else None,
        _product(program, compute, sizes) if (is_product and not op.routing) or op.loop else None,
        charge.siblings,
        charge.flash,
        exchange,
        _gradient_exchange(program, compute),
        op.loop,
        grouped_products(program, compute) if op.routing else None,
        _dispatch(program, compute) if op.routing else None,
        graph.product_format if charge.is_narrow else None,
        _for_weights(graph, op) if is_product else 0.0,
        merges,
        sizes[len(op.inputs)] if merges else 0,
    )


def _merges(program: Program, compute: Compute) -> int:
    """A library attends to one device's keys at a time. Whale's executor gathers them all first."""
    mesh, attention = program.meshes[compute.homes[-1].stage], program.structure.attention_of.get(compute.op)
    if mesh.cp == 1 or attention is None or compute.op != attention.mix or program.graph.traits.tensorflow_transport:
        return 0
    axis = mesh.axes_for("cp")[0]
    has_all_keys = any(home.layout[axis] == REPLICATED for home in compute.homes[:2])
    return mesh.cp - 1 if has_all_keys and compute.splits[axis] else 0


def _for_weights(graph: Graph, op: Op) -> float:
    if not op.backward or not applies_weights(graph, op) or (op.routing and graph.traits.tensorflow_transport):
        return 0.0
    of_weights = {op.inputs[position] not in graph.from_data for position in op.backward.gradients}
    return (True in of_weights) / len(of_weights)


def _dispatch(program: Program, compute: Compute) -> Traffic | None:
    """A token goes to each of its experts by itself, along the axes that split both the tokens and the experts."""
    op, homes = program.graph.ops[compute.op], compute.homes
    axes = tuple(axis for axis in program.meshes[homes[-1].stage].axes_for("ep") if homes[-2].layout[axis].parts)
    size = program.shard_bytes(op.outputs[1], homes[-2]) // 2
    sharing = _sharing(program, compute)
    return Traffic("all_to_all", size, axes, pieces=sharing) if axes or sharing > 1 else None


def _sharing(program: Program, compute: Compute) -> int:
    """How many devices split each expert."""
    homes = compute.homes
    is_shared = homes[-2].layout[-1].parts == 0 and compute.splits[-1]
    return program.meshes[homes[-1].stage].tp if is_shared else 1


def _gradient_exchange(program: Program, compute: Compute) -> Traffic | None:
    """Replicas each hold a part of a gradient. A sparse lookup, or a nonlinear custom gradient, needs the whole."""
    graph, op = program.graph, program.graph.ops[compute.op]
    needs_whole = compute.op in program.structure.row_gradient_ops or (op.backward and not op.backward.linear)
    if not needs_whole or graph.traits.flat_buffers:
        return None
    tensor, home = op.outputs[0], compute.homes[len(op.inputs)]
    axes = axes_of(home.layout, REPLICATED, program.meshes[home.stage].shape)
    size = wire_bytes(graph, tensor, elements(program.shard_shape(tensor, home)), "all_reduce")
    return Traffic("all_reduce", size, axes) if axes else None


def wire_bytes(graph: Graph, tensor: int, count: int, kind: MoveKind) -> int:
    """The size of so many of a tensor's elements in a collective. A library sends them as they are."""
    like = graph.tensors[tensor]
    if not graph.traits.tensorflow_transport:
        return count * like.item_bytes
    return count * wire_item_bytes(like.dtype, like.item_bytes, summed=kind in ("all_reduce", "reduce_scatter"))


def _product(program: Program, compute: Compute, sizes: list[int]) -> Product | None:
    """Each side follows from the multiplications and the size of the operand that lacks it."""
    op, tensors = program.graph.ops[compute.op], program.graph.tensors
    if op.loop:
        rows = program.shard_shape(op.inputs[0], compute.homes[0])[0]
        return step_product(op.loop, op.flops * program.share(compute), rows, tensors[op.inputs[0]].item_bytes)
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
    graph, kind, axes = program.graph, move.kind, move.axes
    traits, of_weights = graph.traits, tensor in graph.variable_of
    has_gradient = tensor in (graph.differentiated if traits.flat_buffers else program.structure.with_dense_gradient)
    arriving = program.shard_shape(tensor, target)
    if source.stage == HOST:
        is_needed = tensor in graph.from_data or not traits.handwritten_layers  # which keep their seeds on the device
        return Traffic("send", program.shard_bytes(tensor, target) if is_needed else 0, has_gradient=has_gradient)
    mesh_shape = program.meshes[target.stage].shape
    if kind == "send":
        size = wire_bytes(graph, tensor, elements(arriving), kind)
        copies, back = axes_of(target.layout, REPLICATED, mesh_shape), target.stage - source.stage
        pieces = _pieces(move, program.meshes[source.stage].shape, mesh_shape) if traits.tensorflow_transport else 1
        return Traffic(kind, size, copies, back, has_gradient=has_gradient, gradient_bytes=size, pieces=pieces)
    leaving = program.shard_shape(tensor, source._replace(row_dim=target.row_dim))
    if kind == "all_reduce":
        size = wire_bytes(graph, tensor, elements(leaving), kind)
        return Traffic(kind, size, axes, has_gradient=has_gradient, gradient_bytes=size)
    item_bytes = graph.tensors[tensor].item_bytes
    copied, fetched = (elements(leaving) + elements(arriving)) * item_bytes, elements(arriving) * item_bytes
    traffic = Traffic(kind, 0, (), None, copied, fetched if source.offloaded else 0, has_gradient, of_weights)
    if kind == "slice" or _goes_with_tokens(graph, tensor):
        return traffic
    # Each member's part of the buffer is as large as the largest, so uneven shards are padded.
    count = elements(map(min, leaving, arriving)) * elements(mesh_shape[axis] for axis in axes)
    size, gradient_size = (wire_bytes(graph, tensor, count, way) for way in (kind, traffic.gradient_kind))
    return traffic._replace(bytes=size, axes=axes, gradient_bytes=gradient_size)


def _goes_with_tokens(graph: Graph, tensor: int) -> bool:
    """A library needs no collective of its own for a router's choices."""
    if not graph.traits.handwritten_layers:
        return False
    readers = (graph.ops[at] for at in graph.consumers.get(tensor, ()))
    return any(op.routing and tensor in choices_of(graph, op) for op in readers)


def _pieces(send: Move, source_shape: Shape, target_shape: Shape) -> int:
    """How many of the source's shards one of the target's overlaps."""
    axes = zip(send.source.layout, send.target.layout, source_shape, target_shape, strict=True)
    return elements(-(-ways // other) if a == b else ways for a, b, ways, other in axes if a.kind == "sharded")
