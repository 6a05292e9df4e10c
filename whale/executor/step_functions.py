"""What Keras's loops call for each step of a parallel model: plan if needed, run the batch, update the metrics."""

from __future__ import annotations

import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.executor.data_shards import Examples
from whale.executor.devices import HOST_DEVICE
from whale.executor.feeding import same_batch
from whale.executor.lengths import Lengths
from whale.executor.network import Network
from whale.executor.step import Timeline
from whale.executor.step_cache import AnyStep
from whale.executor.trainer import Outcome, Trainer
from whale.executor.training import make_trainer
from whale.ir.plan import Plan
from whale.ir.strategy import Savers
from whale.profiler import keras_internals, overrides
from whale.profiler.batches import resized, spec_of, tensors_of
from whale.profiler.keras_internals import Trainability
from whale.profiler.settings import Settings
from whale.profiler.trace import Mode, trace_model

# From a batch's shapes and what is to be done with it. Given a plan too, it only prices that, on this host alone.
Choose = Callable[..., Plan]


class StepFunction(NamedTuple):
    """Stands for Keras's `train_function`, `test_function` or `predict_function`, which is `stock`."""

    steps: StepFunctions
    mode: Mode
    stock: object

    def __call__(self, data: Any) -> Any:
        return self.steps.predict(data) if self.mode == "predict" else self.steps.fit_or_evaluate(data, self.mode)


class StepFunctions:
    """A change to the model's Python attributes, or to what is trainable, counts when Keras would trace anew."""

    def __init__(self, model: keras.Model, choose: Choose) -> None:
        self.model, self._choose = model, choose
        self.examples: dict[Mode, Examples] = defaultdict(Examples)
        self._plan_made: Plan | None = None
        self._lengths: Lengths | None = None
        self._planned_mode: Mode | None = None
        self._trainer: Trainer | None = None
        self._stock: dict[Mode, object] = {}  # Keras's own function for each mode, when Whale last ran that mode
        self._compiled_as: object = None
        self._planned_for: Trainability | None = None
        self._traced_with: dict[object, Trainability] = {}  # for each signature that Keras would have traced
        self._settings: dict[Mode, dict[str, Settings]] = {}  # the same
        self._metric_updates: dict[Mode, Callable[..., dict[str, Any]]] = {}

    @property
    def plan(self) -> Plan | None:
        """Its estimate is for the longest batch so far."""
        if self._plan_made and self._lengths and self._planned_for and self._lengths.has_grown:
            with self._planned_for.restored():
                self._plan_made = self._choose(self._lengths.priced(), self._planned_mode, self._plan_made)
        return self._plan_made

    @property
    def trainer(self) -> Trainer:
        assert self._trainer is not None
        return self._trainer

    def is_ready(self, batch: Any) -> bool:
        """Whether the training step for this batch is compiled."""
        wanted = keras_internals.has_metrics(self.model)
        return self._trainer is not None and self._trainer.is_compiled(batch, "train", wanted)

    def prepare(self, batch: Any, dataset_spec: Any = None) -> AnyStep:
        """Plan if needed, and compile the training step for this batch."""
        self._keep_up(batch, "train", dataset_spec)
        with self._as_keras_traced(batch, "train", dataset_spec):
            return self.trainer.step_for(batch, "train", keras_internals.has_metrics(self.model))

    def fit_or_evaluate(self, iterator: Iterator[Any], mode: Mode) -> dict[str, Any]:
        logs = None
        for found in itertools.islice(iterator, self.model.steps_per_execution):
            _, logs = self.step(self._shared(found, mode), mode, getattr(iterator, "element_spec", None))
        if logs is None:
            self.examples[mode].end_pass(Network.current)
            raise StopIteration
        return logs

    def step(
        self, batch: Any, mode: Mode, dataset_spec: Any = None, timeline: Timeline | None = None
    ) -> tuple[tf.Tensor | None, dict[str, Any]]:
        """Run one batch that all hosts have agreed on. Return its own loss, and Keras's logs."""
        wanted = keras_internals.has_metrics(self.model)
        loss, predictions, logs = self._run(batch, mode, wanted, dataset_spec, timeline)
        if logs is None:
            masks = keras.tree.map_structure(keras_internals.mask_of, predictions)
            needed = batch if wanted else tensors_of(batch)[:1]
            with tf.device(HOST_DEVICE):
                logs = self._metric_updates[mode](needed, loss, predictions, masks)
        return loss, logs

    def predict(self, batches: list[Any]) -> Any:
        if not keras_internals.has_own_step(self.model, "predict"):
            batches = [(keras.utils.unpack_x_y_sample_weight(batch)[0],) for batch in batches]
        found = [self._run(self._shared(batch, "predict"), "predict", True).predictions for batch in batches]
        with tf.device(HOST_DEVICE):
            return keras.tree.map_structure(_joined, *found) if found[1:] else found[0]

    def _shared(self, batch: Any, mode: Mode) -> Any:
        with tf.device(HOST_DEVICE):
            batch = keras.tree.map_structure(_as_tensor, batch)
        return same_batch(Network.current, f"next batch to {mode}", batch, batch, self.examples[mode])

    def _run(
        self, batch: Any, mode: Mode, with_predictions: bool, dataset_spec: Any = None, timeline: Timeline | None = None
    ) -> Outcome:
        self._keep_up(batch, mode, dataset_spec)
        assert self._trainer is not None
        is_compiled = self._trainer.is_compiled(batch, mode, with_predictions)
        with nullcontext() if is_compiled else self._as_keras_traced(batch, mode, dataset_spec):
            return self._trainer.run(batch, mode, with_predictions, timeline)

    @contextmanager
    def _as_keras_traced(self, batch: Any, mode: Mode, dataset_spec: Any) -> Iterator[None]:
        assert self._planned_for is not None
        settings = self._settings[mode].setdefault(repr(dataset_spec or spec_of(batch)), Settings(self.model))
        with self._planned_for.restored(), settings.restored():
            yield

    def _keep_up(self, batch: Any, mode: Mode, dataset_spec: Any) -> None:
        """Plan at the first batch, at the first batch to train on, and whenever Keras would train something else."""
        stock = vars(self.model)[overrides.function_name(mode)]
        is_new = stock is not self._stock.get(mode)
        if is_new:
            overrides.refuse_own_step(self.model, mode)
            overrides.refuse_other_execution(self.model)
        if mode == "train":
            if is_new:
                self._traced_with.clear()
            signature = repr(dataset_spec or spec_of(batch))
            wanted = self._traced_with.get(signature) or Trainability(self.model)
            if is_new or not (self._planned_for and wanted.is_like(self._planned_for)):
                with wanted.restored():
                    self._plan(spec_of(batch), mode)
            assert self._planned_for is not None
            self._traced_with[signature] = self._planned_for
        elif self._trainer is None or (is_new and self._compiled_as != self._compilation()):
            self._plan(spec_of(batch), mode)
        if mode == self._planned_mode and self._lengths and self._planned_for and self._lengths.outgrows(batch):
            with self._planned_for.restored():
                self._plan(self._lengths.longest, mode, is_batch_next=False)
        if is_new:
            assert self._trainer is not None
            self._trainer.forget(mode)
            self._settings[mode] = {}
            # TensorFlow would count the traces of all models' one method together, and warn of retracing.
            self._metric_updates[mode] = tf.function(partial(self._metrics), reduce_retracing=True, autograph=False)
            self._stock[mode] = stock

    def _plan(self, spec: Any, mode: Mode, is_batch_next: bool = True) -> None:
        with Network.current.failing_together():
            plan, earlier = self._choose(spec, mode), self._plan_made
            trainability = Trainability(self.model)  # only now, since planning builds a model that is not built
            is_same = earlier is not None and _decisions(plan) == _decisions(earlier) and mode == self._planned_mode
            is_same = is_same and self._planned_for is not None and trainability.is_like(self._planned_for)
            if not is_same or self._compiled_as != self._compilation():
                # The first trace decides how weights are stored. A batch that was planned for is traced next anyway.
                trace = None
                if not is_batch_next or tensors_of(spec)[0].shape[0] != plan.batch_size:
                    trace = trace_model(self.model, resized(spec, plan.batch_size), mode, mode == "predict")
                self._trainer, self._planned_for, self._compiled_as, self._plan_made = None, None, None, None
                gc.collect()  # so that each old shard is freed as soon as the new trainer has taken its values
                trainer = make_trainer(self.model, plan)
                if trace:
                    trainer.place(trace, mode)
                self._trainer = trainer
        self._plan_made, self._planned_mode, self._lengths = plan, mode, Lengths(spec, plan, mode == "train")
        self._planned_for, self._compiled_as = trainability, self._compilation()

    def _compilation(self) -> object:
        model = self.model
        compiled = getattr(model, "optimizer", None), keras_internals.loss_tracker(model)
        return *compiled, [id(weight) for weight in model.weights], model.jit_compile

    def _metrics(self, batch: Any, loss: tf.Tensor, predictions: Any, masks: Any) -> dict[str, Any]:
        """Metrics that the step could not trace see the whole batch's predictions, on the host."""
        with tf.device(HOST_DEVICE):  # or TensorFlow would place their ops on the first GPU
            keras_internals.track_loss(self.model, loss, tf.shape(tensors_of(batch)[0])[0])
            if predictions is None:
                return self.model.get_metrics_result()
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            masked = keras.tree.map_structure(keras_internals.with_mask, predictions, masks)
            return self.model.compute_metrics(x, y, masked, sample_weight=weights)


def _decisions(plan: Plan) -> object:
    stages = [replace(stage, estimate=None) for stage in plan.stages]
    return plan.batch_size, plan.micro_batch_samples, plan.schedule, Savers.of(plan), plan.runtime, stages


def _joined(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, 0) if parts[0].shape.rank else tf.stack(parts)


def _as_tensor(value: Any) -> Any:
    """Keras passes a generator's None as an Optional. Ragged and sparse tensors are refused later, by name."""
    if value is None or isinstance(value, tf.experimental.Optional):
        return None
    return value if isinstance(value, tf.RaggedTensor | tf.SparseTensor) else tf.convert_to_tensor(value)
