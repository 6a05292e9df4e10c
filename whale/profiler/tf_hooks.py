"""Follow what a trace does with TensorFlow's conditions, functions and gradient tapes. It rests on private calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.eager import tape as tapes
from tensorflow.python.eager.polymorphic_function import autograph_util
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import cond_v2
from tensorflow.python.util import tf_decorator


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


@contextmanager
def intercepting(owner: object, name: str, handle: Callable[..., Any]) -> Iterator[None]:
    """In this thread, a call of the method goes to `handle`, with the method itself before its arguments."""
    original, thread = vars(owner)[name], threading.get_ident()

    @wraps(original)  # which also tells AutoGraph to leave it alone
    def method(*args: Any, **kwargs: Any) -> Any:
        return handle(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with replacing(owner, name, method):
        yield


@contextmanager
def inlining_functions(graph: tf.Graph) -> Iterator[None]:
    """Trace the user's `tf.function`s into the graph itself, where their tapes and variables can be followed."""

    def call(original: Callable[..., Any], function: Function, /, *args: Any, **kwargs: Any) -> Any:
        package = str(getattr(tf_decorator.unwrap(function.python_function)[1], "__module__", "")).partition(".")[0]
        if package in ("tensorflow", "keras") or tf.compat.v1.get_default_graph() is not graph:
            return original(function, *args, **kwargs)

        def body(*args: Any, **kwargs: Any) -> Any:
            return body.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]

        inlined = tf_decorator.make_decorator(function._python_function, body)
        if function._autograph:
            inlined = autograph_util.py_func_from_autograph(inlined)
        counts = random_seed._graph_to_seed_dict
        outer, counts[graph] = counts.get(graph, 0), 0  # each function numbers its own random ops
        try:
            return inlined(*args, **kwargs)
        finally:
            counts[graph] = outer

    with intercepting(Function, "__call__", call):
        yield


class TapeObserver(Protocol):
    def started(self, tape: tf.GradientTape, is_empty: bool, watches_all: bool) -> None: ...

    def stopped(self, tape: tf.GradientTape) -> None: ...

    def watch(self, original: Callable[..., None], tape: tf.GradientTape, tensor: Any) -> None: ...

    def watched_variables(self, original: Callable[..., Any], tape: tf.GradientTape) -> Any: ...

    def gradient(self, original: Callable[..., Any], tape: tf.GradientTape, target: Any, sources: Any) -> Any: ...


@contextmanager
def following_tapes(observer: TapeObserver) -> Iterator[None]:
    def push(original: Callable[..., None], tape: tf.GradientTape) -> None:
        is_empty = tape._tape is None
        original(tape)
        observer.started(tape, is_empty, tape._watch_accessed_variables)

    def pop(original: Callable[..., None], tape: tf.GradientTape) -> None:
        original(tape)
        observer.stopped(tape)

    handlers: dict[str, Callable[..., Any]] = {"_push_tape": push, "_pop_tape": pop}
    handlers |= {name: getattr(observer, name) for name in ("watch", "watched_variables", "gradient")}
    with ExitStack() as stack:
        for name, handle in handlers.items():
            stack.enter_context(intercepting(tf.GradientTape, name, handle))
        yield


def watch(tape: tf.GradientTape, tensor: tf.Tensor) -> None:
    tapes.watch(tape._tape, tensor)


def is_usable(tape: tf.GradientTape) -> bool:
    return tape._tape is not None


def use_up(tape: tf.GradientTape) -> None:
    """Leave a tape as its `gradient` would."""
    if not tape._persistent:
        if tape._recording:
            tape._pop_tape()
        tape._tape = None


def flat_call(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """Call a concrete function of tensors without checking them, which takes longer than a small function runs."""
    return lambda tensors: function._call_flat(list(tensors), function.captured_inputs) or ()
