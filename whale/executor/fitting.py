"""What Keras's `fit` does around its steps: metrics, validation, callbacks and the history, in a resumable form."""

from __future__ import annotations

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from whale.errors import InputError
from whale.executor.callback_state import CallbackStates
from whale.executor.checkpoint_files import is_rate
from whale.executor.network import Network
from whale.executor.parallel_model import ParallelModel, steps_of
from whale.executor.stream import Place
from whale.profiler import keras_callbacks, keras_internals
from whale.profiler.keras_data import Source
from whale.profiler.user_code import blaming, load_function

_CALLBACKS = "It must take no arguments and return a list of Keras callbacks"
_PROGRESS, _METRICS, _OF_CALLBACK, _TABLE = "progress", "metrics", "callbacks/", "tables/"  # a checkpoint's extras

_log = logging.getLogger(__name__)


class FitOptions(NamedTuple):
    callbacks: Sequence[keras.callbacks.Callback] = ()
    validation: Source | None = None
    validation_steps: int | None = None
    steps_per_epoch: int | None = None


@dataclass
class Progress:
    epoch: int = -1  # from 0: the one that is open, or else the last
    batch: int = 0  # how many that epoch has had
    is_open: bool = False  # whether its validation and `on_epoch_end` are yet to come
    is_stopped: bool = False  # by a callback
    logs: dict[str, Any] | None = None  # of its last step
    history: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # each earlier epoch's number and logs


def open_callbacks(given: Any) -> list[keras.callbacks.Callback]:
    """`given` is a list of callbacks, a function that returns one, or the name of such a function."""
    if isinstance(given, str | os.PathLike):
        given = load_function(os.fspath(given))
    if callable(given) and not isinstance(given, keras.callbacks.Callback):
        with blaming("The callbacks function raised an error", _CALLBACKS):
            given = given()
    callbacks = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given)
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            what = f"the class {callback.__name__}" if isinstance(callback, type) else f"a {type(callback).__name__}"
            raise InputError(f"The callbacks hold {what}. Give a list of instances of keras.callbacks.Callback.")
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise InputError(
                "BackupAndRestore would resume without the data's position and the other callbacks' state. Leave it "
                "out, and pass --checkpoint-dir. A submitted job has checkpoints already."
            )
    return list(callbacks)


class _History(keras.callbacks.History):
    """Since it has hooks for the ends of batches, Keras calls those of all callbacks in order, and in this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.after_test_batch: Callable[[int], None] = lambda _: None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.after_test_batch(batch + 1)


class Fit:
    """All hosts run the callbacks, which may change the weights. Those that only write run on the first host alone."""

    def __init__(self, model: ParallelModel, options: FitOptions, params: Mapping[str, Any], can_resume: bool) -> None:
        self._model: keras.Model = model
        self.progress, self._options = Progress(), options
        self._network, self._history = Network.current, _History()
        self._active = [
            callback
            for callback in options.callbacks
            if self._network.rank == 0 or not keras_callbacks.is_for_first_host(callback)
        ]
        self._codes_rates = self._rates()
        kept, state = options.callbacks if can_resume else (), steps_of(model).trainer.state
        self._states = CallbackStates(kept, [model.keras_model, model], state)
        self._states.look()
        with _running_callbacks():
            self._hooks = keras.callbacks.CallbackList([*self._active, self._history], model=model, verbose=1, **params)

    def begin(self) -> None:
        self._model.stop_training = False
        with _running_callbacks():
            self._hooks.on_train_begin()
        self._states.look()
        self._settle()

    def begin_epoch(self) -> None:
        progress = self.progress
        progress.epoch, progress.batch, progress.is_open, progress.logs = progress.epoch + 1, 0, True, None
        self._model.reset_metrics()
        self._call(self._hooks.on_epoch_begin, progress.epoch)

    def begin_batch(self) -> None:
        if self._active:
            with _running_callbacks():
                self._hooks.on_train_batch_begin(self.progress.batch)

    def end_batch(self, logs: dict[str, Any]) -> None:
        self.progress.batch, self.progress.logs = self.progress.batch + 1, logs
        if self._options.callbacks:
            self._call(self._hooks.on_train_batch_end, self.progress.batch - 1, logs)

    @property
    def is_epoch_full(self) -> bool:
        return self._options.steps_per_epoch is not None and self.progress.batch >= self._options.steps_per_epoch

    def epoch_logs(self, goes_on: Callable[[int], bool]) -> dict[str, Any]:
        """The training metrics, and those of validation, which ends early if `goes_on` says so after a batch."""
        logs = keras_callbacks.epoch_logs(self._model, self.progress.logs or {})
        if (data := self._options.validation) is None:
            return logs

        batches = 0

        def after_batch(count: int) -> None:
            nonlocal batches
            batches = count
            self._model.stop_evaluating |= not goes_on(count)

        self._history.after_test_batch = after_batch
        with blaming("Validation failed", "Check that `evaluate` works on the validation data"), reading(data):
            found = self._model.evaluate(
                data.dataset, steps=self._options.validation_steps, callbacks=self._hooks, return_dict=True
            )
        if not batches:
            epoch = self.progress.epoch + 1
            raise InputError(f"The validation data is empty in epoch {epoch}. Give data that can be read again.")
        return logs | {f"val_{name}": value for name, value in found.items()}

    def end_epoch(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Return the logs as the callbacks have left them, in plain numbers and lists."""
        lengths = {name: len(values) for name, values in self._history.history.items()}
        self._call(self._hooks.on_epoch_end, self.progress.epoch, logs)
        added = self._history.history.items()
        row = plain({name: values[-1] for name, values in added if len(values) > lengths.get(name, 0)})
        self.progress.history.append((self.progress.epoch, row))
        self.progress.is_open = False
        return row

    def end(self) -> None:
        model, history = self._model, self.progress.history
        if isinstance(model.optimizer, keras.Optimizer):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        with _running_callbacks():
            self._hooks.on_train_end(dict(history[-1][1]) if history else None)
        steps_of(model).trainer.shards.before_step(None)  # what those wrote, on any host, goes to the shards
        # The trained model outlives the run, and must not keep the devices' shards.
        model.train_function = model.test_function = model.predict_function = None
        model.history = keras.callbacks.History()
        model.history.history, model.history.epoch = self._history.history, self._history.epoch

    def _call(self, hook: Callable[..., None], *arguments: Any) -> None:
        with _running_callbacks():
            hook(*arguments)
        self._settle()

    def _settle(self) -> None:
        """All hosts stop if a callback on one says so. What the callbacks wrote goes to the shards."""
        if self._options.callbacks:
            said = self._network.meet("callbacks' decision", bool(self._model.stop_training))
            self.progress.is_stopped = self._model.stop_training = (True,) in said
            steps_of(self._model).trainer.shards.before_step(None)

    # What a checkpoint holds of all this.

    def state(self) -> dict[str, bytes]:
        of_callbacks, left_out = self._states.read()
        document = {
            "progress": asdict(self.progress) | {"logs": self.progress.logs and plain(self.progress.logs)},
            "steps_per_epoch": self._options.steps_per_epoch,
            "callbacks": _kinds(self._options.callbacks),
            "codes_rates": self._codes_rates,
            "rates": self._rates(),
            "left_out": left_out,
        }
        metrics = io.BytesIO()
        np.savez(metrics, *(keras_internals.current_value(variable).numpy() for variable in self.metric_variables()))
        state = {_PROGRESS: json.dumps(document).encode(), _METRICS: metrics.getvalue()}
        for name, logger in self._csv_loggers():
            with suppress(OSError):
                state[_TABLE + name] = Path(logger.filename).read_bytes()
        return state | {_OF_CALLBACK + name: data for name, data in of_callbacks.items()}

    def resume(self, state: Mapping[str, bytes], place: Place, load_variables: Callable[[], None]) -> None:
        """Begin as the first run did, on its initial weights, and then put back what the checkpoint holds."""
        document = json.loads(state.get(_PROGRESS, b"{}"))
        of_callbacks = {name.removeprefix(_OF_CALLBACK): state[name] for name in state if name.startswith(_OF_CALLBACK)}
        for name, logger in self._csv_loggers():
            if _TABLE + name in state:
                with blaming(f"{name} cannot go on in {logger.filename}", "Check that its folder exists"):
                    Path(logger.filename).write_bytes(state[_TABLE + name])
                logger.append = True
        self.begin()
        progress = self._progress_at(document, place)
        if progress.is_open:  # for what this hook sets outside the callbacks
            self._states.restore(of_callbacks)
            self._call(self._hooks.on_epoch_begin, progress.epoch)
        load_variables()
        left_out = [*document.get("left_out", ()), *self._states.restore(of_callbacks)]
        if left_out and self._network.rank == 0:
            _log.warning("Note: the checkpoint could not hold %s, which starts anew.", ", ".join(left_out))
        if document.get("codes_rates") == self._codes_rates:  # or else the code has a new rate, which counts
            for variable, rate in zip(self._rate_variables(), document["rates"], strict=True):
                variable.assign(rate)
        if _METRICS in state:
            self._restore_metrics(state[_METRICS])
        self.progress, self._model.stop_training = progress, progress.is_stopped
        self._history.epoch, self._history.history = [epoch for epoch, _ in progress.history], self.history()

    def _progress_at(self, document: Mapping[str, Any], place: Place) -> Progress:
        """The data's position decides the epoch, since the checkpoint may be of epochs of another length."""
        progress, length = Progress(**document.get("progress", {"is_open": True})), self._options.steps_per_epoch
        is_alike = "progress" in document and document["steps_per_epoch"] == length
        if length and not is_alike:
            progress.epoch, progress.batch = (place.step - 1) // length, (place.step - 1) % length + 1
        elif not is_alike:
            progress.epoch, progress.batch = place.epoch, place.batch
        elif not length:
            progress.epoch = place.epoch + (1 if progress.is_open and not progress.batch else 0)
        progress.is_stopped &= document.get("callbacks") == _kinds(self._options.callbacks)
        progress.history = [(epoch, row) for epoch, row in progress.history]
        return progress

    def _restore_metrics(self, data: bytes) -> None:
        """If the code has other metrics now, they start from nothing."""
        variables, stored = self.metric_variables(), list(np.load(io.BytesIO(data)).values())
        if [tuple(variable.shape) for variable in variables] == [values.shape for values in stored]:
            for variable, values in zip(variables, stored, strict=True):
                variable.assign(values)

    def history(self) -> dict[str, list[Any]]:
        history: dict[str, list[Any]] = {}
        for _, row in self.progress.history:
            for name, value in row.items():
                history.setdefault(name, []).append(value)
        return history

    def metric_variables(self) -> list[keras.Variable]:
        return [variable for metric in self._model.metrics for variable in metric.variables]

    def _rate_variables(self) -> list[keras.Variable]:
        state = steps_of(self._model).trainer.state
        return [variable for variable in state[len(self._model.variables) :] if is_rate(variable.path)]

    def _rates(self) -> list[float]:
        return [float(variable.numpy()) for variable in self._rate_variables()]

    def _csv_loggers(self) -> list[tuple[str, keras.callbacks.CSVLogger]]:
        found = ((name, callback) for name, callback in self._states.callbacks.items() if callback in self._active)
        return [(name, callback) for name, callback in found if isinstance(callback, keras.callbacks.CSVLogger)]


def _kinds(callbacks: Sequence[keras.callbacks.Callback]) -> list[str]:
    return [type(callback).__name__ for callback in callbacks]


def _running_callbacks() -> AbstractContextManager[None]:
    return blaming("A callback raised an error", "Mend it, and run the same command again")


@contextmanager
def reading(data: Source) -> Iterator[None]:
    """Keras's `evaluate` or `predict` reads the data inside. An end that it could not foresee is no mistake."""
    data.reset()
    with data.one_pass(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        yield


def plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Logs as JSON's values, though a number may be NaN or infinite."""

    def converted(value: Any) -> Any:
        try:
            return np.asarray(value, np.float64).tolist()
        except (TypeError, ValueError):
            return str(value)

    return {str(name): converted(value) for name, value in keras_callbacks.plain_logs(dict(logs)).items()}
