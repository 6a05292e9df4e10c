"""Read typed values from a parsed document, with errors that name the field."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from whale.errors import InputError


class Fields:
    """A mapping from a user. Null counts as left out, and a field without a default is required."""

    def __init__(self, content: object, where: str) -> None:
        if not isinstance(content, Mapping):
            raise InputError(f"{where} must hold keys with values, not {reprlib.repr(content)}. Write it as a mapping.")
        self.values: dict[str, Any] = {str(key): value for key, value in content.items()}
        self.where = where

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, problem: str) -> InputError:
        shown = f" is {reprlib.repr(self.values[key])}" if key in self else ""
        return InputError(f"{self.where}: {key}{shown}: {problem}")

    def only(self, known: Collection[str], synonyms: Mapping[str, str]) -> None:
        """Refuse any other key, since a misspelt one would silently leave its field at the default."""
        for key in self.values:
            if key not in known:
                close = difflib.get_close_matches(key.lower(), [*known, *synonyms], n=1)
                guess = f" Did you mean {synonyms.get(close[0], close[0])!r}?" if close else ""
                raise InputError(f"{self.where}: unknown key {key!r}.{guess} The keys are {', '.join(known)}.")

    def get(self, key: str, default: object = None) -> Any:
        if key in self:
            return self.values[key]
        # Documents that allow other keys get no `only` check, so a near miss is caught here.
        for other in self.values:
            if key not in self.values and difflib.SequenceMatcher(None, key, other.strip().lower()).ratio() > 0.93:
                raise InputError(f"{self.where}: unknown key {other!r}. Did you mean {key!r}?")
        if default is None:
            raise InputError(f"{self.where}: {key} is missing. Add it.")
        return default

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "write a name.")
        return value.strip()

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        word = str(value).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise self.error(key, "write true or false.")
        return word in ("true", "1")

    def number(self, key: str, default: float | None = None, *, least: float = 0, most: float = 1e12) -> float:
        value = _as_float(self.get(key, default))
        if not least <= value <= most:
            raise self.error(key, f"write a plain number from {least:g} to {most:g}, with a point for decimals.")
        return value

    def whole(self, key: str, default: int | None = None, *, least: int = 1, most: int) -> int:
        given = self.get(key, default)
        value = _as_float(given)
        # "1.024" and "2.000" are thousands in much of the world, so text with a point is not guessed at.
        grouped = isinstance(given, str) and len(given.strip().partition(".")[2]) == 3
        if grouped or not (least <= value <= most and value.is_integer()):
            raise self.error(key, f"write a whole number from {least} to {most}, in digits only.")
        return int(value)


def _as_float(value: object) -> float:
    """NaN for anything that is not a number, so that every range check fails."""
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan
