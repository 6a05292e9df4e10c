"""End a run whose loss or weights stop being finite, before they reach a checkpoint or a saved model."""

from __future__ import annotations

import math
from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

from whale.errors import DivergedError
from whale.executor.devices import HOST_DEVICE
from whale.executor.trainer import Trainer
from whale.profiler import keras_internals
from whale.profiler.optimizer import optimizers_of

_WEIGHTS_A_STEP = 1 << 22  # that are looked at, on average
_LONGEST_INTERVAL = 100  # steps between two looks at the weights
_MOST_SKIPPED = 25  # steps in a row; by then a loss scale has fallen from its start to far below 1
_WAY_OUT = "Check the data for NaN, lower the learning rate, or clip the gradients."


class Finiteness:
    """The loss is checked at each step, and the weights of a large model less often.

    Each device adds up its own shards, and only the sums come to the host. A sum can overflow, so a weight whose sum is
    not finite is then read to make sure.
    """

    def __init__(self, trainer: Trainer, step: int) -> None:
        self._trainer, self._first_step = trainer, step
        optimizers = optimizers_of(trainer.model)
        self.skips_steps = any(isinstance(found, keras.optimizers.LossScaleOptimizer) for found in optimizers)
        self._step = self._checked_step = step
        self._skipped = 0  # steps in a row
        self._weights = [
            weight for weight in trainer.model.weights if tf.as_dtype(keras_internals.storage_dtype(weight)).is_floating
        ]
        self._watch(range(len(self._weights)))
        # Such as a mask of -inf, or a running minimum that starts at inf.
        if exempt := set().union(*trainer.network.gather("first look at the weights", self._find())):
            self._watch(index for index in range(len(self._weights)) if index not in exempt)
        elements = sum(math.prod(weight.shape) for weight in self._weights)
        self._interval = min(1 + elements // _WEIGHTS_A_STEP, _LONGEST_INTERVAL)

    def _watch(self, indices: Iterable[int]) -> None:
        self._by_device: dict[str, list[tuple[int, tf.Variable]]] = {}
        for index in indices:
            for shard in self._trainer.shards.own(self._weights[index]):
                self._by_device.setdefault(shard.device, []).append((index, shard))
        self._sums = tf.function(self._add_up, autograph=False).get_concrete_function()

    def _add_up(self) -> list[tf.Tensor]:
        sums = []
        for device, shards in self._by_device.items():
            with tf.device(device):
                stacked = tf.stack([tf.cast(tf.reduce_sum(shard), tf.float32) for _, shard in shards])
            with tf.device(HOST_DEVICE):
                sums.append(tf.identity(stacked))
        return sums

    def _find(self) -> list[int]:
        """The weights of which this host holds a value that is not finite."""
        found = []
        with tf.device(HOST_DEVICE):  # or the sums would pass through the first GPU
            by_device = [sums.numpy() for sums in self._sums()]
        for shards, sums in zip(self._by_device.values(), by_device, strict=True):
            suspects = (shards[at] for at in np.flatnonzero(~np.isfinite(sums)))
            found += [index for index, shard in suspects if not np.isfinite(shard.numpy()).all()]
        return found

    def is_finite_here(self) -> bool:
        return not self._find()

    def after_step(self, step: int, loss: float) -> None:
        self._step = step
        self._skipped = 0 if math.isfinite(loss) else self._skipped + 1
        if self._skipped and not self.skips_steps:
            raise DivergedError(f"The loss is {loss} at step {step}, so training has stopped. {_WAY_OUT}", step)
        if self._skipped or step % self._interval == 0:
            self.check_weights()
        if self._skipped >= _MOST_SKIPPED:
            raise self._all_skipped()

    def check_weights(self) -> None:
        if self._checked_step == self._step:
            return
        firsts = self._trainer.network.meet("look at the weights", min(self._find(), default=-1))
        if found := [index for (index,) in firsts if index >= 0]:
            since = "" if self._checked_step == self._step - 1 else f" It was finite after step {self._checked_step}."
            raise DivergedError(
                f"{self._weights[min(found)].path} is not finite after step {self._step}, so training has stopped."
                f"{since} {_WAY_OUT}",
                self._step,
            )
        self._checked_step = self._step

    def at_end(self) -> None:
        self.check_weights()
        if self._skipped > 1 and self._skipped == self._step - self._first_step:
            raise self._all_skipped()

    def _all_skipped(self) -> DivergedError:
        first = self._step - self._skipped + 1
        return DivergedError(
            f"The loss has not been finite from step {first} to step {self._step}, and loss scaling has skipped them "
            f"all, so training has stopped. {_WAY_OUT}",
            first,
        )
