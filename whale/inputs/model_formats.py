"""Model files that Whale cannot train from, each with the obstacle and the way round."""

from __future__ import annotations

import os
from pathlib import Path

from whale.errors import InputError

AS_KERAS = (
    "Give a file.py:function that returns the model as a compiled keras.Model: its call can keep the tf ops, its "
    "variables come from add_weight, and set_weights copies their values. docs/models.md has an example"
)
_IN_A_FUNCTION = "in a function that returns the compiled model, and give that as file.py:function."
_ONLY_WEIGHTS = f"holds weights but no model. Build the model and call load_weights {_IN_A_FUNCTION}"
_HDF5 = (
    "is in Keras 2's HDF5 format. Convert it with keras.saving.load_model(path).save('model.keras'), "
    f"or load it {_IN_A_FUNCTION}"
)
_FOREIGN = f"is another framework's file. Give its Hugging Face config.json, or build it in Keras {_IN_A_FUNCTION}"
_SAVED_MODEL = (
    f"is a SavedModel: traced functions, without the loss, optimizer and Keras variables that Whale trains. {AS_KERAS}."
)
_BY_ENDING = {
    (".weights.h5", ".ckpt", ".index"): _ONLY_WEIGHTS,
    (".h5", ".hdf5"): _HDF5,
    (".pb", ".pbtxt"): _SAVED_MODEL,
    (".pt", ".pth", ".bin", ".gguf", ".onnx", ".tflite"): _FOREIGN,
    (
        ".safetensors",
    ): "holds weights but no model. Name its folder, with the config.json; or for adapters, MODEL:FILE.",
    (".pkl", ".pickle", ".joblib"): f"is a pickle, which runs code when it is read. Load it yourself {_IN_A_FUNCTION}",
    (".ipynb",): "is a notebook. Call whale.plan or whale.parallelize inside it, or move the model to a file.py.",
}


def refuse_other_formats(path: Path) -> None:
    """Say what `path` is, if it is a model in a format that Whale does not read. Nothing in it is opened."""
    if obstacle := _obstacle(path):
        raise InputError(f"{path} {obstacle}")


def refuse_misnamed(path: Path) -> None:
    """Before Keras 2.13, `model.save("x.keras")` wrote HDF5."""
    with open(path, "rb") as file:
        if file.read(4) == b"\x89HDF":
            raise InputError(f"{path}, despite its name, {_HDF5} Rename it to end with .h5 first.")


def _obstacle(path: Path) -> str | None:
    def has(name: str) -> bool:
        return os.path.isfile(path / name)

    if not os.path.isdir(path):
        return next((text for endings, text in _BY_ENDING.items() if path.name.lower().endswith(endings)), None)
    if (
        has("saved_model.pb")
        or has("saved_model.pbtxt")
        or (not has("config.json") and any(path.glob("*/saved_model.pb")))
    ):
        return _SAVED_MODEL
    if has("metadata.json") and has("model.weights.h5"):
        return f"is an unzipped Keras model or a keras-hub preset. Load it {_IN_A_FUNCTION}"
    return None
