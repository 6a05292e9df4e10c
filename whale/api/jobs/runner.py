"""The process that runs a job's code, as `whale run` would, and reports to its supervisor in lines of JSON."""

from __future__ import annotations

import json
import math
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from whale.api.jobs.files import JobFolder
from whale.api.processes import when_closed
from whale.errors import UserCodeError, WhaleError
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.service import runs
from whale.service.progress import reporting_to

if TYPE_CHECKING:
    from whale.executor.training import StepReport

_LOG_EVERY_S = 1  # between the log's lines about steps
_WEIGHTS = "model.weights.h5"


class Runner:
    def __init__(self, folder: JobFolder, events: TextIO) -> None:
        self._folder, self._events = folder, events
        self._logged_at, self._is_quiet = -math.inf, False

    def run(self) -> None:
        try:
            with reporting_to(self._progress):
                self._train(json.loads(self._folder.request.read_text()))
        except WhaleError as error:
            if isinstance(error, UserCodeError):
                traceback.print_exception(error.__cause__)
            self._send(outcome={"exit_status": error.exit_status, "error": str(error)})
        except Exception as error:
            traceback.print_exc()
            self._send(outcome={"exit_status": 1, "error": f"{type(error).__name__}: {error}"[:2000]})
        else:
            self._send(outcome={"exit_status": 0, "error": None})

    def _train(self, request: dict[str, Any]) -> None:
        cluster: Any = records.from_json(Cluster, request["cluster"], "The job's cluster")
        names = ("model", "data", "strategy", "plan", "seed", "precision", "local_batch_norm")
        job = runs.prepare(cluster=cluster, **{name: request[name] for name in names})
        plan = job.plan
        self._send(fields={"plan_id": plan.id, "predicted_step_time_s": plan.estimate.step_time_s})
        print(f"Plan {plan.id}: {plan.strategy}", *(f"Note: {note}" for note in plan.notes), sep="\n")
        result = runs.train(job, request["steps"], request["epochs"], None, self._step)
        devices = [records.to_json(device) for device in result.devices]
        self._send(fields={"measured_step_time_s": result.step_time_s, "devices": devices})
        self._send(fields={"model_file": self._save(result.model, request["weights_only"])})

    def _save(self, model: Any, weights_only: bool) -> str:
        from whale.executor.training import save

        name = _WEIGHTS if weights_only else "model.keras"
        self._progress("Saving the model")
        try:
            save(model, self._folder.path / name)
        except WhaleError as error:
            if not (self._folder.path / _WEIGHTS).exists():
                raise
            print(f"Note: {error}")
            return _WEIGHTS
        return name

    def _step(self, report: StepReport) -> None:
        """The loop follows each report with a line of progress, which is left out of the log when steps are quick."""
        self._send(step=report._asdict())
        self._is_quiet = time.monotonic() - self._logged_at < _LOG_EVERY_S and report.number != report.total
        if not self._is_quiet:
            self._logged_at = time.monotonic()

    def _progress(self, message: str) -> None:
        self._send(fields={"progress": message})
        if not self._is_quiet:
            print(message)
        self._is_quiet = False

    def _send(self, **event: object) -> None:
        print(json.dumps(event), file=self._events, flush=True)


def main(folder: str, events: int, lifeline: int) -> None:
    when_closed(lifeline, lambda: os.killpg(0, signal.SIGKILL))
    os.set_inheritable(events, False)
    with open(events, "w") as pipe:
        Runner(JobFolder(Path(folder)), pipe).run()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
