"""Look inside a .keras file without loading it, so that none of its code can run."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whale.errors import InputError
from whale.inputs.files import parse_json, to_text
from whale.inputs.model_formats import refuse_misnamed

MAX_CONFIG_BYTES = 32 * 2**20
MAX_OBJECTS = 200_000  # layers, initialisers, tensors and the like
_LIBRARIES = ("keras", "keras_hub", "keras_nlp", "keras_cv")  # the only packages that Keras imports for a file


@dataclass(frozen=True)
class Contents:
    custom: dict[str, str]  # for each class or function that Keras lacks, its own name by its registered name
    holds_code: bool  # pickled functions or modules, or the path of a SavedModel
    by_keras_2: bool


def read_contents(path: Path) -> Contents:
    try:
        refuse_misnamed(path)
        with zipfile.ZipFile(path) as archive:
            config, metadata = (_member(archive, name, path) for name in ("config.json", "metadata.json"))
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole .keras file ({str(error)[:200]}). Copy it again, or save it again with model.save."
        ) from None
    custom, holds_code = {}, False
    for count, found in enumerate(_objects(config)):
        if count == MAX_OBJECTS:
            raise InputError(f"{path} is over the limit of {MAX_OBJECTS:,} objects. Build it in a file.py:function.")
        kind = found["class_name"]
        holds_code |= kind in ("__lambda__", "TFSMLayer", "TorchModuleWrapper")
        name = found.get("config") if kind == "function" else found.get("registered_name") or kind
        package = str(found.get("module", "keras")).partition(".")[0]
        if isinstance(name, str) and package not in _LIBRARIES and not kind.startswith("__"):
            custom[name] = name.rpartition(">")[2] if kind == "function" else kind
    version = metadata.get("keras_version") if isinstance(metadata, dict) else None
    return Contents(custom, holds_code, str(version).startswith("2."))


def _member(archive: zipfile.ZipFile, name: str, path: Path) -> object:
    where = f"The {name} in {path}"
    with archive.open(name) as file:
        return parse_json(to_text(file.read(MAX_CONFIG_BYTES + 1), where, MAX_CONFIG_BYTES), where)


def _objects(config: object) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(value.get("class_name"), str):
                yield value
