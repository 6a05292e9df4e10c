"""Price a lowered plan: each stage's work, then the schedule that the executor would follow, event by event."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from whale.costmodel import confidence, shared_cores, variable_cost
from whale.costmodel.hardware import Site, fullest_of
from whale.costmodel.stage import exposed_reduction_s, spare_bytes, temporaries
from whale.costmodel.tasks import Task, Traffic
from whale.costmodel.time import dispatch_time, hidden_weights_s, host_time, task_time
from whale.costmodel.workload import Workload, stage_likeness, workload
from whale.ir.cluster import Cluster
from whale.ir.layout import Mesh
from whale.ir.members import members
from whale.ir.plan import Estimate, Event, Memory, StageEstimate
from whale.ir.program import Assignment, Program
from whale.ir.schedule import SCHEDULES, Action, Schedule, ScheduleName, make_schedule
from whale.ir.structure import Structure

_SHARPNESS = 4  # the best of 3, 4, 6 and 10 on the published single-node sweeps
_GATHERS = ("all_gather", "reduce_scatter")  # in one pass or the other
_MOST_RETAINED = 0.2  # of a device's memory: beyond this, a caching allocator has had time to reuse its blocks


@dataclass(frozen=True, eq=False)
class Simulation:
    program: Program
    estimate: Estimate
    stages: tuple[StageEstimate, ...]  # stages on one mesh share one
    timeline: tuple[tuple[Event, ...], ...]

    @property
    def devices(self) -> tuple[int, ...]:
        return self.program.assignment.devices

    @property
    def excess_bytes(self) -> int:
        """How far the fullest device is over its capacity."""
        return max(stage.memory.excess_bytes for stage in self.stages)


@dataclass(frozen=True, eq=False)
class Step:
    """A training step's work, which can be priced on any cluster of the same shape."""

    meshes: tuple[Mesh, ...]
    workloads: tuple[Mapping[int, Workload], ...]  # by stage, then by each rank that stands for others
    sizes: tuple[int, ...]  # of the micro-batches
    schedule: Schedule
    schedule_name: ScheduleName
    half: str | None

    @cached_property
    def order(self) -> list[tuple[Action, int, tuple[int, str], tuple[int, ...]]]:
        """Each action with its mesh, the name of its work, and the positions of the earlier actions that it awaits."""
        count, final = len(self.schedule.actions), len(self.sizes) - 1
        positions = {
            action: at for at, action in enumerate(self.schedule.walk() if count > 1 else self.schedule.actions[0])
        }
        found = []
        for action in positions:
            kind, stage, number = action
            name = kind if kind == "reduce" else f"{kind} {self.sizes[number]}"
            if kind == "backward" and number == final:
                name = f"last {name}"
            waits = tuple(map(positions.__getitem__, self.schedule.waits_for(action))) if count > 1 else ()
            found.append((action, stage % count, (stage, name), waits))
        return found

    @cached_property
    def counts(self) -> Counter[tuple[int, str]]:
        return Counter(
            [*(key for _, _, key, _ in self.order), *((stage, "update") for stage in range(len(self.meshes)))]
        )

    @cached_property
    def kept_bytes(self) -> list[dict[int, int]]:
        """For each mesh and rank, the most activations that the schedule has in flight."""
        found = []
        for mesh in range(len(self.schedule.actions)):
            sizes = {r: [loads.get(r, loads[0]).kept_bytes for loads in self.workloads] for r in self.workloads[mesh]}
            found.append({rank: self.schedule.peak(mesh, kept) for rank, kept in sizes.items()})
        return found


class _Work(NamedTuple):
    compute_s: float = 0.0
    communication_s: float = 0.0

    def plus(self, compute_s: float = 0.0, communication_s: float = 0.0) -> _Work:
        return _Work(self.compute_s + compute_s, self.communication_s + communication_s)


def _softly_most(host_s: float, device_s: float) -> float:
    """Both paces vary along a pass, so when they are close, each waits for the other at times."""
    return float((host_s**_SHARPNESS + device_s**_SHARPNESS) ** (1 / _SHARPNESS))


class _Member:
    """One device's work for each kind of action of a stage."""

    def __init__(self, step: Step, stage: int, load: Workload, site: Site) -> None:
        self.load, self.site, self._step, self._stage = load, site, step, stage
        self._meshes = dict(enumerate(step.meshes))
        costs = [(variable_cost.price(held, site, self._meshes, stage), count) for held, count in load.holdings.items()]
        amounts = ([amount * count for amount in vars(cost).values()] for cost, count in costs)
        self.total = variable_cost.VariableCost(*map(sum, zip(*amounts, strict=True)))
        self.updated_bytes = max((cost.updated_bytes for cost, _ in costs), default=0)
        total, reduce_s = self.total, self.total.reduce_s + self.total.bucket_s
        reduced = sum(held.gradient_bytes * count for held, count in load.holdings.items() if held.update)
        once_s = site.once_s if stage < len(step.schedule.actions) else 0.0
        self.work = {"update": _Work(total.update_s + once_s, total.exchange_s), "reduce": _Work(site.call_s, reduce_s)}
        self.travel_s = self._travel_s(load.tasks[step.sizes[0]])
        relay_s = site.relay_s(step.meshes)
        for rows, tasks in load.tasks.items():
            forward, backward = self._passes(tasks)
            again = self._passes(load.replayed[rows])[0]
            backward = backward.plus(*again).plus(total.accumulate_s, total.scatter_s)
            if site.waits < 1:  # the device waits for a host that falls behind over the whole pass
                host_s = self._host_s(tasks, 0), self._host_s(tasks, 1) + self._host_s(load.replayed[rows], 0)
                forward, backward = (
                    w.plus(_softly_most(s, sum(w)) - sum(w)) for w, s in zip((forward, backward), host_s, strict=True)
                )
            backward = backward.plus(site.call_s, relay_s)
            late_s = float(exposed_reduction_s(site, reduce_s, reduced, backward.compute_s)) if stage == 0 else 0.0
            if stage in step.schedule.deferring:
                put_off_s = min(self._put_off_s(tasks), backward.compute_s)
                backward, self.work[f"weights {rows}"] = backward.plus(-put_off_s), _Work(put_off_s + site.call_s)
            self.work[f"forward {rows}"] = forward.plus(site.call_s, relay_s)
            self.work[f"backward {rows}"] = backward
            self.work[f"last backward {rows}"] = backward.plus(0, late_s)

    def _put_off_s(self, tasks: Counter[Task]) -> float:
        """The work on the weights' gradients. Whale's executor cannot put off what ZeRO scatters in each pass."""
        if self.site.runtime.traits.tensorflow_transport and self._scatters:
            return 0.0
        seconds = self.total.accumulate_s
        for task, count in tasks.items():
            if not isinstance(task, Traffic) and task.for_weights:
                time = task_time(task, self.site, self._meshes, self._stage, self._step.half)
                seconds += count * task.for_weights * (time.backward_s - dispatch_time(task, self.site).backward_s)
        return seconds

    @property
    def _scatters(self) -> bool:
        fetches = any(isinstance(t, Traffic) and t.of_weights and t.axes for t in self.load.tasks[self._step.sizes[0]])
        return fetches or any(held.scatter_axes for held in self.load.holdings)

    def temporary_bytes(self, activation_bytes: int) -> float:
        """The most that any phase of the step needs beyond the variables and the activations in flight."""
        load, site, step = self.load, self.site, self._step
        dense = [(held, count) for held, count in load.holdings.items() if held.update and held.rows is None]
        needed = temporaries(
            site,
            working_bytes=load.working_bytes,
            gradient_bytes=self.total.gradient_bytes,
            dense_bytes=sum(held.weight_bytes * count for held, count in dense),
            largest_dense_bytes=max((held.weight_bytes for held, _ in dense), default=0),
            updated_bytes=self.updated_bytes,
            reduces=any(site.ways(held.reduce_axes + held.late_scatter_axes) > 1 for held, _ in dense),
            is_one_function=len(step.sizes) == len(step.meshes) == 1,
        )
        return float(needed.peak_bytes(activation_bytes)) - activation_bytes + self._retained_bytes()

    def _retained_bytes(self) -> float:
        """The gathered sequences that an allocator without a pool has not yet reused."""
        if self.site.runtime.traits.pools_memory:
            return 0.0
        tasks = self.load.tasks[self._step.sizes[0]].items()
        gathers = ((t, n) for t, n in tasks if isinstance(t, Traffic) and t.kind in _GATHERS and t.has_gradient)
        retained = self.site.runtime.gather_retention * sum(t.bytes * n for t, n in gathers if not t.of_weights)
        return min(retained, _MOST_RETAINED * self.site.device.memory_bytes)

    def _host_s(self, tasks: Counter[Task], which: int) -> float:
        return sum(count * host_time(task, self.site)[which] for task, count in tasks.items())

    def _arrives_ahead(self, task: Task) -> bool:
        if not (isinstance(task, Traffic) and task.source):
            return False
        return self.site.receives_ahead(self._meshes[self._stage - task.source], self._step.schedule_name)

    def _travel_s(self, tasks: Counter[Task]) -> list[float]:
        """For each pass, how long what the stage receives ahead is on its way."""
        travel_s = [0.0, 0.0]
        for task in filter(self._arrives_ahead, tasks) if SCHEDULES[self._step.schedule_name].receives_ahead else ():
            time = task_time(task, self.site, self._meshes, self._stage, self._step.half)
            travel_s = [before + tasks[task] * seconds for before, seconds in zip(travel_s, time, strict=True)]
        return travel_s

    def _passes(self, tasks: Counter[Task]) -> tuple[_Work, _Work]:
        """A stage reads what it receives, so the reader pays for a transfer."""
        forward, backward = _Work(), _Work()
        hidden_forward_s, hidden_backward_s = travel_s = self._travel_s(tasks)
        for task, count in tasks.items():
            if any(travel_s) and self._arrives_ahead(task):
                continue
            time = task_time(task, self.site, self._meshes, self._stage, self._step.half)
            if not isinstance(task, Traffic):
                sent = dispatch_time(task, self.site)
                forward = forward.plus(count * (time.forward_s - sent.forward_s), count * sent.forward_s)
                backward = backward.plus(count * (time.backward_s - sent.backward_s), count * sent.backward_s)
                continue
            if task.kind == "send" and task.source is None:  # the host launches an input's copy, like any kernel
                forward, backward = forward.plus(count * time.forward_s), backward.plus(count * time.backward_s)
                continue
            forward, backward = forward.plus(0, count * time.forward_s), backward.plus(0, count * time.backward_s)
            seconds = count * hidden_weights_s(task, self.site, self._step.half)
            hidden_forward_s += seconds
            if task.has_gradient:
                hidden_backward_s += seconds
        # Compute hides no more than its own length.
        return (
            forward.plus(0, max(0, hidden_forward_s - forward.compute_s)),
            backward.plus(0, max(0, hidden_backward_s - backward.compute_s)),
        )


def simulate(structure: Structure, assignment: Assignment, cluster: Cluster) -> Simulation:
    program, step = lower(structure, assignment, cluster)
    step_s, by_mesh, spans = price(step, cluster)
    slowest = min(by_mesh, key=lambda found: found.bubble_s)
    fullest = fullest_of([found.memory for found in by_mesh])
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
    return Simulation(program, estimate, tuple(by_mesh * assignment.interleave), _timeline(step, spans))


def lower(structure: Structure, assignment: Assignment, cluster: Cluster) -> tuple[Program, Step]:
    sizes = assignment.micro_batches(structure.graph.batch_size)
    program = Program(structure, assignment, sizes[0])
    last = program if sizes[-1] == sizes[0] else Program(structure, assignment, sizes[-1], program.stored)
    known: dict[object, Workload] = {}
    workloads: list[dict[int, Workload]] = []
    for stage, mesh in enumerate(assignment.meshes):
        workloads.append({})
        for rank in members(cluster, mesh):
            key = (stage_likeness(program, stage), rank)
            load = known.get(key) or workload(
                [program.on(stage, rank)] * (len(sizes) - 1) + [last.on(stage, rank)], stage
            )
            workloads[stage][rank] = load
            if load.sources == {1} and not any(held.owner for held in load.holdings) and stage > 1:
                known[key] = load
    sources = [sorted(stage - back for back in loads[0].sources) for stage, loads in enumerate(workloads)]
    schedule = make_schedule(assignment.schedule, sources, len(set(assignment.meshes)), len(sizes))
    half = structure.graph.half_dtype
    return program, Step(assignment.meshes, tuple(workloads), tuple(sizes), schedule, assignment.schedule, half)


class Priced(NamedTuple):
    step_s: float
    meshes: list[StageEstimate]
    spans: list[tuple[float, float]]  # when each action of the step's order starts and ends, and then each update


def price(step: Step, cluster: Cluster) -> Priced:
    count, stages = len(step.schedule.actions), _members(step, cluster)
    # A mesh's devices work in step, so the slowest sets the pace.
    works = {
        (stage, name): max((member.work[name] for member in found.values()), key=sum)
        for stage, found in enumerate(stages)
        for name in found[0].work
    }
    seconds = {key: sum(work) for key, work in works.items()}
    free_s, spans = [0.0] * count, list[tuple[float, float]]()
    travel_s = [max(member.travel_s for member in found.values()) for found in stages]
    for action, mesh, key, waits in step.order:
        start_s = free_s[mesh]
        for position in waits:
            other = step.order[position][0].stage
            way_s = 0.0 if other == action.stage else travel_s[max(other, action.stage)][other > action.stage]
            start_s = max(start_s, spans[position][1] + way_s)
        free_s[mesh] = start_s + seconds[key]
        spans.append((start_s, free_s[mesh]))
    free_s = [max(free_s)] * count
    for stage in range(len(stages)):
        spans.append((free_s[stage % count], free_s[stage % count] + seconds[stage, "update"]))
        free_s[stage % count] = spans[-1][1]
    busy = [_Work()] * count
    for (stage, name), times in step.counts.items():
        busy[stage % count] = busy[stage % count].plus(*(times * part for part in works[stage, name]))
    owners = [*(mesh for _, mesh, _, _ in step.order), *(stage % count for stage in range(len(stages)))]
    step_s = max(free_s)
    if (shorter := shared_cores.with_idle_cores(cluster, step.meshes[:count], spans, owners)) is not spans:
        busy_s = np.bincount(owners, [end - start for start, end in shorter]).tolist()
        busy = [
            _Work(*(part * seconds / sum(work) for part in work)) for work, seconds in zip(busy, busy_s, strict=True)
        ]
        spans, step_s = shorter, max(end for _, end in shorter)
    figures = []
    for mesh, work in enumerate(busy):
        ranks = step.kept_bytes[mesh].items()
        memories = (_memory([found[rank] for found in stages[mesh::count]], kept) for rank, kept in ranks)
        tightest = fullest_of(list(memories))
        figures.append(StageEstimate(*work, abs(round(step_s - sum(work), 9)), tightest))
    return Priced(step_s, figures, spans)


def _timeline(step: Step, spans: list[tuple[float, float]]) -> tuple[tuple[Event, ...], ...]:
    events: list[list[Event]] = [[] for _ in step.meshes]
    for ((kind, stage, number), *_), span in zip(step.order, spans, strict=False):
        events[stage].append(Event(kind, None if kind == "reduce" else number, *span))
    updates = (Event("update", None, *span) for span in spans[len(step.order) :])
    return tuple((*found, update) for found, update in zip(events, updates, strict=True))


def _members(step: Step, cluster: Cluster) -> list[dict[int, _Member]]:
    used = sum(len(mesh.devices) for mesh in set(step.meshes))
    priced: dict[object, dict[object, tuple[float, float]]] = {}
    stages = []
    for stage, (mesh, loads) in enumerate(zip(step.meshes, step.workloads, strict=True)):
        sites = {rank: Site(cluster, mesh, used, rank) for rank in loads}
        for site in sites.values():  # kernels cost the same on equal devices
            site.priced = priced.setdefault(site.kind, site.priced)
        stages.append({rank: _Member(step, stage, load, sites[rank]) for rank, load in loads.items()})
    return stages


def _memory(own: Sequence[_Member], kept_bytes: int) -> Memory:
    """`own` has one device's part in each stage that it runs."""
    site = own[0].site
    activation_bytes = kept_bytes + max(member.load.passing_bytes for member in own)
    weight_bytes = sum(member.total.weight_bytes for member in own)
    gradient_bytes = sum(member.total.gradient_bytes for member in own)
    optimizer_bytes = sum(member.total.optimizer_bytes for member in own)
    working_bytes = max(member.temporary_bytes(activation_bytes) for member in own)
    counted = weight_bytes + gradient_bytes + optimizer_bytes + activation_bytes
    peak_bytes = round((counted + working_bytes + site.reserve_bytes) * site.waste)
    spare = spare_bytes(site, max(member.load.working_bytes for member in own))
    return Memory(
        weight_bytes,
        gradient_bytes,
        optimizer_bytes,
        activation_bytes,
        peak_bytes - counted,
        peak_bytes,
        max(1, round(site.usable_bytes - spare)),
    )
