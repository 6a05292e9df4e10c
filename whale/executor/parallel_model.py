"""A drop-in for a Keras model. Keras's own `fit`, `evaluate` and `predict` loops drive Whale's steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from whale.errors import WhaleError
from whale.executor.devices import HOST_DEVICE
from whale.executor.feeding import same_batch
from whale.executor.network import Network, checksum
from whale.executor.trainer import Trainer
from whale.executor.training import make_trainer
from whale.ir.plan import Plan
from whale.profiler import keras_internals
from whale.profiler.batches import labelled, spec_of, tensors_of
from whale.profiler.trace import Mode, trace_model

# What Keras's loops and callbacks read that holds no weight. Any other attribute gathers the weights first.
_WITHOUT_WEIGHTS = {
    *("name", "built", "compiled", "loss", "optimizer", "jit_compile", "distribute_strategy", "summary", "to_json"),
    *("metrics", "metrics_names", "reset_metrics", "get_metrics_result", "count_params", "input_shape", "output_shape"),
}
_WITHOUT_OPTIMIZER = {"get_weights", "set_weights", "weights", "trainable_weights", "layers", "get_layer"}


class ParallelModel:
    """What `whale.parallelize` returns. It plans at the first batch, and then has that plan as `plan`.

    The weights live in shards on the devices. Reaching for them (`get_weights`, `layers`, `save`, ...) gathers them
    into the Keras model, and whatever you change there goes back to the devices at the next step.
    """

    fit, evaluate, predict = keras.Model.fit, keras.Model.evaluate, keras.Model.predict
    train_on_batch, test_on_batch = keras.Model.train_on_batch, keras.Model.test_on_batch
    predict_on_batch = keras.Model.predict_on_batch
    steps_per_execution = 1

    def __init__(self, model: keras.Model, choose: Callable[[Any], Plan]) -> None:
        self._model, self._choose = model, choose
        self.plan: Plan | None = None
        self._trainer: Trainer | None = None
        self._compiled_as: object = None
        self._stale = {False, True}  # which of the Keras model's parts are behind: the weights, or with the optimizer
        self._exposed: bool | None = None  # the same, for the parts that may have been changed there
        self._update_metrics = tf.function(self._metrics, reduce_retracing=True, autograph=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_model":
            raise AttributeError(name)
        holds_weights = not name.startswith("_") and name not in _WITHOUT_WEIGHTS
        if holds_weights and (hasattr(type(self._model), name) or name in vars(self._model)):
            self._gather(name not in _WITHOUT_OPTIMIZER)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("trainable", "optimizer", "jit_compile"):
            setattr(self.keras_model, name, value)
        else:
            object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the Keras model on one device. `predict` runs under the plan."""
        self._gather(False)
        return self._model(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._write(self._model.save, *args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        self._write(self._model.save_weights, *args, **kwargs)

    def _write(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Of several hosts the first writes, and the others wait for it."""
        self._gather(True)
        with Network.current.failing_together():
            if Network.current.rank == 0:
                write(*args, **kwargs)
            Network.current.meet("saving of the model")

    @property
    def keras_model(self) -> keras.Model:
        """The plain Keras model, with the current weights and optimizer state."""
        self._gather(True)
        return self._model

    def _gather(self, with_optimizer: bool) -> None:
        if self._trainer is None:
            keras_internals.allocate(self._model.variables)
            return
        if with_optimizer in self._stale:
            self._take_changes()
            self._trainer.write_back(with_optimizer)
            self._stale -= {False, with_optimizer}
        self._exposed = with_optimizer or bool(self._exposed)

    def _take_changes(self) -> None:
        if self._trainer and self._exposed is not None:
            self._trainer.reload(self._exposed)
        self._exposed = None

    def _ready(self, batch: Any, mode: Mode) -> Trainer:
        """Plan at the first batch, and again after `compile` or a change in what is trainable."""
        if self._trainer is None or (self._exposed is not None and self._compiled_as != self._compilation()):
            if self._trainer:
                self._gather(True)
            spec = labelled(self._model, spec_of(batch)) if mode == "predict" else spec_of(batch)
            with Network.current.failing_together():
                self.plan = self._choose(spec)
                trainer = make_trainer(self._model, self.plan)
                trainer.place(trace_model(self._model, spec))
            self._trainer, self._compiled_as, self._exposed = trainer, self._compilation(), None
            self._update_metrics = tf.function(self._metrics, reduce_retracing=True, autograph=False)
        self._take_changes()
        self._stale = {False, True}
        return self._trainer

    def _compilation(self) -> object:
        model = self._model
        return model.optimizer, model.metrics[:1], [id(weight) for weight in model.trainable_weights], model.jit_compile

    def _step(self, iterator: Iterator[Any], mode: Mode) -> dict[str, Any]:
        batch = _shared(next(iterator), mode)
        trainer = self._ready(batch, mode)
        if trainer.network.size > 1 and mode == "train":
            self._check_rate(trainer.network)
        wanted = keras_internals.has_metrics(self._model)
        loss, predictions = trainer.run(batch, mode, wanted)
        masks = keras.tree.map_structure(keras_internals.mask_of, predictions)
        with tf.device(HOST_DEVICE):
            return self._update_metrics(batch if wanted else tensors_of(batch)[:1], loss, predictions, masks)

    def _check_rate(self, network: Network) -> None:
        """Each host's callbacks set its own copy, and replicas would drift apart unnoticed."""
        rates = network.meet("learning rate", checksum(np.asarray(self._model.optimizer.learning_rate)))
        if len(set(rates)) > 1:
            raise WhaleError("The hosts' learning rates differ. Give all the same callbacks, which decide by the logs.")

    def _metrics(self, batch: Any, loss: tf.Tensor, predictions: Any, masks: Any) -> dict[str, Any]:
        """Metrics see the whole batch's predictions, on the host, so every kind has one device's value."""
        keras_internals.track_loss(self._model, loss, tf.shape(tensors_of(batch)[0])[0])
        if predictions is None:
            return self._model.get_metrics_result()
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        masked = keras.tree.map_structure(keras_internals.with_mask, predictions, masks)
        return self._model.compute_metrics(x, y, masked, sample_weight=weights)

    def train_function(self, iterator: Iterator[Any]) -> dict[str, Any]:
        return self._step(iterator, "train")

    def test_function(self, iterator: Iterator[Any]) -> dict[str, Any]:
        keras_internals.refuse_own_step(self._model, "test_step")
        return self._step(iterator, "evaluate")

    def predict_function(self, batches: list[Any]) -> Any:
        keras_internals.refuse_own_step(self._model, "predict_step")
        batch = _shared((keras.utils.unpack_x_y_sample_weight(batches[0])[0],), "predict")
        return self._ready(batch, "predict").run(batch, "predict", True).predictions

    def make_train_function(self, force: bool = False) -> None:
        """Keras's loops call this first. Whale compiles a step when it meets its shape."""

    make_test_function = make_predict_function = make_train_function


def _shared(batch: Any, mode: Mode) -> Any:
    with tf.device(HOST_DEVICE):
        batch = keras.tree.map_structure(lambda value: value if value is None else tf.convert_to_tensor(value), batch)
    return same_batch(Network.current, f"next batch to {mode}", batch, batch)
