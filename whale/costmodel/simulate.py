"""Price a lowered plan: each stage's work, then the schedule that the executor would follow, event by event."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whale.costmodel import confidence, shared_cores
from whale.costmodel.hardware import Site, fullest_of, wiring_of_stages
from whale.costmodel.member import Member, Work, memory_of
from whale.costmodel.shared_cores import Span
from whale.costmodel.step import MOST_FOLLOWED, Step, lower
from whale.ir.cluster import Cluster
from whale.ir.plan import Estimate, Event, Memory, StageEstimate
from whale.ir.program import Assignment, Program
from whale.ir.structure import Structure

__all__ = ["Priced", "Simulation", "Step", "lower", "price", "simulate"]

Works = Mapping[tuple[int, str], Work]  # by stage and name


@dataclass(frozen=True, eq=False)
class Simulation:
    program: Program
    estimate: Estimate
    stages: tuple[StageEstimate, ...]  # stages on one mesh share one
    timeline: tuple[tuple[Event, ...], ...]
    narrow_gradients: bool = False  # whether it counts on adding up gradients in bfloat16, for lack of room

    @property
    def devices(self) -> tuple[int, ...]:
        return self.program.assignment.devices

    @property
    def excess_bytes(self) -> int:
        """How far the fullest device is over its capacity."""
        return max(stage.memory.excess_bytes for stage in self.stages)


def simulate(structure: Structure, assignment: Assignment, cluster: Cluster) -> Simulation:
    program, step = lower(structure, assignment, cluster)
    step_s, by_mesh, spans, is_narrow = price(step, cluster)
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
    stages = tuple(by_mesh * assignment.interleave)
    return Simulation(program, estimate, stages, _timeline(step, spans, step_s), is_narrow)


class Priced(NamedTuple):
    step_s: float
    meshes: list[StageEstimate]
    spans: list[Span]  # when each action of the step's order starts and ends, and then each update
    narrow_gradients: bool


def price(step: Step, cluster: Cluster) -> Priced:
    count, stages = step.mesh_count, _members(step, cluster)
    # A mesh's devices work in step, so the slowest sets the pace.
    works = {
        (stage, name): max((member.work[name] for member in found.values()), key=sum)
        for stage, found in enumerate(stages)
        for name in found[0].work
    }
    travel_s = [max(member.travel_s for member in found.values()) for found in stages]
    spans, parts = _follow(step, cluster, works, travel_s)
    step_s = max(end for _, end in spans)
    busy = [Work()] * count
    for (stage, name), times in step.counts.items():
        busy[stage % count] = busy[stage % count].plus(*(times * parts[stage % count] * s for s in works[stage, name]))
    if step.skipped:
        # Each skipped round takes as long as the last one added, and no less than the busiest mesh needs for it.
        round_s = step_s - max(end for _, end in _follow(step.shorter, cluster, works, travel_s)[0])
        loads_s = [0.0] * count
        for (stage, name), work in works.items():
            if name.partition(" ")[2] == str(step.sizes[0]):
                loads_s[stage % count] += sum(work) * parts[stage % count]
        step_s += step.skipped * max(round_s / count, *loads_s)
    memories, is_narrow = _memories(step, stages, False), False
    if any(member.total.widening_bytes for found in stages for member in found.values()):
        room = 1 - confidence.memory_margin(cluster)
        if is_narrow := any(held.peak_bytes > room * held.capacity_bytes for held in memories):
            memories = _memories(step, stages, True)
    pairs = zip(busy, memories, strict=True)
    figures = [StageEstimate(*work, abs(round(step_s - sum(work), 9)), held) for work, held in pairs]
    return Priced(step_s, figures, spans, is_narrow)


def _memories(step: Step, stages: Sequence[Mapping[int, Member]], is_narrow: bool) -> list[Memory]:
    """That of each mesh's fullest device."""
    found = []
    for mesh, by_rank in enumerate(step.kept_bytes):
        own = stages[mesh :: step.mesh_count]
        found.append(
            fullest_of([memory_of([at[rank] for at in own], kept, is_narrow) for rank, kept in by_rank.items()])
        )
    return found


def _follow(
    step: Step, cluster: Cluster, works: Works, travel_s: Sequence[Sequence[float]]
) -> tuple[list[Span], list[float]]:
    """The spans, and for each mesh the part of its work's time that is left once it has used idle cores."""
    count, stages, seconds = step.mesh_count, range(len(step.meshes)), {key: sum(work) for key, work in works.items()}
    free_s, spans, travels = [0.0] * count, list[Span](), any(map(any, travel_s))
    for action, mesh, key, waits in step.order:
        start_s = free_s[mesh]
        for position in waits:
            ready_s = spans[position][1]
            if travels and (other := step.order[position][0].stage) != action.stage:
                ready_s += travel_s[max(other, action.stage)][other > action.stage]
            if ready_s > start_s:
                start_s = ready_s
        free_s[mesh] = end_s = start_s + seconds[key]
        spans.append((start_s, end_s))
    free_s = [max(free_s)] * count
    for stage in stages:
        spans.append((free_s[stage % count], free_s[stage % count] + seconds[stage, "update"]))
        free_s[stage % count] = spans[-1][1]
    owners = [*(mesh for _, mesh, _, _ in step.order), *(stage % count for stage in stages)]
    if (shorter := shared_cores.with_idle_cores(cluster, step.meshes[:count], spans, owners)) is spans:
        return spans, [1.0] * count
    after, before = (np.bincount(owners, [end - start for start, end in found]) for found in (shorter, spans))
    return shorter, (after / before).tolist()


def _timeline(step: Step, spans: list[Span], step_s: float) -> tuple[tuple[Event, ...], ...]:
    """Of a long step, only the first and the last micro-batches."""
    count = len(step.sizes)
    shown = count if count * len(step.meshes) <= MOST_FOLLOWED else max(2, MOST_FOLLOWED // len(step.meshes))
    later_s = step_s - max(end for _, end in spans)
    resumes_s = min(span[0] for (action, *_), span in zip(step.order, spans, strict=False) if action[2] >= count // 2)
    events: list[list[Event]] = [[] for _ in step.meshes]
    for ((kind, stage, number), *_), (start_s, end_s) in zip(step.order, spans, strict=False):
        if shown // 2 <= number < count - (shown - shown // 2):
            continue
        if step.skipped and start_s >= resumes_s:
            start_s, end_s = start_s + later_s, end_s + later_s
        number += step.skipped if number >= count // 2 else 0
        events[stage].append(Event(kind, None if kind == "reduce" else number, start_s, end_s))
    updates = (Event("update", None, start_s + later_s, end_s + later_s) for start_s, end_s in spans[len(step.order) :])
    return tuple((*found, update) for found, update in zip(events, updates, strict=True))


def _members(step: Step, cluster: Cluster) -> list[dict[int, Member]]:
    count, meshes = step.mesh_count, dict(enumerate(step.meshes))
    used = sum(len(mesh.devices) for mesh in step.meshes[:count])
    places = wiring_of_stages(Cluster("", cluster.groups), step.meshes[:count])
    priced: dict[object, dict[object, tuple[float, float]]] = {}
    sites: dict[tuple[int, int], Site] = {}
    known: dict[object, Member] = {}  # stages often have the same work, on meshes that are wired alike
    stages: list[dict[int, Member]] = []
    for stage, loads in enumerate(step.workloads):
        stages.append({})
        for rank, load in loads.items():
            key = (places[stage % count], rank, id(load), stage < count, stage in step.schedule.deferring)
            if key not in known:
                if (place := (stage % count, rank)) not in sites:
                    site = sites[place] = Site(cluster, meshes[stage], used, rank)
                    site.priced = priced.setdefault(site.kind, site.priced)  # kernels cost the same on equal devices
                known[key] = Member(step, meshes, stage, load, sites[place])
            stages[stage][rank] = known[key]
    return stages
