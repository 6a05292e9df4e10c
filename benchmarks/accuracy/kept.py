"""Keep profiles and lowered runs in a folder. Making them takes most of a benchmark's time."""

import argparse
import gc
import hashlib
import json
import pickle
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import whale
from benchmarks.accuracy import runs


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        type=Path,
        help="a folder for what later calls need not make again. Empty it when the profiler or the lowering changes",
    )


def _path(folder: Path, kind: str, key: str) -> Path:
    return folder / kind / f"{hashlib.md5(key.encode()).hexdigest()[:12]}.pickle"


def _write(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".part").write_bytes(pickle.dumps(content))
    path.with_suffix(".part").replace(path)


@lru_cache(maxsize=1)
def _profile(key: str, folder: Path | None) -> whale.Profile:
    gc.collect()  # the last profile's plans, which hold it in cycles
    if folder is None:
        return runs.profile_for(key)
    if not (path := _path(folder, "profiles", key)).exists():
        _write(path, runs.profile_for(key))
    return pickle.loads(path.read_bytes())


def estimate(run: runs.Run, folder: Path | None) -> tuple[whale.Plan, runs.Lowered]:
    """Only the profile may be an earlier call's. Call it inside `own_database`."""
    plan, lowered = runs.estimate(run, _profile(run.profile_key, folder))
    if folder:
        _write(_path(folder, "steps", json.dumps(run.row)), (lowered.step, lowered.cluster))
    return plan, lowered


def lower_all(chosen: Sequence[runs.Run], folder: Path | None) -> list[runs.Lowered]:
    def lower(run: runs.Run) -> runs.Lowered:
        if folder and (path := _path(folder, "steps", json.dumps(run.row))).exists():
            return runs.Lowered(run, *pickle.loads(path.read_bytes()))
        return estimate(run, folder)[1]

    with runs.own_database():
        return [lower(run) for run in runs.counted(chosen, "Lowering")]
