"""Evaluate and predict under a plan, through the model's own `evaluate` and `predict`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.executor.fitting import plain, reading
from whale.executor.parallel_model import ParallelModel
from whale.profiler.keras_data import Source
from whale.profiler.user_code import blaming


def load_weights(model: keras.Model, path: Path) -> None:
    failure = blaming(
        f"The weights in {path} do not load into {model.name}", "Name the model that they were saved from"
    )
    model.built = True  # it has been traced, but one with its own step and no `call` does not count as built
    with failure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.load_weights(path)


def evaluate(model: ParallelModel, data: Source, steps: int | None, progress: Callable[[str], None]) -> dict[str, Any]:
    counting = _AfterBatch(lambda batch, _: progress(_batch(batch, data, steps)))
    with blaming("Evaluation failed", "Check that `evaluate` works on this data"), reading(data):
        return plain(model.evaluate(data.dataset, steps=steps, callbacks=[counting], verbose=0, return_dict=True))


def predict(
    model: ParallelModel, data: Source, steps: int | None, progress: Callable[[str], None], output: Path | None
) -> Any:
    """Predictions that `output` could not hold are refused as soon as that shows."""

    def after_batch(batch: int, outputs: dict[str, Any]) -> None:
        progress(_batch(batch, data, steps))
        if output and output.suffix == ".npy" and (count := len(keras.tree.flatten(outputs))) > 1:
            raise InputError(f"{model.name} has {count} outputs, and a .npy file holds one. Name a .npz file.")

    with blaming("Prediction failed", "Check that `predict` works on this data"), reading(data):
        found = model.predict(data.dataset, steps=steps, callbacks=[_AfterBatch(after_batch)], verbose=0)
    if output and any(isinstance(values, tf.RaggedTensor) for values in keras.tree.flatten(found)):
        raise InputError(
            "The batches' predictions differ in length, so they make no array. Pad the data to one length."
        )
    return found


class _AfterBatch(keras.callbacks.Callback):
    def __init__(self, look: Callable[[int, dict[str, Any]], None]) -> None:
        super().__init__()
        self._look, self._has_looked = look, False

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._has_looked = True
        self._look(batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        if not self._has_looked:
            raise InputError("The dataset is empty. With drop_remainder, it needs at least one full batch.")

    on_predict_batch_end, on_predict_end = on_test_batch_end, on_test_end


def _batch(batch: int, data: Source, steps: int | None) -> str:
    total = steps or data.count
    return f"Batch {batch + 1}" + (f" of {total}" if total else "")


def by_name(model: keras.Model, predictions: Any) -> dict[str, np.ndarray]:
    """Each output as an array that NumPy alone can read back."""
    found = keras.tree.flatten_with_path(predictions)
    names = [".".join(map(str, path)) or "predictions" for path, _ in found]
    if isinstance(predictions, list | tuple) and len(set(getattr(model, "output_names", ()))) == len(found):
        names = model.output_names
    return {name: _plain_array(values) for name, (_, values) in zip(names, found, strict=True)}


def _plain_array(values: np.ndarray) -> np.ndarray:
    if values.dtype == tf.bfloat16.as_numpy_dtype:
        return values.astype(np.float32)
    return values.astype(bytes) if values.dtype == object else values
