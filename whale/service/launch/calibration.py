"""`whale calibrate --log`: a runtime file for the user's own cluster, from the logs of runs on it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import yaml

from whale.costmodel.runtimes import RUNTIMES, load_runtime
from whale.errors import InputError
from whale.inputs.clusters import load_cluster
from whale.inputs.files import read_text
from whale.inputs.importer.parts import model_in
from whale.inputs.logs import LoggedRun, read_log
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.runtime import Runtime
from whale.planner.report.document import describe
from whale.service.plans import lowered
from whale.service.progress import report
from whale.service.requests import ClusterSpec, PlanRequest

MAX_LOGS = 64
_MOST_RATIO = 10  # between a measured and a predicted step. Beyond it, the log is of another cluster


@dataclass(frozen=True)
class FittedRun:
    """A log's figures, with the predictions before the fit and after it. The peaks are the largest logged one's."""

    file: str
    strategy: str
    step_time_s: float
    step_time_before_s: float
    step_time_after_s: float
    peak_memory_bytes: int
    peak_memory_before_bytes: int
    peak_memory_after_bytes: int


@dataclass(frozen=True)
class Calibration:
    """`runtime` is a runtime file's content, which `plan` and `estimate` take as it is."""

    runtime: dict[str, Any]
    runs: tuple[FittedRun, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(self)
        return document

    def to_yaml(self) -> str:
        comments = (f"# Fitted to {run.file}: {run.strategy}, {run.step_time_s:.4g} s a step" for run in self.runs)
        heading = "".join(f"{''.join(filter(str.isprintable, comment))}\n" for comment in comments)
        return heading + yaml.safe_dump(self.runtime, sort_keys=False)


def calibrate_from_logs(paths: Sequence[str | os.PathLike[str]], cluster: ClusterSpec) -> Calibration:
    files = list({os.path.realpath(path): os.fspath(path) for path in paths}.values())
    if not 0 < len(files) <= MAX_LOGS:
        raise InputError(f"--log takes from 1 to {MAX_LOGS} files, not {len(files):,}.")
    devices = load_cluster(cluster)
    logs = {file: read_log(read_text(file, "log"), file) for file in files}
    if len(stacks := {log.stack for log in logs.values()}) > 1:
        raise InputError(f"The logs are of {' and of '.join(sorted(stacks))}. Fit a runtime to each stack's alone.")
    for file, log in logs.items():
        _check_cluster(file, log, devices)
    from whale.service.launch import fitting  # scikit-learn takes a second to load

    base, runs, strategies = RUNTIMES[stacks.pop()], [], []
    for file, log in logs.items():
        report(f"Pricing the run in {file}")
        with records.naming(f"The log {file}"):
            program, step, priced_on = lowered(request_for(log, devices))
        size = len(program.assignment.meshes[0].devices)
        peaks: dict[int | None, float] = {}
        for rank, held in log.reserved_bytes.items():
            mesh = rank // size if 0 <= rank < log.devices else None
            peaks[mesh] = max(peaks.get(mesh, 1), held)
        largest_first = dict(sorted(peaks.items(), key=lambda at: -at[1]))
        runs.append(fitting.Measured(step, priced_on, log.step_s, largest_first, log.narrow_gradients))
        strategies.append(describe(program))
    before = [run.priced({}) for run in runs]
    for file, run, priced in zip(logs, runs, before, strict=True):
        if not 1 / _MOST_RATIO < run.step_s / priced.step_s < _MOST_RATIO:
            raise InputError(
                f"The log {file} has steps of {run.step_s:.3g} s, where {priced.step_s:.3g} s is predicted on "
                f"{devices.name}. Check that --cluster is the one that it ran on."
            )
    report("Fitting the runtime")
    scales, fragmentation = fitting.fit_times(runs), fitting.fit_fragmentation(runs)
    content = _content(base, replace(fitting.scaled(base, scales), fragmentation=fragmentation), len(runs))
    load_runtime(content)  # write nothing that cannot be read
    after = [run.priced(scales) for run in runs]
    found = (
        FittedRun(
            file,
            strategy,
            *(run.step_s, old.step_s, new.step_s),
            *(round(max(run.peak_bytes.values())), run.peaks(base.fragmentation)[0], run.peaks(fragmentation)[0]),
        )
        for file, strategy, run, old, new in zip(logs, strategies, runs, before, after, strict=True)
    )
    return Calibration(content, tuple(found))


def request_for(log: LoggedRun, cluster: Cluster) -> PlanRequest:
    """The estimate of a logged run, on the first of the cluster's devices."""
    runtime = RUNTIMES[log.stack]
    return PlanRequest(
        model=log.config,
        batch_size=log.batch_size,
        seq_len=log.seq_len,
        precision=log.precision,
        attention=log.attention,
        cluster=cluster,
        runtime=replace(runtime, selective=log.selective or runtime.selective),
        strategy=log.strategy,
    )


def _check_cluster(file: str, log: LoggedRun, cluster: Cluster) -> None:
    if log.devices > cluster.size:
        raise InputError(
            f"The log {file} is of {log.devices:,} GPUs, and {cluster.name} has {cluster.size:,}. Give --cluster the "
            "one that it ran on."
        )
    device = cluster.groups[0].device
    logged, described = model_in(log.device or ""), model_in(device.name)
    if device.kind != "gpu" or (logged and described and logged != described):
        raise InputError(
            f"The log {file} is of {log.device or 'GPUs'}, and {cluster.name} starts with {device.name}. Give "
            "--cluster the one that it ran on."
        )


def _content(base: Runtime, fitted: Runtime, runs: int) -> dict[str, Any]:
    changed = {key: float(f"{value:.4g}") for key, value in asdict(fitted).items() if value != getattr(base, key)}
    return {"name": f"fitted {base.name}", "base": base.name, "fitted_runs": runs, **changed}
