"""Load a .keras file. No code runs but that of a Python file which the user names."""

from __future__ import annotations

from pathlib import Path

import keras

from whale.errors import InputError
from whale.inputs.keras_archive import read_contents
from whale.profiler.user_code import blaming, load_file

_KERAS_FUNCTIONS = (keras.activations, keras.losses, keras.metrics, keras.initializers, keras.regularizers)


def load_saved(path: Path, code: Path | None = None) -> keras.Model:
    """`code` defines or imports the model's custom layers, losses and functions, registered or not."""
    contents = read_contents(path)
    if contents.holds_code:
        raise InputError(
            f"{path} holds code of its own, such as a Lambda layer, which Whale does not run unasked. If you trust the "
            f"file, give a file.py:function that returns keras.saving.load_model({str(path)!r}, safe_mode=False)."
        )
    defined = vars(load_file(code)) if code else {}
    # Only what the file names as custom is passed on, so that it cannot reach whatever else the code imports.
    objects = {key: defined[name] for key, name in contents.custom.items() if callable(defined.get(name))}
    way_out = (
        "Keras 2 saved it, so build the model in Keras 3 and copy its weights with set_weights"
        if contents.by_keras_2
        else "Check that each custom layer's get_config matches its __init__, or build the model in a file.py:function"
    )
    try:
        with blaming(f"Keras cannot load {path}", way_out):
            return keras.saving.load_model(path.absolute(), custom_objects=objects, safe_mode=True)
    except InputError:
        # Only now, since a layer may supply its own objects. Keras would name just the first, amid the whole config.
        missing = sorted({name for key, name in contents.custom.items() if key not in objects and not _is_known(key)})
        if not missing:
            raise
    named = f"Name the Python file that defines them, which is then run, as in {path}:layers.py."
    raise InputError(
        f"{path} uses custom objects whose code it does not hold: {', '.join(missing[:20])}. "
        + (f"Define or import them in {code}." if code else named)
    )


def _is_known(key: str) -> bool:
    """Keras saves its own functions, such as a loss given as `keras.losses.mse`, like custom ones."""
    return keras.saving.get_registered_object(key) is not None or any(
        hasattr(module, key) for module in _KERAS_FUNCTIONS
    )
