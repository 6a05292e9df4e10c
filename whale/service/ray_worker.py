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
from importlib import metadata
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from whale.errors import PeerError, StoppedError, UnsavedConfigError, UserCodeError, WhaleError
from whale.service import runs
from whale.service.progress import reporting_to

_READ_BYTES = 32 << 20


class Failure(NamedTuple):
    """Plain data, so that the driver needs no TensorFlow to read it."""

    message: str
    exit_status: int = 1
    is_echo: bool = False  # another host failed first
    is_final: bool = False  # a restart would not help


class Worker:
    def __init__(self, job: str) -> None:
        self._reports: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._watcher = runs.Watcher(
            lambda plan: self._reports.put(("plan", plan.to_dict())),
            lambda step: self._reports.put(("step", step)),
            lambda run: self._reports.put(("end", run.to_dict())),
        )
        self._job, self._folder = job, Path()

    def settle(self, archive: bytes, attempt: int) -> tuple[str, str]:
        """Unpack the working folder, and return Whale's version and an address for TensorFlow."""
        import ray

        for earlier in range(attempt):  # a worker that was killed left its folder
            for path in Path(tempfile.gettempdir()).glob(f"whale-{self._job}-{earlier}-*"):
                shutil.rmtree(path, ignore_errors=True)
        self._folder = Path(tempfile.mkdtemp(prefix=f"whale-{self._job}-{attempt}-"))
        (self._folder / "work").mkdir()
        (self._folder / "saved").mkdir()
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            packed.extractall(self._folder / "work", filter="data")
        os.chdir(self._folder / "work")
        sys.path.insert(0, os.getcwd())
        with socket.socket() as probe:
            probe.bind(("", 0))
            return metadata.version("whale-planner"), f"{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def train(self, request: bytes, addresses: list[str], rank: int, save: str | None) -> Failure | None:
        """The request is unpickled here, since its functions may come from the working folder."""
        tasks = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
        os.environ["TF_CONFIG"] = json.dumps(tasks)
        try:
            with reporting_to(lambda message: self._reports.put(("progress", message))):
                runs.execute(pickle.loads(request), save and self._folder / "saved" / save, self._watcher)
        except WhaleError as error:
            if isinstance(error, UserCodeError):
                traceback.print_exception(error.__cause__)
            is_final = error.exit_status != 1 or isinstance(error, StoppedError | UnsavedConfigError)
            return Failure(str(error), error.exit_status, isinstance(error, PeerError), is_final)
        except Exception as error:
            traceback.print_exc()
            return Failure(f"{type(error).__name__}: {error}")
        return None

    def reports(self, stop: bool) -> list[tuple[str, Any]]:
        if stop:
            self._watcher.stop.set()
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def saved(self) -> list[str]:
        return [path.name for path in (self._folder / "saved").iterdir()]

    def read(self, name: str, offset: int) -> bytes:
        with (self._folder / "saved" / name).open("rb") as file:
            file.seek(offset)
            return file.read(_READ_BYTES)

    def leave(self) -> None:
        if self._folder != Path():
            shutil.rmtree(self._folder, ignore_errors=True)
