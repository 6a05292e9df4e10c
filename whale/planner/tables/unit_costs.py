"""Each unit's cost on one seat under one sharding, as columns that the stage search adds up over any range.

No entry exceeds what the simulator charges, so every sum of them is a lower bound.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from whale.costmodel import memory
from whale.ir.instructions import Compute, Home, Instruction
from whale.ir.program import Program
from whale.ir.strategy import Savers, placing
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import WHOLE_LABEL, Labels
from whale.planner.tables.lowered import Lowered, Retained, Variables
from whale.planner.tables.price_list import ON_ALL, ON_ROWS, ON_SAMPLES
from whale.planner.tables.pricing import (
    Pricing,
    TemplateKey,
    VariablePrice,
    put_off_time,
    resized,
    time_of,
    variable_price,
)
from whale.planner.tables.seats import Seat

FORWARD, BACKWARD = range(2)  # the rows of an array of times
_NO_SAVERS = Savers()
# Which instructions are priced. A replica's are all but the bridges between replicas, and so cost the same for any dp.
# With the products go the bridges. With only those, the bounds also hold for the same samples in smaller micro-batches.
Precision = Literal["all", "replica", "products", "replica's products", "bridges"]


class PassTimes(NamedTuple):
    """Each unit's time for both passes of one micro-batch."""

    ops_s: np.ndarray
    all_s: np.ndarray  # with bridges and recomputation
    forward_s: np.ndarray  # the ops' forward passes alone


class CutEffects(NamedTuple):
    """For each sort of cut, how a micro-batch changes for the stage that starts there."""

    transfer_bytes: np.ndarray  # the least that a device receives and sends back
    saved_s: np.ndarray  # the most that it saves in bridges and recomputation


def _of_variables(field: str, largest: bool = False) -> cached_property[np.ndarray]:
    """The column with a field of `VariablePrice`: for each unit, the sum over its variables or else the largest."""

    def column(table: UnitCosts) -> np.ndarray:
        charges, prices = table._variables.charges, getattr(table._variable_prices, field)
        return charges.most(prices) if largest else charges.sum(prices)

    return cached_property(column)


class UnitCosts:
    """Columns by position in the folding. Each is priced when it is first asked for."""

    accumulate_s = _of_variables("pass_s")  # the part of a backward pass that is spent on the weights' gradients
    reduce_s = _of_variables("reduce_s")
    update_s = _of_variables("update_s")
    static_bytes = _of_variables("static_bytes")
    updated_bytes = _of_variables("updated_bytes", largest=True)
    reduced_bytes = _of_variables("reduced_bytes")
    gradient_bytes = _of_variables("gradient_bytes")
    dense_bytes = _of_variables("dense_bytes")
    largest_dense_bytes = _of_variables("dense_bytes", largest=True)

    def __init__(self, tables: Tables, seat: Seat, rows: int, labels: Labels, savers: Savers) -> None:
        self.seat, self.rows, self.labels, self.savers = seat, rows, labels, savers
        self._tables, self._pricing = tables, tables.pricing
        self._key = self._pricing.template_key(seat, rows, savers)
        self._of_a_replica = ON_SAMPLES if self._key.has_dp else ON_ROWS  # what its own prices depend on, at most
        self._effects: dict[object, CutEffects] = {}
        self._replays = self._key.savers != _NO_SAVERS or seat.mesh.cp > 1  # a ring passes its keys round again

    @cached_property
    def _program(self) -> Program:
        return self._pricing.program(self.seat, self.rows, self.labels, self.savers)

    @cached_property
    def _lowered(self) -> Lowered:
        return self._tables.lowered(self._key, self.labels)

    @cached_property
    def _retained(self) -> Retained:
        return self._tables.retained(self._key, self.labels)

    @cached_property
    def _variables(self) -> Variables:
        return self._tables.variables(_placing_ops(self._key), self.labels, False)

    def _prices(
        self, what: str, items: Any, price: Callable[[Any], object], extra: object = None, most: int = ON_ALL
    ) -> np.ndarray:
        return self._pricing.prices(what, items, self.seat, self.rows, price, extra, most)

    def _time(self, step: Instruction) -> tuple[float, float]:
        return time_of(self._program, self.seat.site, step)

    @cached_property
    def _times(self) -> np.ndarray:
        return self._prices("time", self._lowered.steps, self._time).reshape(-1, 2).T

    def _times_by(self, precision: Precision) -> np.ndarray:
        if precision == "all":
            return self._times
        most = self._of_a_replica
        if precision == "replica":
            return self._prices("time", self._lowered.steps, self._time, most=most).reshape(-1, 2).T
        bounds = self._lowered.floor if precision == "bridges" else self._lowered.quick
        return bounds.times(self.seat, self.rows, self._time, most if precision == "replica's products" else ON_ALL)

    @cached_property
    def _variable_prices(self) -> VariablePrice:
        return self._prices_of(self._variables)

    def _prices_of(self, variables: Variables) -> VariablePrice:
        def price(variable: int) -> VariablePrice:
            return variable_price(self._program, self.seat.site, variable)

        return VariablePrice(*self._pricing.variable_prices(variables.items, self.seat, self.rows, self.savers, price))

    @cached_property
    def large_variables(self) -> VariablePrice:
        """The columns of the large variables alone, which are lower bounds for a part of the work."""
        found = self._tables.variables(_placing_ops(self._key), self.labels, True)
        return VariablePrice(*map(found.charges.sum, self._prices_of(found)))

    def _replayed_s(self, times: np.ndarray) -> np.ndarray | float:
        return self._retained.replayed.sum(times[FORWARD]) if self._replays else 0.0

    @cached_property
    def forward_s(self) -> np.ndarray:
        return self._lowered.all.sum(self._times[FORWARD])

    @cached_property
    def backward_s(self) -> np.ndarray:
        return self._lowered.all.sum(self._times[BACKWARD]) + self._replayed_s(self._times) + self.accumulate_s

    @cached_property
    def backward_bridges_s(self) -> np.ndarray:
        """The part of the backward pass that is surely no compute."""
        return self._lowered.all.sum(self._times[BACKWARD]) - self._lowered.computes.sum(self._times[BACKWARD])

    @cached_property
    def put_off_s(self) -> np.ndarray:
        """The part of the backward pass that a schedule can put off. Whale's executor cannot under ZeRO's scatters."""
        is_whales = self._pricing.graph.traits.tensorflow_transport
        if self.savers.zero > 1 and self.seat.mesh.dp * self.seat.mesh.cp > 1 and is_whales:
            return np.zeros_like(self.accumulate_s)
        times = self._prices("put off", self._lowered.steps, partial(put_off_time, self._program, self.seat.site))
        return self._lowered.computes.sum(times) + self.accumulate_s

    @cached_property
    def compute_s(self) -> np.ndarray:
        """The ops alone, in both passes."""
        return self._lowered.computes.sum(self._times.sum(axis=0))

    @cached_property
    def exact(self) -> PassTimes:
        return PassTimes(
            self.compute_s, self.forward_s + self.backward_s, self._lowered.computes.sum(self._times[FORWARD])
        )

    @cached_property
    def quick(self) -> PassTimes:
        return self.passes("products")

    @cached_property
    def priced(self) -> PassTimes:
        return self.passes("all")

    @cached_property
    def of_replica(self) -> PassTimes:
        return self.passes("replica")

    def passes(self, precision: Precision) -> PassTimes:
        """A lower bound on `exact`, without the work on the weights' gradients."""
        lowered, times = self._lowered, self._times_by(precision)
        both = times[FORWARD] + times[BACKWARD]
        all_s = lowered.all.sum(both) + self._replayed_s(times)
        return PassTimes(lowered.computes.sum(both), all_s, lowered.computes.sum(times[FORWARD]))

    @cached_property
    def unreplayed_s(self) -> np.ndarray:
        """The recomputation that a stage is spared if the next one starts at this unit: only that one needs it."""
        return self._spared_s(self._times)

    def _spared_s(self, times: np.ndarray) -> np.ndarray:
        if not self._replays:
            return np.zeros(len(self._pricing.folding.copies))
        return self._retained.for_later.sum(times[FORWARD])

    def cut_effects(self, cuts: Cuts, precision: Precision) -> CutEffects:
        if (key := (cuts, precision)) not in self._effects:
            seat, times, (surely, at_most) = self.seat, self._times_by(precision), cuts.sorts
            share = 0 if seat.is_uneven else seat.tp_share
            parts = np.where(self._lowered.arrives_whole(cuts), 1, share) * (seat.samples(self.rows) / seat.mesh.cp)
            spared_s = self._spared_s(times)[cuts.positions[1:-1]].max(initial=0) if self._replays else 0.0
            bridges_s = self._lowered.replaced(cuts).sum((1 + self._replays) * times[FORWARD] + times[BACKWARD])
            self._effects[key] = CutEffects(surely @ (cuts.sample_bytes * parts), at_most @ bridges_s + spared_s)
        return self._effects[key]

    def bridges_s(self, cuts: Cuts) -> np.ndarray:
        """For each pass and each of `cuts.reads`, the bridges that a cut would replace with a transfer."""
        replaced = self._lowered.replaced(cuts)
        found = np.array([replaced.sum(row) for row in self._times], dtype=float)
        if self._replays:  # they may run again
            found[BACKWARD] += found[FORWARD]
        return found

    def _bytes_of_buffers(self, most: int) -> np.ndarray:
        def price(buffer: tuple[int, Home]) -> int:
            tensor, home = buffer
            return memory.live_bytes(self._program, tensor, resized(home, self._program))

        extra = self.savers.attention_blocks, self.savers.recompute == "selective"
        return self._prices("bytes", self._retained.buffers, price, extra, most)

    @cached_property
    def _buffer_bytes(self) -> np.ndarray:
        return self._bytes_of_buffers(ON_ALL)

    @cached_property
    def replica_bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """The part of `kept_bytes` that is the same for any dp, and the part of that which grows with the batch."""
        sizes, retained = self._bytes_of_buffers(self._of_a_replica), self._retained
        return retained.kept.sum(sizes), retained.kept.sum(sizes * retained.grows)

    @cached_property
    def kept_bytes(self) -> np.ndarray:
        """For each micro-batch in flight."""
        return self._retained.kept.sum(self._buffer_bytes)

    @cached_property
    def kept_batch_bytes(self) -> float:
        """The whole model's kept bytes, counting only the tensors that grow with the batch."""
        return float(self._retained.kept.sum(self._buffer_bytes * self._retained.grows) @ self._pricing.folding.copies)

    @cached_property
    def passing_bytes(self) -> np.ndarray:
        """Made again for the backward pass of the unit's segment."""
        return self._retained.passing.sum(self._buffer_bytes)

    @cached_property
    def working_bytes(self) -> np.ndarray:
        def price(step: Instruction) -> int:
            program = self._program
            return memory.working_bytes(program, program.compute(step.op)) if isinstance(step, Compute) else 0

        sizes = self._prices("working", self._lowered.steps, price, self.savers.fetches_weights)
        return self._lowered.computes.most(sizes)


@cache
def _without_recomputation(key: TemplateKey) -> TemplateKey:
    return key._replace(savers=key.savers.without("recompute"))


@cache
def _placing_ops(key: TemplateKey) -> TemplateKey:
    return key._replace(savers=placing(key.savers, "ops"))


class Tables:
    """Makes each table, and each lowering behind it, once."""

    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        self.lowerings = 0
        self._table = cache(lambda *key: UnitCosts(self, *key))
        self._lowered = cache(self._lower)
        self.retained = cache(self._retain)
        self.variables = cache(partial(Variables, pricing))

    def table(self, seat: Seat, rows: int, labels: Labels, savers: Savers) -> UnitCosts:
        return self._table(seat, rows, labels if seat.mesh.tp > 1 else (WHOLE_LABEL,) * len(labels), savers)

    def lowered(self, key: TemplateKey, labels: Labels) -> Lowered:
        return self._lowered(_without_recomputation(key), labels)

    def _lower(self, key: TemplateKey, labels: Labels) -> Lowered:
        self.lowerings += 1
        return Lowered(self.pricing, key, labels)

    def _retain(self, key: TemplateKey, labels: Labels) -> Retained:
        self.lowerings += 1
        return Retained(self.pricing, self.lowered(key, labels), key)
