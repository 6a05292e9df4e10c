"""The planner's three services: find a plan, price a strategy, and price a stored plan again."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf

from whale.costmodel.simulate import Simulation
from whale.errors import InputError
from whale.inputs.aims import format_duration
from whale.ir import plan as documents
from whale.ir.binding import bind
from whale.ir.garbage import without_collection
from whale.ir.plan import Aim, Plan
from whale.ir.strategy import Strategy
from whale.planner.problem import Problem
from whale.planner.report import explain, room, tradeoffs
from whale.planner.report.document import alternative, is_uniform_hybrid, make_plan
from whale.planner.report.remedies import find_remedies, require_fit
from whale.planner.search.branch_and_bound import Search, has_room
from whale.planner.search.mesh_levels import Tree

__all__ = ["Planner", "require_fit"]

_RUNNERS_UP = 2
_RUNNER_UP_LIMIT = 3  # times the best
_RESUMED_EFFORT = 0.25  # of a full search's
_WORTH_SAYING = 1.02  # times as fast


class Planner:
    """Give `find` a fresh problem: what an earlier one has cached would change how far the search's effort goes."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._started = problem, time.monotonic()

    @without_collection(leaves_garbage=True)
    def find(self, pins: Strategy, time_limit_s: float | None, aim: Aim | None = None) -> Plan:
        problem, aim, cluster = self._problem, aim or Aim(), self._problem.cluster
        tradeoffs.check(aim, cluster)
        deadline = self._started + (inf if time_limit_s is None else time_limit_s)
        tree = problem.tree(pins)
        search = problem.search(tree, aim)
        if search.run(deadline) is None:
            tree, search = self._fall_back(tree, search, aim, deadline)
        is_free = pins == Strategy() and problem.annotated is None
        problem.progress("Pricing the baselines")
        baselines = dict(problem.baselines if deadline == inf else problem.find_baselines(deadline))
        is_known = is_free and aim == Aim(frontier=aim.frontier) and is_uniform_hybrid(search.ranked[0].simulation)
        has_time = time.monotonic() < deadline
        if hybrid := search.best if is_known else problem.uniform_hybrid(deadline) if has_time else None:
            baselines["uniform hybrid"] = hybrid
        # A baseline is a plan too, so the answer is never worse than one.
        for baseline in baselines.values() if is_free else ():
            if not problem.outside(baseline):
                search.offer(baseline)
        gap = search.gap
        for _ in range(_RUNNERS_UP + 1):
            if (
                len(self._runners_up(search, baselines)) >= _RUNNERS_UP
                or time.monotonic() > deadline
                or not search.dive()
            ):
                break
        if search.gap > gap:  # a dive went up to other savers or shares, whose bounds may be lower
            search.run(deadline, _RESUMED_EFFORT)
        sized = tradeoffs.by_size(problem, pins, deadline) if aim.frontier else []
        for found in sized:
            search.offer(found)
        best = search.ranked[0].simulation
        notes = ["The time limit ended the search early."] if search.ran_out_of_time else []
        notes += self._overruled(pins)
        notes += self._left_out(best, baselines, aim) if is_free else []
        notes += self._batch_notes(best, pins, deadline) + tradeoffs.notes(aim, cluster)
        notes += room.notes(problem, tree, best, aim, deadline)
        frontier = tradeoffs.frontier([best, *sized], cluster) if aim.frontier else ()
        effort = documents.Search(0, search.gap, len(tree.stage_levels.seen), aim, pins.text)
        plan = self._finish(best, notes, baselines, effort)
        others = enumerate(self._runners_up(search, baselines)[:_RUNNERS_UP], 1)
        runners_up = tuple(alternative(f"runner-up {number}", found, cluster) for number, found in others)
        return replace(plan, runners_up=runners_up, frontier=frontier).identified()

    @staticmethod
    def _runners_up(search: Search, baselines: Mapping[str, Simulation]) -> list[Simulation]:
        close = (found for value, found in search.ranked[1:] if value <= _RUNNER_UP_LIMIT * search.value)
        return [found for found in close if found not in baselines.values()]

    def _left_out(self, best: Simulation, baselines: Mapping[str, Simulation], aim: Aim) -> list[str]:
        return explain.left_out(best, baselines["data parallel"], self._problem.cluster, aim)

    def _fall_back(self, tree: Tree, search: Search, aim: Aim, deadline: float) -> tuple[Tree, Search]:
        """The search has found nothing so far. Go on from the leanest plan, or say what is in the way."""
        problem, pins = self._problem, tree.pins
        leanest = problem.leanest(pins)
        if not leanest.estimate.fits:
            problem.progress("Looking for remedies")
            closest = make_plan(problem, leanest, documents.Search(0, None, 0))
            require_fit(closest, True, find_remedies(problem, pins))
        if not has_room(leanest, tree.margin):  # leave as much free as any plan does
            tree = problem.with_margin(room.free_part(leanest) * (1 - 1e-9)).tree(pins)
            search = problem.search(tree, aim)
        search.offer(leanest)
        if search.run(deadline, effort=3) is None:
            raise tradeoffs.out_of_reach(problem, pins, aim, leanest, deadline)
        return tree, search

    def _batch_notes(self, best: Simulation, pins: Strategy, deadline: float) -> list[str]:
        """Say what rules out micro-batches, and whether BatchNorm's exact statistics cost time."""
        problem, notes = self._problem, []
        if problem.cache.micro_batch_obstacle and not pins.micro_batch_size:
            notes.append(f"Micro-batches are ruled out: {problem.cache.micro_batch_obstacle.cause}.")
        if problem.local_batch_norm or not problem.has_batch_norm:
            return notes
        local, assignment, step_s = problem.with_local_batch_norm(), best.program.assignment, best.estimate.step_time_s
        found = [local.simulate(assignment)]
        is_cramped = assignment.savers.recompute != "none" or assignment.savers.offload != "none"
        if time.monotonic() < deadline and (is_cramped or found[0].estimate.step_time_s * _WORTH_SAYING > step_s):
            found += filter(None, [local.quickly(local.tree(pins), deadline)])
        local_s = min((other.estimate.step_time_s for other in found if other.estimate.fits), default=inf)
        if local_s * _WORTH_SAYING <= step_s:
            notes.append(
                f"With --local-batch-norm, which changes the maths, a step would take {format_duration(local_s)} or "
                f"less, and not {format_duration(step_s)}."
            )
        return notes

    @without_collection(leaves_garbage=True)
    def price(self, strategy: Strategy) -> Plan:
        return self._priced(self._problem.named(strategy), self._overruled(strategy)).identified()

    def _overruled(self, strategy: Strategy) -> list[str]:
        if self._problem.annotated is not None and strategy.has_degrees:
            return ["The strategy's dp, tp and pp take the place of the model's annotations."]
        return []

    @without_collection(leaves_garbage=True)
    def price_again(self, plan: Plan) -> Plan:
        problem = self._problem
        profile, cluster = problem.profile, problem.cluster
        if plan.model.fingerprint != profile.fingerprint:
            raise InputError(
                f"The plan is for {plan.model.name} ({plan.model.parameters:,} parameters), and {profile.name} "
                f"({profile.parameters:,}) has other weights. Plan again for this model."
            )
        now = {"batch size": problem.batch_size, "length": profile.seq_len, "cluster": cluster.name}
        then = {"batch size": plan.batch_size, "length": plan.seq_len, "cluster": plan.cluster.name}
        notes = [
            f"The plan was made for {what} {then[what]}, and is priced again for {now[what]}."
            for what in now
            if now[what] != then[what] and then[what] and now[what]
        ]
        fresh = self._priced(problem.simulate(bind(replace(plan, cluster=cluster), problem.folding.structure)), notes)
        # If nothing was edited and the price is the same, it is still that plan, with what its search found.
        findings = {name: getattr(plan, name) for name in ("search", "baselines", "runners_up", "frontier", "notes")}
        unchanged = replace(fresh, **findings).identified()
        return unchanged if unchanged.id == plan.id else fresh.identified()

    def _priced(self, simulation: Simulation, notes: Sequence[str]) -> Plan:
        plan = self._finish(simulation, notes, self._problem.baselines, documents.Search(0, None, 0))
        self._problem.cache.forget_simulations()
        return plan

    def _finish(
        self,
        simulation: Simulation,
        notes: Sequence[str],
        baselines: Mapping[str, Simulation],
        search: documents.Search,
    ) -> Plan:
        problem = self._problem
        listed = tuple(alternative(name, found, problem.cluster) for name, found in baselines.items())
        plan = make_plan(problem, simulation, search, notes)
        return replace(plan, baselines=listed, search=replace(search, seconds=time.monotonic() - self._started))
