"""Whatever `fit` takes as data, as a tf.data.Dataset. Keras's private adapters make the same batches as there."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import GeneratorType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers import data_adapters

from whale.errors import InputError
from whale.profiler.tf_seeds import users_seed
from whale.profiler.user_code import blaming, load_function

DEFAULT_BATCH_SIZE = 32  # as in Keras
_KINDS = "a batched tf.data.Dataset, a PyDataset, a generator of batches, or arrays as (x, y) or (x, y, sample_weight)"

# The state of Python's and NumPy's global generators, or () if it does not matter.
GlobalRandom = tuple[int, ...]


class Batching(NamedTuple):
    size: int | None = None  # that the user asked for; data that comes in batches must have it
    shuffles: bool = True  # the rows of arrays, and the batches of a PyDataset, as `fit` does
    default_size: int = DEFAULT_BATCH_SIZE


class Source:
    """A tf.data.Dataset. Its subclasses stand for the other kinds of data."""

    is_batched_by_user = True

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        self.random_at_hooks: list[GlobalRandom] = []  # for each call of a PyDataset's hooks, two in a pass

    @property
    def original(self) -> Any:
        """What holds the examples."""
        return self.dataset

    @property
    def count(self) -> int | None:
        """The batches in a pass, if that is known."""
        count = int(self.dataset.cardinality())
        return count if count >= 0 else None

    @property
    def is_endless(self) -> bool:
        return bool(self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    def peek(self) -> Any:
        """The first batch, or None, without using it up."""
        return next(iter(self.dataset), None)

    def reset(self) -> None:
        """What Keras does at the start of `fit`, `evaluate` and `predict`."""

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """The dataset is read inside."""
        yield

    def skip_passes(self, count: int, random_at_hooks: Sequence[GlobalRandom]) -> None:
        """Bring the user's Python objects to where they were after so many passes."""


class _Arrays(Source):
    is_batched_by_user = False


class _Adapted(Source):
    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter
        super().__init__(_without_optionals(adapter.get_tf_dataset()))

    @property
    def count(self) -> int | None:
        return self._adapter.num_batches


class _Generated(_Adapted):
    """Keras reads a generator once. Where a function made it, each later pass gets a new one."""

    def __init__(self, generator: Iterator[Any], function: Callable[[], Any] | None) -> None:
        super().__init__(data_adapters.GeneratorDataAdapter(generator))
        self._function, self._generator = function, generator

    def peek(self) -> Any:
        first = self._adapter._first_batches[0]
        return keras.tree.map_structure(lambda found: None if found is None else tf.convert_to_tensor(found), first)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._adapter.generator = self._function or (lambda: self._generator)

    def skip_passes(self, count: int, random_at_hooks: Sequence[GlobalRandom]) -> None:
        if count and self._function:
            self._adapter.generator = self._function


class _OfPyDataset(_Adapted):
    """Its hooks often shuffle it in place, so a resumed run calls them again, with the same random numbers."""

    @property
    def original(self) -> Any:
        return self._adapter.py_dataset

    @property
    def is_endless(self) -> bool:
        return self.count is None

    def peek(self) -> Any:
        with self.one_pass():
            return super().peek()

    def reset(self) -> None:
        self._adapter.on_epoch_end()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self._recording(self._adapter.on_epoch_begin)
        try:
            yield
        except BaseException:
            self._adapter._within_epoch = False
            if self._adapter.enqueuer:
                self._adapter.enqueuer.stop()
            raise
        self._recording(self._adapter.on_epoch_end)

    def _recording(self, hook: Callable[[], None]) -> None:
        before = global_random()
        hook()
        self.random_at_hooks.append(() if global_random() == before else before)

    def skip_passes(self, count: int, random_at_hooks: Sequence[GlobalRandom]) -> None:
        data = self._adapter.py_dataset
        for number, hook in enumerate([data.on_epoch_begin, data.on_epoch_end] * count):
            if number < len(random_at_hooks) and (state := random_at_hooks[number]):
                restore_python_random(state[: len(state) // 2])
                restore_numpy_random(state[len(state) // 2 :])
            self._recording(hook)


def open_data(data: Any, batching: Batching, name: str = "data", is_for_task: bool = False) -> Source:
    """`data` may also be a function that returns the data, or the name of one. A keras-hub task shuffles no arrays."""
    if isinstance(data, str | os.PathLike):
        data = load_function(os.fspath(data))
    function = data if callable(data) else None
    if function:
        with blaming(f"The {name} function raised an error", f"It must take no arguments and return {_KINDS}"):
            data = function()
    if isinstance(data, tf.data.Dataset):
        return Source(data)
    with blaming(f"Reading the {name} failed", f"Give {_KINDS}"):
        if isinstance(data, keras.utils.PyDataset):
            shuffles = batching.shuffles and data.num_batches is not None
            return _OfPyDataset(data_adapters.PyDatasetAdapter(data, shuffle=shuffles))
        if isinstance(data, GeneratorType):
            return _Generated(data, function)
        if data_adapters.is_torch_dataloader(data) or data_adapters.is_grain_dataset(data):
            return _Adapted(data_adapters.get_data_adapter(data))
        if isinstance(data, tuple | list | dict) or hasattr(data, "__array__"):
            size, shuffles = batching.size or batching.default_size, batching.shuffles and not is_for_task
            return _Arrays(_batched(data, size, shuffles, name))
    raise InputError(f"The {name} is a {type(data).__name__}. Give {_KINDS}.")


def _batched(data: Any, size: int, shuffles: bool, name: str) -> tf.data.Dataset:
    parts = data if isinstance(data, tuple) else (data,)
    if not 1 <= len(parts) <= 3 or any(isinstance(part, tf.data.Dataset) for part in keras.tree.flatten(parts)):
        raise InputError(
            f"The {name} is a {type(data).__name__} of {len(data)} that `fit` would not take. Give {_KINDS}."
        )
    x, y, sample_weight = (_as_arrays(part) for part in (*parts, None, None)[:3])
    rows = data_adapters.ArrayDataAdapter(x, y, sample_weight)._num_samples
    if not rows:
        raise InputError(f"The arrays of the {name} have no rows.")
    if shuffles and users_seed() is None:
        # Keras shuffles with a random op, whose order only the user's own seed could bring back after a resume.
        whole = next(iter(data_adapters.ArrayDataAdapter(x, y, sample_weight, rows).get_tf_dataset()))

        def gathered(indices: tf.Tensor) -> Any:
            return keras.tree.map_structure(lambda t: None if t is None else tf.gather(t, indices), whole)

        return tf.data.Dataset.range(rows).shuffle(rows).batch(size).map(gathered)
    adapter = data_adapters.ArrayDataAdapter(x, y, sample_weight, size, shuffle=shuffles)
    return adapter.get_tf_dataset().apply(tf.data.experimental.assert_cardinality(adapter.num_batches))


def _as_arrays(part: Any) -> Any:
    """A list of texts or of numbers is one array, as keras-hub's tasks take it."""
    if isinstance(part, dict):
        return {key: _as_arrays(value) for key, value in part.items()}
    if isinstance(part, list) and not any(hasattr(leaf, "shape") for leaf in keras.tree.flatten(part)):
        return tf.constant(part)
    return tf.constant(part) if isinstance(part, np.ndarray) and part.dtype.kind in "US" else part


def _without_optionals(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Keras passes a generator's None as an Optional."""
    if not any(isinstance(spec, tf.OptionalSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset

    def plain(*batch: Any) -> Any:
        return tf.nest.map_structure(lambda t: None if isinstance(t, tf.experimental.Optional) else t, batch)

    return dataset.map(plain)


def global_random() -> GlobalRandom:
    _, words, place, *_ = np.random.get_state(legacy=True)
    return (*random.getstate()[1], *np.asarray(words).tolist(), int(place))


def restore_python_random(state: tuple[int, ...]) -> None:
    random.setstate((random.Random.VERSION, state, None))


def restore_numpy_random(state: tuple[int, ...]) -> None:
    np.random.set_state(("MT19937", np.array(state[:-1], np.uint32), state[-1], 0, 0.0))
