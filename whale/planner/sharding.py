"""Choose what the mesh's inner axis splits in each layer, as an integer program. The outer axis splits the batch.

With x[d, l] = 1 when decision d takes label l, and y[t, c] = 1 when the labels select cell c of table t:

    minimise    sum cost[d, l] x[d, l]  +  sum cost[t, c] y[t, c]
    subject to  sum_l x[d, l] = 1
                sum of y[t, c] over the cells c in which d has label l  =  x[d, l]     for each d of table t
                sum memory[d, l] x[d, l] <= budget

`choices.py` fills the tables. A sharding that CP-SAT found earlier is used again when it meets the relaxation's bound.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from whale.planner.choices import Choices
from whale.planner.folding import Labels

_RESOLUTION = 1e8  # integer steps in the total of a cost

Literals = list[dict[int, Any]]


class Solver:
    def __init__(self, choices: Choices) -> None:
        self.choices, self.solves = choices, 0
        self._found: dict[Labels, list[int]] = {}
        # Of equal choices take the first, so that the optimum is one sharding however it was found.
        self._ties = np.zeros(choices.cells)
        for decision, size in enumerate(choices.sizes):
            self._ties[choices.offsets[decision,] :][:size] = np.arange(size) * (1 + decision % 7)

    def fastest(self, cost_s: np.ndarray, memory: tuple[np.ndarray, float] | None = None) -> Labels | None:
        """Return the cheapest labels. `memory` holds each cell's bytes, and their budget."""
        relaxation = self.choices.relaxation
        own = (table for scope, table in relaxation.tables(cost_s).items() if len(scope) == 1)
        costs = np.round(cost_s * (_RESOLUTION / (sum(table.min() for table in own) or 1))) + self._ties
        least = relaxation.least(costs)
        for labels, cells in self._found.items():
            if costs[cells].sum() <= least and (memory is None or memory[0][cells].sum() <= memory[1]):
                return labels
        self.solves += 1
        found = _solve(relaxation.tables(costs), memory and (relaxation.tables(memory[0]), memory[1]))
        if found is not None:
            self._found[found] = relaxation.cells_of(found)
        return found


def _solve(
    tables: dict[tuple[int, ...], np.ndarray], memory: tuple[dict[tuple[int, ...], np.ndarray], float] | None
) -> Labels | None:
    from ortools.sat.python import cp_model  # half a second, which plans without a split weight never pay

    model = cp_model.CpModel()
    chosen: Literals = []
    terms: list[tuple[Any, float]] = []
    for scope, costs in tables.items():
        if len(scope) == 1:
            chosen.append({int(label): model.new_bool_var("") for label in np.flatnonzero(np.isfinite(costs))})
            model.add_exactly_one(chosen[-1].values())
            terms += [(x, costs[label]) for label, x in chosen[-1].items()]
        else:
            terms += _table_terms(model, chosen, scope, costs)
    if memory:
        _limit_memory(model, chosen, *memory)
    model.minimize(cp_model.LinearExpr.weighted_sum([x for x, _ in terms], [int(cost) for _, cost in terms]))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1  # the same input gives the same plan
    solver.parameters.linearization_level = 2
    solver.parameters.cp_model_presolve = False  # the linear relaxation is nearly always integral already
    solver.parameters.cp_model_probing_level = 0
    solver.parameters.symmetry_level = 0
    solver.parameters.add_lp_constraints_lazily = False
    solver.parameters.max_deterministic_time = 5
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    return tuple(next(label for label, x in options.items() if solver.value(x)) for options in chosen)


def _table_terms(model: Any, chosen: Literals, scope: tuple[int, ...], costs: np.ndarray) -> list[tuple[Any, float]]:
    allowed = np.isfinite(costs)
    if costs[allowed].min() == costs[allowed].max():
        return []
    terms, margins = [], defaultdict(list)
    for cell, cost in zip(np.argwhere(allowed).tolist(), costs[allowed].tolist(), strict=True):
        selected = model.new_bool_var("")
        terms.append((selected, cost))
        for member in zip(scope, cell, strict=True):
            margins[member].append(selected)
    for (decision, label), cells in margins.items():
        model.add_exactly_one([*cells, ~chosen[decision][label]])
    return terms


def _limit_memory(model: Any, chosen: Literals, sizes: dict[tuple[int, ...], np.ndarray], budget_bytes: float) -> None:
    scale = _RESOLUTION / max(budget_bytes, 1)
    held = (
        x * int(min(sizes[decision,][label] * scale, 2 * _RESOLUTION))
        for decision, options in enumerate(chosen)
        for label, x in options.items()
    )
    model.add(sum(held) <= int(_RESOLUTION))
