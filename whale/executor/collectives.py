"""Collectives as ops of one graph. Within a host they are plain ops, whose failure poisons no later step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from whale.executor.network import host_of, key_of, new_key
from whale.ir.graph import UNKNOWN
from whale.ir.layout import Box, Mesh, Piece, apportion, extent

_REDUCED_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
_RING_BYTES = 1 << 16  # a smaller sum takes less time on one host than round a ring
_CHUNK_BYTES, _CHUNKS_AT_ONCE = 1 << 20, 4

_nccl_names = itertools.count()  # not keys: a host that works alone must not use up those that all hosts count


def all_reduce(tensors: Sequence[tf.Tensor], devices: Sequence[str]) -> list[tf.Tensor]:
    """Give each device the sum. All get the very same bits, so replicas never drift apart."""
    by_host: dict[int | None, list[int]] = {}
    for rank, device in enumerate(devices):
        by_host.setdefault(host_of(device), []).append(rank)
    with tf.name_scope("all_reduce"), tf.compat.v1.get_default_graph().between_segments():
        if "GPU" in devices[0] and tensors[0].dtype.is_floating:
            return _reduce_in_group(tensors, devices)
        leaders = [devices[ranks[0]] for ranks in by_host.values()]
        sums = [_add([tensors[rank] for rank in ranks], devices[ranks[0]]) for ranks in by_host.values()]
        size_bytes = (tensors[0].shape.num_elements() or 0) * tensors[0].dtype.size
        if len(leaders) == 2 and size_bytes > _CHUNKS_AT_ONCE * _CHUNK_BYTES:
            totals = _swap_in_chunks(sums, leaders, -(-size_bytes // _CHUNK_BYTES))
        elif len(leaders) <= 2:  # two terms add up to the same bits in either order
            totals = [_add(sums, leader) for leader in leaders]
        elif size_bytes > _RING_BYTES:
            totals = _reduce_in_group(sums, leaders)
        else:
            totals = [_add(sums, leaders[0])] * len(leaders)
        by_leader = dict(zip(by_host, totals, strict=True))
        return [copy_to(by_leader[host_of(device)], device) for device in devices]


def _add(tensors: Sequence[tf.Tensor], device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.add_n(tensors)


def _swap_in_chunks(tensors: Sequence[tf.Tensor], devices: Sequence[str], count: int) -> list[tf.Tensor]:
    """Two hosts' sums, a few chunks at a time, so that a host copies and adds some while others are on the wire."""
    shape, chunks, sums, totals = tensors[0].shape, [], [list[tf.Tensor]() for _ in devices], []
    sizes = list(apportion(shape.num_elements(), (1,) * count))
    for tensor, device in zip(tensors, devices, strict=True):
        with tf.device(device):
            chunks.append(tf.split(tf.reshape(tensor, [-1]), sizes))
    for pair in zip(*chunks, strict=True):
        sent = []
        for chunk, own, device in zip(pair, sums, devices, strict=True):
            with tf.control_dependencies(own[-_CHUNKS_AT_ONCE : 1 - _CHUNKS_AT_ONCE]):
                sent.append(copy_to(chunk, device))
        for own, device in zip(sums, devices, strict=True):
            own.append(_add(sent, device))
    for own, device in zip(sums, devices, strict=True):
        with tf.device(device):
            totals.append(tf.reshape(tf.concat(own, 0), shape))
    return totals


def _reduce_in_group(tensors: Sequence[tf.Tensor], devices: Sequence[str]) -> list[tf.Tensor]:
    """NCCL between GPUs, and TensorFlow's ring between the CPUs of several hosts."""
    is_one_host = len(set(map(host_of, devices))) == 1
    key, dtype, results = next(_nccl_names) if is_one_host else new_key(), tensors[0].dtype, []
    for tensor, device in zip(tensors, devices, strict=True):
        with tf.device(device):
            sent = tensor if dtype in _REDUCED_DTYPES else tf.cast(tensor, tf.float32)
            if is_one_host:
                total = tf.raw_ops.NcclAllReduce(
                    input=sent, reduction="sum", num_devices=len(devices), shared_name=f"whale_{key}"
                )
            else:
                total = tf.raw_ops.CollectiveReduceV2(
                    input=sent,
                    group_size=len(devices),
                    group_key=key_of(frozenset(devices)),
                    instance_key=key,
                    ordering_token=[],
                    merge_op="Add",
                    final_op="Id",
                    communication_hint="nccl" if "GPU" in device else "ring",
                )
            results.append(tf.cast(total, dtype))
    return results


def group_of(op: tf.Operation) -> object:
    """What the members of one collective have in common, or None for any other op."""
    if op.type == "CollectiveReduceV2":
        return int(tf.get_static_value(op.inputs[3]))
    return op.get_attr("shared_name") if op.type == "NcclAllReduce" else None


def all_reduce_along(
    tensors: Sequence[tf.Tensor], axes: Sequence[int], mesh: Mesh, devices: Sequence[str]
) -> list[tf.Tensor]:
    results = list(tensors)
    for ranks in mesh.groups(axes) if axes else ():
        sums = all_reduce([tensors[rank] for rank in ranks], [devices[rank] for rank in ranks])
        for rank, total in zip(ranks, sums, strict=True):
            results[rank] = total
    return results


def all_reduce_fused(
    values: Sequence[Sequence[tf.Tensor]], axes: Sequence[int], mesh: Mesh, devices: Sequence[str]
) -> list[list[tf.Tensor]]:
    """All-reduce several values in one collective."""
    by_rank, flat, results = list(zip(*values, strict=True)), [], []
    for tensors, device in zip(by_rank, devices, strict=True):
        with tf.device(device):
            flat.append(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0))
    for tensors, total in zip(by_rank, all_reduce_along(flat, axes, mesh, devices), strict=True):
        with tf.device(total.device):
            parts = tf.split(total, [tensor.shape.num_elements() for tensor in tensors])
            results.append([tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])
    return [list(value) for value in zip(*results, strict=True)]


def copy_to(tensor: tf.Tensor, device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.identity(tensor)


def deliver(
    pieces: Sequence[Piece],
    tensors: Sequence[tf.Tensor],
    held: Sequence[Box],
    wanted: Sequence[Box],
    devices: Sequence[str],
) -> list[tf.Tensor]:
    """Cut each piece on its source and put each target's box together. A target without pieces gets zeros."""
    cut: dict[tuple[int, Box], tf.Tensor] = {}
    arrived: list[dict[Box, list[tf.Tensor]]] = [{} for _ in wanted]
    with tf.name_scope("route"), tf.compat.v1.get_default_graph().between_segments():
        for source, target, bounds in pieces:
            if (source, bounds) not in cut:
                with tf.device(tensors[source].device):
                    begin = [start - origin for (start, _), (origin, _) in zip(bounds, held[source], strict=True)]
                    whole = bounds == held[source]
                    cut[source, bounds] = tensors[source] if whole else tf.slice(tensors[source], begin, extent(bounds))
            arrived[target].setdefault(bounds, []).append(cut[source, bounds])
        results = []
        for terms, bounds, device in zip(arrived, wanted, devices, strict=True):
            with tf.device(device):
                sums = {at: tf.add_n(found) if len(found) > 1 else found[0] for at, found in terms.items()}
                whole = _assemble(sums, bounds) if sums else _zeros(bounds, tensors[0])
                results.append(tf.identity(whole))
    return results


def _zeros(bounds: Box, like: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(like) if UNKNOWN in extent(bounds) else tf.zeros(extent(bounds), like.dtype)


def _assemble(pieces: dict[Box, tf.Tensor], bounds: Box) -> tf.Tensor:
    """Concatenate pieces along a dim that they tile. Where they overlap or leave gaps, pad and add them."""
    if list(pieces) == [bounds]:
        return pieces[bounds]
    for dim, (start, stop) in enumerate(bounds):
        spans = sorted({piece[dim] for piece in pieces})
        if len(spans) > 1 and [start, *(span[1] for span in spans)] == [*(span[0] for span in spans), stop]:
            groups = ({at: piece for at, piece in pieces.items() if at[dim] == span} for span in spans)
            inner = ((*bounds[:dim], span, *bounds[dim + 1 :]) for span in spans)
            return tf.concat(list(map(_assemble, groups, inner)), dim)
    padded = [
        tf.pad(piece, [(a[0] - b[0], b[1] - a[1]) for a, b in zip(at, bounds, strict=True)])
        for at, piece in pieces.items()
    ]
    return tf.add_n(padded)
