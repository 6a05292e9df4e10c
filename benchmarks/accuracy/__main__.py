"""Score the cost model on models and sources that its fit left out: python -m benchmarks.accuracy FOLDER

Targets for today's stacks: 95% of the runs priced, 10% in step time (15% with experts), 6% in peak memory, 95% said to
fit, and 85% inside their range. For the older runs: 10% in step time (3.5% for megatron_2022, 7% for vtrain_single), 8%
in peak memory, 3% in regret, 3% wrong about fitting, and 2% "fits" among runs that ran out. For this machine: 15% in
time, 10% in memory.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import whale
from benchmarks.accuracy import chart, constants, kept, kernels, links, modern_runs, runs, scores, stacks, topologies
from benchmarks.accuracy.refit import held_out

PARTS = ("modern", "runs", "topologies", "kernels", "links", "local")


def estimate_all(chosen: Sequence[runs.Run], keep: Path | None) -> tuple[scores.Results, chart.Points]:
    """Each run goes through `whale.estimate`, with the constants that were fitted without any run of its model.

    Its step time is then priced again with those that were fitted without its source.
    """
    models, sources, results, unseen = held_out("models"), held_out("sources"), [], {}
    with runs.own_database():
        for run in runs.counted(chosen, "Estimating"):
            try:
                # What the fit never had is left out of the shipped constants too.
                with constants.using(models.get(run.model, {})):
                    plan, lowered = kept.estimate(run, keep)
            except whale.InputError as error:
                print(f"\nA run of {run.model} from {run.source} is not priced: {error}")
                continue
            results.append((run, plan.estimate))
            if run.step_time_s:
                step_s = stacks.predict([lowered], sources.get(run.source, {}))[0, 0]
                unseen.setdefault(run.source, []).append((step_s, run.step_time_s))
    return results, unseen


def score_runs(folder: Path, parts: Sequence[str], sources: list[str] | None, picture: Path, keep: Path | None) -> None:
    everything = []
    for part, read in (("modern", modern_runs.read_runs), ("runs", runs.read_runs)):
        chosen = [run for run in read(folder) if not sources or run.source in sources] if part in parts else []
        if chosen:
            results, unseen = estimate_all(chosen, keep)
            lines = [scores.Score("Priced", len(chosen), len(results) / len(chosen)), *scores.scores(results)]
            print(f"\n{'':<66}{'Count':>6}{'Figure':>8}{'Bias':>8}", *lines, *scores.unseen(unseen), sep="\n")
            everything += results
    if not everything:
        raise SystemExit(f"No run in {folder} is from {', '.join(sources or ['any source'])}.")
    panels = {"Step time, s": scores.times(everything), "Peak memory, GiB": scores.peaks_gib(everything)}
    chart.draw(picture, {title: points for title, points in panels.items() if points})
    print(f"Drew {picture}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="the published measurements; two parts need none")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sources", nargs="+", help="of the training runs; by default all")
    parser.add_argument("--chart", type=Path, default=Path("accuracy.svg"))
    kept.add_option(parser)
    given = parser.parse_args()
    if given.folder is None and not {"local", "topologies"}.issuperset(given.only):
        parser.error("name the folder of published measurements, or pass --only local topologies")
    if "runs" in given.only or "modern" in given.only:
        score_runs(given.folder, given.only, given.sources, given.chart, given.keep)
    for name, predicted_s, measured_s in topologies.estimates() if "topologies" in given.only else ():
        print(f"{name}: {predicted_s:.2f} s, and {measured_s:.2f} s measured")
    for name, count, plain, corrected in kernels.score_kernels(given.folder) if "kernels" in given.only else ():
        print(f"{name}: {count} products err by {corrected:.1%}, and by {plain:.1%} without the regressor")
    for kind, count, every, large in links.score_links(given.folder) if "links" in given.only else ():
        print(f"{kind}: {count} collectives err by {every:.1%}, and by {large:.1%} from 16 MiB")
    if "local" in given.only:
        from benchmarks.accuracy import local

        found = local.run()
        print(scores.error("This machine, step time", [one["time"] for one in found]))
        print(scores.error("This machine, peak memory", [one["memory"] for one in found]))


if __name__ == "__main__":
    main()
