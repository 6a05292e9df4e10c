"""Follow the saving of any Keras model, such as a sub-model. It rests on private calls."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

from whale.profiler import tf_hooks

_WRITERS = ((saving_lib, "save_model"), (saving_lib, "save_weights_only"), (legacy_h5_format, "save_model_to_hdf5"))
_is_intercepting = ContextVar("is_intercepting", default=False)


@contextmanager
def intercepting_saves(handle: Callable[[str, Callable[[], None]], None]) -> Iterator[None]:
    """`handle` gets the path of each file that Keras is about to write, and a function that writes it.

    Inside another such block it does nothing.
    """
    if _is_intercepting.get():
        yield
        return

    def save(original: Callable[..., None], model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        write = partial(original, model, filepath, *args, **kwargs)
        return handle(os.fspath(filepath), write) if isinstance(filepath, str | os.PathLike) else write()

    with ExitStack() as stack:
        stack.callback(_is_intercepting.reset, _is_intercepting.set(True))
        for module, name in _WRITERS:
            stack.enter_context(tf_hooks.intercepting(module, name, save))
        yield
