"""Refuse data that is sharded by host, as Horovod takes it. Only the first host's shard would be trained on.

Hosts may read other batches for good reasons too, such as unseeded shuffles and augmentation. What marks shards is that
the hosts' examples have next to none in common. Augmentation hides that, but leaves each label as frequent as it was.
"""

from __future__ import annotations

import heapq
import math
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import PurePath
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
_BUCKETS = 4096  # in which the checksums of an array's rows are counted
_MOST_DROPPED = 0.1  # of a pass's examples, with a last batch that is left out

Rows: TypeAlias = np.ndarray | tf.Tensor


def _compare_sources(network: Network, data: Any) -> bool:
    """Compare what shows without reading the data: arrays, a dataset's tensors or file names, and its `shard`.

    Return whether the examples are hidden in Python code, so that only the batches can tell.
    """
    is_dataset = isinstance(data, tf.data.Dataset)
    held = keras.tree.flatten(vars(data) if isinstance(data, keras.utils.PyDataset) else data)
    names = np.array([str(value) for value in held if isinstance(value, str | PurePath)])
    if len(names) >= (_length(data) or math.inf) > 1:  # a list of its files, and not just a setting or two
        held.append(names)
    rows = _longest(tf_epochs.tensors_in(data) if is_dataset else held)
    start = list(_checksums(rows[:_KEPT]))
    found = network.gather("look at the data", [tf_epochs.shard_indices(data) if is_dataset else [], start])
    for host, (indices, _) in enumerate(found):
        if indices != found[0][0]:
            raise _sharded(network, host)
    if any(theirs != start for _, theirs in found):
        _refuse_apart(network, network.gather("sample of the data", _sample(_checksums(rows))))
    return tf_epochs.has_generator(data) if is_dataset else len(start) < min(_length(data) or 1, _KEPT)


def _length(data: Any) -> int | None:
    return data.num_batches if isinstance(data, keras.utils.PyDataset) else None


class Examples:
    """Those that this host has read from some data, in batches that differed between the hosts."""

    def __init__(self, data: Any = None) -> None:
        self._data, self._batches, self._next_look = data, 0, _FIRST_LOOK
        self._sample: list[int] = []
        self._at_last_look: list[int] = []
        self._is_in_doubt = True  # until the sources, an equal batch or a whole pass show the same examples
        self._counts: dict[int, np.ndarray] = {}  # for each array of a batch that may show it, by checksum
        self._batch_size = 0
        self._length: int | None = None  # of a pass on the first host, where its end would not show otherwise

    def add_equal(self) -> None:
        """All hosts have read the same batch."""
        self._is_in_doubt = False

    def add(self, network: Network, batch: Any) -> None:
        """A generator shows only its batches. A host that meets no new examples has been through all of its own."""
        if not self._batches:
            own = [_compare_sources(network, self._data), _length(self._data)]
            is_hidden, self._length = network.gather("kind of data", own)[0]
            self._is_in_doubt &= is_hidden
        self._sample = _sample([*self._sample, *_checksums(_longest(keras.tree.flatten(batch)))])
        self._batches += 1
        if self._is_in_doubt:
            self._count(batch)
        if self._batches == self._length:
            self.end_pass(network)
        if self._batches < self._next_look:
            return
        is_whole, self._at_last_look = self._sample == self._at_last_look, self._sample
        self._next_look = math.ceil(self._batches * _GROWTH)
        if (False,) not in network.meet("look for new examples", is_whole):
            _refuse_apart(network, network.gather("sample of the examples", self._sample))

    def _count(self, batch: Any) -> None:
        """Where a dataset draws numbers that Whale leaves unseeded, only class labels are sure to be untouched."""
        for position, rows in enumerate(keras.tree.flatten(batch)):
            if rows is not None and (not self._draws_noise or (rows.dtype.is_integer and rows.shape.rank == 1)):
                buckets = np.fromiter(_checksums(rows), np.int64) % _BUCKETS
                self._counts[position] = self._counts.get(position, 0) + np.bincount(buckets, minlength=_BUCKETS)
                self._batch_size = max(self._batch_size, len(buckets))

    @cached_property
    def _draws_noise(self) -> bool:
        return isinstance(self._data, tf.data.Dataset) and tf_epochs.draws_noise(self._data)

    def end_pass(self, network: Network) -> None:
        """After one pass over Python's data, the hosts must have had the same examples, or at least the same labels."""
        if not (self._is_in_doubt and self._batches):
            return
        self._is_in_doubt = False
        counts = [found.tolist() for found in self._counts.values()]
        (first_sample, first_counts, size), *others = network.gather(
            "whole pass", [self._sample, counts, self._batch_size]
        )
        for host, (sample, theirs, _) in enumerate(others, 1):
            # An array whose rows are all equal, such as weights of 1, says nothing.
            pairs = [pair for pair in zip(first_counts, theirs, strict=False) if np.count_nonzero(np.add(*pair)) > 1]
            if pairs and _are_apart(sample, first_sample) and not any(_are_alike(*pair, size) for pair in pairs):
                raise _sharded(network, host)


def _are_alike(first: list[int], second: list[int], batch_size: int) -> bool:
    """Each host may have left out other examples with its last batch."""
    return bool(np.abs(np.subtract(first, second)).sum() <= 2 * min(batch_size - 1, _MOST_DROPPED * sum(first)))


def _are_apart(first: list[int], second: list[int]) -> bool:
    return len(set(first).intersection(second)) < _LEAST_SHARED * min(len(first), len(second))


def _refuse_apart(network: Network, samples: list[list[int]]) -> None:
    for host, sample in enumerate(samples):
        if _are_apart(sample, samples[0]):
            raise _sharded(network, host)


def _sharded(network: Network, host: int) -> InputError:
    return InputError(
        f"{network.hosts.name(host)} has other examples than the first host, as in a dataset sharded by host, and they "
        "would never be used. Give every host the whole dataset, which Whale splits itself. Give whatever makes or "
        "changes examples at random the same seed on every host."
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
