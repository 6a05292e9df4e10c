"""A stage's work and activations, counted in terms that hold on any hardware. Equal blocks are looked at once."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from whale.costmodel import memory
from whale.costmodel.tasks import Task, Traffic, describe
from whale.costmodel.variable_cost import Holding, holding
from whale.ir.instructions import HOST, Compute, Instruction
from whale.ir.program import Program, Segment


@dataclass
class Workload:
    """Tasks are listed for each size of micro-batch, and bytes are those of the largest."""

    tasks: dict[int, Counter[Task]] = field(default_factory=dict)
    replayed: dict[int, Counter[Task]] = field(default_factory=dict)  # forwards again, in the backward pass
    holdings: Counter[Holding] = field(default_factory=Counter)
    kept_bytes: int = 0  # for each micro-batch in flight
    passing_bytes: int = 0  # made again by one backward pass
    working_bytes: int = 0

    @property
    def sources(self) -> set[int]:
        """How many stages earlier each of those is from which it receives."""
        tasks = (task for counted in self.tasks.values() for task in counted)
        return {task.source for task in tasks if isinstance(task, Traffic) and task.source}


def _likeness(program: Program, units: range) -> object:
    """Runs of units with one likeness cost the same. A repeat's first and last block have other neighbours."""
    for repeat in program.structure.repeats:
        if repeat.start + repeat.length <= units.start and units.stop <= repeat.stop - repeat.length:
            splits = tuple(map(program.assignment.splits.get, range(units.start - repeat.length, units.stop)))
            return repeat.start, (units.start - repeat.start) % repeat.length, splits
    return units


def stage_likeness(program: Program, stage: int) -> object:
    meshes = program.assignment.meshes[max(0, stage - 1) : stage + 1]
    return _likeness(program, program.units_of(stage)), *((mesh.shape, mesh.shares, mesh.roles) for mesh in meshes)


def _pieces(program: Program, stage: int) -> list[tuple[range, int]]:
    """A stage's segments with how many each stands for. The ends of a run of equal ones stand for themselves."""
    span = program.units_of(stage)
    inner = [at for at in program.structure.segments if span.start < at < span.stop]
    segments = [range(a, b) for a, b in pairwise((span.start, *inner, span.stop))]
    found = []
    until = program.recomputed_until(stage)
    for _, alike in groupby(segments, key=lambda units: (_likeness(program, units), units.stop <= until)):
        run = list(alike)
        found += [(units, 1) for units in run] if len(run) < 4 else [(run[0], 1), (run[1], len(run) - 2), (run[-1], 1)]
    return found


def workload(programs: Sequence[Program], stage: int) -> Workload:
    """`programs` has the program of each micro-batch."""
    found, pieces = Workload(), _pieces(programs[0], stage)
    for program in {programs[-1].rows: programs[-1], programs[0].rows: programs[0]}.values():
        lowered = _Lowered(program, stage, pieces)
        found.tasks[program.rows], found.replayed[program.rows] = lowered.tasks()
    found.kept_bytes, found.passing_bytes = lowered.activation_bytes()
    found.working_bytes = max((memory.working_bytes(program, step) for step in lowered.copies), default=0)
    for variable, count in variables_of(program, stage).items():
        found.holdings[holding(programs, stage, variable)] += count
    return found


def variables_of(program: Program, stage: int) -> dict[int, int]:
    """Those that a stage holds, each with how many it stands for."""
    graph, units = program.graph, program.structure.units
    copies = {v: count for span, count in reversed(_pieces(program, stage)) for u in span for v in units[u].variables}
    if not stage:
        copies |= {v: 1 for v, variable in enumerate(graph.variables) if variable.tensor not in graph.consumers}
    return {variable: count for variable, count in copies.items() if stage in program.holders(variable)}


class _Lowered:
    def __init__(self, program: Program, stage: int, pieces: list[tuple[range, int]]) -> None:
        self._program, self._stage, self._pieces = program, stage, pieces
        self._starts = [units.start for units, _ in pieces]
        full, until = program.assignment.savers.recompute == "full", program.recomputed_until(stage)
        self._replayed = sum(full and units.stop <= until for units, _ in pieces)  # so many of the first pieces
        ops = [program.ops_of(units) for units, _ in pieces]
        parts = [*ops[: self._replayed], [index for part in ops[self._replayed :] for index in part]]
        self._segments: list[Segment] = [program.lower(part) for part in parts]
        self._residuals = [memory.residuals(program, segment) for segment in self._segments]
        self._counted: list[tuple[Instruction, int]] = []
        for segment in self._segments:
            op = None
            for step in reversed(segment):  # a bridge goes with the op that it feeds, or else with its producer
                if isinstance(step, Compute):
                    op = owner = step.op
                elif op is not None and step.tensor in program.graph.ops[op].inputs:
                    owner = op
                else:
                    owner = program.graph.producer[step.tensor]
                self._counted.append((step, self._count(owner)))
        self.copies = dict(self._counted)

    def _count(self, op: int) -> int:
        return self._pieces[max(0, bisect_right(self._starts, self._program.structure.unit_of_op[op]) - 1)][1]

    def tasks(self) -> tuple[Counter[Task], Counter[Task]]:
        tasks, replayed = Counter[Task](), Counter[Task]()
        again = {step for found in self._residuals for step in found.replayed}
        in_replayed = sum(map(len, self._segments[: self._replayed]))
        for position, (step, count) in enumerate(self._counted):
            task = describe(self._program, step)
            tasks[task] += count
            if times := (step in again) + (position < in_replayed and memory.is_replayed(self._program, step)):
                replayed[task] += count * times
        return tasks, replayed

    def activation_bytes(self) -> tuple[int, int]:
        """The bytes kept for each micro-batch in flight, and those that one backward pass makes again."""
        program, structure, savers = self._program, self._program.structure, self._program.assignment.savers

        def size(buffers: dict[memory.Buffer, int]) -> int:
            own = ((buffer, count) for buffer, count in buffers.items() if buffer[1].stage == self._stage)
            return sum(memory.live_bytes(program, *buffer) * count for buffer, count in own)

        kept = dict.fromkeys(self._sent(), 1)
        *replayed, rest = self._residuals
        for segment, (_, count) in zip(self._segments[:-1], self._pieces, strict=False):
            kept = dict.fromkeys(memory.checkpoints(program, segment), count) | kept
        unreplayed = {buffer: self._count(op) for buffer, op in rest.kept.items()}
        # By the time that a segment is replayed, the later ones have let go of what they kept for this micro-batch.
        replay_bytes = max((size(dict.fromkeys((*found.kept, *found.remade), 1)) for found in replayed), default=0)
        replay_bytes, kept = replay_bytes - size(unreplayed), kept | unreplayed
        remade: dict[int, dict[memory.Buffer, int]] = {}
        for buffer, op in rest.remade.items():
            part = (
                structure.unit_of_op[op]
                if memory.remakes_by_unit(program.graph, savers)
                else structure.segment_of_op(op)
            )
            remade.setdefault(part, {})[buffer] = 1
        return size(kept), max(0, replay_bytes, *map(size, remade.values()))

    def _sent(self) -> list[memory.Buffer]:
        program, graph = self._program, self._program.graph
        end = program.structure.units[self._pieces[-1][0].stop - 1].ops.stop
        made = (tensor for step in self.copies if isinstance(step, Compute) for tensor in graph.ops[step.op].outputs)
        leaving = (tensor for tensor in made if graph.consumers.get(tensor, [0])[-1] >= end)
        return [
            buffer for tensor in leaving if (buffer := memory.buffer_of(program, tensor, program.home(tensor, HOST)))
        ]
