"""Which shardings the search tries on an arrangement."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from itertools import product
from math import inf, prod

from whale.costmodel.stage import exposed_reduction_s
from whale.ir.layout import Mesh
from whale.ir.strategy import Savers
from whale.planner.cache import SearchCache
from whale.planner.search.space import Arrangement
from whale.planner.sharding.costs import Allowed, ShardingCosts
from whale.planner.tables.folding import BATCH_LABEL, WHOLE_LABEL, Folding, Labels
from whale.planner.tables.seats import Seat

_FEW_SHARDINGS = 256  # up to this many in a small graph, every one is tried
_WORTHWHILE = 0.995  # of data parallelism's time
_BACKWARD = 2 / 3  # of both passes, roughly
_USUAL_BYTES = 2**35  # of activations on a device
_TEMPORARIES = 0.1  # of a device's memory, which a sharding that is short of memory leaves free


def every_weight(folding: Folding, ways: int) -> Allowed:
    """What `tp` means: each weight that can be split is."""
    return tuple(folding.weight_labels(at, ways) or (WHOLE_LABEL,) for at in range(len(folding.leaders)))


def as_in_stack(folding: Folding, splits: Mapping[int, str], ways: int) -> Allowed:
    """A stack's one sharding. A weight with too few parts for it splits as it can."""
    labels = (folding.options[at].index(splits[leader]) for at, leader in enumerate(folding.leaders))
    pairs = zip(labels, every_weight(folding, ways), strict=True)
    return tuple((label,) if label == WHOLE_LABEL or label in others else others for label, others in pairs)


def any_split(folding: Folding, ways: int) -> Allowed:
    """Whale's hybrid: some layers split a weight, and others the batch."""
    return tuple((WHOLE_LABEL, BATCH_LABEL, *folding.weight_labels(at, ways)) for at in range(len(folding.leaders)))


def splits_a_weight(labels: Labels) -> bool:
    return max(labels) > BATCH_LABEL


class Family:
    """The shardings that some allowed labels give on an arrangement's widest mesh. Every stage takes the same one."""

    def __init__(self, cache: SearchCache, arrangement: Arrangement, allowed: Allowed, savers: Savers) -> None:
        """`savers` has those that change where ops are placed, and `tp_overlap`."""
        self._cache, self._arrangement, self._allowed, self.savers = cache, arrangement, allowed, savers
        self.is_enumerable = cache.is_small and 1 < prod(map(len, allowed)) <= _FEW_SHARDINGS
        self.is_hybrid = any(BATCH_LABEL in labels for labels in allowed)
        self._seat = functools.cache(self._find_seat)

    def _find_seat(self, dp: int | None = None) -> Seat:
        widest = max(self._arrangement.groups, key=lambda group: group.tp)
        mesh = Mesh.of(widest.devices, dp or widest.dp, widest.tp)
        return self._cache.seating.seats(mesh, len(self._arrangement.devices))[0]

    def _costs(self, seat: Seat, rows: int) -> ShardingCosts:
        return self._cache.solver(seat, rows, self.savers).costs

    def _stage_s(self, total_s: float, slowest_bridge_s: float, crossing: int) -> float:
        """The average stage's part of a total. Each cut may save the bridges of `crossing` tensors."""
        stages = self._arrangement.stages
        return (total_s - (stages - 1) * crossing * slowest_bridge_s) / stages

    def least_step_s(self, crossing: int) -> float:
        """A lower bound on the average stage's passes in a step, under any of the shardings."""
        known, seat = self._cache.least_step_s, self._seat(dp=1)
        if (key := (seat, self._allowed, self.savers)) not in known:
            costs = self._costs(seat, self._cache.batch_size)
            cells, slowest_bridge_s = costs.least_s(seat, self._allowed)
            known[key] = costs.relaxation.least(cells), slowest_bridge_s
        return self._stage_s(*known[key], crossing) / (self._arrangement.dp * self._arrangement.division.cp)

    def everything(self, rows: int, crossing: int) -> Iterator[tuple[Labels, float]]:
        """Each sharding, with a lower bound on the average stage's passes in one micro-batch."""
        costs = self._costs(self._seat(), rows)
        cells, slowest_bridge_s = costs.pass_s(self._seat(), rows, self._allowed, exact=True)
        for labels in product(*self._allowed):
            yield labels, self._stage_s(cells[costs.relaxation.cells_of(labels)].sum(), slowest_bridge_s, crossing)

    def fastest(self, rows: int, worthwhile: bool = False) -> list[Labels]:
        """CP-SAT's choices. With `worthwhile`, leave out a hybrid that promises no gain over data parallelism."""
        cache = self._cache
        if self._arrangement.tp == 1 or all(len(labels) == 1 for labels in self._allowed):
            return [tuple(labels[0] for labels in self._allowed)]
        seat = self._seat(None if cache.is_small or self.is_hybrid else 1)
        if not cache.is_small:  # the choice hardly depends on the micro-batch, so it is made for one size
            rows = cache.batch_size if self.is_hybrid or cache.micro_batch_obstacle else self._usual_rows(seat)
        if (key := (seat, rows, self._allowed, self.savers, worthwhile)) not in cache.fastest:
            cache.fastest[key] = list(dict.fromkeys(filter(None, self._solve(seat, rows, worthwhile))))
            cache.spend(200 * len(self._allowed))
        return cache.fastest[key]

    def _usual_rows(self, seat: Seat) -> int:
        """The power of four that a replica would take. A larger cluster must choose alike, so its size has no say."""
        share = self._cache.batch_size / self._arrangement.dp
        fitting = seat.mesh.tp * _USUAL_BYTES / (self._cache.sample_bytes("none") or 1)
        return 1 << max(int(min(share, fitting)).bit_length() - 1, 0) // 2 * 2

    def _solve(self, seat: Seat, rows: int, worthwhile: bool) -> Iterator[Labels | None]:
        cache, solver = self._cache, self._cache.solver(seat, rows, self.savers)
        costs, relaxation, micro_batches = solver.costs, solver.costs.relaxation, -(-cache.batch_size // rows)
        variables = costs.variables(seat, rows, self._allowed)
        pass_s = costs.pass_s(seat, rows, self._allowed, cache.is_small)[0] + variables.pass_s
        hidden_s = pass_s + variables.update_s / micro_batches
        exposed_s = hidden_s + variables.reduce_s / micro_batches
        if not self.is_hybrid:
            yield solver.fastest(exposed_s)
            return
        # How much of the reduction compute hides is not a sum over layers, so a hybrid is solved for all and for none.
        plain = tuple(BATCH_LABEL if BATCH_LABEL in labels else labels[0] for labels in self._allowed)
        cells, fastest = relaxation.cells_of(plain), plain
        reduce_s = variables.reduce_s[cells].sum()
        is_hidden = exposed_reduction_s(seat.site, reduce_s, inf, _BACKWARD * pass_s[cells].sum()) < reduce_s / 2
        for cost_s in (hidden_s, exposed_s) if is_hidden else (exposed_s, hidden_s):
            if not worthwhile or relaxation.least(cost_s) < _WORTHWHILE * cost_s[cells].sum():
                yield (found := solver.fastest(cost_s))
                if found and fastest is plain:
                    fastest = found
            if worthwhile and is_hidden:
                break
        # If the weights do not fit, solve again within memory. Repeated blocks keep their choice: the memory savers
        # and `tp` shrink those.
        kept = zip(self._allowed, fastest, cache.folding.is_repeated, strict=True)
        barred = costs.barred(tuple((label,) if is_repeated else labels for labels, label, is_repeated in kept))
        activation_bytes = cache.sample_bytes("full") * rows / len(seat.mesh.devices)
        sizes, budget = variables.static_bytes, (1 - _TEMPORARIES) * seat.room_bytes() * self._arrangement.stages
        if cache.micro_batch_obstacle:
            budget -= activation_bytes
        if sizes[relaxation.cells_of(fastest)].sum() > budget >= relaxation.least(sizes + barred):
            yield solver.fastest(exposed_s + barred, sizes, budget)
