"""The loop of `whale run`: Keras's `fit`, with checkpoints from which it can go on at any step."""

from __future__ import annotations

import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from whale.errors import DivergedError, LostHostError, PeerError, WhaleError
from whale.executor.checkpoint_files import is_rate, is_step_count
from whale.executor.checkpoints import Checkpoints
from whale.executor.decoding import SharedBatches
from whale.executor.finiteness import Finiteness
from whale.executor.fitting import Fit, FitOptions
from whale.executor.network import checksum, host_of
from whale.executor.parallel_model import ParallelModel, steps_of
from whale.executor.run_logs import RunLogs
from whale.executor.step import Timeline
from whale.executor.stream import Served, Stream
from whale.executor.trainer import Trainer
from whale.executor.unlisted import Unlisted
from whale.ir.checkpoint import Seed
from whale.ir.instructions import HOST
from whale.ir.plan import Event, Plan
from whale.ir.results import VALIDATING, DeviceReport, EpochReport, Run, StepReport
from whale.profiler import keras_callbacks
from whale.profiler.batches import tensors_of
from whale.profiler.tf_seeds import graphs_seeded, users_seed


class Listener(NamedTuple):
    progress: Callable[[str], None]
    on_step: Callable[[StepReport], None]
    on_epoch: Callable[[EpochReport], None]


class Course(NamedTuple):
    """What to train on, and for how long."""

    batches: SharedBatches
    stream: Stream
    steps: int | None
    epochs: int | None
    seed: Seed | None
    options: FitOptions


class _BeforeEpochEnd(NamedTuple):
    """What a checkpoint would have held before validation and the callbacks. It is good until a variable changes."""

    state: dict[str, bytes]
    variables: object


class TrainingLoop:
    """Call `prepare`, `start` and then `run`.

    A checkpoint of an epoch's last step comes before the epoch's end, which a resumed run therefore goes through again.
    """

    def __init__(
        self, model: ParallelModel, course: Course, listener: Listener, checkpoints: Checkpoints | None, traces: bool
    ) -> None:
        self._model, self._steps, self._course, self._listener = model, steps_of(model), course, listener
        self._checkpoints, self._timeline = checkpoints, list[Any]() if traces else None
        self._first_step = self._step = checkpoints.first_step if checkpoints else 0
        self._reports: list[StepReport] = []
        self._is_whole = True  # whether the state is that between two steps
        self._before_end: _BeforeEpochEnd | None = None
        self._logs: RunLogs | None = None
        self.stopped_by: WhaleError | None = None  # set if the run was asked to stop
        self.unwritten: WhaleError | None = None  # the failure of the last checkpoint

    def prepare(self) -> Trainer:
        """Build the first step."""
        self._model.make_train_function()
        self._batch = self._course.batches.first  # the last that was trained on, or else the first
        self._compile(self._batch)
        self._follow_trainer()
        return self._trainer

    def start(self, log_dir: Path | None) -> None:
        """Put the state, the data and the callbacks where the newest checkpoint left them."""
        course, checkpoints = self._course, self._checkpoints
        stored = checkpoints.latest if checkpoints else None
        self._listener.progress("Resuming" if stored else "Starting")
        if checkpoints and course.seed:
            checkpoints.start(course.stream, course.seed, self._state)
            checkpoints.check_model()
            self._unlisted = Unlisted(self._trainer, self._steps.prepare(self._batch, self._spec))
        course.stream.seek()
        self._left = course.stream.left()
        with course.stream.catching_up():
            self._fit = Fit(self._model, course.options, self._params(), can_resume=checkpoints is not None)
            if checkpoints and stored:
                self._fit.resume(extras := stored.extras(), course.stream.place, checkpoints.load_variables)
                self._unlisted.restore(extras)
            else:
                self._fit.begin()
        self._finiteness = self._new_finiteness()
        if checkpoints and course.stream.is_other_data:
            checkpoints.note_other_data()
        if log_dir:
            self._logs = RunLogs(log_dir)
            self._logs.write_table(self._fit.progress.history)
        # The user's own callback could change the plan, and so the rows that this host's devices read.
        if not course.stream.is_recut and all(map(keras_callbacks.is_stock, course.options.callbacks)):
            course.batches.narrow(self._steps.prepare(course.batches.first, self._spec), self._trainer)

    def _params(self) -> dict[str, int | None]:
        """What `fit` tells callbacks. Where the number of epochs is not known, it is at most that of the steps."""
        course = self._course
        length = course.options.steps_per_epoch or course.batches.count
        return {
            "epochs": math.ceil(course.steps / (length or 1)) if course.steps else course.epochs or 1,
            "steps": length,
        }

    @property
    def _spec(self) -> Any:
        return self._course.batches.dataset.element_spec

    def _compile(self, batch: Any) -> None:
        self._listener.progress("Rewriting the graph for the plan")
        with self._seeding():
            self._steps.prepare(batch, self._spec)

    def _follow_any_new_trainer(self) -> None:
        """A new plan brings one, and so does a callback that freezes layers or compiles the model again."""
        if self._steps.trainer is not self._trainer:
            self._follow_trainer()
            self._finiteness, self._before_end = self._new_finiteness(), None

    def _new_finiteness(self) -> Finiteness:
        return Finiteness(self._trainer, self._step, self._checkpoints is not None)

    def _follow_trainer(self) -> None:
        self._trainer = self._steps.trainer
        self._step_counts = [variable for variable in self._trainer.state if is_step_count(variable.path)]
        if self._checkpoints:
            self._checkpoints.follow(self._trainer, self._steps.prepare(self._batch, self._spec).trace)

    def _seeding(self) -> AbstractContextManager[None]:
        """A `tf.random` op starts its numbers anew in each graph, so a later graph needs another seed.

        An unbroken run under the user's own seed keeps it, as in Keras.
        """
        own, seed = users_seed(), self._course.seed
        if seed is None or (own is not None and not self._first_step):
            return nullcontext()
        done = self._step + 1 if self._reports else self._step
        return graphs_seeded(zlib.crc32(f"{seed.value if own is None else own} {done}".encode()))

    def run(self) -> Run:
        try:
            self._train()
        except DivergedError as error:
            stays = self._checkpoints.what_stays() if self._checkpoints else ""
            raise DivergedError(f"{error}{stays}", error.step) from None
        except BaseException as error:
            self._rescue(error)
            raise
        finally:
            if self._logs:
                self._logs.close()
        plan, reports = self._steps.plan, self._reports
        assert plan is not None
        times = [report.seconds for report in reports if report.is_warm] or [report.seconds for report in reports]
        return Run(
            plan,
            losses=tuple(report.loss for report in reports),
            step_time_s=statistics.median(times) if times else None,
            devices=_devices(self._trainer, plan),
            resumed_at_step=self._first_step,
            timeline=_by_stage(self._trainer, plan, self._timeline or []),
            history=self._fit.history(),
            stopped_early=self._fit.progress.is_stopped,
        )

    def _train(self) -> None:
        progress = self._fit.progress
        while progress.is_open or not self._is_last_epoch:
            if not progress.is_open:
                with self._in_callbacks():
                    self._fit.begin_epoch()
            self._train_epoch()
            if not self.stopped_by:
                self._end_epoch()
            if self.stopped_by:
                return
        self._write_last_checkpoint()
        self._is_whole, self._before_end = False, None
        self._fit.end()
        self._finiteness.check_weights()

    @property
    def _is_last_step(self) -> bool:
        return self._fit.progress.is_stopped or self._step >= (self._course.steps or math.inf)

    @property
    def _is_last_epoch(self) -> bool:
        epochs = math.inf if self._course.steps else self._course.epochs or 1
        return self._is_last_step or self._fit.progress.epoch + 1 >= epochs

    def _train_epoch(self) -> None:
        if self._is_last_step or self._fit.is_epoch_full:
            return
        for served in self._left:
            if served is not None:
                self._train_step(served)
            elif self._fit.progress.batch:  # or else the data ended just where the last epoch did
                return
            if self.stopped_by or self._is_last_step or self._fit.is_epoch_full:
                return

    def _train_step(self, served: Served) -> None:
        self._before_end = None
        with self._in_callbacks():
            self._fit.begin_batch()
        report, logs = self._run_step(served)
        self._reports.append(report)
        self._finiteness.after_step(report.number, report.loss)
        with self._in_callbacks():
            self._fit.end_batch(logs)
        if self._logs:
            self._logs.add_step(report.number, report.loss)
        if self._checkpoints:
            self.stopped_by = self._checkpoints.after_step(self._finiteness.check_stored)
        self._listener.on_step(report)
        total = f" of {report.total}" if report.total else ""
        self._listener.progress(f"Step {report.number}{total}: loss {report.loss:.4f}")

    def _run_step(self, served: Served) -> tuple[StepReport, dict[str, Any]]:
        self._model.make_train_function()  # if a callback has compiled the model again
        batch, is_ready = served.batch, self._steps.is_ready(served.batch)
        if not is_ready:
            self._compile(batch)
        if self._timeline is not None:
            self._timeline.clear()
        updates, self._is_whole = self._count_updates(), False
        started = time.perf_counter()
        try:
            found, logs = self._steps.step(batch, "train", self._spec, self._timeline)
        except WhaleError as error:
            # Every assignment waits for the loss, so a forward pass that refuses its data has changed nothing.
            may_be_data = isinstance(error, PeerError) or isinstance(error.__cause__, tf.errors.InvalidArgumentError)
            self._is_whole = may_be_data and self._count_updates() == updates
            raise
        loss = _loss_in(logs) if found is None else float(found)
        seconds, samples = time.perf_counter() - started, int(tensors_of(batch)[0].shape[0])
        self._batch = batch
        self._follow_any_new_trainer()
        self._step += 1
        if self._checkpoints:
            self._checkpoints.record(self._step, served)
        self._is_whole = math.isfinite(loss) or self._finiteness.skips_steps
        is_warm = is_ready and bool(self._reports)
        return StepReport(self._step, self._course.stream.last_step, loss, seconds, samples, is_warm), logs

    def _count_updates(self) -> int:
        return sum(int(count.numpy()) for count in self._step_counts) if self._checkpoints else 0

    def _end_epoch(self) -> None:
        fit, options = self._fit, self._course.options
        if fit.progress.logs is None:  # none of its steps is known
            fit.progress.is_open = False
            return
        if self._is_last_epoch:  # so that a longer run can go on as if this one had not ended
            self._write_last_checkpoint()
        if options.callbacks or options.validation:
            self._finiteness.check_stored()
            if self._checkpoints:
                self._before_end = _BeforeEpochEnd(self._present_state(), self._variables_digest())
        with self._in_callbacks(always=options.validation is not None):
            logs = fit.epoch_logs(self._validation_goes_on)
            if self.stopped_by:
                return
            row = fit.end_epoch(logs)
            self._follow_any_new_trainer()
        if self._logs:
            self._logs.add_epoch(fit.progress.history)
        numbers = {name: value for name, value in row.items() if isinstance(value, float)}
        metrics = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        self._listener.on_epoch(EpochReport(fit.progress.epoch + 1, self._step, metrics))

    def _validation_goes_on(self, batches: int) -> bool:
        self._listener.progress(f"{VALIDATING} after epoch {self._fit.progress.epoch + 1}: batch {batches}")
        if self._checkpoints and self._checkpoints.is_stop_wanted(self._can_go_back):
            self.stopped_by = self._checkpoints.stop()
        return not self.stopped_by

    @contextmanager
    def _in_callbacks(self, always: bool = False) -> Iterator[None]:
        """A failure inside leaves some callbacks ahead of the others."""
        was_whole = self._is_whole
        self._is_whole &= not (always or self._course.options.callbacks)
        yield
        self._is_whole = was_whole

    def _write_last_checkpoint(self) -> None:
        self._finiteness.at_end()
        if self._checkpoints and not self.unwritten:
            self.unwritten = self._checkpoints.finish()

    def _state(self) -> dict[str, bytes]:
        return self._before_end.state if self._before_end and self._can_go_back() else self._present_state()

    def _present_state(self) -> dict[str, bytes]:
        """Only the first host's is kept."""
        return self._fit.state() | self._unlisted.state() if self._trainer.network.rank == 0 else {}

    def _can_go_back(self) -> bool:
        return self._before_end is not None and self._before_end.variables == self._variables_digest()

    def _variables_digest(self) -> object:
        """It changes when a variable is assigned, or moves to another trainer. Rates and metrics are stored apart."""
        shards, of_metrics = self._trainer.shards, set(map(id, self._fit.metric_variables()))
        on_host = (v for v in self._trainer.state if all(home.stage == HOST for home in shards.homes(v)))
        return shards.count_writes(), [
            checksum(v.numpy()) for v in on_host if not is_rate(v.path) and id(v) not in of_metrics
        ]

    def _rescue(self, error: BaseException) -> None:
        """Keep the steps since the last checkpoint. A lost host has taken its shards with it."""
        if not self._checkpoints or not self._checkpoints.is_behind or isinstance(error, LostHostError):
            return
        if (self._is_whole or self._can_go_back()) and self._finiteness.is_finite_here():
            with suppress(WhaleError):  # an unlisted variable has shards on a host that can no longer be asked
                self._checkpoints.rescue()


def _loss_in(logs: dict[str, Any]) -> float:
    """Of a custom step whose own loss is not known: what it reports as `loss`, or else the sum of its losses."""
    numbers = {name: value for name, value in keras_callbacks.plain_logs(logs).items() if isinstance(value, float)}
    return numbers.get("loss", sum((value for name, value in numbers.items() if "loss" in name), 0.0))


def _devices(trainer: Trainer, plan: Plan) -> tuple[DeviceReport, ...]:
    (weights, state), names = trainer.held_bytes(), trainer.devices
    first_stages: dict[int, int] = {}
    for number, stage in enumerate(plan.stages):
        first_stages |= {device: first_stages.get(device, number) for device in stage.devices}
    return tuple(
        DeviceReport(device, names[device], number, weights[names[device]], state[names[device]])
        for device, number in first_stages.items()
    )


def _by_stage(trainer: Trainer, plan: Plan, timeline: Timeline) -> tuple[tuple[Event, ...], ...]:
    """A stage's events are those that the host of its first device saw."""
    if not timeline:
        return ()
    origin_s = min(event.start_s for _, event in timeline)
    own = [(stage, *event[:2], event.start_s - origin_s, event.end_s - origin_s) for stage, event in timeline]
    found = trainer.network.gather("trace", own)
    hosts = [host_of(trainer.devices[stage.devices[0]]) or 0 for stage in plan.stages]
    return tuple(tuple(Event(*row[1:]) for row in found[host] if row[0] == n) for n, host in enumerate(hosts))
