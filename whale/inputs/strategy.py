"""Read a STRATEGY such as `dp=4,tp=2,pp=2,micro_batch_size=2`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from whale.errors import InputError
from whale.inputs.outline import split_outline
from whale.ir.graph import ALL_DEVICES
from whale.ir.records import plain_key
from whale.ir.strategy import KEYS, LayerPin, Strategy, as_text

_LAYER_PINS = [name for name, key in KEYS.items() if key.takes == "layer names"]


def read_strategy(given: str | Mapping[str, object] | None) -> Strategy:
    if isinstance(given, Mapping):
        given = ",".join(f"{key}={_as_text(key, value)}" for key, value in given.items() if not _is_open(key, value))
    if not isinstance(given, str | None):
        raise InputError(f"A strategy is text such as 'dp=4,tp=2', not a {type(given).__name__}.")
    given, outline = split_outline(given or "")
    values: dict[str, Any] = {}
    for item in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*([=:+])\s*", r"\1", given))):
        key, equals, value = item.partition("=")
        key = key.lower().replace("-", "_")
        if not equals or not value:
            raise InputError(f"The strategy's item {item!r} has no value. Write key=value, as in dp=4,tp=2.")
        if key in values:
            raise InputError(f"The strategy gives {key} twice. Keep one of the two.")
        values[key] = _layer_pins(key, value) if key in _LAYER_PINS else _value(key, value.lower())
    layer_pins = tuple(pin for key in _LAYER_PINS for pin in values.pop(key, ()))
    strategy = Strategy(**values, layer_pins=layer_pins, outline=outline)
    if layer_pins and (strategy.has_degrees or strategy.layers):
        raise InputError(f"{layer_pins[0].kind}= shapes the meshes itself. Leave dp, tp, pp, cp, ep and layers out.")
    if strategy.recompute_blocks and strategy.recompute == "none":
        raise InputError("recompute_blocks says where recompute applies, so it needs recompute=full or selective.")
    if strategy.shard_group and strategy.zero == 0:
        raise InputError("shard_group says how far zero spreads, so it needs zero=1, 2 or 3.")
    if not strategy.layers:
        return strategy
    pp, spare = divmod(len(strategy.layers), strategy.interleave or 1)
    if spare or strategy.pp not in (None, pp):
        raise InputError(f"layers lists {len(strategy.layers)} stages, which is not pp x interleave. Make them agree.")
    return replace(strategy, pp=pp)


def _is_open(key: str, value: object) -> bool:
    """None leaves a key open, where its text would pin the choice "none". A misspelt key is still refused."""
    return value is None and plain_key(key) in KEYS


def _as_text(key: str, value: object) -> str:
    joint = "+" if key in _LAYER_PINS else ":"
    return joint.join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _count(key: str, value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) < 1:
        raise InputError(f"In the strategy, {key} must be a whole number from 1, not {value!r}.")
    return int(value)


def _layer_pins(key: str, value: str) -> list[LayerPin]:
    parts = (name.partition(":") for name in value.split("+"))
    return [
        LayerPin(key, name, _count(f"the count of {name}", n) if colon else ALL_DEVICES) for name, colon, n in parts
    ]


def _value(key: str, value: str) -> object:
    if key not in KEYS:
        close = difflib.get_close_matches(key, list(KEYS), n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"Unknown strategy key {key!r}. {hint}The keys are {', '.join(KEYS)}.")
    if KEYS[key].takes == "count":
        return _count(key, value)
    if KEYS[key].takes == "counts":
        if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})*", value):
            raise InputError(f"In the strategy, {key} counts each stage's blocks, as in 5:7:6:6, not {value!r}.")
        return tuple(map(int, value.split(":")))
    choices = {as_text(choice): choice for choice in KEYS[key].choices}
    if value not in choices:
        raise InputError(f"Whale knows no {key}={value}. Use {key}={' or '.join(choices)}.")
    return choices[value]
