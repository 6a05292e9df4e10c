"""Whale's hardware-aware balancing: in a mesh of mixed devices, shares follow speed, within memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from whale.ir.cluster import Device
from whale.ir.layout import Axis, Mesh, apportion
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Candidate, Pipeline
from whale.planner.pipeline.stage_costs import StageMemory
from whale.planner.tables.seats import Seat, Seating

_FASTEST = 100  # the weight of the fastest position on an axis
_TP_PARTS = 256  # how finely shard sizes give way to memory


def _others(axis: Axis) -> tuple[int, ...]:
    return tuple(other for other in Axis if other != axis)


def with_speeds(mesh: Mesh, seating: Seating, speeds: np.ndarray) -> Mesh:
    """Weigh each position of each axis by its slowest device. `speeds` has one for each group of nodes."""
    grid = speeds[seating.group[list(mesh.devices)]].reshape(mesh.shape)
    axes = (grid.min(axis=_others(axis)) for axis in Axis)
    weights = (tuple(np.maximum(np.rint(_FASTEST * along / along.max()), 1).astype(int).tolist()) for along in axes)
    return _with_shares(mesh, *weights)


def _with_shares(mesh: Mesh, *weights: tuple[int, ...]) -> Mesh:
    shares = tuple(along if len(set(along)) > 1 else () for along in weights)
    return replace(mesh, shares=shares if any(shares) else ())


def trials(cache: SearchCache, candidate: Candidate, count: int) -> list[tuple[Mesh, ...]]:
    """Shares by the devices' best speeds, and then again and again by their speeds at the shards that result."""
    found, speeds = list[tuple[Mesh, ...]](), cache.speeds
    for _ in range(count):
        if found:
            speeds = _measured_speeds(Pipeline(cache, replace(candidate, meshes=found[-1])), speeds)
        found.append(tuple(with_speeds(mesh, cache.seating, speeds) for mesh in candidate.meshes))
    return found


def _measured_speeds(pipeline: Pipeline, speeds: np.ndarray) -> np.ndarray:
    """Each group's speed at the shards that it now has. Small shards run at less than a device's full speed."""
    cluster, found = pipeline.cache.cluster, dict[Device, float]()
    for seat in (seat for kind in pipeline.seats.kinds if len(kind) > 1 for seat in kind):
        if part := seat.samples(pipeline.candidate.rows) * seat.tp_share:
            pass_s = float(pipeline.table(seat).quick.ops_s @ pipeline.cache.folding.copies)
            found.setdefault(cluster.group_of(seat.mesh.devices[seat.rank]).device, part / (pass_s or 1))
    # Groups without a seat here keep their speeds, in the unit of the new ones.
    groups = list(zip(cluster.groups, speeds, strict=True))
    scale = next((found[group.device] / speed for group, speed in groups if group.device in found), 1.0)
    return np.array([found.get(group.device, speed * scale) for group, speed in groups])


def fitting_rows(mesh: Mesh, seating: Seating, speeds: np.ndarray, batch_size: int) -> set[int]:
    """Sizes of micro-batch that divide among a mesh's replicas in the ratio of their speeds."""
    shares = with_speeds(mesh, seating, speeds).shares_on(Axis.DP)
    if not shares:
        return set()
    ratios = np.array(shares) / min(shares)
    exact = {int((ratios * size + 0.25).astype(int).sum()) for size in (1, 2, 3, 4, 6, 8)}
    return exact | {-(-batch_size // parts) for parts in (2, 4, 8, 16) if parts * len(ratios) <= batch_size}


def within_memory(pipeline: Pipeline, memory: Mapping[Seat, StageMemory], unseen_bytes: float) -> Mesh | None:
    """Move work off the devices of a lone mesh that are too full, to the fastest with room. None if nothing fits.

    Each seat needs `unseen_bytes` more than its `memory` says.
    """
    (mesh,), cache = pipeline.candidate.meshes, pipeline.cache
    groups = cache.seating.group[list(mesh.devices)].reshape(mesh.shape)
    devices = [group.device for group in cache.cluster.groups]
    kinds = np.array([devices.index(device) for device in devices])[groups]
    mixed = [axis for axis in Axis if np.diff(kinds, axis=axis).any()]
    axis, total = (Axis.TP, _TP_PARTS) if mixed == [Axis.TP] else (Axis.DP, pipeline.candidate.rows)
    weights = [mesh.shares_on(along) or (1,) * mesh.shape[along] for along in Axis]
    counts, most = apportion(total, weights[axis]), np.full(mesh.shape[axis], total)
    for seat, held in memory.items():
        shrinking_bytes = held.kept_bytes + held.passing_bytes + held.in_pass_bytes
        if axis == Axis.TP:
            shrinking_bytes += held.static_bytes
        too_much = (held.excess_bytes(pipeline.room_bytes(seat), held.kept_bytes) + unseen_bytes) / max(
            shrinking_bytes, 1
        )
        room = int(counts[seat.place[axis]] * (1 - too_much))
        most = np.where((kinds == kinds[seat.place]).any(axis=_others(axis)), np.minimum(most, room), most)
    if most.min() < 1 or most.sum() < total:
        return None
    pace, given = cache.speeds[groups].min(axis=_others(axis)), np.ones(len(most), dtype=int)
    for _ in range(total - len(most)):
        given[np.argmin(np.where(given < most, (given + 1) / pace, np.inf))] += 1
    weights[axis] = tuple(given.tolist())
    return _with_shares(mesh, *weights)
