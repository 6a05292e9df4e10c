"""The command that measures this machine, or learns from the logs of runs on another."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer
import yaml

from whale.cli import options, views
from whale.cli.console import results, to_text, working
from whale.errors import InputError
from whale.inputs.files import write_text
from whale.inputs.units import format_size

_RUNS_SHOWN = 10


def calibrate(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", show_default=False, help="Further logs, after --log.")
    ] = None,
    log: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE...", help="Logs of Megatron-LM or torchtitan, each of one run, to fit a runtime to."
        ),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option("--cluster", metavar="CLUSTER", help="With --log: the cluster that they ran on.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The cluster file or runtime file to write; by default in WHALE_HOME."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure this machine's devices and links for later estimates. With --log, fit a runtime to your own runs."""
    if files or log or cluster:
        _fit_to_logs([*log, *(files or ())] if log else [], cluster, output, as_json)
    else:
        _measure(output, as_json)


def _writable(output: Path | None, default: str) -> Path:
    """Checked before the slow part."""
    from whale.store import database

    path = (output or database.home() / default).expanduser()
    if output is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    return path


def _fit_to_logs(logs: list[str], cluster: str | None, output: Path | None, as_json: bool) -> None:
    with working(as_json):
        from whale.service.launch.calibration import calibrate_from_logs

        if not logs or not cluster:
            raise InputError("A runtime is fitted to logs of runs on a cluster. Pass --log FILE... and --cluster.")
        path = _writable(output, "runtime.yaml")
        if os.path.realpath(path) in (os.path.realpath(os.path.expanduser(read)) for read in (*logs, cluster)):
            raise InputError(f"-o {path} would overwrite a file that is being read. Choose another name.")
        found = calibrate_from_logs(logs, cluster)
        write_text(path, to_text(found.runtime) + "\n" if path.suffix.lower() == ".json" else found.to_yaml())
    if as_json:
        print(to_text(found.to_dict()))
        return
    rows = [
        [
            run.file,
            *map(views.duration, (run.step_time_s, run.step_time_before_s, run.step_time_after_s)),
            *map(format_size, (run.peak_memory_bytes, run.peak_memory_before_bytes, run.peak_memory_after_bytes)),
        ]
        for run in found.runs
    ]
    console = results()
    console.print(found.to_yaml())
    console.print(views.table("The logs, and their predictions", "Log|Step>|Before>|After>|Peak>|Before>|After>", rows))
    console.print(f"Wrote {path}. Pass it to `whale plan` and `whale estimate` as --runtime.")


def _measure(output: Path | None, as_json: bool) -> None:
    with working(as_json):
        from whale.service import calibrate
        from whale.service.machine import calibration
        from whale.service.training import hosts
        from whale.store import measurements

        runs = measurements.runs(calibration.machine(), _RUNS_SHOWN)
        path = _writable(output, "calibrated.yaml")
        document = calibrate.cluster_file(hosts.measured_on_each(calibrate.calibrate))
        if not hosts.is_first():
            return
        text = to_text(document) + "\n" if path.suffix.lower() == ".json" else yaml.safe_dump(document, sort_keys=False)
        write_text(path, text)
    if as_json:
        print(to_text(document))
        return
    console = results()
    console.print(f"{text}\nWrote {path}. Estimates for it and for `local` now use these measurements.")
    if "network" not in document["nodes"][0]:
        console.print("To measure a network too, start this command on every host under TF_CONFIG: docs/multi-host.md.")
    rows = [
        (model, strategy, views.duration(predicted), views.duration(measured), f"{predicted / measured - 1:+.0%}")
        for model, strategy, predicted, measured in runs
    ]
    if rows:
        console.print(views.table("Earlier runs here", "Model|Strategy|Predicted>|Measured>|Error>", rows))
