"""The space of plans as a tree. Each branch has a lower bound on the step time of every plan below it.

Here are the upper levels: the arrangement of devices, the family of shardings, the size of a micro-batch, the sharding
and the shares. Together those make a candidate, and `stage_levels.py` goes on from there.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from whale.ir.axes import UNDIVIDED
from whale.ir.layout import Mesh
from whale.ir.schedule import SCHEDULES
from whale.ir.strategy import KEYS, Recompute, Savers, Strategy, placing
from whale.planner.cache import SearchCache
from whale.planner.pipeline import balance
from whale.planner.pipeline.bounds import UpdateBound
from whale.planner.pipeline.candidate import Candidate, Pipeline
from whale.planner.pipeline.spreading import bubble_factor, cut_costs_s, most_in_flight, stretches_s
from whale.planner.search import families, space
from whale.planner.search.annotated import Annotated
from whale.planner.search.branch import Branch, Level
from whale.planner.search.families import Family
from whale.planner.search.floor import ComputeFloor
from whale.planner.search.outlined import outlined
from whale.planner.search.space import Arrangement
from whale.planner.search.stage_levels import StageLevels
from whale.planner.tables.folding import Labels

_INTERLEAVES = (2, 3, 4, 6, 8)
_REBALANCING_GAIN = 0.9  # other shares are tried for a mesh that would be the best if they saved it this much


class _Chosen(NamedTuple):
    """The choices on the way down, before they make a candidate."""

    arrangement: Arrangement
    floor: ComputeFloor
    family: Family
    rows: int = 0
    recompute: Recompute = "none"  # the least that could fit


class Tree:
    def __init__(self, cache: SearchCache, pins: Strategy, annotated: Annotated | None, uniform: bool = False) -> None:
        """With `uniform`, it holds only the plans that a strategy can name."""
        self.cache, self.pins, self._uniform = cache, pins, uniform
        self.annotated = None if pins.has_degrees else annotated
        stages = len(self.annotated.cuts) - 1 if self.annotated else (pins.pp or 1) * (pins.interleave or 1)
        cache.structure.check_stages(stages)
        if not self.annotated:
            space.check_pins(cache.structure, cache.cluster, pins)
        self._balanced_meshes: dict[object, tuple[Mesh, ...]] = {}
        self._takes_shares = functools.cache(self._is_mixed_alike)
        self.row_counts = functools.cache(self._row_counts)
        self._every_weight = functools.cache(partial(families.every_weight, cache.folding))
        self._any_split = functools.cache(partial(families.any_split, cache.folding))
        self.stage_levels = StageLevels(cache, pins, self.annotated, balances=not uniform)

    def arrangements(self, every_size: bool = False) -> list[Arrangement]:
        cache = self.cache
        if self.annotated:
            only = [self.annotated.arrangement(cache.cluster, tuple(chain(*cache.kinds)), self.pins)]
            return outlined(only, self.pins.outline, cache.cluster) if self.pins.outline else only
        found = space.Space(cache.structure, cache.cluster, cache.kinds, self.pins)
        if outline := self.pins.outline:
            return outlined(found.everything(True), outline, cache.cluster)
        return list(found.uniform()) if self._uniform else found.everything(every_size)

    def roots(self, arrangement: Arrangement) -> list[Branch]:
        """A pipeline across CPU hosts also tries receiving ahead, whose overlap has been measured only there."""
        cluster, trees = self.cache.cluster, [self]
        on_cpus = all(group.device.kind == "cpu" for group in cluster.groups)
        is_open = on_cpus and not self.pins.schedule and arrangement.stages > 1
        if is_open and len({cluster.node_of(mesh.devices[0]) for mesh in arrangement.meshes}) > 1:
            trees += self._receiving_ahead
        return [tree._root(arrangement) for tree in trees]

    @cached_property
    def _receiving_ahead(self) -> list[Tree]:
        pins = replace(self.pins, interleave=self.pins.interleave or 1)
        names = (name for name, kind in SCHEDULES.items() if kind.receives_ahead)
        return [Tree(self.cache, replace(pins, schedule=name), self.annotated, self._uniform) for name in names]

    def _root(self, arrangement: Arrangement) -> Branch:
        floor = ComputeFloor(self.cache, arrangement)
        self.cache.spend(100)
        bound_s = floor.step_s + 2 * floor.call_s + floor.once_s
        return Branch(bound_s, partial(self._families, arrangement, floor), Level.ARRANGEMENT)

    def families(self, arrangement: Arrangement) -> list[Family]:
        cache, pins, tp, allowed = self.cache, self.pins, arrangement.tp, []
        if self.annotated:
            allowed.append(self.annotated.allowed(cache.folding, arrangement))
        else:
            if pins.tp or tp <= space.widest_tp(cache.cluster):
                allowed.append(self._every_weight(tp))
            is_open = not (self._uniform or pins.dp or pins.tp or pins.micro_batch_size)
            is_open &= pins.division == UNDIVIDED
            if is_open and tp > 1 and arrangement.stages == 1 and (cache.is_small or self._is_full(arrangement)):
                allowed.append(self._any_split(tp))
            if pins.outline and pins.outline.shapes:
                allowed = [self._any_split(tp) if pins.outline.is_hybrid else self._every_weight(tp)]
        found = [Family(cache, arrangement, labels, placing(pins.savers(), "ops")) for labels in allowed]
        if pins.sequence_parallel is None and 1 < tp <= self._sequence_parts and found and not found[0].is_hybrid:
            found.append(Family(cache, arrangement, allowed[0], replace(found[0].savers, sequence_parallel=True)))
        return found

    def _is_full(self, arrangement: Arrangement) -> bool:
        """Whether it has whole nodes, or all the replicas that the batch allows."""
        node, last = self.cache.seating.node, arrangement.devices[-1]
        rest = node[last + 1 : last + arrangement.tp + 1]
        return arrangement.dp == self.cache.batch_size or (rest == node[last]).sum() < arrangement.tp

    @cached_property
    def _sequence_parts(self) -> int:
        structure = self.cache.structure
        graph, sequence = structure.graph, structure.sequence
        ops = (index for index in self.cache.folding.ops if graph.ops[index].outputs[0] in graph.from_weights)
        reaches = any(structure.dimensions.factor(index, sequence) is not None for index in ops)
        return structure.dimensions.parts[sequence] if sequence and reaches else 1

    def _row_counts(self, arrangement: Arrangement) -> list[int]:
        """Samples in a micro-batch, over all replicas, from the most to the fewest."""
        cache, dp = self.cache, arrangement.dp
        outline = self.pins.outline
        if pinned := (self.pins.micro_batch_size or 0) * dp or (outline and outline.rows):
            rows = min(pinned, cache.batch_size)
            if rows < cache.batch_size and cache.micro_batch_obstacle:
                raise cache.micro_batch_obstacle
            return [rows]
        if cache.micro_batch_obstacle:
            return [cache.batch_size]
        counts = {size * dp for size in space.micro_batch_sizes(-(-cache.batch_size // dp))}
        if self._takes_shares(arrangement):
            counts |= balance.fitting_rows(arrangement.meshes[0], cache.seating, cache.speeds, cache.batch_size)
        return sorted({min(rows, cache.batch_size) for rows in counts}, reverse=True)

    def _families(self, arrangement: Arrangement, floor: ComputeFloor, _: float) -> Iterator[Branch]:
        for family in self.families(arrangement):
            bound_s = floor.step_s
            if arrangement.tp > 1 and floor.has_equal_stages and not family.is_hybrid:
                bound_s = max(bound_s, family.least_step_s(self._most_crossing(arrangement)))
            yield Branch(bound_s, partial(self._sizes, _Chosen(arrangement, floor, family), bound_s), Level.FAMILY)

    def _most_crossing(self, arrangement: Arrangement) -> int:
        """How many tensors may cross between one mesh and the next, over all turns. A shared weight counts too."""
        stages = arrangement.stages
        interleave = self.pins.interleave or min(_INTERLEAVES[-1], len(self.cache.structure.segments) // stages)
        shared = sum(map(len, self.cache.folding.shared.values()))
        return (self.stage_levels.cuts(stages).most_crossing + shared) * max(1, 2 * interleave - 1)

    def _sizes(self, chosen: _Chosen, least_s: float, _: float) -> Iterator[Branch]:
        """A branch for each size of micro-batch whose activations could fit. `least_s` is the family's bound."""
        cache, (arrangement, floor, family, *_rest) = self.cache, chosen
        stages, schedule = arrangement.stages, self.pins.schedule_or_default
        levels = [self.pins.recompute] if self.pins.recompute else KEYS["recompute"].choices
        cuts, seats, rooms = (
            self.stage_levels.cuts(stages),
            cache.seating.of_pipeline(arrangement.meshes),
            floor.rooms(),
        )
        labels = None if cache.is_small or family.is_hybrid else family.fastest(cache.batch_size)[0]
        updates = self._update_bounds(arrangement, labels, family.savers) if labels else []

        @functools.cache
        def one_sample(recompute: Recompute, interleave: int) -> tuple[list[np.ndarray], np.ndarray]:
            """Each unit's least time on each stretch of meshes, and what each stage adds to that."""
            savers = replace(family.savers, recompute=recompute)
            columns, effects = floor.stretches(labels, savers, cuts, self._takes_shares(arrangement))
            extra_s = cut_costs_s(seats, effects, schedule)
            return columns, np.minimum(
                extra_s if cuts.has_weights_for(stages * interleave) else 0, extra_s * interleave
            )

        for rows in self.row_counts(arrangement):
            micro_batches, full = -(-cache.batch_size // rows), cache.batch_size // rows
            room_bytes = (rooms / most_in_flight(schedule, stages, micro_batches)).sum()
            recompute = next((level for level in levels if cache.sample_bytes(level) * rows <= room_bytes), None)
            if recompute is None:
                continue
            sized, bound_s = chosen._replace(rows=rows, recompute=recompute), least_s + 2 * floor.call_s * micro_batches
            interleave = max(self._interleaves(sized))
            if self.stage_levels.chooses_cuts and (floor.has_equal_stages or interleave == 1):
                columns, extra_s = one_sample(recompute, interleave)
                columns, extra_s = [rows * column for column in columns], rows * extra_s + 2 * floor.call_s
                if updates and micro_batches > 1:  # ZeRO-1 accumulates the same whole gradients
                    columns = [a + b for a, b in zip(columns, updates[0].accumulate_s, strict=True)]
                piped_s = stretches_s(cuts, columns, seats.lengths, full, extra_s)
                bound_s = max(bound_s, piped_s / bubble_factor(stages, full) if interleave > 1 else piped_s)
                if updates:
                    ended_s = (max(bound_s + found.after_s, found.step_s(columns, full, extra_s)) for found in updates)
                    bound_s = min(ended_s) - floor.once_s
            cache.spend(120)
            yield Branch(bound_s + floor.once_s, partial(self._shardings, sized), Level.SIZE)

    def _update_bounds(self, arrangement: Arrangement, labels: Labels, savers: Savers) -> list[UpdateBound]:
        """One for each level of ZeRO that is always tried. Only a mixed cluster has so many plans that this pays."""
        cache = self.cache
        if len(cache.kinds) == 1 or not self.stage_levels.chooses_cuts:
            return []
        cache.spend(300)
        rows = self.row_counts(arrangement)[-1]
        levels = dict.fromkeys(self.pins.savers(found) for found in (savers, replace(savers, zero=1)))
        pipelines = (Pipeline(cache, Candidate(arrangement.meshes, rows, labels, found)) for found in levels)
        return [UpdateBound(pipeline, self.stage_levels.cuts(arrangement.stages)) for pipeline in pipelines]

    def _interleaves(self, chosen: _Chosen) -> tuple[int, ...]:
        stages, micro_batches = chosen.arrangement.stages, -(-self.cache.batch_size // chosen.rows)
        is_possible = 1 < stages <= micro_batches and chosen.floor.has_equal_stages and self.stage_levels.chooses_cuts
        if self.pins.interleave or not is_possible:
            return (self.pins.interleave or 1,)
        return 1, *(count for count in _INTERLEAVES if stages * count <= len(self.cache.structure.segments))

    def _shardings(self, chosen: _Chosen, _: float) -> Iterator[Branch]:
        for labels in chosen.family.fastest(
            chosen.rows, worthwhile=not (self.annotated or self.pins.outline or self.cache.is_small)
        ):
            yield from self._candidates(chosen, labels, 0.0)
        if chosen.family.is_enumerable and chosen.arrangement.tp > 1 and not self._uniform:
            yield Branch(0.0, partial(self._other_shardings, chosen), Level.SIZE, is_extra=True)

    def _other_shardings(self, chosen: _Chosen, limit_s: float) -> Iterator[Branch]:
        floor, full = chosen.floor, self.cache.batch_size // chosen.rows
        for labels, pass_s in chosen.family.everything(chosen.rows, self._most_crossing(chosen.arrangement)):
            self.cache.spend(15)
            bound_s = full * (pass_s + 2 * floor.call_s) + floor.once_s if floor.has_equal_stages else 0.0
            if bound_s < limit_s:
                yield Branch(bound_s, partial(self._candidates, chosen, labels), Level.SIZE, is_extra=True)

    def _candidates(self, chosen: _Chosen, labels: Labels, _: float) -> Iterator[Branch]:
        arrangement, family, schedule = chosen.arrangement, chosen.family, self.pins.schedule_or_default
        if family.is_hybrid and not (self.annotated or families.splits_a_weight(labels)):
            return  # data parallelism, which another arrangement covers
        savers = self.pins.savers(replace(family.savers, recompute=chosen.recompute))
        even = Candidate(
            arrangement.meshes, chosen.rows, labels, savers, schedule, interleaves=self._interleaves(chosen)
        )
        if not self._takes_shares(arrangement):
            yield from self.stage_levels.branch(even)
            return
        for branch in self.stage_levels.branch(replace(even, meshes=self._balanced(even))):
            yield branch
            if arrangement.stages == 1:
                yield Branch(branch.bound_s * _REBALANCING_GAIN, partial(self._rebalanced, even), Level.QUICK)

    def _is_mixed_alike(self, arrangement: Arrangement) -> bool:
        """Whether its meshes mix kinds of device, and all in the same way unless the user chose them."""
        if arrangement.meshes[0].roles:
            return False
        if self._uniform or len(self.cache.kinds) == 1 or (len(arrangement.groups) > 1 and not self.annotated):
            return False
        mixes = {self.cache.seating.mix(mesh) for mesh in (arrangement.meshes[0], arrangement.meshes[-1])}
        is_chosen = self.annotated is not None or self.pins.has_degrees
        return any(len(mix) > 1 for mix in mixes) and (len(mixes) == 1 or is_chosen)

    def _balanced(self, candidate: Candidate) -> tuple[Mesh, ...]:
        """The meshes with shares by the devices' speeds in a small micro-batch, for use with every size."""
        if (key := (candidate.meshes, candidate.labels, placing(candidate.savers, "ops"))) not in self._balanced_meshes:
            batch_size = self.cache.batch_size
            rows = batch_size if self.cache.micro_batch_obstacle else min(2 * candidate.meshes[0].dp, batch_size)
            trial = replace(candidate, rows=rows, savers=candidate.savers.without("recompute"))
            self._balanced_meshes[key] = balance.trials(self.cache, trial, 2)[-1]
        return self._balanced_meshes[key]

    def _rebalanced(self, even: Candidate, _: float) -> Iterator[Branch]:
        """A lone mesh also tries even shares, and those for this very micro-batch."""
        for meshes in (even.meshes, *balance.trials(self.cache, even, 3)):
            yield from self.stage_levels.branch(replace(even, meshes=meshes))
