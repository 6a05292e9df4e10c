"""The variables that a step uses, and that neither the model nor its optimizer lists.

Examples are the centres that a loss keeps, a wrapped optimizer's moments, and a `tf.Variable` that a callback anneals.
A checkpoint holds those that have changed since the run began. Any other is a setting, and comes from the code.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.executor.network import checksum
from whale.executor.randomness import is_seed_state
from whale.executor.step_cache import AnyStep
from whale.executor.trainer import Trainer
from whale.profiler import keras_internals, tf_seeds

_EXTRA = "unlisted/"


class _Found(NamedTuple):
    read: Callable[[], tf.Tensor]
    write: Callable[[np.ndarray], object]


class Unlisted:
    """Each is known by its dtype, its shape and its place among the like, since automatic names are not repeatable."""

    def __init__(self, trainer: Trainer, step: AnyStep) -> None:
        self._variables: dict[str, _Found] = {}
        self._first_sums: dict[str, int] = {}
        seen = Counter[str]()
        for found in _find(trainer, step):
            values = found.read()
            kind = f"{values.dtype.name} {tuple(values.shape)}"
            seen[kind] += 1
            name = f"{_EXTRA}{kind} {seen[kind]}"
            self._variables[name], self._first_sums[name] = found, checksum(np.asarray(values))

    def state(self) -> dict[str, bytes]:
        present = ((name, np.asarray(found.read())) for name, found in self._variables.items())
        return {name: values.tobytes() for name, values in present if checksum(values) != self._first_sums[name]}

    def restore(self, state: Mapping[str, bytes]) -> None:
        for name in (name for name in state if name.startswith(_EXTRA)):
            if name not in self._variables:
                raise InputError(
                    f"The checkpoint is of another model: its steps changed a variable outside the model "
                    f"({name.removeprefix(_EXTRA).rpartition(' ')[0]}) that this code lacks. Use the code that wrote "
                    "it, or another --checkpoint-dir."
                )
            like = np.asarray(self._variables[name].read())
            self._variables[name].write(np.frombuffer(state[name], like.dtype).reshape(like.shape))


def _find(trainer: Trainer, step: AnyStep) -> Iterator[_Found]:
    """Generators of random numbers are left to `randomness.py`."""
    model = trainer.model
    listed = {id(variable) for variable in (*trainer.state, *(v for metric in model.metrics for v in metric.variables))}
    of_keras = (v for v in trainer.shards.variables if id(v) not in listed and not is_seed_state(v))
    yield from map(_of_keras, sorted(of_keras, key=keras_internals.order_of_creation))
    captured = (
        value for capture in (step.trace.capture, step.update) if capture for value in capture.constants.values()
    )
    for held in tf_seeds.numbers_among(captured):
        yield _Found(held.tensor, held.assign)


def _of_keras(variable: keras.Variable) -> _Found:
    return _Found(lambda: keras_internals.current_value(variable), variable.assign)
