"""One task in one child process, so that a crash or a time-out ends that task alone."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from whale.api.errors import ApiError
from whale.api.processes import describe_exit, when_closed
from whale.api.tasks import Task, perform
from whale.service.progress import reporting_to
from whale.store.database import StoreError

# Workers are forked from a process that has imported the planner and nothing else, so they start at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])
_NICENESS = 10  # the server's answers come first


class Outcome(NamedTuple):
    http_status: int
    answer: str

    @classmethod
    def of(cls, error: ApiError) -> Outcome:
        return cls(error.status_code, error.to_json())


def run(task_json: str, timeout_s: float, progress: Callable[[str], None], stop: threading.Event) -> Outcome | None:
    """None if `stop` was set first."""
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_main, args=(task_json, theirs), daemon=True)
    with ours:
        with theirs:
            process.start()
        deadline = time.monotonic() + timeout_s
        try:
            while not stop.is_set():
                if time.monotonic() > deadline:
                    message = (
                        f"The request took over {timeout_s:g} s and was ended. Give a time_limit, or pin a strategy."
                    )
                    return Outcome.of(ApiError(504, message))
                if ours.poll(0.1):
                    if isinstance(received := ours.recv(), Outcome):
                        return received
                    progress(received)
            return None
        except (EOFError, OSError):
            process.join(5)
            if stop.wait(0.5):  # a signal to the whole process group reaches the workers first
                return None
            return Outcome.of(ApiError(500, f"The request's worker {describe_exit(process.exitcode)}.", code="crashed"))
        finally:
            process.kill()
            process.join()


def _main(task_json: str, server: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := multiprocessing.parent_process():
        when_closed(parent.sentinel, lambda: os._exit(1))
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, Linux ends a worker first
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # tracing needs no GPU, and they belong to the jobs
    with reporting_to(server.send):
        server.send(_outcome(Task.from_json(task_json)))


def _outcome(task: Task) -> Outcome:
    try:
        return Outcome(200, perform(task))
    except ApiError as error:
        return Outcome.of(error)
    except StoreError as error:
        return Outcome.of(ApiError(503, str(error)))
    except Exception as error:
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
        if task.upload:
            message = (
                f"The document in {task.upload} cannot be used ({cause}). If it was edited, write it again with -o."
            )
            return Outcome.of(ApiError(422, message, task.upload))
        return Outcome.of(ApiError(500, f"The planner failed ({cause}). The service's log has the traceback."))
