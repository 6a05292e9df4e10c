"""The training loop."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from whale.errors import InputError
from whale.executor.checkpoints import Checkpoints
from whale.executor.devices import device_names
from whale.executor.network import Network, host_of
from whale.executor.step import Timeline
from whale.executor.trainer import Trainer
from whale.ir.binding import bind
from whale.ir.graph import Graph
from whale.ir.plan import Event, Plan
from whale.ir.program import Assignment
from whale.ir.results import DeviceReport, Run, StepReport
from whale.ir.structure import Structure
from whale.profiler.batches import Batches, tensors_of


def devices_for(plan: Plan) -> dict[int, str]:
    return device_names(plan.cluster, [device for stage in plan.stages for device in stage.devices], Network.current)


def make_trainer(model: keras.Model, plan: Plan) -> Trainer:
    def bound(graph: Graph) -> tuple[Structure, Assignment]:
        structure = Structure(graph.with_local_statistics() if plan.local_batch_norm else graph)
        return structure, bind(plan, structure)

    return Trainer(model, bound, devices_for(plan), xla=plan.runtime == "xla")


def stream(batches: Batches, steps: int | None, epochs: int | None) -> tuple[Iterator[Any], int | None]:
    """Return the batches to train on, and their number if it is known. `steps` runs on through as many epochs."""
    if steps is None and batches.is_endless:
        raise InputError("The dataset repeats for ever, so it has no epochs. Pass --steps.")
    count = steps or (batches.count and batches.count * (epochs or 1))

    def epoch(number: int) -> Iterator[Any]:
        found = batches.epoch()
        if (first := next(found, None)) is None:
            raise InputError(f"The dataset is empty in epoch {number + 1}. Return one that can be read again.")
        return itertools.chain([first], found)

    numbers: Iterable[int] = itertools.count() if steps else range(epochs or 1)
    return itertools.islice(itertools.chain.from_iterable(map(epoch, numbers)), steps), count


@dataclass(frozen=True)
class Loop:
    """`count` is the number of the last step, if it is known."""

    trainer: Trainer
    plan: Plan
    count: int | None
    progress: Callable[[str], None]
    on_step: Callable[[StepReport], None] | None = None
    checkpoints: Checkpoints | None = None
    traces: bool = False

    def run(self, batches: Iterable[Any]) -> Run:
        first_step = self.checkpoints.first_step if self.checkpoints else 0
        reports: list[StepReport] = []
        timeline: Timeline = []
        for number, batch in enumerate(batches, first_step + 1):
            timeline.clear()
            reports.append(self._step(number, batch, timeline if self.traces else None))
            if self.checkpoints:
                self.checkpoints.after_step(self.trainer, number, batch)
        times = [report.seconds for report in reports if report.is_warm] or [report.seconds for report in reports]
        losses, step_s = tuple(report.loss for report in reports), statistics.median(times) if times else None
        return Run(self.plan, losses, step_s, self._devices(), first_step, self._by_stage(timeline))

    def _step(self, number: int, batch: Any, timeline: Timeline | None) -> StepReport:
        is_warm = self.trainer.is_compiled(batch)
        if not is_warm:
            self.progress("Rewriting the graph for the plan")
            self.trainer.step_for(batch)
        started = time.perf_counter()
        loss = self.trainer.train(batch, timeline)
        seconds, samples = time.perf_counter() - started, int(tensors_of(batch)[0].shape[0])
        report = StepReport(number, self.count, loss, seconds, samples, is_warm)
        if self.on_step:
            self.on_step(report)
        self.progress(f"Step {number}{f' of {self.count}' if self.count else ''}: loss {loss:.4f}")
        return report

    def _devices(self) -> tuple[DeviceReport, ...]:
        (weights, state), names = self.trainer.held_bytes(), self.trainer.devices
        first_stages: dict[int, int] = {}
        for number, stage in enumerate(self.plan.stages):
            first_stages |= {device: first_stages.get(device, number) for device in stage.devices}
        return tuple(
            DeviceReport(device, names[device], number, weights[names[device]], state[names[device]])
            for device, number in first_stages.items()
        )

    def _by_stage(self, timeline: Timeline) -> tuple[tuple[Event, ...], ...]:
        """A stage's events are those that the host of its first device saw."""
        if not timeline:
            return ()
        origin_s = min(event.start_s for _, event in timeline)
        own = [(stage, *event[:2], event.start_s - origin_s, event.end_s - origin_s) for stage, event in timeline]
        found = self.trainer.network.gather("trace", own)
        hosts = [host_of(self.trainer.devices[stage.devices[0]]) or 0 for stage in self.plan.stages]
        return tuple(tuple(Event(*row[1:]) for row in found[host] if row[0] == n) for n, host in enumerate(hosts))
