"""Make one TensorFlow function of one or more routines, in which each GPU issues its collectives in one order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from whale.executor import segments
from whale.executor.network import Network
from whale.executor.routine import Key, Routine
from whale.profiler import cpu_products, tf_internals

Values = dict[Key, tf.Tensor]
Function = Callable[[Mapping[Key, tf.Tensor]], Values]


def link(routines: Sequence[Routine], network: Network, compiler: segments.Compiler) -> Function:
    """The function gives the last routine's outputs. Earlier ones feed later ones, as the first micro-batch."""
    wiring = _Wiring(routines)
    return _Copier(wiring, network, compiler).function(routines[-1].graph.name)


class _Wiring:
    """What each op of some routines reads and waits for, once they are joined."""

    def __init__(self, routines: Sequence[Routine]) -> None:
        self.keys: dict[tf.Operation, Key] = {}  # of the inputs that remain
        self.captured = {inner.op: outer for found in routines for outer, inner in tf_internals.captures(found.graph)}
        self._fed: dict[tf.Operation, tf.Tensor] = {}
        self._after: dict[tf.Operation, list[tf.Operation]] = defaultdict(list)
        self._feed(routines)
        self._chain_collectives(routines)
        self._order_variables(routines)
        self.outputs = {key: self._source(tensor) for key, tensor in routines[-1].outputs.items()}
        self.effects = [op for routine in routines for op in routine.effects]
        # Constants, and what a segment derives from them alone, are made again wherever they are needed.
        self.constants: set[tf.Operation] = set()
        self.before: dict[tf.Operation, list[tf.Operation]] = {}
        for op in self._in_order(op for routine in routines for op in routine.ops if op not in self._fed):
            inputs = self.inputs(op)
            is_derived = bool(inputs) and all(tensor.op in self.constants for tensor in inputs)
            if op.type == "Const" or (is_derived and segments.can_compile(op)):
                self.constants.add(op)
            earlier = (self.before[e] if e in self.constants else [e] for e in self._awaited(op))
            self.before[op] = list(dict.fromkeys(found for ops in earlier for found in ops))

    def inputs(self, op: tf.Operation) -> list[tf.Tensor]:
        return list(map(self._source, op.inputs))

    def _source(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._fed.get(tensor.op, tensor)

    def _awaited(self, op: tf.Operation) -> list[tf.Operation]:
        awaited = (*(tensor.op for tensor in op.inputs), *op.control_inputs, *self._after.get(op, ()))
        return [self._fed[earlier].op if earlier in self._fed else earlier for earlier in awaited]

    def _feed(self, routines: Sequence[Routine]) -> None:
        made: Values = {}
        for routine in routines:
            for key, tensor in routine.inputs:
                if key in made:
                    self._fed[tensor.op] = made[key]
                else:
                    self.keys[tensor.op] = key
            for key, tensor in routine.outputs.items():
                made[key] = made[0, *key] = self._source(tensor)

    def _chain_collectives(self, routines: Sequence[Routine]) -> None:
        """NCCL pairs the members' calls by their order alone, and TensorFlow starts whichever is ready."""
        previous: dict[str, tf.Operation] = {}
        for op, call in (found for routine in routines for found in routine.calls.items()):
            if call.group.on_gpus:
                if op.device in previous:
                    self._after[op].append(previous[op.device])
                previous[op.device] = op

    def _order_variables(self, routines: Sequence[Routine]) -> None:
        """A variable is assigned after earlier routines have used it, and read after they have assigned it.

        It is also assigned after the loss is known, so that a forward pass which fails changes nothing.
        """
        uses: dict[int, list[tf.Operation]] = defaultdict(list)
        losses: list[tf.Operation] = []
        for routine in routines:
            found = [
                (id(self.captured[tensor.op]), op)
                for op in routine.ops
                if op.op_def.is_stateful
                for tensor in map(self._source, op.inputs)
                if tensor.op in self.captured
            ]
            for handle, op in found:
                self._after[op] += [earlier for earlier in uses[handle] if _assigns(op) or _assigns(earlier)]
                if _assigns(op):
                    self._after[op] += [loss for loss in losses if loss.device == op.device] or losses
            for handle, op in found:
                uses[handle].append(op)
            losses += [tensor.op for key, tensor in routine.outputs.items() if key[0] == "loss"]

    def _in_order(self, ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        """Keep the order, but for ops that must wait for later ones."""
        done: dict[tf.Operation, None] = {}
        entered: set[tf.Operation] = set()
        pending = list(ops)[::-1]
        while pending:
            op = pending[-1]
            missing = [] if op in done else [earlier for earlier in self._awaited(op) if earlier not in done]
            if not missing:
                done[pending.pop()] = None
                continue
            assert op not in entered, f"{op.name} waits for itself"
            entered.add(op)
            pending += reversed(missing)
        return list(done)


def _assigns(op: tf.Operation) -> bool:
    return bool(op.type.startswith("Assign"))


class _Copier:
    """Copies the ops into a new graph, with a call in place of each segment."""

    def __init__(self, wiring: _Wiring, network: Network, compiler: segments.Compiler) -> None:
        self._wiring, self._network, self._compiler = wiring, network, compiler
        self._ops: dict[tf.Operation, tf.Operation] = {}
        self._tensors: dict[Any, tf.Tensor] = {}
        self._inputs: Values = {}

    def function(self, name: str) -> Function:
        wiring, graph = self._wiring, tf_internals.FunctionGraph(name)
        ops = [op for op in wiring.before if op not in wiring.constants]
        parts = segments.find_segments(ops, wiring.before)
        part_of = {op: number for number, part in enumerate(parts) for op in part}
        read = (t for op in ops for t in wiring.inputs(op) if part_of.get(t.op) != part_of[op])
        leaving = {tensor.ref() for tensor in (*read, *wiring.outputs.values())}
        with graph.as_default():
            for part in parts:
                if segments.is_worth_compiling(part):
                    self._call(part, [tensor for op in part for tensor in op.outputs if tensor.ref() in leaving])
                else:
                    for op in part:
                        self._copy(op)
            results = []
            for tensor in wiring.outputs.values():  # an output stays on the device of the op that makes it
                with tf.device(self._device(tensor.op)):
                    results.append(tf.identity(self._tensor(tensor)))
        effects = [self._ops[op] for op in wiring.effects]
        if not results and not effects:
            return lambda _: {}
        function = graph.function(graph.get_operations(), list(self._inputs.values()), results, dict.fromkeys(effects))
        keys, names = list(self._inputs), list(wiring.outputs)
        return lambda values: dict(zip(names, function([values[key] for key in keys]), strict=True))

    def _device(self, op: tf.Operation) -> str:
        kind = op.device.partition("/device:")[2]
        return self._network.device(self._network.rank, kind and f"/device:{kind}")

    def _tensor(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.ref() not in self._tensors:  # a constant's first use outside the segments
            self._copy(tensor.op)
        return self._tensors[tensor.ref()]

    def _controls(self, ops: Sequence[tf.Operation], inputs: Sequence[tf.Tensor]) -> list[tf.Operation]:
        skipped = {*ops, *(tensor.op for tensor in inputs)}
        awaited = (earlier for op in ops if op not in self._wiring.constants for earlier in self._wiring.before[op])
        return list(dict.fromkeys(self._ops[earlier] for earlier in awaited if earlier not in skipped))

    def _copy(self, op: tf.Operation) -> None:
        wiring, graph = self._wiring, tf.compat.v1.get_default_graph()
        originals = wiring.inputs(op)
        inputs = list(map(self._tensor, originals))
        if op in wiring.captured and op.type == "Placeholder":
            copy = graph.capture(wiring.captured[op]).op
        elif op in wiring.keys and wiring.keys[op] in self._inputs:
            copy = self._inputs[wiring.keys[op]].op
        elif product := cpu_products.slow_product(op, op.device):
            with tf.device(self._device(op)), tf.control_dependencies(self._controls([op], originals)):
                copy = cpu_products.multiply(product, inputs).op
        else:
            with tf.device(self._device(op)):
                copy = tf_internals.copy_op(op, segments.attrs_of(op), inputs, bool(tf_internals.function_names(op)))
            for earlier in self._controls([op], originals):
                tf_internals.run_after(copy, earlier)
        if op in wiring.keys:
            self._inputs[wiring.keys[op]] = copy.outputs[0]
        self._ops[op] = copy
        for original, tensor in zip(op.outputs, copy.outputs, strict=True):
            self._tensors[original.ref()] = tensor
            if tensor.dtype in (tf.variant, tf.resource):
                tf_internals.copy_handle_data(original, tensor)

    def _call(self, part: Sequence[tf.Operation], results: list[tf.Tensor]) -> None:
        inside: dict[tf.Operation, None] = {}
        arguments: dict[Any, tf.Tensor] = {}

        def include(op: tf.Operation) -> None:
            for tensor in self._wiring.inputs(op):
                if tensor.op in self._wiring.constants and tensor.op not in inside:
                    include(tensor.op)
                elif tensor.op not in inside:
                    arguments[tensor.ref()] = tensor
            inside[op] = None

        for op in part:
            include(op)
        originals = list(arguments.values())
        results = results or list(part[-1].outputs)  # it only paces other ops
        function = self._compiler.function(list(inside), self._wiring.inputs, originals, results)
        with tf.device(self._device(part[0])):
            made = function(list(map(self._tensor, originals)))
        for earlier in self._controls(part, originals):
            tf_internals.run_after(made[0].op, earlier)
        self._ops.update(dict.fromkeys(part, made[0].op))
        for original, tensor in zip(results, made, strict=True):
            tensor.set_shape(original.shape)
            self._tensors[original.ref()] = tensor
