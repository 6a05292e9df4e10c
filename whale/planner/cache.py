"""Everything that searches of one graph on one cluster share: its tables, solvers and simulations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from whale.costmodel.host_memory import within_hosts
from whale.costmodel.runtimes import runtime_of
from whale.costmodel.simulate import Simulation, simulate
from whale.ir.cluster import Cluster, Device
from whale.ir.layout import Mesh
from whale.ir.microbatches import CoupledError
from whale.ir.program import Assignment
from whale.ir.stacks import STACKS, Limits
from whale.ir.strategy import Recompute, Savers
from whale.planner.sharding.costs import ShardingCosts
from whale.planner.sharding.ilp import Solver
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import WHOLE_LABEL, Folding, Labels
from whale.planner.tables.least_costs import LeastTables
from whale.planner.tables.pricing import Pricing, VariablePrice
from whale.planner.tables.ranges import Band, Path, Spans
from whale.planner.tables.seats import Seat, Seating, joined
from whale.planner.tables.unit_costs import Tables

_FEW_OPS = 64


class SearchCache:
    def __init__(self, folding: Folding, cluster: Cluster, family: str | None = None) -> None:
        """`family` is that of the model's config."""
        self.folding, self.structure, self.cluster = folding, folding.structure, cluster
        self.batch_size = self.structure.graph.batch_size
        self.is_small = len(folding.ops) <= _FEW_OPS
        stack = STACKS.get(runtime_of(cluster).stack or "")
        self.limits = Limits(stack, self.structure, family) if stack else None
        self.seating = Seating(cluster)
        self.pricing = Pricing(folding)
        self.tables = Tables(self.pricing)
        self.least_tables = LeastTables(self.tables)
        self.micro_batch_obstacle: CoupledError | None = None
        try:
            self._host_ops = self.structure.micro_batched.host_ops
        except CoupledError as error:
            self.micro_batch_obstacle, self._host_ops = error, self.structure.whole_batch.host_ops
        # The pipelines and the search fill these, each with the results of its method of the same name.
        self.transfers_s: dict[object, np.ndarray] = {}
        self.second_holder: dict[object, VariablePrice] = {}
        self.even_path: dict[object, Path] = {}
        self.layout_paths: dict[object, list[Path]] = {}
        self.replicas: dict[object, Any] = {}
        self.passes: dict[object, Any] = {}
        self.holdings: dict[object, Any] = {}
        self.turnings: dict[object, Any] = {}
        self.pools: dict[object, Any] = {}
        self.fastest: dict[object, list[Labels]] = {}
        self.least_step_s: dict[object, tuple[float, float]] = {}
        self._solvers: dict[object, Solver] = {}
        self._simulated: dict[object, Simulation] = {}
        self._least: dict[int, np.ndarray] = {}
        self._effort = 0.0
        self.cuts = cache(lambda *units: Cuts(folding, np.array(units), self._host_ops))
        self.band, self.spans = cache(Band), cache(Spans)
        self.sample_bytes, self.progress = cache(self._sample_bytes), cache(self._progress)

    def alone(self, group: int, devices_used: int) -> Seat:
        """One device of a group of nodes."""
        return self.seating.seats(Mesh.of(self.cluster.devices_of(group)[:1]), devices_used)[0]

    def least_s(self, seat: Seat) -> np.ndarray:
        """For each unit, a lower bound on the time that devices of this kind spend on it in a step, together."""
        if seat.engine not in self._least:
            passes = self.pricing.least_s(seat).T
            self._least[seat.engine] = np.sum([np.bincount(self.folding.position_of_op, row) for row in passes], axis=0)
        return self._least[seat.engine]

    @cached_property
    def speeds(self) -> np.ndarray:
        """For each group of nodes, how many steps one device could take in a second."""
        columns = (self.least_s(self.alone(group, 1)) for group in range(len(self.cluster.groups)))
        return np.array([1 / (column @ self.folding.copies or 1) for column in columns])

    @cached_property
    def kinds(self) -> list[Sequence[int]]:
        """The devices of each kind: the fastest kind first, and in it the best connected nodes."""
        groups, found = self.cluster.groups, dict[Device, list[range]]()
        order = sorted(
            range(len(groups)), key=lambda g: (-self.speeds[g], -groups[g].devices, -groups[g].network.bytes_per_s)
        )
        for group in order:
            found.setdefault(groups[group].device, []).append(self.cluster.devices_of(group))
        return list(map(joined, found.values()))

    def _progress(self, cuts: Cuts) -> np.ndarray:
        """For each cut, the part of the model's least time that lies before it."""
        before = cuts.counts @ self.least_s(self.alone(0, 1))
        return before / before[-1] if before[-1] else np.linspace(0, 1, cuts.count)

    def _sample_bytes(self, recompute: Recompute, attention_blocks: bool = False) -> float:
        """What one sample keeps between its two passes, if no device holds a copy of what another does."""
        rows = self.batch_size if self.micro_batch_obstacle else 1
        labels = (WHOLE_LABEL,) * len(self.folding.leaders)
        savers = Savers(recompute, attention_blocks=attention_blocks)
        return self.tables.table(self.alone(0, 1), rows, labels, savers).kept_batch_bytes / rows

    def solver(self, seat: Seat, rows: int, savers: Savers) -> Solver:
        """A large graph has one template for all meshes and sizes, since its tables only guide the solver."""
        key = self.pricing.template_key(seat, rows, savers)
        if not self.is_small:
            has_dp = self.batch_size > 1
            key = key._replace(has_micro_batches=has_dp and not self.micro_batch_obstacle, has_dp=has_dp)
        if key not in self._solvers:
            self._solvers[key] = Solver(ShardingCosts(self.pricing, key))
        return self._solvers[key]

    def simulate(self, assignment: Assignment) -> Simulation:
        key = (replace(assignment, splits=()), tuple(assignment.splits.values()))  # type: ignore[arg-type]
        if key not in self._simulated:
            found = within_hosts(simulate(self.structure, assignment, self.cluster), self.cluster)
            self.spend(
                150 * len(self.folding.ops)
                + 10 * len(self.structure.graph.ops)
                + 8 * sum(map(len, found.timeline))
                + 1000
            )
            self._simulated[key] = found
        return self._simulated[key]

    def forget_simulations(self) -> None:
        self._simulated.clear()

    def spend(self, effort: float) -> None:
        self._effort += effort

    @property
    def effort(self) -> float:
        """The work done so far, in rough microseconds. It is counted and not timed, so a search always ends alike."""
        ops, solvers = len(self.folding.ops), self._solvers.values()
        solving = sum(150 * ops + 40 * solver.costs.cells * solver.solves for solver in solvers)
        tables = 35 * self.pricing.calls + 10 * ops * self.tables.lowerings
        return self._effort + tables + solving + self.seating.devices_seated
