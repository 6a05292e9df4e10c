"""A checkpoint's manifest. It says where each box of each variable is, and nothing of the plan that wrote it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from whale.ir.layout import Box

FORMAT = 1


@dataclass(frozen=True)
class StoredPart:
    """Values in row-major order, little-endian, at an offset in the file `host-N.bin`."""

    bounds: Box
    host: int
    offset: int
    size_bytes: int
    crc32: int


@dataclass(frozen=True)
class StoredVariable:
    name: str
    shape: tuple[int, ...]
    dtype: str
    parts: tuple[StoredPart, ...]


class Seed(NamedTuple):
    value: int
    is_drawn: bool  # by Whale, since the user chose none


Counters = tuple[tuple[int, ...], ...]  # the values of some small integer variables


@dataclass(frozen=True)
class RandomState:
    """Of the generators that a dataset can draw from."""

    python: tuple[int, ...]  # the Mersenne Twister's words, and then its place in them
    numpy: tuple[int, ...]
    tensorflow: tuple[int, ...]  # of its eager ops
    counters: Counters


@dataclass(frozen=True)
class Position:
    """Where the last batch that was trained on ends."""

    epoch: int  # from 0
    samples: int  # from the start of that epoch
    earlier_samples: int  # in the epochs before it
    last_batch_size: int
    batch_size: int  # that of the epoch's first batch
    epoch_batches: int | None  # if TensorFlow knows it
    example_crc32s: tuple[int, ...]  # of each tensor of the last batch's first example
    random_at_epoch: RandomState  # at its start
    random_at_step: RandomState
    has_spare_iterators: bool = False  # whether one was opened and not read after each epoch, as Keras's `fit` does
    random_at_hooks: tuple[tuple[int, ...], ...] = ()  # Python's and NumPy's, at each earlier hook of a PyDataset


@dataclass(frozen=True)
class Manifest:
    """The earliest checkpoints lack the fields that have a default."""

    format: int
    step: int  # without a position, also the data's, in batches from the start of training
    seed: int
    example_crc32: int  # of that step's first example, to tell whether the data comes in the same order again
    optimizer: str
    variables: tuple[StoredVariable, ...]  # the model's, in Keras's order, and then the optimizer's
    is_seed_drawn: bool = True
    position: Position | None = None
    counters: Counters = ()  # of the generators that the model draws from, and does not list
    extras: tuple[StoredVariable, ...] = ()  # as bytes: the epoch's metrics, the history and the callbacks' state
