"""Run, verify, parallelize and export."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.errors import InputError, WhaleError
from whale.inputs.adapters import SUFFIX as ADAPTERS
from whale.inputs.configs import weights_of
from whale.inputs.models import Config
from whale.ir.plan import Plan
from whale.ir.results import EpochReport, Run, StepReport, Verification
from whale.service.machine.calibration import record_run
from whale.service.progress import report
from whale.service.requests import ModelRequest, PlanRequest
from whale.service.training import hosts, seeds
from whale.service.training.chooser import Chooser
from whale.service.training.destinations import check_destination, check_log_dir, check_room, deliver, set_history_aside
from whale.service.training.job import Job, prepared
from whale.service.training.preparation import build, trainable
from whale.service.training.request import Destination, RunRequest
from whale.service.training.signals import setting_on_signals

if TYPE_CHECKING:
    from whale.executor.parallel_model import ParallelModel
    from whale.executor.trainer import Trainer


@dataclass(frozen=True)
class Watcher:
    """Follows a run, and can ask it to write a checkpoint and stop."""

    on_plan: Callable[[Plan], None] = lambda _: None
    on_step: Callable[[StepReport], None] = lambda _: None
    on_epoch: Callable[[EpochReport], None] = lambda _: None
    on_end: Callable[[Run], None] = lambda _: None  # before the model is saved
    stop: threading.Event = field(default_factory=threading.Event)


def execute(request: RunRequest, watcher: Watcher, keeps_model: bool = False) -> Run:
    """Train in this process. Unless the model is kept or saved, no host ever holds all of it."""
    destination = check_saving(request, request.save) if request.save is not None and hosts.is_first() else None
    if destination and destination.suffix == ADAPTERS:
        _refuse_adapters_of_lost_weights(request)
    log_dir = check_log_dir(request.log_dir) if request.log_dir is not None and hosts.is_first() else None
    with prepared(request, watcher.stop) as job:
        keeps = keeps_model or (destination is not None and destination.suffix != ADAPTERS)
        result, trainer, unwritten = _train(job, request, destination, log_dir, watcher)
        with job.network.failing_together():
            watcher.on_end(result)
            if any(job.network.gather("end of training", keeps)):
                report("Gathering the weights")
                trainer.write_back(keep=keeps)
        if destination:
            report("Saving the model")
            _save(job.model, destination)
    if unwritten:
        raise unwritten
    if job.network.rank == 0 and result.step_time_s:
        record_run(result.plan, result.step_time_s)
    return replace(result, model=job.model if keeps else None)


def _train(
    job: Job, request: RunRequest, destination: Path | None, log_dir: Path | None, watcher: Watcher
) -> tuple[Run, Trainer, WhaleError | None]:
    """Also return the failure of the last checkpoint, if any, which must not keep the model from being saved."""
    from whale.executor import saving
    from whale.executor.parallel_model import ParallelModel, saving_once, steps_of
    from whale.executor.training_loop import Course, Listener, TrainingLoop

    with job.network.failing_together():
        watcher.on_plan(job.plan)
        model = ParallelModel.of(job.model, job.planner())
        course = Course(job.batches, job.stream, request.steps, request.epochs, job.seed, job.options)
        listener = Listener(report, watcher.on_step, watcher.on_epoch)
        loop = TrainingLoop(model, course, listener, job.checkpoints, request.trace)
        state = loop.prepare().state
        if destination:
            saved = job.model.trainable_weights if destination.suffix == ADAPTERS else state
            check_room(destination, saving.size_bytes(saved))
        if log_dir and not (job.checkpoints and job.checkpoints.latest):
            set_history_aside(log_dir)
        with saving_once():
            loop.start(log_dir)
    with setting_on_signals(watcher.stop) if job.checkpoints else nullcontext():
        with job.network.failing_together(), saving_once():
            result = loop.run()
        if loop.stopped_by:  # on every host, so none is told of it as of a failure
            raise loop.stopped_by
    return result, steps_of(model).trainer, loop.unwritten


def _save(model: Any, destination: Path) -> None:
    from whale.executor import saving

    model.built = True  # Keras would refuse a model with its own step and no `call`, which never counts as built
    deliver(partial(saving.write, model), destination)
    saving.write_companions(model, destination)


def check_saving(request: ModelRequest, save: Destination) -> Path:
    """Refuse before training a file that could not be written, or that would not be for this model."""
    destination = check_destination(save)
    if destination.suffix == ADAPTERS and not (isinstance(source := trainable(request), Config) and source.lora):
        raise InputError(
            f"{destination.name} would hold the adapters of --lora. Pass --lora RANK, or save to a .keras file."
        )
    return destination


def _refuse_adapters_of_lost_weights(request: RunRequest) -> None:
    source = trainable(request)
    if isinstance(source, Config) and request.seed is None and weights_of(source.source) is None:
        raise InputError(
            "The model starts from random weights, and its adapters would be of no use without them. Name published "
            "weights, pass --seed so that the same can be made again, or save to a .keras file."
        )


def verify(request: RunRequest) -> Verification:
    with prepared(request) as job, job.network.failing_together():
        from whale.executor import verification
        from whale.profiler.overrides import refuse_training_in_metrics

        refuse_training_in_metrics(job.model, job.batches.spec)
        job.stream.seek()
        return verification.verify(job.model, job.plan, [served.batch for served in job.stream], report)


def parallelize(given: PlanRequest) -> ParallelModel:
    request = given.resolved()
    trainable(request)  # which refuses what it can before TensorFlow starts
    network, request = hosts.start(request, given.is_local)
    source = trainable(request)
    from whale.executor.parallel_model import ParallelModel
    from whale.profiler.models import load_model

    with network.failing_together():
        if network.size > 1:
            seeds.share(network)
        # Not a plan's length, since the batches may have another.
        built = load_model(source, None, given.seq_len, trains=False)
    return ParallelModel.of(built, Chooser(network, request, source, built))


def export(
    model: Any,
    checkpoint_dir: Destination,
    save: Destination,
    *,
    data: Any = None,
    precision: str | None = None,
    lora: int | None = None,
) -> int:
    """Write the newest checkpoint as a plain Keras file, and return its step. `data` builds a model that needs it."""
    request = ModelRequest(model=model, precision=precision, lora=lora)
    destination, folder, source = check_saving(request, save), Path(checkpoint_dir).expanduser(), trainable(request)
    report("Starting TensorFlow")
    from whale.executor.checkpoints import newest_in
    from whale.profiler.keras_internals import has_own_step
    from whale.profiler.models import load_model
    from whale.profiler.trace import trace_model

    checkpoint = newest_in(folder)
    if data is None:
        built = load_model(source)
        if has_own_step(built, "train"):
            raise InputError(
                f"{built.name} has its own train_step, whose optimizers show at its first batch. Pass --data."
            )
        if not built.built:
            raise InputError(f"{built.name} makes its weights at its first batch. Pass --data.")
    else:
        built, batches = build(source, data, checkpoint.manifest.seed)
        batches.close()
        trace_model(built, batches.spec)
    report("Reading the checkpoint")
    checkpoint.load_into(built)
    _save(built, destination)
    return checkpoint.manifest.step
