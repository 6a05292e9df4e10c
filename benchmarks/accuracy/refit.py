"""Fit the cost model's numbers again: python -m benchmarks.accuracy.refit FOLDER

It writes the numbers that Whale ships and, for the benchmark, those that each model gets when its runs are left out.
"""

import argparse
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.accuracy import kernels, links, runs, stacks
from whale.costmodel import fitted, simulate
from whale.costmodel.kernels import reload_regressor
from whale.ir.binding import bind
from whale.ir.structure import Structure

HELD_OUT = Path(__file__).with_name("held_out.json")


def lower(everything: list[runs.Run]) -> list[stacks.Lowered]:
    found, structure, kept_for = [], None, None
    for number, run in enumerate(everything, 1):
        print(f"\rLowering run {number} of {len(everything)}", end="", flush=True)
        plan = runs.estimate(run)
        if kept_for != (key := (run.profile_key, plan.batch_size, plan.runtime, plan.attention)):
            runtime, flash = plan.cluster.runtime, plan.attention == "flash"
            profile = runs.profile_for(run.profile_key)
            graph = replace(
                profile.at(plan.batch_size), fusion=runtime.fusion, fused_loss=runtime.fused_loss, flash_attention=flash
            )
            structure, kept_for = Structure(graph.with_local_statistics() if plan.local_batch_norm else graph), key
        found.append(
            stacks.Lowered(run, simulate.lower(structure, bind(plan, structure), plan.cluster)[1], plan.cluster)
        )
    print()
    return found


def fit_hardware(folder: Path) -> None:
    found = kernels.fit_kernels(kernels.read_timings(folder))
    # What whole runs taught about a chip is where their next fit starts.
    found["chips"] = {chip: fitted.NUMBERS["chips"].get(chip, {}) | own for chip, own in found["chips"].items()}
    fitted.NUMBERS.update(found, links=links.fit_links(links.read_timings(folder)))
    reload_regressor()


def fit_stacks(lowered: list[stacks.Lowered], rounds: int = 3) -> None:
    linear = stacks.converge(lowered, rounds)
    models = np.array([one.run.model for one in lowered])
    held_out = {model: linear.constants(models != model) for model in sorted(set(models))}
    HELD_OUT.write_text(_as_text({"names": [*map(".".join, stacks.NAMES), "megatron.headroom"], "without": held_out}))
    fitted.NUMBERS.update(stacks.as_numbers(linear.constants(np.ones(len(lowered), bool))))
    fitted.PATH.write_text(_as_text(fitted.NUMBERS))


def _as_text(document: dict) -> str:
    """JSON with each list of numbers on one line."""
    text = json.dumps(document, indent=1)
    return re.sub(r"\[[^][{}\"]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published measurements")
    folder = parser.parse_args().folder
    fit_hardware(folder)
    with runs.own_database():
        fit_stacks(lower(runs.read_runs(folder)))
    print(f"Wrote {fitted.PATH} and {HELD_OUT}.")


if __name__ == "__main__":
    main()
