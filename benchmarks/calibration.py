"""How far one run corrects the estimates of a site's other runs: python -m benchmarks.calibration FOLDER

FOLDER holds the published measurements, and each of their sources stands for a user's site. The cost model starts from
the numbers that it gets without that source. It is then fitted to one run, as `whale calibrate --log` does, and scored
on the source's other runs. Several runs take that one's place in turn, and their scores are averaged.

Beside that stands what the best single factor for each source leaves, chosen with all of its runs in view.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.accuracy import constants, kept, refit, runs, stacks
from whale.costmodel.runtimes import RUNTIMES, runtime_of
from whale.service.launch.fitting import Measured, Scales, fit_times

TURNS = 8  # runs of a source, evenly spaced, that each are the one
FAR_OFF = 0.1


def error(measured: Sequence[Measured], scales: Scales) -> float:
    return fmean(abs(run.priced(scales).step_s / run.step_s - 1) for run in measured)


def least_error(measured: Sequence[Measured]) -> float:
    """Under the best factor on all estimates. That one makes one of them exact."""
    ratios = np.array([run.priced({}).step_s / run.step_s for run in measured])
    return float(np.abs(ratios / ratios[:, None] - 1).mean(axis=1).min())


def score(lowered: Sequence[runs.Lowered]) -> tuple[float, float, float, float]:
    """The mean error before the fit, after it, after it on the same GPU and stack, and under the best factor."""
    measured = []
    for one in lowered:
        runtime = replace(RUNTIMES[one.run.runtime], selective=runtime_of(one.cluster).selective)
        measured.append(Measured(one.step, replace(one.cluster, runtime=runtime), one.run.step_time_s))
    turns, after, alike = min(TURNS, len(measured)), [], []
    for at in ((2 * turn + 1) * len(measured) // (2 * turns) for turn in range(turns)):
        scales = fit_times([measured[at]])
        errors = {other: error([run], scales) for other, run in enumerate(measured) if other != at}
        after.append(fmean(errors.values()))
        alike += [value for other, value in errors.items() if _site(lowered[other]) == _site(lowered[at])]
    return error(measured, {}), fmean(after), fmean(alike or after), least_error(measured)


def _site(one: runs.Lowered) -> tuple[str, str]:
    return one.run.row["gpu"], one.run.runtime


def report(lowered: Sequence[runs.Lowered]) -> None:
    by_source = defaultdict(list)
    for one in lowered:
        by_source[one.run.source].append(one)
    print("| Source | Runs | Before | After | After, same GPU and stack | Best single factor |")
    print("| --- | --: | --: | --: | --: | --: |")
    groups = defaultdict(list)
    for source, without in refit.held_out("sources").items():
        if len(by_source[source]) > 1:
            with constants.using(without):
                errors = score(by_source[source])
            print(f"| {source} | {len(by_source[source])} | {' | '.join(f'{one:.1%}' for one in errors)} |", flush=True)
            groups["off by over" if errors[0] > FAR_OFF else "within"].append(errors)
    for name, found in sorted(groups.items()):
        means = " | ".join(f"{fmean(column):.1%}" for column in zip(*found, strict=True))
        print(f"| The {len(found)} sources that were {name} {FAR_OFF:.0%} | | {means} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published measurements")
    kept.add_option(parser)
    given = parser.parse_args()
    chosen = [run for run in refit.chosen_runs(given.folder) if run.step_time_s]
    report([stacks.shortened(one) for one in kept.lower_all(chosen, given.keep)])


if __name__ == "__main__":
    main()
