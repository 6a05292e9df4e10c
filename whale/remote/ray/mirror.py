"""Copy the files that the first host writes to this machine, while it trains, so that a lost node loses few."""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import ray
from ray.exceptions import RayError

from whale.remote.outputs import Stamp

_EVERY_S = 5
_ANSWER_WITHIN_S = 20

_log = logging.getLogger(__name__)


class Mirror:
    """`places` has, for each of the worker's folders, the folder here that takes its files."""

    def __init__(self, worker: Any, places: Mapping[str, Path]) -> None:
        self._worker, self._places = worker, places
        self._copied: dict[tuple[str, str], Stamp] = {}
        self._at = time.monotonic()

    def update_if_due(self) -> None:
        if time.monotonic() > self._at + _EVERY_S:
            self.update()

    def update(self) -> None:
        try:
            for folder in self._places:
                for name, stamp in self._ask("written", folder).items():
                    if self._copied.get((folder, name)) != stamp and self._copy(folder, name, stamp):
                        self._copied[folder, name] = stamp
        except RayError:
            pass  # whoever follows the worker reports its loss
        self._at = time.monotonic()

    def _copy(self, folder: str, name: str, stamp: Stamp) -> bool:
        """A file that changes meanwhile is left for the next time."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            return False
        path = self._places[folder] / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-") as scratch:
                with (draft := Path(scratch, "draft")).open("wb") as file:
                    while chunk := self._ask("read_written", folder, name, stamp, file.tell()):
                        file.write(chunk)
                if chunk is not None:
                    draft.replace(path)
        except OSError as error:
            _log.warning("Note: cannot copy %s from Ray: %s.", path, error.strerror)
            return True
        return chunk is not None

    def _ask(self, method: str, *arguments: object) -> Any:
        return ray.get(getattr(self._worker, method).remote(*arguments), timeout=_ANSWER_WITHIN_S)
