"""Score estimates against the published runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.accuracy.chart import Points
from benchmarks.accuracy.runs import Run
from whale.ir.plan import Estimate

TIE = 1e-6  # predictions this close, as a part of each other, are equal

Results = Sequence[tuple[Run, Estimate]]


class Score(NamedTuple):
    what: str
    count: int
    value: float
    bias: float | None = None

    def __str__(self) -> str:
        bias = "" if self.bias is None else f"{self.bias:+.1%}"
        return f"{self.what:<66}{self.count:>6}{self.value:>8.1%}{bias:>8}"


def times(results: Results) -> Points:
    found = defaultdict(list)
    for run, estimate in results:
        if run.step_time_s:
            found[run.source].append((estimate.step_time_s, run.step_time_s))
    return found


def peaks_gib(results: Results) -> Points:
    found = defaultdict(list)
    for run, estimate in results:
        if run.peak_bytes:
            found[run.source].append((estimate.peak_memory_bytes / 2**30, run.peak_bytes / 2**30))
    return found


def error(what: str, pairs: Sequence[Sequence[float]]) -> Score:
    errors = [predicted / measured - 1 for predicted, measured in pairs]
    return Score(what, len(errors), fmean(map(abs, errors)), fmean(errors))


def regrets(results: Results) -> list[float]:
    """For each vTrain sweep, how much slower than the best the first-ranked plan really is. A tie takes its slowest."""
    sweeps = defaultdict(list)
    for run, estimate in results:
        if run.source.startswith("vtrain"):
            sweeps[run.row["group"], run.row["variant"]].append((estimate.step_time_s, run.step_time_s))
    found = []
    for pairs in sweeps.values():
        first = min(predicted for predicted, _ in pairs)
        chosen = max(measured for predicted, measured in pairs if predicted <= first * (1 + TIE))
        found.append(chosen / min(measured for _, measured in pairs) - 1)
    return found


def scores(results: Results) -> Iterator[Score]:
    groups = dict(sorted(times(results).items()))
    for name, family in (("TensorFlow BERT", "bert"), ("TensorFlow CNN", "cnn")):
        groups[name] = [
            (estimate.step_time_s, run.step_time_s) for run, estimate in results if run.row["family"] == family
        ]
    for name, has_experts in (("dense models", False), ("mixtures of experts", True)):
        own = [result for result in results if result[0].has_experts == has_experts]
        groups[name] = [pair for pairs in times(own).values() for pair in pairs]
    yield from (error(f"Step time, {name}", pairs) for name, pairs in groups.items() if pairs)
    if found := regrets(results):
        yield Score("Regret over the vTrain sweeps", len(found), fmean(found))
    if peaks := peaks_gib(results):
        yield error("Peak memory", [pair for pairs in peaks.values() for pair in pairs])
        yield from (error(f"Peak memory, {source}", pairs) for source, pairs in sorted(peaks.items()))
    wrong = [(run, estimate.fits != run.fitted) for run, estimate in results]
    yield Score("Wrong about fitting or running out", len(wrong), fmean(is_wrong for _, is_wrong in wrong))
    for source in sorted({run.source for run, is_wrong in wrong if is_wrong}):
        own = [is_wrong for run, is_wrong in wrong if run.source == source]
        yield Score(f"Wrong about fitting or running out, {source}", len(own), fmean(own))
    if ran_out := [is_wrong for run, is_wrong in wrong if not run.fitted]:
        yield Score('"Fits" for a run that ran out', len(ran_out), fmean(ran_out))
    yield from _ranges(results)


def unseen(points: Points) -> Iterator[Score]:
    """The step times of sources that the fit left out."""
    found = [error(f"Source left out, step time, {source}", pairs) for source, pairs in sorted(points.items())]
    yield from found
    yield Score("Source left out, step time, mean over the sources", len(found), fmean(one.value for one in found))
    yield error("Source left out, step time, all runs", [pair for pairs in points.values() for pair in pairs])


def _ranges(results: Results) -> Iterator[Score]:
    """How often the error range holds, and how far above the estimate it ends."""
    for what, real, predicted, ends in (
        ("step time", "step_time_s", "step_time_s", "step_time_range_s"),
        ("peak memory", "peak_bytes", "peak_memory_bytes", "peak_memory_range_bytes"),
    ):
        known = [(run, getattr(run, real), estimate) for run, estimate in results if getattr(run, real)]
        if known:
            inside = [getattr(found, ends)[0] <= value <= getattr(found, ends)[1] for _, value, found in known]
            yield Score(f"Inside the error range, {what}", len(inside), fmean(inside))
            widths = [getattr(found, ends)[1] / getattr(found, predicted) - 1 for _, _, found in known]
            yield Score(f"Mean width of that range to either side, {what}", len(widths), fmean(widths))
