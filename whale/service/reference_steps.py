"""Time whole steps of the reference models, and find what their ops' times leave out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from whale.ir.cluster import Cluster, NodeGroup
from whale.service.machine.calibration import machine
from whale.service.machine.device_timing import rounded
from whale.service.plans import estimate_plan
from whale.service.progress import report
from whale.service.requests import PlanRequest
from whale.service.training.runs import parallelize
from whale.store import measurements

BATCH = {"cpu": 32, "gpu": 512}  # on each device
_MICRO_BATCHES = 8
_LEAST_ROUNDS = 5
_MOST_KERNEL_S = 1e-4
_LIGHT_OP_FACTORS = np.linspace(0.3, 1.3, 21)


class _Trial:
    """One model under one strategy."""

    def __init__(self, build: Callable[[], Any], cluster: Cluster, batch_size: int, strategy: str) -> None:
        from whale.profiler import rates, timing

        self.request = PlanRequest(model=build, cluster=cluster, batch_size=batch_size, strategy=strategy)
        step = partial(parallelize(self.request).train_on_batch, *rates.batch_for(build(), batch_size))
        self.timer, self.rounds_s = partial(timing.seconds_for, step, 0, 0.5), list[float]()


class ReferenceSteps:
    """On the first device, where a plan starts, and on all of its node."""

    def __init__(self, cluster: Cluster) -> None:
        from whale.profiler import rates

        group = cluster.groups[0]
        self._on_cpu, size = group.device.kind == "cpu", BATCH[group.device.kind]
        self._by_count = [
            [_Trial(build, cluster, size * count, f"dp={count}") for build in rates.REFERENCES]
            for count in dict.fromkeys((1, group.devices))
        ]
        strategy = f"dp=1,micro_batch_size={size // _MICRO_BATCHES}"
        self._cut = _Trial(rates.REFERENCES[0], cluster, size, strategy) if self._on_cpu else None

    def time_round(self) -> None:
        report("Timing whole steps")
        for trial in filter(None, [self._cut, *(trial for trials in self._by_count for trial in trials)]):
            trial.rounds_s.append(trial.timer())

    def fit(self, node: NodeGroup) -> None:
        """Store the node with what the steps show. Its ops' times must be stored already."""
        while len(self._by_count[0][0].rounds_s) < _LEAST_ROUNDS:
            self.time_round()
        try:
            if self._cut:
                node = replace(node, light_op_factor=self._light_op_factor(node))
                node = replace(node, kernel_s=_kernel_s(node, self._by_count[0][0], self._cut))
            factors = [rounded(geometric_mean(row)) for row in self._factors(node)]
            node = replace(node, step_factors=(factors[0], factors[-1]))
        finally:  # Ctrl-C must not leave a trial value for later estimates
            measurements.save_calibration(machine(), node)

    def _light_op_factor(self, node: NodeGroup) -> float:
        """The one under which the models' factors agree best. An estimate is linear in it."""
        half, whole = (1 / self._factors(replace(node, light_op_factor=factor)) for factor in (0.5, 1.0))
        spreads = [np.log(whole + 2 * (whole - half) * (factor - 1)).var(axis=1).sum() for factor in _LIGHT_OP_FACTORS]
        return rounded(_LIGHT_OP_FACTORS[np.argmin(spreads)])

    def _factors(self, node: NodeGroup) -> np.ndarray:
        """Of each model, in a row for each count of devices."""
        measurements.save_calibration(machine(), node)
        return np.array([[self._factor(trial) for trial in trials] for trials in self._by_count])

    def _factor(self, trial: _Trial) -> float:
        """How much longer the real step takes than its ops would say."""
        plan, seconds, known_s = estimate_plan(trial.request), median(trial.rounds_s), 0.0
        if self._on_cpu:  # where the update and the communication are timed apart, so the factor leaves them out
            update = plan.timeline[0][-1]
            known_s = update.end_s - update.start_s + plan.estimate.communication_s
        return max(seconds - known_s, seconds / 4) / (plan.estimate.step_time_s - known_s)


def _kernel_s(node: NodeGroup, whole: _Trial, cut: _Trial) -> float:
    """The cost of a kernel at which small micro-batches are as much slower than one whole batch as they really are."""
    slowdown = median(cut_s / whole_s for cut_s, whole_s in zip(cut.rounds_s, whole.rounds_s, strict=True))

    def excess_s(kernel_s: float) -> float:
        measurements.save_calibration(machine(), replace(node, kernel_s=kernel_s))
        whole_s, cut_s = (estimate_plan(trial.request).estimate.step_time_s for trial in (whole, cut))
        return cut_s - whole_s * slowdown

    low_s, high_s = excess_s(0.0), excess_s(_MOST_KERNEL_S)
    return rounded(_MOST_KERNEL_S * min(1, max(0, -low_s) / max(high_s - low_s, 1e-9)))
