"""Find the files that a run has written in a folder, so that they can be brought back from where it ran."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    size_bytes: int
    changed_ns: int


def stamps(folder: Path) -> dict[str, Stamp]:
    """Of each plain file, by its path from the folder. Links, hidden folders and Python's caches are left out."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names)):
            if stamp := stamp_of(path):
                found[path.relative_to(folder).as_posix()] = stamp
    return found


def stamp_of(path: Path) -> Stamp | None:
    with suppress(FileNotFoundError):
        if stat.S_ISREG((status := path.lstat()).st_mode):
            return Stamp(status.st_size, status.st_ctime_ns)
    return None
