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
_LEAST = {"time": 0.2, "memory": 0.1, "excess": 0.0}  # assumed: one or two sources cannot vouch for less


def errors(lowered: Sequence[Lowered], counts: Sequence[float], without: Mapping[str, Constants]) -> dict:
    """For each runtime, and for its models with experts: the errors that nine runs in ten stay within.

    "excess" is how far what the allocator held is above the estimate.
    """
    found: dict = defaultdict(lambda: defaultdict(list))
    for source, constants in without.items():
        own = [at for at, one in enumerate(lowered) if one.run.source == source]
        for at, (step_s, peak_bytes, _) in zip(own, predict([lowered[at] for at in own], constants), strict=True):
            run = lowered[at].run
            if run.step_time_s:
                error = abs(np.log(step_s / run.step_time_s))
                found["time"][case_of(run.runtime, run.has_experts)].append((error, source, counts[at]))
            if run.peak_bytes:
                found["memory"][run.runtime].append((abs(np.log(run.peak_bytes / peak_bytes)), source, counts[at]))
                held_bytes = float(run.row.get("peak_reserved_gib") or 0) * 2**30 or run.peak_bytes
                found["excess"][run.runtime].append((np.log(held_bytes / peak_bytes), source, counts[at]))
    return {
        what: {case: max(least, _decile(rows)) for case, rows in sorted(found[what].items())}
        for what, least in _LEAST.items()
    }


def _decile(rows: Sequence[tuple[float, str, float]]) -> float:
    """Each source counts alike. The logarithm becomes a part, rounded up to a hundredth."""
    totals: dict[str, float] = defaultdict(float)
    for _, source, count in rows:
        totals[source] += count
    ordered = sorted(rows)
    shares = np.cumsum([count / totals[source] / len(totals) for _, source, count in ordered])
    return ceil(100 * np.expm1(ordered[np.searchsorted(shares, HOLDING)][0])) / 100
