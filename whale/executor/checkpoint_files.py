"""Write and read a checkpoint's folder. Each host touches only its own shards, one at a time."""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.executor.network import Network, checksum
from whale.executor.shards import Shards, slices, whole_box
from whale.ir import records
from whale.ir.checkpoint import FORMAT, Manifest, StoredPart, StoredVariable
from whale.ir.layout import Box, extent
from whale.profiler import keras_internals
from whale.profiler.optimizer import optimizers_of, state_of
from whale.profiler.tf_views import Fixed

MANIFEST, UNFINISHED = "checkpoint.json", ".unfinished-"
_READ_BYTES = 1 << 24


class Contents(NamedTuple):
    heading: Manifest  # without what says where things are stored
    variables: Sequence[keras.Variable]
    shards: Shards
    extras: Mapping[str, bytes]  # the first host's are kept


def write(folder: Path, contents: Contents) -> str | None:
    """Make the folder appear whole or not at all. Return the cause if it did not, on every host."""
    network, scratch = Network.current, folder.with_name(UNFINISHED + folder.name)
    try:
        own = _write_own(scratch, contents, network.rank)
    except OSError as error:
        own = {"failure": error.strerror or str(error)}
    except KeyboardInterrupt:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    found = network.gather("checkpoint", own)
    failure = next((report["failure"] for report in found if "failure" in report), None)
    if network.rank == 0:
        try:
            if not failure:
                _commit(scratch, folder, _manifest(contents, found))
        except OSError as error:
            failure = error.strerror or str(error)
        shutil.rmtree(scratch, ignore_errors=True)
    return network.gather("end of a checkpoint", failure)[0]


def write_unaided(folder: Path, contents: Contents, run_id: str) -> str | None:
    """The same for hosts that can no longer talk. Each lists its parts in a file, and the last one commits."""
    network, scratch = Network.current, folder.with_name(f"{UNFINISHED}{folder.name}-{run_id}")
    lists = [scratch / f"parts-{rank}.json" for rank in range(network.size)]
    try:
        draft = lists[network.rank].with_suffix(".draft")
        draft.write_text(json.dumps(_write_own(scratch, contents, network.rank)))
        draft.rename(lists[network.rank])
        with suppress(FileNotFoundError, FileExistsError):  # another host is yet to write, or commits
            by_host = [json.loads(path.read_bytes()) for path in lists]
            (scratch / MANIFEST).touch(exist_ok=False)
            for path in lists:
                path.unlink()
            _commit(scratch, folder, _manifest(contents, by_host))
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        return error.strerror or str(error)
    return None


def _write_own(folder: Path, contents: Contents, rank: int) -> dict[str, Any]:
    """Return, as JSON, where this host has put its parts of each variable, and the extras."""
    folder.mkdir(exist_ok=True)
    with (folder / f"host-{rank}.bin").open("wb") as file:

        def append(bounds: Box, values: np.ndarray) -> object:
            values = np.ascontiguousarray(values)
            stored = StoredPart(bounds, rank, file.tell(), values.nbytes, checksum(values))
            file.write(values.reshape(-1).view(np.uint8).data)
            return records.to_json(stored)

        parts = [
            [append(part.bounds, part.read()) for part in contents.shards.parts(variable) if part.host == rank]
            for variable in contents.variables
        ]
        extras = {
            name: append(((0, len(data)),), np.frombuffer(data, np.uint8)) for name, data in contents.extras.items()
        }
        file.flush()
        os.fsync(file.fileno())
    return {"parts": parts, "extras": extras}


def _manifest(contents: Contents, by_host: Sequence[Mapping[str, Any]]) -> Manifest:
    stored, extras = [], []
    for variable, *lists in zip(contents.variables, *(host["parts"] for host in by_host), strict=True):
        parts = tuple(records.from_json(StoredPart, part, "A part") for found in lists for part in found)
        dtype = keras_internals.storage_dtype(variable)
        stored.append(StoredVariable(variable.path, tuple(variable.shape), dtype, parts))
    for name, found in by_host[0]["extras"].items():
        part = records.from_json(StoredPart, found, "A part")
        extras.append(StoredVariable(name, (part.size_bytes,), "uint8", (part,)))
    return replace(contents.heading, variables=tuple(stored), extras=tuple(extras))


def _commit(scratch: Path, folder: Path, manifest: Manifest) -> None:
    with (scratch / MANIFEST).open("w") as file:
        json.dump(records.to_json(manifest), file)
        file.flush()
        os.fsync(file.fileno())
    _sync(scratch)
    shutil.rmtree(folder, ignore_errors=True)  # a damaged checkpoint of the same step
    scratch.rename(folder)
    _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Checkpoint | None:
        """Return None if it is damaged. The hosts share the work of checking its files."""
        network = Network.current
        try:
            document = json.loads((folder / MANIFEST).read_bytes())
        except (OSError, ValueError):
            document = None
        if isinstance(document, dict) and "format" in document:
            records.check_format(document, FORMAT, f"The checkpoint {folder}")
        try:
            found = cls(folder, records.from_json(Manifest, document, f"The checkpoint {folder}"))
            parts = [part for one in (*found.manifest.variables, *found.manifest.extras) for part in one.parts]
            is_whole = all(map(found._is_intact, parts[network.rank :: network.size]))
        except (OSError, InputError):
            is_whole = False
        return found if all(said for (said,) in network.meet("check of a checkpoint", is_whole)) else None

    def _is_intact(self, part: StoredPart) -> bool:
        crc = 0
        with (self.folder / f"host-{part.host}.bin").open("rb") as file:
            file.seek(part.offset)
            for start in range(0, part.size_bytes, _READ_BYTES):
                crc = zlib.crc32(file.read(min(_READ_BYTES, part.size_bytes - start)), crc)
        return crc == part.crc32

    def pairs(self, model: keras.Model, state: Sequence[keras.Variable]) -> list[tuple[keras.Variable, StoredVariable]]:
        """Match by position, since Keras's automatic names depend on what was built before.

        The learning rate is left out: it is a setting of the code, which Keras happens to keep in a variable.
        """
        weights, optimizer, causes = len(model.variables), optimizer_name(model), []
        ours = [v for index, v in enumerate(state) if index < weights or not is_rate(v.path)]
        stored = [v for index, v in enumerate(self.manifest.variables) if index < weights or not is_rate(v.name)]
        if self.manifest.optimizer != optimizer:
            causes.append(f"its optimizer is {self.manifest.optimizer}, not {optimizer}")
        return self._matched(ours, stored, causes)

    def _matched(
        self, ours: Sequence[keras.Variable], stored: Sequence[StoredVariable], causes: list[str]
    ) -> list[tuple[keras.Variable, StoredVariable]]:
        for variable, theirs in zip(ours, stored, strict=False):
            shape, dtype = tuple(variable.shape), keras_internals.storage_dtype(variable)
            if (theirs.shape, theirs.dtype) != (shape, dtype):
                causes.append(
                    f"it has {theirs.name} as {theirs.dtype} {theirs.shape}, not {variable.path} as {dtype} {shape}"
                )
        if len(stored) != len(ours):
            causes.append(f"it has {len(stored)} variables, not {len(ours)}")
        if causes:
            raise InputError(
                f"The checkpoint {self.folder} is of another model: {causes[0]}. Use the model that wrote it, or "
                "another --checkpoint-dir."
            )
        return list(zip(ours, stored, strict=True))

    def load(self, pairs: Sequence[tuple[keras.Variable, StoredVariable]], shards: Shards) -> None:
        for variable, stored in pairs:
            shards.load(variable, partial(self._read, stored))

    def load_into(self, model: keras.Model) -> None:
        """Put whole variables into a plain Keras model and its optimizers."""
        for variable, stored in self.pairs(model, state_of(model)):
            keras_internals.store_value(variable, self._constant(stored, whole_box(variable)))

    def lend_weights(self, model: keras.Model) -> None:
        """Give a model the checkpoint's weights. Each is read only when it is needed, so no host holds them all."""
        count = len(model.variables)
        # What follows the model's variables is an optimizer's count of steps.
        ends = (n for n, stored in enumerate(self.manifest.variables) if n >= count and is_step_count(stored.name))
        theirs = self.manifest.variables[: next(ends, None)]
        for variable, stored in self._matched(model.variables, theirs, []):
            values = partial(self._constant, stored, whole_box(variable))
            if tf.as_dtype(stored.dtype).is_floating:
                keras_internals.views([variable])[0].follow(Fixed(values))
            else:
                keras_internals.store_value(variable, values())

    def extras(self) -> dict[str, bytes]:
        return {extra.name: self._read(extra, ((0, extra.shape[0]),)).tobytes() for extra in self.manifest.extras}

    def _constant(self, variable: StoredVariable, wanted: Box) -> tf.Tensor:
        return tf.constant(self._read(variable, wanted))

    def _read(self, variable: StoredVariable, wanted: Box) -> np.ndarray:
        values = np.empty(extent(wanted), tf.as_dtype(variable.dtype).as_numpy_dtype)
        filled = 0
        for part in variable.parts:
            shared = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(wanted, part.bounds, strict=True))
            if all(start < stop for start, stop in shared):
                path = self.folder / f"host-{part.host}.bin"
                held = np.memmap(path, np.uint8, "r", part.offset, part.size_bytes).view(values.dtype)
                piece = held.reshape(extent(part.bounds))[_within(shared, part.bounds)]
                values[_within(shared, wanted)] = piece
                filled += piece.size
        if filled != values.size:
            raise InputError(
                f"The checkpoint {self.folder} lacks part of {variable.name}. Delete it to use an older one."
            )
        return values


def optimizer_name(model: keras.Model) -> str:
    return "+".join(type(found).__name__ for found in optimizers_of(model))


def is_rate(path: str) -> bool:
    return path.rpartition("/")[2] == "learning_rate"


def is_step_count(path: str) -> bool:
    return path.rpartition("/")[2] == "iteration"


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return slices(tuple((a[0] - b[0], a[1] - b[0]) for a, b in zip(inner, outer, strict=True)))
