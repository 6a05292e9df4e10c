"""Pause Python's collector for work that makes millions of small objects. It would walk them in vain."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_UNSEEN = 1_500_000  # blocks of memory, which with their arrays come to a few hundred megabytes
_YOUNG = 10_000  # about as many as the young generations hold
_unseen = 0


@contextmanager
def without_collection(leaves_garbage: bool = False) -> Iterator[None]:
    """What it makes is old at once, or the next collection would walk it all.

    Python does not count such objects towards a full collection, so a later pause begins with one when enough of them
    may be garbage. A command, which searches once, never pays for that.
    """
    global _unseen
    was_on = gc.isenabled()
    if was_on and _unseen > _MOST_UNSEEN:
        _unseen = 0
        gc.collect()
    gc.disable()
    before = sys.getallocatedblocks()
    try:
        yield
    finally:
        if was_on and not gc.get_freeze_count():
            _unseen += _YOUNG + (max(0, sys.getallocatedblocks() - before) if leaves_garbage else 0)
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()
