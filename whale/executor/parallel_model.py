"""A drop-in for a Keras model. The model's own `fit`, `evaluate` and `predict` drive Whale's steps."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import keras

from whale.errors import InputError
from whale.executor.network import Network
from whale.executor.peers import peers_of
from whale.executor.step_functions import Choose, StepFunction, StepFunctions
from whale.executor.trainer import free_devices
from whale.ir.plan import Plan
from whale.profiler import overrides
from whale.profiler.trace import Mode

_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def _in_place_of_stock(mode: Mode) -> property:
    """Keras still makes and drops its own function, untraced. That is how Whale knows when to trace anew."""
    name = overrides.function_name(mode)

    def get(self: ParallelModel) -> StepFunction | None:
        stock = vars(self)[name]
        return None if stock is None else StepFunction(self._whale_steps, mode, stock)

    def put(self: ParallelModel, function: object) -> None:
        vars(self)[name] = function.stock if isinstance(function, StepFunction) else function

    return property(get, put)


class ParallelModel:
    """What `whale.parallelize` returns. It plans at the first batch, and then has that plan as `plan`.

    It is an instance of the model's own class, and shares every attribute with the model. Only its steps differ.
    """

    _whale_steps: StepFunctions

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @staticmethod
    def of(model: keras.Model, choose: Choose) -> ParallelModel:
        model = model.keras_model if isinstance(model, ParallelModel) else model
        overrides.refuse_other_execution(model)
        for name in (name for name in _LOOPS if name in vars(model)):
            raise InputError(
                f"{model.name} has its own {name}, which would run on one device. Define it in a subclass."
            )
        free_devices(model)
        peers_of(Network.current).stay_until_all_end()
        kind = type("ParallelModel", (ParallelModel, type(model)), {"_whale_steps": StepFunctions(model, choose)})
        parallel: ParallelModel = object.__new__(kind)
        object.__setattr__(parallel, "__dict__", vars(model))
        return parallel

    train_function = _in_place_of_stock("train")
    test_function = _in_place_of_stock("evaluate")
    predict_function = _in_place_of_stock("predict")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras writes this class's name into the files that it saves."""
        return type(self.keras_model)

    @property
    def plan(self) -> Plan | None:
        return self._whale_steps.plan

    @property
    def keras_model(self) -> keras.Model:
        """The plain Keras model. It has the same weights and optimizer, and its steps run on one device."""
        return self._whale_steps.model

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        _save_once(self.keras_model.save, filepath, *args, **kwargs)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        _save_once(self.keras_model.save_weights, filepath, *args, **kwargs)


def steps_of(model: ParallelModel) -> StepFunctions:
    return model._whale_steps


def _save_once(save: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    write = partial(save, filepath, *args, **kwargs)
    if Network.current.size > 1 and isinstance(filepath, str | os.PathLike):
        peers_of(Network.current).save_once(os.fspath(filepath), write)
    else:
        write()
