"""Pack a working folder for the service or for Ray. Equal files give equal bytes, so a second submit is known."""

from __future__ import annotations

import gzip
import os
import tarfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from whale.errors import InputError
from whale.inputs.configs import weights_of
from whale.inputs.models import Config
from whale.inputs.units import format_size
from whale.remote import limits
from whale.remote.ignoring import Rules
from whale.remote.secret_files import has_secret_name, is_secret
from whale.remote.tokens import token_path
from whale.store.database import home

_NEVER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_NAMED = 50  # secrets, in the note


@dataclass
class Contents:
    folder: Path
    left_out: tuple[Path, ...]
    files: dict[str, int] = field(default_factory=dict)  # each name's size in bytes
    folders: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)  # which stay behind
    notes: list[str] = field(default_factory=list)

    def require(self, name: str) -> None:
        if name not in self.files:
            cause = "seems to hold a secret" if name in self.secrets else "is ignored or links elsewhere"
            raise InputError(f"{name} {cause}, so it is not uploaded. Add !{name} to .whaleignore.")


def require_weights(source: Config, contents: Contents) -> None:
    """A model's folder that arrived without its weights would train from random ones."""
    folder = weights_of(source.source)
    if isinstance(folder, Path) and (folder := folder.resolve()).is_relative_to(contents.folder):
        for path in sorted(folder.glob("*.safetensors*")):
            contents.require(path.relative_to(contents.folder).as_posix())


def survey(folder: Path, *without: str | os.PathLike[str] | None) -> Contents:
    """List what is to be uploaded, and refuse a folder that the service would."""
    private = (home(), token_path(), *(Path(path) for path in without if path is not None))
    contents = Contents(folder.resolve(), tuple(path.resolve() for path in private))
    try:
        _walk(contents.folder, Rules.above(contents.folder), (contents.folder,), contents)
    except OSError as error:
        raise _unreadable(error) from None
    if contents.secrets:
        contents.notes.append(_secrets_note(contents.secrets))
    if sum(contents.files.values()) > limits.UNPACKED_BYTES:
        raise _too_large(contents, format_size(limits.UNPACKED_BYTES))
    return contents


def _secrets_note(names: list[str]) -> str:
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
    way_in = f"To send one, add a line such as !{names[0]} to .whaleignore."
    return f"These look like secrets, and stay behind: {listed}. {way_in}"


def _walk(
    folder: Path, rules: Rules, ancestors: tuple[Path, ...], contents: Contents, is_let_in: bool | None = None
) -> None:
    """Inside a folder of secrets, `is_let_in` says whether a `.whaleignore` asks for that whole folder."""
    rules = rules.entering(folder)
    for path in sorted(folder.iterdir()):
        name, is_folder = path.relative_to(contents.folder).as_posix(), os.path.isdir(path)
        target = Path(os.path.realpath(path))
        if path.name in _NEVER or target in contents.left_out:
            continue
        if is_folder and any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):
            continue
        asked_for = rules.asks_for(path, is_folder)
        if rules.ignores(path, is_folder):
            if asked_for is None and has_secret_name(path):  # code that reads it will miss it, so it is named too
                contents.secrets.append(name)
            continue
        if not target.is_relative_to(contents.folder) or not os.path.exists(target) or target in ancestors:
            contents.notes.append(f"{name} is a link that leads to no file of its own in the folder, and is left out.")
            continue
        holds_secrets = is_let_in is not None or _leads_to_secret(path, target, contents)
        is_wanted = bool(asked_for or is_let_in)
        if holds_secrets and not is_wanted and not (is_folder and rules.asks_inside(path)):
            contents.secrets.append(name)
        elif is_folder:
            contents.folders.append(name)
            _walk(path, rules, (*ancestors, target), contents, is_wanted if holds_secrets else None)
        elif path.is_file():
            contents.files[name] = path.stat().st_size
        if len(contents.files) + len(contents.folders) > limits.ARCHIVE_ENTRIES:
            raise _too_large(contents, f"{limits.ARCHIVE_ENTRIES:,} files")


def _leads_to_secret(path: Path, target: Path, contents: Contents) -> bool:
    """A link arrives as a copy of its target, so the target and the folders that hold it count too."""
    if is_secret(path):
        return True
    if target == path:
        return False
    holders = [parent for parent in target.parents if contents.folder in parent.parents]
    return is_secret(target) or any(has_secret_name(holder) or holder in contents.left_out for holder in holders)


def write(contents: Contents, target: IO[bytes]) -> None:
    """Write a .tar.gz without times or owners, in which a link is a copy."""
    try:
        with (
            gzip.GzipFile("", "wb", compresslevel=3, fileobj=target, mtime=0) as stream,
            tarfile.open(fileobj=stream, mode="w") as archive,
        ):
            for name in contents.folders:
                entry = tarfile.TarInfo(name)
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
            for name in contents.files:
                with (contents.folder / name).open("rb") as file:
                    entry, status = tarfile.TarInfo(name), os.fstat(file.fileno())
                    entry.size, entry.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
                    archive.addfile(entry, file)
                if target.tell() > limits.ARCHIVE_BYTES:
                    raise _too_large(contents, f"{format_size(limits.ARCHIVE_BYTES)} when packed")
    except OSError as error:
        raise _unreadable(error) from None
    target.seek(0)


def _unreadable(error: OSError) -> InputError:
    what = error.filename or "the folder"
    return InputError(f"Cannot pack {what}: {error.strerror or error}. Mend that, or list it in .whaleignore.")


def _too_large(contents: Contents, limit: str) -> InputError:
    sizes: Counter[str] = Counter()
    for name, size in contents.files.items():
        sizes[name.partition("/")[0]] += size
    largest = ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(3))
    return InputError(
        f"{contents.folder} is over the limit of {limit}. The largest parts are {largest}. "
        "List what the job does not need in .whaleignore, and keep data on the service's machine."
    )
