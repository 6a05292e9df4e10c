"""Turn a traced TensorFlow graph into a flat list of nodes: calls inlined, shapes folded, custom gradients kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import UNKNOWN, Shape, Tensor
from whale.profiler import assertions, conditions, tf_internals
from whale.profiler.ctc import CtcNode
from whale.profiler.nodes import CustomBackward, Node, Origin, tensorflow_shape
from whale.profiler.recurrence import Recurrence
from whale.profiler.tape import is_differentiable

_FOLDED_ELEMENTS = 32  # enough for any shape, axis or padding
_ALIASES = {"Identity", "IdentityN", "EnsureShape", "PreventGradient", "Snapshot", "GuaranteeConst"}
_OF_SHAPE: dict[str, Callable[[Shape], Any]] = {"Shape": list, "ShapeN": list, "Size": prod, "Rank": len}
_CALLS, _CONDITIONS = ("PartitionedCall", "StatefulPartitionedCall"), ("If", "StatelessIf")
_WRITES = (
    *("AssignVariable", "AssignAddVariable", "AssignSubVariable", "ResourceStridedSliceAssign"),
    *("ResourceScatter", "ResourceApply", "ResourceSparseApply"),
)
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove")

Known = dict[Any, int]  # our number for each TensorFlow tensor, by its reference


def is_write(op: tf.Operation) -> bool:
    return bool(op.type.startswith(_WRITES))


class Flattener:
    def __init__(self, loops: Mapping[tf.Operation, Recurrence] | None = None) -> None:
        self._loops = loops or {}
        self.tensors: list[Tensor] = []
        self.constants: dict[int, Any] = {}
        self.nodes: list[Node] = []
        self.trained: set[int] = set()  # tensors that vary with the trainable weights
        self.assertions: dict[int, str] = {}  # for each count of failures, what to say unless it is zero
        self._asserted: set[tuple[object, ...]] = set()
        self._producer: dict[int, Node] = {}
        self._small_constants: dict[tuple[Tensor, bytes], int] = {}
        self._folded: dict[tuple[object, ...], list[int]] = {}

    def new_tensor(self, like: tf.Tensor) -> int:
        dims = [None] if like.shape.rank is None else like.shape.as_list()
        self.tensors.append(Tensor(tuple(UNKNOWN if size is None else size for size in dims), like.dtype.name))
        return len(self.tensors) - 1

    def _constant(self, value: Any, dtype: tf.DType) -> int:
        if dtype != tf.resource:
            value = np.asarray(value, dtype.as_numpy_dtype)
        tensor = Tensor(tuple(value.shape), dtype.name)
        small = dtype not in (tf.resource, tf.string) and value.size <= _FOLDED_ELEMENTS
        number = len(self.tensors)
        if small:
            number = self._small_constants.setdefault((tensor, value.tobytes()), number)
        if number == len(self.tensors):
            self.tensors.append(tensor)
            self.constants[number] = value
        return number

    def add_graph(
        self, graph: tf.Graph, known: Known, outputs: Sequence[tf.Tensor], origin_of: Callable[[int], Origin]
    ) -> list[int]:
        """Add what `outputs` need. `origin_of` takes an op's position in the graph."""
        ops = graph.get_operations()
        for position, op in enumerate(ops):
            if op.type.startswith(_TABLE_WRITES):
                raise InputError(
                    f"{origin_of(position).layer or 'The model'} writes to a lookup table, which Whale cannot keep in "
                    "step on several devices. Fill the table before training, or in the dataset."
                )
            if is_write(op):
                raise InputError(
                    f"{origin_of(position).layer or 'The model'} writes to a plain tf.Variable, which Whale cannot "
                    "keep in step on several devices. Create it with add_weight(trainable=False)."
                )
        needed = tf_internals.ancestors(tensor.op for tensor in outputs)
        for position, op in enumerate(ops):
            if assertions.is_assertion(op) or assertions.is_unused_check(op):
                self._add_assertion(op, known, origin_of(position))
            elif op in needed or op.type == "Placeholder":
                self._add_op(op, known, origin_of(position))
            is_added = op.outputs and op.outputs[0].ref() in known
            if not is_added and not assertions.is_assertion(op) and assertions.holds_assertion(op):
                self._add_for_its_assertions(op, known, origin_of(position))
        return [self._number(tensor, known, Origin("")) for tensor in outputs]

    def _add_assertion(self, op: tf.Operation, known: Known, origin: Origin) -> None:
        condition = self._with_ancestors(op.inputs[0], known, origin)
        has_passed = op.inputs[0].dtype == tf.bool and self.constants.get(condition, False)
        if (op, condition) not in self._asserted and not has_passed:
            self._asserted.add((op, condition))
            failures = self._with_ancestors(assertions.count_of_failures(op), known, origin)
            self.assertions[failures] = (
                f"An assertion in {origin.layer or 'the model'} failed: {assertions.message_of(op)}"
            )

    def _add_for_its_assertions(self, op: tf.Operation, known: Known, origin: Origin) -> None:
        inputs = [self._with_ancestors(tensor, known, origin) for tensor in op.inputs]
        if not self._is_inlined(op, inputs):
            raise InputError(
                f"{origin.layer or 'The model'} has a condition or a loop that holds nothing but assertions, which "
                "Whale would not run. Assert outside it, with the condition as a part of what is asserted."
            )
        if (op, *inputs) not in self._asserted:
            self._asserted.add((op, *inputs))
            self._outputs(op, inputs, origin)

    def _is_inlined(self, op: tf.Operation, inputs: list[int]) -> bool:
        return op.type in _CALLS or (op.type in _CONDITIONS and inputs[0] in self.constants)

    def _with_ancestors(self, tensor: tf.Tensor, known: Known, origin: Origin) -> int:
        needed = tf_internals.ancestors([tensor.op])
        for op in tensor.graph.get_operations():
            if op in needed and not assertions.is_assertion(op):
                self._add_op(op, known, origin)
        return known[tensor.ref()]

    def _number(self, tensor: tf.Tensor, known: Known, origin: Origin) -> int:
        if tensor.ref() not in known:  # only a custom gradient needs it
            self._add_op(tensor.op, known, origin)
        return known[tensor.ref()]

    def _add_op(self, op: tf.Operation, known: Known, origin: Origin) -> None:
        if not op.outputs or op.outputs[0].ref() in known:
            return
        if op.type == "Placeholder":
            for outer, inner in tf_internals.captures(op.graph):
                if inner.op is op and not tf.is_symbolic_tensor(outer):
                    known[inner.ref()] = self._constant(outer, outer.dtype)
            return
        if op in self._loops:
            self._add_loop(op, self._loops[op], known, origin)
            return
        if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
            if not self._add_ctc_loss(op, known, origin):
                self._add_custom_gradient(op, known, origin)
            return
        numbers = self._outputs(op, [self._number(tensor, known, origin) for tensor in op.inputs], origin)
        known.update((tensor.ref(), number) for tensor, number in zip(op.outputs, numbers, strict=False))

    def _outputs(self, op: tf.Operation, inputs: list[int], origin: Origin) -> list[int]:
        shapes = [self.tensors[tensor].shape for tensor in inputs]
        if op.type == "Const":
            return [self._constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
        if op.type in _ALIASES:
            return inputs
        if op.type in _OF_SHAPE and not any(UNKNOWN in shape for shape in shapes):
            return [self._constant(_OF_SHAPE[op.type](shape), op.outputs[0].dtype) for shape in shapes]
        if op.type == "Minimum" and self._clamps_to_a_point(*inputs):
            return inputs[:1]
        if op.type in _CALLS:
            return self._inline(op, "f", inputs, origin)
        if op.type in _CONDITIONS and inputs[0] in self.constants:
            return self._inline(op, "then_branch" if self.constants[inputs[0]] else "else_branch", inputs[1:], origin)
        if op.type in _CONDITIONS and self.trained.isdisjoint(inputs) and conditions.is_selection(op):
            branches = [self._inline(op, attr, inputs[1:], origin) for attr in conditions.BRANCHES]
            choices = zip(conditions.selections(op), *branches, strict=True)
            return [self._outputs(select, [inputs[0], *pair], origin)[0] for select, *pair in choices]
        node = Node(op, op.type, origin, inputs)
        results = self._inferred(node)
        if self._can_fold(node, results):
            key = (op.type, *inputs, *(str(node.attrs[name]) for name in sorted(node.attrs)))
            if key not in self._folded:
                values = tf_internals.evaluate(op, [self.constants[tensor] for tensor in inputs])
                self._folded[key] = [self._constant(v, t.dtype) for v, t in zip(values, results, strict=True)]
            return self._folded[key]
        return self._append(node, results, () if op.type == "StopGradient" else inputs)

    def _clamps_to_a_point(self, limit: int, raised: int) -> bool:
        """Whether this is min(n, max(n, ...)), as TensorFlow states a fixed number of bins."""
        node, like = self._producer.get(raised), self.tensors[limit]
        is_count = "int" in like.dtype and like == self.tensors[raised]
        return is_count and node is not None and node.type == "Maximum" and limit in node.inputs

    def _append(self, node: Node, results: Sequence[tf.Tensor], differentiable: Iterable[int]) -> list[int]:
        node.outputs = [self.new_tensor(tensor) for tensor in results]
        if not self.trained.isdisjoint(differentiable):
            self.trained.update(n for n, t in zip(node.outputs, results, strict=True) if is_differentiable(t.dtype))
        self.nodes.append(node)
        self._producer.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def _inline(self, op: tf.Operation, attr: str, inputs: list[int], origin: Origin) -> list[int]:
        body = tf_internals.function_body(op.graph, op.get_attr(attr).name)
        arguments = [tensor for tensor in body.inputs if tensor.op.type == "Placeholder"]
        known = {tensor.ref(): number for tensor, number in zip(arguments, inputs, strict=True)}
        return self.add_graph(body, known, body.outputs[: len(op.outputs)], lambda _: origin)

    def _inferred(self, node: Node) -> Sequence[tf.Tensor]:
        """Infer the outputs' shapes again where the trace left them open: folding may have told us more."""
        traced: Sequence[tf.Tensor] = node.source.outputs
        opaque = any(self.tensors[tensor].dtype in ("variant", "resource") for tensor in node.inputs)
        if opaque or node.has_functions or all(tensor.shape.is_fully_defined() for tensor in traced):
            return traced
        with tf_internals.FunctionGraph("shapes").as_default() as graph:
            inputs = [
                tf.constant(self.constants[number], self.tensors[number].dtype)
                if number in self.constants
                else graph.placeholder(self.tensors[number].dtype, tensorflow_shape(self.tensors[number].shape))
                for number in node.inputs
            ]
            results = node.copy(inputs)
        for result, original in zip(results, traced, strict=True):
            result.set_shape(original.shape)
        return results

    def _can_fold(self, node: Node, results: Sequence[tf.Tensor]) -> bool:
        if node.source.op_def.is_stateful or node.has_functions or any(t not in self.constants for t in node.inputs):
            return False
        sizes = [tensor.shape.num_elements() for tensor in results]
        plain = all(tensor.dtype not in (tf.variant, tf.resource) for tensor in (*results, *node.source.inputs))
        return plain and all(size is not None and size <= _FOLDED_ELEMENTS for size in sizes)

    def _add_loop(self, op: tf.Operation, recurrence: Recurrence, known: Known, origin: Origin) -> None:
        """`op` marks the loop: it passes on the loop's results, and then its operands."""
        results, operands = list(op.outputs)[: recurrence.results], list(op.inputs)[recurrence.results :]
        inputs = [self._number(tensor, known, origin) for tensor in operands]
        node = Node(op, "Recurrence", origin, inputs, recurrence=recurrence)
        numbers = self._append(node, [*results, results[0]], inputs)
        for number, tensor in zip(numbers, recurrence.outputs, strict=True):
            self.tensors[number] = tensor
        known.update((tensor.ref(), number) for tensor, number in zip(results, numbers, strict=False))

    def _add_ctc_loss(self, op: tf.Operation, known: Known, origin: Origin) -> bool:
        """If `op` ends a CTC loss, let one node stand for its loops. `op` passes on the loss, and then its operands."""
        results = tf_internals.ctc_results(op)
        if results is None:
            return False
        inputs = [self._number(tensor, known, origin) for tensor in list(op.inputs)[1:5]]
        if any(UNKNOWN in self.tensors[tensor].shape for tensor in inputs):
            return False
        scores = self.tensors[inputs[0]]
        losses, gradient = self._append(CtcNode(op, "DenseCTCLoss", origin, inputs), results, inputs)
        self.tensors[losses], self.tensors[gradient] = Tensor(scores.shape[1:2], scores.dtype), scores
        known.update({op.outputs[0].ref(): losses, results[1].ref(): gradient})
        return True

    def _add_custom_gradient(self, op: tf.Operation, known: Known, origin: Origin) -> None:
        """Trace the user's gradient. What does not depend on the incoming gradient joins the forward graph."""
        inputs = [self._number(tensor, known, origin) for tensor in op.inputs]
        known.update((tensor.ref(), number) for tensor, number in zip(op.outputs, inputs, strict=True))
        if self.trained.isdisjoint(inputs):
            return
        with op.graph.as_default():
            incoming = [tf.compat.v1.placeholder(tensor.dtype, tensor.shape) for tensor in op.outputs]
            function = tf_internals.gradient_function(op)
            found = [g if g is None else tf.convert_to_tensor(g) for g in function(op, *incoming)]  # type: ignore[misc]
        used = tf_internals.ancestors(gradient.op for gradient in found if gradient is not None)
        results = [p for p, tensor in enumerate(op.outputs) if tensor.consumers() or incoming[p].op in used]
        results = [position for position in results if found[position] is None] or [0]
        arguments = [p for p, gradient in enumerate(found) if gradient is not None and inputs[p] in self.trained]
        self._refuse_hidden_weights([inputs[p] for p in results], inputs[results[-1] + 1 :], origin)
        gradients: list[tf.Tensor] = [found[position] for position in arguments]
        needed = tf_internals.ancestors(gradient.op for gradient in gradients)
        inside = {incoming[position].op for position in results}
        body = []
        for candidate in op.graph.get_operations()[op.graph.get_operations().index(incoming[0].op) :]:
            if candidate in needed and any(tensor.op in inside for tensor in candidate.inputs):
                inside.add(candidate)
                body.append(Node(candidate, candidate.type, origin))
        wanted = [*(tensor for node in body for tensor in node.source.inputs), *gradients]
        reads = list({tensor.ref(): tensor for tensor in wanted if tensor.op not in inside}.values())
        custom = CustomBackward([incoming[position] for position in results], body, reads, gradients)
        operands = [inputs[position] for position in results + arguments]
        operands += [self._number(tensor, known, origin) for tensor in reads]
        node = Node(op, "CustomGradient", origin, operands, custom=custom)
        outputs = self._append(node, [op.outputs[p] for p in results], [inputs[p] for p in arguments])
        for position, number in zip(results, outputs, strict=True):
            self.tensors[number] = self.tensors[inputs[position]]
            known[op.outputs[position].ref()] = number

    def _refuse_hidden_weights(self, results: list[int], arguments: list[int], origin: Origin) -> None:
        seen, pending = set(arguments), list(results)
        while pending:
            tensor = pending.pop()
            if tensor in self.trained and tensor not in seen:
                if tensor not in self._producer:
                    raise InputError(
                        f"A tf.custom_gradient in {origin.layer or 'the model'} reads a trainable weight that is not "
                        "among its arguments, so that weight's gradient would be lost. Pass it as an argument."
                    )
                seen.add(tensor)
                pending += self._producer[tensor].inputs
