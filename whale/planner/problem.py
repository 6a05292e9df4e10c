"""A model, its batch and a cluster, with the searches that can be run on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import gcd, inf

from whale.costmodel.confidence import memory_margin
from whale.costmodel.host_memory import fullest_host, within_hosts
from whale.costmodel.simulate import Simulation, simulate
from whale.errors import InputError
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim
from whale.ir.profile import Profile
from whale.ir.program import Assignment
from whale.ir.strategy import LayerPin, Offload, Strategy
from whale.ir.structure import Structure
from whale.planner.cache import SearchCache
from whale.planner.search import pinned
from whale.planner.search.annotated import Annotated, read_annotations, with_layer_pins
from whale.planner.search.branch_and_bound import Search
from whale.planner.search.goal import Goal
from whale.planner.search.mesh_levels import Tree
from whale.planner.search.outlined import with_open_keys_off
from whale.planner.search.rules import divisors
from whale.planner.search.space import Arrangement
from whale.planner.tables.folding import Folding

_SIDE_EFFORT = 0.25  # of a full search's, for a baseline or a hint


@dataclass(frozen=True, eq=False)
class Problem:
    profile: Profile
    cluster: Cluster
    batch_size: int
    local_batch_norm: bool = False
    layer_pins: tuple[LayerPin, ...] = ()
    memory_margin: float | None = None  # the part of each device's memory that a search leaves free
    progress: Callable[[str], None] = field(default=lambda _: None, repr=False)

    @cached_property
    def folding(self) -> Folding:
        graph = with_layer_pins(self.profile.at(self.batch_size), self.layer_pins)
        return Folding(Structure(graph.with_local_statistics() if self.local_batch_norm else graph))

    @cached_property
    def cache(self) -> SearchCache:
        return SearchCache(self.folding, self.cluster, (self.profile.architecture or {}).get("family"))

    @property
    def margin(self) -> float:
        return memory_margin(self.cluster) if self.memory_margin is None else self.memory_margin

    @cached_property
    def annotated(self) -> Annotated | None:
        return read_annotations(self.folding.structure)

    @property
    def has_batch_norm(self) -> bool:
        return any(op.trait == "statistic" for op in self.folding.structure.graph.ops)

    def on(self, cluster: Cluster) -> Problem:
        """The same model on another cluster. The analysis of its graph is kept."""
        other = replace(self, cluster=cluster)
        vars(other)["folding"] = self.folding
        return other

    def with_margin(self, margin: float) -> Problem:
        other = replace(self, memory_margin=margin)
        vars(other).update(folding=self.folding, cache=self.cache)
        return other

    def reusing(self, earlier: Problem | None) -> Problem:
        """This problem, with what still holds of all that an earlier one has worked out."""
        if earlier is None or earlier.profile is not self.profile:
            return self
        options = (option.name for option in fields(self) if option.name not in ("profile", "cluster", "progress"))
        if any(getattr(earlier, name) != getattr(self, name) for name in options):
            return self
        is_same_cluster = earlier.cluster == self.cluster and earlier.cluster.op_times == self.cluster.op_times
        return earlier if is_same_cluster else earlier.on(self.cluster)

    def with_local_batch_norm(self) -> Problem:
        return replace(self, local_batch_norm=True)

    def tree(self, pins: Strategy, uniform: bool = False) -> Tree:
        return Tree(self.cache, pins, None if uniform else self.annotated, uniform, self.margin)

    def search(self, tree: Tree, aim: Aim | None = None, keep: Callable[[Arrangement], bool] | None = None) -> Search:
        goal = Goal(self.cluster, aim or Aim())
        return Search(tree, filter(keep, tree.arrangements(goal.weighs_cost)), goal, self.progress)

    def quickly(
        self, tree: Tree, deadline: float = inf, keep: Callable[[Arrangement], bool] | None = None
    ) -> Simulation | None:
        """The fastest plan that a short search finds, in the arrangements that `keep` accepts."""
        return self.search(tree, None, keep).run(deadline, _SIDE_EFFORT)

    def simulate(self, assignment: Assignment) -> Simulation:
        cluster = self.cluster
        return within_hosts(simulate(self.folding.structure, assignment, cluster), cluster)

    def outside(self, simulation: Simulation) -> list[str]:
        """The rules of the runtime's stack that a plan breaks."""
        return self.cache.limits.broken_by(simulation.program.assignment) if self.cache.limits else []

    def leanest(self, pins: Strategy) -> Simulation:
        """The plan that needs the least memory. It offloads as much as the hosts can hold."""
        found = pinned.leanest(self.tree(pins))
        lesser: tuple[Offload, ...] = self.tree(pins).rules.levels("offload")[:-1]
        for offload in reversed(lesser):
            if fullest_host(found.program, self.cluster).shortfall_bytes:
                found = pinned.leanest(self.tree(replace(pins, offload=offload)))
        return found

    def named(self, strategy: Strategy) -> Simulation:
        """Price a strategy whose missing keys are off."""
        if strategy.outline:
            tree = self.with_margin(0).tree(with_open_keys_off(strategy, self.batch_size))
            return self.search(tree).run(inf) or pinned.named(tree)
        if self.annotated is None or strategy.has_degrees:
            tp, (cp, ep, etp, _) = strategy.tp or 1, strategy.division
            if etp is None and self.cache.limits and self.cache.limits.keeps_experts_whole(tp, ep):
                strategy, etp = replace(strategy, etp=1), 1
            # Without dp, there are just the replicas that the experts need.
            others = cp * tp if etp == 1 or (etp is None and ep % tp == 0) else cp
            strategy = replace(strategy, dp=strategy.dp or ep // gcd(ep, others), tp=tp, pp=strategy.pp or 1, cp=cp)
        for key, needed in (("shard_group", "zero"), ("recompute_blocks", "recompute")):
            if getattr(strategy, key) and getattr(strategy, needed) is None:
                raise InputError(f"{key} says how far {needed} applies, and the strategy leaves that off. Add it.")
        limits, is_open = self.cache.limits, strategy.sequence_parallel is None
        if limits and is_open and "sequence" in dict(limits.faults(replace(strategy, sequence_parallel=False))):
            strategy = replace(strategy, sequence_parallel=True)  # it is a part of that stack's tp
        return pinned.named(Tree(self.cache, strategy, self.annotated, uniform=True, within_stack=False))

    @cached_property
    def baselines(self) -> dict[str, Simulation]:
        return self.find_baselines(inf)

    def find_baselines(self, deadline: float) -> dict[str, Simulation]:
        """One device, and even data parallelism. They may accumulate, recompute and use ZeRO, but not offload."""
        found, most = {}, min(self.cluster.size, self.batch_size)
        if self.cache.limits:
            most = max(dp for dp in divisors(self.batch_size) if dp <= most)
        for name, dp in (("one device", 1), ("data parallel", most)):
            pins = Strategy(dp=dp, tp=1, pp=1, cp=1, ep=1, offload="none")
            tree = self.tree(pins, uniform=True)
            found[name] = self.quickly(tree, deadline) or self.named(pins)
        return found

    def uniform_hybrid(self, deadline: float) -> Simulation | None:
        """The best plan with tp, pp or cp that a strategy can name."""
        tree = self.tree(Strategy(), uniform=True)
        return self.quickly(tree, deadline, lambda found: len(found.devices) > found.dp)
