"""What a run's callbacks have learnt, in a form that a checkpoint can hold.

An attribute that has changed since its callback was made is state, and is stored. Any other is a setting, which a
resumed run takes from the code. Data is stored by value. Any other object, such as a layer, a function or an open file,
is stored as a reference to the place where the callback held it when training began. A resumed run begins in the same
way, and so has such an object there too. Only data can be loaded, so a checkpoint cannot run code.
"""

from __future__ import annotations

import hashlib
import inspect
import io
import pickle
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.profiler import keras_callbacks, keras_internals
from whale.profiler.optimizer import optimizers_of
from whale.profiler.user_code import is_library_file

_VARIABLES = (keras.Variable, tf.Variable)
_HOLDERS = (keras.Layer, keras.Metric, keras.Optimizer, tf.Module)  # of variables

# The classes and functions with which data is pickled.
_OF_DATA = {
    "builtins": "NoneType bool bytearray bytes complex dict float frozenset int list object range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "ml_dtypes": "bfloat16",
    "numpy": "BitGenerator Generator MT19937 PCG64 RandomState SeedSequence dtype ndarray scalar _frombuffer "
    "_reconstruct __bit_generator_ctor __generator_ctor __pyx_unpickle_SeedSequence __randomstate_ctor",
    "pathlib": "PosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "whale": "_keras_variable _tensor _tf_variable",
}
_BASES = ("abc", "enum", "typing", "keras.src.callbacks.")  # that a class of the user's may have besides


class _Slot(NamedTuple):
    """An attribute of a callback, or a variable that one of its functions closes over."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class CallbackStates:
    """Call `look` when the callbacks are made, and again after their `on_train_begin`."""

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        models: Sequence[keras.Model],
        state: Sequence[keras.Variable],
    ) -> None:
        """`models` are the Keras model and its other forms. A checkpoint holds the variables of `state` already."""
        self.callbacks = dict(zip(_names(callbacks), callbacks, strict=True))
        model = models[0]
        self._objects: dict[str, Any] = {
            **self.callbacks,
            **{f"model {n}": found for n, found in enumerate([*models, *optimizers_of(model)])},
            **{f"layer {n}": layer for n, layer in enumerate(keras_internals.layers_of(model))},
            **{f"metric {n}": metric for n, metric in enumerate(model.metrics)},
            **{f"variable {n}": variable for n, variable in enumerate(state)},
            **{f"storage {n}": variable.value for n, variable in enumerate(state)},
            **{f"order {n}": f for n, f in enumerate((keras.ops.less, keras.ops.greater, np.less, np.greater))},
        }
        self._keys = {id(found): key for key, found in self._objects.items()}
        self._of_model = {*self._keys, *(id(variable) for metric in model.metrics for variable in metric.variables)}
        self._looks: list[dict[str, tuple[int, bytes]]] = []  # the size and a digest of each slot's value

    def look(self) -> None:
        digests = {}
        for name, slot in self._slots().items():
            with suppress(Exception):  # what cannot be pickled is named when it is left out
                data = self._pickled(slot.read(), f"{name} {len(self._looks)}")
                digests[name] = len(data), hashlib.blake2b(data).digest()
        self._looks.append(digests)

    def read(self) -> tuple[dict[str, bytes], list[str]]:
        """Return the state by name, and the names of what cannot be stored."""
        stored, left_out = {}, []
        for name, slot in self._slots().items():
            try:
                data = self._pickled(slot.read())
            except Exception:  # the user's objects can raise anything
                left_out.append(name)
                continue
            size, digest = self._looks[0].get(name, (-1, b""))
            was_steady = all(look.get(name) == (size, digest) for look in self._looks)
            if not (was_steady and len(data) == size and hashlib.blake2b(data).digest() == digest):
                stored[name] = data
        for key, variables in self._own_variables():
            stored[key] = self._pickled([np.asarray(variable.numpy()) for variable in variables])
        return stored, left_out

    def restore(self, stored: Mapping[str, bytes]) -> list[str]:
        """Return the names of what no longer fits the callbacks' code."""
        slots, variables, left_out = self._slots(), dict(self._own_variables()), []
        for name, data in stored.items():
            owner, _, attribute = name.partition(".")
            try:
                if name in variables:
                    for variable, value in zip(variables[name], _Unpickler(data, self._objects).load(), strict=True):
                        variable.assign(value)
                elif name in slots:
                    _put(slots[name], _Unpickler(data, self._objects).load())
                elif owner in self.callbacks and attribute.isidentifier():  # a later hook made it
                    setattr(self.callbacks[owner], attribute, _Unpickler(data, self._objects).load())
            except Exception:
                left_out.append(name)
        return left_out

    def _slots(self) -> dict[str, _Slot]:
        slots = {}
        for owner, callback in self.callbacks.items():
            for attribute in keras_callbacks.own_attributes(callback):
                name, value = f"{owner}.{attribute}", vars(callback)[attribute]
                slots[name] = _Slot(partial(getattr, callback, attribute), partial(setattr, callback, attribute))
                slots |= _closed_over(name, value)
            for method, function in vars(type(callback)).items():
                slots |= _closed_over(f"{owner}.{method}", function)
        return slots

    def _own_variables(self) -> Iterator[tuple[str, list[Any]]]:
        """Those that the callbacks hold and the model does not, such as a teacher's weights."""
        for key, found in self._objects.items():
            if id(found) not in self._of_model:
                own = [variable for variable in _variables_of(found) if id(variable) not in self._of_model]
                if own:
                    yield f"{key} variables", own

    def _pickled(self, value: Any, place: str | None = None) -> bytes:
        """With a `place`, what is not data is remembered as being there."""
        count = 0

        def reference_to(found: Any) -> str | None:
            nonlocal count
            if id(found) in self._keys:
                return self._keys[id(found)]
            if _is_data(found) or (place is None and isinstance(found, _VARIABLES)):
                return None
            if place is None:
                raise pickle.PicklingError(f"a {type(found).__name__} is not data")
            count += 1
            key = self._keys[id(found)] = f"{place} {count}"
            self._objects[key] = found
            return key

        file = io.BytesIO()
        _Pickler(file, reference_to).dump(value)
        return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reference_to: Callable[[Any], str | None]) -> None:
        super().__init__(file, protocol=5)
        self._reference_to = reference_to

    def persistent_id(self, found: Any) -> str | None:
        return self._reference_to(found)

    def reducer_override(self, found: Any) -> Any:
        if isinstance(found, _VARIABLES):
            make = _keras_variable if isinstance(found, keras.Variable) else _tf_variable
            return make, (np.asarray(found.numpy()), found.trainable)
        return (_tensor, (found.numpy(),)) if isinstance(found, tf.Tensor) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, objects: Mapping[str, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def persistent_load(self, key: str) -> Any:
        return self._objects[key]

    def find_class(self, module: str, name: str) -> Any:
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not callable(found) or not _makes_data(found):
            raise pickle.UnpicklingError(f"{module}.{name} is not a kind of data")
        return found


def _tensor(values: np.ndarray) -> tf.Tensor:
    return tf.constant(values)


def _keras_variable(values: np.ndarray, trainable: bool) -> keras.Variable:
    return keras.Variable(values, dtype=values.dtype.name, trainable=trainable)


def _tf_variable(values: np.ndarray, trainable: bool) -> tf.Variable:
    return tf.Variable(values, trainable=trainable)


def _is_data(found: Any) -> bool:
    if isinstance(found, type) or inspect.isroutine(found) or type(found).__name__.startswith("cython_function"):
        return _makes_data(found)
    if isinstance(found, np.generic | np.dtype | pickle.PickleBuffer | tf.Tensor):
        return True
    kind: type = type(found)
    return _is_class_of_data(kind)


def _makes_data(maker: Any) -> bool:
    """Whether a pickle may call this class or function by its name."""
    if "<locals>" in getattr(maker, "__qualname__", "<locals>"):
        return False
    return _is_listed(maker) or (isinstance(maker, type) and _is_class_of_data(maker))


def _is_listed(maker: Any) -> bool:
    package = (getattr(maker, "__module__", None) or "").partition(".")[0]
    return maker.__qualname__ in _OF_DATA.get(package, "").split()


@cache
def _is_class_of_data(kind: type) -> bool:
    def is_plain(base: type) -> bool:
        module = sys.modules.get(base.__module__)
        is_users = base.__module__ == "__main__" or not is_library_file(getattr(module, "__file__", None))
        return is_users or _is_listed(base) or base.__module__.startswith(_BASES)

    return _is_listed(kind) or all(map(is_plain, kind.__mro__))


def _variables_of(found: Any) -> list[Any]:
    if isinstance(found, keras.random.SeedGenerator | tf.random.Generator):
        return [found.state]
    return [found] if isinstance(found, _VARIABLES) else list(found.variables) if isinstance(found, _HOLDERS) else []


def _closed_over(name: str, function: Any) -> dict[str, _Slot]:
    if not isinstance(function, FunctionType):
        return {}
    return {
        f"{name}.{variable}": _Slot(partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if variable != "__class__"
    }


def _put(slot: _Slot, value: Any) -> None:
    """Change a list or the like in place, since other code may hold it too."""
    present = slot.read()
    if present is value:
        return
    if type(present) is not type(value):
        slot.write(value)
    elif isinstance(present, list | deque):
        present.clear()
        present.extend(value)
    elif isinstance(present, dict | set):
        present.clear()
        present.update(value)
    elif isinstance(present, np.ndarray) and (present.shape, present.dtype) == (value.shape, value.dtype):
        present[...] = value
    else:
        slot.write(value)


def _names(callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[str]:
    """By class, so that a callback keeps its state when another is added before it."""
    seen = Counter[str]()
    for name in (type(callback).__name__ for callback in callbacks):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
