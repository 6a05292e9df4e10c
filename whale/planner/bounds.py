"""Bounds that need no cuts: they hold for every way to cut a model into the stages of an arrangement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from whale.ir.schedule import warm_up
from whale.planner.bench import Bench
from whale.planner.cuts import Cuts
from whale.planner.loads import Pipeline
from whale.planner.space import Arrangement


def spread(columns: Sequence[np.ndarray], amounts: Sequence[float], copies: np.ndarray) -> float:
    """The least load on the fullest of several kinds of holder, of which there are `amounts`, if units could be divided.

    `columns` has each unit's load on each kind. With several kinds this is a feasible point of the linear program's
    dual, which weighs each kind by the inverse of its total.
    """
    if len(columns) == 1:
        return float(columns[0] @ copies / amounts[0])
    loads = np.array(columns)
    totals = np.maximum(loads @ copies, 1e-300)
    return float((loads / totals[:, None]).min(axis=0) @ copies / (amounts / totals).sum())


def bubble_factor(stages: int, rows: int, batch_size: int) -> float:
    """How much longer than its even share a pipeline takes at least. Each stage waits for all those before it."""
    last = ((batch_size - 1) % rows + 1) / batch_size
    return stages * last / (1 - (1 - last) ** stages)


class Floor:
    """The ops at their best, with nothing else to pay for."""

    def __init__(self, bench: Bench, arrangement: Arrangement) -> None:
        used, copies = len(arrangement.devices), bench.folding.copies
        counts = np.bincount(bench.seating.group[list(arrangement.devices)])
        seats = [bench.alone(int(group), used) for group in np.flatnonzero(counts)]
        passes, counts = [bench.least_s(seat) for seat in seats], counts[counts > 0].tolist()
        self.is_mixed = len({seat.engine for seat in seats}) > 1
        self.is_plain = not self.is_mixed and len({run.shape for run in arrangement.runs}) == 1  # all stages are alike
        self.call_s, self.once_s = min(seat.site.call_s for seat in seats), min(seat.once_s for seat in seats)
        self.room_bytes = sum(seat.room_bytes * count for seat, count in zip(seats, counts, strict=True))
        self.step_s = spread([found.sum(axis=0) for found in passes], counts, copies)
        # Every runtime that recomputes does so in the repeated blocks.
        self.recomputed_s = spread([found.sum(axis=0) + found[0] * (copies > 1) for found in passes], counts, copies)
        largest = max(outer * inner for _, (outer, inner) in arrangement.runs) * arrangement.stages
        self.quickest_s = float(np.min([found.sum(axis=0) for found in passes], axis=0) @ copies / largest)


def even_s(pipeline: Pipeline, cuts: Cuts) -> tuple[float, float]:
    """A mesh's time for its passes and for its update, if each had its exact share of the tables."""
    copies, passes, computes, updates, saved_s = pipeline.bench.folding.copies, [], [], [], 0.0
    kinds = Counter(pipeline.seats)
    for seats in kinds:
        tables = [(pipeline.table(seat), pipeline.table(seat, last=True)) for seat in seats]
        busy = [(pipeline.count - 1) * a.pass_s + b.pass_s for a, b in tables]
        slowest = int(np.argmax([column @ copies for column in busy]))
        table = tables[slowest][0]
        passes.append(busy[slowest])
        computes.append((pipeline.count - 1) * table.compute_s + tables[slowest][1].compute_s)
        updates.append(table.update_s)
        saved_s = max(saved_s, table.dearest_bridge_s(cuts))
    counts, turns = list(kinds.values()), pipeline.setting.interleave
    passes_s = spread(passes, counts, copies)
    if saved_s:  # a cut replaces bridges with transfers, but never shortens an op
        stages = pipeline.count * turns
        passes_s = max(passes_s - stages * saved_s * cuts.most_crossing, spread(computes, counts, copies))
    pass_s = passes_s + pipeline.count * turns * min(2 * seats[0].site.call_s for seats in kinds)
    return pass_s, spread(updates, counts, copies) + pipeline.once_s


def fullness(pipeline: Pipeline, activations: bool) -> float:
    """Above 1, no cuts leave every stage within its memory."""
    setting, meshes, columns = pipeline.setting, len(pipeline.seats), []
    for mesh, seats in enumerate(pipeline.seats):
        table = pipeline.table(seats[0])
        in_flight = warm_up(setting.schedule, mesh, meshes, 1, pipeline.count) if setting.interleave == 1 else 1
        columns.append(table.static_bytes + in_flight * table.kept_bytes if activations else table.static_bytes)
    return spread(columns, [max(seats[0].room_bytes, 1) for seats in pipeline.seats], pipeline.bench.folding.copies)
