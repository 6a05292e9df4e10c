"""The process that runs a job's code, as `whale run` would, and reports to its supervisor in lines of JSON."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from whale.api.jobs.devices import ray_address
from whale.api.jobs.files import JobFolder
from whale.api.processes import when_closed
from whale.errors import SavedElsewhereError, UnsavedConfigError, WhaleError
from whale.inputs.adapters import SUFFIX as ADAPTERS
from whale.ir import records
from whale.ir.plan import Plan
from whale.ir.results import VALIDATING, EpochReport, Run, StepReport, describe_epoch
from whale.remote import dispatch
from whale.service.progress import reporting_to
from whale.service.training.request import RunRequest
from whale.service.training.runs import Watcher

_LOG_EVERY_S = 1  # between the log's lines about steps


class Runner:
    def __init__(self, folder: JobFolder, events: TextIO) -> None:
        self._folder, self._events = folder, events
        self._logged_at, self._is_quiet = -math.inf, False

    def run(self) -> None:
        try:
            with reporting_to(self._progress):
                self._train(json.loads(self._folder.request.read_text()))
        except WhaleError as error:
            if error.__cause__:  # nobody can run the job again under a debugger, so its log has all that we know
                traceback.print_exception(error.__cause__)
            self._send(outcome={"exit_status": error.exit_status, "error": str(error)})
        except Exception as error:
            traceback.print_exc()
            self._send(outcome={"exit_status": 1, "error": f"{type(error).__name__}: {error}"[:2000]})
        else:
            self._send(outcome={"exit_status": 0, "error": None})

    def _train(self, given: dict[str, Any]) -> None:
        """`given` has the fields of a JobRequest. All but three are fields of a RunRequest too."""
        _, weights_only, adapters_only = given.pop("name"), given.pop("weights_only"), given.pop("adapters_only", False)
        ending = ADAPTERS if adapters_only else ".weights.h5" if weights_only else ".keras"
        request = replace(
            RunRequest.from_dict(given),
            save=self._folder.path / f"model{ending}",
            checkpoint_dir=self._folder.checkpoints,
            log_dir=self._folder.log_dir,
            ray=ray_address(),
        )
        watcher = Watcher(on_plan=self._plan, on_step=self._step, on_epoch=self._epoch, on_end=self._end)
        try:
            dispatch.train(request, watcher)
        except SavedElsewhereError as error:
            self._offer(Path(error.path))
            if not isinstance(error, UnsavedConfigError):
                raise
            print(f"Note: {error}")
        finally:
            self._report_model()

    def _offer(self, path: Path) -> None:
        """Let weights that could not be saved in the job's folder be downloaded all the same."""
        if path.parent != self._folder.path:
            link = self._folder.path / f"model-rescued{'.weights.h5' if path.suffix == '.h5' else path.suffix}"
            with contextlib.suppress(OSError):
                link.unlink(missing_ok=True)
                link.symlink_to(path)

    def _report_model(self) -> None:
        """A run can save its model under another name than ours, and can fail after it has saved."""
        endings = (".keras", ".weights.h5", ADAPTERS)
        named = (path for ending in endings for path in self._folder.path.glob(f"model*{ending}"))
        if saved := [path for path in named if path.is_file()]:
            self._send(fields={"model_file": max(saved, key=os.path.getmtime).name})

    def _plan(self, plan: Plan) -> None:
        self._send(fields={"plan_id": plan.id, "predicted_step_time_s": plan.estimate.step_time_s})
        print(f"Plan {plan.id}: {plan.strategy}", *(f"Note: {note}" for note in plan.notes), sep="\n")

    def _epoch(self, report: EpochReport) -> None:
        self._send(epoch={"epoch": report.number, "step": report.step, "metrics": report.metrics})
        if len(report.metrics) > 1:  # the lines about steps have the loss
            print(describe_epoch(report.number, report.metrics))

    def _end(self, run: Run) -> None:
        if run.stopped_early:
            print("A callback has stopped training.")
            self._send(fields={"steps_total": run.resumed_at_step + len(run.losses)})
        measured = {"measured_step_time_s": run.step_time_s} if run.step_time_s else {}
        self._send(fields=measured | {"devices": [records.to_json(device) for device in run.devices]})

    def _step(self, report: StepReport) -> None:
        """The loop follows each report with a line of progress, which is left out of the log when steps are quick."""
        self._send(step=report._asdict())
        self._is_quiet = time.monotonic() - self._logged_at < _LOG_EVERY_S and report.number != report.total
        if not self._is_quiet:
            self._logged_at = time.monotonic()

    def _progress(self, message: str) -> None:
        self._send(fields={"progress": message})
        if not self._is_quiet and not message.startswith(VALIDATING):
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
