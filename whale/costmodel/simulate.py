"""Price a lowered plan: each stage's instructions, then the schedule that the executor would follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from whale.costmodel import memory
from whale.costmodel.hardware import CALL_S, Site
from whale.costmodel.time import instruction_time, upkeep
from whale.ir.cluster import Cluster
from whale.ir.gradients import buckets
from whale.ir.instructions import Compute
from whale.ir.plan import Estimate, Event, Memory, StageEstimate
from whale.ir.program import Assignment, Program
from whale.ir.schedule import Action
from whale.ir.structure import Structure

UPDATE_COPIES = 3  # assumed: temporaries of the optimizer, in multiples of its largest variable


@dataclass(frozen=True, eq=False)
class Simulation:
    program: Program
    estimate: Estimate
    stages: tuple[StageEstimate, ...]
    timeline: tuple[tuple[Event, ...], ...]


@dataclass
class _Work:
    compute_s: float = 0.0
    communication_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication_s


def simulate(structure: Structure, assignment: Assignment, cluster: Cluster) -> Simulation:
    sizes = assignment.micro_batches(structure.graph.batch_size)
    program = Program(structure, assignment, sizes[0])
    by_rows = {sizes[0]: program}
    by_rows.setdefault(sizes[-1], Program(structure, assignment, sizes[-1], program.stored))
    programs = [by_rows[rows] for rows in sizes]
    used = sum(len(mesh.devices) for mesh in assignment.meshes)
    sites = [Site(cluster, mesh, used) for mesh in assignment.meshes]
    passes = {rows: _passes(found, sites) for rows, found in by_rows.items()}
    schedule = program.schedule()

    ends: dict[tuple[int, Action], float] = {}
    events: list[list[Event]] = [[] for _ in sites]
    busy = [_Work() for _ in sites]
    for stage, action in schedule.walk():
        work = passes[sizes[action.micro_batch]][stage][action.kind]
        free_s = events[stage][-1].end_s if events[stage] else 0.0
        start_s = max([free_s, *(ends[needed] for needed in schedule.waits_for(stage, action))])
        ends[stage, action] = start_s + work.total_s
        events[stage].append(Event(action.kind, action.micro_batch, start_s, start_s + work.total_s))
        busy[stage].compute_s += work.compute_s
        busy[stage].communication_s += work.communication_s

    flushed_s = max(ends.values())
    memories = []
    for stage, site in enumerate(sites):
        work, held = _end_of_step(programs, site, stage, schedule.in_flight(stage))
        memories.append(held)
        events[stage].append(Event("update", None, flushed_s, flushed_s + work.total_s))
        busy[stage].compute_s += work.compute_s
        busy[stage].communication_s += work.communication_s
    step_s = max(found[-1].end_s for found in events)
    stages = tuple(
        StageEstimate(work.compute_s, work.communication_s, round(step_s - work.total_s, 12) + 0.0, held)
        for work, held in zip(busy, memories, strict=True)
    )
    slowest = min(stages, key=lambda stage: stage.bubble_s)
    fullest = max(memories, key=lambda held: held.peak_bytes)
    estimate = Estimate(
        step_time_s=step_s,
        compute_s=slowest.compute_s,
        communication_s=slowest.communication_s,
        bubble_s=slowest.bubble_s,
        samples_per_s=structure.graph.batch_size / step_s,
        peak_memory_bytes=fullest.peak_bytes,
        memory=fullest,
        fits=all(held.peak_bytes <= held.capacity_bytes for held in memories),
    )
    return Simulation(program, estimate, stages, tuple(map(tuple, events)))


def _passes(program: Program, sites: list[Site]) -> list[dict[str, _Work]]:
    """Each stage's forward and backward pass. A stage reads what it receives, so the reader pays for a transfer."""
    passes = [{"forward": _Work(CALL_S), "backward": _Work(CALL_S)} for _ in sites]
    for stage, segments in enumerate(program.stages):
        forward, backward = passes[stage]["forward"], passes[stage]["backward"]
        for step in (step for segment in segments for step in segment):
            time = instruction_time(program, sites[stage], step)
            backward_s = time.backward_s + program.assignment.recompute * time.forward_s
            if isinstance(step, Compute):
                forward.compute_s += time.forward_s
                backward.compute_s += backward_s
            else:
                forward.communication_s += time.forward_s
                backward.communication_s += backward_s
    return passes


def _end_of_step(programs: list[Program], site: Site, stage: int, in_flight: int) -> tuple[_Work, Memory]:
    program = programs[0]
    costs = [upkeep(programs, site, stage, index) for index, holders in program.stored.items() if stage in holders]
    fused = buckets(program, stage)
    work = _Work(
        CALL_S + sum(cost.compute_s for cost in costs),
        sum(cost.communication_s for cost in costs) + sum(site.all_reduce_s(b.bytes, b.axes) for b in fused),
    )
    activation_bytes, working_bytes = _activations(program, stage, in_flight)
    # When the gradients are reduced and applied, the activations are gone.
    updating_bytes = sum(bucket.bytes for bucket in fused)
    updating_bytes += UPDATE_COPIES * max((cost.weight_bytes for cost in costs if cost.gradient_bytes), default=0)
    items = (
        sum(cost.weight_bytes for cost in costs),
        sum(cost.gradient_bytes for cost in costs),
        sum(cost.optimizer_bytes for cost in costs),
        activation_bytes,
        max(working_bytes, updating_bytes - activation_bytes) + site.reserve_bytes,
    )
    return work, Memory(*items, peak_bytes=sum(items), capacity_bytes=site.capacity_bytes)


def _activations(program: Program, stage: int, in_flight: int) -> tuple[int, int]:
    """Return the bytes that are kept for backward passes, and those needed besides at the worst moment."""

    def size(buffers: Iterable[memory.Buffer | None]) -> int:
        return sum(program.shard_bytes(*buffer) for buffer in set(buffers) if buffer and buffer[1].stage == stage)

    segments = program.stages[stage]
    saved = [[buffer for _, buffer in memory.residuals(program, segment)] for segment in segments]
    sent = [memory.buffer_of(program, move.tensor, move.source) for move in program.transfers]
    steps = (step for segment in segments for step in segment if isinstance(step, Compute))
    working_bytes = max((memory.working_bytes(program, step) for step in steps), default=0)
    if not program.assignment.recompute:
        return in_flight * size([*saved[0], *sent]), working_bytes
    kept = [buffer for segment in segments for buffer in memory.checkpoints(program, segment)]
    return in_flight * size([*kept, *sent]) + max(map(size, saved)), working_bytes
