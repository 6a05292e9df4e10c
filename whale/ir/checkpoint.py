"""A checkpoint's manifest. It says where each box of each variable is, and nothing of the plan that wrote it."""

from __future__ import annotations

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Manifest:
    format: int
    step: int  # also the data's position, in batches from the start of training
    seed: int
    example_crc32: int  # of that step's first example, to tell whether the data comes in the same order again
    optimizer: str
    variables: tuple[StoredVariable, ...]  # the model's, in Keras's order, and then the optimizer's
