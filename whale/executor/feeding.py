"""Give every host the same batches. Each reads the dataset itself, and a batch travels only if their reads differ."""

from __future__ import annotations

import logging
import zlib
from functools import cache
from typing import Any

import keras
import tensorflow as tf

from whale.executor.data_shards import Examples
from whale.executor.devices import HOST_DEVICE
from whale.executor.network import Network, checksum
from whale.profiler.batches import spec_of, tensors_of

_log = logging.getLogger(__name__)
_ENDED = -1


def batch_checksum(batch: Any) -> int:
    sums = [
        (tuple(t.shape), zlib.crc32(_serialized(t)) if t.dtype == tf.string else checksum(t.numpy()))
        for t in tensors_of(batch)
    ]
    return zlib.crc32(repr(sums).encode())


def order_checksum(batch: Any) -> int:
    """Of the first example, which every host has decoded."""
    return batch_checksum([tensor[:1] for tensor in tensors_of(batch)])


def _serialized(tensor: tf.Tensor) -> bytes:
    return bytes(tf.io.serialize_tensor(tensor).numpy())


def same_batch(network: Network, purpose: str, batch: Any, like: Any, examples: Examples) -> Any:
    """Return the first host's batch, or None if it has no more. `like` has the structure and the dtypes.

    A batch that differs is added to `examples`, which refuses data that is sharded by host.
    """
    if network.size == 1:
        return batch
    if batch is not None:
        spec_of(batch)  # refuses what has no checksum
    found = network.meet(purpose, _ENDED if batch is None else batch_checksum(batch))
    if differs := len(set(found)) > 1:
        examples.add(network, batch)
        _say_that_batches_differ()
    if found[0] == (_ENDED,):
        examples.end_pass(network)
        return None
    if not differs:
        examples.add_equal()
        return batch
    tensors = []
    own = keras.tree.flatten(like if batch is None else batch)
    with tf.device(HOST_DEVICE):
        for tensor, spec in zip(own, keras.tree.flatten(like), strict=True):
            sent = _serialized(tensor) if network.rank == 0 and spec is not None else b""
            tensors.append(None if spec is None else tf.io.parse_tensor(network.from_first(purpose, sent), spec.dtype))
    return keras.tree.pack_sequence_as(like, tensors)


@cache
def _say_that_batches_differ() -> None:
    _log.warning(
        "Note: the hosts read different batches, so the first host's are sent to all. Every host must have the whole "
        "dataset, and one whose order is repeatable is faster."
    )
