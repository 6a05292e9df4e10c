"""Time against money: checking an aim, saying why it is out of reach, and the frontier over cluster sizes."""

from __future__ import annotations

from functools import partial
from math import inf

from whale.costmodel.simulate import Simulation
from whale.errors import InputError, NoFitError
from whale.inputs.aims import format_duration
from whale.inputs.units import counted
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim, Alternative
from whale.ir.strategy import Strategy
from whale.planner.problem import Problem
from whale.planner.report.document import alternative, describe
from whale.planner.report.figures import totals
from whale.planner.search.goal import Goal, has_prices
from whale.planner.search.space import Arrangement


class OutOfReachError(NoFitError):
    """Plans fit in memory, but none keeps to `limit`: the deadline or the budget."""

    def __init__(self, message: str, limit: str = "deadline") -> None:
        super().__init__(message)
        self.limit = limit


def check(aim: Aim, cluster: Cluster) -> None:
    if aim.budget is not None and not has_prices(cluster):
        raise InputError(
            f"A budget needs prices, and {cluster.name} lacks some. Give every node a price_per_hour in a cluster file."
        )


def notes(aim: Aim, cluster: Cluster) -> list[str]:
    if (aim.minimize == "cost" or aim.frontier) and not has_prices(cluster):
        return ["The cluster has nodes without a price_per_hour, so cost is counted in device-hours."]
    return []


def out_of_reach(problem: Problem, pins: Strategy, aim: Aim, leanest: Simulation, deadline: float) -> NoFitError:
    """Plans fit in memory, but none in the limits. Say what the fastest and the cheapest need."""
    cluster, said, least_s = problem.cluster, [], inf
    aims = {"fastest": Aim(), "cheapest": Aim("cost")} if has_prices(cluster) else {"fastest": Aim()}
    for word, other in aims.items():
        found = problem.search(problem.tree(pins), other).run(deadline) or leanest
        whole = totals(alternative(word, found, cluster), aim, aim.steps or 1)
        least_s = min(least_s, whole.time_s)
        cost = "" if whole.cost is None else f" and costs {whole.cost:,.2f}"
        said.append(f"The {word}, {describe(found.program)}, takes {format_duration(whole.time_s)}{cost}.")
    limits = [f"{format_duration(aim.deadline_s)}"] if aim.deadline_s else []
    limits += [f"a budget of {aim.budget:,.2f}"] if aim.budget is not None else []
    is_late = aim.budget is None or least_s > (aim.deadline_s or inf)
    return OutOfReachError(
        f"No plan on {cluster.name} trains {aim.steps:,} steps within {' and '.join(limits)}. {' '.join(said)} "
        "Raise a limit, or train for fewer steps.",
        "deadline" if is_late else "budget",
    )


def _is_about(size: int, arrangement: Arrangement) -> bool:
    return size // 2 < len(arrangement.devices) <= size


def by_size(problem: Problem, pins: Strategy, deadline: float) -> list[Simulation]:
    """The fastest plan on all devices, on half of them and so on."""
    size = problem.cluster.size
    keeps = (partial(_is_about, size >> shift) for shift in range(size.bit_length()))
    return list(filter(None, (problem.quickly(problem.tree(pins), deadline, keep) for keep in keeps)))


def frontier(found: list[Simulation], cluster: Cluster) -> tuple[Alternative, ...]:
    """Leave out the plans that another beats in both time and cost."""
    goal, points, cheapest = Goal(cluster, Aim("cost")), [], inf
    for simulation in sorted(found, key=lambda other: other.estimate.step_time_s):
        devices = simulation.devices
        if (cost := simulation.estimate.step_time_s * goal.rate(devices)) < cheapest:
            cheapest = cost
            points.append(alternative(counted(len(devices), "device"), simulation, cluster))
    return tuple(points)
