"""One step for one shape of batch: its routines, and a thread for each mesh that follows the schedule."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import accumulate

import keras
import tensorflow as tf

from whale.executor.backward import LOSS_SCALE, Backward, build_reduce
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.forward import FIRST_ROW, Forward, build_start
from whale.executor.partition import Key
from whale.executor.reduction import Accumulators
from whale.executor.results import Results
from whale.executor.routine import Routine
from whale.executor.update import apply_optimizer
from whale.ir.plan import Event
from whale.ir.program import Program
from whale.ir.schedule import Action

Values = dict[Key, tf.Tensor]
Timeline = list[tuple[int, Event]]  # each event with its stage, in seconds of the clock


class Step:
    """Without an optimizer it runs the forward passes only."""

    def __init__(self, context: Context, optimizer: keras.Optimizer | None, program: Program) -> None:
        self.program, self.trace, self.network = program, context.trace, context.meshes.network
        self.schedule = program.schedule() if optimizer else program.schedule().forward_only()
        self.schedule.check()
        sizes = program.assignment.micro_batches(program.graph.batch_size)
        last = (
            program
            if sizes[-1] == sizes[0]
            else Program(program.structure, program.assignment, sizes[-1], program.stored)
        )
        programs, stages = [program] * (len(sizes) - 1) + [last], range(len(program.stages))
        self.programs = programs  # by micro-batch
        accumulators = [Accumulators(context, program, stage) for stage in stages] if optimizer else []
        built = {found: _build_passes(context, found, accumulators) for found in dict.fromkeys(programs)}
        self.routines: dict[Action, Routine] = {}
        offered: list[Values] = [{} for _ in sizes]
        for action in (action for actions in self.schedule.actions for action in actions):
            kind, stage, number = action
            if kind == "reduce":
                routine = build_reduce(context, program, stage, accumulators[stage])
            else:
                routine = built[programs[number]][stage][0 if kind == "forward" else 1 + (number == len(sizes) - 1)]
            self.routines[action] = routine
            offered[number].update(zip(routine.outputs, routine.results, strict=True))
        self.start = build_start(context, program, accumulators if len(sizes) > 1 else [])
        builder = context.builder("end")
        with builder.graph.as_default():
            results = Results(context, builder, programs, offered)
            builder.effects += apply_optimizer(context, results, optimizer) if optimizer else []
            results.collect()
        self.end = builder.build()
        with tf.device(HOST_DEVICE):
            self._first_rows = [tf.constant(row, tf.int64) for row in accumulate(sizes[:-1], initial=0)]
        # With nothing to schedule, the routines become one function. Its kernels then reuse their inputs' memory,
        # and a weight's update need not wait for the other gradients.
        self._is_one_function = len(sizes) == len(stages) == 1
        self._function: Callable[..., Values] | None = None

    def __call__(
        self, tensors: Sequence[tf.Tensor], loss_scale: tf.Tensor | None, timeline: Timeline | None = None
    ) -> Values:
        if timeline is not None or not self._is_one_function:
            return self._run(tensors, loss_scale, timeline)
        if self._function is None:
            self._function = tf.function(self._run, autograph=False).get_concrete_function(tensors, loss_scale, None)
        return self._function(tensors, loss_scale, None)

    def _run(self, tensors: Sequence[tf.Tensor], loss_scale: tf.Tensor | None, timeline: Timeline | None) -> Values:
        shared: Values = {("host", number): t for number, t in zip(self.program.graph.inputs, tensors, strict=True)}
        shared[LOSS_SCALE] = loss_scale
        shared.update(self.start.call(shared))
        run = _Run(self, [{**shared, FIRST_ROW: row} for row in self._first_rows])
        run.all_meshes()
        for number, values in enumerate(run.values):
            shared.update(((number, *key), tensor) for key, tensor in values.items())
        started = time.perf_counter()
        results = self.end.call(shared)
        if timeline is not None:
            update = Event("update", None, started, time.perf_counter())
            timeline += [*run.events, *((stage, update) for stage in range(len(self.program.stages)))]
        return results


def _build_passes(context: Context, program: Program, accumulators: list[Accumulators]) -> list[tuple[Routine, ...]]:
    """For each stage: its forward routine and, when training, its two backward routines."""
    forwards: list[Forward] = []
    for index in range(len(program.stages)):
        forwards.append(Forward(context, program, index, forwards))
    backwards: dict[int, tuple[Routine, ...]] = {}
    returned: Values = {}
    for index, found in reversed(list(enumerate(accumulators))):
        backward = Backward(context, forwards[index], found, returned)
        backwards[index] = backward.build()
        returned.update(backward.builder.outputs)
    return [(forward.builder.build(), *backwards.get(forward.index, ())) for forward in forwards]


class _Run:
    """The values and the progress of one step. TensorFlow releases Python's lock while a routine runs.

    Every host follows every mesh's list, since it may send to that mesh. Another thread for the mesh moves the
    activations that come from other hosts, so that they travel while the mesh computes.
    """

    def __init__(self, step: Step, values: list[Values]) -> None:
        self._step, self.values = step, values
        self.events: Timeline = []
        self._changed = threading.Condition()
        self._done: set[object] = set()
        self._stopped = False

    def all_meshes(self) -> None:
        lists = self._step.schedule.actions
        lanes = [(self._compute, actions) for actions in lists]
        arriving = (tuple(action for action in actions if self._step.routines[action].arrivals) for actions in lists)
        lanes += [(self._arrive, actions) for actions in arriving if actions]
        if len(lanes) == 1:
            self._follow(*lanes[0])
            return
        # The other hosts hear of a failure before the pool is joined, or a thread would wait in a transfer for ever.
        with ThreadPoolExecutor(len(lanes), "whale-mesh") as pool, self._step.network.failing_together():
            try:
                futures = [pool.submit(self._follow, *lane) for lane in lanes]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:  # after a failure or Ctrl-C, no mesh may wait for ever
                with self._changed:
                    self._stopped = True
                    self._changed.notify_all()

    def _follow(self, perform: Callable[[Action], object], actions: Sequence[Action]) -> None:
        for action in actions:
            needed: list[object] = [*self._step.schedule.waits_for(action)]
            if perform == self._compute and self._step.routines[action].arrivals:
                needed.append(("arrived", action))
            with self._changed:
                while not self._stopped and not self._done.issuperset(needed):
                    self._changed.wait()
                if self._stopped:
                    return
            done = perform(action)
            with self._changed:
                self._done.add(done)
                self._changed.notify_all()

    def _arrive(self, action: Action) -> object:
        arrivals, values = self._step.routines[action].arrivals, self.values[action.micro_batch]
        assert arrivals is not None
        values.update(arrivals(values))
        return "arrived", action

    def _compute(self, action: Action) -> object:
        routine, values, started = self._step.routines[action], self.values[action.micro_batch], time.perf_counter()
        values.update(routine.call(values))
        number = None if action.kind == "reduce" else action.micro_batch
        self.events.append((action.stage, Event(action.kind, number, started, time.perf_counter())))
        backward = self._step.routines.get(action._replace(kind="backward")) if action.kind == "forward" else None
        for key in routine.consumed - backward.consumed if backward else routine.consumed:
            values.pop(key, None)  # another host may hold it
        return action
