"""Build a preset or a config as a compiled Keras model.

keras-hub's backbones fix settings that configs vary (activation, epsilon, tying) and leave the sequence length open,
so the models here are assembled from their layers, under their names. A block that none of them can express is a
`DecoderBlock`, whose parts have those names too.
"""

from __future__ import annotations

from typing import Any

import keras

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.precision import POLICIES, refuse_to_run
from whale.profiler.zoo import adapters, classic, decoders


def build(
    architecture: Architecture, precision: str, input_names: tuple[str, ...] = (), lora: int | None = None
) -> keras.Model:
    """A Functional model that outputs logits. With `input_names` it takes a dictionary with those keys."""
    refuse_to_run(precision)
    if precision not in POLICIES:
        raise InputError(f"Unknown precision {precision!r}. Use one of {', '.join(POLICIES)}.")
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        model = (_image_model if architecture.image else _language_model)(architecture, input_names)
        if lora:
            adapters.add(model, architecture, lora)
        model.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    finally:
        keras.config.set_dtype_policy(previous)
    return model


def _image_model(spec: Architecture, input_names: tuple[str, ...]) -> keras.Model:
    if input_names:
        raise InputError(
            f"{spec.name} takes one tensor of images, but the data gives a dictionary of {', '.join(input_names)}. "
            "Make the dataset yield (images, labels)."
        )
    images = keras.Input(spec.image, name="images")
    if spec.family == "vit":
        return keras.Model(images, classic.vit(spec, images), name=spec.family)
    return keras.applications.ResNet50(
        weights=None, input_tensor=images, classes=spec.classes, classifier_activation=None
    )


def _language_model(spec: Architecture, input_names: tuple[str, ...]) -> keras.Model:
    allowed = ("token_ids", "padding_mask", "segment_ids") if spec.segments else ("token_ids", "padding_mask")
    if input_names and ("token_ids" not in input_names or set(input_names) - set(allowed)):
        raise InputError(
            f"The data gives {', '.join(input_names)}, but {spec.name} takes token_ids, optionally with "
            f"{' and '.join(allowed[1:])}. Rename or drop keys with dataset.map, or give the token ids alone."
        )
    inputs: dict[str, Any] = {
        name: keras.Input((spec.seq_len,), dtype="int32", name=name) for name in input_names or ("token_ids",)
    }
    assemble = {"bert": classic.bert, "roberta": classic.bert, "gpt2": classic.gpt2}.get(spec.family, decoders.decoder)
    return keras.Model(inputs if input_names else inputs["token_ids"], assemble(spec, inputs), name=spec.family)
