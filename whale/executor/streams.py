"""Keep the place of each seeded `tf.random` op when the shape of the batch changes.

Keras has one graph for all shapes, whose kernels go on where they stopped. A step for another shape would start them
anew, so the usual ones become stateless ops that draw the same numbers, from a counter that the steps share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from whale.executor.devices import HOST_DEVICE
from whale.profiler.nodes import Node
from whale.profiler.tape import Tape
from whale.profiler.trace import Trace

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
}
_PHILOX = 1
_COUNTS_PER_VALUE = 256  # that a stateful kernel sets aside


@dataclass(eq=False)
class _Draw(Node):
    count: tf.Variable = field(kw_only=True)

    def apply(self, inputs: Sequence[tf.Tensor], tape: Tape) -> list[tf.Tensor]:
        shape, *limits = inputs
        seed, stream = (self.source.get_attr(name) for name in ("seed", "seed2"))
        used = tf.reduce_prod(tf.cast(shape, tf.int64)) * _COUNTS_PER_VALUE
        counter = tf.bitcast(tf.stack([self.count.assign_add(used) - used, stream]), tf.uint64)
        settings = dict(zip(("minval", "maxval"), limits, strict=False)) or {"dtype": self.source.outputs[0].dtype}
        key = np.array([seed], np.int64).view(np.uint64)
        return [
            getattr(tf.raw_ops, _STATELESS[self.type])(shape=shape, key=key, counter=counter, alg=_PHILOX, **settings)
        ]


class Streams:
    """The counters of one mode's steps."""

    def __init__(self) -> None:
        self._counts: dict[tuple[object, ...], tf.Variable] = {}

    def shared_by(self, trace: Trace) -> Trace:
        nodes, seen = [], Counter[object]()
        for node in trace.capture.nodes:
            seeds = tuple(map(node.source.get_attr, ("seed", "seed2"))) if node.type in _STATELESS else ()
            if any(seeds):  # without seeds, each kernel has numbers of its own
                seen[node.type, seeds] += 1
                count = self._count(node.type, seeds, seen[node.type, seeds])
                node = _Draw(node.source, node.type, node.origin, node.inputs, node.outputs, count=count)
            nodes.append(node)
        return replace(trace, capture=replace(trace.capture, nodes=nodes))

    def _count(self, *key: object) -> tf.Variable:
        if key not in self._counts:
            with tf.device(HOST_DEVICE):
                self._counts[key] = tf.Variable(0, trainable=False, dtype=tf.int64)
        return self._counts[key]
