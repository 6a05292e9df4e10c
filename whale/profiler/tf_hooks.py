"""Follow what a trace does with TensorFlow's conditions. It rests on private calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2


@contextmanager
def replacing(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """`name` must be the owner's own attribute, and not an inherited one."""
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def conditions(graph: tf.Graph, handle: Callable[..., Any]) -> Iterator[None]:
    """For each `tf.cond` made in the graph itself, `handle` gets a function that makes it, and its arguments."""
    original = cond_v2.cond_v2

    def cond(pred: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any], name: str = "cond") -> Any:
        plain = partial(original, pred, true_fn, false_fn, name)
        return handle(plain, pred, true_fn, false_fn) if tf.compat.v1.get_default_graph() is graph else plain()

    with replacing(cond_v2, "cond_v2", cond):
        yield
