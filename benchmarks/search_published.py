"""Set the search against the layouts that people published, each on its own model, cluster and batch.

python -m benchmarks.search_published FOLDER [--every N] [--model NAME]

FOLDER has modern_runs.csv. Both sides are predictions. The plan must never be slower than a published layout that
leaves the memory margin and that its stack can express; the status is 1 if one is. A plan that is over 25% faster is
listed, since the search may have found a hole in the cost model.
"""

import argparse
import json
import sys
from pathlib import Path

import whale
from benchmarks.accuracy.modern_runs import read_runs
from benchmarks.accuracy.runs import own_database, profile_for
from whale.costmodel.confidence import memory_margin

SUSPICIOUS = 1.25
LONGEST_S = 600  # of one search


def settings(folder, model):
    """The runs of each model, cluster, batch, runtime and precision, which one search serves."""
    found = {}
    for run in read_runs(folder):
        request = {key: value for key, value in run.arguments().items() if key != "strategy"}
        if model in (None, run.model):
            found.setdefault((run.profile_key, json.dumps(request)), []).append(run)
    return list(found.items())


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
    arguments, verdicts = parser.parse_args(), []
    print("| Model | Cluster | Published | Measured | Predicted | Chosen | Predicted | Verdict |\n|" + " --- |" * 8)
    with own_database():
        for (key, request), runs in settings(arguments.folder, arguments.model)[:: arguments.every]:
            profile, options = profile_for(key), json.loads(request)
            plan = whale.plan(profile, time_limit=LONGEST_S, **options)
            for run in runs:
                published = whale.estimate(profile, **run.arguments())
                verdicts.append(verdict(plan, published))
                theirs = [published.strategy, f"{run.step_time_s:.3g} s", f"{published.estimate.step_time_s:.3g} s"]
                ours = [plan.strategy, f"{plan.estimate.step_time_s:.3g} s", verdicts[-1]]
                print(
                    "|", " | ".join([run.model, f"{run.row['gpus']} {run.row['gpu']}", *theirs, *ours]), "|", flush=True
                )
    print(", ".join(f"{verdicts.count(name)} {name}" for name in dict.fromkeys(verdicts)))
    return int("SLOWER" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
