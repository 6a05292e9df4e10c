"""The state of the generators that a dataset and a model draw from, so that a resumed run does not replay them."""

from __future__ import annotations

import random
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from whale.executor.trainer import Trainer
from whale.ir.checkpoint import Counters, RandomState
from whale.profiler import keras_internals
from whale.profiler.tf_seeds import Counter, counters_among, eager_seeds
from whale.profiler.trace import Trace


def read_state(counters: Sequence[Counter]) -> RandomState:
    _, words, place, *_ = np.random.get_state(legacy=True)
    numpy = (*np.asarray(words).tolist(), int(place))
    counted = tuple(counter.read() for counter in counters)
    return RandomState(random.getstate()[1], numpy, eager_seeds().getstate()[1], counted)


def restore_state(state: RandomState, counters: Sequence[Counter]) -> None:
    random.setstate((random.Random.VERSION, state.python, None))
    eager_seeds().setstate((random.Random.VERSION, state.tensorflow, None))
    np.random.set_state(("MT19937", np.array(state.numpy[:-1], np.uint32), state.numpy[-1], 0, 0.0))
    if _are_alike([counter.read() for counter in counters], state.counters):
        for counter, values in zip(counters, state.counters, strict=True):
            counter.write(values)


class ModelCounters:
    """The generators that a model uses without listing them: Keras's global one, and any `tf.random.Generator`."""

    def __init__(self, trainer: Trainer, trace: Trace) -> None:
        listed = set(map(id, trainer.state))
        self._shards = trainer.shards
        self._of_keras = [v for v in trace.variables if id(v) not in listed and is_seed_state(v)]
        self._of_tensorflow = counters_among(trace.capture.constants.values())

    def read(self) -> Counters:
        of_keras = [tuple(keras_internals.current_value(variable).numpy().tolist()) for variable in self._of_keras]
        return (*of_keras, *(counter.read() for counter in self._of_tensorflow))

    def restore(self, stored: Counters) -> None:
        if not _are_alike(self.read(), stored):
            return
        for variable, values in zip(self._of_keras, stored, strict=False):
            whole = np.array(values, keras_internals.storage_dtype(variable))
            self._shards.load(variable, lambda _, whole=whole: whole)  # type: ignore[misc]
        for counter, values in zip(self._of_tensorflow, stored[len(self._of_keras) :], strict=True):
            counter.write(values)


def is_seed_state(variable: keras.Variable) -> bool:
    return tuple(variable.shape) == (2,) and tf.as_dtype(keras_internals.storage_dtype(variable)).is_integer


def _are_alike(present: Sequence[tuple[int, ...]], stored: Counters) -> bool:
    """If the code has gained or lost a generator, none can be matched, and all start from their seeds."""
    return list(map(len, present)) == list(map(len, stored))
