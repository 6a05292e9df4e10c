"""Best-first branch and bound over the tree. The lowest bound that is still open at the end gives the gap."""

from __future__ import annotations

import functools
import heapq
import random
import time
from collections.abc import Callable, Iterable
from itertools import chain, count
from math import inf
from typing import NamedTuple

from whale.costmodel.shared_cores import least_part
from whale.costmodel.simulate import Simulation
from whale.planner.search.branch import Branch, Level
from whale.planner.search.goal import Goal
from whale.planner.search.mesh_levels import Tree
from whale.planner.search.space import Arrangement

GOOD_GAP = 0.01
_EFFORT = 1.2e6  # of `SearchCache.effort`: beyond this a good gap ends the search
_EXTRA_EFFORT = 1.5e5  # the same, for other cuts and shardings of candidates that are priced already
_PATIENCE = 10  # without a good gap, it goes on for so many times as long
_ROOT_EFFORT, _MOST_ROOTS = 1e4, 5000  # and by so much longer for each arrangement, of which large clusters have many
_DIVE_EFFORT = 2e5
_SURVEY_HASTE, _SURVEY_STEPS = 0.9, 100  # for each arrangement
_PROMISING = 1.05  # times the lowest bound
_FEW_STAGES = 8
_LATE_S = 0.7  # for a survey when the time is up
# A dive multiplies a bound by one of these for each level that it has come down. The last is for when time is up.
_HASTES = (0.98, 0.95, 0.9, 0.7, 0.4)
_SAMPLED_DEVICES = 64  # enough to tell one order of a cluster's kinds from another
_TIE = 1 - 1e-9


class _Node(NamedTuple):
    value: float  # the bound, in the goal's terms
    order: int
    branch: Branch
    arrangement: Arrangement


_Waiting = tuple[float, int, _Node]


def _in_haste(nodes: Iterable[_Node], haste: float) -> list[_Waiting]:
    """A heap, in which a node counts as better for each level that it has come down."""
    factors = [haste**level for level in Level]
    found = [(node.value * factors[node.branch.level], node.order, node) for node in nodes]
    heapq.heapify(found)
    return found


class Found(NamedTuple):
    value: float  # in the goal's terms
    simulation: Simulation


class Search:
    def __init__(
        self, tree: Tree, arrangements: Iterable[Arrangement], goal: Goal, progress: Callable[[str], None]
    ) -> None:
        self._cache, self._goal, self._progress, self._margin = tree.cache, goal, progress, tree.margin
        self._order = count()
        self._open: list[_Node] = []
        self._extra: list[_Node] = []  # opened only when no other branch could be better
        self._rates: dict[Arrangement, tuple[float, float]] = {}  # `Goal.rate` and `Goal.longest_s`
        self.found: dict[object, Found] = {}  # the best that fits, for each arrangement
        self.value = inf
        self.best: Simulation | None = None
        self.ran_out_of_time = False
        self._deadline = inf
        self._terms = functools.cache(lambda devices: (goal.rate(devices), goal.longest_s(devices)))
        for arrangement in arrangements:
            self.add(arrangement, tree.roots(arrangement))

    def add(self, arrangement: Arrangement, roots: Iterable[Branch]) -> None:
        # The tree's bounds leave out that CPU stages use the cores of those that wait.
        cluster, (rate, longest_s) = self._cache.cluster, self._terms(arrangement.devices)
        part = least_part(cluster, arrangement.meshes) if cluster.groups[0].shared_cores else 1.0
        self._rates[arrangement] = rate * part, longest_s / part
        for root in roots:
            self._push(root, arrangement, 0.0)

    @property
    def bound(self) -> float:
        """No plan has a lower value."""
        return min([self.value, *(queue[0].value for queue in (self._open, self._extra) if queue)])

    @property
    def gap(self) -> float:
        return max(0.0, float(self.value / self.bound) - 1) if self.best else 0.0

    @property
    def ranked(self) -> list[Found]:
        return sorted(self.found.values(), key=lambda found: (found.simulation is not self.best, found.value))

    def run(self, deadline: float = inf, effort: float = 1.0) -> Simulation | None:
        """Search until the best plan is proved, or has a good gap after `effort` times the usual work."""
        start, extra, self._deadline = self._cache.effort, 0.0, deadline
        budget = effort * _EFFORT * (1 + len(self._cache.structure.graph.ops) / 10_000)
        for_roots = effort * _ROOT_EFFORT * min(len(self._rates), _MOST_ROOTS)
        next_dive, has_looked, next_hurry = budget / 2, False, (time.monotonic() + deadline) / 2
        while self.bound < self.value * _TIE:
            before, is_good = self._cache.effort, self.bound * (1 + GOOD_GAP) >= self.value
            queue = self._open if self._open and self._open[0].value < self.value * _TIE else self._extra
            self.ran_out_of_time = time.monotonic() > deadline
            patience = 1 if is_good else _PATIENCE
            is_spent = before - start > budget * patience + (0 if is_good else for_roots)
            is_spent |= self.best is not None and queue is self._extra and extra > _EXTRA_EFFORT * patience
            if self.best is None and (self.ran_out_of_time or before - start > 2 * budget + for_roots):
                if self.ran_out_of_time:
                    self._survey(_LATE_S)
                if not self.dive(budget):
                    break
            elif self.ran_out_of_time or (is_spent and has_looked):
                break
            elif is_spent:  # a plan that lies closer to the bound may be only a few steps away
                has_looked = not self.dive(budget / 8, better=True)
            elif time.monotonic() > next_hurry and not is_good:  # the best plan so far will be the answer
                self._survey((deadline - time.monotonic()) / 2)
                self.dive(better=True)
                next_hurry = (2 * time.monotonic() + deadline) / 3
            elif before - start > next_dive and not is_good:
                self.dive(budget / 4, better=True)
                next_dive = 2 * (self._cache.effort - start)
            else:
                self._expand(heapq.heappop(queue))
                if queue is self._extra or extra > 0:
                    extra += self._cache.effort - before
        return self.best

    def _survey(self, seconds: float) -> None:
        """Follow a spread of promising arrangements down to a leaf each, so that a dive in haste finds a good one.

        The lowest bounds would mislead it, since they are often just the loosest. The time counts from the end of the
        first step down, which may have to analyse the graph.
        """
        nodes, most, stop = dict[Arrangement, list[_Node]](), _PROMISING * self.bound, inf
        for node in sorted(self._open):
            nodes.setdefault(node.arrangement, []).append(node)
        near = [found for found, (first, *_) in nodes.items() if first.value <= most]
        random.Random(0).shuffle(near)
        node_size, haste = self._cache.cluster.groups[0].devices, _SURVEY_HASTE
        for arrangement in sorted(near, key=lambda found: (found.tp > node_size, found.stages > _FEW_STAGES)):
            waiting, steps = _in_haste(nodes[arrangement], haste), 0
            while waiting and not waiting[0][-1].branch.leaf and steps < _SURVEY_STEPS and time.monotonic() < stop:
                self._expand_first(waiting, haste)
                if (steps := steps + 1) > Level.FAMILY:
                    stop = min(stop, time.monotonic() + seconds)
            nodes[arrangement] = [node for _, _, node in waiting]
        self._open = sorted(chain(*nodes.values()))

    def _expand_first(self, waiting: list[_Waiting], haste: float) -> None:
        """The caller keeps all open nodes, and then puts them back."""
        self._open = []
        self._expand(heapq.heappop(waiting)[-1])
        for child in _in_haste(self._open, haste):
            heapq.heappush(waiting, child)

    def dive(self, effort: float = _DIVE_EFFORT, better: bool = False, deadline: float = inf) -> bool:
        """Look for a `better` plan, or else for one in an arrangement that has none yet. Return whether it found one.

        Branches that have come further down count as better than their bounds, and the more so the longer it takes.
        """
        known, value = len(self.found), self.value

        def has_found() -> bool:
            return self.value < value if better else len(self.found) > known

        def is_useless(node: _Node) -> bool:
            return node.value >= value if better else known > 0 and _key(node.arrangement) in self.found

        def goes_on(start: float, haste: float) -> bool:
            """After the deadline, only a search without any plan does, and then in the greatest haste."""
            is_late = time.monotonic() > min(deadline, self._deadline)
            self.ran_out_of_time |= is_late
            if is_late:
                return not known and haste == _HASTES[-1] and self._cache.effort < start + effort
            return self._cache.effort < start + effort / len(_HASTES)

        for haste in _HASTES:
            if has_found():
                break
            start, aside = self._cache.effort, []
            waiting = _in_haste(self._open, haste)
            while waiting and not has_found() and goes_on(start, haste):
                if is_useless(waiting[0][-1]):
                    aside.append(heapq.heappop(waiting)[-1])
                else:
                    self._expand_first(waiting, haste)
            self._open = aside + [node for _, _, node in waiting]
            heapq.heapify(self._open)
        return has_found()

    def _push(self, branch: Branch, arrangement: Arrangement, least: float) -> None:
        rate, longest_s = self._rates[arrangement]
        if branch.bound_s * _TIE <= longest_s:
            node = _Node(max(least, branch.bound_s * rate), next(self._order), branch, arrangement)
            heapq.heappush(self._extra if branch.is_extra else self._open, node)

    def _expand(self, node: _Node) -> None:
        branch, arrangement = node.branch, node.arrangement
        rate, longest_s = self._rates[arrangement]
        argument = min(self.value / rate if rate else inf, longest_s)
        if branch.level == Level.ARRANGEMENT:
            self._progress(f"Trying dp={arrangement.dp}, tp={arrangement.tp}, pp={arrangement.stages}")
        if branch.leaf:
            simulation = self._cache.simulate(branch.leaf)
            if has_room(simulation, self._margin):
                return self.offer(simulation)
            argument = excess_bytes(simulation, self._margin)
        for child in branch.expand(argument):
            # A branch back up the tree changes a saver or the shares, so its parent's bound says nothing of it.
            goes_up = branch.level >= Level.QUICK and child.level <= min(branch.level, Level.EXACT)
            self._push(child, arrangement, 0.0 if goes_up else node.value)
        return None

    def offer(self, simulation: Simulation) -> None:
        """Keep a plan if it leaves the margin, meets the goal's limits and is the best of its arrangement."""
        step_s, devices = simulation.estimate.step_time_s, simulation.devices
        key, value = _key(Arrangement.of(simulation.program.assignment.meshes)), step_s * self._goal.rate(devices)
        is_allowed = has_room(simulation, self._margin) and step_s <= self._goal.longest_s(devices)
        if is_allowed and (key not in self.found or value < self.found[key].value * _TIE):
            self.found[key] = Found(value, simulation)
            if value < self.value * _TIE:
                self.value, self.best = value, simulation


def excess_bytes(simulation: Simulation, margin: float) -> float:
    """How far the fullest device reaches into the margin."""
    memories = (stage.memory for stage in simulation.stages)
    return max(memory.peak_bytes - memory.capacity_bytes * (1 - margin) for memory in memories)


def has_room(simulation: Simulation, margin: float) -> bool:
    return simulation.estimate.fits and excess_bytes(simulation, margin) <= 0


def _key(arrangement: Arrangement) -> object:
    """Equal for plans on the same meshes, however those share out their experts and their state."""
    sizes = ((len(group.devices) // group.mesh_size, (group.dp, group.tp)) for group in arrangement.groups)
    shapes = tuple(shape for count, shape in sizes for _ in range(count))
    devices = arrangement.devices
    return len(devices), tuple(devices[:: len(devices) // _SAMPLED_DEVICES + 1]), shapes
