"""Fit the cost model's numbers again: python -m benchmarks.accuracy.refit FOLDER

It writes the numbers that Whale ships and, for the benchmark, those that each model and each source get when their
runs are left out. The error ranges follow from the latter.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy import constants, kept, kernels, links, modern_runs, ranges, runs, stacks
from whale.costmodel import fitted
from whale.costmodel.kernels import reload_regressor

HELD_OUT = Path(__file__).with_name("held_out.json")
OLDER_SAMPLE, MODERN_SAMPLE = 12, 1  # runs of each kind


def held_out(what: str) -> dict[str, constants.Constants]:
    """The constants without each of the "models" or the "sources"."""
    document = json.loads(HELD_OUT.read_text())
    return {name: dict(zip(document["names"], values, strict=True)) for name, values in document[what].items()}


def chosen_runs(folder: Path) -> dict[runs.Run, float]:
    older, modern = runs.read_runs(folder), modern_runs.read_runs(folder)
    return stacks.sample(older, OLDER_SAMPLE) | stacks.sample(modern, MODERN_SAMPLE)


def fit_hardware(folder: Path) -> None:
    found = kernels.fit_kernels(kernels.read_timings(folder))
    # What whole runs taught about a chip is where their next fit starts.
    found["chips"] |= dict.fromkeys(("B300", "GB200", "GB300"), found["chips"]["B200"])  # which have no kernel timings
    found["chips"] = {chip: fitted.NUMBERS["chips"].get(chip, {}) | own for chip, own in found["chips"].items()}
    fitted.NUMBERS.update(found, links=links.fit_links(links.read_timings(folder)))
    reload_regressor()


def write(linear: stacks.Linearised) -> None:
    lowered = linear.lowered
    found = linear.constants(np.ones(len(lowered), bool))
    without = {
        "models": _without(linear, [one.run.model for one in lowered]),
        "sources": _without(linear, [one.run.source for one in lowered]),
    }
    listed = {what: {name: list(own.values()) for name, own in each.items()} for what, each in without.items()}
    HELD_OUT.write_text(_as_text({"names": constants.NAMES, **listed}))
    numbers = constants.as_numbers(found | {"megatron.headroom": stacks.headroom_for(lowered, found)})
    fitted.NUMBERS.update(numbers, errors=ranges.errors(lowered, linear.counts, without["sources"]))
    fitted.PATH.write_text(_as_text(fitted.NUMBERS))


def _without(linear: stacks.Linearised, names: Sequence[str]) -> dict[str, constants.Constants]:
    return {name: linear.constants(np.array(names) != name) for name in sorted(set(names))}


def _as_text(document: dict) -> str:
    """JSON with each list of numbers on one line."""
    text = json.dumps(document, indent=1)
    return re.sub(r"\[[^][{}\"]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the published measurements")
    parser.add_argument("--rounds", type=int, default=2, help="one is enough after a small change to the model")
    kept.add_option(parser)
    given = parser.parse_args()
    fit_hardware(given.folder)
    chosen = chosen_runs(given.folder)
    lowered = [stacks.shortened(one) for one in kept.lower_all(list(chosen), given.keep)]
    write(stacks.converge(lowered, list(chosen.values()), given.rounds))
    print(f"Wrote {fitted.PATH} and {HELD_OUT}.")


if __name__ == "__main__":
    main()
