"""Choose what the tp axis splits in each layer, as an integer program. The dp axis splits the batch.

With x[d, l] = 1 when decision d takes label l, and y[t, c] = 1 when the labels select cell c of table t:

    minimise    sum cost[d, l] x[d, l]  +  sum cost[t, c] y[t, c]
    subject to  sum_l x[d, l] = 1
                sum of y[t, c] over the cells c in which d has label l  =  x[d, l]     for each d of table t
                sum memory[d, l] x[d, l] <= budget

`costs.py` fills the tables. A sharding that CP-SAT found earlier is used again when it meets the relaxation's bound.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from whale.planner.sharding.costs import ShardingCosts
from whale.planner.sharding.relaxation import Scope
from whale.planner.tables.folding import Labels

if TYPE_CHECKING:
    from ortools.sat.python import cp_model_helper as cp_sat

_RESOLUTION = 1e8  # integer steps in the total of a cost

Literals = list[dict[int, int]]  # for each decision and label, the number of its variable
Tables = dict[Scope, np.ndarray]


class Solver:
    def __init__(self, costs: ShardingCosts) -> None:
        self.costs, self.solves = costs, 0
        self._found: dict[Labels, list[int]] = {}
        # Of equal choices take the first, so that the optimum is one sharding however it was found.
        self._ties = np.zeros(costs.cells)
        for decision, size in enumerate(costs.sizes):
            self._ties[costs.offsets[decision,] :][:size] = np.arange(size) * (1 + decision % 7)

    def fastest(
        self, cost_s: np.ndarray, memory_bytes: np.ndarray | None = None, budget_bytes: float = 0
    ) -> Labels | None:
        """Return the cheapest labels. With `memory_bytes` by cell, only those that keep within the budget."""
        relaxation = self.costs.relaxation
        own = (table for scope, table in relaxation.tables(cost_s).items() if len(scope) == 1)
        costs = np.round(cost_s * (_RESOLUTION / (sum(table.min() for table in own) or 1))) + self._ties
        least = relaxation.least(costs)
        for labels, cells in self._found.items():
            if costs[cells].sum() <= least and (memory_bytes is None or memory_bytes[cells].sum() <= budget_bytes):
                return labels
        self.solves += 1
        sizes = None if memory_bytes is None else relaxation.tables(memory_bytes)
        found = _solve(relaxation.tables(costs), sizes, budget_bytes)
        if found is not None:
            self._found[found] = relaxation.cells_of(found)
        return found


def _solve(costs: Tables, sizes: Tables | None, budget_bytes: float) -> Labels | None:
    """The model is written as CP-SAT's own message: its Python wrapper imports pandas, which takes half a second."""
    from ortools.sat.python import cp_model_helper as cp_sat  # a stack has its own sharding, and never needs this

    model = cp_sat.CpModelProto()
    chosen: Literals = []
    for scope, table in costs.items():
        if len(scope) == 1:
            chosen.append({label: _variable(model, table[label]) for label in np.flatnonzero(table < np.inf).tolist()})
            model.constraints.add().exactly_one.literals.extend(list(chosen[-1].values()))
        else:
            _link_table(model, chosen, scope, table)
    if sizes:
        _limit_memory(model, chosen, sizes, budget_bytes)
    parameters = cp_sat.SatParameters()
    parameters.num_workers = 1  # the same input gives the same plan
    parameters.linearization_level = 2
    parameters.cp_model_presolve = False  # the linear relaxation is nearly always integral already
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.add_lp_constraints_lazily = False
    parameters.catch_sigint_signal = False
    parameters.max_deterministic_time = 5
    solver = cp_sat.SolveWrapper()
    solver.set_parameters(parameters)
    response = solver.solve(model)  # its fields are views, which last only as long as it does
    values = list(response.solution)
    return tuple(next(label for label, x in options.items() if values[x]) for options in chosen) if values else None


def _variable(model: cp_sat.CpModelProto, cost: float) -> int:
    number = len(model.variables)
    model.variables.add().domain.extend([0, 1])
    model.objective.vars.append(number)
    model.objective.coeffs.append(int(cost))
    return number


def _link_table(model: cp_sat.CpModelProto, chosen: Literals, scope: Scope, costs: np.ndarray) -> None:
    allowed = costs < np.inf
    if costs[allowed].min() == costs[allowed].max():
        return
    margins = defaultdict(list)
    for cell, cost in zip(np.argwhere(allowed).tolist(), costs[allowed].tolist(), strict=True):
        selected = _variable(model, cost)
        for member in zip(scope, cell, strict=True):
            margins[member].append(selected)
    for (decision, label), cells in margins.items():
        negated = -chosen[decision][label] - 1
        model.constraints.add().exactly_one.literals.extend([*cells, negated])


def _limit_memory(model: cp_sat.CpModelProto, chosen: Literals, sizes: Tables, budget_bytes: float) -> None:
    held, scale = model.constraints.add().linear, _RESOLUTION / max(budget_bytes, 1)
    for decision, options in enumerate(chosen):
        held.vars.extend(list(options.values()))
        held.coeffs.extend([int(min(sizes[decision,][label] * scale, 2 * _RESOLUTION)) for label in options])
    held.domain.extend([0, int(_RESOLUTION)])
