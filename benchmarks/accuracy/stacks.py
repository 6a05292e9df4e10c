"""Fit each runtime's and each chip's constants to whole training runs.

A run is lowered once, and then priced again for each trial. Near the best constants its error is close to linear in
their logarithms, which makes a fit that leaves some models or a source out cheap.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmarks.accuracy.constants import IS_MEMORY, NAMES, PRIORS, SPREADS, Constants, shipped, using
from benchmarks.accuracy.fitting import solve_linear
from benchmarks.accuracy.runs import Lowered, Run
from whale.costmodel import simulate
from whale.costmodel.kernels import chip_of
from whale.costmodel.runtimes import RUNTIMES
from whale.costmodel.tasks import Kernels
from whale.ir.schedule import make_schedule

# Their settings or links are unknown, so they count for a quarter of another source.
DOUBTFUL_TIMES = ("sailor", "megatron_2024")
# The steadier a source's times, and the more kinds of run it has, the more it counts. The others count once.
_WEIGHTS = {"dgxc": 5, "megatron_2022": 2.9, "megatron_bridge": 2.5, "vtrain_single": 1.4}
_WEIGHTS |= {"nanotron": 0.8, "fms_fsdp": 0.5}
# So does a release that is much older than the others of its runtime, which stands for the stack as it is today.
_WEIGHTS |= dict.fromkeys((*DOUBTFUL_TIMES, "nemo_2407"), 0.25)
_PULL = (0.12, 0.03)  # a constant one spread from its prior costs as much as 0.7% of error in one source's times
_OF_EXPERTS = ("expert_factor", "dispatch_factor", "routing_s", "expert_launch_s")
_ROUNDS = 3  # of a pipeline's schedule, that a fit follows
_STEP = 0.05
_REACH = 0.7  # how far a logarithm may move before its slopes no longer hold
_MOST_MISSED = 0.0125
_MOST = np.where(["overlap" in name for name in NAMES], np.log(0.95 / PRIORS), np.inf)  # nothing is wholly hidden


def sample(runs: Sequence[Run], most: int) -> dict[Run, float]:
    """All runs that say anything of their memory, and of each kind of the others so many or an eighth, evenly spaced.

    Each comes with how many it stands for.
    """
    kinds = defaultdict(list)
    for run in runs:
        kinds[run if run.peak_bytes or not run.fitted else run.kind].append(run)
    found = {}
    for alike in kinds.values():
        count = min(len(alike), max(most, len(alike) // 8))
        found |= {alike[(2 * at + 1) * len(alike) // (2 * count)]: len(alike) / count for at in range(count)}
    return {run: found[run] for run in runs if run in found}


def _constants(values: np.ndarray) -> dict[str, float]:
    """`values` has each constant's logarithm, less its prior's."""
    return {name: float(f"{value:.4g}") for name, value in zip(NAMES, PRIORS * np.exp(values), strict=True)}


def predict(lowered: Sequence[Lowered], constants: Constants) -> np.ndarray:
    """Each run's step time, its peak memory, and the least part of a device that it leaves free."""
    found = []
    with using(constants):
        for one in lowered:
            step_s, meshes, *_ = simulate.price(one.step, replace(one.cluster, runtime=RUNTIMES[one.run.runtime]))
            free = min(mesh.memory.capacity_bytes - mesh.memory.peak_bytes for mesh in meshes)
            peak = max(mesh.memory.peak_bytes for mesh in meshes)
            found.append((step_s, peak, free / one.cluster.groups[0].device.memory_bytes))
    return np.reshape(found, (-1, 3))


def _can_change(one: Lowered) -> list[bool]:
    """Which constants could change a run's estimate, so that it need not be priced for the others."""
    step, group = one.step, one.cluster.groups[0]
    loads = {id(load): load for by_rank in step.workloads for load in by_rank.values()}
    tasks = {task for load in loads.values() for task in load.tasks[step.sizes[0]]}
    kernels = [task for task in tasks if isinstance(task, Kernels)]
    beside = {task.beside for task in tasks if not isinstance(task, Kernels)}
    formats = {task.narrow for task in kernels} - {None}
    owners = {"any", "network", one.run.runtime, chip_of(group.device), *formats}
    needs = {
        "cast_factor": formats,
        "attention_factor": any(task.flash for task in kernels),
        "batched_factor": any(task.product and task.product.batch > 1 and not task.flash for task in kernels),
        **dict.fromkeys(_OF_EXPERTS, any(task.grouped for task in kernels)),
        **dict.fromkeys(("reduction_factor", "congestion"), group.count > 1),
        "send_factor": len(step.meshes) > 1,
        "product_overlap": "products" in beside,
        "ring_overlap": "attention" in beside,
        "tensor_overlap": step.meshes[0].tp > 1,
    }
    return [owner in owners and bool(needs.get(key, True)) for owner, key in (name.split(".") for name in NAMES)]


def shortened(one: Lowered) -> Lowered:
    """With the middle of its schedule left out, which is quicker to price and within 0.3% in time."""
    step = one.step
    rounds, rest = divmod(len(step.sizes), step.mesh_count)
    if not (skipped := step.mesh_count * max(0, rounds - max(_ROUNDS, rest + 1))):
        return one
    sizes = step.sizes[skipped:]
    schedule = make_schedule(step.schedule_name, step.schedule.sources, step.mesh_count, len(sizes))
    return replace(one, step=replace(step, sizes=sizes, schedule=schedule, skipped=step.skipped + skipped))


class Linearised:
    """The logarithm of every run's predictions, and its slopes, at some constants."""

    def __init__(self, lowered: Sequence[Lowered], counts: Sequence[float], constants: Constants) -> None:
        """`counts` says how many runs each stands for."""
        self.lowered, self.counts = lowered, np.array(counts)
        self.measured = np.log(np.array([(one.run.step_time_s, one.run.peak_bytes) for one in lowered], dtype=float))
        self.move_to(np.log([constants[name] for name in NAMES] / PRIORS))
        self.slopes = np.zeros((len(lowered), len(NAMES)))
        wanted = np.array([_can_change(one) for one in lowered]) & ~np.isnan(self.measured[:, IS_MEMORY.astype(int)])
        for at, column in enumerate(IS_MEMORY.astype(int)):
            rows = np.flatnonzero(wanted[:, at])
            moved = predict([lowered[row] for row in rows], _constants(self.values - _STEP * np.eye(len(NAMES))[at]))
            self.slopes[rows, at] = (self.predicted[rows, column] - np.log(moved[:, column])) / _STEP

    def move_to(self, values: np.ndarray) -> None:
        """Price the runs at other constants, and keep the slopes."""
        self.values = values
        self.predicted = np.log(predict(self.lowered, _constants(values))[:, :2])

    def solve(self, taught: np.ndarray) -> np.ndarray:
        """The best constants for the `taught` runs. A source's times share its weight, and a runtime's peaks one."""
        values = self.values.copy()
        for column, free in enumerate((~IS_MEMORY, IS_MEMORY)):
            rows = np.flatnonzero(taught & ~np.isnan(self.measured[:, column]))
            groups = [self.lowered[row].run.runtime if column else self.lowered[row].run.source for row in rows]
            totals = Counter[str]()
            for group, count in zip(groups, self.counts[rows], strict=True):
                totals[group] += count
            weights = self.counts[rows] * [_WEIGHTS.get(group, 1) / totals[group] for group in groups]
            errors = (self.predicted - self.measured)[rows, column]
            slopes, pull = self.slopes[rows][:, free], _PULL[column] / SPREADS[free]
            values[free] += solve_linear(errors, slopes, weights, pull, values[free], 0.02, relative=not column)
        return np.minimum(values, _MOST)

    def constants(self, taught: np.ndarray) -> dict[str, float]:
        return _constants(self._within_reach(taught))

    def improve(self) -> None:
        self.move_to(self._within_reach(np.ones(len(self.lowered), bool)))

    def _within_reach(self, taught: np.ndarray) -> np.ndarray:
        return self.values + np.clip(self.solve(taught) - self.values, -_REACH, _REACH)


def headroom_for(lowered: Sequence[Lowered], constants: Constants) -> float:
    """The least at which hardly any run that ran out is said to fit. Only `megatron` has such runs."""
    free = predict([one for one in lowered if not one.run.fitted], {**constants, "megatron.headroom": 0.0})[:, 2]
    trials = (trial / 100 for trial in range(3, 91))  # CUDA's context alone takes about 3%
    return next(trial for trial in trials if np.sum(free >= trial) <= _MOST_MISSED * len(free))


def converge(lowered: Sequence[Lowered], counts: Sequence[float], rounds: int) -> Linearised:
    constants = shipped()
    for _ in range(rounds):
        found = Linearised(lowered, counts, constants)
        for _ in range(3):
            found.improve()
        constants = _constants(found.values)
    return found
