"""Collect what a running job prints and reports, and store it in batches."""

from __future__ import annotations

import codecs
import json
import math
import statistics
from collections import deque
from typing import Any

from whale.service import limits
from whale.store import jobs
from whale.store.listings import Row

_PART = 2**14  # characters in one row of the log
_RECENT_STEPS = 1000  # over which the step time is measured while the job runs


class Journal:
    def __init__(self, job_id: str) -> None:
        self.outcome: Row | None = None  # the runner's last word: `exit_status` and `error`
        self._id = job_id
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text, self._event = "", b""
        self._characters, self._position = 0, jobs.log_length(job_id)
        self._fields: Row = {}
        self._logs: list[Row] = []
        self._steps: list[Row] = []
        self._warm_s: deque[float] = deque(maxlen=_RECENT_STEPS)

    def output(self, data: bytes) -> None:
        room = limits.LOG_CHARACTERS - self._characters
        if room >= 0:
            text = _storable(self._decoder.decode(data))
            self._characters += len(text)
            self._text += text[:room] + "\n[The log has reached its limit. The rest is dropped.]\n" * (len(text) > room)

    def events(self, data: bytes) -> None:
        """Take the runner's lines of JSON, each of which holds one kind of report."""
        *lines, self._event = (self._event + data).split(b"\n")
        for event in map(json.loads, lines):
            if "step" in event:
                self._step(**event["step"])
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
        for start in range(0, len(self._text), _PART):
            self._position += 1
            self._logs.append({"position": self._position, "text": self._text[start : start + _PART]})
        self._text = ""
        if self._steps and self._warm_s:
            self._fields.setdefault("measured_step_time_s", statistics.median(self._warm_s))
        wanted = jobs.record(self._id, self._fields, self._logs, self._steps)
        self._fields, self._logs, self._steps = {}, [], []
        return wanted


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "?")


def _cleaned(fields: dict[str, Any]) -> Row:
    return {name: _storable(value) if isinstance(value, str) else value for name, value in fields.items()}
