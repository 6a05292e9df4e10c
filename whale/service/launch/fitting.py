"""Fit a runtime's numbers to a few measured runs.

One run cannot tell slow kernels from a slow network, so the fit is a ridge regression around the stack's own numbers,
in logarithms. A factor that all parts share takes most of an error. Each part's own factor takes more of it the larger
that part is in the runs, and the more it is known to vary between sites. Runs that differ then pull the parts apart.
A small error may be the run's own, so a part of it is left. A large one shows an unusual site, and widens the prior.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from math import exp
from typing import Any

import numpy as np

from whale.costmodel.runtimes import runtime_of
from whale.costmodel.simulate import Priced, Step, price
from whale.ir.cluster import Cluster
from whale.ir.runtime import Runtime

# How far each part's time varies between the sources of the published runs, as the standard deviation of its logarithm.
_SPREADS = {"product": 0.05, "attention": 0.25, "traffic": 0.1, "collective": 0.25, "network": 0.3, "host": 0.3}
_SHARED_SPREAD = 0.1
# Of one run's error, against its site's. The published runs have twice this, but a log should come out much as it was.
_NOISE = 0.04
_SETTLED = 0.02  # a round that changes no prediction by more is the last
_NUDGE = 0.05
_ROUNDS = 6
_LEAST_FACTOR, _MOST_FACTOR = 0.01, 100.0  # that a runtime may have

Scales = Mapping[str, float]  # the logarithm of each part's factor


@dataclass(frozen=True, eq=False)
class Measured:
    """A run, lowered on its cluster and its stack's runtime."""

    step: Step
    cluster: Cluster
    step_s: float
    peak_bytes: Mapping[int | None, float] = field(default_factory=dict)  # by mesh. None stands for the fullest
    narrow_gradients: bool = False

    def priced(self, scales: Scales) -> Priced:
        return price(self.step, replace(self.cluster, runtime=scaled(runtime_of(self.cluster), scales)))

    def peaks(self, fragmentation: float) -> list[int]:
        """The predictions for `peak_bytes`. The gradients are as wide as the log says, whether or not they fit."""
        runtime = replace(runtime_of(self.cluster), fragmentation=fragmentation, narrows_gradients=False)
        if self.narrow_gradients:
            runtime = replace(runtime, bfloat16_gradient_copies=0.5)
        peaks = [mesh.memory.peak_bytes for mesh in price(self.step, replace(self.cluster, runtime=runtime)).meshes]
        return [max(peaks) if mesh is None else peaks[mesh] for mesh in self.peak_bytes]


def scaled(runtime: Runtime, scales: Scales) -> Runtime:
    logs = {f"{part}_factor": scales.get(part, 0.0) for part in _SPREADS if part != "host"}
    logs["attention_factor"] -= logs["product_factor"]  # which applies to attention too
    logs |= {found.name: scales.get("host", 0.0) for found in fields(runtime) if found.name.endswith("_s")}
    changed: dict[str, Any] = {}
    for name, logarithm in logs.items():
        least = _LEAST_FACTOR if name.endswith("_factor") else 0.0
        changed[name] = min(max(getattr(runtime, name) * exp(logarithm), least), _MOST_FACTOR)
    return replace(runtime, **changed)


def fit_times(runs: Sequence[Measured]) -> Scales:
    """Gauss-Newton: each round solves the regression for the slopes at the last round's numbers."""
    from sklearn.linear_model import Ridge  # which takes a second that planning need not wait

    # From the regression's weights, which all have the same prior, to each part's logarithm.
    mixing = np.column_stack([np.full(len(_SPREADS), _SHARED_SPREAD), np.diag(list(_SPREADS.values()))])
    measured, logs = np.log([run.step_s for run in runs]), np.zeros(len(_SPREADS))

    def predicted(at: np.ndarray) -> np.ndarray:
        return np.log([run.priced(dict(zip(_SPREADS, at.tolist(), strict=True))).step_s for run in runs])

    for _ in range(_ROUNDS):
        now = predicted(logs)
        slopes = np.column_stack([(predicted(logs + nudge) - now) / _NUDGE for nudge in _NUDGE * np.eye(len(logs))])
        features, errors = slopes @ mixing, measured - now + slopes @ logs
        widening = max(1.0, float(np.sum(errors**2 - _NOISE**2) / np.sum(features**2)))
        ridge = Ridge(alpha=_NOISE**2 / widening, fit_intercept=False).fit(features, errors)
        change = np.clip(mixing @ ridge.coef_ - logs, -1, 1)
        logs = logs + change
        if np.abs(slopes @ change).max() < _SETTLED:
            break
    return dict(zip(_SPREADS, logs.tolist(), strict=True))


def fit_fragmentation(runs: Sequence[Measured]) -> float:
    """What the allocator holds beyond the live tensors. A peak is linear in it, and each peak's error is relative."""
    from sklearn.linear_model import LinearRegression

    measured = np.array([size for run in runs for size in run.peak_bytes.values()])
    none, double = (np.array([p for run in runs for p in run.peaks(part)]) for part in (0.0, 1.0))
    line = LinearRegression(fit_intercept=False).fit(((double - none) / measured)[:, None], 1 - none / measured)
    return float(np.clip(line.coef_[0], 0, 1))
