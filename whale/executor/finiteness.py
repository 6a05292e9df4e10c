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


class _Watch:
    """Each device adds up its own shards, and only the sums come to the host.

    A sum can overflow, so a variable whose sum is not finite is then read to make sure.
    """

    def __init__(self, trainer: Trainer, variables: Iterable[keras.Variable]) -> None:
        self._trainer = trainer
        self.variables = [found for found in variables if tf.as_dtype(keras_internals.storage_dtype(found)).is_floating]
        self._watch(range(len(self.variables)))
        # Such as a mask of -inf, or a running minimum that starts at inf.
        if exempt := set().union(*trainer.network.gather("first look at the weights", self.find_here())):
            self._watch(index for index in range(len(self.variables)) if index not in exempt)

    def _watch(self, indices: Iterable[int]) -> None:
        self._by_device: dict[str, list[tuple[int, tf.Variable]]] = {}
        for index in indices:
            for shard in self._trainer.shards.own(self.variables[index]):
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

    def find_here(self) -> list[int]:
        """The variables of which this host holds a value that is not finite."""
        found = []
        with tf.device(HOST_DEVICE):  # or the sums would pass through the first GPU
            by_device = [sums.numpy() for sums in self._sums()]
        for shards, sums in zip(self._by_device.values(), by_device, strict=True):
            suspects = (shards[at] for at in np.flatnonzero(~np.isfinite(sums)))
            found += [index for index, shard in suspects if not np.isfinite(shard.numpy()).all()]
        return found

    def find(self) -> keras.Variable | None:
        """The first variable that is not finite on any host."""
        firsts = self._trainer.network.meet("look at the weights", min(self.find_here(), default=-1))
        found = [index for (index,) in firsts if index >= 0]
        return self.variables[min(found)] if found else None


class Finiteness:
    """The loss is checked at each step, the weights of a large model less often, and all before it is stored."""

    def __init__(self, trainer: Trainer, step: int, has_checkpoints: bool) -> None:
        self._first_step = step
        optimizers = optimizers_of(trainer.model)
        self.skips_steps = any(isinstance(found, keras.optimizers.LossScaleOptimizer) for found in optimizers)
        self._step = self._checked_step = step
        self._skipped = 0  # steps in a row
        self._weights = _Watch(trainer, trainer.model.weights)
        # A NaN can wait in the optimizer's state for some steps, as it does in accumulated gradients.
        self._stored = _Watch(trainer, trainer.state) if has_checkpoints else self._weights
        elements = sum(math.prod(weight.shape) for weight in self._weights.variables)
        self._interval = min(1 + elements // _WEIGHTS_A_STEP, _LONGEST_INTERVAL)

    def is_finite_here(self) -> bool:
        return not self._stored.find_here()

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
        self._check(self._weights)

    def check_stored(self) -> None:
        """Call it just before a checkpoint or the model is written, since a callback may have assigned a weight."""
        self._check(self._stored)

    def _check(self, watch: _Watch) -> None:
        if (found := watch.find()) is not None:
            is_late = self._checked_step < self._step - 1
            since = f" The weights were finite after step {self._checked_step}." if is_late else ""
            raise DivergedError(
                f"{found.path} is not finite after step {self._step}, so training has stopped.{since} {_WAY_OUT}",
                self._step,
            )
        self._checked_step = self._step

    def at_end(self) -> None:
        self.check_stored()
        if self._skipped > 1 and self._skipped == self._step - self._first_step:
            raise self._all_skipped()

    def _all_skipped(self) -> DivergedError:
        first = self._step - self._skipped + 1
        return DivergedError(
            f"The loss has not been finite from step {first} to step {self._step}, and loss scaling has skipped them "
            f"all, so training has stopped. {_WAY_OUT}",
            first,
        )
