"""One device's time for each kind of action of a stage, and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from whale.costmodel import variable_cost
from whale.costmodel.collectives import softly_most
from whale.costmodel.hardware import Site
from whale.costmodel.stage import exposed_reduction_s, spare_bytes, temporaries
from whale.costmodel.step import Step
from whale.costmodel.tasks import Kernels, Task, Traffic
from whale.costmodel.time import Time, dispatch_time, hidden_time, host_time, task_time
from whale.costmodel.workload import Workload
from whale.ir.layout import Mesh
from whale.ir.plan import Memory
from whale.ir.schedule import SCHEDULES

FORWARD, BACKWARD = range(2)
_GATHERS = ("all_gather", "reduce_scatter")  # in one pass or the other
_MOST_RETAINED = 0.2  # of a device's memory: beyond this, a caching allocator has had time to reuse its blocks


class Work(NamedTuple):
    compute_s: float = 0.0
    communication_s: float = 0.0

    def plus(self, compute_s: float = 0.0, communication_s: float = 0.0) -> Work:
        return Work(self.compute_s + compute_s, self.communication_s + communication_s)


def _hides(task: Kernels) -> str | None:
    """The `Traffic.beside` that can run during a task."""
    if task.product and (task.flash or task.product.batch > 1):
        return "attention"
    return "products" if task.product or task.grouped else None


class Member:
    """One device's work for each kind of action of a stage."""

    def __init__(self, step: Step, meshes: Mapping[int, Mesh], stage: int, load: Workload, site: Site) -> None:
        self.load, self.site, self._step, self._meshes, self._stage = load, site, step, meshes, stage
        self._times: dict[Task, Time] = {}
        costs = [(variable_cost.price(held, site, meshes, stage), count) for held, count in load.holdings.items()]
        amounts = ([amount * count for amount in vars(cost).values()] for cost, count in costs)
        self.total = variable_cost.VariableCost(*map(sum, zip(*amounts, strict=True)))
        self.updated_bytes = max((cost.updated_bytes for cost, _ in costs), default=0)
        self.travel_s = self._travel_s(load.tasks[step.sizes[0]])
        self.work: dict[str, Work] = {}
        for rows in load.tasks:
            self._add_passes(rows)
        total, rows = self.total, step.sizes[0]
        once_s = site.once_s if stage < step.mesh_count else 0.0
        gather_s = self._unhidden_s(total.hidden_gather_s, self.work[f"forward {rows}"])
        self.work["update"] = Work(total.update_s + once_s, total.exchange_s + gather_s)
        self.work["reduce"] = Work(site.call_s, self._reduce_s(self.work[f"backward {rows}"]))

    def _add_passes(self, rows: int) -> None:
        site, tasks, replayed = self.site, self.load.tasks[rows], self.load.replayed[rows]
        forward = self._pass([(task, count, FORWARD) for task, count in tasks.items()])
        again = [(task, count, FORWARD) for task, count in replayed.items()]
        backward = self._pass([*again, *((task, count, BACKWARD) for task, count in tasks.items())])
        forward, backward = (work.plus(site.call_s, site.relay_s(self._step.meshes)) for work in (forward, backward))
        reduced = sum(held.gradient_bytes * count for held, count in self.load.holdings.items() if held.update)
        late_s = 0.0
        if self._stage == 0:
            late_s = float(exposed_reduction_s(site, self._reduce_s(backward), reduced, backward.compute_s))
        if self._stage in self._step.schedule.deferring:
            put_off_s = min(self._put_off_s(tasks), backward.compute_s)
            backward, self.work[f"weights {rows}"] = backward.plus(-put_off_s), Work(put_off_s + site.call_s)
        self.work[f"forward {rows}"], self.work[f"backward {rows}"] = forward, backward
        self.work[f"last backward {rows}"] = backward.plus(0, late_s)

    def _reduce_s(self, backward: Work) -> float:
        total = self.total
        return total.reduce_s + total.bucket_s + self._unhidden_s(total.hidden_reduce_s, backward)

    def _unhidden_s(self, hidden_s: float, beside: Work) -> float:
        """A stage's buckets travel during one pass, or under interleaving during a round of the next stage's."""
        step = self._step
        passes = min(step.mesh_count, len(step.sizes)) if len(step.meshes) > step.mesh_count else 1
        return max(0.0, hidden_s - passes * beside.compute_s)

    def _time(self, task: Task) -> Time:
        if (time := self._times.get(task)) is None:
            time = self._times[task] = task_time(task, self.site, self._meshes, self._stage, self._step.half)
        return time

    def _pass(self, parts: Sequence[tuple[Task, int, int]]) -> Work:
        """Each part is a task, its count, and which of its passes runs. A stage pays for what it receives."""
        site, is_backward = self.site, any(which == BACKWARD for _, _, which in parts)
        compute_s, communication_s = (self.total.accumulate_s, self.total.scatter_s) if is_backward else (0.0, 0.0)
        hidden_s: dict[str | None, float] = {"products": 0.0, "attention": 0.0, None: self.travel_s[is_backward]}
        beside_s = dict.fromkeys(hidden_s, 0.0)
        for task, count, which in parts:
            seconds = count * self._time(task)[which]
            if isinstance(task, Kernels):
                sent_s = count * dispatch_time(task, site)[which] if task.dispatch else 0.0
                compute_s, communication_s = compute_s + seconds - sent_s, communication_s + sent_s
                beside_s[_hides(task)] += seconds - sent_s
            elif task.kind == "send" and task.source is None:  # the host launches an input's copy, like any kernel
                compute_s += seconds
            elif not (any(self.travel_s) and self._arrives_ahead(task)):
                communication_s += seconds
                hidden_s[task.beside] += count * hidden_time(task, site, self._step.half)[which]
        beside_s[None] = sum(beside_s.values())
        # Compute hides no more than its own length.
        work = Work(compute_s, communication_s + sum(max(0, hidden_s[kind] - beside_s[kind]) for kind in hidden_s))
        if site.waits == 1:
            return work
        host_s = sum(count * host_time(task, site)[which] for task, count, which in parts)
        return work.plus(softly_most(host_s, sum(work)) - sum(work))  # the host may fall behind over the whole pass

    def _put_off_s(self, tasks: Counter[Task]) -> float:
        """The work on the weights' gradients. Whale's executor cannot put off what ZeRO scatters in each pass."""
        if self.site.runtime.traits.tensorflow_transport and self._scatters:
            return 0.0
        seconds = self.total.accumulate_s
        for task, count in tasks.items():
            if not isinstance(task, Traffic) and task.for_weights:
                own_s = self._time(task).backward_s - dispatch_time(task, self.site).backward_s
                seconds += count * task.for_weights * own_s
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

    def _arrives_ahead(self, task: Task) -> bool:
        if not (isinstance(task, Traffic) and task.source):
            return False
        return self.site.receives_ahead(self._meshes[self._stage - task.source], self._step.schedule_name)

    def _travel_s(self, tasks: Counter[Task]) -> list[float]:
        """For each pass, how long what the stage receives ahead is on its way."""
        travel_s = [0.0, 0.0]
        for task in filter(self._arrives_ahead, tasks) if SCHEDULES[self._step.schedule_name].receives_ahead else ():
            time = self._time(task)
            travel_s = [before + tasks[task] * seconds for before, seconds in zip(travel_s, time, strict=True)]
        return travel_s


def memory_of(own: Sequence[Member], kept_bytes: int, is_narrow: bool) -> Memory:
    """`own` has one device's part in each stage that it runs. `is_narrow` is about its gradients."""
    site = own[0].site
    activation_bytes = kept_bytes + max(member.load.passing_bytes for member in own)
    weight_bytes = sum(member.total.weight_bytes for member in own)
    gradient_bytes = sum(
        member.total.gradient_bytes + (0 if is_narrow else member.total.widening_bytes) for member in own
    )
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
