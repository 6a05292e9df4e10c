"""Whale's annotations. They only label layers and ops, so an annotated model still runs as plain Keras."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace

import keras

from whale.errors import InputError
from whale.ir.graph import ALL_DEVICES, Pin
from whale.profiler import keras_internals

_open: ContextVar[Pin | None] = ContextVar("whale_scope", default=None)
_tracer: ContextVar[Callable[[Pin], AbstractContextManager[None]] | None] = ContextVar("whale_tracer", default=None)
_stages = itertools.count(1)
_pins: list[Pin] = []  # by the label that a functional model's tensors carry


def replicate(devices: int | None = None) -> AbstractContextManager[None]:
    """Split the batch of the layers called inside over so many devices; by default, all of their stage's."""
    return _scope(Pin(replicate=_count("replicate", devices)))


def split(devices: int | None = None) -> AbstractContextManager[None]:
    """Shard the weights of the layers called inside over so many devices. The planner chooses the dims."""
    return _scope(Pin(split=_count("split", devices)))


def stage() -> AbstractContextManager[None]:
    """Make the layers called inside a pipeline stage, on devices of its own."""
    return _scope(Pin(stage=next(_stages)))


def _count(name: str, devices: int | None) -> int:
    if devices is not None and (type(devices) is not int or devices < 1):
        raise InputError(f"whale.{name} takes a number of devices from 1, or none, not {devices!r}.")
    return devices or ALL_DEVICES


def nested(outer: Pin | None, inner: Pin | None) -> Pin | None:
    """Combine scopes. Where both say the same kind of thing, the inner one holds."""
    if outer is None or inner is None:
        return outer or inner
    return replace(outer, **{name: value for name, value in vars(inner).items() if value is not None})


@contextmanager
def _scope(pin: Pin) -> Iterator[None]:
    if tracer := _tracer.get():  # inside `call`, while Whale traces it
        with tracer(pin):
            yield
        return
    combined = nested(_open.get(), pin) or pin
    if combined not in _pins:
        _pins.append(combined)
    token = _open.set(combined)
    try:
        with keras_internals.labelling_calls(_pins.index(combined)):
            yield
    finally:
        _open.reset(token)


def pin_of(layer: keras.Layer) -> Pin | None:
    """The scopes in which a functional model first called the layer."""
    label = keras_internals.label_of_first_call(layer)
    return None if label is None else _pins[label]


@contextmanager
def reporting_to(tracer: Callable[[Pin], AbstractContextManager[None]]) -> Iterator[None]:
    token = _tracer.set(tracer)
    try:
        yield
    finally:
        _tracer.reset(token)
