"""The batches of a run, from its start or from a checkpoint's position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.executor import randomness
from whale.executor.devices import HOST_DEVICE
from whale.executor.feeding import batch_checksum, order_checksum
from whale.ir.checkpoint import Manifest, Position, RandomState
from whale.profiler import keras_data, tf_epochs
from whale.profiler.batches import Batches, tensors_of

_START_ANEW = (
    "`whale export` writes the checkpoint as a model file, which you can train on this data with another "
    "--checkpoint-dir."
)


class Epoch(NamedTuple):
    number: int  # from 0
    earlier_samples: int
    batch_size: int
    random: RandomState  # at its start


class Served(NamedTuple):
    batch: Any
    epoch: Epoch
    end: int  # in samples, from the start of the epoch


class Place(NamedTuple):
    """Where a checkpoint is in the data."""

    step: int
    epoch: int  # from 0
    batch: int  # how many of that epoch's it has behind it


class Stream:
    """`steps` runs on through as many epochs as it needs. Both it and `epochs` count from the start of training.

    Call `wind` before the first batch is read, and `seek` after it. An epoch here is one pass over the data.
    """

    def __init__(
        self, steps: int | None, epochs: int | None, stored: Manifest | None = None, steps_per_epoch: int | None = None
    ) -> None:
        steps = steps or (steps_per_epoch and steps_per_epoch * (epochs or 1))
        self._steps, self._epochs, self._stored = steps, epochs or 1, stored
        self._read_count = 0  # the first epoch's batches that lie before the checkpoint
        self._first_step = stored.step if stored else 0
        self._position = stored.position if stored else None
        self._first_epoch = 0
        self._passes: tf_epochs.Passes | None = None
        self._skipped = 0  # samples of the first epoch that are not read
        self.last_step = steps  # if it is known
        self.is_other_data = False  # whether the checkpoint's last batch was not found in its place
        self.is_recut = False  # whether rows move from one of the dataset's batches to another

    def wind(self, batches: Batches) -> None:
        """Put the dataset as it was at the start of the checkpoint's epoch, or of its pass within a `repeat`."""
        if self._steps is None and batches.is_endless:
            raise InputError("The dataset repeats for ever, so it has no epochs. Pass --steps, or --steps-per-epoch.")
        # After an epoch of known length, `fit` opens a spare iterator, which moves the shuffles on. It does not do so
        # when it counts steps.
        self._has_spares = batches.count is not None and self._steps is None
        if self._stored:
            self._has_spares = bool(self._position and self._position.has_spare_iterators)
        self._batches, self._counters = batches, tf_epochs.counters_of(batches.dataset)
        self._random = randomness.read_state(self._counters)
        if self._position:
            position = self._position = self._for_this_length(self._position)
            self._first_epoch = position.epoch
            self._random = position.random_at_epoch
            batches.source.skip_passes(position.epoch, position.random_at_hooks)
            self._skip_passes(position)
            randomness.restore_state(position.random_at_step if self._skipped else self._random, self._counters)
        elif self._first_step and batches.count:
            self._first_epoch = (self._first_step - 1) // batches.count
        tf_epochs.skip_epochs(batches.given, self._first_epoch, self._first_epoch if self._has_spares else 0)

    def _for_this_length(self, position: Position) -> Position:
        """If epochs have another length now, find the place that has the same number of samples before it."""
        length = tf_epochs.epoch_length(self._batches.given)
        if length is None or not _is_other_length(position, length.batches, length.batch_size):
            return position
        epoch, before = divmod(position.earlier_samples + position.samples - 1, length.samples)
        return replace(
            position,
            epoch=epoch,
            samples=before + 1,
            earlier_samples=epoch * length.samples,
            last_batch_size=1,
            epoch_batches=None,
            example_crc32s=(),
        )

    def _skip_passes(self, position: Position) -> None:
        last_start = position.samples - position.last_batch_size
        self._passes = tf_epochs.find_passes(self._batches.given, last_start + 1)
        if self._passes:
            count = last_start // self._passes.samples
            tf_epochs.skip_epochs(self._passes.repeated, count)
            self._skipped = count * self._passes.samples

    def seek(self) -> None:
        """Read on to the checkpoint's position."""
        self._served = self._all_epochs()
        if self._position:
            self._seek_samples(self._position)
        elif self._stored:
            self._seek_batches(self._stored)
        elif self._batches.count and not self._steps:
            self.last_step = self._batches.count * self._epochs

    def _seek_batches(self, stored: Manifest) -> None:
        count = self._batches.count
        place = stored.step - self._first_epoch * (count or 0) - 1
        last = next(itertools.islice(filter(None, self._served), place, None), None)
        self._first_epoch = last.epoch.number if last else self._epochs
        self._read_count = -(-last.end // last.epoch.batch_size) if last else 0
        self.is_other_data = last is None or order_checksum(last.batch) != stored.example_crc32
        if count and not self._steps:
            self.last_step = count * self._epochs

    def _seek_samples(self, position: Position) -> None:
        self._check_length(position)
        self.is_other_data = True
        last_start, end, read = position.samples - position.last_batch_size, self._skipped, 0
        for served in self._served:
            if served is None:
                self._served = itertools.chain([served], self._served)
                break
            if end <= last_start < served.end:
                self.is_other_data = self._differs(_rows(served.batch, last_start - end), position)
            end, read = served.end, read + 1
            if end > position.samples:
                rest = served._replace(batch=_rows(served.batch, position.samples - end))
                self._served, read = itertools.chain([rest], self._served), read - 1
            if end >= position.samples:
                break
        if end + self._batches.batch_size <= position.samples:  # more than drop_remainder can explain
            raise InputError(
                f"The checkpoint is {position.samples:,} samples into its epoch, but an epoch of this data has only "
                f"{end:,}. {_START_ANEW}"
            )
        self._recut_if_shifted()
        self._read_count = read + self._skipped // self._batches.batch_size
        if (count := self._batches.count) and not self._steps and not self._skipped:
            self.last_step = self._first_step - read + count * (self._epochs - position.epoch)

    def _check_length(self, position: Position) -> None:
        """The same place in a later epoch is the same number of samples only if epochs are as long as they were."""
        count, size = self._batches.count, self._batches.batch_size
        if position.epoch and count and _is_other_length(position, count, size):
            raise InputError(
                f"The checkpoint is of other data, with epochs of {position.epoch_batches:,} batches of "
                f"{position.batch_size}, not {count:,} of {size}. {_START_ANEW}"
            )

    def _differs(self, rows: Any, position: Position) -> bool:
        """Augmentation changes some tensors at each reading, so there one equal tensor is enough."""
        found = _example_checksums(rows)
        if found == position.example_crc32s:
            return False
        has_equal = any(ours == theirs for ours, theirs in zip(found, position.example_crc32s, strict=False))
        return not (has_equal and tf_epochs.draws_noise(self._batches.dataset))

    def _recut_if_shifted(self) -> None:
        """A pass that starts in the middle of a batch starts a batch when those before it are skipped."""
        size, specs = self._batches.batch_size, tensors_of(self._batches.element_spec)
        can_join = all(spec.shape[1:].is_fully_defined() for spec in specs)
        if self._passes and self._passes.has_batches_across and self._skipped % size and can_join:
            self._served, self.is_recut = _recut(self._served, size), True

    @property
    def place(self) -> Place:
        return Place(self._first_step, self._first_epoch, max(1, self._read_count))

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """Afterwards, the callbacks find a global generator as at the checkpoint, unless the data draws from it."""
        now = randomness.read_state(())
        yield
        if position := self._position:
            if now.python == position.random_at_epoch.python:
                keras_data.restore_python_random(position.random_at_step.python)
            if now.numpy == position.random_at_epoch.numpy:
                keras_data.restore_numpy_random(position.random_at_step.numpy)

    def _all_epochs(self) -> Iterator[Served | None]:
        first = self._first_epoch
        last = max(self._epochs, first + 1)
        earlier = self._position.earlier_samples if self._position else 0
        for number in itertools.count(first) if self._steps else range(first, last):
            is_first = number == first
            if self._has_spares and not is_first:
                tf_epochs.skip_epochs(self._batches.given, 0, spare=1)
            random = self._random if is_first else randomness.read_state(self._counters)
            total = self._passes.total if self._passes and is_first else None
            epoch, end = None, self._skipped if is_first else 0
            for batch in self._batches.epoch():
                size = _size(batch)
                if epoch is None:
                    # A checkpoint without a position counts batches only.
                    earlier = earlier or number * (self._batches.count or 0) * size
                    epoch = Epoch(number, earlier, size, random)
                end += size
                if total is not None and end >= total:  # the passes that were skipped count too
                    yield Served(_rows(batch, 0, size - (end - total)), epoch, total)
                    break
                yield Served(batch, epoch, end)
            if epoch is None:
                raise InputError(f"The dataset is empty in epoch {number + 1}. Give one that can be read again.")
            yield None
            earlier += total or end

    def __iter__(self) -> Iterator[Served]:
        return filter(None, self.left())

    def left(self) -> Iterator[Served | None]:
        """The batches that are left, with None after each epoch. An epoch is opened only when it is read."""
        if self._steps and self._first_step < self._steps:
            return _first(self._served, self._steps - self._first_step)
        if not self._steps and self._first_epoch < self._epochs:
            first = next(self._served, None)
            if first is not None or self._first_epoch + 1 < self._epochs:
                return itertools.chain([first], self._served)
        is_resized = self._position is not None and self._position.batch_size != self._batches.batch_size
        if is_resized or self.is_other_data:
            cause = "another batch size" if is_resized else "other data, or data in another order"
            raise InputError(
                f"The checkpoint's {self._first_step} steps leave none to train, but they were of {cause}. Raise "
                f"--steps or --epochs, which count from the start of training. {_START_ANEW}"
            )
        return iter(())

    def position_after(self, served: Served) -> Position:
        return Position(
            served.epoch.number,
            served.end,
            served.epoch.earlier_samples,
            _size(served.batch),
            served.epoch.batch_size,
            self._batches.count,
            _example_checksums(served.batch),
            served.epoch.random,
            randomness.read_state(self._counters),
            self._has_spares,
            tuple(self._batches.source.random_at_hooks[: 2 * served.epoch.number]),
        )


def _first(served: Iterator[Served | None], count: int) -> Iterator[Served | None]:
    for found in served:
        yield found
        if found is not None and not (count := count - 1):
            return


def _is_other_length(position: Position, batches: int, size: int) -> bool:
    """Whether the same examples cannot have given both that epoch and one of so many batches."""
    if position.epoch_batches is None:
        return False
    rounding = size if size == position.batch_size else size + position.batch_size
    return abs(position.epoch_batches * position.batch_size - batches * size) >= rounding


def _size(batch: Any) -> int:
    return int(tensors_of(batch)[0].shape[0])


def _rows(batch: Any, start: int, stop: int | None = None) -> Any:
    with tf.device(HOST_DEVICE):
        return keras.tree.map_structure(lambda tensor: None if tensor is None else tensor[start:stop], batch)


def _example_checksums(batch: Any) -> tuple[int, ...]:
    return tuple(batch_checksum([tensor]) for tensor in tensors_of(_rows(batch, 0, 1)))


def _recut(served: Iterator[Served | None], size: int) -> Iterator[Served | None]:
    """Join and cut the first epoch's batches so that each has `size` rows."""
    held: Served | None = None
    for found in served:
        if found is None:
            served = itertools.chain([found], served)
            break
        held = found._replace(batch=_joined(held.batch, found.batch)) if held else found
        if (spare := _size(held.batch) - size) >= 0:
            yield Served(_rows(held.batch, 0, size), held.epoch, held.end - spare)
            held = held._replace(batch=_rows(held.batch, size)) if spare else None
    if held:
        yield held
    yield from served


def _joined(first: Any, second: Any) -> Any:
    with tf.device(HOST_DEVICE):
        return keras.tree.map_structure(lambda a, b: None if a is None else tf.concat([a, b], 0), first, second)
