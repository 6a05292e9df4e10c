"""The user's dataset, and the shapes of a batch with or without one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.profiler.keras_data import Batching, Source, open_data
from whale.profiler.user_code import blaming

_READING = ("Reading the dataset failed", "Check that you can iterate over it")
_SHAPES = "Give it inputs of the shapes that it declares"


class Prepared(NamedTuple):
    """Data, what to do before its first batch is read, and how to make batches of it."""

    data: Any
    before_reading: Callable[[Batches], None] | None = None
    batching: Batching = Batching()


class Batches:
    """The data, with a look at its first batch that leaves the order of its shuffles as `fit` would see them."""

    def __init__(self, data: Any, batch_size: int | None = None, is_for_task: bool = False) -> None:
        """`batch_size` is for arrays."""
        data, before_reading, batching = data if isinstance(data, Prepared) else (data, None, Batching(batch_size))
        self.source = open_data(data, batching, is_for_task=is_for_task)
        self.given = self._dataset = self.source.dataset
        self._readers = weakref.WeakSet[Generator[Any]]()
        self._open()
        with blaming(*_READING):
            self.source.reset()
            if before_reading:
                before_reading(self)
        self._started: Iterator[Any] | None = self._read()
        self.first = next(self._started, None)
        self.spec = first_spec(self.first, self.source, batching)
        self.batch_size = int(tensors_of(self.spec)[0].shape[0])
        self.seq_len = length_of(self.spec)

    def _open(self) -> None:
        """A subclass can change the dataset here, before it is first read."""

    @property
    def dataset(self) -> tf.data.Dataset:
        """The one that is read, which may add steps to the one `given`."""
        return self._dataset

    @property
    def element_spec(self) -> Any:
        """The dataset's, with None where a batch has None."""
        return tf.nest.map_structure(lambda s: s if hasattr(s, "shape") else None, self._dataset.element_spec)

    @property
    def is_endless(self) -> bool:
        return self.source.is_endless

    @property
    def count(self) -> int | None:
        return self.source.count

    def epoch(self) -> Iterator[Any]:
        started, self._started = self._started, None
        return itertools.chain([self.first], started) if started else self._read()

    def _read(self) -> Iterator[Any]:
        self._readers.add(reader := _batches_of(self.source, self._dataset))
        return reader

    def close(self) -> None:
        """Close the dataset's iterators now, and not in some later collection, which would stall for all at once.

        TensorFlow can take as long to close an iterator as that has lived, up to a minute.
        """
        self._started = None
        for reader in list(self._readers):
            reader.close()


def _batches_of(source: Source, dataset: tf.data.Dataset) -> Generator[Any]:
    """It does not refer to `Batches`, so one that is dropped closes its iterator at once."""
    with blaming(*_READING), source.one_pass():
        yield from dataset


def first_spec(batch: Any, source: Source, batching: Batching) -> Any:
    """The shapes of the data's first batch, which is None if it has none."""
    if batch is None:
        raise InputError("The dataset is empty. With drop_remainder, it needs at least one full batch.")
    check_batch_size(spec := spec_of(batch), source, batching)
    return spec


def check_batch_size(spec: Any, source: Source, batching: Batching) -> None:
    size = int(tensors_of(spec)[0].shape[0])
    if source.is_batched_by_user and batching.size not in (None, size):
        raise InputError(f"The data has batches of {size}, not {batching.size}. Leave --batch-size out.")


def tensors_of(batch: Any) -> list[Any]:
    return [tensor for tensor in keras.tree.flatten(batch) if tensor is not None]


def spec_of(batch: Any) -> Any:
    tensors = tensors_of(batch)
    if not all(isinstance(tensor, tf.Tensor) for tensor in tensors):
        raise InputError("The dataset yields ragged or sparse tensors. Make them dense, as padded_batch does.")
    # Each dataset of a zip may have its own batch size.
    is_zip = isinstance(batch, tuple) and batch and all(isinstance(part, tuple | dict) for part in batch)
    for part in map(tensors_of, batch) if is_zip else [tensors]:
        if len({tuple(tensor.shape[:1]) for tensor in part}) != 1 or not part[0].shape.rank or not len(part[0]):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
            raise InputError(f"The dataset yields shapes {shapes}, which share no batch dim. Call dataset.batch(size).")
    return keras.tree.map_structure(lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), batch)


def length_of(spec: Any) -> int | None:
    """The length of the first input that looks like a sequence: of ids, or of vectors."""
    inputs = tensors_of(spec[0] if isinstance(spec, tuple | list) else spec)
    return next(
        (int(t.shape[1]) for t in inputs if t.shape.rank == 3 or (t.shape.rank == 2 and t.dtype.is_integer)), None
    )


def resized(spec: Any, batch_size: int) -> Any:
    return keras.tree.map_structure(lambda s: s and tf.TensorSpec((batch_size, *s.shape[1:]), s.dtype), spec)


def spec_from_model(model: keras.Model, seq_len: int | None) -> Any:
    """Infer a batch from the model's inputs, outputs and losses. Its batch size is open unless the model fixes it."""
    try:
        declared = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        raise InputError(
            f"{model.name} does not declare its input shape. Pass --data, or start the model with keras.Input."
        ) from None
    open_dims = [tensor for tensor in keras.tree.flatten(declared) if None in tensor.shape[1:]]
    if open_dims and seq_len is None:
        raise InputError(f"The input shape {open_dims[0].shape} leaves a length open. Pass --seq-len or --data.")
    if seq_len and not open_dims and all(seq_len not in t.shape[1:2] for t in keras.tree.flatten(declared)):
        raise InputError(f"{model.name} fixes its input shape, so --seq-len {seq_len} cannot apply. Leave it out.")

    def filled(tensor: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor((tensor.shape[0], *(size or seq_len for size in tensor.shape[1:])), tensor.dtype)

    x = keras.tree.map_structure(filled, declared)
    return labelled(model, (keras.tree.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), x),))


def labelled(model: keras.Model, batch: Any) -> Any:
    """Give a batch of inputs the labels that the model's losses take."""
    (x,) = batch
    if model.loss is None:
        return x, None
    with blaming(f"{model.name} cannot run on inputs of shapes {[tuple(t.shape) for t in tensors_of(x)]}", _SHAPES):
        symbolic = keras.tree.map_structure(lambda t: keras.KerasTensor(tuple(t.shape), t.dtype.name), x)
        outputs = model.compute_output_spec(symbolic) if model.built else model(symbolic)
        labels = map(_label, keras.tree.flatten(outputs), _losses(model, outputs))
        return x, keras.tree.pack_sequence_as(outputs, list(labels))


def _losses(model: keras.Model, outputs: Any) -> list[Any]:
    if isinstance(model.loss, dict):
        return [model.loss.get(name) for name in (sorted(outputs) if isinstance(outputs, dict) else model.output_names)]
    return list(model.loss) if isinstance(model.loss, list | tuple) else [model.loss] * len(tensors_of(outputs))


def _label(output: keras.KerasTensor, loss: Any) -> tf.TensorSpec:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return tf.TensorSpec(output.shape[:-1], tf.int32) if "sparse" in name.lower() else tf.TensorSpec(output.shape)
