"""One step for one shape of batch: this host's routines, and the order in which they run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import accumulate

import keras
import tensorflow as tf

from whale.executor import agreement
from whale.executor.backward import LOSS_SCALE, Backward, build_reduce
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.forward import FIRST_ROW, Forward, build_start
from whale.executor.gradients import Arriving, PassGradients
from whale.executor.lanes import Lanes, Task, plan_lanes
from whale.executor.linking import Function, Values, link
from whale.executor.metrics import Metrics
from whale.executor.reduction import Accumulators
from whale.executor.results import Results, whole_home
from whale.executor.routine import Routine
from whale.executor.segments import Compiler
from whale.executor.transfers import build_transfer
from whale.executor.update import Updater, own_update
from whale.ir.plan import Event
from whale.ir.program import Program
from whale.ir.schedule import Action, Transfer
from whale.profiler.optimizer import Gradient, trace_update

Timeline = list[tuple[int, Event]]  # each event with its stage, in seconds of the clock


class Step:
    """Without an optimizer, or a gradient in a step that the user wrote, it runs the forward passes only."""

    def __init__(self, context: Context, optimizer: keras.Optimizer | None, program: Program) -> None:
        self.program, self.trace, self.network = program, context.trace, context.meshes.network
        agreement.check_same_graph(self.trace.capture, self.network)
        trains = bool(self.trace.own.passes if self.trace.own else optimizer)
        schedule = program.schedule() if trains else program.schedule().forward_only()
        order, sizes = schedule.in_one_order(), program.assignment.micro_batches(program.graph.batch_size)
        self.programs = micro_batch_programs(program)
        stages = [stage for stage in range(len(program.stages)) if context.meshes.takes_part(stage)]
        accumulators = {stage: Accumulators(context, program, stage) for stage in stages if trains}
        self.metrics = Metrics(context, self.trace.metrics, self.programs) if self.trace.metrics else None
        self.routines = _build_routines(context, self.programs, order, stages, accumulators, self.metrics)
        self.start = build_start(context, program, list(accumulators.values()) if len(sizes) > 1 else [])
        self.update = self.trace.own.update.capture if self.trace.own else None  # or else the optimizer's, if any
        self.end = self._build_end(context, optimizer)
        placed = [(place, self.routines[task]) for place, task in enumerate(order) if task in self.routines]
        agreement.check_one_order([(-1, self.start), *placed, (len(order), self.end)], self.network)
        on_gpus = "GPU" in context.meshes.names[program.meshes[0].devices[0]]
        self._lanes = plan_lanes(list(self.routines), len(schedule.actions), on_gpus)
        with tf.device(HOST_DEVICE):
            self._first_rows = [tf.constant(row, tf.int64) for row in accumulate(sizes[:-1], initial=0)]
        self.compiler = Compiler()
        # With nothing to schedule, the routines become one function. Its kernels then reuse their inputs' memory,
        # and a weight's update need not wait for the other gradients.
        self._whole: Function | None = None
        if len(sizes) == len(program.stages) == 1:
            self._whole = link([self.start, *self.routines.values(), self.end], self.network, self.compiler)
        else:
            _ = self._functions

    def _build_end(self, context: Context, optimizer: keras.Optimizer | None) -> Routine:
        offered: list[Values] = [{} for _ in self.programs]
        for task, routine in self.routines.items():
            if isinstance(task, Action):
                offered[task.micro_batch].update(routine.outputs)
        builder = context.builder("end")
        with builder.graph.as_default():
            results = Results(context, builder, self.programs, offered)
            # Assignments wait for the assertions, whose transfers must therefore not wait for the update's.
            early = self.metrics.collect(results) if self.metrics and self.trace.asserts else None
            if self.trace.own:
                passes = [PassGradients(context, self.programs, results.take) for _ in self.trace.own.passes]
                own, updater = own_update(context, self.program, passes, partial(_arriving, results))
                updater.finish(builder, results, own.reported)
            elif optimizer:
                updater = _optimizers_update(context, results, optimizer)
                updater.finish(builder, results)
                self.update = updater.capture
            else:
                results.collect()
            if self.metrics:
                builder.outputs.update(self.metrics.collect(results) if early is None else early)
                self.metrics.guard(builder)
        return builder.build()

    @cached_property
    def _functions(self) -> dict[Routine, Function]:
        routines = dict.fromkeys((self.start, *self.routines.values(), self.end))
        return {routine: link([routine], self.network, self.compiler) for routine in routines}

    def __call__(
        self, tensors: Sequence[tf.Tensor], loss_scale: tf.Tensor | None, timeline: Timeline | None = None
    ) -> Values:
        shared: Values = {("host", number): t for number, t in zip(self.program.graph.inputs, tensors, strict=True)}
        shared[LOSS_SCALE] = loss_scale
        if self._whole and timeline is None:
            return self._whole({**shared, FIRST_ROW: self._first_rows[0]})
        shared.update(self._functions[self.start](shared))
        by_micro_batch = [{**shared, FIRST_ROW: row} for row in self._first_rows]
        events: Timeline = []
        Lanes(lambda task: self._perform(task, by_micro_batch, events)).run(self._lanes, self.network)
        for number, values in enumerate(by_micro_batch):
            shared.update(((number, *key), tensor) for key, tensor in values.items())
        started = time.perf_counter()
        results = self._functions[self.end](shared)
        if timeline is not None:
            update = Event("update", None, started, time.perf_counter())
            timeline += [*events, *((stage, update) for stage in range(len(self.program.stages)))]
        return results

    def _perform(self, task: Task, by_micro_batch: list[Values], events: Timeline) -> None:
        routine, started = self.routines[task], time.perf_counter()
        values = by_micro_batch[(task.source if isinstance(task, Transfer) else task).micro_batch]
        values.update(self._functions[routine](values))
        spent = routine.consumed
        if isinstance(task, Action):
            number = None if task.kind == "reduce" else task.micro_batch
            events.append((task.stage, Event(task.kind, number, started, time.perf_counter())))
            if task.kind == "forward" and (backward := self.routines.get(task._replace(kind="backward"))):
                spent -= backward.consumed
        for key in spent:
            del values[key]


def micro_batch_programs(program: Program) -> list[Program]:
    """A program for each micro-batch, given that of the first."""
    *sizes, rest = program.assignment.micro_batches(program.graph.batch_size)
    last = program if rest == program.rows else Program(program.structure, program.assignment, rest, program.stored)
    return [program] * len(sizes) + [last]


def _arriving(results: Results, tensor: int) -> Arriving:
    return Arriving(whole_home(results.programs[0], tensor), partial(results.whole, tensor))


def _optimizers_update(context: Context, results: Results, optimizer: keras.Optimizer) -> Updater:
    program, variables = results.programs[0], context.trace.variables
    gradients = PassGradients(context, results.programs, results.take)
    with tf.init_scope():
        trace = trace_update(optimizer, [Gradient(variables[at], rows) for at, rows in gradients.row_counts.items()])
    assigned = {
        id(variable): _arriving(results, record.assigned)
        for variable, record in zip(variables, program.graph.variables, strict=True)
        if record.assigned is not None
    }
    return Updater(context, program, trace, gradients.arriving(gradients.row_counts), assigned)


def _build_routines(
    context: Context,
    programs: Sequence[Program],
    order: Sequence[Task],
    stages: Sequence[int],
    accumulators: dict[int, Accumulators],
    metrics: Metrics | None,
) -> dict[Task, Routine]:
    """Return the routine of each task in which this host takes part."""

    @cache
    def passes(program: Program, stage: int) -> tuple[Routine, ...]:
        """A stage's forward routine and, when training, its two backward routines.

        A fourth makes the weights' gradients, where the schedule puts those off.
        """
        forward = Forward(context, program, stage)
        if metrics:
            metrics.add_to(forward)
        backward = Backward(context, forward, accumulators[stage]).build() if accumulators else ()
        return forward.builder.build(), *backward

    transfer = cache(lambda program, source, target: build_transfer(context, program, source, target))
    routines: dict[Task, Routine] = {}
    for task in order:
        if isinstance(task, Transfer):
            if task.source.stage in stages or task.target.stage in stages:
                routines[task] = transfer(programs[task.source.micro_batch], task.source.stage, task.target.stage)
        elif task.stage in stages:
            kind, stage, number = task
            if kind == "reduce":
                routines[task] = build_reduce(context, programs[0], stage, accumulators[stage])
            else:
                which = {"forward": 0, "weights": 3}.get(kind, 1 + (number == len(programs) - 1))
                routines[task] = passes(programs[number], stage)[which]
    return routines
