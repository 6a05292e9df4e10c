"""Read a STRATEGY such as `dp=4,tp=2,pp=2,micro_batch_size=2`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from whale.errors import InputError
from whale.ir.schedule import ScheduleName

_COUNTS = ("dp", "tp", "pp", "micro_batch_size")
_CHOICES = {"schedule": ("1f1b", "gpipe"), "recompute": ("none", "full")}
# The executor has none of these, so each is accepted only when it is off.
_OFF = {"interleave": "1", "zero": "0", "offload": "none", "sequence_parallel": "false"}
_KEYS = (*_COUNTS, *_CHOICES, "layers")


@dataclass(frozen=True)
class Strategy:
    """A key at None is open: `plan` searches it, and `estimate`, `run` and `verify` leave it off."""

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    micro_batch_size: int | None = None
    schedule: ScheduleName | None = None
    recompute: Literal["none", "full"] | None = None
    layers: tuple[int, ...] | None = None

    def with_the_rest_off(self, batch_size: int) -> Strategy:
        dp = self.dp or 1
        return replace(
            self,
            dp=dp,
            tp=self.tp or 1,
            pp=self.pp or 1,
            micro_batch_size=self.micro_batch_size or -(-batch_size // dp),
            schedule=self.schedule or "1f1b",
            recompute=self.recompute or "none",
        )


def read_strategy(given: str | Mapping[str, object] | None) -> Strategy:
    if isinstance(given, Mapping):
        given = ",".join(f"{k}={':'.join(map(str, v)) if isinstance(v, list | tuple) else v}" for k, v in given.items())
    if not isinstance(given, str | None):
        raise InputError(f"A strategy is text such as 'dp=4,tp=2', not a {type(given).__name__}.")
    values: dict[str, Any] = {}
    tidy = re.sub(r"\s*([=:])\s*", r"\1", (given or "").lower())
    for item in filter(None, re.split(r"[,;\s]+", tidy)):
        key, equals, value = item.partition("=")
        key = key.replace("-", "_")
        if not equals:
            raise InputError(f"The strategy's item {item!r} has no value. Write key=value, as in dp=4,tp=2.")
        if key in values:
            raise InputError(f"The strategy gives {key} twice. Keep one of the two.")
        values[key] = _value(key, value)
    strategy = Strategy(**{key: value for key, value in values.items() if key in _KEYS})
    if strategy.layers and strategy.pp not in (None, len(strategy.layers)):
        raise InputError(f"layers lists {len(strategy.layers)} stages, but pp={strategy.pp}. Make them agree.")
    return replace(strategy, pp=len(strategy.layers)) if strategy.layers else strategy


def _value(key: str, value: str) -> object:
    if key in _COUNTS:
        if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) < 1:
            raise InputError(f"In the strategy, {key} must be a whole number from 1, not {value!r}.")
        return int(value)
    if key == "layers":
        if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})*", value):
            raise InputError(f"In the strategy, layers counts each stage's blocks, as in 5:7:6:6, not {value!r}.")
        return tuple(map(int, value.split(":")))
    if key in _CHOICES and value in _CHOICES[key]:
        return value
    if key in _CHOICES:
        raise InputError(f"Whale cannot run {key}={value}. Use {key}={' or '.join(_CHOICES[key])}.")
    if key in _OFF and value != _OFF[key]:
        raise InputError(f"Whale cannot run {key}={value}, so it does not plan for it. Leave {key} out.")
    if key not in _OFF:
        close = difflib.get_close_matches(key, _KEYS, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"Unknown strategy key {key!r}. {hint}The keys are {', '.join(_KEYS)}.")
    return None
