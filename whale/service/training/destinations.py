"""Where a trained model is saved: checks before training, and other places for when saving fails after it."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from whale.errors import InputError, SavedElsewhereError, UnsavedConfigError, WhaleError
from whale.inputs.adapters import SUFFIX as ADAPTERS
from whale.inputs.units import format_size
from whale.ir.results import HISTORY_FILE
from whale.service.training.request import Destination
from whale.store.database import home

# Writes the model or its weights, as the name's ending says. It raises OSError, or UnsavedConfigError with the cause.
Write = Callable[[Path], None]

_WEIGHTS = ".weights.h5"


def check_destination(save: Destination) -> Path:
    """Refuse before training what would fail after it."""
    path = Path(save).expanduser().absolute()  # the user's code may change the working folder
    if not path.name.endswith((".keras", _WEIGHTS, ADAPTERS)):
        raise InputError(
            f"Cannot save to {save}. End the name with .keras, with .weights.h5 for weights alone, or with {ADAPTERS} "
            "for the adapters of --lora."
        )
    check_writable(path)
    return path


def check_writable(path: Path) -> None:
    way_out = "Name a file in a folder that exists and that you can write to."
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-") as folder:
            Path(folder, path.name).write_bytes(b"\0")
    except OSError as error:
        raise InputError(f"Cannot save to {path}: {error.strerror}. {way_out}") from None
    if path.is_dir():
        raise InputError(f"Cannot save to {path}, which is a folder. {way_out}")


def check_log_dir(log_dir: Destination) -> Path:
    path = Path(log_dir).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(
            f"Cannot write logs in {log_dir}: {error.strerror}. Name a folder that you can write to."
        ) from None
    return path


def set_history_aside(log_dir: Path) -> None:
    """A run that starts from nothing keeps the table of an earlier one, under a new name."""
    table = log_dir / HISTORY_FILE
    if table.is_file() and table.stat().st_size:
        names = (table.with_stem(f"{table.stem}-{number}") for number in itertools.count(1))
        table.rename(next(path for path in names if not path.exists()))


def check_room(path: Path, size_bytes: int) -> None:
    """A file that is there makes no room: it is replaced only once the new one is whole."""
    if (free := shutil.disk_usage(path.parent).free) < size_bytes:
        raise InputError(
            f"Cannot save to {path}: the model and its optimizer's state take {format_size(size_bytes)}, and the disk "
            f"has {format_size(free)} free. Free some space, or choose another place."
        )


def deliver(write: Write, path: Path) -> None:
    """Write the file whole or not at all. If that fails, keep the weights elsewhere, and name the place."""
    try:
        written, problem = _write_beside(write, path)
    except OSError as error:
        cause = f"Cannot save to {path}: {error.strerror or error}."
        for parent in (home() / "rescued", Path(tempfile.gettempdir())):
            if rescued := _rescue(write, parent, path.name):
                message = f"{cause} The trained weights are in {rescued} instead."
                raise SavedElsewhereError(message, str(rescued)) from None
        raise WhaleError(f"{cause} No other place has room. Free some space, or choose another place.") from None
    if problem:
        raise UnsavedConfigError(f"{problem} Its weights are in {written}.", str(written)) from problem


def _write_beside(write: Write, path: Path) -> tuple[Path, UnsavedConfigError | None]:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-", ignore_cleanup_errors=True) as folder:
        try:
            write(Path(folder, path.name))
            return Path(folder, path.name).replace(path), None
        except UnsavedConfigError as problem:
            Path(folder, path.name).unlink(missing_ok=True)
            write(draft := Path(folder, f"draft{_WEIGHTS}"))
            return draft.replace(_claim_name(path)), problem


def _claim_name(path: Path) -> Path:
    """The user did not name this file, so it must be a new one."""
    numbered = (f"{path.stem}-{number}" for number in itertools.count(2))
    for stem in itertools.chain([path.stem], numbered):
        with suppress(FileExistsError):
            (free := path.with_name(stem + _WEIGHTS)).touch(exist_ok=False)
            break
    return free


def _rescue(write: Write, parent: Path, name: str) -> Path | None:
    folder = None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="model-", dir=parent))
        return _write_beside(write, folder / name)[0]
    except OSError:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return None
