"""Train the same steps under a plan and in stock Keras, and compare."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from whale.executor.devices import HOST_DEVICE
from whale.executor.training import make_trainer
from whale.ir.plan import Plan
from whale.ir.results import Verification
from whale.profiler import keras_internals, optimizer
from whale.profiler.batches import spec_of
from whale.profiler.metrics import loss_names
from whale.profiler.models import plain_twin
from whale.profiler.trace import trace_model
from whale.profiler.user_code import blaming

RTOL, ATOL = 1e-4, 1e-5
_NOISE_ALLOWANCE = 10  # times what stock Keras shows against itself
_LOSSES = "the losses"
_STOCK_FAILED = "Stock Keras failed to train the model", "Check that `fit` works on this data"

Outcome = list[np.ndarray]  # the losses, then each weight


def verify(model: keras.Model, plan: Plan, batches: Sequence[Any], progress: Callable[[str], None]) -> Verification:
    """`batches` have been preprocessed, so that both sides see the same, also where the preprocessor is random."""
    with _without_tf32():
        progress(f"Training {len(batches)} steps under the plan")
        ours = _train_planned(model, plan, batches)
        progress("Training the same steps in stock Keras")
        reference = _reference(model, batches[0])
        stock = _train_stock(reference, batches)
        if _failures(ours, stock) and reference is not model:
            progress("Checking that the model is built the same each time")
            if _failures(_train_stock(_reference(model, batches[0]), batches), stock):
                reference, stock = model, _train_stock(model, batches)
        failed = _failures(ours, stock)
        if failed and _shapes(ours) == _shapes(stock):
            # Where the true gradient is zero, Adam turns rounding into steps. Stock Keras then differs from itself too.
            progress("Measuring stock Keras's own rounding")
            nudged = _train_stock(reference, batches, nudge=np.random.default_rng(0))
            failed = _failures(ours, stock, [_NOISE_ALLOWANCE * gap for gap in map(_difference, nudged, stock)])
    names = _names(model if len(ours) >= len(stock) else reference)
    differences = list(map(_difference, ours, stock))
    worst = int(np.argmax(np.nan_to_num(differences, nan=np.inf)))
    losses = tuple(ours[0].tolist()), tuple(stock[0].tolist())
    failures = tuple(names[number] for number in failed)
    return Verification(plan, not failed, len(batches), differences[worst], names[worst], failures, *losses)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """A GPU's default float32 products keep 10 bits, so their results depend on how the work is split."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _train_planned(model: keras.Model, plan: Plan, batches: Sequence[Any]) -> Outcome:
    trainer = make_trainer(model, plan)
    trace = trainer.step_for(batches[0]).trace
    with _restored([*trainer.state, *trace.variables, *(trace.metrics.variables if trace.metrics else ())]):
        losses = []
        for batch in batches:
            model.reset_metrics()
            losses.append(trainer.train(batch))
        is_logged = not trace.own or (trace.metrics and trace.metrics.own_losses)
        ours = _outcome(model, losses if is_logged else [])
    trainer.write_back()
    return ours


def _reference(model: keras.Model, batch: Any) -> keras.Model:
    """The model as its code builds it without Whale, or else the model itself. Its weights stay on the host."""
    with tf.device(HOST_DEVICE), blaming(*_STOCK_FAILED):
        twin = plain_twin(model)
        if twin is None or not {id(weight) for weight in twin.weights}.isdisjoint(map(id, model.weights)):
            return model
        built_first = {id(variable) for variable in twin.variables}
        if keras_internals.has_own_step(twin, "train"):
            trace_model(twin, spec_of(batch))  # builds it, and finds its optimizers
        elif not all(layer.built for layer in (twin, *keras_internals.layers_of(twin))):
            x = keras.utils.unpack_x_y_sample_weight(batch)[0]
            tf.function(lambda x: keras_internals.forward(twin, x, True)).get_concrete_function(x)
        # What waits for the first batch is drawn after the dataset was made, so from other random numbers.
        for theirs, ours in zip(twin.variables, model.variables, strict=False):
            if id(theirs) not in built_first and theirs.shape == ours.shape:
                theirs.assign(ours.numpy())
        if not keras_internals.has_own_step(twin, "train") and not twin.optimizer.built:
            twin.optimizer.build(twin.trainable_weights)
    return twin


def _train_stock(model: keras.Model, batches: Sequence[Any], nudge: np.random.Generator | None = None) -> Outcome:
    """With `nudge`, train weights that are off by one rounding error, and take that error off the result."""
    with _restored(optimizer.state_of(model)), _without_xla(model), blaming(*_STOCK_FAILED):
        errors = [(weight, _rounding_error(model, weight, nudge)) for weight in model.trainable_weights if nudge]
        for weight, error in errors:
            weight.assign(weight.numpy() + error)
        model.make_train_function()
        losses, iterator = [], iter(_as_dataset(batches))
        for _ in batches:
            model.reset_metrics()
            logs = model.train_function(iterator)
            if names := loss_names(logs):
                losses.append(sum(float(np.mean(logs[name])) for name in names))
        for weight, error in errors:
            weight.assign(weight.numpy() - error)
        return _outcome(model, losses)


def _as_dataset(batches: Sequence[Any]) -> tf.data.Dataset:
    """As in `fit`, one graph then serves all shapes, so its random ops go on where they stopped."""
    return functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches))


def _rounding_error(model: keras.Model, weight: keras.Variable, random: np.random.Generator) -> np.ndarray:
    """About one unit in the last place, at the lowest precision in which the model computes."""
    dtypes = {layer.compute_dtype for layer in keras_internals.layers_of(model)} | {weight.dtype}
    unit = 2.0**-8 if "bfloat16" in dtypes else 2.0**-11 if "float16" in dtypes else 2.0**-23
    value = np.asarray(weight.numpy())
    return np.asarray(value * unit * random.choice([-1, 1], value.shape), value.dtype)


@contextmanager
def _without_xla(model: keras.Model) -> Iterator[None]:
    """XLA draws other random numbers than TensorFlow's kernels do, and Whale always draws with those."""
    before = model.jit_compile, model.train_function, model.steps_per_execution
    model.jit_compile, model.train_function, model.steps_per_execution = False, None, 1
    try:
        yield
    finally:
        model.jit_compile, model.train_function, model.steps_per_execution = before


@contextmanager
def _restored(variables: Sequence[keras.Variable]) -> Iterator[None]:
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _outcome(model: keras.Model, losses: Sequence[float]) -> Outcome:
    return [np.array(losses), *(np.asarray(weight.numpy(), np.float64) for weight in model.weights)]


def _names(model: keras.Model) -> list[str]:
    names = [_LOSSES]
    for number, weight in enumerate(model.weights):
        names.append(f"{weight.path} ({number})" if weight.path in names else weight.path)
    return names


def _shapes(outcome: Outcome) -> list[tuple[int, ...]]:
    return [values.shape for values in outcome]


def _failures(ours: Outcome, stock: Outcome, noise: Sequence[float] | None = None) -> list[int]:
    """The positions at which two outcomes differ, or that only one has."""

    def agrees(at: int) -> bool:
        if at >= min(len(ours), len(stock)) or ours[at].shape != stock[at].shape:
            return False
        return np.allclose(ours[at], stock[at], RTOL, ATOL + (noise[at] if noise else 0))

    return [at for at in range(max(len(ours), len(stock))) if not agrees(at)]


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    """Against a weight of another shape, the difference is the weight itself."""
    return float(np.max(np.abs(first - second if first.shape == second.shape else first), initial=0))
