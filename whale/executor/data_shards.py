"""Refuse data that is sharded by host, as Horovod takes it. Only the first host's shard would be trained on.

Hosts may read other batches for good reasons too, such as unseeded shuffles and augmentation. What marks shards is that
the hosts' examples have next to none in common.
"""

from __future__ import annotations

import heapq
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.executor.devices import HOST_DEVICE
from whale.executor.network import Network
from whale.profiler import tf_epochs

_KEPT = 256  # of a set's checksums, the smallest. Two sets share about as much as these do
_LEAST_SHARED = 0.1
_VALUES_AT_ONCE = 1 << 22
_FIRST_LOOK, _GROWTH = 8, 1.25  # in batches

Rows: TypeAlias = np.ndarray | tf.Tensor


def _compare_sources(network: Network, data: Any) -> None:
    """Compare what shows without reading the data: arrays, a dataset's tensors or file names, and its `shard`."""
    is_dataset = isinstance(data, tf.data.Dataset)
    held = vars(data) if isinstance(data, keras.utils.PyDataset) else data
    rows = _longest(tf_epochs.tensors_in(data) if is_dataset else keras.tree.flatten(held))
    start = list(_checksums(rows[:_KEPT]))
    found = network.gather("look at the data", [tf_epochs.shard_indices(data) if is_dataset else [], start])
    for host, (indices, _) in enumerate(found):
        if indices != found[0][0]:
            raise _sharded(network, host)
    if any(theirs != start for _, theirs in found):
        _refuse_apart(network, network.gather("sample of the data", _sample(_checksums(rows))))


class Examples:
    """Those that this host has read from some data, in batches that differed between the hosts."""

    def __init__(self, data: Any = None) -> None:
        self._data, self._batches, self._next_look = data, 0, _FIRST_LOOK
        self._sample: list[int] = []
        self._at_last_look: list[int] = []

    def add(self, network: Network, batch: Any) -> None:
        """A generator shows only its batches. A host that meets no new examples has been through all of its own."""
        if not self._batches:
            _compare_sources(network, self._data)
        self._sample = _sample([*self._sample, *_checksums(_longest(keras.tree.flatten(batch)))])
        self._batches += 1
        if self._batches < self._next_look:
            return
        is_whole, self._at_last_look = self._sample == self._at_last_look, self._sample
        self._next_look = math.ceil(self._batches * _GROWTH)
        if (False,) not in network.meet("look for new examples", is_whole):
            _refuse_apart(network, network.gather("sample of the examples", self._sample))


def _refuse_apart(network: Network, samples: list[list[int]]) -> None:
    for host, sample in enumerate(samples):
        if len(set(sample).intersection(samples[0])) < _LEAST_SHARED * min(len(sample), len(samples[0])):
            raise _sharded(network, host)


def _sharded(network: Network, host: int) -> InputError:
    return InputError(
        f"{network.hosts.name(host)} has other examples than the first host, as in a dataset sharded by host, and they "
        "would never be used. Give every host the whole dataset, which Whale splits itself. Make any random data from "
        "a seed."
    )


def _longest(values: Iterable[Any]) -> Rows:
    """The array that most likely has a row for each example, and not just a label."""
    arrays = (value for value in values if isinstance(value, np.ndarray | tf.Tensor) and len(value.shape))
    return max(arrays, key=lambda rows: (rows.shape[0], _is_text(rows), math.prod(rows.shape)), default=np.empty(0))


def _is_text(rows: Rows) -> bool:
    return bool(rows.dtype == tf.string if tf.is_tensor(rows) else rows.dtype.kind in "OSU")


def _checksums(rows: Rows) -> Iterator[int]:
    count, is_text = max(1, _VALUES_AT_ONCE // max(1, math.prod(rows.shape[1:]))), _is_text(rows)
    for start in range(0, rows.shape[0], count):
        with tf.device(HOST_DEVICE):
            part = np.asarray(rows[start : start + count])
        for row in part.reshape(len(part), -1):
            yield zlib.crc32(repr(row.tolist()).encode() if is_text else row.tobytes())


def _sample(checksums: Iterable[int]) -> list[int]:
    return heapq.nsmallest(_KEPT, set(checksums))
