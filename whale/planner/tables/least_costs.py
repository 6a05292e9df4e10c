"""A table of lower bounds that takes little new work, since it is put together from parts that many tables share."""

from __future__ import annotations

from functools import cache, cached_property

import numpy as np

from whale.ir.strategy import Savers
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import Labels
from whale.planner.tables.pricing import VariablePrice
from whale.planner.tables.seats import Seat
from whale.planner.tables.unit_costs import CutEffects, PassTimes, Tables, UnitCosts


@cache
def of_passes(savers: Savers) -> Savers:
    """Those that change a replica's own work. Recomputing only some blocks counts as recomputing none."""
    return savers.without("zero", "offload", "recompute_blocks", *(["recompute"] if savers.recompute_blocks else []))


@cache
def of_variables(savers: Savers) -> Savers:
    """Those that decide where the variables are."""
    return savers.without("recompute", "recompute_blocks", "attention_blocks", "tp_overlap")


class LeastTables:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._pricing = tables, tables.pricing
        self._replicas: dict[object, UnitCosts] = {}
        self._variables: dict[object, VariablePrice] = {}
        self.table = cache(lambda *key: LeastCosts(self, *key))

    def replica(self, seat: Seat, rows: int, labels: Labels, savers: Savers) -> UnitCosts:
        """The table of some seat with the same shards and tp. Only a replica's own prices are the same in it."""
        shards = seat.samples(rows), seat.mesh.dp > 1, rows < self._pricing.graph.batch_size
        if (found := self._replicas.get(key := (self._pricing.replica_kind(seat), shards, labels, savers))) is None:
            found = self._replicas[key] = self._tables.table(seat, rows, labels, savers)
        return found

    def variables(self, seat: Seat, rows: int, labels: Labels, savers: Savers) -> VariablePrice:
        """Columns for the large variables, with their fetches in `pass_s`.

        They hold for any size of micro-batch below the whole batch, or for that.
        """
        key = seat, rows < self._pricing.graph.batch_size, labels, savers
        if (found := self._variables.get(key)) is None:
            found = self._tables.table(seat, rows, labels, savers).large_variables
            found = self._variables[key] = found._replace(pass_s=found.pass_s + found.fetch_s)
        return found


class LeastCosts:
    """It has the columns of `UnitCosts` that the bounds read, without small variables and bridges between replicas."""

    def __init__(self, tables: LeastTables, seat: Seat, rows: int, labels: Labels, savers: Savers) -> None:
        self.seat, self._savers, self._tables = seat, savers, tables
        self._of_variables = seat, rows, labels, of_variables(savers)
        self._of_replica = seat, rows, labels, of_passes(savers)

    @cached_property
    def _replica(self) -> UnitCosts:
        return self._tables.replica(*self._of_replica)

    @cached_property
    def _prices(self) -> VariablePrice:
        return self._tables.variables(*self._of_variables)

    @property
    def reduce_s(self) -> np.ndarray:
        return self._prices.reduce_s

    @property
    def update_s(self) -> np.ndarray:
        return self._prices.update_s

    @property
    def priced(self) -> PassTimes:
        return self._replica.of_replica

    @cached_property
    def exact(self) -> PassTimes:
        ops_s, all_s, forward_s = self.priced
        return PassTimes(ops_s, all_s + self._prices.pass_s, forward_s)

    @property
    def backward_s(self) -> np.ndarray:
        """No less than its compute, which is what can hide a reduction."""
        return self.exact.all_s - self.exact.forward_s

    @property
    def static_bytes(self) -> np.ndarray:
        return self._prices.static_bytes

    @property
    def kept_bytes(self) -> np.ndarray:
        """Casts of weights that are fetched are made again."""
        return self._replica.replica_bytes[self._savers.fetches_weights]

    def cut_effects(self, cuts: Cuts, _: object) -> CutEffects:
        return self._replica.cut_effects(cuts, "replica")
