"""Sizes, rates and times as people type them. A reading that could be off by 8 or 1,000 is refused."""

from __future__ import annotations

import math
import re
import reprlib

from whale.errors import InputError

_QUANTITY = re.compile(r"(?:(\d{1,4})\s*[x*\u00d7]\s*)?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\d.,]*)", re.I)
_SIZE_UNIT = re.compile(r"(?:([kmgt])(i?))?(b|bytes?)?", re.I | re.A)
_RATE_UNIT = re.compile(r"(?:([kmgt])(i?))?(b|bits?|bytes?)(/s|/sec|ps|e)", re.I | re.A)
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
# No device has less memory than this in bytes, or more in MiB, so a larger bare number can only be bytes.
_LEAST_BARE_BYTES = 2**24


def parse_size(value: object, what: str) -> int:
    """Bytes. GB is 10^9; GiB is 2^30, and so is a lone G, as in Slurm and Docker."""
    advice = "Write a size with its unit, such as '16 GiB'."
    number, unit = _split(value, what, advice)
    match = _SIZE_UNIT.fullmatch(unit)
    if not unit and number < _LEAST_BARE_BYTES:
        raise _error(what, value, f"it has no unit. Write '{number:g} GiB' or '{number:g} MiB'.")
    if not match:
        raise _error(what, value, f"the unit {unit!r} is not one of size. {advice}")
    return math.ceil(number * _scale(match[1], binary=bool(match[2]) or not match[3]))


def parse_rate(value: object, what: str) -> float:
    """Bytes per second, from bits (Gbit/s, Gbps, Gb/s, GbE) or bytes (GB/s, GiB/s)."""
    number, unit = _split(value, what, "Write a rate with its unit, such as '35 Gbit/s' or '4.4 GB/s'.")
    match = _RATE_UNIT.fullmatch(unit)
    # Where a whole unit is in one case, the case of its b says nothing.
    if not match or re.fullmatch(r"[kmgt]b/s(ec)?|[KMGT]BPS", unit):
        prefix = unit[0].upper() if re.match("[kmgtKMGT]", unit) else "G"
        raise _error(
            what,
            value,
            f"say whether it is bits or bytes a second: '{number:g} {prefix}bit/s' or '{number:g} {prefix}B/s'.",
        )
    in_bytes = match[3].lower().startswith("byte") or (match[3] == "B" and match[4].lower() != "e")
    rate = number * _scale(match[1], binary=bool(match[2])) / (1 if in_bytes else 8)
    if not 1 <= rate <= 1e18:
        raise _error(what, value, "no link or memory has such a rate. Check the number and its unit.")
    return rate


def parse_time(value: object, what: str) -> float:
    """Seconds."""
    advice = "Write a time with its unit, such as '20 us' or '1.5 ms'."
    number, unit = _split(value, what, advice)
    if unit.casefold() not in _SECONDS:
        raise _error(what, value, f"it has no unit of time. {advice}")
    return number * _SECONDS[unit.casefold()]


def format_size(size_bytes: float) -> str:
    power = next((power for power in (3, 2, 1) if size_bytes >= 2 ** (10 * power)), 0)
    amount = size_bytes / 2 ** (10 * power)
    return f"{amount:{',.0f' if amount >= 1000 else '.4g'}} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def format_bytes_rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:g} GB/s"


def format_bits_rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8 / 1e9:g} Gbit/s"


def _split(value: object, what: str, advice: str) -> tuple[float, str]:
    short = len(value) < 100 if isinstance(value, str) else isinstance(value, int | float) and abs(value) < 1e30
    match = _QUANTITY.fullmatch(str(value).strip()) if short else None
    if not match:
        comma = " Use a point for decimals and nothing between thousands." if "," in reprlib.repr(value) else ""
        raise _error(what, value, f"it is not a positive number with a unit. {advice}{comma}")
    number = int(match[1] or 1) * float(match[2])
    if not 1e-12 <= number <= 1e18:
        raise _error(what, value, f"it must be above zero and of a real magnitude. {advice}")
    return number, "".join(match[3].split())


def _scale(prefix: str | None, *, binary: bool) -> float:
    return float((1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)) if prefix else 1.0


def _error(what: str, value: object, problem: str) -> InputError:
    return InputError(f"{what} is {reprlib.repr(value)}: {problem}")
