"""Derive the error ranges and the memory margin from sources that the fit left out, as a user's cluster is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np

from benchmarks.accuracy.constants import Constants
from benchmarks.accuracy.runs import Lowered
from benchmarks.accuracy.stacks import predict
from whale.costmodel.confidence import case_of

HOLDING = 0.9  # the part of the runs that a range is to hold


def errors(lowered: Sequence[Lowered], counts: Sequence[float], without: Mapping[str, Constants]) -> dict:
    """For each runtime, and for its models with experts: the errors that nine runs in ten stay within."""
    found: dict = defaultdict(lambda: defaultdict(list))
    for source, constants in without.items():
        own = [at for at, one in enumerate(lowered) if one.run.source == source]
        for at, (step_s, peak_bytes, _) in zip(own, predict([lowered[at] for at in own], constants), strict=True):
            run = lowered[at].run
            if run.step_time_s:
                error = abs(np.log(step_s / run.step_time_s))
                found["time"][case_of(run.runtime, run.has_experts)].append((error, source, counts[at]))
            if run.peak_bytes:
                excess = np.log(run.peak_bytes / peak_bytes)
                found["memory"][run.runtime].append((abs(excess), source, counts[at]))
                found["excess"][run.runtime].append((excess, source, counts[at]))
    return {what: {case: _decile(rows) for case, rows in sorted(found[what].items())} for what in sorted(found)}


def _decile(rows: Sequence[tuple[float, str, float]]) -> float:
    """Each source counts alike. The logarithm becomes a part, rounded up to a hundredth."""
    totals: dict[str, float] = defaultdict(float)
    for _, source, count in rows:
        totals[source] += count
    ordered = sorted(rows)
    shares = np.cumsum([count / totals[source] / len(totals) for _, source, count in ordered])
    return max(0, ceil(100 * np.expm1(ordered[np.searchsorted(shares, HOLDING)][0]))) / 100
