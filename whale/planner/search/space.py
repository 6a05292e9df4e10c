"""The ways to arrange devices into meshes, and the sizes of micro-batch, that the search tries."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, combinations, pairwise, product
from math import log2, prod
from typing import NamedTuple

from whale.errors import InputError
from whale.ir.axes import UNDIVIDED, Division, divide
from whale.ir.cluster import Cluster
from whale.ir.layout import Mesh
from whale.ir.strategy import Strategy
from whale.ir.structure import Structure
from whale.planner.search.rules import Rules, divisors
from whale.planner.tables.seats import joined

MOST_STAGES = 64
_FEW_DEVICES = 16  # up to here, every degree is tried
_FEW_NODES = 4  # up to here, and at powers of two, meshes need not fill the last node
_NODE_BITS = 5  # every number of nodes is tried that has so many significant bits: 1 to 32, 34, 36 and so on
_FEW_STAGES = 8  # up to here, a stack tries every number of stages
_FEWEST_POSITIONS = 2048  # of a sequence, on each device under cp. One of only twice as many is not split
_FEW_KINDS = 3  # up to here, every subset of the kinds of device is tried

Degrees = tuple[int, int, int, int]  # dp, tp, pp and cp


class MeshGroup(NamedTuple):
    """Devices that form one or more meshes of one shape, in this order."""

    devices: Sequence[int]
    dp: int
    tp: int
    division: Division = UNDIVIDED

    @property
    def mesh_size(self) -> int:
        return self.dp * self.division.cp * self.tp


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The meshes of a pipeline."""

    groups: tuple[MeshGroup, ...]

    @classmethod
    def of(cls, meshes: Sequence[Mesh]) -> Arrangement:
        """That of a plan's stages."""
        return cls(tuple(MeshGroup(mesh.devices, mesh.dp, mesh.tp, mesh.division) for mesh in dict.fromkeys(meshes)))

    @cached_property
    def meshes(self) -> tuple[Mesh, ...]:
        return tuple(
            Mesh.of(group.devices[at : at + group.mesh_size], group.dp, group.tp, group.division)
            for group in self.groups
            for at in range(0, len(group.devices), group.mesh_size)
        )

    @cached_property
    def devices(self) -> Sequence[int]:
        return joined([group.devices for group in self.groups])

    @property
    def division(self) -> Division:
        return self.groups[0].division

    def divided(self, division: Division) -> Arrangement:
        return Arrangement(tuple(group._replace(division=division) for group in self.groups))

    @cached_property
    def stages(self) -> int:
        return sum(len(group.devices) // group.mesh_size for group in self.groups)

    @cached_property
    def dp(self) -> int:
        return max(group.dp for group in self.groups)

    @cached_property
    def tp(self) -> int:
        return max(group.tp for group in self.groups)


def check_pins(structure: Structure, cluster: Cluster, pins: Strategy) -> None:
    dp, tp, pp, cp = pins.dp or 1, pins.tp or 1, pins.pp or 1, pins.cp or 1
    batch_size, cuts = structure.graph.batch_size, sum(size < float("inf") for size in structure.crossing_bytes[:-1])
    if (needed := dp * tp * pp * cp) > cluster.size:
        raise InputError(
            f"dp={dp} x tp={tp} x pp={pp}{f' x cp={cp}' * (cp > 1)} needs {needed} devices, but {cluster.name} has "
            f"{cluster.size}. Lower a degree, or name a larger --cluster (local:{needed} gives that many CPU devices)."
        )
    _check_division(structure, pins)
    if dp > batch_size:
        raise InputError(f"dp={dp} cannot split a batch of {batch_size}. Lower dp, or split the model with tp or pp.")
    if (pins.interleave or 1) > 1 and pins.pp == 1:
        raise InputError(f"interleave={pins.interleave} needs a pipeline. Give pp=2 or more, or leave it out.")
    if (stages := pp * (pins.interleave or 1)) > cuts:
        raise InputError(f"The strategy needs {stages} stages, but the model can be cut into at most {cuts}. Lower pp.")
    if tp > 1 and tp > widest_split(structure):
        raise InputError(f"tp={tp} is more than any weight of the model can be split into. Lower tp, or use dp or pp.")


def _check_division(structure: Structure, pins: Strategy) -> None:
    cp, ep, *_ = pins.division
    if ep > max(1, structure.fewest_experts):
        has = f"has only {structure.fewest_experts}" if structure.fewest_experts else "routes its tokens to none"
        raise InputError(f"ep={ep} shares out experts, but the model {has}. Lower ep, or leave it out.")
    if cp > 1 or pins.attention_blocks:
        found = structure.positions(False)
        lengths = [found.of_op[each.attention.mix][-1].parts for each in found.attending.values()]
        if not lengths:
            key = f"cp={cp}" if cp > 1 else "attention_blocks"
            raise InputError(f"{key} splits the queries of attention, and the model has none. Leave it out.")
        if cp > max(lengths):
            raise InputError(f"cp={cp} cannot split a sequence of {max(lengths)}. Lower cp.")
    if pins.dp and pins.tp:
        divide(pins.dp, pins.tp, pins.division)


def widest_split(structure: Structure) -> int:
    dims = (dim for unit in structure.units for dim in unit.weight_splits.values())
    return max((structure.dimensions.parts[structure.dimensions.of(dim)] for dim in dims), default=1)


def widest_tp(cluster: Cluster) -> int:
    """Sharded layers exchange activations all the time, so they span a few nodes at most."""
    return 4 * max(4, *(group.devices for group in cluster.groups))


def is_usual(nodes: float, devices_each: int) -> bool:
    """Whether so many nodes are tried in more ways than others are."""
    return nodes <= _FEW_NODES or nodes * devices_each <= _FEW_DEVICES or log2(nodes).is_integer()


@lru_cache(maxsize=256)
def _widths(size: int, node: int) -> list[int]:
    """The tp for so many devices: a part of a node, a few whole ones, a power of two, or all."""
    if size <= _FEW_DEVICES // 2:
        return list(range(1, size + 1))
    return sorted(
        tp
        for tp in divisors(node, size)
        if size <= _FEW_DEVICES or node % tp == 0 or tp.bit_count() == 1 or tp == size or tp in range(0, 5 * node, node)
    )


def micro_batch_sizes(share: int) -> list[int]:
    """A replica's samples in one micro-batch: its share's divisors, and powers of two. The largest comes first."""
    sizes = divisors(share) | {1 << shift for shift in range(share.bit_length())} | {-(-share // 2)}
    return sorted(sizes, reverse=True)


class Space:
    """A mesh's tp axis takes neighbours, then its dp axis, then the stages: so heavier traffic stays nearer."""

    def __init__(self, structure: Structure, cluster: Cluster, kinds: Sequence[Sequence[int]], rules: Rules) -> None:
        """`kinds` lists the devices of each kind, the fastest kind first."""
        self._cluster, self._kinds, self._rules, self._pins = cluster, kinds, rules, rules.pins
        self._batch_size, self._widest = structure.graph.batch_size, widest_split(structure)
        self._even_dps = sorted(divisors(self._batch_size))
        self._blocks, self._length = len(structure.blocks) or 1, structure.sequence_length
        self._most_stages = min(max(structure.weighted_units // (self._pins.interleave or 1), 1), MOST_STAGES)
        if structure.graph.has_rounds:
            self._most_stages = 1
        self._node, self._widest_tp = max(group.devices for group in cluster.groups), widest_tp(cluster)

    def uniform(self) -> Iterator[Arrangement]:
        """What `dp`, `tp` and `pp` describe: equal meshes on the fastest devices, or a usual part of them."""
        return self._equal_meshes(self._kinds, every_size=False, only_usual=True)

    def everything(self, every_size: bool = False) -> list[Arrangement]:
        """With `every_size`, also many numbers of nodes between all and half, and so on down."""
        count = len(self._kinds)
        pools = [self._kinds[:stop] for stop in range(count, 0, -1)] + [[kind] for kind in self._kinds[1:]]
        if count <= _FEW_KINDS:
            pools = [pool for size in range(count, 0, -1) for pool in combinations(self._kinds, size)]
        found = [arrangement for pool in pools for arrangement in self._equal_meshes(pool, every_size)]
        found = [
            arrangement for arrangement in found if count == 1 or self._pins.has_degrees or self._is_tidy(arrangement)
        ]
        may_differ = self._pins.division == UNDIVIDED and not self._rules.limits
        for pool in (pool for pool in pools if len(pool) > 1 and may_differ):
            found += [*self._stages_by_kind(pool), *self._kinds_in_each_stage(pool)]
        return list({arrangement.groups: arrangement for arrangement in found}.values())

    def _is_tidy(self, arrangement: Arrangement) -> bool:
        """Whether each of its stages has one kind of device, or its lone mesh mixes kinds along one axis only."""
        (group,), devices = arrangement.groups, arrangement.devices
        if arrangement.stages == group.dp == 1:
            return True
        step = group.mesh_size if arrangement.stages > 1 else group.tp
        ends = accumulate(len(kind) for kind in self._kinds if kind[0] in devices)
        return all(end % step == 0 or end >= len(devices) for end in ends)

    def _pps(self, size: int) -> list[int]:
        counts = {*divisors(size, self._blocks), *range(2, size + 1 if size <= _FEW_DEVICES else 5)}
        counts = {count for count in counts if count <= self._most_stages}
        if (self._pins.interleave or 1) > 1:
            counts = counts - {1} or {2}
        return [self._pins.pp] if self._pins.pp else sorted(counts)

    def _tps(self, size: int, pp: int, node: int) -> list[int]:
        if self._pins.tp:
            return [self._pins.tp]
        # In one stage, a hybrid may split one wide layer over all devices.
        most = self._widest if pp == 1 else min(self._widest, self._widest_tp)
        return [tp for tp in _widths(size, node) if tp <= most]

    def _cps(self) -> list[int]:
        most = self._length // _FEWEST_POSITIONS if self._length > 2 * _FEWEST_POSITIONS else 1
        cps = (1 << shift for shift in range(1, most.bit_length()))
        return [self._pins.cp] if self._pins.cp else [1, *(cp for cp in cps if self._length % (2 * cp) == 0)]

    def _equal_meshes(
        self, pool: Sequence[Sequence[int]], every_size: bool, only_usual: bool = False
    ) -> Iterator[Arrangement]:
        order = joined(pool)
        found = self._of_stack(order) if self._rules.limits else []
        for dp, tp, pp, cp in found or dict.fromkeys(self._of_whale(pool, every_size, only_usual)):
            division = self._pins.division._replace(cp=cp)
            with suppress(InputError):  # the pinned groups do not divide this mesh
                divide(dp, tp, division)
                yield Arrangement((MeshGroup(order[: dp * tp * pp * cp], dp, tp, division),))

    def _of_stack(self, order: Sequence[int]) -> list[Degrees]:
        """All that the stack allows. None depends on the cluster's size, so a larger one has those of a smaller."""
        pins, blocks, least = self._pins, self._blocks, 2 if (self._pins.interleave or 1) > 1 else 1
        counts = {*range(_FEW_STAGES + 1), *divisors(MOST_STAGES, blocks, blocks + 1, blocks + 2)}
        most = min(self._most_stages, (blocks + 2) // (pins.interleave or 1), blocks)
        pps = [pins.pp] if pins.pp else sorted(pp for pp in counts if least <= pp <= most)
        dps = [pins.dp] if pins.dp else sorted(divisors(self._batch_size), reverse=True)
        tps = [pins.tp] if pins.tp else range(1, min(self._widest, widest_tp(self._cluster)) + 1)
        widths = [(tp, cp) for tp, cp in product(tps, self._cps()) if self._rules.allows(tp=tp, cp=cp)]
        fitting = (
            (dp, tp, pp, cp) for pp, (tp, cp), dp in product(pps, widths, dps) if dp * tp * pp * cp <= len(order)
        )
        allowed = [(dp, tp, pp, cp) for dp, tp, pp, cp in fitting if self._rules.allows(tp=tp, pp=pp, cp=cp)]
        return [degrees for degrees in allowed if self._fills_nodes(order, prod(degrees))] or allowed

    def _fills_nodes(self, order: Sequence[int], count: int) -> bool:
        """A launcher starts as many processes on each node."""
        node_of = self._cluster.node_of
        return count == len(order) or node_of(order[count]) == order[count] or node_of(order[count - 1]) == order[0]

    def _of_whale(self, pool: Sequence[Sequence[int]], every_size: bool, only_usual: bool) -> Iterator[Degrees]:
        size, node, ends = sum(map(len, pool)), self._cluster.group_of(pool[0][0]).devices, [0]
        for kind in pool:
            firsts = (self._cluster.devices_of(group)[0] for group in range(len(self._cluster.groups)))
            ends += [ends[0] + kind.index(first) for first in firsts if first in kind]
            ends[0] += len(kind)
        if len(pool) > 1:
            nodes = size // self._node
            ends += [self._node * count for count in range(1, nodes, -(-nodes // 32) or 1) if every_size]
            yield from self._within(size, self._node, ends)
            return
        # What is tried for some nodes does not depend on how many others there are, so more are never slower.
        counts = (n for n in range(1, size // node + 1) if n % (1 << (n >> _NODE_BITS).bit_length()) == 0)
        sizes = sorted({0, *ends, *(node * count for count in counts)}, reverse=True)
        for devices, fewer in pairwise(sizes):
            if is_usual(devices / node, node) or self._pins.has_degrees:
                yield from self._within(devices, node, [])
            elif devices == size or not only_usual:
                yield from self._filling(devices, node, fewer)

    def _shapes(self, size: int, node: int) -> Iterator[tuple[int, int, int]]:
        """Of one replica: tp, pp and cp."""
        return ((tp, pp, cp) for pp, cp in product(self._pps(size), self._cps()) for tp in self._tps(size, pp, node))

    def _within(self, size: int, node: int, ends: list[int]) -> Iterator[Degrees]:
        """Also with the most replicas that end by each of `ends`."""
        for tp, pp, cp in self._shapes(size, node):
            if most := min(size // (tp * pp * cp), self._batch_size):
                filling = [end // (tp * pp * cp) for end in ends]
                yield from ((dp, tp, pp, cp) for dp in self._dps(most, filling, size))

    def _filling(self, size: int, node: int, fewer: int) -> Iterator[Degrees]:
        """Those that take just `size` devices, or more than `fewer` with replicas that divide the batch."""
        for tp, pp, cp in self._shapes(size, node):
            most, spare = divmod(size, width := tp * pp * cp)
            dps = self._even_dps[bisect_right(self._even_dps, fewer // width) : bisect_right(self._even_dps, most)]
            yield from ((dp, tp, pp, cp) for dp in ([] if spare or most > self._batch_size else [most]) + dps)

    def _dps(self, most: int, filling: list[int], size: int) -> list[int]:
        """`filling` has those that fill some number of whole nodes."""
        counts = {most >> shift for shift in range(most.bit_length())} | set(filling)
        share = -(-self._batch_size // most)
        counts |= {-(-self._batch_size // share), *self._even_dps}
        counts = set(range(most + 1)) if size <= _FEW_DEVICES else counts
        return sorted((dp for dp in ({self._pins.dp} if self._pins.dp else counts) if 1 <= dp <= most), reverse=True)

    def _tps_in_a_node(self, kind: Sequence[int]) -> list[int]:
        inside = sorted(tp for tp in divisors(self._cluster.group_of(kind[0]).devices) if tp <= self._widest)
        return [self._pins.tp] if self._pins.tp else inside

    def _stages_by_kind(self, pool: Sequence[Sequence[int]]) -> Iterator[Arrangement]:
        """Each kind has stages of its own, with a tp of its own. The most memory comes first, or last."""
        ordered = sorted(pool, key=lambda kind: -self._cluster.group_of(kind[0]).device.memory_bytes)
        for dp in [self._pins.dp] if self._pins.dp else sorted(divisors(*map(len, pool)), reverse=True):
            choices = product(*map(self._tps_in_a_node, ordered))
            for tps in choices if len(pool) <= _FEW_KINDS else (found for found in choices if len(set(found)) == 1):
                counts = [len(kind) // (dp * tp) for kind, tp in zip(ordered, tps, strict=True)]
                allowed = sum(counts) == self._pins.pp if self._pins.pp else sum(counts) <= self._most_stages
                if allowed and min(counts) and dp <= self._batch_size:
                    parts = zip(ordered, tps, counts, strict=True)
                    groups = tuple(MeshGroup(kind[: count * dp * tp], dp, tp) for kind, tp, count in parts)
                    yield from (Arrangement(groups), Arrangement(groups[::-1]))

    def _kinds_in_each_stage(self, pool: Sequence[Sequence[int]]) -> Iterator[Arrangement]:
        """Each replica of the pipeline has devices of one kind, and takes a share of the batch to match."""
        for pp in self._pps(min(map(len, pool))):
            for tp in self._tps_in_a_node(pool[0]) if pp > 1 else ():
                sizes = [len(kind) // (pp * tp) * tp for kind in pool]
                dp = sum(sizes) // tp
                if min(sizes) and dp <= self._batch_size and self._pins.dp in (None, dp):
                    parts = (kind[s * n : (s + 1) * n] for s in range(pp) for kind, n in zip(pool, sizes, strict=True))
                    yield Arrangement((MeshGroup(tuple(chain(*parts)), dp, tp),))
