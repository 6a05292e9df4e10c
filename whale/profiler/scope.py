"""Trace Keras code with its variables as explicit inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import Variable
from whale.profiler import keras_internals, tf_hooks, tf_views
from whale.profiler.flatten import Flattener, Known, is_write
from whale.profiler.tf_aliases import Aliases

Role = Literal["trainable", "frozen", "seed"]


class _AssignedInsideError(InputError):
    """A variable was assigned in the graph of a loop, a condition or a function."""


class TracingScope(keras.StatelessScope):
    """Gives each variable that is read a placeholder, so that none is missed and none is allocated."""

    def __init__(
        self, graph: tf.Graph, listed: Iterable[keras.Variable], trained: Iterable[keras.Variable] = ()
    ) -> None:
        """The code may have kept the `value` of the `listed` variables from earlier.

        The `trained` variables get the gradients of their new values too, as real variables do.
        """
        super().__init__(collect_losses=True)
        self._graph, self._trained, self._hooks = graph, set(map(id, trained)), ExitStack()
        self.variables: dict[int, keras.Variable] = {}
        self.placeholders: dict[int, tf.Tensor] = {}
        self.assigned: dict[int, tf.Tensor] = {}
        self.aliases = Aliases(self.read, self.add_update)
        self.aliases.add(listed)

    def __enter__(self) -> TracingScope:
        self._hooks.enter_context(tf_hooks.conditions(self._graph, self._condition))
        self._hooks.enter_context(self.aliases.following())
        self._hooks.enter_context(tf_hooks.inlining_functions(self._graph))
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        super().__exit__(*error)
        tf_views.pin_views_of(self._graph)  # those read behind Keras's back, as by a SavedModel's functions
        if error[0] is None:
            self._refuse_unfollowed()

    def _refuse_unfollowed(self) -> None:
        """An op on a variable's storage would see no assignment of this step, and pass on no gradient."""
        for variable, ops in self.aliases.unfollowed(self._graph):
            writer = next((op for op in ops if is_write(op)), None)
            if writer or id(variable) in self._trained or id(variable) in self.assigned:
                raise InputError(
                    f"The {(writer or ops[0]).type} op uses the storage of {variable.path} directly, where Whale "
                    "cannot follow it. Read the variable as a tensor, outside any concrete function, and change it "
                    "with assign, assign_add or assign_sub."
                )

    def placeholder(self, variable: keras.Variable) -> tf.Tensor:
        if id(variable) not in self.placeholders:
            with self._graph.as_default(), tf.control_dependencies(None):
                dtype = keras_internals.storage_dtype(variable)
                self.placeholders[id(variable)] = tf.compat.v1.placeholder(dtype, variable.shape)
            self.variables[id(variable)] = variable
        return self.placeholders[id(variable)]

    def get_current_value(self, variable: keras.Variable) -> tf.Variable | tf.Tensor:
        """The variable's `value`. As in stock Keras, it is read only when an op uses it."""
        return self.aliases.value_of(variable)

    def read(self, variable: keras.Variable) -> tf.Tensor:
        return self.assigned[id(variable)] if id(variable) in self.assigned else self.placeholder(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise _AssignedInsideError(
                f"{variable.path} is assigned inside a loop or a tf.function, where Whale cannot follow it. "
                "Assign it outside."
            )
        self.placeholder(variable)
        self.assigned[id(variable)] = self._as_read(variable, tf.convert_to_tensor(value))

    def _as_read(self, variable: keras.Variable, value: tf.Tensor) -> tf.Tensor:
        """What a read gives after an assignment. No gradient reaches what was assigned."""
        held = tf.stop_gradient(value)
        return in_place_of(held, self.placeholder(variable)) if id(variable) in self._trained else held

    def _condition(self, plain: Callable[[], Any], condition: Any, *branches: Callable[[], Any]) -> Any:
        losses = list(self.losses)
        try:
            return plain()
        except _AssignedInsideError:
            self.losses[:] = losses
        return self.choose(condition, *branches)

    def choose(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        """A condition whose branches assign. Both run, and each variable and result takes the value of one."""
        condition, before = tf.reshape(tf.cast(condition, tf.bool), ()), dict(self.assigned)
        results, states = [], []
        for branch in (if_true, if_false):
            results.append(tf.nest.map_structure(_read_now, branch()))
            states.append(self.assigned)
            self.assigned = dict(before)
        for key in dict.fromkeys(key for state in states for key in state if state[key] is not before.get(key)):
            values = (state.get(key, self.placeholders[key]) for state in states)
            self.add_update((self.variables[key], tf.where(condition, *values)))

        def chosen(first: Any, second: Any) -> Any:
            return first if first is None or isinstance(first, tf.Operation) else tf.where(condition, first, second)

        return None if any(found is None for found in results) else tf.nest.map_structure(chosen, *results)

    def declare(self, flat: Flattener, known: Known, trainable: Iterable[keras.Variable] = ()) -> None:
        """Give each variable's placeholder a tensor number in `flat`."""
        known.update((tensor.ref(), flat.new_tensor(tensor)) for tensor in self.placeholders.values())
        flat.trained.update(known[self.placeholders[id(variable)].ref()] for variable in trainable)

    def record(self, variable: keras.Variable, role: Role, known: Known) -> Variable:
        assigned = known[self.assigned[id(variable)].ref()] if id(variable) in self.assigned else None
        return Variable(variable.path, known[self.placeholders[id(variable)].ref()], role, assigned)


def _read_now(result: Any) -> Any:
    return tf.convert_to_tensor(result) if isinstance(result, keras.Variable | tf.Variable) else result


def in_place_of(value: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """Return `value`, with its gradient passed to `original`."""
    return value + (original - tf.stop_gradient(original))


def refuse_lookups_in(variable: keras.Variable, assigned: tf.Tensor) -> None:
    """`in_place_of` sums the rows of a repeated id, and Keras would hand them to the optimizer one by one."""
    readers = [op for reader in assigned.consumers() for op in (reader, *_after_cast(reader))]
    if any(op.type == "GatherV2" for op in readers):
        raise InputError(
            f"The model assigns to its trainable table {variable.path} and then looks up its rows, whose gradients "
            "Whale would not apply as Keras does. Use a constraint, or compute the new rows without assigning them."
        )


def _after_cast(op: tf.Operation) -> list[tf.Operation]:
    return list(op.outputs[0].consumers()) if op.type == "Cast" else []
