"""Write a trained model as a plain Keras file."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path

import keras
import tensorflow as tf

from whale.errors import UnsavedConfigError
from whale.inputs.adapters import SUFFIX
from whale.inputs.files import write_text
from whale.profiler import keras_internals
from whale.profiler.zoo import adapters


def write(model: keras.Model, path: Path) -> None:
    """Write the model, or only its weights or its adapters, as the name's ending says."""
    if path.suffix == SUFFIX:
        adapters.write(model, path)
        return
    try:
        (model.save if path.suffix == ".keras" else model.save_weights)(str(path))
    except OSError:
        raise
    except Exception as error:  # a layer's `get_config` can raise anything, and HDF5 has other errors for a full disk
        cause = " ".join(str(error).split())[:200]
        if path.suffix != ".keras":
            raise OSError(cause) from error
        raise UnsavedConfigError(f"Keras cannot save the model's config ({cause}).") from error


def write_companions(model: keras.Model, path: Path) -> None:
    """Adapters under the name that PEFT looks for get the config that it reads beside them."""
    if path.name == f"adapter_model{SUFFIX}":
        write_text(path.with_name("adapter_config.json"), json.dumps(adapters.peft_config(model), indent=2) + "\n")


def size_bytes(variables: Iterable[keras.Variable]) -> int:
    return sum(math.prod(v.shape) * tf.as_dtype(keras_internals.storage_dtype(v)).size for v in variables)
