"""The Python numbers that a model's layers, losses and optimizer hold, which a trace turns into constants."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from whale.profiler import keras_internals

_OF_KERAS = {"built", "compiled", "stop_training", "stop_evaluating", "stop_predicting"}


class Settings:
    """Keras traces once for all sizes of batch. Whale traces for each, and so must not see what has changed since."""

    def __init__(self, model: keras.Model) -> None:
        others = [getattr(model, "optimizer", None), *keras.tree.flatten(getattr(model, "loss", None))]
        owners = [model, *keras_internals.layers_of(model)]
        owners += [found for found in others if isinstance(found, keras.Optimizer | keras.Loss)]
        # A class's default counts too, since the first assignment to an instance hides it.
        self._values = [
            (vars(owner), name, value)
            for owner in owners
            for name, value in (vars(type(owner)) | vars(owner)).items()
            if isinstance(value, int | float) and not name.startswith("_") and name not in _OF_KERAS
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        changed = [(held, name, value, held[name]) for held, name, value in self._values if name in held]
        changed = [found for found in changed if found[2] is not found[3]]
        try:
            for held, name, earlier, _ in changed:
                held[name] = earlier
            yield
        finally:
            for held, name, _, later in changed:
                held[name] = later
