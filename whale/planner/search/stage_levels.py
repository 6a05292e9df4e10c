"""The lower levels of the tree: from a candidate to its schedule and its cuts.

Where memory holds a candidate back, a branch leads up again, to the same candidate with a stronger memory saver.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from whale.ir.layout import Axis, Mesh
from whale.ir.schedule import DEFAULT_SCHEDULE, SCHEDULES
from whale.planner.cache import SearchCache
from whale.planner.pipeline import balance
from whale.planner.pipeline.bounds import StepBounds, Way, fewest_blocks, fullness, least_excess_bytes, most_blocks
from whale.planner.pipeline.candidate import Candidate, Pipeline, Turns
from whale.planner.pipeline.replay import Replay
from whale.planner.pipeline.rough import rough_s
from whale.planner.pipeline.spreading import most_in_flight
from whale.planner.pipeline.stage_dp import Solution, StageDP, Windows
from whale.planner.search.annotated import Annotated
from whale.planner.search.branch import Branch, Level
from whale.planner.search.even_cuts import EvenCuts
from whale.planner.search.rules import Rules
from whale.planner.search.stronger import Stronger
from whale.planner.tables.cuts import cuts_for_layers
from whale.planner.tables.ranges import Path, Spans

# The stage DP first looks only at cuts that stay within these multiples of a perfect balance.
SLACKS = (1.15, 1.6, np.inf)
_MOST_SHIFTS = 4  # of shares, towards devices with room
# These are tried beside the default. A schedule that receives ahead has other bounds, and so a tree of its own.
_OTHER_SCHEDULES = [
    name for name, kind in SCHEDULES.items() if name != DEFAULT_SCHEDULE and not (kind.receives_ahead or kind.defers)
]


class _Option(NamedTuple):
    """One way to run a candidate."""

    bound_s: float
    turns: Turns
    spans: Spans | None  # None if the stage DP cuts it
    blocks: int | None  # its `recompute_blocks`


class StageLevels:
    def __init__(self, cache: SearchCache, rules: Rules, annotated: Annotated | None, balances: bool) -> None:
        self._cache, self._rules, self._pins, self._balances = cache, rules, rules.pins, balances
        given = annotated.cuts if annotated else None
        if rules.pins.layers and not annotated:
            given = cuts_for_layers(cache.structure, rules.pins.layers)
        # Only cuts that the search chooses are known to make each stage wait for the one before.
        self.chooses_cuts = given is None
        self.even = EvenCuts(cache, given)
        self.cuts, self.has_whole_blocks = self.even.cuts, self.even.has_whole_blocks
        self.stronger = Stronger(cache, rules, may_group=not (annotated or rules.pins.outline))
        self.seen: dict[Candidate, float] = {}  # each with its bound
        self.held_back: dict[Candidate, None] = {}  # by memory

    def is_rough(self, mesh: Mesh) -> bool:
        """Whether `rough_s` bounds its candidates. Those come with each of their `storages`."""
        return self.chooses_cuts and not self._rules.limits and mesh.cp == mesh.division.ep == 1

    def storages(self, candidate: Candidate) -> list[Candidate]:
        """With each way to keep the variables that may be fastest, or the next ones where those alone do not fit."""
        pending, found = [candidate, *self.stronger.always(candidate)], []
        for option in pending:
            self._cache.spend(100)
            if not self._lacks_room(Pipeline(self._cache, option, is_rough=True), activations=False):
                found.append(option)
            else:
                pending += [other for other in self.stronger.for_memory(option, False) if other not in pending]
        return found

    def _lacks_room(self, pipeline: Pipeline, activations: bool) -> bool:
        """A lone mesh of mixed devices may yet fit by its shares: those of the batch, or on tp of the weights too."""
        seats = pipeline.seats.by_mesh[0]
        if pipeline.meshes == 1 and len(seats) > 1 and (activations or any(seat.place[Axis.TP] for seat in seats)):
            return False
        return fullness(pipeline, activations) > 1

    def branch(self, candidate: Candidate, exact: bool = False) -> Iterator[Branch]:
        """The candidate's branch, unless it was seen before."""
        if candidate in self.seen:
            return
        if self.is_rough(candidate.meshes[0]):
            self.seen[candidate] = bound_s = rough_s(self._cache, candidate, self.cuts(len(candidate.meshes)))
            yield Branch(bound_s, partial(self._more_closely, candidate), Level.QUICK)
        else:
            yield from self._bounded(Pipeline(self._cache, candidate), exact)

    def _branches(self, candidates: Iterable[Candidate]) -> Iterator[Branch]:
        return (branch for candidate in candidates for branch in self.branch(candidate, exact=True))

    def _more_closely(self, candidate: Candidate, _: float) -> Iterator[Branch]:
        """Where samples are coupled, as by BatchNorm, the bridges between replicas are too long to leave out."""
        is_rough = not self._cache.micro_batch_obstacle
        return self._bounded(Pipeline(self._cache, candidate, is_rough), exact=True)

    def _bounded(self, pipeline: Pipeline, exact: bool) -> Iterator[Branch]:
        bounds = StepBounds(pipeline, exact)
        options = self._options(pipeline, bounds)
        self._cache.spend(400 + 20 * len(options))
        self.seen[pipeline.candidate] = bound_s = min((option.bound_s for option in options), default=np.inf)
        if options and exact:
            yield Branch(bound_s, partial(self._schedules, pipeline, bounds, options), Level.EXACT)
        elif options:
            yield Branch(bound_s, partial(self._priced_exactly, pipeline), Level.QUICK)

    def _options(self, pipeline: Pipeline, bounds: StepBounds) -> list[_Option]:
        candidate, limits, found, ways = pipeline.candidate, self._rules.limits, [], list[Way]()
        blocks, takes_any = candidate.savers.recompute_blocks, not limits or limits.stack.takes_any_counts
        for turns in candidate.turns:
            if turns.is_plain and self.chooses_cuts and takes_any and pipeline.meshes > 1 and not candidate.is_partial:
                found.append(_Option(bounds.balanced_s(self.cuts(pipeline.meshes)), turns, None, blocks))
                continue
            for spans in self.even.spans(pipeline, turns.interleave):
                if candidate.is_partial:  # if no number is enough, the most lead on to the other savers
                    blocks = fewest_blocks(pipeline, spans, turns) or most_blocks(pipeline, turns)
                ways.append((spans, turns, blocks))
        along = zip(bounds.along_s(ways) if ways else (), ways, strict=True)
        return found + [_Option(bound_s, turns, spans, blocks) for bound_s, (spans, turns, blocks) in along]

    def _priced_exactly(self, pipeline: Pipeline, _: float) -> Iterator[Branch]:
        yield from self._bounded(pipeline, exact=True)
        yield from self._branches(self.stronger.always(pipeline.candidate))

    def _schedules(self, pipeline: Pipeline, bounds: StepBounds, options: list[_Option], _: float) -> Iterator[Branch]:
        candidate, cache = pipeline.candidate, self._cache
        cache.spend(150 + 20 * len(options))
        if self._lacks_room(pipeline, activations=False):
            yield from self._stronger_savers(candidate, activations=False)
            return
        if self._lacks_room(pipeline, activations=True):
            first, *others = sorted(options, key=lambda option: option.bound_s)
            least_s = first.bound_s if first.spans else self._swept_s(pipeline, bounds, first.bound_s)[0]
            least_s = min([least_s, *(option.bound_s for option in others)])
            yield Branch(least_s, lambda _: self._stronger_savers(candidate), Level.EXACT)
            return
        has_choice = pipeline.meshes > 1 and pipeline.micro_batches > 1 and not self._pins.schedule
        firsts = [option for option in options if option.turns == options[0].turns and has_choice]
        for option, name in product(firsts, _OTHER_SCHEDULES):
            turns = option.turns._replace(schedule=name)
            is_new = turns != option.turns and self._rules.takes(pipeline.meshes, candidate.rows, turns)
            if is_new and fullness(Pipeline(cache, replace(candidate, schedule=name), pipeline.is_rough), True) <= 1:
                options = [*options, option._replace(turns=turns)]
        for option in options:
            yield Branch(option.bound_s, partial(self._stages, pipeline, bounds, option), Level.SCHEDULE)

    def _stages(self, pipeline: Pipeline, bounds: StepBounds, option: _Option, _: float) -> Iterator[Branch]:
        balanced_s, turns, spans, blocks = option
        savers = replace(pipeline.candidate.savers, recompute_blocks=blocks)
        candidate = replace(pipeline.candidate, savers=savers, **turns._asdict())
        if candidate != pipeline.candidate:
            pipeline = Pipeline(self._cache, candidate, pipeline.is_rough)
        exact = Pipeline(self._cache, candidate) if pipeline.is_rough else pipeline
        if spans:
            if pipeline.stages > 1 and least_excess_bytes(pipeline, spans, turns) > 0:
                yield from self._stronger_savers(candidate)
            else:
                yield self._replayed(exact, spans)
            return
        roomy_s, bound_s = self._swept_s(pipeline, bounds, balanced_s)
        if roomy_s < bound_s:
            yield Branch(roomy_s, lambda _: self._stronger_savers(candidate), Level.EXACT)
        yield Branch(bound_s, partial(self._cut, exact, bound_s, 0), Level.SCHEDULE)

    def _swept_s(self, pipeline: Pipeline, bounds: StepBounds, balanced_s: float) -> tuple[float, float]:
        self._cache.spend(300 + 25 * pipeline.meshes)
        in_flight = most_in_flight(pipeline.candidate.schedule, pipeline.meshes, pipeline.micro_batches)
        return bounds.swept_s(self.cuts(pipeline.meshes), balanced_s, in_flight)

    def _stronger_savers(self, candidate: Candidate, activations: bool = True) -> Iterator[Branch]:
        """The branches back up. A schedule that is only tried beside another has none."""
        if candidate.schedule not in (self._pins.schedule_or_default, *(turns.schedule for turns in candidate.turns)):
            return
        savers = replace(candidate.savers, recompute_blocks=1) if candidate.is_partial else candidate.savers
        candidate = replace(candidate, savers=savers, schedule=self._pins.schedule_or_default, interleave=1)
        if candidate not in self.held_back:
            self.held_back[candidate] = None
            yield from self._branches(self.stronger.for_memory(candidate, activations))

    def _replayed(self, pipeline: Pipeline, spans: Spans) -> Branch:
        self._cache.spend(400 + 3 * pipeline.stages)
        replay = Replay(pipeline, spans)
        return Branch(replay.busiest_s(), partial(self._even_leaf, pipeline, replay, spans), Level.CUTS)

    def _even_leaf(self, pipeline: Pipeline, replay: Replay, spans: Spans, _: float) -> Iterator[Branch]:
        def if_too_full(excess_bytes: float) -> Iterator[Branch]:
            candidate, blocks = pipeline.candidate, pipeline.candidate.savers.recompute_blocks or 0
            yield from self._stronger_savers(candidate)
            yield from self._shifted(pipeline, replay, excess_bytes)
            if candidate.is_partial and blocks < most_blocks(pipeline, Turns(candidate.schedule, candidate.interleave)):
                more = replace(candidate, savers=replace(candidate.savers, recompute_blocks=blocks + 1))
                yield self._replayed(Pipeline(self._cache, more), spans)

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
        is_mixed &= not (candidate.meshes[0].roles or candidate.is_partial)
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
