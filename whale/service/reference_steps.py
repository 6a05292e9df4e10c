"""Time whole steps of the reference models, and find what their ops' times leave out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from statistics import geometric_mean, median
from typing import Any

from whale.costmodel.simulate import Priced, Step, price
from whale.ir.cluster import Cluster, NodeGroup
from whale.ir.program import Program
from whale.service.machine.device_timing import rounded
from whale.service.plans import lowered
from whale.service.progress import report
from whale.service.requests import PlanRequest
from whale.service.training.runs import parallelize

BATCH = {"cpu": 32, "gpu": 512}  # on each device
_MICRO_BATCHES = 8
_LEAST_ROUNDS = 5
_MOST_KERNEL_S = 1e-4


class _Trial:
    """One model under one strategy."""

    def __init__(self, build: Callable[[], Any], cluster: Cluster, batch_size: int, strategy: str) -> None:
        from whale.profiler import rates, timing

        self.request = PlanRequest(model=build, cluster=cluster, batch_size=batch_size, strategy=strategy)
        step = partial(parallelize(self.request).train_on_batch, *rates.batch_for(build(), batch_size))
        self.timer, self.rounds_s = partial(timing.seconds_for, step, 0, 0.5), list[float]()

    @cached_property
    def _lowered(self) -> tuple[Program, Step, Cluster]:
        return lowered(self.request)

    def priced(self, node: NodeGroup) -> Priced:
        _, step, cluster = self._lowered
        first, *others = cluster.groups
        return price(step, replace(cluster, groups=(first.with_steps_of(node), *others)))

    def factor(self, node: NodeGroup) -> float:
        """How much longer the real step takes than its ops would say."""
        priced, seconds, known_s = self.priced(node), median(self.rounds_s), 0.0
        if node.device.kind == "cpu":  # its update and its communication are timed apart, so the factor leaves them out
            update_start_s, update_end_s = priced.spans[-1]
            known_s = update_end_s - update_start_s + priced.meshes[0].communication_s
        return max(seconds - known_s, seconds / 4) / (priced.step_s - known_s)


class ReferenceSteps:
    """On the first device, where a plan starts, and on all of its node."""

    def __init__(self, cluster: Cluster) -> None:
        from whale.profiler import rates

        group = cluster.groups[0]
        size = BATCH[group.device.kind]
        self._by_count = [
            [_Trial(build, cluster, size * count, f"dp={count}") for build in rates.REFERENCES]
            for count in dict.fromkeys((1, group.devices))
        ]
        strategy = f"dp=1,micro_batch_size={size // _MICRO_BATCHES}"
        self._cut = _Trial(rates.REFERENCES[0], cluster, size, strategy) if group.device.kind == "cpu" else None

    def time_round(self) -> None:
        report("Timing whole steps")
        for trial in filter(None, [self._cut, *(trial for trials in self._by_count for trial in trials)]):
            trial.rounds_s.append(trial.timer())

    def fit(self, node: NodeGroup) -> NodeGroup:
        """The node with what the steps show. Its rates and its ops' times must be stored already."""
        while len(self._by_count[0][0].rounds_s) < _LEAST_ROUNDS:
            self.time_round()
        if self._cut:
            node = replace(node, kernel_s=_kernel_s(node, self._by_count[0][0], self._cut))
        factors = [rounded(geometric_mean(trial.factor(node) for trial in trials)) for trials in self._by_count]
        return replace(node, step_factors=(factors[0], factors[-1]))


def _kernel_s(node: NodeGroup, whole: _Trial, cut: _Trial) -> float:
    """The cost of a kernel at which small micro-batches are as much slower than one whole batch as they really are."""
    slowdown = median(cut_s / whole_s for cut_s, whole_s in zip(cut.rounds_s, whole.rounds_s, strict=True))

    def excess_s(kernel_s: float) -> float:
        whole_s, cut_s = (trial.priced(replace(node, kernel_s=kernel_s)).step_s for trial in (whole, cut))
        return cut_s - whole_s * slowdown

    low_s, high_s = excess_s(0.0), excess_s(_MOST_KERNEL_S)
    return rounded(_MOST_KERNEL_S * min(1, max(0, -low_s) / max(high_s - low_s, 1e-9)))
