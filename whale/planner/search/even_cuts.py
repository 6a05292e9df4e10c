"""The cuts that a search may choose from, and the even ones that it takes where the stage DP cannot choose."""

from __future__ import annotations

import functools

import numpy as np

from whale.ir.stacks import Counts, Limits
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Pipeline
from whale.planner.pipeline.stage_dp import even_path
from whale.planner.tables.cuts import Cuts, candidate_cuts, cuts_between_blocks, starts_for_layers
from whale.planner.tables.ranges import Path, Spans


class EvenCuts:
    def __init__(self, cache: SearchCache, given: np.ndarray | None) -> None:
        self._cache, self._given = cache, given
        self._spans: dict[tuple[int, int], list[Spans]] = {}
        self.cuts = functools.cache(self._cuts)

    def has_whole_blocks(self, stages: int) -> bool:
        """Whether it cuts between blocks, as a stack does if the model has enough of those."""
        blocks = len(self._cache.structure.blocks)
        return bool(self._cache.limits and blocks) and self._given is None and stages < len(self._between_blocks)

    @functools.cached_property
    def _between_blocks(self) -> list[int]:
        return cuts_between_blocks(self._cache.structure)

    def _cuts(self, stages: int) -> Cuts:
        structure = self._cache.structure
        if self._given is not None:
            return self._cache.cuts(*self._given.tolist())
        if stages == 1:
            return self._cache.cuts(0, len(structure.units))
        if self.has_whole_blocks(stages):
            return self._cache.cuts(*self._between_blocks)
        return self._cache.cuts(*candidate_cuts(structure, stages).tolist())

    def spans(self, pipeline: Pipeline, interleave: int) -> list[Spans]:
        """The cuts that are given, or else the most even by the ops' least times. Before those, a stack has the cuts
        that give all stages as many blocks."""
        if (key := (id(pipeline.seats), interleave)) not in self._spans:
            cache, meshes, cuts = self._cache, pipeline.candidate.meshes, self.cuts(pipeline.meshes * interleave)
            first_nodes = cache.seating.node[[mesh.devices[0] for mesh in meshes]]
            numbered = np.unique(first_nodes, return_inverse=True)[1]  # all that matters is which meshes share one
            nodes = tuple(numbered.tolist()) * interleave if interleave > 1 else ()
            self._spans[key] = [cache.spans(cuts, path, nodes) for path in self._paths(pipeline, cuts, interleave)]
        return self._spans[key]

    def _paths(self, pipeline: Pipeline, cuts: Cuts, interleave: int) -> list[Path]:
        cache, meshes, stages = self._cache, pipeline.candidate.meshes, pipeline.meshes * interleave
        if cuts.count - 1 == stages:
            return [tuple(range(cuts.count))]
        slowest = [max(kind, key=lambda seat: cache.least_s(seat).sum()) for kind in pipeline.seats.by_mesh]
        if cache.limits and self.has_whole_blocks(stages):
            if (key := (slowest[0].engine, stages, interleave)) not in cache.layout_paths:
                cache.layout_paths[key] = self._of_stack(cache.limits, cache.least_s(slowest[0]), stages, interleave)
            return cache.layout_paths[key]
        sizes = [len(mesh.devices) / len(meshes[0].devices) for mesh in meshes]
        speeds = tuple((seat.engine, size) for seat, size in zip(slowest, sizes, strict=True)) * interleave
        if speeds not in cache.even_path:
            columns = {
                (seat.engine, size): cache.least_s(seat) / size for seat, size in zip(slowest, sizes, strict=True)
            }
            cache.even_path[speeds] = even_path(cuts, [columns[speed] for speed in speeds])
        return [path] if (path := cache.even_path[speeds]) else []

    def _of_stack(self, limits: Limits, column: np.ndarray, stages: int, interleave: int) -> list[Path]:
        cuts, structure = self.cuts(stages), self._cache.structure
        before, numbers = cuts.counts @ column, {unit: number for number, unit in enumerate(cuts.units.tolist())}
        paths: dict[Counts, Path] = {}
        for counts in limits.layouts(stages, interleave):
            starts = [*starts_for_layers(structure, counts), len(structure.units)]
            if len(numbers.keys() & starts) == stages + 1:
                paths[counts] = tuple(numbers[start] for start in starts)
        self._cache.spend(20 * stages + 30 * len(paths))

        def load(counts: Counts) -> tuple[float, ...]:
            """The busiest mesh's, then the slowest stage's, and then the first mesh's, which holds the most."""
            by_stage = np.diff(before[list(paths[counts])]) / before[-1]
            by_mesh = by_stage.reshape(interleave, -1).sum(axis=0)
            return tuple(np.round([by_mesh.max(), by_stage.max(), by_mesh[0]], 6).tolist())

        equal = [counts for counts in paths if len(set(counts)) == 1]
        return [paths[counts] for counts in dict.fromkeys([*equal, *sorted(paths, key=load)[:1]])]
