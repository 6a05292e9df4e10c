"""A job's folder of checkpoints: which one to resume from, when to write the next, and which to keep."""

from __future__ import annotations

import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whale.errors import InputError, StoppedError, WhaleError
from whale.executor import checkpoint_files
from whale.executor.checkpoint_files import UNFINISHED, Checkpoint
from whale.executor.feeding import order_checksum
from whale.executor.network import Network
from whale.executor.trainer import Trainer
from whale.ir.checkpoint import FORMAT, Manifest

_KEPT = 2
_EVERY_S = 600  # when no number of steps is given
_SHARED_WITHIN_S = 10  # a network file system may take a while to show a new file

_log = logging.getLogger(__name__)


class Checkpoints:
    """`stop`, on any host, asks all for a last checkpoint."""

    def __init__(self, folder: Path, every: int | None, stop: threading.Event | None = None) -> None:
        self._folder, self._every, self._network = folder, every, Network.current
        self._stop = stop or threading.Event()
        self._check_folder()
        self.latest = newest_whole(folder)
        self.seed = self.latest.manifest.seed if self.latest else 0
        self._saved_step, self._saved_at = self.first_step, time.monotonic()
        self._step, self._batch = self.first_step, None

    @property
    def first_step(self) -> int:
        """How many steps were done before this run."""
        return self.latest.manifest.step if self.latest else 0

    def _check_folder(self) -> None:
        """Refuse before training what would fail at the first checkpoint."""
        probe = self._folder / self._network.gather("choice of a name", f".probe-{secrets.token_hex(8)}")[0]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._network.rank == 0:
                probe.touch()
        except OSError as error:
            raise InputError(
                f"Cannot write checkpoints in {self._folder}: {error.strerror}. Name a folder that you can write to."
            ) from None
        self._network.meet("look at the checkpoints' folder")
        deadline = time.monotonic() + _SHARED_WITHIN_S
        while probe not in self._folder.iterdir() and time.monotonic() < deadline:
            time.sleep(0.2)
        seen = self._network.meet("report on the checkpoints' folder", probe.exists())
        probe.unlink(missing_ok=True)
        if (False,) in seen:
            raise InputError(
                f"{self._folder} on {self._network.hosts.name(seen.index((False,)))} is not the first host's folder. "
                "Put --checkpoint-dir on a file system that all hosts share."
            )

    def resume(self, trainer: Trainer, first: Any, batches: Iterator[Any]) -> None:
        """Load the state, and read on through the batches that have been trained on."""
        if self.latest is None:
            return
        self.latest.check_fits(trainer.state, trainer.model.optimizer)
        trainer.step_for(first)  # which makes the optimizer's shards
        self.latest.load(trainer.state, trainer.shards)
        _tell("Resuming from %s.", self.latest.folder)
        count, last = 0, None
        while count < self.first_step and (batch := next(batches, None)) is not None:
            count, last = count + 1, batch
        if count == self.first_step and order_checksum(last) != self.latest.manifest.example_crc32:
            _tell(
                "Note: batch %d is not the one that was trained on, so the data or its order has changed. Training "
                "goes on from there, but this epoch may repeat or miss examples.",
                count,
            )

    def after_step(self, trainer: Trainer, step: int, batch: Any) -> None:
        self._step, self._batch = step, batch
        is_due = step % self._every == 0 if self._every else time.monotonic() > self._saved_at + _EVERY_S
        dues, stops = zip(*self._network.meet("end of a step", is_due, self._stop.is_set()), strict=True)
        if any(stops):
            raise self.finish(trainer) or StoppedError(
                f"Stopped on request after step {step}, with a checkpoint in {self._folder}. Run the same command to "
                "go on."
            )
        if any(dues) and (failure := self._write(trainer)):
            _tell("Note: %s Training goes on.", failure)

    def finish(self, trainer: Trainer) -> WhaleError | None:
        """Write the last checkpoint. An error is returned, so that the model can still be saved elsewhere first."""
        failure = self._write(trainer) if self._step != self._saved_step else None
        return WhaleError(f"{failure} Free some space, and run the same command again.") if failure else None

    def _write(self, trainer: Trainer) -> str | None:
        step, optimizer = self._step, type(trainer.model.optimizer).__name__
        heading = Manifest(FORMAT, step, self.seed, order_checksum(self._batch), optimizer, ())
        failure = checkpoint_files.write(self._folder / f"step-{step:09d}", heading, trainer.state, trainer.shards)
        self._saved_at = time.monotonic()
        if failure:
            earlier = f" That of step {self._saved_step} is whole." * bool(self._saved_step)
            return f"The checkpoint of step {step} could not be written in {self._folder}: {failure}.{earlier}"
        self._saved_step = step
        if self._network.rank == 0:
            older = [path for number, path in _listed(self._folder) if number <= step][_KEPT:]
            cut_off = [path for number, path in _listed(self._folder, UNFINISHED) if number <= step]
            for path in older + cut_off:
                shutil.rmtree(path, ignore_errors=True)
        return None


def _listed(folder: Path, prefix: str = "") -> list[tuple[int, Path]]:
    """Newest first."""
    matches = ((re.fullmatch(rf"{re.escape(prefix)}step-(\d+)", path.name), path) for path in folder.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def newest_whole(folder: Path) -> Checkpoint | None:
    names = Network.current.gather("list of checkpoints", [path.name for _, path in _listed(folder)])[0]
    for step, _ in _listed(folder, UNFINISHED)[:1]:
        _tell("Note: the checkpoint of step %d was cut off while it was written, and is not used.", step)
    for name in names:
        if found := Checkpoint.open(folder / name):
            return found
        _tell("Note: the checkpoint %s is damaged, and is not used.", folder / name)
    if names:
        raise InputError(f"Every checkpoint in {folder} is damaged. Restore one, or delete them to start again.")
    return None


def _tell(message: str, *values: object) -> None:
    if Network.current.rank == 0:
        _log.warning(message, *values)
