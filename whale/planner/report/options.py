"""A plan beside its alternatives, in the time and the money that the whole training takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from whale.ir.plan import Aim, Alternative, Estimate, Plan, Totals
from whale.planner.report.figures import totals

Limit = Literal["memory", "deadline", "budget"]

_USUAL_STEPS = 1000  # where a plan was given no amount of training
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Option:
    name: str
    strategy: str
    devices_used: int
    estimate: Estimate
    parts_s: dict[str, float]  # of one step
    totals: Totals
    cost: float  # in money, or in device-hours where the cluster has no prices
    misses: tuple[Limit, ...]


@dataclass(frozen=True)
class Options:
    """Every total is for `steps` steps."""

    steps: int
    is_priced: bool
    deadline_s: float | None
    budget: float | None
    plan: Option
    frontier: tuple[Option, ...]  # from the fastest to the cheapest; the plan may be one of them
    choices: tuple[Option, ...]  # the plan, its frontier and its runners-up, each once, from the fastest
    baselines: tuple[Option, ...]
    verdict: str


def step_parts(found: Plan | Alternative) -> dict[str, float]:
    """The busiest stage's step. A lone device has no other to talk to: all its traffic is with its host."""
    estimate = found.estimate
    traffic = "Host transfers" if found.devices_used == 1 else "Communication"
    return {"Compute": estimate.compute_s, traffic: estimate.communication_s, "Bubble": estimate.bubble_s}


def options_of(plan: Plan) -> Options:
    aim = plan.search.aim or Aim()
    steps = aim.steps or _USUAL_STEPS
    own = _option("this plan", plan, aim, steps)
    known = {(own.strategy, own.totals.time_s): own}

    def once(found: Alternative) -> Option:
        option = _option(found.name, found, aim, steps)
        return known.setdefault((option.strategy, option.totals.time_s), option)

    frontier = tuple(map(once, plan.frontier))
    for found in plan.runners_up:
        once(found)
    choices = tuple(sorted(known.values(), key=lambda option: option.totals.time_s))
    baselines = tuple(_option(found.name, found, aim, steps) for found in plan.baselines)
    verdict = " ".join(_verdict(plan, own, choices, baselines))
    is_priced = plan.price_per_hour is not None
    return Options(steps, is_priced, aim.deadline_s, aim.budget, own, frontier, choices, baselines, verdict)


def limits_kept(whole: Totals, aim: Aim) -> dict[Limit, bool]:
    """For each limit that the aim has, whether a training keeps to it."""
    kept: dict[Limit, bool] = {}
    if aim.deadline_s is not None:
        kept["deadline"] = whole.time_s <= aim.deadline_s * _ROUNDING
    if aim.budget is not None and whole.cost is not None:
        kept["budget"] = whole.cost <= aim.budget * _ROUNDING
    return kept


def _option(name: str, found: Plan | Alternative, aim: Aim, steps: int) -> Option:
    whole = totals(found, aim, steps)
    kept: dict[Limit, bool] = {"memory": found.estimate.fits, **limits_kept(whole, aim)}
    misses = tuple(limit for limit, is_kept in kept.items() if not is_kept)
    cost = whole.gpu_hours if whole.cost is None else whole.cost
    return Option(name, found.strategy, found.devices_used, found.estimate, step_parts(found), whole, cost, misses)


def _verdict(plan: Plan, own: Option, choices: tuple[Option, ...], baselines: tuple[Option, ...]) -> Iterator[str]:
    """What the search has proved, and why nothing better that is listed was taken."""
    search, aim = plan.search, plan.search.aim or Aim()
    if search.gap is None:
        yield "This strategy was priced as it was given. A search may find a better one."
        return
    word = "cheaper" if aim.minimize == "cost" else "faster"
    limits = [name for name, limit in (("deadline", aim.deadline_s), ("budget", aim.budget)) if limit is not None]
    scope = f" with {search.pins}" if search.pins else ""
    scope += f" that keeps to the {' and the '.join(limits)}" if limits else ""
    margin = "" if search.gap < 5e-4 else f"more than {search.gap:.1%} "
    yield f"By this cost model, no plan in the search's space{scope} is {margin}{word}."

    def amount(option: Option) -> float:
        return option.cost if aim.minimize == "cost" else option.totals.time_s

    better = [option for option in (*choices, *baselines) if amount(option) * _ROUNDING < amount(own)]
    if missed := sorted({limit for option in better for limit in option.misses}):
        faults = ["do not fit in memory" if limit == "memory" else f"miss the {limit}" for limit in missed]
        yield f"{word.capitalize()} ones below {' or '.join(faults)}."
    for option in better:
        if not option.misses:
            yield f"The {word} “{option.name}” is not one that the search was allowed to choose."
