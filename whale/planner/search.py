"""The search, in three rounds: degrees and micro-batches, then memory savers for the best, then the simulator."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from whale.costmodel.simulate import Simulation, simulate
from whale.errors import InputError
from whale.inputs.strategy import Strategy
from whale.ir.cluster import Cluster
from whale.ir.microbatches import CoupledError
from whale.ir.program import Assignment
from whale.ir.storage import Savers
from whale.ir.structure import Structure
from whale.planner import space
from whale.planner.annotated import read_annotations
from whale.planner.candidates import Candidate, Candidates, Setting
from whale.planner.space import Degrees
from whale.planner.stages import Goal

FINALISTS = 4
# What to fall back on, in turn, while nothing fits.
_RELIEF = (Savers(), Savers(zero=3), Savers(zero=3, offload="optimizer"), Savers(zero=3, offload="all"))


class Search:
    def __init__(self, structure: Structure, cluster: Cluster, progress: Callable[[str], None]) -> None:
        self.structure, self.cluster, self._progress = structure, cluster, progress
        self.bound_s = space.lower_bound_s(structure, cluster)
        self.annotated = read_annotations(structure)
        self.candidates = Candidates(structure, cluster, self.annotated)
        self._capacity = max(group.device.memory_bytes for group in cluster.groups)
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
        everything = sorted(self._degrees(pins), key=lambda degrees: (-degrees.devices, degrees.pp, degrees.tp))
        # A CPU's host has no other memory to offload to.
        offloads = all(group.device.kind == "gpu" for group in self.cluster.groups) and closest
        reliefs = list(dict.fromkeys(pins.savers(relief) for relief in _RELIEF if offloads or relief.offload == "none"))
        finalists: list[Simulation] = []
        for relief in reliefs:
            found = self._first_round(everything, pins, relief, count, deadline)
            refined = [self._refined(candidate, pins, deadline) for candidate in found[:count]]
            tried: set[Degrees] = set()
            for candidate in sorted(refined + found, key=lambda candidate: candidate.step_s)[: 6 * count]:
                wanted = len(finalists) < count and candidate.setting.degrees not in tried
                if wanted and (simulation := self.simulate(candidate.assignment)).estimate.fits:
                    tried.add(candidate.setting.degrees)
                    finalists.append(simulation)
            if finalists:
                return sorted(finalists, key=lambda simulation: simulation.estimate.step_time_s)
        return [self._smallest(everything, pins, reliefs[-1])] if closest else []

    def priced(self, strategy: Strategy) -> Simulation:
        """Price a strategy whose missing keys are off, whether it fits or not."""
        if not self._is_annotated(strategy):
            strategy = replace(strategy, dp=strategy.dp or 1, tp=strategy.tp or 1, pp=strategy.pp or 1)
        degrees = max(self._degrees(strategy), key=lambda found: found.devices)
        setting = Setting(degrees, self._row_counts(degrees, strategy)[0], strategy.savers(), strategy.interleave or 1)
        goals: tuple[Goal, ...] = ("fit", "time")
        found = next(filter(None, (self.candidates.evaluate(setting, strategy, goal) for goal in goals)), None)
        if found is None:
            raise InputError(f"The model has too few places to cut it into {degrees.pp} stages. Lower pp.")
        return self.simulate(found.assignment)

    def simulate(self, assignment: Assignment) -> Simulation:
        key = (replace(assignment, splits=()), tuple(assignment.splits.values()))  # type: ignore[arg-type]
        if key not in self._simulated:
            self._progress("Simulating the best candidates")
            self._simulated[key] = simulate(self.structure, assignment, self.cluster)
        return self._simulated[key]

    def _is_annotated(self, pins: Strategy) -> bool:
        return self.annotated is not None and not pins.has_degrees

    def _degrees(self, pins: Strategy) -> Iterator[Degrees]:
        if self.annotated and self._is_annotated(pins):
            return self.annotated.all_degrees(self.cluster, pins)
        space.check_pins(self.structure, self.cluster, pins)
        return space.all_degrees(self.structure, self.cluster, pins)

    def _first_round(
        self, everything: list[Degrees], pins: Strategy, relief: Savers, count: int, deadline: float
    ) -> list[Candidate]:
        found: list[Candidate] = []
        for degrees in everything:
            if found and time.monotonic() > deadline:
                break
            limit_s = found[count - 1].step_s if len(found) >= count else float("inf")
            if self._optimistic_s(degrees) < limit_s:
                self._progress(f"Trying dp={degrees.dp}, tp={degrees.tp}, pp={degrees.pp}")
                crowded = self.structure.static_bytes / (degrees.tp * degrees.pp) > self._capacity / 4
                base = replace(relief, zero=1) if crowded and degrees.batch_ways > 1 and not relief.zero else relief
                ladder = list(dict.fromkeys(map(pins.savers, (base, replace(base, recompute="full")))))
                best = self._best_rows(degrees, ladder, pins.interleave or 1, pins, limit_s)
                found = sorted([*found, *filter(None, [best])], key=lambda candidate: candidate.step_s)
        return found

    def _refined(self, best: Candidate, pins: Strategy, deadline: float) -> Candidate:
        """Change one saver at a time, and keep a change that gains at least a little."""
        degrees = best.setting.degrees
        changes: list[dict[str, object]] = [{"sequence_parallel": True}] * (degrees.tp > 1 and not degrees.hybrid)
        changes += [{"zero": level} for level in (1, 2, 3) if degrees.batch_ways > 1]
        changes += [{"recompute": "selective"}, {"recompute": "none"}, {}]
        for change in changes:
            savers = pins.savers(replace(best.setting.savers, **change))  # type: ignore[arg-type]
            may_interleave = degrees.pp > 1 and not (change or pins.interleave or pins.layers or degrees.annotated)
            interleave = 2 if may_interleave and self.structure.weighted_units >= 2 * degrees.pp else None
            if (savers != best.setting.savers or interleave) and time.monotonic() < deadline:
                limit_s = 0.99 * best.step_s
                found = self._best_rows(degrees, [savers], interleave or best.setting.interleave, pins, limit_s)
                best = found if found and found.step_s < limit_s else best
        return best

    def _best_rows(
        self, degrees: Degrees, ladder: list[Savers], interleave: int, pins: Strategy, limit_s: float
    ) -> Candidate | None:
        """Try each size of micro-batch with the first savers of `ladder` that fit."""
        best: Candidate | None = None
        for rows in self._row_counts(degrees, pins):
            for savers in ladder:
                setting = Setting(degrees, rows, savers, interleave)
                if self._is_hopeless(setting, min(limit_s, best.step_s) if best else limit_s):
                    continue
                if found := self.candidates.evaluate(setting, pins, "fit"):
                    best = found if best is None or found.step_s < best.step_s else best
                    if degrees.pp == 1 and savers == ladder[0]:  # without a bubble, smaller ones gain nothing
                        return best
                    break
        return best

    def _optimistic_s(self, degrees: Degrees) -> float:
        alike = len({group.device for group in self.cluster.groups}) == 1 and not self.cluster.groups[0].shared_cores
        return self.bound_s * (self.cluster.size / degrees.devices if alike and not degrees.annotated else 1)

    def _row_counts(self, degrees: Degrees, pins: Strategy) -> list[int]:
        """Samples in a micro-batch, over all replicas, from the most to the fewest."""
        batch_size = self.structure.graph.batch_size
        if pins.micro_batch_size:
            rows = min(pins.micro_batch_size * degrees.batch_ways, batch_size)
            if rows < batch_size and self.micro_batch_obstacle:
                raise self.micro_batch_obstacle
            return [rows]
        share = -(-batch_size // degrees.batch_ways)
        sizes = {1 << shift for shift in range(share.bit_length())} | {-(-share // parts) for parts in (2, 4, 8)}
        smaller = [size * degrees.batch_ways for size in sorted(sizes, reverse=True) if size < share]
        return [batch_size] + ([] if self.micro_batch_obstacle else smaller)

    def _is_hopeless(self, setting: Setting, limit_s: float) -> bool:
        """Judge from the model's size, and from a table for the same shards, before building a table."""
        degrees, rows, savers, interleave = setting
        if degrees.annotated:
            return False
        slots = -(-self.structure.graph.batch_size // rows)
        stretch = (slots + (degrees.pp - 1) / interleave) / slots
        capacity = degrees.pp * self._capacity
        least_static = self.structure.least_static_bytes(savers, degrees.dp) / degrees.tp
        if least_static > capacity or self._optimistic_s(degrees) * stretch >= limit_s:
            return True
        table = self.candidates.table_like(setting) if len(self.cluster.groups) == 1 else None
        if table is None or degrees.hybrid or self.cluster.groups[0].shared_cores:
            return False
        too_slow = stretch * slots * table.pass_s.sum() / degrees.pp >= limit_s
        return bool(too_slow or least_static + table.kept_bytes.sum() > capacity)

    def _smallest(self, everything: list[Degrees], pins: Strategy, relief: Savers) -> Simulation:
        """The plan that needs the least memory: the most model parallelism, with the smallest micro-batches."""
        widest: dict[tuple[int, int], Degrees] = {}
        for degrees in everything:
            widest.setdefault((degrees.tp, degrees.pp), degrees)
        split_most = sorted(widest.values(), key=lambda degrees: -degrees.tp * degrees.pp * (not degrees.hybrid))
        settings = (
            Setting(degrees, self._row_counts(degrees, pins)[-1], savers, pins.interleave or 1)
            for degrees in dict.fromkeys([*split_most[:8], *everything[:8]])
            for savers in dict.fromkeys(map(pins.savers, (relief, replace(relief, recompute="full"))))
        )
        found = [candidate for setting in settings if (candidate := self.candidates.evaluate(setting, pins, "memory"))]
        if not found:
            raise InputError(f"The strategy's pins leave no plan on {self.cluster.name}. Lower a degree.")
        return self.simulate(min(found, key=lambda candidate: candidate.excess_bytes).assignment)
