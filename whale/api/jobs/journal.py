"""Collect what a running job prints and reports, and store it in batches."""

from __future__ import annotations

import codecs
import json
import math
import statistics
from collections import deque
from typing import Any

from whale.api.jobs.log import Log
from whale.store import jobs
from whale.store.listings import Row

_RECENT_STEPS = 1000  # over which the step time is measured while the job runs


class Journal:
    def __init__(self, job_id: str) -> None:
        self.outcome: Row | None = None  # the runner's last word: `exit_status` and `error`
        self._id, self._log = job_id, Log(job_id)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._event = b""
        self._fields: Row = {}
        self._steps: list[Row] = []
        self._epochs: list[Row] = []
        self._warm_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        for earlier in (jobs.find(job_id) or {}).get("attempts", [])[-2:-1]:
            cause = f" It was interrupted. {earlier['cause']}" if earlier["status"] == "interrupted" else ""
            self.note(f"The job starts again.{cause}")

    @property
    def has_new_plan(self) -> bool:
        """Whether the next flush will store a `plan_id`."""
        return "plan_id" in self._fields

    @property
    def step_s(self) -> float:
        """The longest recent step after warm-up, or 0."""
        return max(self._warm_s, default=0.0)

    def note(self, message: str) -> None:
        """Add a line of our own to the log."""
        self._log.note(_storable(message))

    def output(self, data: bytes) -> None:
        self._log.add(_storable(self._decoder.decode(data)))

    def end_output(self) -> None:
        self._log.end_line()

    def events(self, data: bytes) -> None:
        """Take the runner's lines of JSON, each of which holds one kind of report."""
        *lines, self._event = (self._event + data).split(b"\n")
        for event in map(json.loads, lines):
            if "step" in event:
                self._step(**event["step"])
            elif "epoch" in event:
                self._epochs.append(event["epoch"])
            elif "outcome" in event:
                self.outcome = _cleaned(event["outcome"])
            else:
                self._fields |= _cleaned(event["fields"])

    def _step(self, number: int, total: int | None, loss: float, seconds: float, samples: int, is_warm: bool) -> None:
        finite = loss if math.isfinite(loss) else None
        self._steps.append({"step": number, "loss": finite, "step_time_s": seconds, "samples_per_s": samples / seconds})
        self._fields |= {"steps_done": number, "steps_total": total, "loss": finite}
        if is_warm:
            self._warm_s.append(seconds)

    def flush(self) -> bool:
        """Say whether the job may go on. If the store fails, everything is kept for the next call."""
        self._log.flush()
        if self._steps and self._warm_s:
            self._fields.setdefault("measured_step_time_s", statistics.median(self._warm_s))
        wanted = jobs.record(self._id, self._fields, self._steps, self._epochs)
        self._fields, self._steps, self._epochs = {}, [], []
        return wanted


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")


def _cleaned(fields: dict[str, Any]) -> Row:
    return {name: _storable(value) if isinstance(value, str) else value for name, value in fields.items()}
