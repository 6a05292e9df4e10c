"""Read the amount of training, what a search should minimise, and the limits of time and money."""

from __future__ import annotations

import re
from dataclasses import replace
from decimal import Decimal
from math import isfinite
from numbers import Integral, Real

from whale.errors import InputError
from whale.ir.plan import Aim

_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": 86_400, "day": 86_400, "week": 604_800, "month": 2_629_800, "year": 31_557_600, "hr": 3600}
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SCALES |= {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = r"([1-9]\d{0,2}(?:,\d{3}){2,5}|[1-9]\d{1,2},000|(?:\d{1,18}(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)"
_MOST = 2**53
_MOST_MARGIN = 0.5

AMOUNT_OPTIONS = ("steps", "tokens", "mtbf", "checkpoint_time", "restart_time")


def read_amount(steps: object, tokens: object, mtbf: object, checkpoint_time: object, restart_time: object) -> Aim:
    """The amount of training, and its failures. Each time has its unit, or is a number of seconds."""
    if steps is not None and (isinstance(steps, bool) or not isinstance(steps, Integral) or not 0 < int(steps) < _MOST):
        raise InputError(f"--steps must be a whole number from 1, not {steps!r}.")
    if steps is not None and tokens is not None:
        raise InputError("--tokens takes the place of --steps. Pass only one of them.")
    if (mtbf, checkpoint_time, restart_time) != (None, None, None):
        if mtbf is None or checkpoint_time is None:
            raise InputError("The cost of failures needs both --mtbf and --checkpoint-time, as in 50000h and 60s.")
        if steps is None and tokens is None:
            raise InputError("The cost of failures needs the amount of training. Pass --steps or --tokens.")
    return Aim(
        steps=None if steps is None else int(steps),
        tokens=None if tokens is None else _tokens(tokens),
        mtbf_s=_seconds(mtbf, "--mtbf", "50000h or 5years"),
        checkpoint_time_s=_seconds(checkpoint_time, "--checkpoint-time", "60s or 2min"),
        restart_time_s=_seconds(restart_time, "--restart-time", "10min"),
    )


def read_aim(amount: Aim, minimize: str | None, budget: object, deadline: object, frontier: bool) -> Aim:
    """A search's aim, for an amount from `read_amount`."""
    minimize = "time" if minimize is None else str(minimize).strip().lower()
    if minimize != "time" and minimize != "cost":
        raise InputError(f"--minimize takes time or cost, not {minimize[:50]!r}.")
    if not (amount.steps or amount.tokens) and (budget is not None or deadline is not None):
        raise InputError("A budget or a deadline needs the amount of training. Pass --steps or --tokens.")
    rule = "--budget must be an amount above 0, such as 5000"
    return replace(
        amount,
        minimize="cost" if minimize == "cost" else "time",
        budget=None if budget is None else _positive(budget, rule, budget),
        deadline_s=_seconds(deadline, "--deadline", "90min, 36h or 3days"),
        frontier=bool(frontier),
    )


def read_margin(given: object) -> float:
    """A part of a device's memory, as in 0.1 or 10%."""
    text = str(given).strip()
    found = _number_and_word(text.removesuffix("%"))
    margin = float(found[0]) / (100 if text.endswith("%") else 1) if found and not found[1] else -1
    if not 0 <= margin <= _MOST_MARGIN:
        raise InputError(f"--memory-margin must be from 0 to {_MOST_MARGIN:.0%}, as in 10% or 0.1, not {text[:50]!r}.")
    return margin


def _positive(value: object, rule: str, given: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not (isfinite(value) and float(value) > 0):
        raise InputError(f"{rule}, not {str(given)[:50]!r}.")
    return float(value)


def _number_and_word(given: str) -> tuple[Decimal, str] | None:
    match = re.fullmatch(rf"{_NUMBER} *([a-z]*)", given[:100].strip().lower().replace("_", ""))
    return (Decimal(match[1].replace(",", "")), match[2]) if match else None


def _tokens(given: object) -> int:
    found = _number_and_word(str(given).lower().strip().removesuffix("tokens"))
    count = found[0] * _SCALES.get(found[1], 0) if found else Decimal(0)
    if not 1 <= count < _MOST or count % 1:
        raise InputError(f"--tokens must be a whole number of tokens, such as 300B or 1.4T, not {str(given)[:50]!r}.")
    return int(count)


def _seconds(given: object, flag: str, examples: str) -> float | None:
    if given is None:
        return None
    seconds = given
    if isinstance(given, str) and (found := _number_and_word(given)):
        seconds = float(found[0]) * (_SECONDS.get(found[1]) or _SECONDS.get(found[1].removesuffix("s"), 0))
    is_real = isinstance(seconds, Real) and 1e-9 <= float(seconds) <= 1e18
    return _positive(seconds if is_real else None, f"{flag} must be a time with its unit, such as {examples}", given)


def format_duration(seconds: float) -> str:
    for limit, unit, size in ((0.9995, "ms", 1e-3), (999, "s", 1), (7200, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 86_400:,.1f} days"
