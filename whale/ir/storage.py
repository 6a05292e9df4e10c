"""Where the memory savers put a variable, its gradient and its optimizer state."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from whale.ir.axes import Roles
from whale.ir.graph import Shape, elements
from whale.ir.instructions import Home
from whale.ir.layout import REPLICATED, Layout, Mesh, Placement, axes_of
from whale.ir.strategy import Savers


class Storage(NamedTuple):
    """ZeRO is a placement: its levels spread the update, then the gradient, then the weight over the replicas."""

    weight: Home
    gradient: Home  # where micro-batches add it up; a replica holds a partial sum
    update: Home  # where the optimizer works and keeps its state


def store(shape: Shape, used: Home, mesh: Mesh, savers: Savers) -> Storage:
    """Place a variable that its ops use at `used`."""
    if not savers.zero and savers.offload == "none":
        return Storage(used, used, used)
    spread = used._replace(layout=_spread(shape, used.layout, mesh.shape, mesh.roles))
    update, gradient, weight = [spread if savers.zero >= level else used for level in (1, 2, 3)]
    if savers.offload == "all":
        weight, gradient = weight._replace(offloaded=True), gradient._replace(offloaded=True)
    return Storage(weight, gradient, update._replace(offloaded=savers.offload != "none"))


@lru_cache(maxsize=1 << 12)
def _spread(shape: Shape, layout: Layout, mesh_shape: Shape, roles: Roles) -> Layout:
    """Shard a dim that is still whole over the replicas: the first that divides evenly, or else the longest."""
    axes = axes_of(layout, REPLICATED, mesh_shape)
    if any(role.shard_group for role in roles):
        axes = tuple(axis for axis in axes if roles[axis].shard_group)
    ways = elements(mesh_shape[axis] for axis in axes)
    free = [dim for dim, size in enumerate(shape) if size >= ways and all(at.dim != dim for at in layout)]
    if not free:
        return layout
    dim = max(free, key=lambda dim: (shape[dim] % ways == 0, -dim if shape[dim] % ways == 0 else shape[dim]))
    return tuple(Placement("sharded", dim, shape[dim]) if axis in axes else at for axis, at in enumerate(layout))
