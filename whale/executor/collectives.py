"""Collectives among the devices of one process, as ops of one graph: a failure leaves nothing to poison later steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from whale.ir.graph import UNKNOWN
from whale.ir.layout import Box, Mesh, Piece, extent

_NCCL_DTYPES = (tf.float16, tf.float32, tf.float64)
_nccl_keys = itertools.count()


def all_reduce(tensors: Sequence[tf.Tensor], devices: Sequence[str]) -> list[tf.Tensor]:
    """Give each device the sum. All get the very same bits, so replicas never drift apart."""
    with tf.name_scope("all_reduce"), tf.compat.v1.get_default_graph().between_segments():
        if "GPU" in devices[0] and tensors[0].dtype.is_floating:
            return _nccl_all_reduce(tensors, devices)
        with tf.device(devices[0]):
            total = tf.add_n(tensors)
        return [copy_to(total, device) for device in devices]


def _nccl_all_reduce(tensors: Sequence[tf.Tensor], devices: Sequence[str]) -> list[tf.Tensor]:
    key, dtype = f"whale_{next(_nccl_keys)}", tensors[0].dtype
    results = []
    for tensor, device in zip(tensors, devices, strict=True):
        with tf.device(device):
            sent = tensor if dtype in _NCCL_DTYPES else tf.cast(tensor, tf.float32)
            total = tf.raw_ops.NcclAllReduce(input=sent, reduction="sum", num_devices=len(devices), shared_name=key)
            results.append(tf.cast(total, dtype))
    return results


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
