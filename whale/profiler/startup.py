"""Start TensorFlow without its log noise, and with CPU devices to plan for."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from whale.errors import InputError

# Logical devices cost nothing and can be made only before TensorFlow's first op, which profiling would be.
_SPARE_CPU_DEVICES = 16


@contextmanager
def _held_stderr() -> Iterator[None]:
    """Hold back what TensorFlow's libraries print before they read their log level; show it only on a failure."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            original.write(held.read())
            raise
        finally:
            os.dup2(original.fileno(), 2)


def import_tensorflow() -> None:
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    with _held_stderr():
        import keras
        import tensorflow as tf

        tf.config.list_physical_devices()
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras is set to {keras.backend.backend()}, but Whale needs KERAS_BACKEND=tensorflow.")
    reserve_cpu_devices(1)


def reserve_cpu_devices(count: int) -> None:
    """Ask for logical CPU devices. This has no effect once TensorFlow has started, or on the user's own setting."""
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    configured = len(tf.config.get_logical_device_configuration(cpu) or [])
    if configured < count:
        with suppress(RuntimeError):
            devices = [tf.config.LogicalDeviceConfiguration()] * max(count, _SPARE_CPU_DEVICES)
            tf.config.set_logical_device_configuration(cpu, devices)
