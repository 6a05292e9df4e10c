"""The space of plans as a tree. Each branch has a lower bound on the step time of every plan below it.

From the root: the arrangement of devices, the family of shardings, the micro-batch, the sharding, the shares, the
schedule with the memory savers, and the cuts. Each level's bound is tighter and dearer than the one above.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, get_args

from whale.inputs.strategy import Strategy
from whale.ir.storage import Recompute, Savers
from whale.planner import balance, shardings, space
from whale.planner.annotated import Annotated
from whale.planner.bench import Bench
from whale.planner.bounds import Floor, bubble_factor
from whale.planner.branch import Branch
from whale.planner.folding import Labels
from whale.planner.loads import Pipeline, Setting
from whale.planner.settings import Settings
from whale.planner.shardings import Shardings
from whale.planner.space import Arrangement

_INTERLEAVES = (2, 3, 4, 6, 8)
_REBALANCINGS = 2


class _Line(NamedTuple):
    """The choices on the way down, before there is a setting."""

    arrangement: Arrangement
    floor: Floor
    family: Shardings
    solved: tuple[Labels, ...] = ()
    rows: int = 0
    recompute: Recompute = "none"  # the least that could fit


class Tree:
    def __init__(
        self, bench: Bench, pins: Strategy, annotated: Annotated | None, uniform: bool = False
    ) -> None:
        """With `uniform`, it holds only the plans that a strategy can name."""
        self.bench, self.pins, self._uniform = bench, pins, uniform
        self.annotated = None if pins.has_degrees else annotated
        if not self.annotated:
            space.check_pins(bench.structure, bench.cluster, pins)
        # A CPU's host has no other memory to offload to.
        offloads = all(group.device.kind == "gpu" for group in bench.cluster.groups)
        self.settings = Settings(bench, pins, self.annotated, offloads, balances=not uniform)

    def arrangements(self, every_size: bool = False) -> list[Arrangement]:
        bench = self.bench
        if self.annotated:
            return [self.annotated.arrangement(bench.cluster, sum(bench.kinds, ()), self.pins)]
        found = space.Space(bench.structure, bench.cluster, bench.kinds, self.pins)
        return list(found.uniform()) if self._uniform else found.everything(every_size)

    def root(self, arrangement: Arrangement) -> Branch:
        floor = Floor(self.bench, arrangement)
        self.bench.spend(100)
        return Branch(floor.step_s + 2 * floor.call_s + floor.once_s, partial(self._families, arrangement, floor))

    def families(self, arrangement: Arrangement) -> list[Shardings]:
        bench, pins, width = self.bench, self.pins, arrangement.width
        if self.annotated:
            allowed = [self.annotated.allowed(bench.folding, arrangement)]
        else:
            node = max(group.devices for group in bench.cluster.groups)
            is_open = not (self._uniform or pins.dp or pins.tp or pins.micro_batch_size)
            allowed = [shardings.every_weight(bench.folding, width)] * bool(pins.tp or width <= 4 * max(node, 4))
            allowed += [shardings.any_split(bench.folding, width)] * (is_open and width > 1 and arrangement.stages == 1)
        found = [Shardings(bench, arrangement, labels, bool(pins.sequence_parallel)) for labels in allowed]
        if pins.sequence_parallel is None and 1 < width <= self._sequence_parts and found and not found[0].is_hybrid:
            found.append(Shardings(bench, arrangement, allowed[0], True))
        return found

    @cached_property
    def _sequence_parts(self) -> int:
        structure = self.bench.structure
        graph, sequence = structure.graph, structure.sequence
        ops = (index for index in self.bench.folding.ops if graph.ops[index].outputs[0] in graph.from_weights)
        reaches = any(structure.dimensions.factor(index, sequence) is not None for index in ops)
        return structure.dimensions.parts[sequence] if sequence and reaches else 1

    def row_counts(self, arrangement: Arrangement) -> list[int]:
        """Samples in a micro-batch, over all replicas, from the most to the fewest."""
        bench, replicas = self.bench, arrangement.replicas
        if self.pins.micro_batch_size:
            rows = min(self.pins.micro_batch_size * replicas, bench.batch_size)
            if rows < bench.batch_size and bench.micro_batch_obstacle:
                raise bench.micro_batch_obstacle
            return [rows]
        if bench.micro_batch_obstacle:
            return [bench.batch_size]
        counts = {size * replicas for size in space.micro_batch_sizes(-(-bench.batch_size // replicas))}
        if not self._uniform and len(bench.kinds) > 1:
            counts |= balance.fitting_rows(arrangement.meshes[0], bench.seating, bench.speeds, bench.batch_size)
        return sorted({min(rows, bench.batch_size) for rows in counts}, reverse=True)

    def _families(self, arrangement: Arrangement, floor: Floor, _: float) -> Iterator[Branch]:
        for family in self.families(arrangement):
            bound_s = floor.step_s
            if arrangement.width > 1 and floor.is_plain and not family.is_hybrid:
                bound_s = max(bound_s, family.least_step_s(self.settings.most_crossing(arrangement.stages)))
            yield Branch(bound_s, partial(self._sizes, _Line(arrangement, floor, family), bound_s))

    def _sizes(self, line: _Line, step_s: float, _: float) -> Iterator[Branch]:
        bench, arrangement, floor, family = self.bench, line.arrangement, line.floor, line.family
        levels: Iterable[Recompute] = [self.pins.recompute] if self.pins.recompute else get_args(Recompute)
        for rows in self.row_counts(arrangement):
            least = next((level for level in levels if bench.sample_bytes(level) * rows <= floor.room_bytes), None)
            if least is None:
                continue
            if family.is_hybrid and not (family.are_few or self.annotated or line.solved):
                # What a hybrid gains and pays for hardly depends on the micro-batch, so it is solved once.
                line = line._replace(solved=tuple(filter(shardings.splits_a_weight, family.fastest(rows))))
                if not line.solved:
                    return
            busy_s = step_s + (floor.recomputed_s - floor.step_s) * (least == "full" and not floor.is_mixed)
            sized = line._replace(rows=rows, recompute=least)
            yield Branch(self._stretched_s(sized, busy_s), partial(self._shardings, sized))

    def _stretched_s(self, line: _Line, busy_s: float) -> float:
        """Add the calls and the least bubble to the time for which the average stage is busy."""
        floor, stages, batch_size = line.floor, line.arrangement.stages, self.bench.batch_size
        calls_s = 2 * floor.call_s * -(-batch_size // line.rows)
        if not self.settings.are_chained or self._interleaves(line) != [1]:
            return busy_s + calls_s + floor.once_s
        even_s = busy_s if floor.is_plain else floor.quickest_s
        stretched_s = (even_s + 2 * floor.call_s * (batch_size // line.rows)) * bubble_factor(stages, line.rows, batch_size)
        return max(busy_s + calls_s, stretched_s) + floor.once_s

    def _interleaves(self, line: _Line) -> list[int]:
        stages, count = line.arrangement.stages, -(-self.bench.batch_size // line.rows)
        if self.pins.interleave or not (1 < stages <= count and line.floor.is_plain and self.settings.are_chained):
            return [self.pins.interleave or 1]
        return [1, *(turns for turns in _INTERLEAVES if stages * turns <= len(self.bench.structure.segments))]

    def _shardings(self, line: _Line, _: float) -> Iterator[Branch]:
        for labels in line.solved or line.family.fastest(line.rows):
            yield from self._shares(line, labels, 0.0)
        if line.family.are_few and line.arrangement.width > 1 and not self._uniform:
            yield Branch(0.0, partial(self._other_shardings, line), is_extra=True)

    def _other_shardings(self, line: _Line, limit_s: float) -> Iterator[Branch]:
        floor, count = line.floor, self.bench.batch_size // line.rows
        for labels, pass_s in line.family.everything(line.rows, self.settings.most_crossing(line.arrangement.stages)):
            self.bench.spend(15)
            bound_s = count * (pass_s + 2 * floor.call_s) + floor.once_s if floor.is_plain else 0.0
            if bound_s < limit_s:
                yield Branch(bound_s, partial(self._shares, line, labels), is_extra=True)

    def _shares(self, line: _Line, labels: Labels, _: float) -> Iterator[Branch]:
        if line.family.is_hybrid and not (self.annotated or shardings.splits_a_weight(labels)):
            return  # data parallelism, which another arrangement covers
        savers = self.pins.savers(Savers(line.recompute, sequence_parallel=line.family.sequence_parallel))
        setting = Setting(line.arrangement.meshes, line.rows, labels, savers)
        for balanced in self._balanced(setting) if line.floor.is_mixed and not self._uniform else [setting]:
            yield from self._schedules(balanced, self._interleaves(line))

    def _balanced(self, setting: Setting) -> list[Setting]:
        """Even shares, those of the devices' best speeds, and those of their speeds at the shards that then result."""
        bench, found, speeds = self.bench, [setting], self.bench.speeds
        for _ in range(1 + _REBALANCINGS):
            meshes = tuple(balance.with_speeds(mesh, bench.seating, speeds) for mesh in setting.meshes)
            if (balanced := replace(setting, meshes=meshes)) in found:
                break
            found.append(balanced)
            speeds = balance.measured_speeds(Pipeline(bench, balanced), speeds)
        return found

    def _schedules(self, setting: Setting, interleaves: list[int]) -> Iterator[Branch]:
        pins, is_piped = self.pins, len(setting.meshes) > 1 and setting.rows < self.bench.batch_size
        variants = [(pins.schedule or "1f1b", turns) for turns in interleaves]
        variants += [("gpipe", interleaves[0])] * (is_piped and not pins.schedule)
        for zero in [0, 1] if pins.zero is None and self.settings.has_replicas(setting) else [setting.savers.zero]:
            savers = replace(setting.savers, zero=zero)
            settings = [replace(setting, savers=savers, schedule=name, interleave=turns) for name, turns in variants]
            yield from self.settings.branches(settings)
