"""Choose what the mesh's inner axis splits in each layer, as an integer program. The outer axis splits the batch.

With x[l, o] = 1 when leader l takes option o, and y[l, o, m, p] = x[l, o] * x[m, p]:

    minimise    sum node[l, o] x[l, o]  +  sum edge[l, o, m, p] y[l, o, m, p]
    subject to  sum_o x[l, o] = 1
                sum_p y[l, o, m, p] = x[l, o]   and   sum_o y[l, o, m, p] = x[m, p]
                sum memory[l, o] x[l, o] <= budget

A node holds the time of the leader's and its followers' ops and updates; an edge holds that of the bridges between two.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from ortools.sat.python import cp_model

from whale.costmodel import memory
from whale.costmodel.hardware import Site
from whale.costmodel.time import instruction_time
from whale.ir.instructions import bridge
from whale.ir.program import Assignment, Program
from whale.ir.storage import Savers
from whale.ir.units import BATCH, NOTHING
from whale.planner.folding import Folding
from whale.planner.tables import variable_cost

Splits = dict[int, tuple[str, ...]]
_RESOLUTION = 1e7  # integer steps in the total of a cost


@dataclass
class ShardingProblem:
    options: dict[int, list[str]]
    node_s: dict[int, np.ndarray]
    static_bytes: dict[int, np.ndarray]
    saved_bytes: dict[int, np.ndarray]
    edge_s: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)


def uniform(folding: Folding) -> Splits:
    return dict.fromkeys(folding.structure.leaders, (BATCH, NOTHING))


def options_for(folding: Folding, ways: int, hybrid: bool) -> dict[int, list[str]]:
    """Without `hybrid`, every weight that can be split is; with it, the batch may be instead."""
    structure, options = folding.structure, {}
    for leader in sorted({folding.tied[index] for index in structure.leaders}):
        splits = structure.units[leader].weight_splits.items()
        names = [name for name, dim in splits if structure.dimensions.parts[structure.dimensions.of(dim)] >= ways]
        options[leader] = [BATCH, NOTHING, *names] if hybrid else names or [NOTHING]
    return options


def formulate(
    folding: Folding, site: Site, rows: int, options: dict[int, list[str]], savers: Savers
) -> ShardingProblem:
    """Price every option."""
    programs = []
    for number in range(max(map(len, options.values()))):
        chosen = {leader: found[min(number, len(found) - 1)] for leader, found in options.items()}
        assignment = Assignment((site.mesh,), (0,), _splits(folding, chosen), savers=savers)
        programs.append(Program(folding.structure, assignment, rows))
    node_s, static, saved = ({leader: np.zeros(len(found)) for leader, found in options.items()} for _ in range(3))
    problem = ShardingProblem(options, node_s, static, saved)
    for number, program in enumerate(programs):
        _price_nodes(problem, folding, site, program, number)
    _price_edges(problem, folding, site, programs)
    return problem


def _splits(folding: Folding, chosen: dict[int, str]) -> Splits:
    return {leader: (BATCH, chosen[folding.tied[leader]]) for leader in folding.structure.leaders}


def _price_nodes(problem: ShardingProblem, folding: Folding, site: Site, program: Program, number: int) -> None:
    structure = folding.structure
    count = -(-structure.graph.batch_size // program.rows)

    def add(table: dict[int, np.ndarray], op: int, amount: float) -> None:
        if number < len(costs := table[folding.decider(op)]):
            costs[number] += amount * folding.copies[structure.unit_of_op[op]]

    computes = tuple(program.compute(index) for index in folding.ops if index not in program.timing.host_ops)
    for compute in computes:
        add(problem.node_s, compute.op, sum(instruction_time(program, site, compute)))
    for buffer, op in memory.residuals(program, computes).kept.items():
        add(problem.saved_bytes, op, program.shard_bytes(*buffer))
    for variable in folding.variables:
        op = structure.units[folding.users[variable][0]].ops.start
        cost = variable_cost(program, site, variable)
        add(problem.static_bytes, op, cost.static_bytes)
        step_s = cost.reduce_s + cost.update_s + cost.exchange_s
        add(problem.node_s, op, cost.accumulate_s + cost.scatter_s + step_s / count)


def _price_edges(problem: ShardingProblem, folding: Folding, site: Site, programs: list[Program]) -> None:
    graph, host_ops = folding.structure.graph, programs[0].timing.host_ops
    priced = set()
    for index in (index for index in folding.ops if index not in host_ops):
        consumer = folding.decider(index)
        unit = folding.structure.unit_of_op[index]
        for position, tensor in enumerate(graph.ops[index].inputs):
            if graph.is_constant(tensor):
                continue
            origin = graph.producer.get(tensor, graph.consumers[tensor][0] if tensor in graph.variable_of else index)
            producer = folding.decider(origin)
            sizes = len(problem.options[producer]), len(problem.options[consumer])
            for before, after in np.ndindex(sizes) if producer != consumer else ((k, k) for k in range(sizes[0])):
                source, target = programs[before].home(tensor, 0), programs[after].compute(index).homes[position]
                if source == target or (key := (tensor, consumer, before, after, target)) in priced:
                    continue
                priced.add(key)
                moves = bridge(tensor, source, target)
                seconds = folding.copies[unit] * sum(sum(instruction_time(programs[0], site, move)) for move in moves)
                if producer == consumer:
                    problem.node_s[consumer][after] += seconds
                else:
                    problem.edge_s.setdefault((producer, consumer), np.zeros(sizes))[before, after] += seconds


def solve(folding: Folding, problem: ShardingProblem, budget_bytes: float | None, saved_copies: float) -> Splits | None:
    """Return the fastest splits whose weights, with `saved_copies` of their residuals, fit in the budget."""
    model = cp_model.CpModel()
    chosen = {leader: [model.new_bool_var("") for _ in found] for leader, found in problem.options.items()}
    for options in chosen.values():
        model.add_exactly_one(options)
    terms = [
        (x, cost) for leader, costs in problem.node_s.items() for x, cost in zip(chosen[leader], costs, strict=True)
    ]
    terms += _edge_terms(model, problem, chosen)
    if budget_bytes is not None:
        _limit_memory(model, problem, chosen, budget_bytes, saved_copies)
    scale = _RESOLUTION / (sum(costs.min() for costs in problem.node_s.values()) or 1)
    model.minimize(cp_model.LinearExpr.weighted_sum([x for x, _ in terms], [round(cost * scale) for _, cost in terms]))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1  # the same input gives the same plan
    solver.parameters.linearization_level = 2
    solver.parameters.max_deterministic_time = 5
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    picks = {leader: next(k for k, x in enumerate(options) if solver.value(x)) for leader, options in chosen.items()}
    return _splits(folding, {leader: problem.options[leader][k] for leader, k in picks.items()})


def _edge_terms(
    model: cp_model.CpModel, problem: ShardingProblem, chosen: dict[int, list[cp_model.IntVar]]
) -> list[tuple[cp_model.IntVar, float]]:
    terms = []
    for (producer, consumer), costs in problem.edge_s.items():
        margins = defaultdict(list)
        for (before, after), cost in np.ndenumerate(costs):
            both = model.new_bool_var("")
            terms.append((both, cost))
            margins[producer, before].append(both)
            margins[consumer, after].append(both)
        for (leader, option), pairs in margins.items():
            model.add(sum(pairs) == chosen[leader][option])
    return terms


def _limit_memory(
    model: cp_model.CpModel,
    problem: ShardingProblem,
    chosen: dict[int, list[cp_model.IntVar]],
    budget_bytes: float,
    saved_copies: float,
) -> None:
    scale = _RESOLUTION / max(budget_bytes, 1)
    sizes = [problem.static_bytes[leader] + saved_copies * problem.saved_bytes[leader] for leader in chosen]
    weights = [int(min(size * scale, 2 * _RESOLUTION)) for size in np.concatenate(sizes)]
    model.add(cp_model.LinearExpr.weighted_sum([x for xs in chosen.values() for x in xs], weights) <= int(_RESOLUTION))
