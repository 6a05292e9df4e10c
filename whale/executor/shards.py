"""The variables that the devices hold: each has its own shards and nothing else.

The shards are a variable's one home. The user's Keras variable is a view of them, which gathers its values when it is
read. What is written to it goes to the shards before the next step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.errors import WhaleError
from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes
from whale.executor.network import checksum, host_of
from whale.executor.peers import peers_of
from whale.ir.instructions import HOST, Home
from whale.ir.layout import Box, boxes, extent
from whale.profiler import keras_internals
from whale.profiler.tf_views import View


def slices(bounds: Box) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in bounds)


class Part(NamedTuple):
    """Some of a variable's values, and one host that has them."""

    bounds: Box
    host: int
    read: Callable[[], np.ndarray]


class _Sharded:
    """One variable's shards in each of its homes. It is the source of the variable's view."""

    def __init__(self, view: View, meshes: Meshes, used: dict[int, _Sharded]) -> None:
        self.view, self._meshes, self._used, self._peers = view, meshes, used, peers_of(meshes.network)
        self.key = self._peers.new_key(self)
        self.own: dict[Home, dict[int, tf.Variable]] = {}  # this host's shards, by rank

    def notice_use(self) -> None:
        self._used[self.key] = self

    def _boxes(self, home: Home) -> Sequence[Box]:
        return boxes(tuple(self.view.shape), home.layout, self._meshes.by_stage[home.stage])

    def parts(self, prefers_own: bool = False) -> list[Part]:
        """Parts that cover the variable once. Of equal replicas the first stands for all, or else one of this host."""
        home, own = next(iter(self.own.items()))
        found: dict[Box, Part] = {}
        for rank, (bounds, device) in enumerate(zip(self._boxes(home), self._meshes.devices(home), strict=True)):
            if bounds not in found or (prefers_own and rank in own):
                host = host_of(device) or 0
                remote = partial(self._peers.read, host, self.key, rank, extent(bounds), self.view.dtype)
                found[bounds] = Part(bounds, host, partial(_values, own[rank]) if rank in own else remote)
        return list(found.values())

    def read(self) -> tf.Tensor:
        """Put the variable together on this host, with no help from the others' programs."""
        whole = np.empty(self.view.shape, self.view.dtype.as_numpy_dtype)
        for part in self.parts(prefers_own=True):
            whole[slices(part.bounds)] = part.read()
        return tf.constant(whole)

    def load(self, values: Callable[[Box], np.ndarray]) -> None:
        for home, own in self.own.items():
            for rank, shard in own.items():
                with tf.device(shard.device):
                    shard.assign(values(self._meshes.box(tuple(self.view.shape), home, rank)))

    def become_source(self) -> None:
        """All hosts do this together, after a meeting, so none is still reading from the earlier source."""
        if isinstance(self.view.source, _Sharded) and self.view.source is not self:
            self._peers.withdraw(self.view.source.key)
        self._peers.offer(self.key, next(iter(self.own.values())))
        self._used.pop(self.key, None)
        self.view.follow(self)


class Shards:
    """This host's shards of each variable, by rank. All hosts ask for each variable's shards in one order."""

    def __init__(self, meshes: Meshes) -> None:
        self._meshes, self._network = meshes, meshes.network
        self._held: dict[int, dict[Home, dict[int, tf.Variable]]] = {}
        self.variables: list[keras.Variable] = []  # all that have shards; kept, so no other takes the id of one
        self._sharded: dict[int, _Sharded] = {}
        self._by_key: dict[int, _Sharded] = {}
        self._used: dict[int, _Sharded] = {}  # whose views have been used since the last step
        self._gradients: dict[tuple[int, Home], dict[int, tf.Variable]] = {}
        self._peers = peers_of(self._network)
        self._peers.free_unused()
        self._writes = 0

    def _make(
        self, variable: keras.Variable, home: Home, values: Callable[[Box], np.ndarray]
    ) -> dict[int, tf.Variable]:
        made = {}
        for rank, device in self._meshes.own(home).items():
            with tf.init_scope(), tf.device(device):
                made[rank] = tf.Variable(values(self._meshes.box(tuple(variable.shape), home, rank)), trainable=False)
        return made

    def of(self, variable: keras.Variable, home: Home) -> dict[int, tf.Variable]:
        """The variable's shards, made on first use. Only one whole variable exists at a time, on the host."""
        if id(variable) not in self._held:
            self.variables.append(variable)
        held = self._held.setdefault(id(variable), {})
        if home not in held:
            with tf.init_scope(), tf.device(HOST_DEVICE):
                held[home] = self._on_host(variable) if home.stage == HOST else self._on_devices(variable, home)
        return held[home]

    def _on_host(self, variable: keras.Variable) -> dict[int, tf.Variable]:
        """Keras's own storage, so that callbacks see and set the learning rate, and metrics their sums."""
        view = keras_internals.pinned_view(variable)
        view.assign(self._network.same("next variable", np.asarray(view.numpy())))
        return {0: view}

    def _on_devices(self, variable: keras.Variable, home: Home) -> dict[int, tf.Variable]:
        if id(variable) not in self._sharded:
            (view,) = keras_internals.views([variable])
            sharded = self._sharded[id(variable)] = _Sharded(view, self._meshes, self._used)
            self._by_key[sharded.key] = sharded
        sharded = self._sharded[id(variable)]
        values = self._agreed(sharded.view)
        sharded.load(values)
        shards = sharded.own[home] = self._make(variable, home, values)
        sharded.become_source()
        return shards

    def _agreed(self, view: View) -> Callable[[Box], np.ndarray]:
        """The view's values on the first host that wrote to it, or else on the first host."""
        whole = np.asarray(view.numpy())
        if self._network.size > 1:
            is_written = isinstance(view.source, _Sharded) and view.is_changed()
            written, sums = zip(*self._network.meet("next variable", is_written, checksum(whole)), strict=True)
            if len(set(sums)) > 1:
                whole = self._network.array_from(written.index(max(written)), whole)
        return lambda bounds: np.array(whole[slices(bounds)])

    def before_step(self, rate: Callable[[], np.ndarray] | None) -> None:
        """Take over what any host wrote to a view, and what another parallel model has trained since the last step."""
        changed = self._changed()
        if self._network.size > 1:
            said = self._network.meet("next step", len(changed), checksum(rate()) if rate else 0)
            counts, rates = zip(*said, strict=True)
            if len(set(rates)) > 1:  # each host has its own copy, and replicas would drift apart unnoticed
                raise WhaleError(
                    "The hosts' learning rates differ. Give all the same callbacks, which decide by the logs."
                )
            if any(counts):
                changed = changed.union(*self._network.gather("list of changed weights", list(changed)))
        self._writes += len(changed)
        for sharded in map(self._by_key.__getitem__, sorted(changed)):
            sharded.load(self._agreed(sharded.view))
            sharded.become_source()
        self._empty_views()

    def _changed(self) -> set[int]:
        used = list(self._used.values())
        return {found.key for found in used if found.view.source is not found or found.view.is_changed()}

    def count_writes(self) -> int:
        """How often the user's code has written to a variable, whether or not the shards have taken it yet."""
        return self._writes + len(self._changed())

    def after_step(self) -> None:
        self._peers.steps_done += 1
        self._empty_views()  # those that are pinned, or that another thread read meanwhile

    def _empty_views(self) -> None:
        for sharded in list(self._used.values()):
            if sharded.view.source is sharded and not sharded.view.is_changed():
                del self._used[sharded.key]
                sharded.view.follow(sharded)

    def homes(self, variable: keras.Variable) -> list[Home]:
        return list(self._held.get(id(variable), ()))

    def own(self, variable: keras.Variable) -> list[tf.Variable]:
        """This host's shards of the variable's first home."""
        return list(next(iter(self._held.get(id(variable), {}).values()), {}).values())

    def gradients(self, variable: keras.Variable, home: Home) -> dict[int, tf.Variable]:
        if (id(variable), home) not in self._gradients:
            dtype = _numpy_dtype(variable)
            self._gradients[id(variable), home] = self._make(variable, home, lambda at: np.zeros(extent(at), dtype))
        return self._gradients[id(variable), home]

    def load(self, variable: keras.Variable, values: Callable[[Box], np.ndarray]) -> None:
        """`values` gives any box of the variable. All hosts load the same."""
        if sharded := self._sharded.get(id(variable)):
            sharded.load(values)
            sharded.become_source()
        else:
            with tf.device(HOST_DEVICE):
                keras_internals.store_value(variable, tf.constant(values(whole_box(variable))))

    def parts(self, variable: keras.Variable) -> list[Part]:
        """Parts that cover the variable once."""
        sharded = self._sharded.get(id(variable))
        if sharded is None:
            return [Part(whole_box(variable), 0, lambda: np.asarray(keras_internals.current_value(variable)))]
        return sharded.parts()

    def bytes_by_device(self, variables: list[keras.Variable]) -> Counter[str]:
        """Count the bytes of the real TensorFlow variables of all hosts, by the device that each reports."""
        held = Counter[str]()
        for variable in variables:
            for shards in self._held.get(id(variable), {}).values():
                for shard in shards.values():
                    name = self._network.device(self._network.rank, f"/device:{shard.device.split('/device:')[1]}")
                    held[name] += shard.shape.num_elements() * shard.dtype.size
        return sum(map(Counter, self._network.gather("count of bytes", held)), Counter[str]())


def _values(shard: tf.Variable) -> np.ndarray:
    with tf.device(shard.device):  # or it would pass through the first GPU
        return shard.numpy()


def whole_box(variable: keras.Variable) -> Box:
    return tuple((0, size) for size in variable.shape)


def _numpy_dtype(variable: keras.Variable) -> type:
    return tf.as_dtype(keras_internals.storage_dtype(variable)).as_numpy_dtype
