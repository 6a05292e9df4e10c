"""How far one run corrects the estimates of a site's other runs: python -m benchmarks.calibration FOLDER

FOLDER holds the published measurements, and each of their sources stands for a user's site. The cost model starts from
the numbers that it gets without that source. It is then fitted to one run, as `whale calibrate --log` does, and scored
on the source's other runs. Several runs take that one's place in turn, and their scores are averaged.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import constants, kept, refit, runs, stacks
from whale.costmodel.runtimes import RUNTIMES, runtime_of
from whale.service.launch.fitting import Measured, Scales, fit_times

TURNS = 8  # runs of a source, evenly spaced, that each are the one
FAR_OFF = 0.1


def error(measured: Sequence[Measured], scales: Scales) -> float:
    return fmean(abs(run.priced(scales).step_s / run.step_s - 1) for run in measured)


def score(lowered: Sequence[runs.Lowered]) -> tuple[float, float, float]:
    """The mean error before the fit, after it, and after it on the runs that share the fitted one's GPU and stack."""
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
    return error(measured, {}), fmean(after), fmean(alike or after)


def _site(one: runs.Lowered) -> tuple[str, str]:
    return one.run.row["gpu"], one.run.runtime


def report(lowered: Sequence[runs.Lowered]) -> None:
    by_source = defaultdict(list)
    for one in lowered:
        by_source[one.run.source].append(one)
    print("| Source | Runs | Before | After | After, same GPU and stack |\n| --- | --: | --: | --: | --: |")
    far_off = []
    for source, without in refit.held_out("sources").items():
        if len(by_source[source]) > 1:
            with constants.using(without):
                errors = score(by_source[source])
            print(f"| {source} | {len(by_source[source])} | {' | '.join(f'{one:.1%}' for one in errors)} |", flush=True)
            far_off += [errors] if errors[0] > FAR_OFF else []
    means = " | ".join(f"{fmean(column):.1%}" for column in zip(*far_off, strict=True))
    print(f"| The {len(far_off)} sources that were off by over {FAR_OFF:.0%} | | {means} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published measurements")
    kept.add_option(parser)
    given = parser.parse_args()
    chosen = [run for run in refit.chosen_runs(given.folder) if run.step_time_s]
    report([stacks.shortened(one) for one in kept.lower_all(chosen, given.keep)])


if __name__ == "__main__":
    main()
