"""A recurrent layer's loop as one op. It keeps the graph of one step, and so can be made again for any of its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import tensorflow as tf

from whale.ir.graph import Op, Tensor
from whale.ir.loops import StepGraph
from whale.profiler.keras_rnn import LoopSettings
from whale.profiler.nodes import Capture, Node
from whale.profiler.tape import Tape

RunOp = Callable[[int, list[tf.Tensor]], list[tf.Tensor]]  # makes one op of the step, given its index and inputs


@dataclass(frozen=True)
class Recurrence:
    """The op takes the sequences, the first states, all else that the cell reads, and then any mask.

    It gives the last output, all outputs, the last states, and a stand-in for what the loop keeps for its gradient.
    The step takes the same but for the mask. It gives its output, the next states, and what cuDNN would need.
    """

    step: Capture
    steps: int
    states: int
    settings: LoopSettings
    _compiled: dict[int, _Compiled] = field(default_factory=dict, compare=False)  # by number of rows

    @cached_property
    def graph(self) -> StepGraph:
        return StepGraph(self.step.graph, self.steps, self.states)

    @property
    def results(self) -> int:
        return 2 + self.states

    @property
    def outputs(self) -> list[Tensor]:
        output, *states = (self.step.graph.tensors[tensor] for tensor in self.step.graph.outputs[: 1 + self.states])
        length = self.steps if self.settings.return_sequences else 1
        return [output, replace(output, shape=(output.shape[0], length, *output.shape[1:])), *states, self.graph.kept]

    def describe(self, ranks: Sequence[int]) -> Op:
        op = self.graph.describe(ranks)
        assert op.loop is not None
        return replace(op, loop=replace(op.loop, cudnn=self.settings.cudnn is not None))

    def apply(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self.emit(inputs, tf.constant(0, tf.int64), self.run_whole)

    def run_whole(self, index: int, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        node = self.step.nodes[index]
        return with_custom_gradient(node, inputs) if node.custom else node.apply(inputs, Tape())

    def emit(self, inputs: Sequence[tf.Tensor], first_row: tf.Tensor, run: RunOp) -> list[tf.Tensor]:
        """Make the kernels that stock Keras would on this device, for the rows that `inputs` hold."""
        graph, rows = tf.compat.v1.get_default_graph(), inputs[0].shape[0]
        here = tf.constant(0).op  # shows where new ops go, and whether XLA compiles them
        with graph.between_segments():
            if self.settings.cudnn and "GPU" in here.device.upper():
                made = self._cudnn(run, first_row, *inputs)
            elif here in graph.segments and self.graph.suits_xla:
                made = self._compiled.setdefault(rows, _Compiled(partial(self._loop, run)))([first_row, *inputs])
            else:
                made = self._loop(run, first_row, *inputs)
        return [*made, tf.zeros((rows, *self.graph.kept.shape[1:]), self.graph.kept.dtype)]

    def _parts(self, inputs: Sequence[tf.Tensor]) -> tuple[Sequence[tf.Tensor], Sequence[tf.Tensor], tf.Tensor | None]:
        """The states, what else the cell reads, and the mask."""
        count = len(self.step.graph.inputs)
        mask = inputs[count] if len(inputs) > count else None
        return inputs[1 : 1 + self.states], inputs[1 + self.states : count], mask

    def _loop(self, run: RunOp, first_row: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        first_states, read, mask = self._parts(inputs)

        def step(step_input: tf.Tensor, states: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            wanted = self.step.graph.outputs[: 1 + self.states]
            output, *new_states = self._evaluate(wanted, [step_input, *states, *read], first_row, run)
            return output, new_states

        return self.settings.run_loop(step, inputs[0], first_states, mask)

    def _cudnn(self, run: RunOp, first_row: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        graph, (states, read, mask) = tf.compat.v1.get_default_graph(), self._parts(inputs)
        wanted = self.step.graph.outputs[1 + self.states :]
        operands = self._evaluate(wanted, [inputs[0], *states, *read], first_row, run)
        first = len(graph.created)
        made = self.settings.run_cudnn(operands, inputs[0], states, mask)
        # cuDNN would take any mask for padding at the end, so Keras's check of that must run.
        with tf.control_dependencies([op for op in graph.created[first:] if op.type == "Assert"]):
            return [tf.identity(tensor) for tensor in made]

    def _evaluate(
        self, wanted: Sequence[int], inputs: Sequence[tf.Tensor], first_row: tf.Tensor, run: RunOp
    ) -> list[tf.Tensor]:
        """Make the ops of the step that `wanted` needs."""
        graph, rows = self.step.graph, inputs[0].shape[0]
        values = dict(zip(graph.inputs, inputs, strict=True))

        def value(tensor: int) -> tf.Tensor:
            return values[tensor] if tensor in values else self.step.constant(tensor)

        def own_rows(tensor: int) -> tf.Tensor:
            dim = (self.graph.row_dims or {}).get(tensor)
            if dim is None or tensor in self.graph.sliced or rows == self.graph.rows:
                return value(tensor)
            each = graph.tensors[tensor].shape[dim] // self.graph.rows
            return tf.gather(value(tensor), first_row * each + tf.range(rows * each, dtype=tf.int64), axis=dim)

        for index in sorted(graph.upstream(wanted)):
            op = graph.ops[index]
            make, read = (run, own_rows) if op.outputs[0] in self.graph.sliced else (self.run_whole, value)
            values.update(zip(op.outputs, make(index, list(map(read, op.inputs))), strict=True))
        return list(map(own_rows, wanted))


def with_custom_gradient(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Make the node a `tf.custom_gradient` again, since TensorFlow, not our tape, differentiates inside a loop."""
    custom = node.custom
    assert custom is not None
    count, last = len(custom.incoming), len(custom.incoming) + len(custom.gradients)

    def forward(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        outputs = [tf.stop_gradient(tensor) for tensor in inputs[:count]]
        return outputs, lambda *incoming: custom.apply(incoming, inputs[last:])

    return list(tf.custom_gradient(forward)(*inputs[count:last]))


class _Compiled:
    """A loop under XLA. What it keeps for its gradient cannot leave XLA, so the backward pass runs it again."""

    def __init__(self, loop: Callable[..., list[tf.Tensor]]) -> None:
        def gradients(inputs: Sequence[tf.Tensor], incoming: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            outputs, seeds = _floats(loop(*inputs)), _floats(incoming)
            found = tf.gradients(outputs, _floats(inputs), seeds, unconnected_gradients="zero")
            return [tf.convert_to_tensor(gradient) for gradient in found]

        self._forward = tf.function(lambda inputs: loop(*inputs), jit_compile=True, autograph=False)
        self._backward = tf.function(gradients, jit_compile=True, autograph=False)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def forward(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
            return self._forward(inputs), lambda *incoming: self._backward(inputs, incoming)

        return list(tf.custom_gradient(forward)(*_floats(inputs)))


def _floats(tensors: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype.is_floating]
