"""One training step for one shape of batch: the routines, and a thread for each stage that follows the schedule."""

from __future__ import annotations

import threading
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import accumulate

import keras
import tensorflow as tf

from whale.executor.devices import HOST_DEVICE
from whale.executor.routine import Key
from whale.executor.stages import FIRST_ROW, LOSS_SCALE, Context, build_host_routine, build_stages
from whale.executor.update import LOSS, UpdateBuilder
from whale.ir.program import Program
from whale.ir.schedule import Action

Values = dict[Key, tf.Tensor]


class Step:
    def __init__(self, context: Context, optimizer: keras.Optimizer, program: Program) -> None:
        self.program = program
        self.schedule = program.schedule()
        self.schedule.check()
        sizes = program.assignment.micro_batches(program.graph.batch_size)
        programs = {program.rows: program}
        programs.setdefault(sizes[-1], Program(program.structure, program.assignment, sizes[-1], program.stored))
        built = {rows: build_stages(context, found) for rows, found in programs.items()}
        self.routines = [built[rows] for rows in sizes]
        self.host = build_host_routine(context, program)
        self.update = UpdateBuilder(context, optimizer, [programs[rows] for rows in sizes], self.routines).build()
        with tf.device(HOST_DEVICE):
            self._first_rows = [tf.constant(row, tf.int64) for row in accumulate(sizes[:-1], initial=0)]

    def __call__(self, tensors: Sequence[tf.Tensor], loss_scale: tf.Tensor) -> tf.Tensor:
        """Train on one batch, and return its loss."""
        shared: Values = {("host", number): t for number, t in zip(self.program.graph.inputs, tensors, strict=True)}
        shared[LOSS_SCALE] = loss_scale
        if self.host.outputs:
            shared.update(self.host(shared))
        run = _Run(self, [ChainMap({}, {FIRST_ROW: row}, shared) for row in self._first_rows])
        run.all_stages()
        for number, values in enumerate(run.values):
            shared.update(((number, *key), tensor) for key, tensor in values.maps[0].items())
        return self.update(shared)[LOSS]


class _Run:
    """The values and the progress of one step. TensorFlow releases Python's lock while a routine runs."""

    def __init__(self, step: Step, values: list[ChainMap[Key, tf.Tensor]]) -> None:
        self._step, self.values = step, values
        self._changed = threading.Condition()
        self._done: set[tuple[int, Action]] = set()
        self._stopped = False

    def all_stages(self) -> None:
        stages = range(len(self._step.schedule.actions))
        if len(stages) == 1:
            self._one_stage(0)
            return
        with ThreadPoolExecutor(len(stages), "whale-stage") as pool:
            futures = [pool.submit(self._one_stage, stage) for stage in stages]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:  # after a failure or Ctrl-C, no stage may wait for ever
                with self._changed:
                    self._stopped = True
                    self._changed.notify_all()

    def _one_stage(self, stage: int) -> None:
        for action in self._step.schedule.actions[stage]:
            needed = self._step.schedule.waits_for(stage, action)
            with self._changed:
                while not self._stopped and not self._done.issuperset(needed):
                    self._changed.wait()
                if self._stopped:
                    return
            routines, values = self._step.routines[action.micro_batch][stage], self.values[action.micro_batch]
            if action.kind == "forward":
                values.update(routines.forward(values))
                spent = set(routines.forward.inputs).difference(routines.backward.inputs)
            else:
                if routines.backward.outputs or routines.backward.graph.control_outputs:  # a frozen stage has neither
                    values.update(routines.backward(values))
                spent = set(routines.backward.inputs)
            for key in spent:
                values.maps[0].pop(key, None)
            with self._changed:
                self._done.add((stage, action))
                self._changed.notify_all()
