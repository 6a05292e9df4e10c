"""Each kind of collective, for this host's members of a group.

GPUs use NCCL. The CPU devices of one host use plain ops, because a collective's failure there would poison every
later step. Lists of shards are tensors whose first dim follows the group's members.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.executor.groups import ALL_TO_ALL, GATHER, Group, Tensors, step_graph
from whale.ir.layout import apportion
from whale.ir.wire import wire_dtype

_WHOLE_BYTES = 1 << 22  # two hosts swap a smaller sum whole
_CHUNK_BYTES, _CHUNKS_AT_ONCE = 1 << 20, 4
_SUM = {"merge_op": "Add", "final_op": "Id"}


def copy_to(tensor: tf.Tensor, device: str) -> tf.Tensor:
    with tf.device(device):
        return tf.identity(tensor)


def each(action: Callable[[tf.Tensor], tf.Tensor], tensors: Mapping[int, tf.Tensor]) -> Tensors:
    """Do the same to each tensor, on its own device."""
    results = {}
    for key, tensor in tensors.items():
        with tf.device(tensor.device):
            results[key] = action(tensor)
    return results


def all_reduce(group: Group, tensors: Tensors) -> Tensors:
    """Give each member the sum. All get the very same bits, so replicas never drift apart."""
    like = next(iter(tensors.values()))
    with tf.name_scope("all_reduce"):
        if group.on_gpus and not _is_direct(group, like):
            return _on_wire(lambda sent: group.issue("CollectiveReduceV2", sent, **_SUM), tensors, summed=True)
        total = _on_leader(tf.add_n, group, tensors)
        if len(group.hosts) > 1 and not _is_direct(group, like):
            (position,) = group.leaders.own
            total = _between_cpu_hosts(group.leaders, {position: total})[position]
        return _copies(total, group)


def _between_cpu_hosts(leaders: Group, tensors: Tensors) -> Tensors:
    if leaders.size > 2:
        return _on_wire(lambda sent: leaders.issue("CollectiveReduceV2", sent, **_SUM), tensors, summed=True)
    return _on_wire(lambda sent: _swap_and_add(leaders, sent), tensors, summed=True)


def _swap_and_add(pair: Group, tensors: Tensors) -> Tensors:
    """Two terms add up to the same bits in either order.

    A large one goes a few chunks at a time, so that a host copies and adds some while others are on the wire.
    """
    ((own, tensor),) = tensors.items()
    size_bytes, sums = tensor.shape.num_elements() * tensor.dtype.size, list[tf.Tensor]()
    count = -(-size_bytes // _CHUNK_BYTES) if size_bytes > _WHOLE_BYTES else 1
    with tf.device(pair.own[own]), step_graph().between_segments():
        for chunk in tf.split(tf.reshape(tensor, [-1]), list(apportion(tensor.shape.num_elements(), (1,) * count))):
            # A receive takes its memory when it is posted, so it waits for this host's own chunk.
            with tf.control_dependencies([chunk, *sums[-_CHUNKS_AT_ONCE : 1 - _CHUNKS_AT_ONCE]]):
                terms = [pair.broadcast(root, chunk, tf.TensorSpec.from_tensor(chunk))[own] for root in range(2)]
            sums.append(chunk + terms[1 - own])
        return {own: tf.reshape(tf.concat(sums, 0), tensor.shape)}


def all_gather(group: Group, tensors: Tensors) -> Tensors:
    """Give each member the list of all members' tensors, which have one shape."""
    with tf.name_scope("all_gather"):
        if _is_direct(group, next(iter(tensors.values()))):
            return _copies(_on_leader(tf.stack, group, tensors), group)
        sent = each(lambda tensor: tensor[None], tensors)
        return _by_position(_on_wire(lambda found: group.issue(GATHER, found), sent), group.positions(GATHER))


def reduce_scatter(group: Group, lists: Tensors) -> Tensors:
    """Give each member the sum of its entries in all members' lists."""
    with tf.name_scope("reduce_scatter"):
        if _is_direct(group, next(iter(lists.values()))):
            return _dealt(_on_leader(tf.add_n, group, lists), group)
        if not group.on_gpus:  # TensorFlow has this collective only for GPUs
            return each(lambda terms: tf.reduce_sum(terms, 0), all_to_all(group, lists))
        ranked = _reordered(lists, group.positions(GATHER))
        sums = _on_wire(lambda sent: group.issue("CollectiveReduceScatterV2", sent, **_SUM), ranked, summed=True)
        return each(lambda total: tf.squeeze(total, 0), sums)


def all_to_all(group: Group, lists: Tensors) -> Tensors:
    """Give each member the list of its entries in all members' lists."""
    with tf.name_scope("all_to_all"):
        if _is_direct(group, next(iter(lists.values()))):
            return _dealt(_on_leader(lambda found: tf.stack(found, 1), group, lists), group)
        if group.on_gpus and len(group.hosts) > 1:  # TensorFlow would swap only among each host's own GPUs
            picked = {}
            for position, table in all_gather(group, lists).items():
                with tf.device(table.device):
                    picked[position] = table[:, position]
            return picked
        order = group.positions(ALL_TO_ALL)
        return _by_position(_on_wire(lambda sent: group.issue(ALL_TO_ALL, sent), _reordered(lists, order)), order)


def broadcast(
    group: Group, root: int, tensor: tf.Tensor | None, like: tf.TensorSpec, place: Sequence[int] = ()
) -> Tensors:
    """Give each member the root's tensor, which is None on the other hosts. In a group of two, this is a send."""
    if _is_direct(group, like):
        if tensor is not None:
            return _copies(tensor, group)
        with tf.device(next(iter(group.own.values()))):
            return _copies(tf.zeros(like.shape, like.dtype), group)
    carrier = tf.TensorSpec([like.shape.num_elements()], _carrier(like.dtype, summed=False))
    sent = None
    if tensor is not None:
        with tf.device(group.devices[root]):
            sent = _as(tf.reshape(tensor, [-1]), carrier.dtype)
    arrived = group.broadcast(root, sent, carrier, place)
    return each(lambda flat: tf.reshape(_as(flat, like.dtype), like.shape), arrived)


def _is_direct(group: Group, like: tf.Tensor | tf.TensorSpec) -> bool:
    """Whether plain ops on this host do the work."""
    dtype = like.dtype
    is_numeric = dtype.is_floating or dtype.is_integer or dtype.is_bool
    can_travel = like.shape.is_fully_defined() and is_numeric
    if len(group.hosts) > 1 and not can_travel:
        raise InputError(
            f"The plan sends a tensor between hosts, but only real numbers of a fixed shape can travel, not "
            f"{dtype.name} of shape {like.shape}. Cut the stages elsewhere, or give that tensor a fixed shape."
        )
    if len(group.hosts) > 1:
        return like.shape.num_elements() == 0
    return not (group.on_gpus and group.size > 1 and can_travel and like.shape.num_elements())


def _on_leader(combine: Callable[[list[tf.Tensor]], tf.Tensor], group: Group, tensors: Tensors) -> tf.Tensor:
    with tf.device(next(iter(group.own.values()))), step_graph().between_segments():
        return combine([tensors[position] for position in group.own])


def _copies(tensor: tf.Tensor, group: Group) -> Tensors:
    with step_graph().between_segments():
        return {position: copy_to(tensor, device) for position, device in group.own.items()}


def _dealt(entries: tf.Tensor, group: Group) -> Tensors:
    with tf.device(entries.device), step_graph().between_segments():
        return {position: copy_to(entries[position], device) for position, device in group.own.items()}


def _by_position(lists: Tensors, positions: list[int]) -> Tensors:
    return _reordered(lists, np.argsort(positions).tolist())


def _reordered(lists: Tensors, order: list[int]) -> Tensors:
    return lists if order == sorted(order) else each(lambda found: tf.gather(found, order), lists)


def _on_wire(exchange: Callable[[Tensors], Tensors], tensors: Tensors, *, summed: bool = False) -> Tensors:
    """Exchange tensors in a dtype that TensorFlow's collectives take."""
    dtype, convert = next(iter(tensors.values())).dtype, tf.cast if summed else _as
    arrived = exchange(each(lambda tensor: convert(tensor, _carrier(dtype, summed)), tensors))
    return each(lambda tensor: convert(tensor, dtype), arrived)


def _carrier(dtype: tf.DType, summed: bool) -> tf.DType:
    return tf.as_dtype(wire_dtype(dtype.name, dtype.size, summed=summed))


def _as(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if tensor.dtype == dtype or tensor.dtype.size != dtype.size:
        return tf.cast(tensor, dtype)
    with step_graph().between_segments():  # XLA need not keep the bits of what looks like a NaN
        return tf.bitcast(tensor, dtype)
