"""One host of a job on Ray. It does what `whale run` does under TF_CONFIG, and keeps its reports for the driver."""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
import socket
import sys
import tarfile
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from whale.errors import (
    DivergedError,
    FolderInUseError,
    PeerError,
    SavedElsewhereError,
    StoppedError,
    UserCodeError,
    WhaleError,
)
from whale.remote.outputs import Stamp, stamp_of, stamps
from whale.service.progress import reporting_to
from whale.service.training import runs

_READ_BYTES = 32 << 20


class Failure(NamedTuple):
    """Whale's errors are pickled without their causes, so the driver needs no TensorFlow to read one."""

    error: WhaleError
    is_final: bool = False  # a restart would not help
    is_echo: bool = False  # another host failed first


class Saved(NamedTuple):
    path: str
    config_problem: str = "Keras cannot save the model's config."  # if only weights were saved in place of a model


class Worker:
    def __init__(self, job: str) -> None:
        self._reports: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._watcher = runs.Watcher(
            on_plan=lambda plan: self._reports.put(("plan", plan.to_dict())),
            on_step=lambda step: self._reports.put(("step", step)),
            on_epoch=lambda epoch: self._reports.put(("epoch", epoch)),
            on_end=lambda run: self._reports.put(("end", replace(run, losses=()).to_dict())),
        )
        self._job, self._folder, self._attempt = job, Path(), 0
        self._saved: Saved | None = None
        self._unpacked: dict[str, Stamp] = {}

    def settle(self, archive: bytes, attempt: int) -> tuple[str, str]:
        """Unpack the working folder, and return Whale's version and an address for TensorFlow."""
        import ray

        for earlier in range(attempt):  # a worker that was killed left its folder
            for path in Path(tempfile.gettempdir()).glob(f"whale-{self._job}-{earlier}-*"):
                shutil.rmtree(path, ignore_errors=True)
        self._attempt = attempt
        self._folder = Path(tempfile.mkdtemp(prefix=f"whale-{self._job}-{attempt}-"))
        (self._folder / "work").mkdir()
        (self._folder / "saved").mkdir()
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            packed.extractall(self._folder / "work", filter="data")
        self._unpacked = stamps(self._folder / "work")
        os.chdir(self._folder / "work")
        sys.path.insert(0, os.getcwd())
        with socket.socket() as probe:
            probe.bind(("", 0))
            return metadata.version("whale-planner"), f"{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def train(self, pickled: bytes, addresses: list[str], rank: int) -> Failure | None:
        """The request is unpickled here, since its functions may come from the working folder."""
        tasks = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
        os.environ["TF_CONFIG"] = json.dumps(tasks)
        try:
            request = pickle.loads(pickled)
            if request.save is not None:  # on the driver's machine, which fetches the file from here
                self._saved = Saved(str(self._folder / "saved" / Path(request.save).name))
                request = replace(request, save=self._saved.path)
            if request.log_dir is not None:
                request = replace(request, log_dir=self._folder / "logs")
            with reporting_to(lambda message: self._reports.put(("progress", message))):
                runs.execute(request, self._watcher)
        except SavedElsewhereError as error:  # the driver fetches the file from there
            self._saved = Saved(error.path, str(error.__cause__)) if error.__cause__ else Saved(error.path)
        except FolderInUseError as error:  # perhaps by a worker of the last attempt, which is still being ended
            return Failure(error, is_final=self._attempt == 0)
        except WhaleError as error:
            if isinstance(error, UserCodeError):
                traceback.print_exception(error.__cause__)
            is_final = error.exit_status != 1 or isinstance(error, StoppedError | DivergedError)
            return Failure(error, is_final, isinstance(error, PeerError))
        except Exception as error:
            traceback.print_exc()
            return Failure(WhaleError(f"{type(error).__name__}: {error}"))
        return None

    def reports(self, stop: bool) -> list[tuple[str, Any]]:
        if stop:
            self._watcher.stop.set()
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def saved(self) -> Saved | None:
        return self._saved if self._saved and os.path.exists(self._saved.path) else None

    def read(self, offset: int) -> bytes:
        assert self._saved is not None
        with open(self._saved.path, "rb") as file:
            file.seek(offset)
            return file.read(_READ_BYTES)

    def written(self, folder: str) -> dict[str, Stamp]:
        """The files that the run has made or changed in `work` or in `logs`, or beside the model in `saved`."""
        if folder == "saved":
            return {name: stamp for name, stamp in stamps(self._folder / folder).items() if name.endswith(".json")}
        unpacked = self._unpacked if folder == "work" else {}
        return {name: stamp for name, stamp in stamps(self._folder / folder).items() if unpacked.get(name) != stamp}

    def read_written(self, folder: str, name: str, stamp: Stamp, offset: int) -> bytes | None:
        """None if the file has changed since it had that stamp."""
        path = self._folder / folder / name
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            data = file.read(_READ_BYTES)
            return data if stamp_of(path) == stamp else None
        return None

    def leave(self) -> None:
        if self._folder != Path():
            shutil.rmtree(self._folder, ignore_errors=True)
