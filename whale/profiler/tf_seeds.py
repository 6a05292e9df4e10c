"""TensorFlow's private calls that decide which random ops a seed reaches, and that find a generator's state."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from math import prod
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.eager import context

_COUNTER_ELEMENTS = 4  # Keras's generators keep 2 integers, and TensorFlow's up to 3


class _Drawn(int):
    """A global seed that Whale drew. A seed that the user sets later replaces it, and is a plain int."""


def users_seed() -> int | None:
    seed = context.global_seed()
    return None if seed is None or isinstance(seed, _Drawn) else int(seed)


def set_drawn_seed(seed: int) -> None:
    """Seed everything but the functions of datasets.

    A random op in `map` that inherits the global seed gives the same numbers to each iterator, so in each epoch.
    """
    _spare_dataset_functions()
    keras.utils.set_random_seed(_Drawn(seed))


@cache
def _spare_dataset_functions() -> None:
    """Hide a drawn seed from datasets' functions. tf.data traces them all in this constructor, and has no setting."""
    trace = StructuredFunctionWrapper.__init__

    @wraps(trace)
    def trace_unseeded(*args: Any, **kwargs: Any) -> None:
        seed = context.global_seed()
        with graphs_seeded(None if isinstance(seed, _Drawn) else seed):
            trace(*args, **kwargs)

    StructuredFunctionWrapper.__init__ = trace_unseeded


@contextmanager
def graphs_seeded(seed: int | None) -> Iterator[None]:
    """Seed the graphs traced inside. `tf.random.set_seed` would also restart every random op that exists."""
    eager = context.context()
    earlier, eager._seed = eager._seed, seed
    try:
        yield
    finally:
        eager._seed = earlier


def eager_seeds() -> random.Random:
    """What seeds each random op that runs eagerly, as in a `py_function`. Without a global seed, nothing does."""
    return getattr(context.context(), "_rng", None) or random.Random()


class Held:
    """A plain variable that a graph holds, known by its handle."""

    def __init__(self, handle: tf.Tensor) -> None:
        self._handle, self._dtype = handle, tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)

    def tensor(self) -> tf.Tensor:
        with tf.device(self._handle.device):
            return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=self._dtype)

    def assign(self, values: Any) -> None:
        shape = self.tensor().shape
        with tf.device(self._handle.device):
            tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.constant(values, self._dtype, shape))


class Counter(Held):
    """A small integer variable, such as the state of a generator of random numbers."""

    def read(self) -> tuple[int, ...]:
        return tuple(self.tensor().numpy().reshape(-1).tolist())

    write = Held.assign


def counters_among(captured: Iterable[object]) -> list[Counter]:
    return [Counter(value) for value in captured if (spec := _spec_of_variable(value)) and _is_counter(spec)]


def numbers_among(captured: Iterable[object]) -> list[Held]:
    """The variables of numbers that are no counters, each once."""
    specs = {id(value): (value, spec) for value in captured if (spec := _spec_of_variable(value))}
    return [Held(value) for value, spec in specs.values() if spec.dtype != tf.string and not _is_counter(spec)]


def _spec_of_variable(value: Any) -> tf.TensorSpec | None:
    held = list(getattr(getattr(value, "_handle_data", None), "shape_and_type", ()))
    if not tf.is_tensor(value) or value.dtype != tf.resource or len(held) != 1:
        return None
    spec = tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype)
    return spec if spec.shape.is_fully_defined() else None


def _is_counter(spec: tf.TensorSpec) -> bool:
    return bool(spec.dtype.is_integer and prod(spec.shape) <= _COUNTER_ELEMENTS)
