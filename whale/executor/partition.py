"""Cut this host's part out of a graph over all hosts' devices. Each edge between hosts becomes a send and a receive.

Every host builds the whole graph and finds the same edges in the same order, so their keys agree without a word.
"""

from __future__ import annotations

import graphlib
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from math import prod

import tensorflow as tf

from whale.errors import InputError
from whale.executor.network import Network, host_of, key_of, new_key
from whale.profiler import tf_internals

Key = tuple[Hashable, ...]
Call = Callable[[Mapping[Key, tf.Tensor]], dict[Key, tf.Tensor]]
_Edge = tuple[tf.Operation, int, int]  # an op, its output, and the host that reads it

# TensorFlow broadcasts only some dtypes. Others travel as one of those: bit for bit, or widened.
_PLAIN = (tf.bool, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
_WITHOUT_DATA = ("Const", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_BY_SIZE = {1: tf.int32, 2: tf.float16, 4: tf.int32, 8: tf.int64}


def _host(op: tf.Operation) -> int | None:
    return None if op.type == "Const" else host_of(op.device)


class Partition:
    """`arrivals` moves what earlier stages sent, so that it can run ahead. `call` does the rest."""

    def __init__(
        self,
        network: Network,
        graph: tf.Graph,
        ops: Sequence[tf.Operation],
        inputs: Sequence[tuple[Key, tf.Tensor]],
        outputs: Mapping[Key, tf.Tensor],
        effects: Sequence[tf.Operation],
    ) -> None:
        self._network, self._rank, self._name = network, network.rank, graph.name
        self._keys = {tensor.op: key for key, tensor in inputs}
        self._captured = {inner.op: outer for outer, inner in tf_internals.captures(graph)}
        self._index = {op: index for index, op in enumerate(ops)}
        self._before = {
            op: [t.op for t in op.inputs] + sorted(op.control_inputs, key=self._index.__getitem__) for op in ops
        }
        self._order = list(graphlib.TopologicalSorter(self._before).static_order())
        self._edges = {edge: new_key() for edge in self._find_edges([*(t.op for t in outputs.values()), *effects])}
        self._groups = {edge: key_of(frozenset((_host(edge[0]), edge[2]))) for edge in self._edges}
        self._check_agreement(ops)
        self._depth, self._gate = self._distances()
        self._constant: set[tf.Operation] = set()
        for op in self._order:
            is_derived = op.inputs and not op.op_def.is_stateful and all(t.op in self._constant for t in op.inputs)
            self._constant.update([op] * bool(is_derived or op.type in _WITHOUT_DATA))

        early = self._early_edges()
        sent = [edge for edge in self._edges if _host(edge[0]) == self._rank]
        arriving = {self._arrival(edge): edge[0].outputs[edge[1]] for edge in early if edge[2] == self._rank}
        self.arriving = tuple(arriving)
        leaving = [edge for edge in sent if edge in early]
        self.arrivals = self._build(arriving, [], leaving, ()) if arriving or leaving else None
        own = {key: tensor for key, tensor in outputs.items() if self._is_here(tensor.op)}
        self.call = self._build(own, list(filter(self._is_here, effects)), [e for e in sent if e not in early], early)

    def _is_here(self, op: tf.Operation) -> bool:
        return _host(op) in (None, self._rank)

    def _arrival(self, edge: _Edge) -> Key:
        return "arrived", self._edges[edge]

    def _find_edges(self, roots: Sequence[tf.Operation]) -> list[_Edge]:
        """A control edge between hosts only paced the work, and is dropped."""
        everyone = range(self._network.size)
        pending = [(op, host) for op in roots for host in everyone if _host(op) in (None, host)]
        seen, edges = set(), set()
        while pending:
            op, host = visit = pending.pop()
            if visit in seen:
                continue
            seen.add(visit)
            pending += [(earlier, host) for earlier in self._before[op] if _host(earlier) in (None, host)]
            for tensor in op.inputs:
                if (source := _host(tensor.op)) not in (None, host) and tensor.shape.num_elements() != 0:
                    _check_can_travel(tensor)
                    edges.add((tensor.op, tensor.value_index, host))
                    pending.append((tensor.op, source))
        return sorted(edges, key=lambda edge: (self._index[edge[0]], *edge[1:]))

    def _check_agreement(self, ops: Sequence[tf.Operation]) -> None:
        """Hosts whose graphs differed in any way could pair the wrong tensors, and not notice."""
        digest = hashlib.sha256(repr(list(self._edges.values())).encode())
        for op in ops:
            inputs = [(self._index[tensor.op], tensor.value_index) for tensor in op.inputs]
            digest.update(repr((op.type, _host(op), inputs)).encode())
            digest.update(op.get_attr("value").SerializeToString() if op.type == "Const" else b"")
            digest.update(repr([op.get_attr(a.name) for a in op.op_def.attr if a.name in ("seed", "seed2")]).encode())
        found = self._network.meet("next routine", int.from_bytes(digest.digest()[:7]))
        if other := next((rank for rank, value in enumerate(found) if value != found[0]), None):
            raise InputError(
                f"The model's step on {self._network.hosts.name(other)} differs from that on the first host, in an op "
                "or a constant. Give every host the same code and versions, and seed what the model draws."
            )

    def _distances(self) -> tuple[dict[tf.Operation, int], dict[tf.Operation, int]]:
        """For each op, the most transfers on a path to it, and the position of its last ancestor on this host."""
        depth: dict[tf.Operation, int] = {}
        gate: dict[tf.Operation, int] = {}
        for position, op in enumerate(self._order):
            earlier = self._before[op]
            depth[op] = max((depth[e] + (_host(e) not in (None, _host(op))) for e in earlier), default=0)
            is_own = _host(op) == self._rank and op.type != "Placeholder"
            gate[op] = position if is_own else max((gate[e] for e in earlier), default=-1)
        return depth, gate

    def _early_edges(self) -> set[_Edge]:
        early = {op for op, key in self._keys.items() if key[0] == "sent"}
        for op in self._order:
            earlier = [found for found in self._before[op] if found.type != "Const"]
            if earlier and not op.op_def.is_stateful and all(e in early and _host(e) == _host(op) for e in earlier):
                early.add(op)
        return {edge for edge in self._edges if edge[0] in early}

    def _local_ancestors(self, roots: Iterable[tf.Operation]) -> set[tf.Operation]:
        found: set[tf.Operation] = set()
        pending = list(roots)
        while pending:
            if (op := pending.pop()) not in found and self._is_here(op):
                found.add(op)
                pending += self._before[op]
        return found

    def _build(
        self, outputs: Mapping[Key, tf.Tensor], effects: list[tf.Operation], sent: list[_Edge], arrived: Iterable[_Edge]
    ) -> Call:
        graph = tf_internals.FunctionGraph(f"{self._name}_here")
        needed = self._local_ancestors([*(t.op for t in outputs.values()), *effects, *(edge[0] for edge in sent)])
        made: dict[tf.Operation, tf.Operation] = {}
        inputs: dict[Key, tf.Tensor] = {}
        received: dict[_Edge, tf.Tensor] = {}

        def local(tensor: tf.Tensor) -> tf.Tensor:
            if self._is_here(tensor.op):
                return made[tensor.op].outputs[tensor.value_index]
            if (edge := (tensor.op, tensor.value_index, self._rank)) not in received:
                # A receive takes its memory when it is posted, so it waits until the sender could be ready.
                gate = made.get(self._order[self._gate[tensor.op]]) if self._gate[tensor.op] >= 0 else None
                with tf.device(self._network.device(self._rank)), tf.control_dependencies([gate] if gate else []):
                    if edge in arrived:
                        received[edge] = inputs[self._arrival(edge)] = graph.placeholder(tensor.dtype, tensor.shape)
                    else:
                        received[edge] = self._receive(edge, tensor)
            return received[edge]

        with graph.as_default():
            for op in (op for op in self._order if op in needed):
                made[op] = self._copy(graph, op, list(map(local, op.inputs)), made)
                if op in self._keys:
                    inputs[self._keys[op]] = made[op].outputs[0]
            results = list(map(local, outputs.values()))
            sends = [self._send(edge, made[edge[0]].outputs[edge[1]]) for edge in sent]
        effects = [*(made[op] for op in effects), *sends, *(t.op for e, t in received.items() if e not in arrived)]
        if not results and not effects:
            return lambda _: {}
        function = graph.function(graph.get_operations(), list(inputs.values()), results, effects)
        keys, names = list(inputs), list(outputs)
        return lambda values: dict(zip(names, function([values[key] for key in keys]), strict=True))

    def _copy(
        self, graph: tf.Graph, op: tf.Operation, inputs: list[tf.Tensor], made: Mapping[tf.Operation, tf.Operation]
    ) -> tf.Operation:
        if op.type == "Placeholder" and op in self._captured:
            return graph.capture(self._captured[op]).op
        kind = op.device.partition("/device:")[2] if host_of(op.device) in (None, self._rank) else ""
        attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
        if op.type == "Slice" or (op in self._constant and op.type != "Const"):
            # XLA's passes would fold it, or its size, onto a device named localhost, and then refuse the cluster.
            attrs = {name: value for name, value in attrs.items() if not name.startswith("_Xla")}
        elif "_XlaScope" in attrs:  # a cluster that held both ends of a round trip would wait for itself
            attrs["_XlaScope"] = tf.compat.v1.AttrValue(s=attrs["_XlaScope"].s + b"_%d" % self._depth[op])
        after = [made[earlier] for earlier in op.control_inputs if earlier in made]
        with tf.device(self._network.device(self._rank, kind and f"/device:{kind}")), tf.control_dependencies(after):
            copy = tf_internals.copy_op(op, attrs, inputs, bool(tf_internals.function_names(op)))
        for original, tensor in zip(op.outputs, copy.outputs, strict=True):
            tf_internals.copy_handle_data(original, tensor)
        return copy

    def _pair(self, edge: _Edge) -> dict[str, int]:
        return {"group_size": 2, "group_key": self._groups[edge], "instance_key": self._edges[edge]}

    def _send(self, edge: _Edge, tensor: tf.Tensor) -> tf.Operation:
        with tf.device(self._network.device(self._rank)):
            flat = _as(tf.reshape(tensor, [-1]), _carrier(tensor.dtype))
            return tf.raw_ops.CollectiveBcastSendV2(input=flat, **self._pair(edge)).op

    def _receive(self, edge: _Edge, like: tf.Tensor) -> tf.Tensor:
        if edge not in self._edges:
            return tf.zeros(like.shape, like.dtype)  # it has no elements
        flat = tf.raw_ops.CollectiveBcastRecvV2(shape=[prod(like.shape)], T=_carrier(like.dtype), **self._pair(edge))
        return tf.reshape(_as(flat, like.dtype), like.shape)


def _carrier(dtype: tf.DType) -> tf.DType:
    return dtype if dtype in _PLAIN else _BY_SIZE[dtype.size]


def _as(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return (
        tf.cast(tensor, dtype)
        if tensor.dtype == dtype or tensor.dtype.size != dtype.size
        else tf.bitcast(tensor, dtype)
    )


def _check_can_travel(tensor: tf.Tensor) -> None:
    dtype = tensor.dtype
    if not tensor.shape.is_fully_defined() or not (dtype.is_numeric or dtype.is_bool) or dtype.size > 8:
        raise InputError(
            f"The plan sends the result of a {tensor.op.type} op between hosts, but only numbers of a fixed shape can "
            f"travel, not {dtype.name} of shape {tensor.shape}. Cut the stages elsewhere, or use dp alone."
        )
