"""The gradient tapes of a step that the user wrote.

A gradient of weights is left to Whale's own backward pass, so the step gets placeholders for it. Any other, such as
that of a gradient penalty, becomes plain ops of the forward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.profiler import keras_internals, tf_hooks
from whale.profiler.optimizer import Gradient, RowCounts, placeholders
from whale.profiler.tape import is_differentiable

_WITHOUT_GRADIENT = {"StopGradient", "ZerosLike", "OnesLike", "Floor", "Ceil", "Round", "Rint"}
_NOMINAL_ROWS = 2  # of a lookup's gradient, until a plan says how many there are


class Hints(NamedTuple):
    """What an earlier trace has shown about a step's gradients of weights, which are known by their number."""

    inlined: Collection[int] = ()  # those that the forward pass uses, and that must be plain ops
    row_counts: Mapping[int, Mapping[int, RowCounts]] | None = None  # by the id of each weight that has a gradient


class Request(NamedTuple):
    """One call of `gradient` that is left to Whale."""

    number: int
    loss: tf.Tensor
    recorded: list[range]  # the positions of the ops that its tape saw
    gradients: list[Gradient]
    inputs: list[tf.Tensor]  # their placeholders


@dataclass
class _Recording:
    tape: tf.GradientTape
    watches_all: bool
    spans: list[range] = field(default_factory=list)
    start: int | None = None  # of the span that is still open
    named: set[int] = field(default_factory=set)  # the ids of the variables given to `watch`
    values: dict[int, dict[Any, tf.Tensor]] = field(default_factory=dict)  # that each variable has had, by its id
    read: dict[int, keras.Variable] = field(default_factory=dict)


class Tapes:
    """`current` gives each variable that the step has met so far, with its value.

    `owner` gives the Keras variable whose `value` a TensorFlow variable is.
    """

    def __init__(
        self,
        graph: tf.Graph,
        current: Callable[[], Iterable[tuple[keras.Variable, tf.Tensor]]],
        owner: Callable[[Any], Any],
        hints: Hints | None,
    ) -> None:
        """Without `hints`, no gradient is left to Whale."""
        self._graph, self._current, self._owner, self._hints = graph, current, owner, hints
        self._recordings: dict[int, _Recording] = {}
        self._variable_of: dict[Any, keras.Variable] = {}  # by the reference of a value that it has had
        self._count = 0
        self.requests: list[Request] = []
        self.inlined: list[range] = []  # the positions of the ops of the other gradients

    def started(self, tape: tf.GradientTape, is_empty: bool, watches_all: bool) -> None:
        if is_empty:
            self._recordings[id(tape)] = _Recording(tape, watches_all)
        recording = self._recordings[id(tape)]
        recording.start = self._graph.version
        for variable, value in self._current():
            self._watch(recording, variable, value)

    def stopped(self, tape: tf.GradientTape) -> None:
        recording = self._recordings[id(tape)]
        recording.spans, recording.start = self._spans(recording), None

    def _spans(self, recording: _Recording) -> list[range]:
        return [*recording.spans, *([] if recording.start is None else [range(recording.start, self._graph.version)])]

    def notice_read(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self._variable_of[value.ref()] = variable
        for recording in self._recordings.values():
            if recording.start is not None and self._watch(recording, variable, value):
                recording.read[id(variable)] = variable

    def _watch(self, recording: _Recording, variable: keras.Variable, value: tf.Tensor) -> bool:
        is_watched = recording.watches_all and keras_internals.is_watched_by_tapes(variable)
        if not (is_watched or id(variable) in recording.named) or not is_differentiable(value.dtype):
            return False
        tf_hooks.watch(recording.tape, value)
        recording.values.setdefault(id(variable), {})[value.ref()] = value
        return True

    def watch(self, original: Callable[..., None], tape: tf.GradientTape, tensor: Any) -> None:
        for found in map(self._source, tf.nest.flatten(tensor)):
            if isinstance(found, keras.Variable):
                self._recordings[id(tape)].named.add(id(found))
                self._watch(self._recordings[id(tape)], found, tf.convert_to_tensor(found))
            else:
                original(tape, found)

    def watched_variables(self, original: Callable[..., Any], tape: tf.GradientTape) -> tuple[keras.Variable, ...]:
        return tuple(self._recordings[id(tape)].read.values()) if id(tape) in self._recordings else ()

    def _source(self, found: Any) -> Any:
        found = self._owner(found)
        if isinstance(found, tf.Variable):
            raise InputError(
                f"The step trains {found.name}, a plain tf.Variable, which Whale cannot keep in step on several "
                "devices. Create it with add_weight."
            )
        return self._variable_of.get(found.ref(), found) if isinstance(found, tf.Tensor) else found

    def gradient(
        self,
        original: Callable[..., Any],
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        if not tf_hooks.is_usable(tape) or target is None:
            return original(tape, target, sources)  # it says what is wrong
        recording, listed = self._recordings[id(tape)], list(map(self._source, tf.nest.flatten(sources)))
        of_weights = all(isinstance(source, keras.Variable) for source in listed) and output_gradients is None
        is_open = self._hints is not None and of_weights and tf.compat.v1.get_default_graph() is self._graph
        self._count += is_open
        if is_open and self._hints and self._count not in self._hints.inlined:
            found = self._left_to_whale(recording, tf.nest.flatten(target), listed)
        else:
            found = self._as_ops(lambda tensors: original(tape, target, tensors, output_gradients), recording, listed)
        if tf.UnconnectedGradients(unconnected_gradients) == tf.UnconnectedGradients.ZERO:
            found = [tf.zeros_like(source) if g is None else g for g, source in zip(found, listed, strict=True)]
        return tf.nest.pack_sequence_as(sources, found)

    def _as_ops(self, differentiate: Callable[..., Any], recording: _Recording, sources: list[Any]) -> list[Any]:
        """A variable's gradient is the sum of those of all the values that it has had."""
        start = self._graph.version
        values = [
            list(recording.values.get(id(source), {}).values()) if isinstance(source, keras.Variable) else [source]
            for source in sources
        ]
        terms = [[term for term in found if term is not None] for found in differentiate(values)]
        sums = [tf.add_n(found) if found[1:] else next(iter(found), None) for found in terms]
        self.inlined.append(range(start, self._graph.version))
        return sums

    def _left_to_whale(self, recording: _Recording, targets: list[Any], sources: list[keras.Variable]) -> list[Any]:
        start, spans = self._graph.version, self._spans(recording)
        tf_hooks.use_up(recording.tape)
        sums = [tf.reduce_sum(t) if t.shape.rank != 0 else t for t in map(tf.convert_to_tensor, targets)]
        loss = tf.add_n([tf.cast(term, sums[0].dtype) for term in sums]) if sums[1:] else sums[0]
        spans.append(range(start, self._graph.version))
        assert self._hints is not None
        row_counts = (self._hints.row_counts or {}).get(self._count)
        if row_counts is None:
            row_counts = self._guess(loss, spans, recording)
        gradients = list({id(v): Gradient(v, row_counts[id(v)]) for v in sources if id(v) in row_counts}.values())
        inputs: list[tf.Tensor] = []
        values = {id(gradient.variable): placeholders(gradient, inputs) for gradient in gradients}
        if gradients:
            self.requests.append(Request(self._count, loss, spans, gradients, inputs))
        return [values.get(id(variable)) for variable in sources]

    def _guess(self, loss: tf.Tensor, spans: list[range], recording: _Recording) -> dict[int, RowCounts]:
        """Which variables have a gradient, and through how many lookups if it is sparse. The plan has the last word."""
        ops = self._graph.get_operations()
        unseen = {op for span in spans for op in ops[span.start : span.stop] if op.type not in _WITHOUT_GRADIENT}
        readers: dict[Any, list[tf.Operation]] = defaultdict(list)
        pending = [loss.op]
        while pending:
            if (op := pending.pop()) in unseen:
                unseen.remove(op)
                for tensor in (tensor for tensor in op.inputs if is_differentiable(tensor.dtype)):
                    readers[tensor.ref()].append(op)
                    pending.append(tensor.op)

        def last_readers(tensor: tf.Tensor) -> Iterable[str]:
            for op in readers[tensor.ref()]:
                yield from last_readers(op.outputs[0]) if op.type in ("Cast", "Identity") else [op.type]

        found: dict[int, RowCounts] = {}
        for key, values in recording.values.items():
            if types := [name for value in values.values() for name in last_readers(value)]:
                found[key] = (_NOMINAL_ROWS,) * len(types) if set(types) == {"GatherV2"} else ()
        return found
