"""Which shardings the search tries on an arrangement."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from math import prod

from whale.planner.bench import Bench
from whale.planner.choices import Allowed
from whale.planner.folding import BATCH_LABEL, WHOLE_LABEL, Folding, Labels
from whale.planner.space import Arrangement

_FEW_SHARDINGS, _FEW_OPS = 256, 64  # up to both, every sharding is tried
_TEMPORARIES = 0.1  # of a device's memory, which a sharding that is short of memory leaves free


def every_weight(folding: Folding, ways: int) -> Allowed:
    """What `tp` means: each weight that can be split is."""
    return tuple(folding.weight_labels(at, ways) or (WHOLE_LABEL,) for at in range(len(folding.leaders)))


def any_split(folding: Folding, ways: int) -> Allowed:
    """Whale's hybrid: some layers split a weight, and others the batch."""
    return tuple((WHOLE_LABEL, BATCH_LABEL, *folding.weight_labels(at, ways)) for at in range(len(folding.leaders)))


def splits_a_weight(labels: Labels) -> bool:
    return max(labels) > BATCH_LABEL


class Shardings:
    """Those that the allowed labels give on an arrangement's widest mesh. Every stage takes the same."""

    def __init__(self, bench: Bench, arrangement: Arrangement, allowed: Allowed, sequence_parallel: bool) -> None:
        self._bench, self._allowed, self.sequence_parallel = bench, allowed, sequence_parallel
        widest = max(arrangement.meshes, key=lambda mesh: mesh.shape[1])
        self._seat = bench.seating.seats(widest, len(arrangement.devices))[0]
        self._stages = arrangement.stages
        self.are_few = 1 < prod(map(len, allowed)) <= _FEW_SHARDINGS and len(bench.folding.ops) <= _FEW_OPS

    @cached_property
    def is_hybrid(self) -> bool:
        return any(BATCH_LABEL in labels for labels in self._allowed)

    def least_step_s(self, crossing: int) -> float:
        """A bound on a stage's passes for any of them. A cut may save the bridges of `crossing` tensors."""
        rows = self._bench.batch_size - (not self._bench.micro_batch_obstacle and self._bench.batch_size > 1)
        choices = self._bench.solver(self._seat, rows, self.sequence_parallel).choices
        cells, dearest_s = choices.least_s(self._seat, self._allowed)
        self._bench.spend(60 * len(self._allowed))
        return (choices.relaxation.least(cells) - (self._stages - 1) * crossing * dearest_s) / self._stages

    def everything(self, rows: int, crossing: int) -> Iterator[tuple[Labels, float]]:
        """Each sharding, with the same bound for one micro-batch at real prices."""
        choices = self._bench.solver(self._seat, rows, self.sequence_parallel).choices
        cells, dearest_s = choices.pass_s(self._seat, rows, self._allowed)
        for labels in product(*self._allowed):
            total_s = cells[choices.relaxation.cells_of(labels)].sum()
            yield labels, (total_s - (self._stages - 1) * crossing * dearest_s) / self._stages

    def fastest(self, rows: int) -> list[Labels]:
        """CP-SAT's choice. A hybrid has more: one for when compute hides the reduction, and one to save memory."""
        if self._seat.mesh.shape[1] == 1 or all(len(labels) == 1 for labels in self._allowed):
            return [tuple(labels[0] for labels in self._allowed)]
        bench, seat = self._bench, self._seat
        solver, count = bench.solver(seat, rows, self.sequence_parallel), -(-bench.batch_size // rows)
        upkeep = solver.choices.upkeep(seat, rows, self._allowed)
        hidden_s = solver.choices.pass_s(seat, rows, self._allowed)[0] + upkeep["pass_s"] + upkeep["update_s"] / count
        exposed_s = hidden_s + upkeep["reduce_s"] / count
        found = [solver.fastest(exposed_s)]
        bench.spend(100 * len(self._allowed))
        if self.is_hybrid and found[0]:
            found.append(solver.fastest(hidden_s))
            # Repeated blocks keep their choice: memory savers and `tp` are the ways to shrink those.
            kept = zip(self._allowed, found[0], bench.folding.is_repeated, strict=True)
            allowed = tuple((label,) if is_repeated else labels for labels, label, is_repeated in kept)
            sizes, barred = upkeep["static_bytes"], solver.choices.barred(allowed)
            held = bench.sample_bytes("full") * rows / len(seat.mesh.devices)
            budget = (1 - _TEMPORARIES) * seat.room_bytes * self._stages - held
            needed = sizes[solver.choices.relaxation.cells_of(found[0])].sum()
            if needed > budget >= solver.choices.relaxation.least(sizes + barred):
                found.append(solver.fastest(exposed_s + barred, (sizes, budget)))
        return list(dict.fromkeys(filter(None, found)))
