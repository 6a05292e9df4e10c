"""A plan lowered to one training step's work and schedule, in terms that hold on any hardware."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from whale.costmodel.workload import Workload, stage_likeness, workload
from whale.ir.cluster import Cluster
from whale.ir.layout import Mesh
from whale.ir.members import members
from whale.ir.program import Assignment, Program
from whale.ir.schedule import Action, Schedule, ScheduleName, make_schedule
from whale.ir.structure import Structure

MOST_FOLLOWED = 4096  # micro-batches times stages. A longer schedule repeats itself, and its middle is left out
_LEAST_ROUNDS = 4  # that are followed, each of one micro-batch for each mesh


@dataclass(frozen=True, eq=False)
class Step:
    """A training step's work, which can be priced on any cluster of the same shape."""

    meshes: tuple[Mesh, ...]
    workloads: tuple[Mapping[int, Workload], ...]  # by stage, then by each rank that stands for others
    sizes: tuple[int, ...]  # of the micro-batches that `schedule` has
    schedule: Schedule
    schedule_name: ScheduleName
    half: str | None
    skipped: int = 0  # further micro-batches of the first size

    @property
    def mesh_count(self) -> int:
        return len(self.schedule.actions)

    @cached_property
    def shorter(self) -> Step:
        """With one round fewer, which shows what each skipped round adds."""
        sizes = self.sizes[self.mesh_count :]
        schedule = make_schedule(self.schedule_name, self.schedule.sources, self.mesh_count, len(sizes))
        return replace(self, sizes=sizes, schedule=schedule, skipped=0)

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
        """How often each stage does each work in the whole step."""
        found = Counter(key for _, _, key, _ in self.order)
        for stage in range(len(self.meshes)):
            kinds = ("forward", "backward", "weights") if stage in self.schedule.deferring else ("forward", "backward")
            found.update({(stage, f"{kind} {self.sizes[0]}"): self.skipped for kind in kinds if self.skipped})
            found[stage, "update"] = 1
        return found

    @cached_property
    def kept_bytes(self) -> list[dict[int, int]]:
        """For each mesh and rank, the most activations that the schedule has in flight."""
        found = []
        for mesh in range(len(self.schedule.actions)):
            sizes = {r: [loads.get(r, loads[0]).kept_bytes for loads in self.workloads] for r in self.workloads[mesh]}
            found.append({rank: self.schedule.peak(mesh, kept) for rank, kept in sizes.items()})
        if not self.skipped:
            return found
        rounds, pairs = self.skipped // self.mesh_count, zip(found, self.shorter.kept_bytes, strict=True)
        return [{rank: kept + rounds * (kept - less[rank]) for rank, kept in own.items()} for own, less in pairs]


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
    count, name, half = len(set(assignment.meshes)), assignment.schedule, structure.graph.half_dtype
    skipped = _skipped(len(sizes), len(sources), count)
    schedule = make_schedule(name, sources, count, len(sizes) - skipped)
    return program, Step(assignment.meshes, tuple(workloads), tuple(sizes[skipped:]), schedule, name, half, skipped)


def _skipped(micro_batches: int, stages: int, meshes: int) -> int:
    """Whole rounds. Enough stay for each of the micro-batches that fill no round to join another."""
    rounds, rest = divmod(micro_batches, meshes)
    return meshes * max(0, rounds - max(_LEAST_ROUNDS, rest + 1, MOST_FOLLOWED // (stages * meshes)))
