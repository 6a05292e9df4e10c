"""Keep profiles and lowered runs in a folder. Making them takes most of a benchmark's time."""

import argparse
import gc
import hashlib
import json
import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import whale
from benchmarks.accuracy import runs

T = TypeVar("T")


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        type=Path,
        help="a folder for what later calls need not make again. Empty it when the profiler or the lowering changes",
    )


def _kept(folder: Path | None, kind: str, key: str, make: Callable[[], T]) -> T:
    if folder is None:
        return make()
    path = folder / kind / f"{hashlib.md5(key.encode()).hexdigest()[:12]}.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    found = make()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_bytes(pickle.dumps(found))
    path.with_suffix(".part").replace(path)
    return found


@lru_cache(maxsize=1)
def profile(key: str, folder: Path | None) -> whale.Profile:
    gc.collect()  # the last profile's plans, which hold it in cycles
    return _kept(folder, "profiles", key, lambda: runs.profile_for(key))


def lower_all(chosen: Sequence[runs.Run], folder: Path | None) -> list[runs.Lowered]:
    def lower(run: runs.Run) -> runs.Lowered:
        def make() -> tuple:
            made = runs.estimate(run, profile(run.profile_key, folder))[1]
            return made.step, made.cluster

        return runs.Lowered(run, *_kept(folder, "steps", json.dumps(run.row), make))

    with runs.own_database():
        return [lower(run) for run in runs.counted(chosen, "Lowering")]
