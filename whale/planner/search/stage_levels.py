"""The lower levels of the tree: from a candidate to its schedule and its cuts.

Where memory holds a candidate back, a branch leads up again, to the same candidate with a stronger memory saver.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from whale.ir.schedule import DEFAULT_SCHEDULE, SCHEDULES
from whale.ir.strategy import KEYS, Strategy
from whale.planner.cache import SearchCache
from whale.planner.pipeline import balance
from whale.planner.pipeline.bounds import StepBounds, fullness, least_excess_bytes
from whale.planner.pipeline.candidate import Candidate, Pipeline
from whale.planner.pipeline.replay import Replay
from whale.planner.pipeline.spreading import most_in_flight
from whale.planner.pipeline.stage_dp import Solution, StageDP, Windows, even_path
from whale.planner.search.annotated import Annotated
from whale.planner.search.branch import Branch, Level
from whale.planner.tables.cuts import Cuts, candidate_cuts, cuts_for_layers
from whale.planner.tables.folding import BATCH_LABEL
from whale.planner.tables.ranges import Path, Spans

# The stage DP first looks only at cuts that stay within these multiples of a perfect balance.
SLACKS = (1.15, 1.6, np.inf)
_MOST_SHIFTS = 4  # of shares, towards devices with room
# These are tried beside the default. A schedule that receives ahead has other bounds, and so a tree of its own.
_OTHER_SCHEDULES = [
    name for name, kind in SCHEDULES.items() if name != DEFAULT_SCHEDULE and not (kind.receives_ahead or kind.defers)
]


def has_replicas(candidate: Candidate) -> bool:
    return any(mesh.dp * mesh.cp > 1 or (mesh.tp > 1 and BATCH_LABEL in candidate.labels) for mesh in candidate.meshes)


class StageLevels:
    def __init__(self, cache: SearchCache, pins: Strategy, annotated: Annotated | None, balances: bool) -> None:
        self._cache, self._pins, self._balances = cache, pins, balances
        # A CPU's host has no other memory to offload to.
        self.can_offload = all(group.device.kind == "gpu" for group in cache.cluster.groups)
        self._given = annotated.cuts if annotated else None
        if pins.layers and not annotated:
            self._given = cuts_for_layers(cache.structure, pins.layers)
        # Only cuts that the search chooses are known to make each stage wait for the one before.
        self.chooses_cuts = self._given is None
        self.seen: set[Candidate] = set()
        self._even: dict[tuple[int, int], Spans | None] = {}
        self.cuts = functools.cache(self._cuts)

    def _cuts(self, stages: int) -> Cuts:
        structure = self._cache.structure
        if self._given is not None:
            return self._cache.cuts(*self._given.tolist())
        units = candidate_cuts(structure, stages).tolist() if stages > 1 else [0, len(structure.units)]
        return self._cache.cuts(*units)

    def branch(self, candidate: Candidate, exact: bool = False) -> Iterator[Branch]:
        """The candidate's branch, unless it was seen before."""
        if candidate not in self.seen:
            self.seen.add(candidate)
            yield self._bounded(Pipeline(self._cache, candidate), exact)

    def _bounded(self, pipeline: Pipeline, exact: bool) -> Branch:
        interleaves = pipeline.candidate.interleaves
        self._cache.spend(150 + 40 * len(interleaves))
        bounds = StepBounds(pipeline, exact)
        least_s = [self._least_s(pipeline, bounds, interleave) for interleave in interleaves]
        if exact:
            return Branch(min(least_s), partial(self._schedules, pipeline, bounds, least_s), Level.EXACT)
        return Branch(min(least_s), partial(self._priced_exactly, pipeline), Level.QUICK)

    def _least_s(self, pipeline: Pipeline, bounds: StepBounds, interleave: int) -> float:
        if interleave == 1 and self.chooses_cuts:
            return bounds.balanced_s(self.cuts(pipeline.meshes))
        spans = self.even_spans(pipeline, interleave)
        return bounds.along_s(spans) if spans else np.inf

    def _priced_exactly(self, pipeline: Pipeline, _: float) -> Iterator[Branch]:
        """ZeRO-1 may be faster as well as leaner, so it is always tried too."""
        candidate = pipeline.candidate
        yield self._bounded(pipeline, exact=True)
        if self._pins.zero is None and has_replicas(candidate):
            yield from self.branch(replace(candidate, savers=replace(candidate.savers, zero=1)), exact=True)

    def _schedules(self, pipeline: Pipeline, bounds: StepBounds, least_s: list[float], _: float) -> Iterator[Branch]:
        candidate, cache = pipeline.candidate, self._cache
        cache.spend(100 + 5 * pipeline.meshes)
        may_shift = pipeline.meshes == 1 and len(pipeline.seats.by_mesh[0]) > 1  # its shares may yet make it fit
        for activations in () if may_shift else (False, True):
            if fullness(pipeline, activations) > 1:
                yield from self._stronger_savers(candidate, activations)
                return
        has_choice = pipeline.meshes > 1 and pipeline.micro_batches > 1 and not self._pins.schedule
        for interleave, bound_s in zip(candidate.interleaves, least_s, strict=True):
            interleaved = replace(candidate, interleave=interleave)
            variants = [pipeline if interleave == 1 else Pipeline(cache, interleaved)]
            if has_choice and interleave == candidate.interleaves[0]:
                others = (Pipeline(cache, replace(interleaved, schedule=name)) for name in _OTHER_SCHEDULES)
                variants += [other for other in others if fullness(other, activations=True) <= 1]
            for variant in variants if bound_s < np.inf else ():
                yield Branch(bound_s, partial(self._stages, variant, bounds, bound_s), Level.SCHEDULE)

    def _stages(self, pipeline: Pipeline, bounds: StepBounds, balanced_s: float, _: float) -> Iterator[Branch]:
        candidate = pipeline.candidate
        if candidate.interleave > 1 or pipeline.stages == 1 or not self.chooses_cuts:
            spans = self.even_spans(pipeline, candidate.interleave)
            assert spans is not None
            if pipeline.stages > 1 and least_excess_bytes(pipeline, spans) > 0:
                yield from self._stronger_savers(candidate)
            else:
                self._cache.spend(400 + 3 * pipeline.stages)
                replay = Replay(pipeline, spans)
                yield Branch(replay.busiest_s(), partial(self._even_leaf, pipeline, replay), Level.CUTS)
            return
        self._cache.spend(150 + 15 * pipeline.stages)
        cuts = self.cuts(pipeline.stages)
        bound_s = bounds.swept_s(
            cuts, balanced_s, most_in_flight(candidate.schedule, pipeline.stages, pipeline.micro_batches)
        )
        if bound_s > balanced_s and (roomy_s := bounds.swept_s(cuts, balanced_s, None)) < bound_s:
            yield Branch(roomy_s, lambda _: self._stronger_savers(candidate), Level.EXACT)
        yield Branch(bound_s, partial(self._cut, pipeline, bound_s, 0), Level.SCHEDULE)

    def _stronger_savers(self, candidate: Candidate, activations: bool = True) -> Iterator[Branch]:
        """Each saver that is not pinned, one level up. Without `activations`, the variables alone do not fit."""
        if candidate.schedule != self._pins.schedule_or_default:
            return
        helps = {"zero": has_replicas(candidate), "offload": self.can_offload, "recompute": activations}
        steps = [(name, KEYS[name].stronger_than(getattr(candidate.savers, name))) for name in helps]
        if not activations:
            steps.append(("offload", "all"))  # which may be faster than offloading the optimizer alone
        for name, level in steps:
            if level and helps[name] and getattr(self._pins, name) is None:
                savers = replace(candidate.savers, **{name: level})
                yield from self.branch(replace(candidate, savers=savers, interleave=1), exact=True)

    def even_spans(self, pipeline: Pipeline, interleave: int) -> Spans | None:
        """The cuts that are given, or else the most even by the ops' least times. Interleaved stages take these."""
        if (key := (id(pipeline.seats), interleave)) not in self._even:
            self._even[key] = self._find_even_spans(pipeline, interleave)
        return self._even[key]

    def _find_even_spans(self, pipeline: Pipeline, interleave: int) -> Spans | None:
        cache, meshes, cuts = self._cache, pipeline.candidate.meshes, self.cuts(pipeline.meshes * interleave)
        first_nodes = cache.seating.node[[mesh.devices[0] for mesh in meshes]]
        nodes = tuple(first_nodes.tolist()) * interleave if interleave > 1 else ()
        if cuts.count - 1 == pipeline.meshes * interleave:
            return cache.spans(cuts, tuple(range(cuts.count)), nodes)
        slowest = [max(kind, key=lambda seat: cache.least_s(seat).sum()) for kind in pipeline.seats.by_mesh]
        sizes = [len(mesh.devices) / len(meshes[0].devices) for mesh in meshes]
        speeds = tuple((seat.engine, size) for seat, size in zip(slowest, sizes, strict=True)) * interleave
        if speeds not in cache.even_path:
            columns = {
                (seat.engine, size): cache.least_s(seat) / size for seat, size in zip(slowest, sizes, strict=True)
            }
            cache.even_path[speeds] = even_path(cuts, [columns[speed] for speed in speeds])
        return cache.spans(cuts, path, nodes) if (path := cache.even_path[speeds]) else None

    def _even_leaf(self, pipeline: Pipeline, replay: Replay, _: float) -> Iterator[Branch]:
        def if_too_full(excess_bytes: float) -> Iterator[Branch]:
            yield from self._stronger_savers(pipeline.candidate)
            yield from self._shifted(pipeline, replay, excess_bytes)

        self._cache.spend(300 + 30 * pipeline.stages)
        if (excess_bytes := replay.excess_bytes()) > 0:
            yield from if_too_full(excess_bytes)
        else:
            yield Branch(self._step_s(replay), if_too_full, Level.LEAF, pipeline.assignment(replay.starts))

    def _step_s(self, replay: Replay) -> float:
        self._cache.spend(2 * replay.actions)
        return replay.step_s()

    def _shifted(self, pipeline: Pipeline, replay: Replay, excess_bytes: float) -> Iterator[Branch]:
        """A lone mesh of mixed devices, with work moved to those that have room."""
        candidate, is_mixed = pipeline.candidate, len(pipeline.seats.by_mesh[0]) > 1
        is_mixed &= not candidate.meshes[0].roles
        if self._balances and pipeline.stages == 1 and is_mixed and candidate.shifts < _MOST_SHIFTS:
            unseen_bytes = excess_bytes - replay.excess_bytes()
            if mesh := balance.within_memory(pipeline, replay.first_memory(), unseen_bytes):
                yield from self.branch(replace(candidate, meshes=(mesh,), shifts=candidate.shifts + 1), exact=True)

    def _cut(self, pipeline: Pipeline, balanced_s: float, attempt: int, _: float) -> Iterator[Branch]:
        limit_s = balanced_s * SLACKS[attempt]
        stage_dp = StageDP(pipeline, self.cuts(pipeline.stages), limit_s)
        if stage_dp.is_memory_bound:
            yield from self._stronger_savers(pipeline.candidate)
        found = self._solve(pipeline, stage_dp)
        yield from self._leaf_and_rest(pipeline, stage_dp, found)
        if limit_s < np.inf:
            wider = partial(self._cut, pipeline, balanced_s, attempt + 1)
            yield Branch(limit_s, wider, Level.SCHEDULE, is_extra=bool(found.path))

    def _solve(self, pipeline: Pipeline, stage_dp: StageDP, windows: Windows = (), limit_s: float = np.inf) -> Solution:
        self._cache.spend(500 + pipeline.stages * (150 + stage_dp.band.last.size / 15))
        return stage_dp.cut(windows, limit_s)

    def _leaf_and_rest(self, pipeline: Pipeline, stage_dp: StageDP, found: Solution) -> Iterator[Branch]:
        """The DP's own cuts, and all others within its windows."""
        if found.path:
            yield Branch(found.bound_s, partial(self._leaf, pipeline, stage_dp, found.path, 0.0), Level.CUTS)
        if any(low < high for low, high in found.windows):
            yield Branch(found.bound_s, partial(self._narrowed, pipeline, stage_dp, found), Level.CUTS, is_extra=True)

    def _leaf(
        self, pipeline: Pipeline, stage_dp: StageDP, path: Path, spare_bytes: float, _: float
    ) -> Iterator[Branch]:
        replay = Replay(pipeline, Spans(stage_dp.band.cuts, path))

        def if_too_full(excess_bytes: float) -> Iterator[Branch]:
            """The tables miss a little memory, so cut again with that much to spare."""
            yield from self._stronger_savers(pipeline.candidate)
            more_bytes = excess_bytes - replay.excess_bytes()
            if more_bytes > spare_bytes and (again := self._solve(pipeline, stage_dp.sparing(more_bytes))).path:
                yield Branch(again.bound_s, partial(self._leaf, pipeline, stage_dp, again.path, more_bytes), Level.CUTS)

        yield Branch(self._step_s(replay), if_too_full, Level.LEAF, pipeline.assignment(replay.starts))

    def _narrowed(self, pipeline: Pipeline, stage_dp: StageDP, found: Solution, limit_s: float) -> Iterator[Branch]:
        """Branch on whether one stage starts before the DP's cut, at it or after it: the middle one that is open."""
        open_stages = [stage for stage, (low, high) in enumerate(found.windows) if low < high]
        stage = open_stages[len(open_stages) // 2]
        (low, high), at = found.windows[stage], found.path[stage]
        for first, last in ((low, at - 1), (at, at), (at + 1, high)):
            if first <= last:
                windows = (*found.windows[:stage], (first, last), *found.windows[stage + 1 :])
                yield from self._leaf_and_rest(pipeline, stage_dp, self._solve(pipeline, stage_dp, windows, limit_s))
