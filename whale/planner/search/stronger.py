"""The candidates next to one: the same, with another level of a memory saver."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from whale.errors import InputError
from whale.ir.axes import divide
from whale.ir.layout import Mesh
from whale.ir.strategy import KEYS
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Candidate
from whale.planner.search.rules import Rules, degrees, divisors
from whale.planner.tables.folding import BATCH_LABEL


def has_replicas(candidate: Candidate) -> bool:
    return any(mesh.dp * mesh.cp > 1 or (mesh.tp > 1 and BATCH_LABEL in candidate.labels) for mesh in candidate.meshes)


def _in_groups(meshes: tuple[Mesh, ...], size: int) -> tuple[Mesh, ...]:
    shape, roles = divide(meshes[0].dp, meshes[0].tp, meshes[0].division._replace(shard_group=size))
    return tuple(Mesh(mesh.devices, shape, (), roles) for mesh in meshes)


class Stronger:
    def __init__(self, cache: SearchCache, rules: Rules, may_group: bool) -> None:
        self._cache, self._rules = cache, rules
        self._in_groups = functools.cache(_in_groups)
        self._may_group = may_group and rules.pins.shard_group is None

    def allows(self, candidate: Candidate) -> bool:
        if not self._rules.limits:
            return True
        if candidate.savers.offload != "none" and candidate.savers.zero in self._rules.zero_in_a_node(candidate.meshes):
            return False
        mesh = candidate.meshes[0]
        keys = degrees(mesh.dp, mesh.tp, len(candidate.meshes), mesh.division)
        return self._rules.allows(**keys, **vars(candidate.savers))

    def always(self, candidate: Candidate) -> Iterator[Candidate]:
        """ZeRO-1, ZeRO-2 within a node, and each level of a stack may be faster as well as leaner."""
        yield from self._grouped(candidate)
        for level in self._above(candidate, "zero") if has_replicas(candidate) else ():
            if level == 1 or self._rules.limits:
                yield from self._with(candidate, zero=level)
            elif level == 2:
                yield from filter(self._shares_within_nodes, self._with(candidate, zero=level))

    def _shares_within_nodes(self, candidate: Candidate) -> bool:
        node_of, mesh = self._cache.cluster.node_of, candidate.meshes[0]
        return bool(mesh.division.shard_group) or node_of(mesh.devices[0]) == node_of(mesh.devices[-1])

    def for_memory(self, candidate: Candidate, activations: bool) -> Iterator[Candidate]:
        """Each saver that is not pinned, one level up. Without `activations`, the variables alone do not fit."""
        savers, rules = candidate.savers, self._rules
        higher = self._above(candidate, "zero")[:1] if has_replicas(candidate) else ()
        spread = [other for level in higher for other in self._with(candidate, zero=level)]
        yield from spread
        if candidate.meshes[0].division.shard_group:
            yield from self._grouped(candidate)
        # Replicas share the host's work first. For the variables alone, offloading all may be the faster.
        for level in self._above(candidate, "offload")[: 1 if activations else None]:
            yield from self._with(candidate, offload=level) if savers.zero or not spread else ()
        if not activations:
            return
        for level in self._above(candidate, "attention_blocks"):
            yield from self._with(candidate, attention_blocks=level)
        for level in self._above(candidate, "recompute")[:1]:
            yield from self._with(candidate, recompute=level)
        if savers.recompute == "none" and rules.tries_partial:
            yield replace(candidate, savers=replace(savers, recompute="full", recompute_blocks=1), is_partial=True)

    def _above(self, candidate: Candidate, name: str) -> list[Any]:
        order = KEYS[name].choices.index
        levels = self._rules.levels(name) + (self._rules.zero_in_a_node(candidate.meshes) if name == "zero" else ())
        return [level for level in levels if order(level) > order(getattr(candidate.savers, name))]

    def _with(self, candidate: Candidate, **savers: Any) -> Iterator[Candidate]:
        other = replace(candidate, savers=replace(candidate.savers, **savers))
        if self.allows(other):
            yield other
            if "zero" in savers and not other.meshes[0].division.shard_group:
                yield from self._grouped(other)

    def _grouped(self, candidate: Candidate) -> Iterator[Candidate]:
        """From ZeRO-2 on, with groups of a node's replicas; or if it has groups, with ones twice as large."""
        mesh, savers = candidate.meshes[0], candidate.savers
        if not self._may_group or savers.zero < 2 or (mesh.tp > 1 and BATCH_LABEL in candidate.labels):
            return
        if any(other.shape != mesh.shape or other.shares for other in candidate.meshes):
            return
        in_a_node = self._cache.cluster.group_of(mesh.devices[0]).devices // mesh.tp
        least, replicas = 2 * (mesh.division.shard_group or 0) or in_a_node, mesh.dp * mesh.cp
        for size in sorted(size for size in divisors(replicas) if 1 < least <= size < replicas):
            with suppress(InputError):  # the groups and those of the experts overlap
                if self.allows(other := replace(candidate, meshes=self._in_groups(candidate.meshes, size))):
                    yield other
                    return
