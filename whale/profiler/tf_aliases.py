"""Follow what a trace does with the TensorFlow variable inside a Keras variable. It rests on private calls.

On TensorFlow, a Keras variable's `value` is that inner variable, and no copy: it shows later assignments too. Code may
keep it, cast it to its own dtype, assign through it, or take its gradient, so the trace must treat the two as one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.tensorflow.core import Variable
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from whale.profiler import tf_hooks, tf_internals, tf_views

Read = Callable[[keras.Variable], tf.Tensor]

_READS: dict[str, Callable[..., tf.Tensor]] = {
    "_read_variable_op": lambda tensor, no_copy=False: tensor,
    "sparse_read": lambda tensor, indices, name=None: tf.gather(tensor, indices),
    "gather_nd": lambda tensor, indices, name=None: tf.gather_nd(tensor, indices),
}
_WRITES: dict[str, Callable[..., Any]] = {
    "assign": lambda current, value, *_, **__: value,
    "assign_add": lambda current, delta, *_, **__: current() + delta,
    "assign_sub": lambda current, delta, *_, **__: current() - delta,
}


class Aliases:
    """The inner variables that one trace knows. `read` gives a Keras variable's value at this point of the trace."""

    def __init__(self, read: Read, write: Callable[[tuple[keras.Variable, tf.Tensor]], None]) -> None:
        self._read, self._write = read, write
        self._owners: dict[int, keras.Variable] = {}

    def add(self, variables: Iterable[keras.Variable]) -> None:
        self._owners.update((id(variable._value), variable) for variable in variables if variable._value is not None)

    def value_of(self, variable: keras.Variable) -> tf.Variable | tf.Tensor:
        """A variable that was made during the trace has no inner one yet. Such a trace is made again."""
        if variable._value is None:
            return self._read(variable)
        self.add([variable])
        return variable._value

    def owner(self, found: Any) -> Any:
        """The Keras variable that `found` belongs to, or else `found` itself."""
        return self._owners.get(id(found), found)

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as stack:
            for table, handle in ((_READS, self._on_read), (_WRITES, self._on_write)):
                for name, meaning in table.items():
                    owner = next(kind for kind in ResourceVariable.__mro__ if name in vars(kind))
                    stack.enter_context(tf_hooks.intercepting(owner, name, partial(handle, meaning)))
            stack.enter_context(tf_hooks.replacing(Variable, "handle", property(_handle)))
            yield

    def _follows(self, inner: tf.Variable) -> bool:
        return id(inner) in self._owners and get_stateless_scope() is not None and tf_views.is_tracing_to_run()

    def _on_read(
        self, read: Callable[..., tf.Tensor], original: Callable[..., Any], inner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._follows(inner):
            return original(inner, *args, **kwargs)
        return read(self._read(self.owner(inner)), *args, **kwargs)

    def _on_write(
        self, write: Callable[..., Any], original: Callable[..., Any], inner: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._follows(inner):
            return original(inner, *args, **kwargs)
        owner = self.owner(inner)
        value = tf.convert_to_tensor(write(partial(self._read, owner), *args, **kwargs), inner.dtype)
        inner.shape.assert_is_compatible_with(value.shape)
        self._write((owner, value))
        return inner

    def unfollowed(self, graph: tf.Graph) -> Iterator[tuple[keras.Variable, list[tf.Operation]]]:
        """The variables whose storage some ops of the graph use directly, each with those ops."""
        users = {id(outer): inner.consumers() for outer, inner in tf_internals.captures(graph)}
        for owner in self._owners.values():
            if ops := users.get(id(tf_views.storage_of(owner._value))):
                yield owner, ops


def _handle(variable: keras.Variable) -> tf.Tensor:
    """TensorFlow's lookups ask for a handle only to find a device, and go on without one."""
    if get_stateless_scope() is not None:
        raise AttributeError(f"{variable.path} has no handle under Whale. Use its value, and assign")
    return variable.value.handle
