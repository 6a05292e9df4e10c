"""Measure the network between a job's hosts."""

from __future__ import annotations

import statistics
import time

import tensorflow as tf

from whale.executor.network import Network, new_key
from whale.ir.cluster import Link

_LONG_ENOUGH_S = 0.15
_LARGEST_BYTES = 32 << 20
_KEYS = 2 * _LARGEST_BYTES.bit_length() + 2  # one for each size and direction


def measure_network(network: Network) -> Link:
    """Time round trips between the first two hosts, which takes about a second. All hosts get the result."""
    found, first_key = None, min(new_key() for _ in range(_KEYS))  # every host takes them, to stay in step
    if network.rank < 2:
        with network.failing_together(), tf.device(network.device(network.rank)):
            latency_s, size = _one_way_s(network, first_key, 8, 15), 1 << 18
            while (seconds := _one_way_s(network, first_key, size, 1)) < _LONG_ENOUGH_S and size < _LARGEST_BYTES:
                size *= 2
            found = size / max(min(seconds, _one_way_s(network, first_key, size, 2)) - latency_s, 1e-6), latency_s
    return Link(*network.gather("measurement of the network", found)[0])


def _one_way_s(network: Network, first_key: int, size: int, repeats: int) -> float:
    """Both hosts return the first one's figure, so that they stop at the same size."""

    def move(source: int, tensor: tf.Tensor) -> tf.Tensor:
        instance = first_key + 2 * len(tensor).bit_length() + source
        keys = {"group_size": 2, "group_key": first_key, "instance_key": instance}
        if network.rank == source:
            return tf.raw_ops.CollectiveBcastSendV2(input=tensor, **keys)
        return tf.raw_ops.CollectiveBcastRecvV2(shape=tensor.shape, T=tensor.dtype, **keys)

    load, times = tf.zeros([size // 8], tf.float64), []
    for _ in range(repeats):
        started = time.perf_counter()
        move(1, move(0, load))
        times.append((time.perf_counter() - started) / 2)
    return float(move(0, tf.constant([statistics.median(times)], tf.float64))[0])
