"""A drop-in for a Keras model. The model's own `fit`, `evaluate` and `predict` drive Whale's steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import keras

from whale.errors import InputError
from whale.executor.data_shards import Examples
from whale.executor.network import Network
from whale.executor.peers import peers_of
from whale.executor.step_functions import Choose, StepFunction, StepFunctions
from whale.executor.trainer import free_devices
from whale.ir.plan import Plan
from whale.profiler import overrides
from whale.profiler.keras_saves import intercepting_saves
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
        bases = ParallelModel if Network.current.size == 1 else _OnSeveralHosts, type(model)
        kind = type("ParallelModel", bases, {"_whale_steps": StepFunctions(model, choose)})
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

    def __reduce__(self) -> Any:
        return self.keras_model.__reduce__()

    def save(self, *args: Any, **kwargs: Any) -> None:
        with saving_once():
            self.keras_model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        with saving_once():
            self.keras_model.save_weights(*args, **kwargs)


def _on_every_host(name: str, mode: Mode) -> Callable[..., Any]:
    def loop(self: _OnSeveralHosts, *args: Any, **kwargs: Any) -> Any:
        examples = self._whale_steps.examples
        examples[mode] = Examples(args[0] if args else kwargs.get("x"))
        try:
            with saving_once():
                return getattr(super(_OnSeveralHosts, self), name)(*args, **kwargs)
        finally:
            examples.pop(mode, None)

    return loop


class _OnSeveralHosts(ParallelModel):
    """Every host runs the loops, with the same data and the same callbacks."""

    fit = _on_every_host("fit", "train")
    evaluate = _on_every_host("evaluate", "evaluate")
    predict = _on_every_host("predict", "predict")


def steps_of(model: ParallelModel) -> StepFunctions:
    return model._whale_steps


@contextmanager
def saving_once() -> Iterator[None]:
    """Inside, a file of any Keras model is written by one host, since several at once would spoil it."""
    network = Network.current
    with intercepting_saves(peers_of(network).save_once) if network.size > 1 else nullcontext():
        yield
