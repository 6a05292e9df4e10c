"""The search: for each set of degrees and each micro-batch size, shard with CP-SAT, then cut with the stage DP."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from whale.costmodel.hardware import Site
from whale.costmodel.simulate import Simulation, simulate
from whale.errors import InputError
from whale.inputs.strategy import Strategy
from whale.ir.cluster import Cluster
from whale.ir.microbatches import CoupledError
from whale.ir.program import Assignment, Program
from whale.ir.structure import Structure
from whale.ir.units import BATCH, NOTHING
from whale.planner import sharding, space
from whale.planner.folding import Folding
from whale.planner.space import Degrees
from whale.planner.stages import Goal, StageCosts, candidate_cuts, cut_stages, cuts_for_layers
from whale.planner.tables import Table, tabulate

FINALISTS = 4


@dataclass(frozen=True)
class Candidate:
    assignment: Assignment
    step_s: float
    excess_bytes: float


class Search:
    def __init__(self, structure: Structure, cluster: Cluster, progress: Callable[[str], None]) -> None:
        self.structure, self.cluster, self._progress = structure, cluster, progress
        self.candidates = 0
        self.bound_s = space.lower_bound_s(structure, cluster)
        self._folding, self._order = Folding(structure), space.device_order(cluster)
        self._solutions: dict[object, sharding.Splits | None] = {}
        self._tables: dict[object, Table] = {}
        self._known: dict[object, Table] = {}  # an earlier table for the same shards, whatever its outer axis
        self._simulated: dict[object, Simulation] = {}
        self.micro_batch_obstacle: CoupledError | None = None
        try:
            _ = structure.micro_batched
        except CoupledError as error:
            self.micro_batch_obstacle = error

    def best(
        self, pins: Strategy, count: int = FINALISTS, deadline: float = float("inf"), closest: bool = True
    ) -> list[Simulation]:
        """Return the fastest plans that fit, the best first. If none does, return the `closest` one, or nothing."""
        space.check_pins(self.structure, self.cluster, pins)
        everything = sorted(
            space.all_degrees(self.structure, self.cluster, pins), key=lambda d: (-d.devices, d.pp, d.tp)
        )
        found: list[Candidate] = []
        for degrees in everything:
            if found and time.monotonic() > deadline:
                break
            limit_s = found[count - 1].step_s if len(found) >= count else float("inf")
            if self._optimistic_s(degrees) < limit_s:
                self._progress(f"Trying dp={degrees.dp}, tp={degrees.tp}, pp={degrees.pp}")
                found = sorted(found + self._best_of(degrees, pins, limit_s), key=lambda candidate: candidate.step_s)
        finalists: list[Simulation] = []
        for candidate in found[: 4 * count]:
            if len(finalists) < count and (simulation := self.simulate(candidate.assignment)).estimate.fits:
                finalists.append(simulation)
        if closest and not finalists:
            return [self._smallest(everything, pins)]
        return sorted(finalists, key=lambda simulation: simulation.estimate.step_time_s)

    def priced(self, strategy: Strategy) -> Simulation:
        """Price a strategy whose every key is set, whether it fits or not."""
        assert strategy.dp and strategy.tp and strategy.pp
        space.check_pins(self.structure, self.cluster, strategy)
        degrees = Degrees(strategy.dp, strategy.tp, strategy.pp)
        rows, recompute = self._row_counts(degrees, strategy)[0], strategy.recompute == "full"
        goals: tuple[Goal, ...] = ("fit", "time")
        found = next(filter(None, (self._evaluate(degrees, rows, recompute, strategy, goal) for goal in goals)), None)
        if found is None:
            raise InputError(f"The model has too few places to cut it into {degrees.pp} stages. Lower pp.")
        return self.simulate(found.assignment)

    def simulate(self, assignment: Assignment) -> Simulation:
        key = (replace(assignment, splits=()), tuple(assignment.splits.values()))  # type: ignore[arg-type]
        if key not in self._simulated:
            self._progress("Simulating the best candidates")
            self._simulated[key] = simulate(self.structure, assignment, self.cluster)
        return self._simulated[key]

    def _optimistic_s(self, degrees: Degrees) -> float:
        alike = len({group.device for group in self.cluster.groups}) == 1 and not self.cluster.groups[0].shared_cores
        return self.bound_s * (self.cluster.size / degrees.devices if alike else 1)

    def _row_counts(self, degrees: Degrees, pins: Strategy) -> list[int]:
        """Samples in a micro-batch, over all replicas, from the most to the fewest."""
        batch_size = self.structure.graph.batch_size
        if pins.micro_batch_size:
            rows = min(pins.micro_batch_size * degrees.dp, batch_size)
            if rows < batch_size and self.micro_batch_obstacle:
                raise self.micro_batch_obstacle
            return [rows]
        share = -(-batch_size // degrees.batch_ways)
        sizes = {1 << shift for shift in range(share.bit_length())} | {-(-share // parts) for parts in (2, 4, 8)}
        smaller = [size * degrees.batch_ways for size in sorted(sizes, reverse=True) if size < share]
        return [batch_size] + ([] if self.micro_batch_obstacle else smaller)

    def _best_of(self, degrees: Degrees, pins: Strategy, limit_s: float) -> list[Candidate]:
        best: Candidate | None = None
        for rows in self._row_counts(degrees, pins):
            for recompute in (False, True) if pins.recompute is None else (pins.recompute == "full",):
                if self._is_hopeless(degrees, rows, recompute, min(limit_s, best.step_s) if best else limit_s):
                    continue
                if found := self._evaluate(degrees, rows, recompute, pins, "fit"):
                    best = found if best is None or found.step_s < best.step_s else best
                    if degrees.pp == 1 and not recompute:  # without a bubble, smaller micro-batches gain nothing
                        return [best]
                    break
        return [best] if best else []

    def _is_hopeless(self, degrees: Degrees, rows: int, recompute: bool, limit_s: float) -> bool:
        """Judge from the model's size, and from a table for the same shards, before building a table."""
        count = -(-self.structure.graph.batch_size // rows)
        capacity = degrees.pp * max(group.device.memory_bytes for group in self.cluster.groups)
        if self.structure.static_bytes / degrees.tp > capacity:
            return True
        if self._optimistic_s(degrees) * (count + degrees.pp - 1) / count >= limit_s:
            return True
        table = self._known.get(self._shards(degrees, rows)) if len(self.cluster.groups) == 1 else None
        if table is None or degrees.hybrid or self.cluster.groups[0].shared_cores:
            return False
        pass_s = (table.forward_s.sum() * (1 + recompute) + table.backward_s.sum()) / degrees.pp
        kept = table.checkpoint_bytes if recompute else table.saved_bytes
        return bool(
            (count + degrees.pp - 1) * pass_s >= limit_s or table.static_bytes.sum() / 2 + kept.sum() > capacity
        )

    def _shards(self, degrees: Degrees, rows: int) -> object:
        return degrees.tp, degrees.hybrid, -(-rows // degrees.dp), degrees.dp > 1

    def _smallest(self, everything: list[Degrees], pins: Strategy) -> Simulation:
        """The plan that needs the least memory: the most model parallelism, with the smallest micro-batches."""
        widest: dict[tuple[int, int], Degrees] = {}
        for degrees in everything:
            widest.setdefault((degrees.tp, degrees.pp), degrees)
        split_most = sorted(widest.values(), key=lambda degrees: -degrees.tp * degrees.pp * (not degrees.hybrid))
        found = [
            self._evaluate(degrees, self._row_counts(degrees, pins)[-1], recompute, pins, "memory")
            for degrees in dict.fromkeys([*split_most[:8], *everything[:8]])
            for recompute in ((False, True) if pins.recompute is None else (pins.recompute == "full",))
        ]
        if not any(found):
            raise InputError(f"The strategy's pins leave no plan on {self.cluster.name}. Lower a degree.")
        return self.simulate(min(filter(None, found), key=lambda candidate: candidate.excess_bytes).assignment)

    def _evaluate(self, degrees: Degrees, rows: int, recompute: bool, pins: Strategy, goal: Goal) -> Candidate | None:
        self.candidates += 1
        meshes = space.meshes_for(self._order, degrees)
        sites = [Site(self.cluster, mesh, degrees.devices) for mesh in meshes]
        cuts = (
            cuts_for_layers(self.structure, pins.layers) if pins.layers else candidate_cuts(self.structure, degrees.pp)
        )
        schedule = pins.schedule or "1f1b"
        # The fastest sharding first; if that does not fit, the fastest within the memory.
        for limited in (False, True) if goal == "fit" and degrees.tp > 1 else (False,):
            splits = self._sharding(degrees, sites[0], rows, 0.0 if recompute else 1.0, limited)
            if splits is None:
                continue
            kinds = {site.kind: site for site in reversed(sites)}
            tables = {kind: self._table(degrees, site, rows, splits) for kind, site in kinds.items()}
            costs = {kind: StageCosts(self.structure, table, cuts, recompute) for kind, table in tables.items()}
            cut = cut_stages(self.structure, [costs[site.kind] for site in sites], sites, cuts, rows, schedule, goal)
            if cut:
                whole = rows == self.structure.graph.batch_size
                assignment = Assignment(meshes, cut.starts, splits, None if whole else rows, schedule, recompute)
                return Candidate(assignment, cut.step_s, cut.excess_bytes)
            if degrees.pp > 1:
                break
        return None

    def _sharding(
        self, degrees: Degrees, site: Site, rows: int, saved_copies: float, limited: bool
    ) -> sharding.Splits | None:
        if degrees.tp == 1:
            return sharding.uniform(self._folding)
        key = (degrees, rows) if degrees.hybrid else self._shards(degrees, rows)
        if (key, limited and (saved_copies,)) not in self._solutions:
            problem = sharding.formulate(self._folding, site, rows, degrees.hybrid)
            budget = 0.9 * (site.capacity_bytes - site.reserve_bytes) if limited else None  # the rest: temporaries
            splits = sharding.solve(self._folding, problem, budget, saved_copies)
            if degrees.hybrid and splits and all(split[1] in (BATCH, NOTHING) for split in splits.values()):
                splits = None  # plain data parallelism, which other degrees cover
            self._solutions[key, limited and (saved_copies,)] = splits
        return self._solutions[key, limited and (saved_copies,)]

    def _table(self, degrees: Degrees, site: Site, rows: int, splits: sharding.Splits) -> Table:
        key = (site.mesh.shape, site.kind, rows, tuple(splits.values()))
        if key not in self._tables:
            program = Program(self.structure, Assignment((site.mesh,), (0,), splits), rows)
            self._tables[key] = tabulate(self._folding, site, program)
            self._known.setdefault(self._shards(degrees, rows), self._tables[key])
        return self._tables[key]
