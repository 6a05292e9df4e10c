"""What each choice of sharding costs, as tables over the few decisions that it depends on.

A decision's own table holds its ops and weights. A tensor's bridges depend on the decision that makes it and on those
that read it, and readers that want the same form share one bridge.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from math import prod

import numpy as np

from whale.ir.instructions import HOST, Instruction, Move, bridge
from whale.ir.program import Program
from whale.ir.storage import Savers
from whale.planner.folding import Labels
from whale.planner.pricing import Form, Listing, Pricing, VariableCost, time_of, variable_cost
from whale.planner.relaxation import Relaxation, Scope
from whale.planner.seats import Seat

Allowed = tuple[tuple[int, ...], ...]  # for each decision, the labels that it may take
_MOST_READERS = 3  # in one table; more are priced in groups, each with a part of a bridge's cost


class Choices:
    """All tables lie end to end in one array of cells."""

    def __init__(self, pricing: Pricing, form: Form) -> None:
        self._pricing, self._form, folding = pricing, form, pricing.folding
        self.sizes = [len(options) for options in folding.options]
        self._labels: list[Labels] = [tuple(min(k, size - 1) for size in self.sizes) for k in range(max(self.sizes))]
        self._programs = [pricing.stand_in(form, labels) for labels in self._labels]
        self._steps: Listing[tuple[int, Instruction]] = pricing.listing()
        self._variables: Listing[tuple[int, int]] = pricing.listing()
        self.offsets: dict[Scope, int] = {}
        self.cells = 0
        for decision in range(len(self.sizes)):
            self._offset((decision,))
        self._ops = [index for index in folding.ops if index not in self._programs[0].timing.host_ops]
        self._split_axes: list[tuple[int, bool, bool]] = []  # for each term of an op: the op, and what splits it
        computes, bridges = list(self._op_terms()), list(self._bridge_terms())
        self._step_terms, self._variable_terms = _columns(computes + bridges), _columns(list(self._weight_terms()))
        self._op_splits = np.array(self._split_axes).T
        self._is_bridge = np.array([isinstance(s, Move) and s.source.stage != HOST for _, _, (_, s) in self._steps.entries])
        self.relaxation = Relaxation(self.sizes, self.offsets)
        self._open = cache(self._open_cells)

    def _offset(self, scope: Scope) -> int:
        if scope not in self.offsets:
            self.offsets[scope] = self.cells
            self.cells += prod(self.sizes[decision] for decision in scope)
        return self.offsets[scope]

    def _copies(self, op: int) -> float:
        folding = self._pricing.folding
        return float(folding.copies[folding.position_of_op[op]])

    def _op_terms(self) -> Iterator[tuple[int, int, float]]:
        """Each term is a cell, an entry of a listing, and how often the cell pays for it."""
        for index in self._ops:
            decision, copies = self._pricing.folding.decision(index), self._copies(index)
            for label in range(self.sizes[decision]):
                step = self._programs[label].compute(index)
                entry = self._pricing.list_instruction(self._steps, step, self._form, (label, step))
                self._split_axes.append((index, bool(step.splits[0]), bool(step.splits[1])))
                yield self.offsets[decision,] + label, entry, copies

    def _weight_terms(self) -> Iterator[tuple[int, int, float]]:
        folding, graph = self._pricing.folding, self._pricing.graph
        for index in folding.variables:
            op = graph.consumers[graph.variables[index].tensor][0]
            for label in range(self.sizes[folding.decision(op)]):
                entry = self._pricing.list_variable(self._variables, self._programs[label], index, (label, index))
                yield self.offsets[folding.decision(op),] + label, entry, self._copies(op)

    def _bridge_terms(self) -> Iterator[tuple[int, int, float]]:
        folding, graph = self._pricing.folding, self._pricing.graph
        readers: dict[int, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for index in self._ops:
            for position, tensor in enumerate(graph.ops[index].inputs):
                if not graph.is_constant(tensor):
                    readers[tensor][folding.decision(index)].append((index, position))
        for tensor, by_decision in readers.items():
            first = next(iter(by_decision.values()))[0][0]
            maker = folding.decision(graph.producer.get(tensor, first))
            others = [decision for decision in by_decision if decision != maker]
            groups = [others[at : at + _MOST_READERS] for at in range(0, len(others), _MOST_READERS)] or [[]]
            for group in groups:
                scope = tuple(sorted({maker, *group}))
                wanted = {decision: by_decision.get(decision, []) for decision in scope}
                for move, (label, needed) in self._moves(tensor, maker, wanted).items():
                    entry = self._pricing.list_instruction(self._steps, move, self._form, (label, move))
                    for cell in (self._offset(scope) + np.flatnonzero(needed)).tolist():
                        yield cell, entry, self._copies(first) / len(groups)

    def _moves(
        self, tensor: int, maker: int, readers: dict[int, list[tuple[int, int]]]
    ) -> dict[Move, tuple[int, np.ndarray]]:
        """Each move of a tensor, with a label under which it occurs and all the cells in which it does."""
        scope, found = list(readers), {}
        for before in range(self.sizes[maker]):
            source = self._programs[before].home(tensor, 0)
            for decision, reads in readers.items():
                for after in range(self.sizes[decision]) if decision != maker else (before,):
                    for target in {self._programs[after].compute(op).homes[position] for op, position in reads}:
                        for move in bridge(tensor, source, target) if source != target else ():
                            if move not in found:
                                found[move] = after, np.zeros([self.sizes[member] for member in scope], dtype=bool)
                            fixed = {maker: before, decision: after}
                            found[move][1][tuple(fixed.get(member, slice(None)) for member in scope)] = True
        return found

    def _open_cells(self, allowed: Allowed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cells that the allowed labels can reach, and the entries of both listings that they pay for."""
        reached = np.zeros(self.cells, dtype=bool)
        for scope, table in self.relaxation.tables(reached).items():
            table[np.ix_(*(allowed[decision] for decision in scope))] = True
        steps, variables = (np.unique(at[reached[cell]]) for cell, at, _ in (self._step_terms, self._variable_terms))
        return reached, steps, variables

    def _real(self, seat: Seat, rows: int) -> Callable[[int], Program]:
        return cache(lambda label: self._pricing.program(seat, rows, self._labels[label], self._form.savers))

    def barred(self, allowed: Allowed) -> np.ndarray:
        """Infinite in the cells that the labels cannot reach, and zero in the others."""
        return np.where(self._open(allowed)[0], 0, np.inf)

    def _prices(self, seat: Seat, rows: int, needed: np.ndarray) -> np.ndarray:
        programs, entries = self._real(seat, rows), [self._steps.entries[at] for at in needed]
        times = self._pricing.measure("time", entries, seat, rows, lambda e: time_of(programs(e[0]), seat.site, e[1]))
        prices = np.zeros(len(self._steps.entries))
        prices[needed] = times.reshape(-1, 2).sum(axis=1)
        return prices

    def pass_s(self, seat: Seat, rows: int, allowed: Allowed) -> tuple[np.ndarray, float]:
        """Each cell's time in one micro-batch, which is infinite unless it is allowed; and the dearest bridge."""
        reached, needed, _ = self._open(allowed)
        prices, (cell, entry, copies) = self._prices(seat, rows, needed), self._step_terms
        cells = np.bincount(cell, prices[entry] * copies, self.cells)
        return np.where(reached, cells, np.inf), float(prices[self._is_bridge].max(initial=0))

    def least_s(self, seat: Seat, allowed: Allowed) -> tuple[np.ndarray, float]:
        """The same for a whole step, in any micro-batches: ops at their best, and each bridge in one piece."""
        reached, needed, _ = self._open(allowed)
        rows, (cell, entry, copies) = self._pricing.graph.batch_size, self._step_terms
        prices = self._prices(seat, rows, needed[self._is_bridge[needed]])
        ops, outer, inner = self._op_splits
        shares = (seat.samples(rows) / rows) ** outer / seat.mesh.shape[1] ** inner
        amounts = prices[entry]
        amounts[: len(ops)] = self._pricing.least_s(seat)[ops].sum(axis=1) * shares
        return np.where(reached, np.bincount(cell, amounts * copies, self.cells), np.inf), float(prices.max())

    def upkeep(self, seat: Seat, rows: int, allowed: Allowed) -> dict[str, np.ndarray]:
        """Each field of `VariableCost`, by cell."""
        needed = self._open(allowed)[2]
        programs, entries = self._real(seat, rows), [self._variables.entries[at] for at in needed]
        prices = np.zeros((len(self._variables.entries), len(VariableCost._fields)))
        prices[needed] = self._pricing.variable_costs(
            entries, seat, rows, Savers(), lambda e: variable_cost(programs(e[0]), seat.site, e[1])
        )
        cell, entry, copies = self._variable_terms
        columns = (np.bincount(cell, column[entry] * copies, self.cells) for column in prices.T)
        return dict(zip(VariableCost._fields, columns, strict=True))


def _columns(terms: list[tuple[int, int, float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    cells, entries, copies = np.array(terms, dtype=float).reshape(-1, 3).T
    return cells.astype(int), entries.astype(int), copies
