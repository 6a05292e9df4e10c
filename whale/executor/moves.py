"""Run each kind of move, and its gradient, as the traffic of that name."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

import tensorflow as tf

from whale.executor import collectives
from whale.executor.collectives import copy_to, each
from whale.executor.devices import HOST_DEVICE
from whale.executor.groups import Group, Tensors, group_of, step_graph
from whale.executor.meshes import Meshes, Value
from whale.executor.network import host_of
from whale.executor.pieces import assemble, cut
from whale.executor.tiling import tiling_of
from whale.ir.graph import UNKNOWN, Shape, Tensor
from whale.ir.instructions import HOST, Home, Move, bridge
from whale.ir.layout import REPLICATED, Box, Ends, Layout, Mesh, Piece, boxes, extent, gradient_layout, route, unfolded
from whale.profiler.nodes import tensorflow_shape


def send(meshes: Meshes, value: Value, like: Tensor, source: Home, target: Home) -> Value:
    """Bring a value to another home. `like` describes the whole of it."""
    for move in bridge(0, source, target):
        value = run_move(meshes, value, like, move)
    return value


def run_move(meshes: Meshes, value: Value, like: Tensor, move: Move, *, backwards: bool = False) -> Value:
    """Move a value, or `backwards` its gradient. What is offloaded travels between the mesh's own devices."""
    start, end = (move.target, move.source) if backwards else (move.source, move.target)
    if any(at.run for at in (*start.layout, *end.layout)):
        return _unfolded(meshes, value, like, move, backwards)
    mesh = meshes.by_stage[start.stage]
    if end.stage == HOST:
        layout = gradient_layout(start.layout) if backwards else start.layout
        return _to_hosts(meshes, value, like, start._replace(layout=layout), end)
    if move.kind == "slice" and _stays_in_groups(like.shape, move, mesh):
        return _placed(_locally(meshes, value, like.shape, start, end, backwards), meshes.own(end))
    value = _placed(value, meshes.own(start._replace(offloaded=False)))
    if move.kind == "all_reduce":
        value = meshes.all_reduce(value, start.stage, move.axes)
    elif move.kind != "send" and _stays_in_groups(like.shape, move, mesh):
        value = _in_groups(meshes, value, like.shape, start, end, move.axes)
    else:
        value = _in_pieces(meshes, value, like, move, backwards)
    return _placed(value, meshes.own(end))


def _unfolded(meshes: Meshes, value: Value, like: Tensor, move: Move, backwards: bool) -> Value:
    """Move pieces of runs as the boxes that they are in a view with one more dim."""
    shape, (source, target) = unfolded(like.shape, (move.source.layout, move.target.layout))
    plain = Move(move.tensor, move.source._replace(layout=source), move.target._replace(layout=target))

    def reshaped(found: Value, whole: Shape, home: Home) -> Value:
        results = {}
        for rank, tensor in found.items():
            with tf.device(tensor.device):
                results[rank] = tf.reshape(tensor, extent(meshes.box(whole, home, rank)))
        return results

    leaving = reshaped(value, shape, plain.target if backwards else plain.source)
    arrived = run_move(meshes, leaving, Tensor(shape, like.dtype), plain, backwards=backwards)
    return reshaped(arrived, like.shape, move.source if backwards else move.target)


def _placed(value: Value, devices: dict[int, str]) -> Value:
    with step_graph().between_segments():
        return {rank: t if t.device == devices[rank] else copy_to(t, devices[rank]) for rank, t in value.items()}


def _stays_in_groups(shape: Shape, move: Move, mesh: Mesh) -> bool:
    if UNKNOWN in shape:
        return False
    return not mesh.shares or _nests(shape, move.source.layout, move.target.layout, mesh)


@lru_cache(maxsize=1 << 12)
def _nests(shape: Shape, source: Layout, target: Layout, mesh: Mesh) -> bool:
    """Unequal shares can shift when a later axis splits the same dim, and then data also passes between groups."""
    common = tuple(a if a == b else REPLICATED for a, b in zip(source, target, strict=True))
    return all(
        outer[0] <= inner[0] and inner[1] <= outer[1]
        for layout in (source, target)
        for part, whole in zip(boxes(shape, layout, mesh), boxes(shape, common, mesh), strict=True)
        for inner, outer in zip(part, whole, strict=True)
    )


def _locally(meshes: Meshes, value: Value, shape: Shape, start: Home, end: Home, backwards: bool) -> Value:
    """Each device cuts its shard from its replica. The gradient is the shard's, with zeros around it."""
    results = {}
    for rank, tensor in value.items():
        held, wanted = meshes.box(shape, start, rank), meshes.box(shape, end, rank)
        with tf.device(tensor.device):
            results[rank] = tf.identity(assemble({held: [tensor]}, wanted) if backwards else cut(tensor, held, wanted))
    return results


def _in_groups(meshes: Meshes, value: Value, shape: Shape, start: Home, end: Home, axes: tuple[int, ...]) -> Value:
    """An all-gather, a reduce-scatter or an all-to-all. The first two are each other's gradient."""
    mesh = meshes.by_stage[start.stage]
    joins, splits = (home.layout[axes[0]].kind == "sharded" for home in (start, end))

    def exchange(group: Group, tensors: Tensors, first_rank: int) -> Tensors:
        if joins:
            before = tiling_of(shape, start.layout, mesh, axes, first_rank)
            tensors = each(before.pad, tensors)
        if not splits:
            return each(before.join, collectives.all_gather(group, tensors))
        lists = each(tiling_of(shape, end.layout, mesh, axes, first_rank).split, tensors)
        if joins:
            return each(before.join, collectives.all_to_all(group, lists))
        return collectives.reduce_scatter(group, lists)

    results = {}
    for rank, padded in meshes.in_groups(value, start.stage, axes, exchange).items():
        wanted = extent(meshes.box(shape, end, rank))
        with tf.device(padded.device):
            results[rank] = padded if padded.shape == wanted else tf.slice(padded, [0] * len(wanted), wanted)
    return results


def _in_pieces(meshes: Meshes, value: Value, like: Tensor, move: Move, backwards: bool) -> Value:
    """Send each piece by itself. Every host has its own copy of what is on the host, so that never travels."""
    source, target = (home._replace(offloaded=False) for home in (move.source, move.target))
    ends = Ends(() if source.stage == HOST else tuple(meshes.own(source)), tuple(meshes.own(target)))
    pieces = route(
        like.shape, source.layout, meshes.by_stage[source.stage], target.layout, meshes.by_stage[target.stage], ends
    )
    if backwards:
        source, target = target, source
        pieces = tuple(sorted(Piece(piece.target, piece.source, piece.bounds) for piece in pieces))
    step_graph().exchanges += 1
    arrived: dict[int, dict[Box, list[tf.Tensor]]] = {rank: defaultdict(list) for rank in meshes.own(target)}
    cuts: dict[tuple[int, Box], tf.Tensor] = {}
    with tf.name_scope("route"), step_graph().between_segments():
        for sender, receiver, bounds in sorted(pieces):
            if sender in value and (sender, bounds) not in cuts:
                with tf.device(value[sender].device):
                    cuts[sender, bounds] = cut(value[sender], meshes.box(like.shape, source, sender), bounds)
            piece, pair = cuts.get((sender, bounds)), (meshes.devices(source)[sender], meshes.devices(target)[receiver])
            if source.stage != HOST and pair[0] != pair[1]:
                spec = tf.TensorSpec(tensorflow_shape(extent(bounds)), like.dtype)
                piece = collectives.broadcast(group_of(pair, meshes.network), 0, piece, spec, (sender, receiver)).get(1)
            if receiver in arrived:
                arrived[receiver][bounds].append(piece)
        results = {}
        for rank, terms in arrived.items():
            bounds = meshes.box(like.shape, target, rank)
            with tf.device(meshes.own(target)[rank]):
                results[rank] = tf.identity(assemble(terms, bounds) if terms else _zeros(bounds, like.dtype, value))
    return results


def _zeros(bounds: Box, dtype: str, value: Value) -> tf.Tensor:
    if UNKNOWN in extent(bounds) or dtype == "variant":  # such a value never leaves its host
        return tf.zeros_like(next(iter(value.values())))
    return tf.zeros(extent(bounds), dtype)


def _to_hosts(meshes: Meshes, value: Value, like: Tensor, source: Home, host: Home) -> Value:
    """Give every host the whole value, through host memory. All get the bits of the first replica."""
    mesh, network = meshes.by_stage[source.stage], meshes.network
    pieces = route(like.shape, source.layout, mesh, host.layout, meshes.by_stage[HOST], Ends((), (0,)))
    holders = {host_of(meshes.names[mesh.devices[piece.source]]) for piece in pieces}
    bounds, terms = meshes.box(like.shape, host, 0), defaultdict(list)
    for piece in (piece for piece in pieces if piece.source in value):
        terms[piece.bounds].append(value[piece.source])
    with tf.device(HOST_DEVICE), step_graph().between_segments():
        whole = tf.identity(assemble(terms, bounds)) if terms else None
        if len(holders) == 1 and (holder := holders.pop()) is not None:
            step_graph().exchanges += 1
            spec = tf.TensorSpec(tensorflow_shape(like.shape), like.dtype)
            whole = collectives.broadcast(meshes.hosts, holder, whole, spec)[network.rank]
        elif len(holders) > 1:
            own = tf.zeros(like.shape, like.dtype) if whole is None else whole
            whole = meshes.sum_over_hosts(tf.cast(own, tf.int64) if own.dtype.is_bool else own)
        return {0: tf.zeros(like.shape, like.dtype) if whole is None else tf.identity(tf.cast(whole, like.dtype))}
