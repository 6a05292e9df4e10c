"""Run, verify and export."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from whale.errors import InputError
from whale.ir.plan import Plan
from whale.ir.results import Run, StepReport, Verification
from whale.service import hosts
from whale.service.calibration import record_run
from whale.service.plans import ClusterSpec, PlanSpec, StrategySpec
from whale.service.preparation import Request, build, prepare, trainable
from whale.service.profiles import check_counts
from whale.service.progress import report
from whale.service.signals import setting_on_sigterm

Destination = str | os.PathLike[str]


@dataclass(frozen=True)
class Watcher:
    """Follows a run, and can ask it to write a checkpoint and stop."""

    on_plan: Callable[[Plan], None] = lambda _: None
    on_step: Callable[[StepReport], None] = lambda _: None
    on_end: Callable[[Run], None] = lambda _: None  # before the model is saved
    stop: threading.Event = field(default_factory=threading.Event)


def use_cpu_devices(count: int) -> None:
    """Make `count` CPU devices, and join the hosts of any TF_CONFIG. Call it before any TensorFlow work of yours."""
    check_counts(count=count)
    hosts.join(count)


def run(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    save: Destination | None = None,
    precision: str | None = None,
    local_batch_norm: bool = False,
    checkpoint_dir: Destination | None = None,
    checkpoint_every: int | None = None,
    ray: str | None = None,
    trace: bool = False,
) -> Run:
    """Train under a strategy or plan, or else under the best plan.

    The result's `model` has the trained weights, except on Ray, where only `save` brings them back.
    """
    checkpoints = (checkpoint_dir, checkpoint_every)
    request = Request(
        model, data, cluster, strategy, plan, steps, epochs, seed, precision, local_batch_norm, *checkpoints, trace
    )
    return execute(request, save, Watcher(), ray, keeps_model=True)


def execute(
    request: Request, save: Destination | None, watcher: Watcher, ray: str | None = None, keeps_model: bool = False
) -> Run:
    """Unless the model is kept or saved, no host ever holds all of it."""
    if ray is not None:
        from whale.service.ray_driver import run_on_ray

        return run_on_ray(ray, request, _destination(save), watcher)
    destination = _destination(save) if hosts.is_first() else None
    job = prepare(request, watcher.stop)
    from whale.executor import saving, training

    with job.network.failing_together():
        watcher.on_plan(job.plan)
        batches, count = training.stream(job.batches, request.steps, request.epochs)
        trainer = training.make_trainer(job.model, job.plan)
        job.batches.narrow(trainer)
        if job.checkpoints:
            report("Resuming")
            job.checkpoints.resume(trainer, job.batches.first, batches)
        loop = training.Loop(trainer, job.plan, count, report, watcher.on_step, job.checkpoints, request.traces)
        with setting_on_sigterm(watcher.stop) if job.checkpoints else nullcontext():
            result = loop.run(batches)
            unwritten = job.checkpoints.finish(trainer) if job.checkpoints else None
        watcher.on_end(result)
        keeps = keeps_model or destination is not None
        if any(job.network.gather("end of training", keeps)):
            report("Gathering the weights")
            trainer.write_back(keep=keeps)
    if destination:
        report("Saving the model")
        saving.save(job.model, destination)
    if unwritten:
        raise unwritten
    if job.network.rank == 0 and result.step_time_s:
        record_run(job.plan, result.step_time_s)
    return replace(result, model=job.model if keeps else None)


def verify(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int = 5,
    seed: int | None = None,
    precision: str | None = None,
    local_batch_norm: bool = False,
) -> Verification:
    """Train a few steps under the plan and in stock Keras, and compare the losses and every weight."""
    check_counts(steps=steps)
    job = prepare(Request(model, data, cluster, strategy, plan, steps, None, seed, precision, local_batch_norm))
    from whale.executor import training, verification

    with job.network.failing_together():
        return verification.verify(job.model, job.plan, list(training.stream(job.batches, steps, None)[0]), report)


def export(
    model: Any, checkpoint_dir: Destination, save: Destination, *, data: Any = None, precision: str | None = None
) -> int:
    """Write the newest checkpoint as a plain Keras file, and return its step. `data` builds a model that needs it."""
    destination, folder = check_destination(Path(save).expanduser()), Path(checkpoint_dir).expanduser()
    source = trainable(model, precision)
    report("Starting TensorFlow")
    from whale.executor import saving
    from whale.executor.checkpoints import newest_whole
    from whale.profiler.models import load_model
    from whale.profiler.trace import trace_model

    checkpoint = newest_whole(folder) if folder.is_dir() else None
    if checkpoint is None:
        raise InputError(f"There is no checkpoint in {folder}. Name the folder that `whale run --checkpoint-dir` had.")
    if data is None:
        built = load_model(source)
    else:
        built, batches = build(source, data, checkpoint.manifest.seed)
        trace_model(built, batches.spec)
    if not built.built:
        raise InputError(f"{built.name} makes its weights at its first batch. Pass --data.")
    report("Reading the checkpoint")
    checkpoint.load_into(built)
    saving.save(built, destination)
    return checkpoint.manifest.step


def _destination(save: Destination | None) -> Path | None:
    return None if save is None else check_destination(Path(save).expanduser())


def check_destination(path: Path) -> Path:
    """Refuse before training what would fail after it."""
    if not path.name.endswith((".keras", ".weights.h5")):
        raise InputError(f"Cannot save to {path}. End the name with .keras, or with .weights.h5 for weights alone.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot save to {path}. Name a file in a folder that exists and that you can write to.")
    return path
