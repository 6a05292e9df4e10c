"""Give each node its rule, FLOPs and backward cost, which makes it an op of the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import tensorflow as tf

from whale.errors import InputError
from whale.ir import rules
from whale.ir.graph import Backward, Graph, Op, Variable, elements
from whale.profiler import arrange, tf_internals
from whale.profiler.flatten import Flattener
from whale.profiler.nodes import Capture, CustomBackward, Node, tensorflow_shape
from whale.profiler.routing import with_routed_experts
from whale.profiler.tape import Gradients, Tape
from whale.profiler.windows import with_windows

_FREE = {"Const", "Placeholder", "Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient"}
_SHAPE_ELEMENTS = 32
_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "Parameterized", "CandidateSampler", "SampleDistorted")


def finish(
    flat: Flattener,
    inputs: list[int],
    variables: list[Variable],
    loss: int | None = None,
    outputs: Sequence[int] = (),
    arranged: Callable[[list[Node], list[int], list[int]], list[Node]] | None = None,
    trains: Sequence[int] = (),
) -> Capture:
    """Build the graph from the nodes that its results need, with its tensors numbered in order of first use.

    Gradients start at the loss, and at the outputs in `trains`.
    """
    results = [tensor for tensor in (loss, *outputs, *(v.assigned for v in variables)) if tensor is not None]
    nodes = arrange.live(flat.nodes, results, inputs)
    if arranged:
        nodes = arranged(nodes, inputs, [variable.tensor for variable in variables if variable.role != "seed"])
    used = [*inputs, *(v.tensor for v in variables), *(t for node in nodes for t in (*node.inputs, *node.outputs))]
    used += results
    number = {tensor: position for position, tensor in enumerate(dict.fromkeys(used))}
    described: dict[object, Op] = {}
    differentiated: dict[object, Backward | None] = {}
    receiving = {loss, *trains} & flat.trained
    ops = []
    for position, node in reversed(list(enumerate(nodes))):
        key = _signature(flat, node)
        if key not in described:
            described[key] = _describe(flat, node)
        op = described[key]
        if not receiving.isdisjoint(node.outputs):
            trained = tuple(tensor in flat.trained for tensor in node.inputs)
            receives = tuple(tensor in receiving for tensor in node.outputs)
            if (key, trained, receives) not in differentiated:
                differentiated[key, trained, receives] = _backward(flat, node, op, trained, receives)
            op = replace(op, backward=differentiated[key, trained, receives])
            receiving.update(node.inputs[at] for at in (op.backward.gradients if op.backward else ()))
        ins, outs = (tuple(number[tensor] for tensor in tensors) for tensors in (node.inputs, node.outputs))
        name = f"{node.origin.layer}/{node.type}_{position}".lstrip("/")
        ops.append(replace(op, name=name, layer=node.origin.layer, inputs=ins, outputs=outs, pin=node.origin.pin))
    graph = Graph(
        tuple(flat.tensors[tensor] for tensor in number),
        tuple(reversed(ops)),
        tuple(number[tensor] for tensor in inputs),
        tuple(replace(v, tensor=number[v.tensor], assigned=number.get(v.assigned)) for v in variables),  # type: ignore[arg-type]
        None if loss is None else number[loss],
        tuple(number[tensor] for tensor in outputs),
    )
    capture = Capture(graph, nodes, {number[t]: value for t, value in flat.constants.items() if t in number})
    return with_windows(with_routed_experts(capture)) if arranged else capture


def _signature(flat: Flattener, node: Node) -> object:
    """Nodes with equal signatures have equal rules and costs."""
    if node.recurrence:
        return node
    attrs = tuple((name, node.attrs[name].SerializeToString()) for name in sorted(node.attrs))
    operands = tuple(t if t in flat.constants else flat.tensors[t] for t in (*node.inputs, *node.outputs))
    body = tuple(inner.type for inner in node.custom.ops) if node.custom else ()
    return node.type, node.origin.in_batch_norm, attrs, operands, body


def _plain(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value.name if isinstance(value, tf.DType) else value


def _describe(flat: Flattener, node: Node) -> Op:
    if node.recurrence:
        return node.recurrence.describe([len(flat.tensors[tensor].shape) for tensor in (*node.inputs, *node.outputs)])
    attrs = {name: _plain(node.source.get_attr(name)) for name in node.attrs if name != "token"}
    if node.custom:
        shapes = {tuple(tensor.shape) for tensor in (*node.custom.incoming, *node.custom.gradients)}
        attrs["elementwise"] = len(shapes) == 1 and all(op.type in _POINTWISE for op in node.custom.ops)
    small = [(p, t) for p, t in enumerate(node.inputs) if elements(flat.tensors[t].shape) <= _SHAPE_ELEMENTS]
    constants = {p: flat.constants[t].tolist() for p, t in small if hasattr(flat.constants.get(t), "tolist")}
    inputs, outputs = ([flat.tensors[tensor].shape for tensor in tensors] for tensors in (node.inputs, node.outputs))
    rule, flops = rules.describe(rules.Call(node.type, inputs, outputs, attrs, constants))
    return Op("", node.type, "", (), (), rule, flops, trait=_trait(flat, node))


_POINTWISE = {*rules.ELEMENTWISE.split(), "Identity"}


def _trait(flat: Flattener, node: Node) -> Literal["host", "random", "statistic"] | None:
    if any(flat.tensors[tensor].dtype in ("string", "resource") for tensor in (*node.inputs, *node.outputs)):
        return "host"
    if _draws_random_numbers(node.source):
        return "random"
    return "statistic" if node.origin.in_batch_norm and node.type == "Mean" else None


def _draws_random_numbers(op: tf.Operation) -> bool:
    if not op.op_def.is_stateful:
        return False
    bodies = (tf_internals.function_body(op.graph, name) for name in tf_internals.function_names(op))
    inner = (found for body in bodies for found in body.get_operations())
    return any(word in op.type for word in _RANDOM) or any(map(_draws_random_numbers, inner))


def _backward(
    flat: Flattener, node: Node, op: Op, trained: Sequence[bool], receiving: Sequence[bool]
) -> Backward | None:
    """Build the op's real gradient, alone, and see what it reads and runs."""
    if node.recurrence:
        return node.recurrence.graph.backward(trained)
    tape, gradients = Tape(), Gradients()
    with tf_internals.FunctionGraph("forward").as_default() as forward:
        inputs = []
        for tensor, original in zip(node.inputs, [*node.source.inputs, *[None] * len(node.inputs)], strict=False):
            like = flat.tensors[tensor]
            if hasattr(flat.constants.get(tensor), "tolist") and elements(like.shape) <= _SHAPE_ELEMENTS:
                inputs.append(tf.constant(flat.constants[tensor], like.dtype))
                continue
            inputs.append(forward.placeholder(like.dtype, tensorflow_shape(like.shape)))
            if like.dtype == "variant":
                tf_internals.copy_handle_data(original, inputs[-1])
        with tape.watching(tensor for tensor, wanted in zip(inputs, trained, strict=True) if wanted):
            outputs = node.apply(inputs, tape)
    with tf_internals.FunctionGraph("backward").as_default() as backward:
        for tensor, receives in zip(outputs, receiving, strict=True):
            gradients.add(tensor, backward.placeholder(tensor.dtype, tensor.shape) if receives else None)
        try:
            tape.run(gradients)
        except LookupError:
            raise InputError(
                f"The {node.type} op in {node.origin.layer or 'the model'} has no gradient, so the weights before "
                "it cannot be trained. Give it a tf.custom_gradient, or stop the gradient before it."
            ) from None
        found = {p: g for p, tensor in enumerate(inputs) if trained[p] and (g := gradients.take(tensor)) is not None}
    if not found:
        return None
    needed = tf_internals.ancestors(gradient.op for gradient in found.values())
    operands = [*inputs, *outputs]
    read = {
        _viewed(reference.deref(), outputs).ref()
        for reference, tensor in backward.borrowed.items()
        if tensor.op in needed
    }
    saves = tuple(position for position, tensor in enumerate(operands) if tensor.ref() in read)
    sizes = [elements(flat.tensors[tensor].shape) for tensor in (*node.inputs, *node.outputs)]
    kernels = [inner for inner in needed if inner.type not in _FREE and not _is_shape_arithmetic(inner)]
    flops_ratio = len(found) if op.rule.family == "product" else len(kernels)
    linear = node.custom is None or _is_linear(node.custom)
    if read - {tensor.ref() for tensor in operands}:  # it reads values from inside a compound op
        saves = tuple(range(len(operands)))
    return Backward(tuple(found), saves, len(kernels), flops_ratio, _passes(kernels, sizes), linear)


def _viewed(tensor: tf.Tensor, outputs: list[tf.Tensor]) -> tf.Tensor:
    """If `tensor` is a reshape that `Node.apply` made of an operand, return that operand."""
    return tensor.op.inputs[0] if tensor.op.type == "Reshape" and all(tensor is not t for t in outputs) else tensor


def _is_shape_arithmetic(op: tf.Operation) -> bool:
    return all(tensor.dtype.is_integer or tensor.dtype.is_bool for tensor in op.outputs) and all(
        (tensor.shape.num_elements() or 0) <= _SHAPE_ELEMENTS for tensor in op.outputs
    )


def _passes(kernels: list[tf.Operation], sizes: list[int]) -> tuple[float, ...]:
    """Charge each tensor that the kernels touch to an operand of its size, or else to the largest."""
    passes = [0.0] * len(sizes)
    for kernel in kernels:
        for tensor in (*kernel.inputs, *kernel.outputs):
            size = tensor.shape.num_elements() or 0
            if size in sizes:
                passes[sizes.index(size)] += 1
            elif size > _SHAPE_ELEMENTS:
                passes[sizes.index(max(sizes))] += size / max(sizes)
    return tuple(round(count, 1) for count in passes)


def _is_linear(custom: CustomBackward) -> bool:
    """Whether a custom gradient only scales and adds its incoming gradients, and so may run on partial sums."""
    reads = {tensor.ref() for tensor in custom.reads}
    for node in custom.ops:
        varying = [p for p, tensor in enumerate(node.source.inputs) if tensor.ref() not in reads]
        scaled = node.type in ("Mul", "Neg", "Identity", "Cast") and len(varying) == 1
        added = node.type in ("AddV2", "AddN", "Sub") and len(varying) == len(node.source.inputs)
        if not (scaled or added or (node.type == "RealDiv" and varying == [0])):
            return False
    return not any(gradient.ref() in reads for gradient in custom.gradients)
