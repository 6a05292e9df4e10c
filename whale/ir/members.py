"""The devices of a mesh that can stand for all of it."""

from __future__ import annotations

from functools import lru_cache

from whale.ir.cluster import Cluster
from whale.ir.layout import Mesh


@lru_cache(maxsize=4096)
def members(cluster: Cluster, mesh: Mesh) -> tuple[int, ...]:
    """Return the first rank of each class of equal device and equal shares. It holds the most of its class."""
    if not mesh.shares and len(cluster.groups) == 1:
        return (0,)
    first: dict[object, int] = {}
    for rank, (device, place) in enumerate(zip(mesh.devices, mesh.coordinates, strict=True)):
        weights = tuple(along[at] for along, at in zip(mesh.shares, place, strict=False) if along)
        first.setdefault((cluster.group_of(device).device, weights), rank)
    return tuple(first.values())
