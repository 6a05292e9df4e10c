"""On TensorFlow a variable's `value` is no copy, but shows later assignments too. In a trace it would be a copy.

The update of `ScheduleFreeAdamW` depends on which it is: it takes its momentum's `value`, assigns, and then reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf


class _Live:
    """Stands for a variable. Its `value` is that variable, which is read only when an op uses it."""

    def __init__(self, variable: keras.Variable) -> None:
        self.value = variable

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value, dtype, name=name)


@contextmanager
def live_slots(optimizer: keras.Optimizer) -> Iterator[None]:
    if not isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW):
        yield
        return
    momentums = optimizer._momentums
    vars(optimizer)["_momentums"] = list(map(_Live, momentums))
    try:
        yield
    finally:
        vars(optimizer)["_momentums"] = momentums
