"""The space of plans as a tree. Each branch has a lower bound on the step time of every plan below it.

Here are the upper levels: the arrangement of devices, the family of shardings, the size of a micro-batch, the sharding
and the shares. Together those make a candidate, and `stage_levels.py` goes on from there.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import inf
from typing import NamedTuple

from whale.ir.axes import UNDIVIDED
from whale.ir.layout import Axis, Mesh
from whale.ir.schedule import SCHEDULES
from whale.ir.strategy import Offload, Recompute, Savers, Strategy, Zero, placing
from whale.planner.cache import SearchCache
from whale.planner.pipeline import balance
from whale.planner.pipeline.candidate import Candidate, Turns
from whale.planner.pipeline.rough import Holdings, holdings_of
from whale.planner.search import families, space
from whale.planner.search.annotated import Annotated
from whale.planner.search.branch import Branch, Level
from whale.planner.search.families import Family
from whale.planner.search.floor import ComputeFloor, ReplicaFloor, SampleFloor
from whale.planner.search.outlined import outlined
from whale.planner.search.rules import INTERLEAVES, Rules, degrees
from whale.planner.search.space import Arrangement
from whale.planner.search.stage_levels import StageLevels
from whale.planner.sharding.costs import Allowed
from whale.planner.tables.folding import Labels
from whale.planner.tables.least_costs import of_variables

_REBALANCING_GAIN = 0.9  # other shares are tried for a mesh that would be the best if they saved it this much


class _Chosen(NamedTuple):
    """The choices on the way down, before they make a candidate."""

    arrangement: Arrangement
    floor: ComputeFloor
    family: Family
    rows: int = 0
    savers: Savers = Savers()  # the weakest that could fit
    is_partial: bool = False
    turns: tuple[Turns, ...] = ()


@functools.cache
def _saving(savers: Savers, recompute: Recompute, attention_blocks: bool) -> Savers:
    return replace(savers, recompute=recompute, attention_blocks=attention_blocks)


@functools.cache
def _storing(savers: Savers, zero: Zero, offload: Offload) -> Savers:
    return replace(savers, zero=zero, offload=offload)


class Tree:
    def __init__(
        self,
        cache: SearchCache,
        pins: Strategy,
        annotated: Annotated | None,
        uniform: bool = False,
        margin: float = 0.0,
        within_stack: bool = True,
    ) -> None:
        """With `uniform`, it holds only the plans that a strategy can name. Its plans leave `margin` of each device's
        memory free. A stack's sharding and cuts are its default even if it need not stay `within_stack`."""
        self.cache, self.pins, self._uniform, self.margin = cache, pins, uniform, margin
        self.annotated = None if pins.has_degrees else annotated
        self.rules = Rules(cache, pins, within_stack and not (self.annotated or pins.outline))
        stages = len(self.annotated.cuts) - 1 if self.annotated else (pins.pp or 1) * (pins.interleave or 1)
        cache.structure.check_stages(stages)
        if not self.annotated:
            space.check_pins(cache.structure, cache.cluster, pins)
        self._balanced_meshes: dict[object, tuple[Mesh, ...]] = {}
        self._stored: dict[object, list[Candidate]] = {}
        self._takes_shares = functools.cache(self._is_mixed_alike)
        self._even_rows = functools.cache(self._find_even_rows)
        self._turns = functools.cache(self.rules.turns)
        self._every_weight = functools.cache(self._find_every_weight)
        self._any_split = functools.cache(partial(families.any_split, cache.folding))
        self._placings = functools.cache(self._find_placings)
        self.stage_levels = StageLevels(cache, self.rules, self.annotated, balances=not (uniform or self.rules.limits))

    def arrangements(self, every_size: bool = False) -> list[Arrangement]:
        cache = self.cache
        if self.annotated:
            only = [self.annotated.arrangement(cache.cluster, tuple(chain(*cache.kinds)), self.pins)]
            return outlined(only, self.pins.outline, cache.cluster) if self.pins.outline else only
        found = space.Space(cache.structure, cache.cluster, cache.kinds, self.rules)
        if outline := self.pins.outline:
            return outlined(found.everything(True), outline, cache.cluster)
        return list(found.uniform()) if self._uniform else found.everything(every_size)

    def roots(self, arrangement: Arrangement) -> list[Branch]:
        """A pipeline across CPU hosts also tries receiving ahead, whose overlap has been measured only there."""
        cluster, trees = self.cache.cluster, [self]
        on_cpus = all(group.device.kind == "cpu" for group in cluster.groups)
        is_open = on_cpus and not (self.pins.schedule or self.rules.limits) and arrangement.stages > 1
        if is_open and len({cluster.node_of(mesh.devices[0]) for mesh in arrangement.meshes}) > 1:
            trees += self._receiving_ahead
        return [tree._root(arrangement) for tree in trees]

    @cached_property
    def _receiving_ahead(self) -> list[Tree]:
        pins = replace(self.pins, interleave=self.pins.interleave or 1)
        names = (name for name, kind in SCHEDULES.items() if kind.receives_ahead)
        return [
            Tree(self.cache, replace(pins, schedule=name), self.annotated, self._uniform, self.margin) for name in names
        ]

    def _root(self, arrangement: Arrangement) -> Branch:
        floor = ComputeFloor(self.cache, arrangement, self.stage_levels.has_whole_blocks(arrangement.stages))
        self.cache.spend(25)
        # Without micro-batches, the stages take turns.
        is_whole = self.cache.micro_batch_obstacle or arrangement.dp >= self.cache.batch_size
        is_plain = self.stage_levels.chooses_cuts and not (self.pins.interleave or self.pins.schedule)
        turns = arrangement.stages if is_whole and is_plain and floor.has_equal_stages else 1
        bound_s = turns * floor.step_s + 2 * floor.call_s + floor.once_s
        return Branch(bound_s, partial(self._families, arrangement, floor), Level.ARRANGEMENT)

    def divided(self, arrangement: Arrangement) -> list[Arrangement]:
        """The same meshes, with each way to share out the experts."""
        is_closed = self.annotated or self.pins.outline or len(arrangement.groups) > 1
        if is_closed or not self.cache.structure.fewest_experts:
            return [arrangement]
        found = self.rules.divisions(arrangement.dp, arrangement.tp, arrangement.stages, arrangement.division)
        return list(map(arrangement.divided, found))

    def families(self, arrangement: Arrangement) -> list[Family]:
        cache, pins, tp = self.cache, self.pins, arrangement.tp
        placings = self._placings(tp, arrangement.division.cp)
        if self.annotated:
            allowed = [self.annotated.allowed(cache.folding, arrangement)]
        elif pins.outline and pins.outline.shapes:
            allowed = [self._any_split(tp) if pins.outline.is_hybrid else self._every_weight(tp)]
        else:
            allowed = [self._every_weight(tp)] if pins.tp or tp <= space.widest_tp(cache.cluster) else []
            is_open = not (self._uniform or self.rules.limits or pins.dp or pins.tp or pins.micro_batch_size)
            is_open &= arrangement.division == UNDIVIDED
            if is_open and tp > 1 and arrangement.stages == 1 and (cache.is_small or self._suits_a_hybrid(arrangement)):
                allowed.append(self._any_split(tp))
        found = [Family(cache, arrangement, labels, savers) for savers in placings[:1] for labels in allowed]
        if found and not found[0].is_hybrid:
            found += [Family(cache, arrangement, allowed[0], savers) for savers in placings[1:]]
        return found

    def _find_every_weight(self, tp: int) -> Allowed:
        limits, folding = self.cache.limits, self.cache.folding
        if limits and tp > 1 and limits.splits:
            return families.as_in_stack(folding, limits.splits, tp)
        return families.every_weight(folding, tp)

    def _find_placings(self, tp: int, cp: int) -> list[Savers]:
        """The ways to place the ops on such a mesh. tp_overlap is never slower, so it is on wherever it can be."""
        pins, rules = self.pins, self.rules
        found = [replace(placing(pins.savers(), "ops"), tp_overlap=bool(pins.tp_overlap))]
        if pins.sequence_parallel is None and 1 < tp <= self._sequence_parts:
            found.append(replace(found[0], sequence_parallel=True))
            if rules.limits and cp > 1:  # a sequence that is worth splitting by cp is so by tp
                del found[0]
        if cp > 1 and pins.cp_mode is None and rules.deals_heads(tp * cp):
            found += [replace(savers, cp_mode="all_to_all") for savers in found]
        if cp > 1 and pins.cp_mode == "all_to_all" and not (pins.cp and pins.tp) and not rules.deals_heads(tp * cp):
            return []

        def allows(savers: Savers) -> bool:
            keys = {name: getattr(savers, name) for name in ("sequence_parallel", "cp_mode", "tp_overlap")}
            return rules.allows(tp=tp, cp=cp, **keys)

        groups = self.cache.cluster.groups
        on_nvlink = all(group.link.kind == "nvlink" and group.island % tp == 0 for group in groups)
        if rules.limits and pins.tp_overlap is None and tp > 1 and on_nvlink:
            found = [other if allows(other := replace(savers, tp_overlap=True)) else savers for savers in found]
        return list(filter(allows, found))

    def _suits_a_hybrid(self, arrangement: Arrangement) -> bool:
        """It needs whole nodes, or all the replicas that the batch allows. Each takes long to solve, so on an unusual
        number of nodes it splits over one node or all."""
        node, devices, tp = self.cache.seating.node, arrangement.devices, arrangement.tp
        rest, size = node[devices[-1] + 1 : devices[-1] + tp + 1], self.cache.cluster.group_of(devices[0]).devices
        is_full = arrangement.dp == self.cache.batch_size or (rest == node[devices[-1]]).sum() < tp
        return is_full and (space.is_usual(-(-len(devices) // size), size) or tp in (size, len(devices)))

    @cached_property
    def _sequence_parts(self) -> int:
        structure = self.cache.structure
        graph, sequence = structure.graph, structure.sequence
        ops = (index for index in self.cache.folding.ops if graph.ops[index].outputs[0] in graph.from_weights)
        reaches = any(structure.dimensions.factor(index, sequence) is not None for index in ops)
        return structure.dimensions.parts[sequence] if sequence and reaches else 1

    def row_counts(self, arrangement: Arrangement) -> list[int]:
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
        if not self._takes_shares(arrangement):
            return self._even_rows(dp)
        fitting = balance.fitting_rows(arrangement.meshes[0], cache.seating, cache.speeds, cache.batch_size)
        return sorted({*self._even_rows(dp), *(min(rows, cache.batch_size) for rows in fitting)}, reverse=True)

    def _find_even_rows(self, dp: int) -> list[int]:
        batch_size = self.cache.batch_size
        sizes = space.micro_batch_sizes(-(-batch_size // dp))
        allowed = (size for size in sizes if self.rules.allows(dp=dp, micro_batch_size=size))
        return sorted({min(size * dp, batch_size) for size in allowed}, reverse=True)

    def _families(self, undivided: Arrangement, floor: ComputeFloor, _: float) -> Iterator[Branch]:
        for arrangement in self.divided(undivided):
            for family in self.families(arrangement):
                bound_s = floor.step_s
                self.cache.spend(30)
                is_solved = arrangement.tp > 1 and not self.rules.limits and arrangement.division == UNDIVIDED
                if is_solved and floor.has_equal_stages and not family.is_hybrid:
                    bound_s = max(bound_s, family.least_step_s(self._most_crossing(arrangement)))
                yield Branch(bound_s, partial(self._sizes, _Chosen(arrangement, floor, family), bound_s), Level.FAMILY)

    def _most_crossing(self, arrangement: Arrangement) -> int:
        """How many tensors may cross between one mesh and the next, over all turns. A shared weight counts too."""
        stages = arrangement.stages
        interleave = self.pins.interleave or min(INTERLEAVES[-1], len(self.cache.structure.segments) // stages)
        shared = sum(map(len, self.cache.folding.shared.values()))
        return (self.stage_levels.cuts(stages).most_crossing + shared) * max(1, 2 * interleave - 1)

    def _sizes(self, chosen: _Chosen, least_s: float, _: float) -> Iterator[Branch]:
        """A branch for each size of micro-batch whose activations could fit. `least_s` is the family's bound."""
        arrangement, floor, found = chosen.arrangement, chosen.floor, list[Branch]()
        bounds, sizes = self._floor(chosen), self.row_counts(arrangement)
        is_open = floor.has_equal_stages and self.stage_levels.chooses_cuts
        base = self.weakest(arrangement, chosen.family.savers)
        level = Level.FAMILY if chosen.family.is_hybrid else Level.SIZE  # a hybrid's bound knows little more yet
        for rows in reversed(sizes):
            may_be_partial = rows == sizes[-1] or arrangement.stages == 1
            if not (starts := list(self._starts(bounds, base, rows, may_be_partial))):
                break
            turns = self._turns(arrangement.stages, rows, is_open)
            calls_s = 2 * floor.call_s * -(-self.cache.batch_size // rows) + floor.once_s
            for savers, is_partial in starts if turns else ():
                bound_s = max(least_s + calls_s, bounds.step_s(savers, rows, turns, is_partial))
                sized = chosen._replace(rows=rows, savers=savers, is_partial=is_partial, turns=turns)
                expand = self._shardings if chosen.family.is_hybrid else partial(self._closely, bounds)
                found.append(Branch(bound_s, partial(expand, sized), level))
        return reversed(found)

    def _closely(self, bounds: SampleFloor | ReplicaFloor, chosen: _Chosen, _: float) -> Iterator[Branch]:
        bound_s = bounds.step_s(chosen.savers, chosen.rows, chosen.turns, chosen.is_partial, closely=True)
        if bound_s < inf:
            yield Branch(bound_s, partial(self._shardings, chosen), Level.SIZE)

    def weakest(self, arrangement: Arrangement, placed: Savers) -> Savers:
        """The pinned savers, with the open ones as weak as the stack allows."""
        savers = self.pins.savers(placed)
        if not self.rules.limits and not self.pins.shard_group:
            return savers
        keys = degrees(arrangement.dp, arrangement.tp, arrangement.stages, arrangement.division)
        if self.pins.zero is None and len(arrangement.devices) == 1:
            return savers
        levels = (zero for zero in self.rules.levels("zero") if zero or not self.pins.shard_group)
        allowed = (zero for zero in levels if self.rules.allows(**keys, zero=zero, offload=savers.offload))
        return replace(savers, zero=next(allowed, savers.zero))

    def _starts(
        self, bounds: SampleFloor | ReplicaFloor, base: Savers, rows: int, may_be_partial: bool
    ) -> Iterator[tuple[Savers, bool]]:
        """The weakest savers of activations that could fit, each with whether it recomputes only some blocks."""
        rules, schedule = self.rules, self.pins.schedule_or_default
        for in_blocks in rules.levels("attention_blocks"):
            options = (_saving(base, level, in_blocks) for level in rules.levels("recompute"))
            if savers := next((found for found in options if bounds.could_fit(found, rows, schedule)), None):
                yield savers, False
                if savers.recompute == "none":
                    return
                if may_be_partial and rules.tries_partial:
                    yield replace(savers, recompute="full", recompute_blocks=1), True

    def _floor(self, chosen: _Chosen) -> SampleFloor | ReplicaFloor:
        cache, levels, (arrangement, floor, family, *_rest) = self.cache, self.stage_levels, chosen
        labels = None if cache.is_small or family.is_hybrid else family.fastest(cache.batch_size)[0]
        cuts = levels.cuts(arrangement.stages) if levels.chooses_cuts else None
        is_alike = floor.has_equal_stages and len(arrangement.groups) == 1 and not cache.micro_batch_obstacle
        if labels and cuts and is_alike and (self.rules.limits or arrangement.division != UNDIVIDED):
            zero, offload = (self.rules.levels(name)[-1] for name in ("zero", "offload"))
            is_known = zero < 2 and offload == "optimizer" and not self.rules.zero_in_a_node(arrangement.meshes)
            leanest = replace(family.savers, offload=offload) if is_known else None
            whole_blocks = levels.has_whole_blocks(arrangement.stages)
            return ReplicaFloor(cache, arrangement, floor, labels, cuts, leanest, whole_blocks)
        holdings = functools.cache(partial(self._holdings, chosen, labels))
        least = min(self.row_counts(arrangement), default=0)
        return SampleFloor(
            cache,
            arrangement,
            floor,
            labels,
            cuts,
            self._takes_shares(arrangement),
            lambda rows: holdings(least if rows < cache.batch_size else rows),
        )

    def _holdings(self, chosen: _Chosen, labels: Labels | None, rows: int) -> Sequence[Holdings | None]:
        """None stands for variables of which nothing is known yet."""
        cache, levels, arrangement = self.cache, self.stage_levels, chosen.arrangement
        seats = cache.seating.of_pipeline(arrangement.meshes).by_mesh[0]
        if not labels or not levels.is_rough(arrangement.meshes[0]) or any(seat.place[Axis.TP] for seat in seats):
            return [None]
        first = Candidate(arrangement.meshes, rows, labels, self.weakest(arrangement, chosen.family.savers))
        if self._takes_shares(arrangement):
            first = replace(first, meshes=self._balanced(first))
        return [holdings_of(cache, found, levels.cuts(arrangement.stages)) for found in self._storages(first)]

    def _storages(self, candidate: Candidate) -> list[Candidate]:
        """`StageLevels.storages`, which are the same for all sizes of micro-batch and savers of activations."""
        meshes, rows, labels, savers = (
            candidate.meshes,
            candidate.rows,
            candidate.labels,
            of_variables(candidate.savers),
        )
        if (key := (meshes, labels, savers, rows < self.cache.batch_size)) not in self._stored:
            self._stored[key] = self.stage_levels.storages(Candidate(meshes, rows, labels, savers))
        return self._stored[key]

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
        meshes, savers, margin = arrangement.meshes, chosen.savers, self.margin
        even = Candidate(meshes, chosen.rows, labels, savers, schedule, 1, chosen.is_partial, margin, chosen.turns)
        takes_shares = self._takes_shares(arrangement)
        for candidate in self._with_storages(replace(even, meshes=self._balanced(even)) if takes_shares else even):
            for branch in self.stage_levels.branch(candidate):
                yield branch
                if takes_shares and arrangement.stages == 1:
                    expand = partial(self._rebalanced, replace(candidate, meshes=meshes))
                    yield Branch(branch.bound_s * _REBALANCING_GAIN, expand, Level.QUICK)

    def _with_storages(self, candidate: Candidate) -> Iterator[Candidate]:
        if not self.stage_levels.is_rough(candidate.meshes[0]):
            yield candidate
            return
        for found in self._storages(candidate):
            savers = _storing(candidate.savers, found.savers.zero, found.savers.offload)
            yield replace(candidate, meshes=found.meshes, savers=savers)

    def _is_mixed_alike(self, arrangement: Arrangement) -> bool:
        """Whether its meshes mix kinds of device, and all in the same way unless the user chose them."""
        if self.rules.limits or arrangement.division != UNDIVIDED:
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
            trial = replace(candidate, rows=rows, savers=candidate.savers.without("recompute", "recompute_blocks"))
            self._balanced_meshes[key] = balance.trials(self.cache, trial, 2)[-1]
        return self._balanced_meshes[key]

    def _rebalanced(self, even: Candidate, _: float) -> Iterator[Branch]:
        """A lone mesh also tries even shares, and those for this very micro-batch."""
        for meshes in (even.meshes, *balance.trials(self.cache, even, 3)):
            yield from self.stage_levels.branch(replace(even, meshes=meshes))
