"""The memory that a plan leaves free, and what a tighter plan would gain."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from whale.costmodel.simulate import Simulation
from whale.inputs.aims import format_duration
from whale.ir.plan import Aim
from whale.planner.problem import Problem
from whale.planner.report.document import describe
from whale.planner.search.branch import Branch, Level
from whale.planner.search.branch_and_bound import Search
from whale.planner.search.goal import Goal
from whale.planner.search.mesh_levels import Tree
from whale.planner.search.space import Arrangement

_WORTH_SAYING = 0.99  # of the plan's step
_DIVES = 3


def free_part(simulation: Simulation) -> float:
    """Of the fullest device's memory."""
    return min(1 - stage.memory.peak_bytes / stage.memory.capacity_bytes for stage in simulation.stages)


def _tighter(problem: Problem, tree: Tree, best: Simulation, aim: Aim, deadline: float) -> Simulation:
    """A short search among the candidates that memory held back, now with all of it."""
    tight, levels = problem.with_margin(0).tree(tree.pins), tree.stage_levels
    search = Search(tight, (), Goal(problem.cluster, aim), problem.progress)
    search.offer(best)
    for candidate in levels.held_back:
        if (bound_s := levels.seen.get(candidate, 0.0)) < _WORTH_SAYING * best.estimate.step_time_s:
            expand = partial(lambda found, _: tight.stage_levels.branch(found, True), replace(candidate, margin=0.0))
            search.add(Arrangement.of(candidate.meshes), [Branch(bound_s, expand, Level.QUICK)])
    for _ in range(_DIVES):
        if not search.dive(better=True, deadline=deadline):
            break
    return search.best or best


def notes(problem: Problem, tree: Tree, best: Simulation, aim: Aim, deadline: float) -> list[str]:
    """`tree` is the one that was searched, whose margin is less than the problem's if no plan leaves that."""
    if free_part(best) < problem.margin:
        return [
            f"No plan leaves {problem.margin:.0%} of each device's memory free, for the errors of the estimate. This "
            f"one leaves {free_part(best):.1%}, so it may run out."
        ]
    if not problem.margin or not tree.stage_levels.held_back:
        return []
    tight = _tighter(problem, tree, best, aim, deadline)
    step_s, tight_s = best.estimate.step_time_s, tight.estimate.step_time_s
    if tight_s > _WORTH_SAYING * step_s:
        return []
    return [
        f"It leaves at least {problem.margin:.0%} of each device's memory free, for the errors of the estimate. With "
        f"--memory-margin 0, {describe(tight.program)} would take {format_duration(tight_s)} a step, "
        f"{1 - tight_s / step_s:.0%} less, and leave {free_part(tight):.1%}."
    ]
