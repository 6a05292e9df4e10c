"""Reverse-mode differentiation over TensorFlow's own gradient functions, with each gradient on its op's device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from whale.profiler import tf_internals

Backward = Callable[[list[tf.Tensor]], Sequence[tf.Tensor | None]]


class _Entry(NamedTuple):
    inputs: Sequence[tf.Tensor | None]  # None where no gradient is wanted
    outputs: Sequence[tf.Tensor]
    backward: Backward
    needs_zeros: bool
    always: bool = False


class Gradients:
    """The gradients found so far, by tensor."""

    def __init__(self) -> None:
        self._terms: dict[Any, list[tf.Tensor]] = {}
        self.latest: dict[str, tf.Tensor] = {}  # on each device

    def add(self, tensor: tf.Tensor, gradient: tf.Tensor | None) -> None:
        if gradient is not None:
            self._terms.setdefault(tensor.ref(), []).append(gradient)
            if isinstance(gradient, tf.Tensor):
                self.latest[gradient.device] = gradient

    def take(self, tensor: tf.Tensor) -> tf.Tensor | None:
        if tensor.ref() not in self._terms:
            return None
        with tf.device(tensor.device):
            terms = [dense(term) for term in self._terms.pop(tensor.ref())]
            total = tf.add_n(terms) if len(terms) > 1 else terms[0]
        if tensor.shape.is_fully_defined():
            total.set_shape(tensor.shape)
        return total


def dense(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
    return tf.convert_to_tensor(gradient)


def or_zeros(gradient: tf.Tensor | None, tensor: tf.Tensor) -> tf.Tensor:
    if gradient is not None:
        return gradient
    with tf.device(tensor.device):
        return tf.zeros_like(tensor)


class Tape:
    def __init__(self) -> None:
        self._entries: list[_Entry | Callable[[Gradients], None]] = []

    def record(
        self, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], backward: Backward, *, always: bool = False
    ) -> None:
        """`always` runs it on zeros where no gradient arrives, as a collective must whose other members have one."""
        self._entries.append(_Entry(inputs, outputs, backward, True, always))

    def on_return(self, action: Callable[[Gradients], None]) -> None:
        """Do something when the backward pass comes back to this point."""
        self._entries.append(action)

    @contextmanager
    def watching(self, tensors: Iterable[tf.Tensor]) -> Iterator[None]:
        """Record the ops made inside that depend on `tensors`, unless the code inside records its own gradient."""
        graph = tf.compat.v1.get_default_graph()
        first, entries = len(graph.created), len(self._entries)
        yield
        watched = {tensor.ref() for tensor in tensors}
        if not watched or len(self._entries) > entries:
            return
        for op in graph.created[first:]:
            inputs = [tensor if tensor.ref() in watched else None for tensor in op.inputs]
            if any(tensor is not None for tensor in inputs):
                watched.update(tensor.ref() for tensor in op.outputs if is_differentiable(tensor.dtype))
                # With zeros for its second output, a cross-entropy would add a second derivative.
                self._entries.append(_Entry(inputs, list(op.outputs), _of(op), "CrossEntropy" not in op.type))

    def copy(self) -> Tape:
        """Running a tape uses it up, so each of several losses runs a copy."""
        other = Tape()
        other._entries = list(self._entries)
        return other

    def __len__(self) -> int:
        return len(self._entries)

    def run(self, gradients: Gradients, stop: int = 0) -> None:
        """Carry the outputs' gradients back to the inputs, in the default graph, until `stop` entries remain."""
        while len(self._entries) > stop:
            entry = self._entries.pop()
            if not isinstance(entry, _Entry):
                entry(gradients)
                continue
            incoming = [gradients.take(tensor) for tensor in entry.outputs]
            if not entry.always and all(gradient is None for gradient in incoming):
                continue
            tf.compat.v1.get_default_graph().triggers = [gradient for gradient in incoming if gradient is not None]
            if entry.needs_zeros:
                pairs = zip(incoming, entry.outputs, strict=True)
                incoming = [or_zeros(found, tensor) if tensor.dtype.is_floating else found for found, tensor in pairs]
            for tensor, gradient in zip(entry.inputs, entry.backward(incoming), strict=False):
                if tensor is not None:
                    gradients.add(tensor, gradient)


def is_differentiable(dtype: tf.DType) -> bool:
    """A loop keeps its activations in `variant` tensors, so gradients pass through those too."""
    return bool(dtype.is_floating or dtype.is_complex or dtype == tf.variant)


def _of(op: tf.Operation) -> Backward:
    def backward(incoming: list[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        function = tf_internals.gradient_function(op)
        with tf.device(op.device):
            found = function(op, *incoming) if function else []
        return found if isinstance(found, list | tuple) else [found]

    return backward
