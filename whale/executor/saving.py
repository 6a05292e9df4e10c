"""Write a trained model as a plain Keras file."""

from __future__ import annotations

import tempfile
from pathlib import Path

import keras

from whale.errors import UnsavedConfigError, WhaleError


def save(model: keras.Model, path: Path) -> None:
    """Write the file whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-") as folder:
            written = Path(folder, path.name)
            (model.save if path.suffix == ".keras" else model.save_weights)(str(written))
            written.replace(path)
    except OSError as error:
        raise WhaleError(f"Cannot save to {path}: {error}. Free some space, or choose another place.") from None
    except (NotImplementedError, TypeError, ValueError) as error:
        fallback = path.with_suffix(".weights.h5")
        if path.suffix != ".keras":
            raise
        save(model, fallback)
        cause = " ".join(str(error).split())[:200]
        raise UnsavedConfigError(
            f"Keras cannot save the model's config ({cause}). Its weights are in {fallback}."
        ) from None
