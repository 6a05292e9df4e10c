"""Which choices are open to a search, given its pins and the stack that must express the plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import isqrt
from typing import Any

from whale.errors import InputError
from whale.ir.axes import Division, divide
from whale.ir.layout import Mesh
from whale.ir.schedule import SCHEDULES
from whale.ir.stacks import Layers
from whale.ir.strategy import KEYS, Strategy
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Turns

INTERLEAVES = (2, 3, 4, 6, 8)
_FEWEST_BLOCKS = 4  # of a model, for `recompute_blocks` to be tried


def divisors(*numbers: int) -> set[int]:
    small = ((divisor, number) for number in numbers for divisor in range(1, isqrt(number) + 1))
    return {found for divisor, number in small if number % divisor == 0 for found in (divisor, number // divisor)}


@functools.cache
def degrees(dp: int, tp: int, pp: int, division: Division) -> dict[str, Any]:
    """An arrangement as the keys of a strategy."""
    roles = divide(dp, tp, division)[1]
    etp = 1 if roles and roles[-1].experts else tp
    return {"dp": dp, "tp": tp, "pp": pp, **division._replace(etp=etp)._asdict()}


class Rules:
    def __init__(self, cache: SearchCache, pins: Strategy, within_stack: bool) -> None:
        self._cache, self.pins = cache, pins
        self.limits = cache.limits if within_stack else None
        # Pins that lie outside the stack are kept, and the plan says so.
        self._broken = {name for name, _ in self.limits.faults(pins)} if self.limits else set()
        self._allowed: dict[object, bool] = {}
        self.levels = functools.cache(self._levels)
        self._on_gpus = all(group.device.kind == "gpu" for group in cache.cluster.groups)

    def allows(self, **keys: Any) -> bool:
        if not self.limits:
            return True
        if (key := tuple(keys.items())) not in self._allowed:
            faults = self.limits.faults(replace(self.pins, **keys))
            self._allowed[key] = all(name in self._broken for name, _ in faults)
        return self._allowed[key]

    def _levels(self, name: str) -> tuple[Any, ...]:
        """Those of a memory saver that are tried, from the weakest."""
        if (pinned := getattr(self.pins, name)) is not None:
            return (pinned,)
        graph, choices = self._cache.structure.graph, KEYS[name].choices
        if name == "zero" and self.limits:
            return self.limits.stack.zero_levels
        if name == "offload" and not self._on_gpus:  # a CPU's host has no other memory
            return choices[:1]
        if name == "attention_blocks" and (graph.flash_attention or not self._cache.structure.attentions):
            return choices[:1]
        if name == "recompute":
            choices = choices[1:] if self.pins.recompute_blocks else choices
            choices = tuple(level for level in choices if level != "selective" or self._selective_saves)
        return tuple(level for level in choices if self.allows(**{name: level})) or choices

    def zero_in_a_node(self, meshes: Sequence[Mesh]) -> tuple[int, ...]:
        """The further levels of ZeRO that a stack tries on these meshes."""
        mesh, node_of = meshes[0], self._cache.cluster.node_of
        is_plain = len(meshes) == mesh.tp == 1 and not mesh.roles
        is_plain &= node_of(mesh.devices[0]) == node_of(mesh.devices[-1])
        is_open = self.pins.zero is None and self.pins.offload in (None, "none")
        return self.limits.stack.zero_in_a_node if self.limits and is_plain and is_open else ()

    @cached_property
    def _selective_saves(self) -> bool:
        """A stack's may apply only to attention's scores, which flash attention does not keep."""
        return not self.limits or self._cache.sample_bytes("selective") < self._cache.sample_bytes("none")

    @cached_property
    def tries_partial(self) -> bool:
        """Whether full recomputation is also tried for only some blocks."""
        is_open = self.pins.recompute_blocks is None and self.pins.recompute is None
        has_blocks = len(self._cache.structure.blocks) >= _FEWEST_BLOCKS
        return is_open and has_blocks and self.allows(recompute="full", recompute_blocks=1)

    def deals_heads(self, ways: int) -> bool:
        """Whether attention's heads can go to so many devices."""
        return self._heads > 0 and self._heads % ways == 0

    @cached_property
    def _heads(self) -> int:
        return (self._cache.limits or Layers(self._cache.structure)).heads

    def divisions(self, dp: int, tp: int, pp: int, division: Division) -> Iterator[Division]:
        """The ways to share out the experts on a mesh, from the fewest devices."""
        pins, experts = self.pins, self._cache.structure.fewest_experts
        for ep in [division.ep] if pins.ep or not experts else sorted(divisors(experts)):
            etps = [1] if self.limits and self.limits.keeps_experts_whole(tp, ep) else [None, 1]
            options = (division._replace(ep=ep, etp=etp) for etp in ([pins.etp] if pins.etp else etps))
            meshes: dict[object, Division] = {}
            for option in options:
                with suppress(InputError):
                    meshes.setdefault(divide(dp, tp, option), option)
            yield from (option for option in meshes.values() if self.allows(**degrees(dp, tp, pp, option)))

    def turns(self, stages: int, rows: int, is_open: bool) -> tuple[Turns, ...]:
        """The schedules and interleaves for a pipeline. They are open only for like stages that the search cuts."""
        pins, structure = self.pins, self._cache.structure
        is_open &= 1 < stages <= -(-self._cache.batch_size // rows)
        counts, most = set(INTERLEAVES), len(structure.segments)
        if self.limits:  # its stages are whole blocks, so the counts that divide those evenly matter
            counts, most = counts | divisors(-(-len(structure.blocks) // stages)), len(structure.blocks) + 2
        interleaves = sorted({1, *(count for count in counts if is_open and stages * count <= most)})
        names = [pins.schedule_or_default]
        # CPU stages use the cores of those that wait. A stack defers only uncompiled, for which it has no prices.
        if not pins.schedule and is_open and self._on_gpus and not self.limits:
            names += [name for name, kind in SCHEDULES.items() if kind.defers and not kind.receives_ahead]
        found = [
            Turns(name, count)
            for name in names
            for count in ([pins.interleave] if pins.interleave else interleaves)
            if name == names[0] or count == (pins.interleave or 1)
        ]
        if not pins.schedule and not self.takes(stages, rows, found[0]):
            found[0] = found[0]._replace(schedule="gpipe")
        return tuple(turns for turns in found if self.takes(stages, rows, turns))

    def takes(self, stages: int, rows: int, turns: Turns) -> bool:
        """The rules on schedules know only the stages and the number of micro-batches."""
        return self.allows(pp=stages, dp=1, micro_batch_size=rows, offload=None, **turns._asdict())
