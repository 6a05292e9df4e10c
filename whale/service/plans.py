"""Find, price and compare plans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from whale.costmodel.runtimes import for_search
from whale.costmodel.simulate import Step, lower
from whale.errors import InputError
from whale.inputs.aims import read_margin
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim, Plan, Search
from whale.ir.program import Program
from whale.ir.strategy import Strategy
from whale.planner.planning import Planner
from whale.planner.problem import Problem
from whale.planner.report import comparison, figures
from whale.service.machine.calibration import for_pricing
from whale.service.profiles import Profiled, profile_of
from whale.service.progress import report
from whale.service.requests import PlanRequest, PlanSpec, read_plan
from whale.store import listings, queries

_last_priced: Problem | None = None  # a sweep over strategies prices one model again and again


def find_plan(request: PlanRequest) -> Plan:
    request = request.resolved()
    return stored(search(request, profile_of(request)))


def estimate_plan(request: PlanRequest) -> Plan:
    request = request.resolved()
    if request.choice is None:
        raise InputError("There is nothing to estimate. Pass --strategy or --plan, or search with `whale plan`.")
    return stored(price(request, profile_of(request)))


def compare_plans(given: Sequence[PlanSpec]) -> comparison.Comparison:
    if len(given) < 2:
        raise InputError("A comparison needs two plans or more. Give their files or ids.")
    plans, notes = [], []
    for spec in given:
        plan, is_current = up_to_date(spec)
        if not is_current:
            notes.append(f"The profile of plan {plan.id} is not stored here, so its figures are the file's own.")
        plans.append(plan)
    result = comparison.compare(list(map(_with_flops, plans)))
    return replace(result, notes=(*result.notes, *notes))


def up_to_date(given: PlanSpec) -> tuple[Plan, bool]:
    """A file may have been edited, so it is priced again. False if that needs a profile which is not stored."""
    plan = read_plan(given)
    if isinstance(given, Plan) or plan == queries.load_plan(plan.id):
        return plan, True
    profile, amount = queries.load_profile(plan.model.profile), plan.search.aim and plan.search.aim.amount
    request = PlanRequest(model=profile, plan=plan, aim=None if amount == Aim() else amount)
    return (estimate_plan(request), True) if profile else (plan, False)


def _with_flops(plan: Plan) -> Plan:
    """A plan need not have its model's FLOPs, which a comparison needs. Its stored profile does."""
    if plan.model.flops_per_sample is None and (profile := listings.profile(plan.model.profile)):
        return replace(plan, model=replace(plan.model, flops_per_sample=round(profile["flops_per_sample"])))
    return plan


def search(request: PlanRequest, profiled: Profiled) -> Plan:
    """The best plan for a resolved request."""
    problem = _problem(request, profiled)
    problem = replace(problem, cluster=for_search(problem.cluster))
    aim = figures.in_steps(request.aim or Aim(), problem.profile, problem.batch_size)
    plan = Planner(problem).find(_strategy(request), request.time_limit, aim)
    if problem.memory_margin is not None:
        aim = replace(aim, memory_margin=problem.memory_margin)
        plan = replace(plan, search=replace(plan.search, aim=aim)).identified()
    return figures.with_totals(plan)


def price(request: PlanRequest, profiled: Profiled) -> Plan:
    """The predictions for the plan or the strategy of a resolved request."""
    global _last_priced
    _last_priced = _problem(request, profiled).reusing(_last_priced)
    planner, given = Planner(_last_priced), request.plan if isinstance(request.plan, Plan) else None
    amount = request.aim and figures.in_steps(request.aim, _last_priced.profile, _last_priced.batch_size)
    plan = planner.price_again(given) if given else planner.price(_strategy(request))
    # With another amount, what a search found within its limits no longer holds.
    if amount and amount != (plan.search.aim or Aim()).amount:
        plan = replace(plan, search=Search(plan.search.seconds, None, 0, amount)).identified()
    return figures.with_totals(plan)


def lowered(request: PlanRequest) -> tuple[Program, Step, Cluster]:
    """A strategy's work, to be priced with many runtimes, and the cluster to price it on."""
    request = request.resolved()
    problem = _problem(request, profile_of(request))
    program = problem.named(_strategy(request)).program
    return *lower(program.structure, program.assignment, problem.cluster), problem.cluster


def stored(plan: Plan) -> Plan:
    queries.save_plan(plan)
    return plan


def _strategy(request: PlanRequest) -> Strategy:
    return request.choice if isinstance(request.choice, Strategy) else Strategy()


def _problem(request: PlanRequest, profiled: Profiled) -> Problem:
    """The one place where a request's options reach the planner."""
    profile, cluster = for_pricing(profiled.profile, request.devices)
    batch_size = profiled.batch_size or (profile.graph.batch_size if profile.fixed_batch else None)
    if batch_size is None:
        raise InputError("A plan needs the global batch size. Pass --batch-size, or --data.")
    report("Analysing the graph")
    return Problem(
        profile=profile,
        cluster=cluster,
        batch_size=batch_size,
        local_batch_norm=request.local_batch_norm,
        layer_pins=_strategy(request).layer_pins,
        memory_margin=None if request.memory_margin is None else read_margin(request.memory_margin),
        progress=report,
    )
