"""Train the same steps under a plan and in stock Keras, and compare."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from whale.executor.training import Loop, make_trainer
from whale.ir.plan import Plan
from whale.ir.results import Verification
from whale.profiler import keras_internals
from whale.profiler.user_code import blaming

RTOL, ATOL = 1e-4, 1e-5
_NOISE_ALLOWANCE = 10  # times what stock Keras shows against itself

Outcome = dict[str, np.ndarray]


def verify(model: keras.Model, plan: Plan, batches: Sequence[Any], progress: Callable[[str], None]) -> Verification:
    keras_internals.allocate(model.variables)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    with _restored(model):
        trainer = make_trainer(model, plan)
        run = Loop(trainer, plan, len(batches), progress).run(batches)
        ours = _outcome(model, run.losses, [trainer.value_of(weight).numpy() for weight in model.weights])
    del trainer
    progress("Training the same steps in stock Keras")
    stock = _train_stock(model, batches)
    failed = [name for name in stock if not np.allclose(ours[name], stock[name], RTOL, ATOL)]
    if failed:
        # Where the true gradient is zero, Adam turns rounding into steps. Stock Keras then differs from itself too.
        progress("Measuring stock Keras's own rounding")
        nudged = _train_stock(model, batches, nudge=np.random.default_rng(0))
        noise = {name: _NOISE_ALLOWANCE * _difference(nudged[name], stock[name]) for name in failed}
        failed = [name for name in failed if not np.allclose(ours[name], stock[name], RTOL, ATOL + noise[name])]
    differences = {name: _difference(ours[name], stock[name]) for name in stock}
    worst = max(differences, key=lambda name: np.nan_to_num(differences[name], nan=np.inf))
    reference = tuple(map(float, stock["the losses"]))
    return Verification(plan, not failed, len(batches), differences[worst], worst, tuple(failed), run.losses, reference)


def _outcome(model: keras.Model, losses: Sequence[float], weights: Sequence[np.ndarray]) -> Outcome:
    outcome = {"the losses": np.array(losses)}
    for number, (weight, value) in enumerate(zip(model.weights, weights, strict=True)):
        outcome[f"{weight.path} ({number})" if weight.path in outcome else weight.path] = np.asarray(value, np.float64)
    return outcome


def _difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.max(np.abs(first - second), initial=0))


def _train_stock(model: keras.Model, batches: Sequence[Any], nudge: np.random.Generator | None = None) -> Outcome:
    """With `nudge`, start from weights that are off by one rounding error."""
    with _restored(model), blaming("Stock Keras failed to train the model", "Check that `fit` works on this data"):
        for weight in model.trainable_weights if nudge else ():
            assert nudge is not None
            value = weight.numpy()
            weight.assign(np.nextafter(value, value * nudge.choice([0, 2], value.shape).astype(value.dtype)))
        losses = []
        for batch in batches:
            model.reset_metrics()
            losses.append(model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch), return_dict=True)["loss"])
        return _outcome(model, losses, model.get_weights())


@contextmanager
def _restored(model: keras.Model) -> Iterator[None]:
    variables = [*model.variables, *model.optimizer.variables]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
