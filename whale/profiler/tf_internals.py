"""TensorFlow's private calls on graphs. An upgrade that moves one breaks this module and its test alone."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, function_def_to_graph, kernels, ops
from tensorflow.python.ops import ctc_ops, handle_data_util, while_v2

_names = itertools.count()
_OF_SHAPE: dict[str, Callable[[list[int], tf.DType], tf.Tensor]] = {
    "Shape": lambda shape, dtype: tf.constant(shape, dtype, [len(shape)]),
    "ZerosLike": tf.zeros,
    "OnesLike": tf.ones,
}


class FunctionGraph(func_graph.FuncGraph):
    """A graph that becomes a function, and that may use the tensors of another: a backward pass, of its forward pass.

    It borrows such a tensor only when it needs the values. A constant is made again, a shape is folded, and the
    result of a `dropped` op is computed again once the `triggers` have arrived, unless it has a `substitute`.

    Under XLA, each op belongs to the segment that was entered last. The executor compiles each segment by itself.
    """

    def __init__(self, name: str, xla: bool = False) -> None:
        super().__init__(f"whale_{name}_{next(_names)}")
        self.created: list[tf.Operation] = []
        self.borrowed: dict[Any, tf.Tensor] = {}  # by the other graph's tensor's reference
        self.dropped: set[tf.Operation] = set()
        self.triggers: Sequence[tf.Tensor] = ()
        self.substitutes: dict[Any, tf.Tensor] = {}  # by the other graph's tensor's reference
        self.segments: dict[tf.Operation, Hashable] = {}
        self.xla = xla
        self._remade: dict[tf.Operation, tf.Operation] = {}
        self._segment: Hashable = None
        self._only: Sequence[tf.Operation] | None = None

    def enter_segment(self, label: Hashable) -> None:
        """None keeps the following ops out of XLA."""
        self._segment = (self.name, label) if self.xla and label is not None else None

    @contextmanager
    def between_segments(self) -> Iterator[None]:
        """Keep the ops inside out of XLA."""
        segment, self._segment = self._segment, None
        try:
            yield
        finally:
            self._segment = segment

    def _remake(self, target: tf.Operation) -> tf.Operation:
        pending = [target]
        while target not in self._remade:
            op = pending[-1]
            missing = [t.op for t in op.inputs if t.op in op.graph.dropped and t.op not in self._remade]
            if missing:
                pending.append(missing[0])
                continue
            near = [tensor for tensor in self.triggers if tensor.device == op.device] or self.triggers
            attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
            with tf.device(op.device), tf.control_dependencies(near):
                self._remade[pending.pop()] = copy_op(op, attrs, op.inputs, bool(function_names(op)))
        return self._remade[target]

    def placeholder(self, dtype: tf.DType | str, shape: Sequence[int | None] | tf.TensorShape) -> tf.Tensor:
        with self.as_default(), tf.control_dependencies(None):
            return tf.compat.v1.placeholder(dtype, shape)

    def capture(self, tensor: tf.Tensor, name: str | None = None, shape: object = None) -> tf.Tensor:
        if not tf.is_symbolic_tensor(tensor) or tensor.graph is self:
            return super().capture(tensor, name, shape)
        if tensor.op.type == "Const":
            return tf.constant(tf.get_static_value(tensor), tensor.dtype)
        if tensor.ref() in self.substitutes:
            return self.substitutes[tensor.ref()]
        if tensor.op in getattr(tensor.graph, "dropped", ()):
            return self._remake(tensor.op).outputs[tensor.value_index]
        if tensor.ref() not in self.borrowed:
            with tf.device(tensor.device):
                self.borrowed[tensor.ref()] = self.placeholder(tensor.dtype, tensor.shape)
            copy_handle_data(tensor, self.borrowed[tensor.ref()])
        return self.borrowed[tensor.ref()]

    def _create_op_internal(
        self, op_type: str, inputs: Sequence[tf.Tensor], dtypes: Sequence[int] | None = None, *args: Any, **kwargs: Any
    ) -> tf.Operation:
        if op_type in _OF_SHAPE or op_type == "ShapeN":
            foreign = all(tf.is_symbolic_tensor(tensor) and tensor.graph is not self for tensor in inputs)
            if foreign and all(t.shape.is_fully_defined() and t.dtype != tf.variant for t in inputs):
                dtype = inputs[0].dtype if "Like" in op_type else tf.as_dtype(kwargs["attrs"]["out_type"].type)
                made = [_OF_SHAPE[op_type.removesuffix("N")](tensor.shape.as_list(), dtype) for tensor in inputs]
                return tf.identity_n(made)[0].op if len(made) > 1 else made[0].op
            if foreign and "Like" not in op_type and all(_shows_shape(tensor) for tensor in inputs):
                dtype = tf.as_dtype(kwargs["attrs"]["out_type"].type)
                return tf.identity_n([_shape_beside(tensor, dtype) for tensor in inputs])[0].op
        op = super()._create_op_internal(op_type, inputs, dtypes, *args, **kwargs)
        self.created.append(op)
        if self._segment is not None:
            self.segments[op] = self._segment
        return op

    def get_operations(self) -> Sequence[tf.Operation]:
        return super().get_operations() if self._only is None else self._only

    def function(
        self,
        operations: Sequence[tf.Operation],
        inputs: Sequence[tf.Tensor],
        outputs: Sequence[tf.Tensor],
        effects: Iterable[tf.Operation],
        compiled: bool = False,
    ) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
        """Make a function of some of the ops, which XLA runs as one if it is `compiled`."""
        used = set(operations)
        captured = [pair for pair in self.captures if pair[1].op in used and pair[1].op.type == "Placeholder"]
        self.inputs = [*inputs, *(inner for _, inner in captured)]
        self.outputs = self.structured_outputs = list(outputs)
        self.control_outputs, self._only = list(effects), operations
        attrs = {"_XlaMustCompile": True, "_noinline": True} if compiled else {}
        function = atomic_function.from_func_graph(f"{self.name}_{next(_names)}", self, attrs)
        if compiled:  # Grappler would make a NoOp of a stateless call that only paces others, and leave it to XLA
            function._call_options = replace(function.call_options, is_stateful=True)
        self._only = None
        handles = [outer for outer, _ in captured]
        return lambda values: function.call_flat(*values, *handles) or ()


def _shows_shape(tensor: tf.Tensor) -> bool:
    return isinstance(tensor.graph, FunctionGraph) and tensor.dtype != tf.variant


def _shape_beside(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A shape that varies is taken in the tensor's own graph, so that only the shape is borrowed."""
    with tensor.graph.as_default(), tf.device(tensor.device):
        return tf.shape(tensor, dtype)


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def tracing_graph(name: str) -> tf.Graph:
    return func_graph.FuncGraph(name)


def captures(graph: tf.Graph) -> Iterable[tuple[tf.Tensor, tf.Tensor]]:
    """The eager tensors that a graph uses, each with the tensor that stands for it."""
    return list(graph.captures)


def ancestors(targets: Iterable[tf.Operation]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    pending = list(targets)
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
            pending += op.control_inputs
    return found


def function_names(op: tf.Operation) -> list[str]:
    attrs = op.node_def.attr.values()
    return [function.name for attr in attrs for function in (attr.func, *attr.list.func) if function.name]


def function_body(graph: tf.Graph, name: str) -> tf.Graph:
    function = graph._get_function(name)
    if hasattr(function, "graph"):
        return function.graph
    with graph.as_default():  # TensorFlow 1's kind of function keeps only its definition
        return function_def_to_graph.function_def_to_graph(function.cached_definition)


def copy_op(op: tf.Operation, attrs: dict[str, Any], inputs: Sequence[tf.Tensor], has_functions: bool) -> tf.Operation:
    """Make an op like `op`, on other inputs, in the default graph."""
    graph = tf.compat.v1.get_default_graph()
    for name in function_names(op) if has_functions else ():
        graph._add_function_recursive(op.graph._get_function(name))
    copy = graph._create_op_internal(op.type, list(inputs), None, attrs=attrs, op_def=op.op_def)
    if has_functions:
        for original, tensor in zip(op.outputs, copy.outputs, strict=False):
            copy_handle_data(original, tensor)
            tensor.set_shape(original.shape)
        _own_loop_bodies(copy)
    return copy


def _own_loop_bodies(op: tf.Operation) -> None:
    """A loop's gradient rewrites its functions under names made from theirs, so each copy needs its own names."""
    # A loop of TensorFlow 1's kind has no shapes, and no gradient.
    is_differentiable = op.type in ("While", "StatelessWhile") and op.get_attr("output_shapes")
    for attr in ("cond", "body") if is_differentiable else ():
        body = while_v2._get_graph(op, attr, f"_{attr}_graph")
        body.name = f"{body.name}_{next(_names)}"
        setattr(op, f"_{attr}_graph", body)
        for inner in body.get_operations():
            _own_loop_bodies(inner)


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    handle_data_util.copy_handle_data(source, target)


def gradient_function(op: tf.Operation) -> Callable[..., Any] | None:
    """The op's gradient, or None for an op such as `Round` that has none. Raises `LookupError` when it is missing."""
    found: Callable[..., Any] | None = ops.get_gradient_function(op)
    return found


def ctc_results(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor] | None:
    """If a custom gradient is that of `tf.nn.ctc_loss` on dense labels, the losses and their gradient."""
    found: Any = gradient_function(op)
    for name in ("tape_grad_fn", "grad_fn"):
        found = _closure(found).get(name)
    is_ctc = getattr(found, "__module__", None) == ctc_ops.__name__
    return _closure(found).get("result") if is_ctc else None


def _closure(function: object) -> Mapping[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def ctc_loss_and_gradient(*inputs: tf.Tensor) -> list[tf.Tensor]:
    """Takes the scores by time step, the labels, and the lengths of the labels and of the scores."""
    return list(ctc_ops.ctc_loss_and_grad(*inputs))


def evaluate(op: tf.Operation, inputs: Sequence[Any]) -> list[Any]:
    """Run a stateless op on NumPy values."""
    attrs: list[Any] = []
    for attr in op.op_def.attr:
        value = op.get_attr(attr.name)
        attrs += [attr.name, value.as_datatype_enum if isinstance(value, tf.DType) else value]
    with context.eager_mode(), tf.device("CPU:0"):
        values = [tf.constant(value, tensor.dtype) for value, tensor in zip(inputs, op.inputs, strict=True)]
        results = execute.execute(op.type.encode(), len(op.outputs), values, tuple(attrs), context.context())
        return [result.numpy() for result in results]


def has_kernel(op: tf.Operation, device_type: str) -> bool:
    """Whether TensorFlow's registry has a kernel for the op, with its dtypes, on a kind of device."""
    attrs = op.node_def.attr
    return any(
        all({attrs[name].type, *attrs[name].list.type} - {0} <= allowed for name, allowed in limits.items())
        for limits in _kernels(op.type, device_type)
    )


@cache
def _kernels(op_type: str, device_type: str) -> list[dict[str, set[int]]]:
    """For each kernel, the dtypes that it allows for each attribute. XLA's devices have no default kernels."""
    kinds = (device_type,) if device_type.startswith("XLA") else (device_type, "DEFAULT")
    return [
        {limit.name: set(limit.allowed_values.list.type) for limit in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type in kinds
    ]
