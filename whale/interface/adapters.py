"""Save the adapters of a model that was trained with `lora`."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from whale.errors import InputError
from whale.inputs.adapters import SUFFIX
from whale.service.training.destinations import check_destination, deliver


def save_adapters(model: Any, path: str | os.PathLike[str]) -> None:
    """Write the adapters alone. `MODEL:path` loads them, and PEFT reads a file named adapter_model.safetensors."""
    from whale.executor import saving

    if not os.fspath(path).endswith(SUFFIX):
        raise InputError(f"Cannot save adapters to {path}. End the name with {SUFFIX}.")
    destination = check_destination(path)
    deliver(partial(saving.write, model), destination)
    saving.write_companions(model, destination)
