"""A plan beside its alternatives, in the time and the money that the whole training takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from whale.ir.plan import Aim, Alternative, Estimate, Plan

Limit = Literal["memory", "deadline", "budget"]

HOUR_S = 3600
_USUAL_STEPS = 1000  # where a plan was given no amount of training
ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Option:
    name: str
    strategy: str
    devices_used: int
    estimate: Estimate
    parts_s: dict[str, float]  # of one step
    total_s: float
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
    known = {(own.strategy, own.total_s): own}

    def once(found: Alternative) -> Option:
        option = _option(found.name, found, aim, steps)
        return known.setdefault((option.strategy, option.total_s), option)

    frontier = tuple(map(once, plan.frontier))
    for found in plan.runners_up:
        once(found)
    choices = tuple(sorted(known.values(), key=lambda option: option.total_s))
    baselines = tuple(_option(found.name, found, aim, steps) for found in plan.baselines)
    verdict = " ".join(_verdict(plan, own, choices, baselines))
    is_priced = plan.price_per_hour is not None
    return Options(steps, is_priced, aim.deadline_s, aim.budget, own, frontier, choices, baselines, verdict)


def _option(name: str, found: Plan | Alternative, aim: Aim, steps: int) -> Option:
    total_s, price = steps * found.estimate.step_time_s, found.price_per_hour
    cost = total_s / HOUR_S * (found.devices_used if price is None else price)
    missed: dict[Limit, bool] = {
        "memory": not found.estimate.fits,
        "deadline": aim.deadline_s is not None and total_s > aim.deadline_s * ROUNDING,
        "budget": aim.budget is not None and cost > aim.budget * ROUNDING,
    }
    misses = tuple(limit for limit, is_missed in missed.items() if is_missed)
    return Option(name, found.strategy, found.devices_used, found.estimate, step_parts(found), total_s, cost, misses)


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
        return option.cost if aim.minimize == "cost" else option.total_s

    better = [option for option in (*choices, *baselines) if amount(option) * ROUNDING < amount(own)]
    if missed := sorted({limit for option in better for limit in option.misses}):
        faults = ["do not fit in memory" if limit == "memory" else f"miss the {limit}" for limit in missed]
        yield f"{word.capitalize()} ones below {' or '.join(faults)}."
    for option in better:
        if not option.misses:
            yield f"The {word} “{option.name}” is not one that the search was allowed to choose."
