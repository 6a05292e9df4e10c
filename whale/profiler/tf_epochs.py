"""TensorFlow's private calls that bring a dataset to a later epoch without reading the earlier ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from whale.profiler.tf_datasets import Dataset, op_types
from whale.profiler.tf_seeds import Counter, counters_among

_SHUFFLE, _REPEAT, _CACHE = "_ShuffleDataset", "_RepeatDataset", "CacheDataset"
_BATCHES = {"_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset"}
_SAME_LENGTH = {"_MapDataset", "_ParallelMapDataset", "_PrefetchDataset", "_OptionsDataset", _SHUFFLE}


class Passes(NamedTuple):
    """A dataset that goes over its examples several times in one epoch, with `repeat`."""

    repeated: Dataset
    samples: int  # in one pass
    total: int | None  # samples in an epoch; None if it has no end
    has_batches_across: bool  # whether a batch can hold the end of one pass and the start of the next


class Length(NamedTuple):
    samples: int
    batches: int
    batch_size: int


def skip_epochs(dataset: Dataset, count: int, spare: int = 0) -> None:
    """Advance every shuffle as `count` epochs would, and `spare` iterators that are never read.

    A shuffle takes new seeds each time an iterator opens it.
    """
    unread = tf.data.Options()
    unread.experimental_warm_start = unread.experimental_optimization.inject_prefetch = unread.autotune.enabled = False
    pending = [(dataset, count + spare, count)] if count or spare else []
    while pending:
        node, opened, read = pending.pop()
        if _kind(node) == _CACHE:  # what is below it is read only once
            continue
        if _kind(node) == _SHUFFLE:
            shuffle = node.with_options(unread)
            for _ in range(opened):
                iter(shuffle)
            opened = read  # it opens its input only to read it
        elif _kind(node) == _REPEAT and int(node._count) > 0:
            unread_count, read = opened - read, read * int(node._count)
            # It opens its input once more after the last pass, unless TensorFlow has fused it with a shuffle.
            opened = read + unread_count if _kind(node._input_dataset) == _SHUFFLE else read + opened
        pending += [(source, opened, read) for source in node._inputs()]


def find_passes(dataset: Dataset, within: int) -> Passes | None:
    """None unless one `repeat` and one `batch` alone change the length, and a pass has fewer samples than `within`."""
    chain, source = _last_steps(dataset, *_BATCHES, _REPEAT)
    repeats = [index for index, node in enumerate(chain) if _kind(node) == _REPEAT]
    batches = [index for index, node in enumerate(chain) if _kind(node) in _BATCHES]
    if len(repeats) != 1 or len(batches) != 1 or not (examples := _length(source, within)):
        return None
    repeat, batch, has_batches_across = chain[repeats[0]], chain[batches[0]], batches[0] < repeats[0]
    unit = int(batch._batch_size) if batch._drop_remainder else 1  # lengths are cut to a multiple of this
    times = int(repeat._count)
    samples = examples if has_batches_across else examples // unit * unit
    total = samples * times // unit * unit if times >= 0 else None
    return Passes(repeat._input_dataset, samples, total, has_batches_across) if 0 < samples < within else None


def epoch_length(dataset: Dataset) -> Length | None:
    """None if TensorFlow does not know the number of examples."""
    chain, source = _last_steps(dataset, *_BATCHES)
    batches = [node for node in chain if _kind(node) in _BATCHES]
    if len(batches) != 1 or (count := int(dataset.cardinality())) <= 0:
        return None
    size = int(batches[0]._batch_size)
    return Length(min(int(source.cardinality()), count * size), count, size)


def _last_steps(dataset: Dataset, *kinds: str) -> tuple[list[Dataset], Dataset]:
    """The steps, last first, that keep the length or are of these kinds, and the dataset that they start from."""
    chain = []
    while _kind(dataset) in {*_SAME_LENGTH, *kinds}:
        chain.append(dataset)
        dataset = dataset._input_dataset
    return chain, dataset


def _length(dataset: Dataset, within: int) -> int | None:
    """A length that TensorFlow does not know is counted, unless that would use up a shuffle's order."""
    if (known := int(dataset.cardinality())) != tf.data.UNKNOWN_CARDINALITY:
        return known if known > 0 else None
    if any(_kind(node) == _SHUFFLE for node in _nodes(dataset)):
        return None
    counted = int(dataset.take(within).reduce(tf.constant(0, tf.int64), lambda count, _: count + 1))
    return counted if counted < within else None


def counters_of(dataset: Dataset) -> list[Counter]:
    """The generators that its functions draw from, such as those of Keras's augmentation layers."""
    return counters_among(value for function in _functions(dataset) for value in function.captured_inputs)


def tensors_in(dataset: Dataset) -> list[tf.Tensor]:
    """The tensors that it starts from, such as arrays and lists of files, and those that its functions hold."""
    given = (tensor for node in _nodes(dataset) for tensor in getattr(node, "_tensors", ()))
    held = (value for function in _functions(dataset) for value in function.captured_inputs)
    return [found for found in (*given, *held) if tf.is_tensor(found) and found.dtype not in (tf.resource, tf.variant)]


def shard_indices(dataset: Dataset) -> list[int]:
    return [int(node._index) for node in _nodes(dataset) if _kind(node) == "_ShardDataset"]


def has_generator(dataset: Dataset) -> bool:
    """`from_generator` opens its generator inside a function."""
    return any("GeneratorDataset" in op_types(function.graph) for function in _functions(dataset))


def draws_noise(dataset: Dataset) -> bool:
    return any("Random" in kind for function in _functions(dataset) for kind in op_types(function.graph))


def _functions(dataset: Dataset) -> Iterator[Any]:
    return (wrapper.function for node in _nodes(dataset) for wrapper in node._functions())


def _nodes(dataset: Dataset) -> Iterator[Dataset]:
    pending = [dataset]
    while pending:
        yield (node := pending.pop())
        pending += node._inputs()


def _kind(dataset: Dataset) -> str:
    return type(dataset).__name__
