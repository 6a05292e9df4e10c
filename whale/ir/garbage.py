"""Pause Python's collector for work that makes millions of small objects and keeps them. It would walk them in vain."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on and not gc.get_freeze_count():  # make them old, or the next collection would walk them all
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()
