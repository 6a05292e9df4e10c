"""Each stage's mesh, with its TensorFlow devices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from whale.executor import collectives
from whale.executor.devices import offload_device
from whale.executor.network import Network
from whale.ir.graph import Shape
from whale.ir.instructions import Home
from whale.ir.layout import Mesh, Piece, boxes, route

Value = list[tf.Tensor]  # by rank in the mesh


@dataclass(frozen=True)
class Meshes:
    by_stage: Mapping[int, Mesh]
    names: Mapping[int, str]  # by device number
    network: Network

    def devices(self, home: Home) -> list[str]:
        names = [self.names[device] for device in self.by_stage[home.stage].devices]
        return list(map(offload_device, names)) if home.offloaded else names

    def send(self, value: Value, shape: Shape, source: Home, target: Home, *, backwards: bool = False) -> Value:
        """Route a value to another home, or `backwards` its gradient from there."""
        if source == target:
            return value
        here, there = self.by_stage[source.stage], self.by_stage[target.stage]
        pieces = route(shape, source.layout, here, target.layout, there)
        held, wanted = boxes(shape, source.layout, here), boxes(shape, target.layout, there)
        if backwards:
            back = [Piece(piece.target, piece.source, piece.bounds) for piece in pieces]
            return collectives.deliver(back, value, wanted, held, self.devices(source))
        return collectives.deliver(pieces, value, held, wanted, self.devices(target))


def add_up(terms: list[Value], scale: float = 1.0) -> Value:
    totals = []
    for found in zip(*terms, strict=True):
        with tf.device(found[0].device):
            total = tf.add_n(found) if len(found) > 1 else found[0]
            totals.append(total if scale == 1 else total * scale)
    return totals
