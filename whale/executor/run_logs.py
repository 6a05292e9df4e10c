"""A run's folder of logs: `history.csv`, and events for TensorBoard named as Keras's callback names them."""

from __future__ import annotations

import csv
import itertools
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorboard.summary import Writer  # type: ignore[import-untyped]

from whale.ir.results import HISTORY_FILE

_FLUSH_S = 5

_log = logging.getLogger(__name__)

Row = tuple[int, Mapping[str, Any]]  # an epoch's number, from 0, and its logs


class RunLogs:
    """A failure to write them does not end the run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._table = folder, folder / HISTORY_FILE
        self._columns: list[str] = []
        self._writers: dict[str, Writer] = {}
        self._flushed_at = time.monotonic()
        self._has_failed = False

    def add_step(self, number: int, loss: float) -> None:
        with self._writing():
            self._scalar("train", "step_loss", loss, number)
            if time.monotonic() > self._flushed_at + _FLUSH_S:
                self._flush()

    def add_epoch(self, rows: Sequence[Row]) -> None:
        """The new epoch is the last of `rows`."""
        epoch, logs = rows[-1]
        with self._writing():
            for name, value in logs.items():
                if isinstance(value, float):
                    part = "validation" if name.startswith("val_") else "train"
                    self._scalar(part, f"epoch_{name.removeprefix('val_')}", value, epoch)
            self._flush()
        if set(logs) <= set(self._columns):
            self._write("a", [self._line(epoch, logs)])
        else:
            self.write_table(rows)

    def write_table(self, rows: Sequence[Row]) -> None:
        self._columns = sorted({name for _, logs in rows for name in logs})
        self._write("w", [["epoch", *self._columns], *itertools.starmap(self._line, rows)] if rows else [])

    def close(self) -> None:
        with self._writing():
            for writer in self._writers.values():
                writer.close()

    def _line(self, epoch: int, logs: Mapping[str, Any]) -> list[object]:
        values = (logs.get(name, "") for name in self._columns)
        return [epoch, *(json.dumps(value) if isinstance(value, list) else value for value in values)]

    def _write(self, mode: str, lines: Sequence[Sequence[object]]) -> None:
        with self._writing(), self._table.open(mode, newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(lines)

    def _scalar(self, part: str, name: str, value: float, step: int) -> None:
        if part not in self._writers:
            self._writers[part] = Writer(str(self._folder / part))
        self._writers[part].add_scalar(name, value, step)

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        for writer in self._writers.values():
            writer.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            if not self._has_failed:
                _log.warning("Note: the logs in %s could not be written (%s). Training goes on.", self._folder, error)
            self._has_failed = True
