"""Where jobs keep their files, and the locks that tell whether their processes live."""

from __future__ import annotations

import fcntl
import math
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from whale.api.jobs.disk import Disk
from whale.errors import InputError
from whale.remote.outputs import stamps
from whale.store.database import home


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[int | None]:
    """Yield the descriptor that holds the lock, or None if another does. A child that inherits it keeps the lock."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            descriptor = file.fileno()
        except BlockingIOError:
            descriptor = None
        yield descriptor


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"  # the uploaded folder
        self.request = path / "request.json"
        self.lock = path / "lock"  # its supervisor holds it, and keeps touching it
        self.log_dir = path / "logs"
        self.checkpoints = path / "checkpoints"
        self.home = path / "home"  # the WHALE_HOME of the job's code
        self.restarts = path / "restarts"  # a line for each resumption since the job was submitted or retried
        self.reserve = path / "reserve"  # holds some of the disk, so that the job's end can be recorded on a full one

    def clear_scratch(self) -> None:
        """Remove what only a running job needs."""
        self.reserve.unlink(missing_ok=True)
        for path in self.home.glob("whale.db*"):
            path.unlink(missing_ok=True)

    def last_checkpoint(self) -> tuple[int, Path] | None:
        """Its step and its folder. A checkpoint gets such a name only once it is whole."""
        found = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in self.checkpoints.glob("step-*"))
        return max(((int(match[1]), path) for match, path in found if match), default=None)

    def last_seen_at(self) -> datetime | None:
        """When its supervisor was last alive."""
        return datetime.fromtimestamp(self.lock.stat().st_mtime, UTC) if self.lock.exists() else None

    def outputs(self) -> dict[str, Path]:
        """The job's logs and, under `files`, what its code has written in its working folder."""
        found = {name: self.log_dir / name for name in stamps(self.log_dir)}
        unpacked_ns = self.request.stat().st_mtime_ns if self.request.exists() else math.inf
        written = (name for name, stamp in stamps(self.work).items() if stamp.changed_ns > unpacked_ns)
        return found | {f"files/{name}": self.work / name for name in written}

    def is_writing_checkpoint(self) -> bool:
        return any(self.checkpoints.glob(".unfinished-step-*"))


@dataclass(frozen=True)
class Site:
    """One WHALE_HOME's jobs. Several sites can share a database, and each runs the jobs whose files it holds."""

    path: Path
    id: str

    @classmethod
    def open(cls) -> Site:
        path = home() / "jobs"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(path / "lock", wait=True):
                name = path / "site"
                if not name.exists() or not name.read_text().strip():
                    name.write_text(secrets.token_hex(8))
                return cls(path, name.read_text().strip())
        except OSError as error:
            raise InputError(
                f"Cannot write in {path}: {error.strerror}. Set WHALE_HOME to a folder of yours."
            ) from None

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    def disk(self) -> Disk:
        return Disk.of(self.path)

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self.path / job_id)
