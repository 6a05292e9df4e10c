"""Read what a search should minimise, and the limits of time and money."""

from __future__ import annotations

import re
from math import isfinite
from numbers import Integral, Real

from whale.errors import InputError
from whale.ir.plan import Aim

_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": 86_400, "day": 86_400, "week": 604_800}


def read_aim(minimize: str | None, steps: object, budget: object, deadline: object, frontier: bool) -> Aim:
    """`deadline` is a time with its unit, or a number of seconds."""
    minimize = "time" if minimize is None else str(minimize).strip().lower()
    if minimize != "time" and minimize != "cost":
        raise InputError(f"--minimize takes time or cost, not {minimize[:50]!r}.")
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, Integral) or not 0 < int(steps) < 2**53):
        raise InputError(f"--steps must be a whole number from 1, not {steps!r}.")
    if steps is None and (budget is not None or deadline is not None):
        raise InputError("A budget or a deadline needs the amount of training. Pass --steps.")
    return Aim(
        "cost" if minimize == "cost" else "time",
        None if steps is None else int(steps),
        None if budget is None else _positive(budget, "--budget must be an amount above 0, such as 5000", budget),
        None if deadline is None else _seconds(deadline),
        bool(frontier),
    )


def _positive(value: object, rule: str, given: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not (isfinite(value) and float(value) > 0):
        raise InputError(f"{rule}, not {str(given)[:50]!r}.")
    return float(value)


def _seconds(deadline: object) -> float:
    seconds = deadline
    if isinstance(deadline, str) and (
        match := re.fullmatch(r"(\d{1,12}(?:\.\d*)?) *([a-z]+)", deadline.strip().lower())
    ):
        unit = _SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s"))
        seconds = unit and float(match[1]) * unit
    return _positive(seconds, "--deadline must be a time with its unit, such as 90min, 36h or 3days", deadline)


def format_duration(seconds: float) -> str:
    for limit, unit, size in ((0.9995, "ms", 1e-3), (999, "s", 1), (7200, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86_400:,.1f} days"
