"""Meshes of devices, the placement of a tensor on each mesh axis, and the pieces that move between two layouts."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from itertools import chain, product
from math import gcd, prod
from typing import Literal, NamedTuple, TypeVar

from whale.ir.axes import UNDIVIDED, Division, Roles, divide, division_of
from whale.ir.graph import UNKNOWN, Shape, elements

T = TypeVar("T")
Box = tuple[tuple[int, int], ...]  # start and stop in each dim


class Placement(NamedTuple):
    kind: Literal["replicated", "partial", "sharded"]
    dim: int = -1
    parts: int = 0  # the dim is this many equal parts, and a shard is a whole number of them
    # If given, the dim is many runs of this length, each of `parts` parts, and a shard has the same piece of every run.
    # That is how a part of the sequence lies in a dim that holds all tokens of a batch.
    run: int = 0


REPLICATED = Placement("replicated")
PARTIAL = Placement("partial")
Layout = tuple[Placement, ...]  # by mesh axis
Shares = tuple[tuple[int, ...], ...]  # by mesh axis, a weight for each of its positions; empty for an even split


class Axis(IntEnum):
    """The roles of a mesh's axes. Each is also the index of its axis in a shape, a layout or an op's splits.

    Most meshes have just these two. `axes.py` puts others between them, and an edited plan may have more or fewer, so
    the cost model and the executor treat all axes alike.
    """

    DP = 0  # splits the batch among replicas
    TP = -1  # splits what each layer chooses: a weight's dim, the batch again, or nothing


def by_axis(*, dp: T, tp: T) -> tuple[T, ...]:
    """One value for each role, in the order of the axes."""
    return dp, tp


@dataclass(frozen=True)
class Mesh:
    devices: tuple[int, ...]  # the last axis varies fastest
    shape: Shape
    shares: Shares = ()
    roles: Roles = ()  # of its axes, if they are more than dp and tp

    @classmethod
    def of(cls, devices: Sequence[int], dp: int = 1, tp: int = 1, division: Division = UNDIVIDED) -> Mesh:
        """A mesh of the first dp x cp x tp of these devices."""
        shape, roles = divide(dp, tp, division)
        return cls(tuple(devices[: prod(shape)]), shape, (), roles)

    @cached_property
    def dp(self) -> int:
        return prod(self.shape[axis] for axis in self.axes_for("dp"))

    @cached_property
    def tp(self) -> int:
        return self.shape[Axis.TP if self.roles else 1] if len(self.shape) > 1 else 1

    @cached_property
    def cp(self) -> int:
        return self.division.cp

    @cached_property
    def division(self) -> Division:
        return division_of(self.shape, self.roles)

    def axes_for(self, degree: Literal["dp", "cp", "ep"]) -> tuple[int, ...]:
        return self._axes[degree]

    @cached_property
    def _axes(self) -> dict[str, tuple[int, ...]]:
        return _axes_by_degree(self.roles)

    def shares_on(self, axis: Axis) -> tuple[int, ...]:
        """Empty for an even split."""
        return self.shares[axis] if self.shares else ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.devices, self.shape, self.shares, self.roles))

    @cached_property
    def coordinates(self) -> list[tuple[int, ...]]:
        return list(product(*map(range, self.shape)))

    def groups(self, axes: Sequence[int]) -> list[list[int]]:
        """Return the sets of ranks (positions in `devices`) that differ only along `axes`."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(self.coordinates):
            found.setdefault(tuple(c for axis, c in enumerate(place) if axis not in axes), []).append(rank)
        return list(found.values())


@cache
def _axes_by_degree(roles: Roles) -> dict[str, tuple[int, ...]]:
    found = {kind: tuple(axis for axis, role in enumerate(roles) if role.kind == kind) for kind in ("dp", "cp")}
    return found | {"dp": found["dp"] or (0,), "ep": tuple(axis for axis, role in enumerate(roles) if role.experts)}


def summed(layout: Layout) -> Layout:
    return tuple(REPLICATED if placement == PARTIAL else placement for placement in layout)


def gradient_layout(layout: Layout) -> Layout:
    """Each replica of a tensor yields a part of its gradient, and each part of a sum gets the whole gradient."""
    dual = {REPLICATED: PARTIAL, PARTIAL: REPLICATED}
    return tuple(dual.get(placement, placement) for placement in layout)


@lru_cache(maxsize=1 << 12)
def axes_of(layout: Layout, placement: Placement, mesh_shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, found in enumerate(layout) if found == placement and mesh_shape[axis] > 1)


@lru_cache(maxsize=1 << 12)
def apportion(total: int, weights: tuple[int, ...], least: int = 1) -> tuple[int, ...]:
    """Divide `total` so that the largest count for a unit of weight is smallest, with `least` each if that can be."""
    least = min(least, total // len(weights))
    spare, whole = total - least * len(weights), sum(weights)
    counts = [max(least, spare * weight // whole) for weight in weights]
    queue = [((count + 1) / weight, at) for at, (count, weight) in enumerate(zip(counts, weights, strict=True))]
    heapq.heapify(queue)
    for _ in range(total - sum(counts)):
        at = queue[0][1]
        counts[at] += 1
        heapq.heapreplace(queue, ((counts[at] + 1) / weights[at], at))
    return tuple(counts)


@lru_cache(maxsize=1 << 16)
def box(shape: Shape, layout: Layout, mesh_shape: Shape, place: tuple[int, ...], shares: Shares = ()) -> Box:
    """Return the part of a tensor that one device holds. Earlier devices take the spare parts of an uneven split.

    Pieces of runs form no box, so for those only the lengths mean anything. `unfolded` gives them one.
    """
    bounds, pieces = [(0, size) for size in shape], {at.dim: (0, at.run) for at in layout if at.run}
    for axis, (placement, size, coordinate) in enumerate(zip(layout, mesh_shape, place, strict=True)):
        if placement.kind != "sharded":
            continue
        start, stop = pieces[placement.dim] if placement.run else bounds[placement.dim]
        part = (placement.run or shape[placement.dim]) // placement.parts
        if shares and shares[axis]:
            # Later axes that split the same dim must still find a part for each of their devices.
            inner = prod(mesh_shape[later] for later in range(axis + 1, len(layout)) if layout[later] == placement)
            counts = apportion((stop - start) // part, shares[axis], inner)
            before, own = sum(counts[:coordinate]), counts[coordinate]
        else:
            each, spare = divmod((stop - start) // part, size)
            before, own = each * coordinate + min(coordinate, spare), each + (coordinate < spare)
        (pieces if placement.run else bounds)[placement.dim] = (start + part * before, start + part * (before + own))
    for dim, run in {at.dim: at.run for at in layout if at.run}.items():
        (start, stop), (first, last) = bounds[dim], pieces[dim]
        bounds[dim] = (start, start + (stop - start) // run * (last - first))
    return tuple(bounds)


def unfolded(shape: Shape, layouts: Sequence[Layout]) -> tuple[Shape, list[Layout]]:
    """The same tensor and layouts, with each dim of runs as two dims: the runs, and the elements of one."""
    runs = {at.dim: at.run for layout in layouts for at in layout if at.run}

    def moved(at: Placement) -> Placement:
        if at.kind != "sharded":
            return at
        dim = at.dim + sum(other < at.dim for other in runs)
        if at.run:
            return Placement("sharded", dim + 1, at.parts)
        return Placement("sharded", dim, gcd(at.parts, shape[at.dim] // runs[at.dim]) if at.dim in runs else at.parts)

    sizes = ((size // runs[dim], runs[dim]) if dim in runs else (size,) for dim, size in enumerate(shape))
    return tuple(chain(*sizes)), [tuple(map(moved, layout)) for layout in layouts]


def extent(bounds: Box) -> Shape:
    return tuple(stop - start for start, stop in bounds)


@lru_cache(maxsize=1 << 16)
def shard(shape: Shape, layout: Layout, mesh_shape: Shape, place: tuple[int, ...], shares: Shares = ()) -> Shape:
    if layout.count(REPLICATED) == len(layout):
        return shape
    return extent(box(shape, layout, mesh_shape, place, shares))


@lru_cache(maxsize=1 << 16)
def largest_shard(shape: Shape, layout: Layout, mesh_shape: Shape, shares: Shares = ()) -> Shape:
    if not shares:
        return shard(shape, layout, mesh_shape, (0,) * len(mesh_shape))
    shards = (shard(shape, layout, mesh_shape, place, shares) for place in product(*map(range, mesh_shape)))
    return max(shards, key=elements)


def boxes(shape: Shape, layout: Layout, mesh: Mesh) -> list[Box]:
    return [box(shape, layout, mesh.shape, place, mesh.shares) for place in mesh.coordinates]


class Piece(NamedTuple):
    source: int  # ranks
    target: int
    bounds: Box


class Ends(NamedTuple):
    """Some ranks of a route's two meshes."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]


@lru_cache(maxsize=1 << 10)
def route(
    shape: Shape, source: Layout, source_mesh: Mesh, target: Layout, target_mesh: Mesh, ends: Ends
) -> tuple[Piece, ...]:
    """List the pieces whose sum gives each target device its box, as far as they leave or reach one of the `ends`.

    Of equal replicas, a device reads from the one at its own coordinates. Reading the same pieces the other way round
    is the route's gradient.
    """
    held, wanted = boxes(shape, source, source_mesh), boxes(shape, target, target_mesh)
    replicas = axes_of(source, REPLICATED, source_mesh.shape)
    pairs = {*product(ends.targets, range(len(held))), *product(range(len(wanted)), ends.sources)}
    pieces = []
    for rank, other in sorted(pairs):
        place, at = target_mesh.coordinates[rank], source_mesh.coordinates[other]
        if any(at[axis] != place[axis] % source_mesh.shape[axis] for axis in replicas):
            continue
        spans = list(zip(wanted[rank], held[other], strict=True))
        shared = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in spans)
        if all(start < stop or a == b == (0, UNKNOWN) for (start, stop), (a, b) in zip(shared, spans, strict=True)):
            pieces.append(Piece(other, rank, shared))
    return tuple(pieces)
