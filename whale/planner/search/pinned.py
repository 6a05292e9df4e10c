"""Plans that need no search: the one that a strategy names, and the one that needs the least memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from whale.costmodel.simulate import Simulation
from whale.errors import InputError
from whale.ir.strategy import Savers
from whale.planner.pipeline.bounds import StepBounds
from whale.planner.pipeline.candidate import Candidate, Pipeline, Turns
from whale.planner.pipeline.replay import Replay
from whale.planner.pipeline.spreading import most_in_flight
from whale.planner.pipeline.stage_dp import StageDP
from whale.planner.search.mesh_levels import Tree
from whale.planner.search.space import Arrangement
from whale.planner.search.stage_levels import SLACKS
from whale.planner.search.stronger import has_replicas
from whale.planner.tables.folding import Labels
from whale.planner.tables.ranges import Spans

_LEANEST = 6  # arrangements of each sort that are tried for the least memory


def _candidate(tree: Tree, arrangement: Arrangement, rows: int, labels: Labels, savers: Savers) -> Candidate:
    pins = tree.pins
    return Candidate(
        arrangement.meshes, rows, labels, pins.savers(savers), pins.schedule_or_default, pins.interleave or 1
    )


def named(tree: Tree) -> Simulation:
    """Price the tree's pins with every open key off, whether they fit or not."""
    arrangement = tree.arrangements()[0]
    rows = tree.row_counts(arrangement)[0]
    labels = tree.families(arrangement)[0].fastest(rows)[0]
    pipeline = Pipeline(tree.cache, _candidate(tree, arrangement, rows, labels, Savers()))
    spans = _fastest_cuts(tree, pipeline)
    if spans is None:
        raise InputError(f"The model has too few places to cut it into {pipeline.stages} stages. Lower pp.")
    return tree.cache.simulate(pipeline.assignment(spans.starts))


def _has_choice_of_cuts(tree: Tree, pipeline: Pipeline) -> bool:
    """A stack has cuts of its own, though the search for its leanest plan may choose others that it takes."""
    limits = tree.rules.limits
    is_free = limits is not None and limits.stack.takes_any_counts
    if tree.stage_levels.has_whole_blocks(pipeline.stages) and not is_free:
        return False
    return pipeline.candidate.interleave == 1 and tree.stage_levels.cuts(pipeline.stages).count - 1 > pipeline.stages


def _fastest_cuts(tree: Tree, pipeline: Pipeline) -> Spans | None:
    """Of those that fit, if any do."""
    if _has_choice_of_cuts(tree, pipeline):
        cuts, bounds = tree.stage_levels.cuts(pipeline.stages), StepBounds(pipeline, exact=True)
        in_flight = most_in_flight(pipeline.candidate.schedule, pipeline.stages, pipeline.micro_batches)
        roomy_s, fitting_s = bounds.swept_s(cuts, bounds.balanced_s(cuts), in_flight)
        for fit, least_s in ((True, fitting_s), (False, roomy_s)):
            for slack in SLACKS:
                if path := StageDP(pipeline, cuts, least_s * slack, fit).cut().path:
                    return Spans(cuts, path)
    return next(iter(tree.stage_levels.even.spans(pipeline, pipeline.candidate.interleave)), None)


class _Lean(NamedTuple):
    excess_bytes: float  # by the tables
    pipeline: Pipeline
    spans: Spans


def leanest(tree: Tree) -> Simulation:
    """The most model parallelism or the most devices, with the smallest micro-batches and the strongest savers."""
    everything = tree.arrangements()
    allowed = [found for found in everything if _has_schedule(tree, found)]
    largest = sorted(allowed or everything, key=lambda found: (-len(found.devices), found.stages, found.tp))
    split_most = sorted(largest, key=lambda found: -len(found.devices) / found.dp)
    firsts = dict.fromkeys(split_most[:_LEANEST] + largest[:_LEANEST])
    arrangements = [divided for found in firsts for divided in tree.divided(found)[-1:]]
    tried = sorted(
        (found for each in arrangements for found in _lean(tree, each)), key=lambda found: found.excess_bytes
    )
    if not tried:
        raise InputError(f"The strategy's pins leave no plan on {tree.cache.cluster.name}. Lower a degree.")
    simulations = (tree.cache.simulate(found.pipeline.assignment(found.spans.starts)) for found in tried[:2])
    return min(simulations, key=lambda found: found.excess_bytes)


def _has_schedule(tree: Tree, arrangement: Arrangement) -> bool:
    turns = Turns(tree.pins.schedule_or_default, tree.pins.interleave or 1)
    return any(tree.rules.takes(arrangement.stages, rows, turns) for rows in tree.row_counts(arrangement)[-1:])


def _strongest(tree: Tree, candidate: Candidate) -> Candidate:
    """With each saver of variables, and attention's blocks, at the highest level that is open."""
    for name in ("zero", "offload", "attention_blocks")[0 if has_replicas(candidate) else 1 :]:
        levels = reversed(tree.rules.levels(name))
        others = [replace(candidate, savers=replace(candidate.savers, **{name: level})) for level in levels]
        candidate = next(filter(tree.stage_levels.stronger.allows, others), candidate)
    return candidate


def _lean(tree: Tree, arrangement: Arrangement) -> Iterator[_Lean]:
    rows, levels = (tree.row_counts(arrangement) or [arrangement.dp])[-1], tree.stage_levels
    family = max(tree.families(arrangement), key=lambda f: (not f.is_hybrid, len(f.savers.in_use())), default=None)
    if family is None:
        return
    for labels in family.fastest(rows)[-1:]:
        strongest = _strongest(
            tree, _candidate(tree, arrangement, rows, labels, tree.weakest(arrangement, family.savers))
        )
        for level in tree.rules.levels("recompute"):
            candidate = replace(strongest, savers=replace(strongest.savers, recompute=level))
            pipeline = Pipeline(tree.cache, candidate)
            cuts, is_open = levels.cuts(pipeline.stages), _has_choice_of_cuts(tree, pipeline)
            excess_bytes, path = StageDP(pipeline, cuts, inf, fit=False).leanest() if is_open else (inf, ())
            if path:
                yield _Lean(excess_bytes, pipeline, Spans(cuts, path))
                continue
            for spans in levels.even.spans(pipeline, candidate.interleave):
                yield _Lean(Replay(pipeline, spans).excess_bytes(), pipeline, spans)
