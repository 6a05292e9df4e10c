"""Watch one job from start to end. This process talks only to the store, so the job outlives the service.

It runs none of the user's code, so it can still say what happened when that code crashes or will not stop.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from whale.api.jobs.disk import reserve
from whale.api.jobs.environment import job_environment
from whale.api.jobs.files import JobFolder
from whale.api.jobs.journal import Journal
from whale.api.jobs.resumption import resume
from whale.api.processes import describe_exit
from whale.store import copying, jobs
from whale.store.database import StoreError
from whale.store.tables import JobStatus

_RUNNER = ("-P", "-u", "-X", "faulthandler", "-m", "whale.api.jobs.runner")  # a crash in C leaves a traceback too
_FLUSH_S = 0.25
_GRACE_S = 5  # between SIGTERM and SIGKILL, besides the time for a step
_CHECKPOINT_GRACE_S = 600  # the same, while a checkpoint is being written
_STORE_PATIENCE_S = 3600  # for which a finished job waits for the database to come back


class Supervisor:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._id, self._journal = folder.path.name, Journal(folder.path.name)
        self._cancelled_at: float | None = None
        self._wrote_at = -math.inf  # when a checkpoint was last seen being written
        self._prepare()
        events, their_events = os.pipe()
        # We never write to this pipe. The runner ends itself when it closes, which it does however we die.
        their_lifeline, self._lifeline = os.pipe()
        theirs = (their_events, their_lifeline)
        self._runner = subprocess.Popen(
            [sys.executable, *_RUNNER, str(folder.path.absolute()), *map(str, theirs)],
            cwd=folder.work,
            env=job_environment(os.environ) | {"WHALE_HOME": str(folder.home.absolute())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=theirs,
            start_new_session=True,
        )
        for descriptor in theirs:
            os.close(descriptor)
        assert self._runner.stdout is not None
        self._pipes = selectors.DefaultSelector()
        self._pipes.register(self._runner.stdout, selectors.EVENT_READ, self._journal.output)
        self._pipes.register(events, selectors.EVENT_READ, self._journal.events)

    def _prepare(self) -> None:
        """The job's code cannot reach our database, so it gets one of its own, with what was measured here."""
        self._folder.clear_scratch()
        try:
            reserve(self._folder.reserve)
            self._folder.home.mkdir(exist_ok=True)
            copying.lend_measurements(self._folder.home)
        except (OSError, StoreError) as error:
            self._journal.note(f"The job plans without the service's measurements: {error}")

    def watch(self) -> None:
        while self._runner.poll() is None:
            self._read(_FLUSH_S)
            time.sleep(0 if self._pipes.get_map() else 0.05)
            with contextlib.suppress(OSError):
                self._folder.lock.touch()
            with contextlib.suppress(StoreError):  # training goes on while the database is away
                if not self._flush() and self._cancelled_at is None:
                    self._cancelled_at = time.monotonic()
                    self._signal(signal.SIGTERM)
            if self._is_overdue():
                self._signal(signal.SIGKILL)
        self._signal(signal.SIGKILL)  # whatever the job started and left behind
        self._read(2)
        self._journal.end_output()
        self._finish()

    def _flush(self) -> bool:
        if self._journal.has_new_plan:  # a job's plan is in the store before the job names it
            copying.take_results(self._folder.home)
        return self._journal.flush()

    def _is_overdue(self) -> bool:
        """A cancelled job gets the time to end its step and to write a checkpoint, from which it can be retried."""
        if self._cancelled_at is None:
            return False
        if self._folder.is_writing_checkpoint():
            self._wrote_at = time.monotonic()
        waiting_since = min(max(self._cancelled_at, self._wrote_at), self._cancelled_at + _CHECKPOINT_GRACE_S)
        return time.monotonic() > waiting_since + _GRACE_S + 2 * self._journal.step_s

    def _read(self, seconds: float) -> None:
        """Read for so long, or until the pipes have closed."""
        deadline = time.monotonic() + seconds
        while self._pipes.get_map() and (left := deadline - time.monotonic()) > 0:
            for pipe, _ in self._pipes.select(left):
                if data := os.read(pipe.fd, 2**16):
                    pipe.data(data)
                else:
                    self._pipes.unregister(pipe.fileobj)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._runner.pid, number)

    def _result(self) -> tuple[JobStatus, int, str | None]:
        outcome = self._journal.outcome
        if outcome and outcome["exit_status"] == 0:
            return "succeeded", 0, None
        if self._cancelled_at is not None:
            return "cancelled", 1, None
        if outcome:
            return "failed", outcome["exit_status"], outcome["error"]
        return "failed", 1, f"{self._crash()} Its log may say more."

    def _crash(self) -> str:
        return f"The job's process {describe_exit(self._runner.returncode)}."

    def _finish(self) -> None:
        ran_until = datetime.now(UTC)
        self._folder.reserve.unlink(missing_ok=True)
        for _ in range(_STORE_PATIENCE_S):
            with contextlib.suppress(StoreError):
                copying.take_results(self._folder.home, with_runs=True)
                self._folder.clear_scratch()
                self._journal.flush()
                if self._journal.outcome is None and resume(self._folder, self._crash(), ran_until):
                    return
                status, exit_status, error = self._result()
                if jobs.finish(self._id, status, exit_status, error, ran_until) and status == "succeeded":
                    shutil.rmtree(self._folder.checkpoints, ignore_errors=True)
                return
            time.sleep(1)


if __name__ == "__main__":
    Supervisor(JobFolder(Path(sys.argv[1]))).watch()
