"""Build and price one candidate: shard with CP-SAT, tabulate, and cut with the stage DP. Everything is cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from whale.costmodel.hardware import Site
from whale.inputs.strategy import Strategy
from whale.ir.cluster import Cluster
from whale.ir.program import Assignment, Program
from whale.ir.storage import Savers
from whale.ir.structure import Structure
from whale.ir.units import BATCH, NOTHING
from whale.planner import sharding, space
from whale.planner.annotated import Annotated
from whale.planner.folding import Folding
from whale.planner.space import Degrees
from whale.planner.stages import Goal, Pipeline, StageCosts, candidate_cuts, cut_stages, cuts_for_layers
from whale.planner.tables import Table, tabulate


class Setting(NamedTuple):
    degrees: Degrees
    rows: int  # samples in a micro-batch, over all replicas
    savers: Savers
    interleave: int = 1


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    assignment: Assignment
    step_s: float
    excess_bytes: float


class Candidates:
    def __init__(self, structure: Structure, cluster: Cluster, annotated: Annotated | None) -> None:
        self._structure, self._cluster, self._annotated = structure, cluster, annotated
        self.count = 0
        self._folding, self._order = Folding(structure), space.device_order(cluster)
        self._solutions: dict[object, sharding.Splits | None] = {}
        self._tables: dict[object, Table] = {}
        self._alike: dict[object, Table] = {}

    def table_like(self, setting: Setting) -> Table | None:
        """An earlier table for the same shards, whatever its outer axis."""
        return self._alike.get((_shards(setting), setting.savers))

    def evaluate(self, setting: Setting, pins: Strategy, goal: Goal) -> Candidate | None:
        self.count += 1
        degrees, rows, savers, interleave = setting
        structure, schedule = self._structure, pins.schedule or "1f1b"
        if degrees.annotated:
            assert self._annotated is not None
            meshes, cuts = self._annotated.meshes(self._order, degrees), self._annotated.cuts
        else:
            meshes = space.meshes_for(self._order, degrees)
            stages = degrees.pp * interleave
            cuts = cuts_for_layers(structure, pins.layers) if pins.layers else candidate_cuts(structure, stages)
        used = sum(len(mesh.devices) for mesh in meshes)
        sites = [Site(self._cluster, mesh, used) for mesh in meshes]
        widest = max(sites, key=lambda site: site.mesh.shape[1])
        # The fastest sharding first; if that does not fit, the fastest within the memory.
        for limited in (False, True) if goal == "fit" and degrees.tp > 1 and degrees.pp == 1 else (False,):
            splits = self._sharding(setting, widest, limited)
            if splits is None:
                continue
            kinds = {site.kind: site for site in reversed(sites)}
            costs = {
                kind: StageCosts(structure, self._table(setting, site, splits), cuts) for kind, site in kinds.items()
            }
            pipeline = Pipeline(sites, [costs[site.kind] for site in sites], rows, schedule, interleave)
            if cut := cut_stages(structure, pipeline, cuts, goal):
                micro_batch = None if rows == structure.graph.batch_size else rows
                assignment = Assignment(meshes * interleave, cut.starts, splits, micro_batch, schedule, savers)
                return Candidate(setting, assignment, cut.step_s, cut.excess_bytes)
        return None

    def _sharding(self, setting: Setting, site: Site, limited: bool) -> sharding.Splits | None:
        degrees, rows, savers, _ = setting
        if site.mesh.shape[1] == 1:
            return sharding.uniform(self._folding)
        key = ((degrees, rows) if degrees.hybrid else _shards(setting), savers.sequence_parallel, limited and savers)
        if key not in self._solutions:
            priced = savers if limited else Savers(sequence_parallel=savers.sequence_parallel)
            options = sharding.options_for(self._folding, site.mesh.shape[1], degrees.hybrid)
            if degrees.annotated and self._annotated:
                options = self._annotated.restrict(self._folding, degrees)
            problem = sharding.formulate(self._folding, site, rows, options, priced)
            budget = 0.9 * (site.capacity_bytes - site.reserve_bytes) if limited else None  # the rest: temporaries
            splits = sharding.solve(self._folding, problem, budget, savers.recompute != "full")
            plain = splits and all(split[1] in (BATCH, NOTHING) for split in splits.values())
            # A hybrid that splits no weight is data parallelism, which other degrees cover.
            self._solutions[key] = None if plain and degrees.hybrid and not degrees.annotated else splits
        return self._solutions[key]

    def _table(self, setting: Setting, site: Site, splits: sharding.Splits) -> Table:
        key = (site.kind, setting.rows, setting.savers, tuple(splits.values()))
        if key not in self._tables:
            assignment = Assignment((site.mesh,), (0,), splits, savers=setting.savers)
            self._tables[key] = tabulate(self._folding, site, Program(self._structure, assignment, setting.rows))
            self._alike.setdefault((_shards(setting), setting.savers), self._tables[key])
        return self._tables[key]


def _shards(setting: Setting) -> object:
    degrees = setting.degrees
    return degrees.tp, degrees.hybrid, -(-setting.rows // degrees.dp), degrees.dp > 1
