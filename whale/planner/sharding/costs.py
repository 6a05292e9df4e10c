"""What each choice of sharding costs, as tables over the few decisions that it depends on.

A decision's own table holds its ops and weights. A tensor's bridges depend on the decision that makes it and on those
that read it, and readers that want the same form share one bridge.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from whale.ir.instructions import HOST, Compute, Instruction, Move, bridge
from whale.ir.layout import Axis
from whale.ir.program import Program
from whale.ir.strategy import Savers
from whale.planner.sharding.relaxation import Relaxation, Scope
from whale.planner.tables.folding import Labels
from whale.planner.tables.price_list import PriceList
from whale.planner.tables.pricing import Pricing, TemplateKey, VariablePrice, time_of, variable_price
from whale.planner.tables.quick_times import QuickTimes
from whale.planner.tables.seats import Seat

Allowed = tuple[tuple[int, ...], ...]  # for each decision, the labels that it may take
Term = tuple[int, int, float]  # a cell, an entry of a price list, and how often the cell pays for it
_MOST_READERS = 3  # in one table; more are priced in groups, each with a part of a bridge's cost


class _Terms:
    def __init__(self, terms: list[Term]) -> None:
        cells, entries, self._copies = np.array(terms, dtype=float).reshape(-1, 3).T
        self.cells, self.entries = cells.astype(int), entries.astype(int)

    def by_cell(self, amounts: np.ndarray, cells: int) -> np.ndarray:
        """`amounts` has each term's price."""
        return np.bincount(self.cells, amounts * self._copies, cells)


Part = tuple[np.ndarray, PriceList[Any]]  # some positions in a price list, and their entries


class _Reachable(NamedTuple):
    """What has to be priced when only some labels are allowed."""

    barred: np.ndarray
    quick: QuickTimes[tuple[int, Instruction]]
    steps: Part
    bridges: Part
    variables: Part


class ShardingCosts:
    """All tables lie end to end in one array of cells. A price list's example comes with a label that yields it."""

    def __init__(self, pricing: Pricing, key: TemplateKey) -> None:
        self._pricing, self._key, folding = pricing, key, pricing.folding
        self.sizes = [len(options) for options in folding.options]
        self._labels: list[Labels] = [tuple(min(k, size - 1) for size in self.sizes) for k in range(max(self.sizes))]
        self._templates = [pricing.template(key, labels) for labels in self._labels]
        self._steps: PriceList[tuple[int, Instruction]] = pricing.new_list()
        self._variables: PriceList[tuple[int, int]] = pricing.new_list()
        self.offsets: dict[Scope, int] = {}
        self.cells = 0
        for decision in range(len(self.sizes)):
            self._offset((decision,))
        self._ops = [index for index in folding.ops if index not in self._templates[0].timing.host_ops]
        labelled = [(label, self._templates[label].compute(op)) for op in self._ops for label in self._labels_of(op)]
        self._term_ops = np.array([step.op for _, step in labelled])  # of the first terms, which are the ops' own
        self._term_has_tp = np.array([step.splits[Axis.TP] is not None for _, step in labelled])
        self._step_terms = _Terms([*(self._op_term(*pair) for pair in labelled), *self._bridge_terms()])
        self._variable_terms = _Terms(list(self._weight_terms()))
        self._examples = [step for _, _, (_, step) in self._steps.entries]
        self._is_bridge = np.array([isinstance(step, Move) and step.source.stage != HOST for step in self._examples])
        self.relaxation = Relaxation(self.sizes, self.offsets)
        self._reachable = cache(self._find_reachable)

    def _labels_of(self, op: int) -> range:
        return range(self.sizes[self._pricing.folding.decision(op)])

    def _offset(self, scope: Scope) -> int:
        if scope not in self.offsets:
            self.offsets[scope] = self.cells
            self.cells += prod(self.sizes[decision] for decision in scope)
        return self.offsets[scope]

    def _copies(self, op: int) -> float:
        folding = self._pricing.folding
        return float(folding.copies[folding.position_of_op[op]])

    def _op_term(self, label: int, step: Compute) -> Term:
        entry = self._pricing.list_instruction(self._steps, step, self._templates[label], (label, step))
        return self.offsets[self._pricing.folding.decision(step.op),] + label, entry, self._copies(step.op)

    def _weight_terms(self) -> Iterator[Term]:
        folding, graph = self._pricing.folding, self._pricing.graph
        for index in folding.variables:
            op = graph.consumers[graph.variables[index].tensor][0]
            for label in self._labels_of(op):
                entry = self._pricing.list_variable(self._variables, self._templates[label], index, (label, index))
                yield self.offsets[folding.decision(op),] + label, entry, self._copies(op)

    def _bridge_terms(self) -> Iterator[Term]:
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
                    entry = self._pricing.list_instruction(self._steps, move, self._templates[label], (label, move))
                    for cell in (self._offset(scope) + np.flatnonzero(needed)).tolist():
                        yield cell, entry, self._copies(first) / len(groups)

    def _moves(
        self, tensor: int, maker: int, readers: dict[int, list[tuple[int, int]]]
    ) -> dict[Move, tuple[int, np.ndarray]]:
        """Each move of a tensor, with a label under which it occurs and all the cells in which it does."""
        scope, found = list(readers), {}
        for before in range(self.sizes[maker]):
            source = self._templates[before].home(tensor, 0)
            for decision, reads in readers.items():
                for after in range(self.sizes[decision]) if decision != maker else (before,):
                    for target in {self._templates[after].compute(op).homes[position] for op, position in reads}:
                        for move in bridge(tensor, source, target) if source != target else ():
                            if move not in found:
                                found[move] = after, np.zeros([self.sizes[member] for member in scope], dtype=bool)
                            fixed, (_, cells) = {maker: before, decision: after}, found[move]
                            cells[tuple(fixed.get(member, slice(None)) for member in scope)] = True
        return found

    def _find_reachable(self, allowed: Allowed) -> _Reachable:
        reached = np.zeros(self.cells, dtype=bool)
        for scope, table in self.relaxation.tables(reached).items():
            table[np.ix_(*(allowed[decision] for decision in scope))] = True
        steps, variables = (np.unique(of.entries[reached[of.cells]]) for of in (self._step_terms, self._variable_terms))
        bridges = steps[self._is_bridge[steps]]
        return _Reachable(
            barred=np.where(reached, 0, np.inf),
            quick=QuickTimes(self._pricing, self._key, self._steps, {at: self._examples[at] for at in steps.tolist()}),
            steps=(steps, self._steps.part(steps)),
            bridges=(bridges, self._steps.part(bridges)),
            variables=(variables, self._variables.part(variables)),
        )

    def _programs(self, seat: Seat, rows: int) -> Callable[[int], Program]:
        return cache(lambda label: self._pricing.program(seat, rows, self._labels[label], self._key.savers))

    def _timer(self, seat: Seat, rows: int) -> Callable[[tuple[int, Instruction]], object]:
        programs = self._programs(seat, rows)

        def time(example: tuple[int, Instruction]) -> object:
            label, step = example
            return time_of(programs(label), seat.site, step)

        return time

    def barred(self, allowed: Allowed) -> np.ndarray:
        """Infinite in the cells that the labels cannot reach, and zero in the others."""
        return self._reachable(allowed).barred

    def _prices(self, seat: Seat, rows: int, part: Part) -> np.ndarray:
        (positions, items), prices = part, np.zeros(len(self._steps.entries))
        times = self._pricing.prices("time", items, seat, rows, self._timer(seat, rows))
        prices[positions] = times.reshape(-1, 2).sum(axis=1)
        return prices

    def pass_s(self, seat: Seat, rows: int, allowed: Allowed, exact: bool) -> tuple[np.ndarray, float]:
        """Return each cell's time in one micro-batch, infinite unless it is allowed, and the slowest bridge's time."""
        found, terms = self._reachable(allowed), self._step_terms
        if exact:
            prices = self._prices(seat, rows, found.steps)
        else:
            prices = found.quick.times(seat, rows, self._timer(seat, rows)).sum(axis=0)
        slowest_bridge_s = float(prices[self._is_bridge].max(initial=0))
        return terms.by_cell(prices[terms.entries], self.cells) + found.barred, slowest_bridge_s

    def least_s(self, seat: Seat, allowed: Allowed) -> tuple[np.ndarray, float]:
        """As `pass_s`, but a lower bound for one replica that takes the whole batch, in micro-batches of any size.

        Each op takes its least time, and each bridge is sent once, for all samples together.
        """
        found, terms = self._reachable(allowed), self._step_terms
        prices = self._prices(seat, self._pricing.graph.batch_size, found.bridges)
        amounts, ops_s = prices[terms.entries], self._pricing.least_s(seat)[self._term_ops].sum(axis=1)
        amounts[: len(ops_s)] = ops_s / np.where(self._term_has_tp, seat.mesh.tp, 1)
        return terms.by_cell(amounts, self.cells) + found.barred, float(prices.max())

    def variables(self, seat: Seat, rows: int, allowed: Allowed) -> VariablePrice:
        """What the variables cost in each cell, without savers."""
        (needed, items), programs, terms = (
            self._reachable(allowed).variables,
            self._programs(seat, rows),
            self._variable_terms,
        )

        def price(example: tuple[int, int]) -> VariablePrice:
            label, variable = example
            return variable_price(programs(label), seat.site, variable)

        prices = np.zeros((len(VariablePrice._fields), len(self._variables.entries)))
        prices[:, needed] = self._pricing.variable_prices(items, seat, rows, Savers(), price)
        return VariablePrice(*(terms.by_cell(row[terms.entries], self.cells) for row in prices))
