"""Ask the cost model once for each distinct instruction, buffer and variable.

Which instructions a sharding lowers to does not depend on the size of its mesh or its micro-batch. So it is lowered
once, to a *template* on a mesh of at most 2 x 2 devices, and the template's instructions are then priced for any seat
and size. Equal things with equal shards share one answer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from whale.costmodel.fusion import charge_of
from whale.costmodel.hardware import Site
from whale.costmodel.tasks import Kernels, describe
from whale.costmodel.time import dispatch_time, instruction_time, least_time
from whale.costmodel.variable_cost import variable_cost
from whale.ir.axes import Roles
from whale.ir.graph import Shape
from whale.ir.instructions import HOST, Compute, Home, Instruction, bridge
from whale.ir.layout import REPLICATED, Axis, Mesh
from whale.ir.program import Assignment, Program
from whale.ir.recomputation import passes_keys
from whale.ir.strategy import Savers, placing
from whale.ir.structure import Choice, Structure
from whale.planner.tables.folding import Folding, Labels
from whale.planner.tables.price_list import ON_ALL, ON_MESH, ON_TP, PriceList
from whale.planner.tables.seats import Seat

T = TypeVar("T")
ANY_ROWS = (1 << 40) + 15  # marks the batch in a template's placements


class TemplateKey(NamedTuple):
    """All that decides, besides the sharding itself, which instructions it lowers to."""

    has_micro_batches: bool
    has_dp: bool
    has_tp: bool
    savers: Savers
    roles: Roles = ()
    inner_shape: Shape = ()  # of all axes but the first, where attention deals out its heads by cp's and tp's sizes

    @property
    def has_experts(self) -> bool:
        return any(role.experts for role in self.roles)


@cache
def _template_key(has_micro_batches: bool, shape: Shape, roles: Roles, savers: Savers) -> TemplateKey:
    has_cp, has_tp = any(role.kind == "cp" for role in roles), len(shape) > 1 and shape[Axis.TP] > 1
    savers = savers if has_tp else savers.without("sequence_parallel", "tp_overlap")
    savers = savers if has_cp else savers.without("cp_mode")
    sizes = (min(size, 2) if role.kind == "dp" else size for size, role in zip(shape[1:], roles[1:], strict=False))
    inner_shape = tuple(sizes) if savers.cp_mode == "all_to_all" else ()
    return TemplateKey(has_micro_batches, shape[Axis.DP] > 1, has_tp, savers.lowered(), roles, inner_shape)


class VariablePrice(NamedTuple):
    """A `VariableCost`, added up as the search needs it. The fields may be arrays, for many variables or units."""

    pass_s: Any = 0.0  # in each micro-batch
    fetch_s: Any = 0.0  # the bridges to its first op under zero=3 or offload=all, which are instructions too
    reduce_s: Any = 0.0
    update_s: Any = 0.0
    static_bytes: Any = 0.0  # the weight, its gradient and its optimizer state
    updated_bytes: Any = 0.0
    reduced_bytes: Any = 0.0
    gradient_bytes: Any = 0.0
    dense_bytes: Any = 0.0  # of the weight, if its gradient goes through a bucket


class _Sharing(Program):
    """Shardings differ in few layers, so their programs of one stage share the ops that they place alike."""

    def __init__(self, structure: Structure, assignment: Assignment, rows: int, known: dict[object, Compute]) -> None:
        super().__init__(structure, assignment, rows)
        self._known = known

    def _place(self, index: int, choices: tuple[Choice, ...]) -> Compute:
        if (found := self._known.get(key := (index, choices))) is None:
            found = self._known[key] = super()._place(index, choices)
        return found


class Pricing:
    def __init__(self, folding: Folding) -> None:
        self.folding, self.structure, self.graph = folding, folding.structure, folding.structure.graph
        self.calls = 0  # of the cost model
        self._kinds: dict[object, int] = {}
        self._prices: dict[object, dict[int, Any]] = {}
        self._computes: dict[object, dict[object, Compute]] = {}
        self._least: dict[int, np.ndarray] = {}
        self._op_kind = {index: self._number(self._describe(index)) for index in folding.ops}
        self._tensor_kind = cache(lambda t: self._number((self.graph.tensors[t], t in self.graph.differentiated)))
        self._idle_kind = cache(self._find_idle_kind)
        self._tp_kind = cache(lambda seat: self._number(seat.tp_key))
        self._keys = cache(self._keys_for)
        self.replica_kind = cache(lambda seat: self._number((seat.engine, seat.cp_key, self._tp_kind(seat))))
        self._is_library_transformer = self.graph.traits.handwritten_layers and bool(self.structure.attentions)
        # Under ep, the prices of the experts' ops and of their tensors depend on the whole mesh.
        self.expert_ops = {index for unit in self.structure.units if unit.experts for index in unit.ops}
        self._expert_tensors = {tensor for index in self.expert_ops for tensor in self.graph.ops[index].operands}

    def _number(self, description: object) -> int:
        """Numbers are quicker to hash than descriptions."""
        return self._kinds.setdefault(description, len(self._kinds))

    def _describe(self, index: int) -> object:
        graph, op = self.graph, self.graph.ops[index]
        operands = tuple((graph.tensors[t], t in graph.variable_of, t in graph.differentiated) for t in op.operands)
        by_rows = index in self.structure.row_gradient_ops
        fused = tuple(tuple(v) if isinstance(v, list) else v for v in vars(charge_of(self.structure, index)).values())
        return op.type, op.rule, op.flops, op.backward, operands, by_rows, fused

    def _find_idle_kind(self, index: int) -> int | None:
        """Most ops are views, or part of another's kernel. However they are split, they cost only their launches."""
        op, charge = self.graph.ops[index], charge_of(self.structure, index)
        runs = charge.forward_kernels or charge.backward_kernels or any(charge.forward) or any(charge.backward)
        exchanges = index in self.structure.row_gradient_ops or (op.backward and not op.backward.linear)
        is_inside = self.graph.fusion != "none" and self.graph.variable_of.keys().isdisjoint(op.operands)
        if runs or exchanges or op.rule.family == "product" or not (is_inside or op.rule.family == "view"):
            return None
        return self._number((charge.forward_launches, charge.backward_launches))

    def least_s(self, seat: Seat) -> np.ndarray:
        """For each op and pass, a lower bound on the time that devices of this kind spend on it in a step, together."""
        if seat.engine not in self._least:
            graph, found = self.graph, {}
            least = self._least[seat.engine] = np.zeros((len(graph.ops), 2))
            for index in (index for index in self.folding.ops if graph.ops[index].outputs[0] in graph.from_weights):
                if self._op_kind[index] not in found:
                    found[self._op_kind[index]] = least_time(self.structure, seat.site, index)
                least[index] = found[self._op_kind[index]]
        return self._least[seat.engine]

    def template_key(self, seat: Seat, rows: int, savers: Savers) -> TemplateKey:
        shape = seat.mesh.shape
        # A library's replicas exchange nothing in a pass, so one template serves any dp. But dp would claim the one dim
        # in which a lone sample has its positions.
        if self._is_library_transformer and self.graph.batch_size > 1:
            shape = (2, *shape[1:])
        return _template_key(rows < self.graph.batch_size, shape, seat.mesh.roles, savers)

    def template(self, key: TemplateKey, labels: Labels) -> Program:
        shape = (1 + key.has_dp, *(key.inner_shape or [*[2] * len(key.roles[1:-1]), 1 + key.has_tp]))
        mesh = Mesh(tuple(range(prod(shape))), shape, (), key.roles)
        assignment = Assignment((mesh,), (0,), self.folding.splits(labels), savers=key.savers)
        return self._sharing(assignment, ANY_ROWS if key.has_micro_batches else self.graph.batch_size)

    def program(self, seat: Seat, rows: int, labels: Labels, savers: Savers) -> Program:
        """The whole model as one stage on a seat's real mesh."""
        assignment = Assignment((seat.mesh,), (0,), self.folding.splits(labels), savers=savers)
        return self._sharing(assignment, rows).on(0, seat.rank)

    def _sharing(self, assignment: Assignment, rows: int) -> Program:
        (mesh,) = assignment.meshes
        known = self._computes.setdefault((mesh.shape, mesh.roles, rows, placing(assignment.savers, "ops")), {})
        return _Sharing(self.structure, assignment, rows, known)

    def new_list(self) -> PriceList[Any]:
        return PriceList(self._kinds)

    def list_instruction(self, items: PriceList[T], step: Instruction, template: Program, example: T) -> int:
        savers, mesh = template.assignment.savers, template.meshes[0]
        has_experts = bool(mesh.axes_for("ep"))
        if isinstance(step, Compute):
            if (idle := self._idle_kind(step.op)) is not None:
                return items.add(idle, (), example)
            in_blocks = savers.attention_blocks and step.op in self.structure.attention_of
            placed = step.homes if mesh.roles else tuple([home.row_dim for home in step.homes])
            description: object = self._op_kind[step.op], step.splits, placed, in_blocks
            is_dealt = has_experts and step.op in self.expert_ops
            return items.add(description, step.homes, example, ON_ALL if is_dealt else None)
        tensor, source, target = step
        is_weight, is_dealt = tensor in self.graph.variable_of, has_experts and tensor in self._expert_tensors
        crosses = is_weight or any(source.layout[axis] != target.layout[axis] for axis in mesh.axes_for("dp"))
        beside = savers.tp_overlap, savers.sequence_parallel, passes_keys(template, step)
        description = self._tensor_kind(tensor), source, target, savers if is_weight else beside
        whole_mesh = is_dealt or (crosses and source.stage != HOST)
        depends = ON_MESH if is_weight and source.row_dim is target.row_dim is None else ON_ALL
        return items.add(description, (source, target), example, depends if whole_mesh else None)

    def list_buffer(self, items: PriceList[tuple[int, Home]], key: TemplateKey, tensor: int, home: Home) -> int:
        maker = self._op_kind.get(self.graph.producer.get(tensor, -1))
        is_dealt = key.has_experts and tensor in self._expert_tensors
        return items.add(
            (self._tensor_kind(tensor), home, maker), (home,), (tensor, home), ON_ALL if is_dealt else None
        )

    def list_variable(self, items: PriceList[T], program: Program, index: int, example: T) -> int:
        variable, home = self.graph.variables[index], next(iter(program.holders(index).values())).weight
        lookups = [program.compute(lookup) for lookup in self.structure.sparse_lookups.get(index, ())]
        description = (self._tensor_kind(variable.tensor), variable.update, home, *lookups)
        return items.add(description, (), example, ON_ALL if lookups else None)

    def _keys_for(self, seat: Seat, rows: int, extra: object) -> list[object]:
        """For each value of `Entry.depends`, a key that is equal wherever such an entry's price is."""
        samples = (seat.samples(rows), rows < self.graph.batch_size)
        common = self._number((seat.engine, seat.cp_key, extra))
        sizes = (), samples, (samples, rows), seat, (seat, rows)
        return [(common, size, tp) for tp in (None, self._tp_kind(seat)) for size in sizes]

    def prices(
        self,
        what: str,
        items: PriceList[T],
        seat: Seat,
        rows: int,
        price: Callable[[T], object],
        extra: object = None,
        most: int = ON_ALL,
    ) -> np.ndarray:
        """Return `price` of each entry, and call it only for new ones. `extra` is whatever else it depends on.

        An entry that depends on more than `most` gets zero.
        """
        keys = self._keys(seat, rows, extra)
        wanted = {depends: (what, keys[depends]) for depends in items.groups if depends % ON_TP <= most}
        if (found := items.priced.get(whole := tuple(wanted.values()))) is None:
            parts = [(items.groups[at], self._group_prices(items, at, key, price)) for at, key in wanted.items()]
            found = items.priced[whole] = np.zeros((len(items.entries), *(parts[0][1].shape[1:] if parts else ())))
            for positions, part in parts:
                found[positions] = part
        return found

    def _group_prices(self, items: PriceList[T], depends: int, key: object, price: Callable[[T], object]) -> np.ndarray:
        if (found := items.priced.get(key)) is None:
            known, entries = self._prices.setdefault(key, {}), [items.entries[at] for at in items.groups[depends]]
            for kind, _, example in entries:
                if kind not in known:
                    self.calls += 1
                    known[kind] = price(example)
            found = items.priced[key] = np.array([known[entry.kind] for entry in entries], dtype=float)
        return found

    def variable_prices(
        self, items: PriceList[T], seat: Seat, rows: int, savers: Savers, price: Callable[[T], VariablePrice]
    ) -> np.ndarray:
        """As `prices`, with a row for each field of `VariablePrice`."""
        extra = (seat, placing(savers, "variables"), rows < self.graph.batch_size)
        return self.prices("variable", items, seat, rows, price, extra).reshape(-1, len(VariablePrice._fields)).T


def resized(home: Home, program: Program) -> Home:
    """Turn a home in a template into that in a real program."""
    layout = tuple(at._replace(parts=program.rows) if at.parts == ANY_ROWS else at for at in home.layout)
    return home._replace(layout=layout if program.meshes[0].shape[Axis.DP] > 1 else (REPLICATED, *layout[1:]))


def time_of(program: Program, site: Site, step: Instruction) -> tuple[float, float]:
    """Both passes of a template's instruction, in a real program."""
    if isinstance(step, Compute):
        return instruction_time(program, site, program.compute(step.op))
    tensor, source, target = step
    is_fetched = tensor in program.graph.variable_of and program.assignment.savers.fetches_weights
    source = program.home(tensor, 0) if is_fetched else resized(source, program)
    times = [instruction_time(program, site, move) for move in bridge(tensor, source, resized(target, program))]
    return sum(time.forward_s for time in times), sum(time.backward_s for time in times)


def put_off_time(program: Program, site: Site, step: Instruction) -> float:
    """The part of an instruction's backward pass that makes the gradient of weights."""
    if not isinstance(step, Compute) or program.graph.ops[step.op].rule.family != "product":
        return 0.0
    task = describe(program, program.compute(step.op))
    assert isinstance(task, Kernels)
    return task.for_weights * (time_of(program, site, step)[1] - dispatch_time(task, site).backward_s)


def _fetch_s(program: Program, site: Site, tensor: int) -> float:
    first = program.graph.consumers[tensor][0]
    if not program.assignment.savers.fetches_weights or program.stage_of(first) == HOST:
        return 0.0
    wanted = program.compute(first).homes[program.graph.ops[first].inputs.index(tensor)]
    return sum(sum(instruction_time(program, site, move)) for move in bridge(tensor, program.home(tensor, 0), wanted))


def variable_price(program: Program, site: Site, variable: int, stage: int = 0) -> VariablePrice:
    """A shorter last micro-batch is left out."""
    is_sparse, count = variable in program.structure.sparse_lookups, program.graph.batch_size // program.rows
    if not is_sparse:  # a dense gradient costs the same for any number of micro-batches above one
        count = 2 if program.is_sliced else 1
    cost = variable_cost([program] * count, site, stage, variable)
    record, storage = program.graph.variables[variable], program.holders(variable)[stage]
    return VariablePrice(
        pass_s=cost.accumulate_s + cost.scatter_s,
        fetch_s=0.0 if stage else _fetch_s(program, site, record.tensor),
        reduce_s=cost.reduce_s + cost.bucket_s,
        update_s=cost.update_s + cost.exchange_s,
        static_bytes=cost.static_bytes,
        updated_bytes=cost.updated_bytes,
        reduced_bytes=program.shard_bytes(record.tensor, storage.gradient) if record.update else 0,
        gradient_bytes=cost.gradient_bytes,
        dense_bytes=program.shard_bytes(record.tensor, storage.weight) if record.update and not is_sparse else 0,
    )
