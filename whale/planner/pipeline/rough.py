"""Bounds on a pipeline's time from a few numbers for each stretch of like meshes.

The passes of a replica cost the same under any dp and pp, and its variables the same under any size of micro-batch. So
each is summed up once, and a bound for their combination takes microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain

import numpy as np

from whale.ir.schedule import SCHEDULES, ScheduleName
from whale.ir.strategy import Savers
from whale.planner.cache import SearchCache
from whale.planner.pipeline.candidate import Candidate, Pipeline, Turns
from whale.planner.pipeline.spreading import Load, Share, piped_s, side_by_side_s
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.least_costs import of_passes, of_variables
from whale.planner.tables.seats import Links, PipelineSeats, Seat, Stretch
from whale.planner.tables.unit_costs import CutEffects, Precision, UnitCosts

NO_EFFECTS = CutEffects(np.zeros(1), np.zeros(1))


class Passes:
    """Both passes of some samples through the whole model, on one replica."""

    def __init__(
        self, cache: SearchCache, cuts: Cuts, column: np.ndarray, forward_s: float, effects: CutEffects
    ) -> None:
        self.column, self.forward_s, self.effects = column, forward_s, effects
        self.load, self._cuts_s = Load.of(cache, cuts, column), dict[object, float]()

    @classmethod
    def of(cls, cache: SearchCache, cuts: Cuts, table: UnitCosts, precision: Precision) -> Passes:
        times = table.of_replica if precision == "replica" else table.passes(precision)
        effects = table.cut_effects(cuts, precision) if cuts.count > 2 else NO_EFFECTS
        return cls(cache, cuts, times.all_s, float(times.forward_s @ cache.folding.copies), effects)

    def cuts_s(self, links: Links, is_first: bool, interleave: int, transfers: bool) -> float:
        """The least that the cuts before a stretch's stages add. Without `transfers`, only what they save."""
        if (key := (links, is_first, interleave, transfers)) not in self._cuts_s:
            sizes, saved_s = self.effects
            each = [(float((byte_s * transfers * sizes - saved_s).min()), count) for byte_s, count in links]
            if is_first:  # it receives nothing in its first turn, but may be spared recomputation
                each.append((-float(saved_s.min() if interleave == 1 else saved_s.max()), 1))
            self._cuts_s[key] = sum(min(cut_s, cut_s * interleave) * count for cut_s, count in each)
        return self._cuts_s[key]


class Holdings:
    """What a pipeline's variables cost. It holds for any size of micro-batch below the whole batch, or for that."""

    def __init__(self, cache: SearchCache, candidate: Candidate, cuts: Cuts) -> None:
        pipeline = Pipeline(cache, candidate)
        seats, count = pipeline.seats, len(pipeline.seats.stretches)
        loads = [_variable_loads(cache, candidate, cuts, stretch) for stretch in seats.stretches]
        shares = ([load.share(at, count) for at, load in enumerate(found)] for found in zip(*loads, strict=True))
        self.in_pass, self.reduction, update = shares
        self.after_s = max(side_by_side_s(update, seats.lengths), pipeline.tied_weights_s(cuts, pipeline.meshes))


def holdings_of(cache: SearchCache, candidate: Candidate, cuts: Cuts) -> Holdings:
    savers, is_sliced = of_variables(candidate.savers), candidate.rows < cache.batch_size
    key = cache.seating.of_pipeline(candidate.meshes), candidate.labels, savers, is_sliced, cuts
    if key not in cache.holdings:
        cache.spend(150)
        cache.holdings[key] = Holdings(cache, replace(candidate, savers=savers), cuts)
    return cache.holdings[key]


def _variable_loads(cache: SearchCache, candidate: Candidate, cuts: Cuts, stretch: Stretch) -> list[Load]:
    """In each pass, in the reduction and in the update, on the device that has the least."""
    rows, labels, savers = candidate.rows, candidate.labels, candidate.savers
    if (key := (*stretch.kinds, labels, savers, rows < cache.batch_size, cuts)) not in cache.holdings:
        prices = (cache.least_tables.variables(seat, rows, labels, savers) for seat in chain(*stretch.kinds))
        columns = np.min([[found.pass_s, found.reduce_s, found.update_s] for found in prices], axis=0)
        cache.holdings[key] = [Load.of(cache, cuts, column) for column in columns]
    return cache.holdings[key]


class Rough:
    """The bounds for one pipeline's meshes. The search must choose the cuts, so that each stage awaits another."""

    def __init__(self, seats: PipelineSeats, cuts: Cuts, turns: Sequence[Turns]) -> None:
        self._seats, self._lengths, self._count = seats, seats.lengths, len(seats.lengths)
        self._is_plain = all(found.is_plain for found in turns)
        self._interleave = max(found.interleave for found in turns)
        stages, schedule = len(seats.by_mesh), turns[0].schedule
        self._transfers = _surely_transfers(cuts, stages, self._interleave, schedule)
        self._hidden = seats.hidden_part

    def shares(self, passes: Sequence[Passes], times: Sequence[float]) -> list[Share]:
        """For one micro-batch, which takes so many `times` each stretch's passes."""
        found, seats = [], self._seats
        for at, (own, count) in enumerate(zip(passes, times, strict=True)):
            whole_s, more_s = own.load.share(at, self._count)
            more_s += own.cuts_s(seats.links[at], at == 0, self._interleave, self._transfers)
            found.append((count * whole_s, count * more_s + 2 * seats.call_s * self._lengths[at]))
        return found

    def step_s(
        self, full: int, shares: Sequence[Share], last: Sequence[Share], forward_s: float, held: Holdings | None
    ) -> float:
        """`full` micro-batches have `shares`, and a shorter one `last`. `forward_s` is a part of the first share."""
        lengths = self._lengths
        if self._count > 1 and self._interleave > 1:  # a stretch's stages are then no neighbours
            return 0.0
        if held:
            shares = [(a + c, b + d) for (a, b), (c, d) in zip(shares, held.in_pass, strict=True)]
        busy_s = piped_s(shares, lengths, full) if self._is_plain else 0.0
        totals = [(full * a + c, full * b + d) for (a, b), (c, d) in zip(shares, last, strict=True)]
        busy_s = max(busy_s, side_by_side_s(totals, lengths))
        if held:  # only the first stage's last backward pass hides any of the reduction
            totals = [(a + c, b + d) for (a, b), (c, d) in zip(totals, held.reduction, strict=True)]
            if lengths == [1]:
                busy_s = max(busy_s, sum(totals[0]) - self._hidden * (sum(shares[0]) - forward_s))
            else:
                busy_s = max(busy_s, side_by_side_s(totals, lengths, self._hidden / full))
        return busy_s + (held.after_s if held else 0.0) + self._seats.once_s


def _surely_transfers(cuts: Cuts, stages: int, interleave: int, schedule: ScheduleName) -> bool:
    """Where some stage must do without weights, less may cross than `Cuts.sorts` says."""
    is_usual = cuts.count - 1 > stages and cuts.has_weights_for(stages * interleave)
    return is_usual and not SCHEDULES[schedule].receives_ahead


def rough_s(cache: SearchCache, candidate: Candidate, cuts: Cuts) -> float:
    """With all prices but those of the bridges between replicas."""
    seats, rows, savers = cache.seating.of_pipeline(candidate.meshes), candidate.rows, of_passes(candidate.savers)
    (full, rest), rough = divmod(cache.batch_size, rows), Rough(seats, cuts, candidate.turns)
    slowest = [_slowest(cache, candidate, savers, cuts, stretch) for stretch in seats.stretches]
    passes = [found for _, found in slowest]
    if rest and all(seat.samples(rest) == seat.samples(rows) for kind in seats.kinds for seat in kind):
        full, rest = full + 1, 0
    last = [(0.0, 0.0)] * len(passes)
    if rest and len(passes) == len(seats.by_mesh[0]) == 1:  # its ops take their least times
        seat = slowest[0][0]
        last = [(cache.least_s(seat) @ cache.folding.copies * seat.samples(rest) * seat.tp_share / cache.batch_size, 0)]
    cache.spend(30 + 10 * len(passes))
    shares = rough.shares(passes, [1] * len(passes))
    return rough.step_s(full, shares, last, passes[0].forward_s, holdings_of(cache, candidate, cuts))


def _slowest(
    cache: SearchCache, candidate: Candidate, savers: Savers, cuts: Cuts, stretch: Stretch
) -> tuple[Seat, Passes]:
    """The seat that sets a stretch's pace. Where its meshes differ in their links, each unit takes the best."""
    rows, labels, known = candidate.rows, candidate.labels, cache.passes
    # Few other candidates have the odd shards of a mixed mesh, so the many small ops are not worth pricing yet.
    precision: Precision = "replica's products" if len(stretch.kinds[0]) > 1 else "replica"

    def passes(seat: Seat) -> Passes:
        table = cache.least_tables.replica(seat, rows, labels, savers)
        if (found := known.get(key := (table, cuts, precision))) is None:
            cache.spend(150)
            found = known[key] = Passes.of(cache, cuts, table, precision)
        return found

    first = stretch.kinds[0]
    at = max(range(len(first)), key=lambda at: passes(first[at]).load.total) if len(first) > 1 else 0
    if len(options := tuple(dict.fromkeys([passes(kind[at]) for kind in stretch.kinds]))) == 1:
        return first[at], options[0]
    if options not in known:
        saved_s = reduce(np.maximum, [found.effects.saved_s for found in options])
        column, effects = reduce(np.minimum, [found.column for found in options]), options[0].effects
        known[options] = Passes(cache, cuts, column, 0.0, effects._replace(saved_s=saved_s))
    return first[at], known[options]
