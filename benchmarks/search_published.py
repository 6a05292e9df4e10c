"""Set the search against the layouts that people published, each on its own model, cluster and batch.

python -m benchmarks.search_published FOLDER [--every N] [--model NAME] [--profiles FOLDER]

FOLDER has modern_runs.csv. Both sides are predictions. The plan must never be slower than a published layout that
leaves the memory margin and that its stack can express; the status is 1 if one is. A plan that is over 25% faster is
listed, since the search may have found a hole in the cost model. With --profiles, each model is traced only once and
kept there. Empty that folder when the profiler changes.
"""

import argparse
import json
import sys
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from unittest import mock

import whale
from benchmarks.accuracy.modern_runs import read_runs
from benchmarks.accuracy.runs import own_database, profile_for
from whale.costmodel.confidence import memory_margin
from whale.ir import records
from whale.ir.profile import Profile

SUSPICIOUS = 1.25


def settings(folder, model):
    """The runs of each model, cluster, batch, runtime and precision, which one search serves."""
    found = {}
    for run in read_runs(folder):
        request = {key: value for key, value in run.arguments().items() if key != "strategy"}
        if model in (None, run.model):
            found.setdefault((run.profile_key, json.dumps(request)), []).append(run)
    return sorted(found.items(), key=lambda item: item[0][0])


@lru_cache(maxsize=1)
def stored_profile(key, folder):
    path = folder and folder / f"{records.digest(key)}.json"
    if path and path.exists():
        return Profile.from_dict(json.loads(path.read_text()))
    profile = profile_for(key)
    if path:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(profile.to_dict()))
    return profile


@contextmanager
def only_the_search():
    """Without baselines, runners-up and notes. Each of those could only lead to a faster plan.

    Plain functions stand in for them, since a mock would keep each call's arguments, and so all tables of all searches.
    """
    with (
        own_database(),
        mock.patch("whale.planner.planning._RUNNERS_UP", 0),
        mock.patch("whale.planner.problem.Problem.uniform_hybrid", lambda *_: None),
        mock.patch("whale.planner.planning.Planner._left_out", lambda *_: []),
        mock.patch("whale.planner.report.room.notes", lambda *_: []),
    ):
        yield


def verdict(plan, published):
    memory, speed_up = published.fullest, published.estimate.step_time_s / plan.estimate.step_time_s
    if memory.peak_bytes > (1 - memory_margin(published.cluster)) * memory.capacity_bytes:
        return "too full"
    if published.estimate.narrow_gradients:
        return "needs bfloat16 gradients"
    if published.outside:
        return "outside"
    return "SLOWER" if speed_up < 1 - 1e-6 else "over 25% faster" if speed_up > SUSPICIOUS else "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every N-th setting")
    parser.add_argument("--model")
    parser.add_argument("--profiles", type=Path, metavar="FOLDER")
    arguments, verdicts = parser.parse_args(), []
    print(
        "| Model | Cluster | Published | Measured | Predicted | Chosen | Predicted | Gap | Verdict |\n|" + " --- |" * 9
    )
    with only_the_search():
        for (key, request), runs in settings(arguments.folder, arguments.model)[:: arguments.every]:
            profile, options = stored_profile(key, arguments.profiles), json.loads(request)
            plan = whale.plan(profile, **options)
            for run in runs:
                published = whale.estimate(profile, **run.arguments())
                verdicts.append(verdict(plan, published))
                theirs = [published.strategy, f"{run.step_time_s:.3g} s", f"{published.estimate.step_time_s:.4g} s"]
                ours = [plan.strategy, f"{plan.estimate.step_time_s:.4g} s", f"{plan.search.gap:.1%}", verdicts[-1]]
                print(
                    "|", " | ".join([run.model, f"{run.row['gpus']} {run.row['gpu']}", *theirs, *ours]), "|", flush=True
                )
    print(
        ", ".join(f"{verdicts.count(name)} {name}" for name in dict.fromkeys(verdicts)),
        f"({time.process_time():.0f} s)",
    )
    return int("SLOWER" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
