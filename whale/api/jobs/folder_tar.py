"""A folder as a .tar that is made while it is sent, so that a full disk does not stop a download."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

_CHUNK_BYTES = 2**20
_END = bytes(2 * tarfile.BLOCKSIZE)


class FolderTar:
    """All files are opened at once, since a running job deletes its older checkpoints."""

    def __init__(self, folder: Path) -> None:
        with ExitStack() as opened:
            self._files = []
            for path in sorted(folder.iterdir()):
                file = opened.enter_context(path.open("rb"))
                self._files.append((_entry(f"{folder.name}/{path.name}", file), file))
            self._opened = opened.pop_all()

    @property
    def size_bytes(self) -> int:
        return sum(len(entry.tobuf()) + entry.size + len(_padding(entry)) for entry, _ in self._files) + len(_END)

    def chunks(self) -> Iterator[bytes]:
        with self._opened:
            for entry, file in self._files:
                yield from _member(entry, file)
            yield _END


def tar_of(files: Mapping[str, Path]) -> Iterator[bytes]:
    """For any number of files, which a running job may still add to or remove."""
    for name, path in files.items():
        with suppress(FileNotFoundError), path.open("rb") as file:
            yield from _member(_entry(name, file), file)
    yield _END


def _entry(name: str, file: BinaryIO) -> tarfile.TarInfo:
    entry, status = tarfile.TarInfo(name), os.fstat(file.fileno())
    entry.size, entry.mtime = status.st_size, int(status.st_mtime)
    return entry


def _member(entry: tarfile.TarInfo, file: BinaryIO) -> Iterator[bytes]:
    yield entry.tobuf()
    for start in range(0, entry.size, _CHUNK_BYTES):
        size = min(_CHUNK_BYTES, entry.size - start)
        if len(chunk := file.read(size)) < size:
            raise OSError(f"{entry.name} was replaced while it was sent.")  # which breaks the download off
        yield chunk
    yield _padding(entry)


def _padding(entry: tarfile.TarInfo) -> bytes:
    return bytes(-entry.size % tarfile.BLOCKSIZE)
