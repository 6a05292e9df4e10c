"""Softmax cross-entropy over classes that several devices share. Only one number a row leaves each device."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whale.executor.collectives import all_reduce
from whale.executor.kernels import Shard, local_ids
from whale.profiler.tape import Tape


def sharded_cross_entropy(shards: Sequence[Shard], devices: Sequence[str], tape: Tape) -> list[list[tf.Tensor]]:
    """Return the op's outputs on each device: its part of each row's loss, and its columns of the gradient."""
    dtype = shards[0].inputs[0].dtype
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    local, offers = [], []
    for rank, (shard, device) in enumerate(zip(shards, devices, strict=True)):
        with tf.device(device):
            logits = tf.cast(shard.inputs[0], wide)
            peak = tf.maximum(tf.reduce_max(logits, 1), wide.min)
            weights = tf.exp(logits - peak[:, None])
            local.append((logits, peak, weights))
            log_sum = peak + tf.math.log(tf.reduce_sum(weights, 1))
            offers.append(tf.pad(log_sum[None], [(rank, len(shards) - rank - 1), (0, 0)]))
    results = []
    for shard, device, (logits, peak, weights), table in zip(
        shards, devices, local, all_reduce(offers, devices), strict=True
    ):
        with tf.device(device):
            log_sum = tf.reduce_logsumexp(table, 0)
            surprise = None
            if len(shard.shapes[1]) == 1:
                start, held = shard.start(0, 1), shard.shapes[0][1]
                ids, mine = local_ids(shard.inputs[1], start, held, shard.whole_shapes[0][1])
                loss = tf.where(mine, log_sum - tf.gather(logits, ids, batch_dims=1), 0)
                labels = tf.one_hot(tf.where(mine, ids, -1), held, dtype=wide)
            else:
                labels, surprise = tf.cast(shard.inputs[1], wide), log_sum[:, None] - logits
                loss = tf.reduce_sum(labels * surprise, 1)
            slope = weights * tf.exp(peak - log_sum)[:, None] - labels
            results.append([tf.cast(loss, dtype), tf.cast(slope, dtype)])
            _record(shard, results[-1], surprise, tape)
    return results


def _record(shard: Shard, outputs: list[tf.Tensor], surprise: tf.Tensor | None, tape: Tape) -> None:
    wanted = shard.op.backward.gradients if shard.op.backward else ()
    slopes = [surprise if position else outputs[1] for position in wanted]

    def backward(incoming: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device(outputs[0].device):
            return [incoming[0][:, None] * tf.cast(slope, outputs[0].dtype) for slope in slopes]

    tape.record([shard.inputs[position] for position in wanted], outputs[:1], backward)
