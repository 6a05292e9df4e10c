"""Price a lowered plan: each stage's instructions, then the schedule that the executor would follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from whale.costmodel import confidence, memory
from whale.costmodel.hardware import CALL_S, Site
from whale.costmodel.time import instruction_time
from whale.costmodel.upkeep import Upkeep, upkeep
from whale.ir.cluster import Cluster
from whale.ir.gradients import buckets
from whale.ir.instructions import Compute, Instruction
from whale.ir.plan import Estimate, Event, Memory, StageEstimate
from whale.ir.program import Assignment, Program
from whale.ir.schedule import Action, Schedule
from whale.ir.structure import Structure

UPDATE_COPIES = 3  # assumed: temporaries of the optimizer, in multiples of its largest variable


@dataclass(frozen=True, eq=False)
class Simulation:
    program: Program
    estimate: Estimate
    stages: tuple[StageEstimate, ...]  # stages on one mesh share one
    timeline: tuple[tuple[Event, ...], ...]


@dataclass(frozen=True)
class _Work:
    compute_s: float = 0.0
    communication_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication_s

    def __add__(self, other: _Work) -> _Work:
        return _Work(self.compute_s + other.compute_s, self.communication_s + other.communication_s)


class _Stage:
    """One stage's work for each kind of action, and its activations."""

    def __init__(self, programs: list[Program], site: Site, index: int) -> None:
        program, self.site, self._index = programs[0], site, index
        self.costs = [upkeep(programs, site, index, v) for v, holders in program.stored.items() if index in holders]
        self._passes = {}
        for found in dict.fromkeys(reversed(programs)):
            residuals = [memory.residuals(found, segment) for segment in found.stages[index]]
            self._passes[found.rows] = self._price_passes(found, residuals)
        self.kept_bytes, self.passing_bytes = self._activations(program, residuals)
        steps = (step for segment in program.stages[index] for step in segment)
        self.working_bytes = max((memory.working_bytes(program, step) for step in steps), default=0)
        self._reductions = [site.all_reduce_s(bucket.bytes, bucket.axes) for bucket in buckets(program, index)]
        self._reductions += [cost.reduce_s for cost in self.costs if cost.reduce_s]
        self.update = _Work(sum(cost.update_s for cost in self.costs), sum(cost.exchange_s for cost in self.costs))

    def _price_passes(self, program: Program, residuals: list[memory.Residuals]) -> dict[str, _Work]:
        """A stage reads what it receives, so the reader pays for a transfer."""
        times = {
            step: instruction_time(program, self.site, step) for part in program.stages[self._index] for step in part
        }

        def total(steps: Iterable[Instruction], which: int) -> _Work:
            seconds = [0.0, 0.0]
            for step in steps:
                seconds[not isinstance(step, Compute)] += times[step][which]
            return _Work(*seconds)

        steps = [step for segment in program.stages[self._index] for step in segment]
        replayed = [step for found in residuals for step in found.replayed]
        again = total(steps if program.assignment.savers.recompute == "full" else replayed, 0)
        gradients = _Work(CALL_S + sum(c.accumulate_s for c in self.costs), sum(c.scatter_s for c in self.costs))
        return {"forward": total(steps, 0) + _Work(CALL_S), "backward": total(steps, 1) + again + gradients}

    def _activations(self, program: Program, residuals: list[memory.Residuals]) -> tuple[int, int]:
        """The bytes kept for each micro-batch in flight, and those that one backward pass makes again."""

        def size(buffers: Iterable[memory.Buffer | None]) -> int:
            return sum(program.shard_bytes(*b) for b in set(buffers) if b and b[1].stage == self._index)

        sent = [memory.buffer_of(program, move.tensor, move.source) for move in program.transfers]
        if program.assignment.savers.recompute == "full":
            kept = [
                buffer for segment in program.stages[self._index] for buffer in memory.checkpoints(program, segment)
            ]
            return size([*kept, *sent]), max(size(found.kept) for found in residuals)
        remade: dict[int, list[memory.Buffer]] = {}
        for buffer, op in residuals[0].remade.items():
            remade.setdefault(program.structure.segment_of_op(op), []).append(buffer)
        return size([*residuals[0].kept, *sent]), max(map(size, remade.values()), default=0)

    def work(self, kind: str, rows: int, is_last: bool) -> _Work:
        if kind == "reduce":
            return _Work(CALL_S, sum(self._reductions))
        work = self._passes[rows][kind]
        if kind == "backward" and is_last and self._index == 0 and self._reductions:
            # Each reduction starts when its gradients are ready, so only the last cannot overlap at all.
            hidden_s = work.compute_s * (1 - 1 / len(self._reductions)) * self.site.overlaps
            work += _Work(0, max(sum(self._reductions) - hidden_s, sum(self._reductions) / len(self._reductions)))
        return work


def simulate(structure: Structure, assignment: Assignment, cluster: Cluster) -> Simulation:
    sizes = assignment.micro_batches(structure.graph.batch_size)
    program = Program(structure, assignment, sizes[0])
    last = program if sizes[-1] == sizes[0] else Program(structure, assignment, sizes[-1], program.stored)
    programs = [program] * (len(sizes) - 1) + [last]
    sites = {mesh: Site(cluster, mesh, assignment.devices_used) for mesh in assignment.meshes}
    stages = [_Stage(programs, sites[mesh], index) for index, mesh in enumerate(assignment.meshes)]
    schedule, count = program.schedule(), len(sites)

    ends: dict[Action, float] = {}
    free_s, busy = [0.0] * count, [_Work()] * count
    events: list[list[Event]] = [[] for _ in stages]
    for action in schedule.walk():
        kind, stage, number = action
        work = stages[stage].work(kind, sizes[number], number == len(sizes) - 1)
        start_s = max([free_s[stage % count], *(ends[needed] for needed in schedule.waits_for(action))])
        ends[action] = free_s[stage % count] = start_s + work.total_s
        events[stage].append(Event(kind, None if kind == "reduce" else number, start_s, ends[action]))
        busy[stage % count] += work
    free_s = [max(free_s)] * count
    for index, found in enumerate(stages):
        work = found.update + _Work(CALL_S * (index < count))
        events[index].append(Event("update", None, free_s[index % count], free_s[index % count] + work.total_s))
        free_s[index % count] += work.total_s
        busy[index % count] += work

    step_s = max(free_s)
    by_mesh = [
        StageEstimate(work.compute_s, work.communication_s, abs(round(step_s - work.total_s, 12)), held)
        for work, held in zip(busy, (_memory(schedule, stages, mesh) for mesh in range(count)), strict=True)
    ]
    slowest = min(by_mesh, key=lambda found: found.bubble_s)
    fullest = max((found.memory for found in by_mesh), key=lambda held: held.peak_bytes)
    time_factor, memory_factor = (1 + error for error in confidence.error_of(program, cluster))
    estimate = Estimate(
        step_time_s=step_s,
        compute_s=slowest.compute_s,
        communication_s=slowest.communication_s,
        bubble_s=slowest.bubble_s,
        samples_per_s=structure.graph.batch_size / step_s,
        peak_memory_bytes=fullest.peak_bytes,
        memory=fullest,
        fits=all(found.memory.peak_bytes <= found.memory.capacity_bytes for found in by_mesh),
        step_time_range_s=(step_s / time_factor, step_s * time_factor),
        peak_memory_range_bytes=(round(fullest.peak_bytes / memory_factor), round(fullest.peak_bytes * memory_factor)),
    )
    return Simulation(program, estimate, tuple(by_mesh * assignment.interleave), tuple(map(tuple, events)))


def _memory(schedule: Schedule, stages: list[_Stage], mesh: int) -> Memory:
    own = stages[mesh :: len(schedule.actions)]
    costs: list[Upkeep] = [cost for stage in own for cost in stage.costs]
    activation_bytes = schedule.peak(mesh, [stage.kept_bytes for stage in stages])
    activation_bytes += max(stage.passing_bytes for stage in own)
    # When the optimizer runs, the activations are gone.
    updating_bytes = UPDATE_COPIES * max((cost.updated_bytes for cost in costs), default=0) - activation_bytes
    items = (
        sum(cost.weight_bytes for cost in costs),
        sum(cost.gradient_bytes for cost in costs),
        sum(cost.optimizer_bytes for cost in costs),
        activation_bytes,
        max(updating_bytes, *(stage.working_bytes for stage in own)) + own[0].site.reserve_bytes,
    )
    return Memory(*items, peak_bytes=sum(items), capacity_bytes=own[0].site.capacity_bytes)
