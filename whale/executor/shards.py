"""The variables that the devices hold: each has its own shards and nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes, Value
from whale.executor.network import host_of
from whale.ir.instructions import HOST, Home
from whale.ir.layout import Box, boxes, extent
from whale.profiler import keras_internals, tf_internals


def slices(bounds: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in bounds)


class Part(NamedTuple):
    """Some of a variable's values, and one host that has them."""

    bounds: Box
    host: int
    read: Callable[[], np.ndarray]


class Shards:
    """Another host's shard is a variable without memory, so that all hosts build the same graphs."""

    def __init__(self, meshes: Meshes) -> None:
        self._meshes, self._network = meshes, meshes.network
        self._held: dict[int, dict[Home, list[tf.Variable]]] = {}
        self._gradients: dict[tuple[int, Home], list[tf.Variable]] = {}

    def _places(self, variable: keras.Variable, home: Home) -> list[tuple[Box, str]]:
        bounds = boxes(tuple(variable.shape), home.layout, self._meshes.by_stage[home.stage])
        return list(zip(bounds, self._meshes.devices(home), strict=True))

    def _make(self, variable: keras.Variable, home: Home, values: Callable[[Box], np.ndarray]) -> list[tf.Variable]:
        made = []
        for bounds, device in self._places(variable, home):
            is_own = self._network.holds(device)
            with tf.init_scope(), tf.device(device if is_own else HOST_DEVICE):
                if is_own:
                    made.append(tf.Variable(values(bounds), trainable=False))
                else:
                    made.append(tf_internals.empty_variable(extent(bounds), keras_internals.storage_dtype(variable)))
        return made

    def of(self, variable: keras.Variable, home: Home) -> list[tf.Variable]:
        """The variable's shards, made on first use. Only one whole variable exists at a time, on the host."""
        held = self._held.setdefault(id(variable), {})
        if home not in held:
            with tf.init_scope(), tf.device(HOST_DEVICE):
                whole = self._network.same("next variable", np.asarray(keras_internals.current_value(variable)))
                if home.stage == HOST:
                    # Keras's own storage, so that callbacks see and set the learning rate, and metrics their sums.
                    keras_internals.store_value(variable, tf.constant(whole))
                    held[home] = keras_internals.allocate([variable])
                else:
                    held[home] = self._make(variable, home, lambda bounds: np.array(whole[slices(bounds)]))
        return held[home]

    def homes(self, variable: keras.Variable) -> list[Home]:
        return list(self._held.get(id(variable), ()))

    def read(self, variable: keras.Variable, home: Home) -> list[tf.Tensor]:
        values = []
        for shard, device in zip(self.of(variable, home), self._meshes.devices(home), strict=True):
            with tf.device(device):
                values.append(shard.read_value())
        return values

    def gradients(self, variable: keras.Variable, home: Home) -> list[tf.Variable]:
        if (id(variable), home) not in self._gradients:
            dtype = _numpy_dtype(variable)
            self._gradients[id(variable), home] = self._make(variable, home, lambda at: np.zeros(extent(at), dtype))
        return self._gradients[id(variable), home]

    def assign(
        self, variable: keras.Variable, value: Value, source: Home, homes: list[Home], read: Value | None = None
    ) -> list[tf.Operation]:
        """Store a new value in every home, after the old one was `read` in the first."""
        effects = []
        for home in homes:
            sent = self._meshes.send(value, tuple(variable.shape), source, home)
            for rank, (shard, device) in enumerate(
                zip(self.of(variable, home), self._meshes.devices(home), strict=True)
            ):
                with tf.device(device), tf.control_dependencies([read[rank]] if read and home == homes[0] else []):
                    effects.append(shard.assign(sent[rank], read_value=False))
        return effects

    def load(self, variable: keras.Variable, values: Callable[[Box], np.ndarray]) -> None:
        """`values` gives any box of the variable."""
        if not self.homes(variable):  # its shards will be made from this
            with tf.device(HOST_DEVICE):
                keras_internals.store_value(variable, tf.constant(values(whole_box(variable))))
        for home, shards in self._held.get(id(variable), {}).items():
            for (bounds, device), shard in zip(self._places(variable, home), shards, strict=True):
                if self._network.holds(device):
                    shard.assign(values(bounds))

    def parts(self, variable: keras.Variable) -> list[Part]:
        """Parts that cover the variable once. Of equal replicas, the first stands for all."""
        if not self.homes(variable):
            return [Part(whole_box(variable), 0, lambda: np.asarray(keras_internals.current_value(variable)))]
        home, shards = next(iter(self._held[id(variable)].items()))
        found: dict[Box, Part] = {}
        for (bounds, device), shard in zip(self._places(variable, home), shards, strict=True):
            found.setdefault(bounds, Part(bounds, host_of(device) or 0, shard.numpy))
        return list(found.values())

    def whole(self, variable: keras.Variable) -> tf.Tensor:
        """Put a variable together on every host."""
        with tf.device(HOST_DEVICE):
            if all(home.stage == HOST for home in self.homes(variable)):
                return keras_internals.current_value(variable)
            whole = np.empty(variable.shape, _numpy_dtype(variable))
            for bounds, host, read in self.parts(variable):
                part = np.asarray(read() if host == self._network.rank else whole[slices(bounds)])
                whole[slices(bounds)] = self._network.array_from(host, part) if self._network.size > 1 else part
            return tf.constant(whole)

    def bytes_by_device(self, variables: list[keras.Variable]) -> Counter[str]:
        """Count the bytes of the real TensorFlow variables of all hosts, by the device that each reports."""
        held = Counter[str]()
        for variable in variables:
            for home, shards in self._held.get(id(variable), {}).items():
                for shard, planned in zip(shards, self._meshes.devices(home), strict=True):
                    if self._network.holds(planned):
                        name = self._network.device(self._network.rank, f"/device:{shard.device.split('/device:')[1]}")
                        held[name] += shard.shape.num_elements() * shard.dtype.size
        return sum(map(Counter, self._network.gather("count of bytes", held)), Counter[str]())


def whole_box(variable: keras.Variable) -> Box:
    return tuple((0, size) for size in variable.shape)


def _numpy_dtype(variable: keras.Variable) -> type:
    return tf.as_dtype(keras_internals.storage_dtype(variable)).as_numpy_dtype
