"""Frozen records to JSON values and back, with errors that name the field."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from whale.errors import InputError

T = TypeVar("T")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(record: object, *, compact: bool = False) -> Any:
    """Return a record as plain lists and dictionaries; `compact` leaves out fields at their default."""
    return _adapter(type(record)).dump_python(record, mode="json", exclude_defaults=compact)


def from_json(kind: type[T], value: object, what: str) -> T:
    try:
        record: T = _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the document"
        raise InputError(f"{what}: {field}: {first['msg']}. Correct it, or write the file again.") from None
    return record


def digest(value: object) -> str:
    """A short, stable identity for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def check_format(document: object, newest: int, what: str) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{what} has no format number, so Whale did not write it. Write it again with -o.")
    if version > newest:
        raise InputError(f"{what} has format {version}, and this Whale reads up to {newest}. Upgrade whale-planner.")
