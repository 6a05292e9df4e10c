"""The variables that the devices hold: each has its own shards and nothing else."""

from __future__ import annotations

from collections import Counter

import keras
import numpy as np
import tensorflow as tf

from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes, Value
from whale.ir.instructions import HOST, Home
from whale.ir.layout import Box, boxes
from whale.profiler import keras_internals


def _slices(bounds: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in bounds)


class Shards:
    def __init__(self, meshes: Meshes) -> None:
        self._meshes = meshes
        self._held: dict[int, dict[Home, list[tf.Variable]]] = {}

    def of(self, variable: keras.Variable, home: Home) -> list[tf.Variable]:
        """The variable's shards, made on first use. Only one whole variable exists at a time, on the host."""
        held = self._held.setdefault(id(variable), {})
        if home not in held and home.stage == HOST:
            # Keras's own storage, so that callbacks see and set the learning rate, and metrics their sums.
            held[home] = keras_internals.allocate([variable])
        if home not in held:
            with tf.init_scope():
                with tf.device(HOST_DEVICE):
                    whole = np.asarray(keras_internals.current_value(variable))
                bounds = boxes(whole.shape, home.layout, self._meshes.by_stage[home.stage])
                held[home] = []
                for span, device in zip(bounds, self._meshes.devices(home), strict=True):
                    with tf.device(device):
                        held[home].append(tf.Variable(np.array(whole[_slices(span)]), trainable=False))
        return held[home]

    def homes(self, variable: keras.Variable) -> list[Home]:
        return list(self._held.get(id(variable), ()))

    def read(self, variable: keras.Variable, home: Home) -> list[tf.Tensor]:
        values = []
        for shard, device in zip(self.of(variable, home), self._meshes.devices(home), strict=True):
            with tf.device(device):
                values.append(shard.read_value())
        return values

    def assign(
        self, variable: keras.Variable, value: Value, source: Home, homes: list[Home], read: Value | None = None
    ) -> list[tf.Operation]:
        """Store a new value in every home, after the old one was `read` in the first."""
        effects = []
        for home in homes:
            sent = self._meshes.send(value, tuple(variable.shape), source, home)
            for rank, (shard, new) in enumerate(zip(self.of(variable, home), sent, strict=True)):
                with (
                    tf.device(shard.device),
                    tf.control_dependencies([read[rank]] if read and home == homes[0] else []),
                ):
                    effects.append(shard.assign(new, read_value=False))
        return effects

    def load(self, variable: keras.Variable, whole: tf.Tensor) -> None:
        if not self.homes(variable):  # its shards will be made from this
            keras_internals.store_value(variable, whole)
        for home, shards in self._held.get(id(variable), {}).items():
            bounds = boxes(tuple(whole.shape), home.layout, self._meshes.by_stage[home.stage])
            for span, shard in zip(bounds, shards, strict=True):
                shard.assign(np.array(np.asarray(whole)[_slices(span)]))

    def whole(self, variable: keras.Variable) -> tf.Tensor:
        """Put a variable together on the host."""
        with tf.device(HOST_DEVICE):
            if not self.homes(variable):
                return keras_internals.current_value(variable)
            home, shards = next(iter(self._held[id(variable)].items()))
            whole = np.empty(variable.shape, shards[0].dtype.as_numpy_dtype)
            for span, shard in zip(
                boxes(whole.shape, home.layout, self._meshes.by_stage[home.stage]), shards, strict=True
            ):
                whole[_slices(span)] = shard.numpy()
            return tf.constant(whole)

    def bytes_by_device(self, variables: list[keras.Variable]) -> Counter[str]:
        """Count the bytes of the real TensorFlow variables, by the device that each reports."""
        held = Counter[str]()
        for variable in variables:
            for shards in self._held.get(id(variable), {}).values():
                for shard in shards:
                    device = tf.DeviceSpec.from_string(shard.device)
                    held[f"/device:{device.device_type}:{device.device_index}"] += (
                        shard.shape.num_elements() * shard.dtype.size
                    )
        return held
