"""A job's folder of checkpoints: which one to resume from, when to write the next, and which to keep."""

from __future__ import annotations

import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from whale.errors import InputError, StoppedError, WhaleError
from whale.executor import checkpoint_files
from whale.executor.checkpoint_files import UNFINISHED, Checkpoint, Contents
from whale.executor.feeding import order_checksum
from whale.executor.network import Network
from whale.executor.randomness import ModelCounters
from whale.executor.stream import Served, Stream
from whale.executor.trainer import Trainer
from whale.ir.checkpoint import FORMAT, Manifest, Seed
from whale.profiler.trace import Trace

_KEPT = 2
_EVERY_S = 600  # when no number of steps is given
_SHARED_WITHIN_S = 10  # a network file system may take a while to show a new file

_log = logging.getLogger(__name__)


class Checkpoints:
    """`stop`, on any host, asks all for a last checkpoint."""

    def __init__(self, folder: Path, every: int | None, stop: threading.Event | None = None) -> None:
        self._folder, self._every, self._network = folder, every, Network.current
        self._stop = stop or threading.Event()
        self._run_id = self._network.gather("choice of a name", secrets.token_hex(8))[0]
        self._check_folder()
        self.latest = newest_whole(folder)
        self.first_step = self.latest.manifest.step if self.latest else 0  # how many steps were done before this run
        self._step = self._saved_step = self._tried_step = self.first_step
        self._saved_at = time.monotonic()

    def _check_folder(self) -> None:
        """Refuse before training what would fail at the first checkpoint."""
        probe = self._folder / f".probe-{self._run_id}"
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

    def start(self, stream: Stream, seed: Seed, extras: Callable[[], Mapping[str, bytes]]) -> None:
        """`extras` gives what a checkpoint holds besides the variables."""
        self._stream, self._seed, self._extras = stream, seed, extras

    def follow(self, trainer: Trainer, trace: Trace) -> None:
        """The trainer's first step has been built, from `trace`."""
        self._trainer, self._counters = trainer, ModelCounters(trainer, trace)

    def check_model(self) -> None:
        if self.latest:
            self.latest.pairs(self._trainer.model, self._trainer.state)

    def load_variables(self) -> None:
        assert self.latest is not None
        self.latest.load(self.latest.pairs(self._trainer.model, self._trainer.state), self._trainer.shards)
        self._counters.restore(self.latest.manifest.counters)
        _tell("Resuming from %s.", self.latest.folder)

    def note_other_data(self) -> None:
        _tell(
            "Note: the last batch before the checkpoint is not where it was, so the data or its order has changed. "
            "Training goes on from the same number of samples."
        )

    def record(self, step: int, served: Served) -> None:
        """A step is whole. What a checkpoint of it needs is read now, since a step that fails draws numbers too."""
        self._step, self._served, self._counted = step, served, self._counters.read()

    def after_step(self, check: Callable[[], None]) -> WhaleError | None:
        """Write a checkpoint if one is due and `check` passes. Return the error that ends the run, if it is to stop."""
        is_due = self._step % self._every == 0 if self._every else time.monotonic() > self._saved_at + _EVERY_S
        dues, stops = zip(*self._network.meet("end of a step", is_due, self._stop.is_set()), strict=True)
        if any(dues) or any(stops):
            check()
        if any(stops):
            return self.stop()
        if any(dues) and (failure := self._write()):
            _tell("Note: %s Training goes on.", failure)
        return None

    def is_stop_wanted(self, can_stop: Callable[[], bool]) -> bool:
        """Between checkpoints: whether a host was asked to stop, and all can."""
        if (True,) not in self._network.meet("look for a request to stop", self._stop.is_set()):
            return False
        return (False,) not in self._network.meet("decision to stop", can_stop())

    def stop(self) -> WhaleError:
        return self.finish() or StoppedError(
            f"Stopped on request after step {self._step}, with a checkpoint in {self._folder}. Run the same "
            "command to go on."
        )

    def finish(self) -> WhaleError | None:
        """Write the last checkpoint. An error is returned, so that the model can still be saved elsewhere first."""
        failure = self._write() if self._step != self._saved_step else None
        return WhaleError(f"{failure} Free some space, and run the same command again.") if failure else None

    @property
    def is_behind(self) -> bool:
        """Whether there is a step that no write has been tried for."""
        return self._step != self._tried_step

    def rescue(self) -> None:
        """After a failure, write the last whole step without a word to the other hosts, who do the same."""
        path = self._path()
        failure = checkpoint_files.write_unaided(path, self._contents(), self._run_id)
        if failure:
            _log.warning("Note: %s", self._unwritten(failure))
        elif path.is_dir():
            _log.warning("The last whole step is in the checkpoint %s.", path)
            self._drop_older()

    def _path(self) -> Path:
        return self._folder / f"step-{self._step:09d}"

    def _contents(self) -> Contents:
        heading = Manifest(
            format=FORMAT,
            step=self._step,
            seed=self._seed.value,
            example_crc32=order_checksum(self._served.batch),
            optimizer=checkpoint_files.optimizer_name(self._trainer.model),
            variables=(),
            is_seed_drawn=self._seed.is_drawn,
            position=self._stream.position_after(self._served),
            counters=self._counted,
        )
        return Contents(heading, self._trainer.state, self._trainer.shards, self._extras())

    def _write(self) -> str | None:
        self._tried_step = self._step
        failure = checkpoint_files.write(self._path(), self._contents())
        self._saved_at = time.monotonic()
        if failure:
            return self._unwritten(failure)
        self._saved_step = self._step
        if self._network.rank == 0:
            self._drop_older()
        return None

    def _unwritten(self, cause: str) -> str:
        earlier = f" That of step {self._saved_step} is whole." if self._saved_step else ""
        return f"The checkpoint of step {self._step} could not be written in {self._folder}: {cause}.{earlier}"

    def _drop_older(self) -> None:
        older = [path for number, path in _listed(self._folder) if number <= self._step][_KEPT:]
        cut_off = [path for number, path in _listed(self._folder, UNFINISHED) if number <= self._step]
        for path in older + cut_off:
            shutil.rmtree(path, ignore_errors=True)

    def what_stays(self) -> str:
        return f" The checkpoint of step {self._saved_step} in {self._folder} is kept." if self._saved_step else ""


def _listed(folder: Path, prefix: str = "") -> list[tuple[int, Path]]:
    """Newest first."""
    name = rf"{re.escape(prefix)}step-(\d+)(-[0-9a-f]+)?" if prefix else r"step-(\d+)"
    matches = ((re.fullmatch(name, path.name), path) for path in folder.iterdir())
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


def newest_in(folder: Path) -> Checkpoint:
    checkpoint = newest_whole(folder) if folder.is_dir() else None
    if checkpoint is None:
        raise InputError(f"There is no checkpoint in {folder}. Name the folder that `whale run --checkpoint-dir` had.")
    return checkpoint


def _tell(message: str, *values: object) -> None:
    if Network.current.rank == 0:
        _log.warning(message, *values)
