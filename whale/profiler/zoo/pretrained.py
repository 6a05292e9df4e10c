"""Start a model from its published weights. Each is read from the disk only when its shards are made."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.published import Tensor
from whale.profiler import keras_internals
from whale.profiler.tf_views import Fixed
from whale.profiler.zoo.blocks import DecoderBlock
from whale.profiler.zoo.places import Place, place_of, usual_names

_log = logging.getLogger(__name__)

_HEADS = ("mlm_", "classifier")  # which a model that was published for another task lacks
_TENSORS = {"bias": "bias", "beta": "bias", "sinks": "sinks"}  # all others are "weight"
_OF_IMAGES = {"class_token": "cls_token", "position_embedding": "position_embeddings"}
_EXPERT_MODULES = {"gate": "gate_proj", "intermediate": "up_proj", "output": "down_proj"}

Read = Callable[[], np.ndarray]


class _AbsentError(InputError):
    """The files have no tensor of that name and shape."""


def load(model: keras.Model, spec: Architecture, tensors: Mapping[str, Tensor]) -> None:
    """Every name and shape is checked now."""
    published = _Published(spec, tensors)
    new = []
    for weight in model.weights:
        if weight.name.startswith("lora_"):
            continue
        try:
            read = published.reader(weight.path, tuple(weight.shape))
        except _AbsentError:
            if not weight.path.startswith(_HEADS):
                raise
            if not weight.trainable:
                raise InputError(
                    f"{spec.name} was published without its head, and --lora would freeze a random one. Leave it out."
                ) from None
            new.append(weight.path.partition("/")[0])
            continue
        if keras_internals.is_allocated(weight):
            weight.assign(_as_tensor(read, weight.shape))
        else:
            keras_internals.views([weight])[0].follow(Fixed(partial(_as_tensor, read, weight.shape)))
    if new:
        _log.warning("%s has no weights that fit %s, which start at random.", spec.name, ", ".join(dict.fromkeys(new)))
    for block in model.layers:
        if isinstance(block, DecoderBlock) and block.mixture and spec.router_correction:
            router = published.place(block.mixture.router.kernel.path)
            correction = published.tensor(f"{router.module}.e_score_correction_bias", (spec.experts,))
            block.mixture.correction = np.array(correction.read(), np.float32)


def _as_tensor(read: Read, shape: tuple[int, ...]) -> tf.Tensor:
    with tf.init_scope(), tf.device("/device:CPU:0"):
        return tf.constant(np.asarray(read(), np.float32).reshape(shape))


class _Published:
    def __init__(self, spec: Architecture, tensors: Mapping[str, Tensor]) -> None:
        self._spec = spec
        self._tensors = {usual: tensors[name] for usual, name in usual_names(spec, list(tensors)).items()}

    def place(self, path: str) -> Place:
        place = place_of(self._spec, path)
        if place is None:
            raise InputError(f"{self._spec.name} has no published weights for {path}. Remove that layer's setting.")
        return place

    def tensor(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of the shapes, apart from dims of size one."""
        found = self._tensors.get(name)
        way_out = "Check that the config belongs to these weights, or name the config.json itself for random weights."
        if found is None:
            raise _AbsentError(f"The weights of {self._spec.name} lack {name}. {way_out}")
        if _squeezed(found.shape) not in map(_squeezed, shapes):
            raise _AbsentError(
                f"{name} of {self._spec.name} has the shape {found.shape}, and its config says {shapes[0]}. {way_out}"
            )
        return found

    def reader(self, path: str, shape: tuple[int, ...]) -> Read:
        """What it gives needs only a reshape."""
        place, (layer, weight) = self.place(path), path.split("/")[-2:]
        if layer == "experts":
            return self._experts(place.module, weight, shape)
        if layer == "patch_embedding" and weight == "kernel":
            height, width, channels, outputs = shape
            kernel = self.tensor(f"{place.module}.weight", (outputs, channels, height, width))
            return lambda: kernel.read().transpose(2, 3, 1, 0)
        if weight in ("kernel", "reverse_embeddings"):
            return self._matrix(place, shape, 2 if layer == "attention_output" else 1)
        if layer == "mlm_bias":  # an untied head has its own
            names = (f"{place.module}.decoder.bias", f"{place.module}.bias")
            return self.tensor(names[self._spec.tied or names[0] not in self._tensors], shape).read
        if weight == "embeddings":
            return self.tensor(f"{place.module}.{_OF_IMAGES[layer] if self._spec.image else 'weight'}", shape).read
        vector = self.tensor(f"{place.module}.{_TENSORS.get(weight, 'weight')}", (place.width or math.prod(shape),))
        offset = self._spec.norm_offset if weight in ("scale", "gamma") else 0
        return lambda: _chosen(np.asarray(vector.read(), np.float32), place) + offset

    def _matrix(self, place: Place, shape: tuple[int, ...], input_dims: int) -> Read:
        inputs, outputs = math.prod(shape[:input_dims]), place.width or math.prod(shape[input_dims:])
        if self._spec.family == "gpt2" and place.module != "lm_head":  # its Conv1D layers have the inputs first
            matrix = self.tensor(f"{place.module}.weight", (inputs, outputs))
            return lambda: _chosen(matrix.read().T, place).T
        matrix = self.tensor(f"{place.module}.weight", (outputs, inputs))
        return lambda: _chosen(matrix.read(), place).T

    def _experts(self, module: str, weight: str, shape: tuple[int, ...]) -> Read:
        """Experts are published one by one, or stacked with the two halves of their gated layer fused."""
        *_, role, kind = weight.split("_")
        experts, inputs, outputs = shape
        if f"{module}.down_proj" not in self._tensors:
            name = _EXPERT_MODULES[role]
            each = [self.tensor(f"{module}.{at}.{name}.weight", (outputs, inputs)) for at in range(experts)]
            return lambda: np.stack([matrix.read().T for matrix in each])
        name, width = ("down_proj", outputs) if role == "output" else ("gate_up_proj", 2 * outputs)
        is_transposed = kind == "dense" and self._has_outputs_first(module)
        stacked = self.tensor(
            f"{module}.{name}{'_bias' if kind == 'bias' else ''}",
            (experts, width, inputs) if is_transposed else (experts, inputs, width),
        )
        half = int(role == "intermediate")
        own = slice(half, None, 2) if self._spec.family == "gpt_oss" else slice(half * outputs, (half + 1) * outputs)
        return lambda: (stacked.read().swapaxes(1, 2) if is_transposed else stacked.read())[
            ..., slice(None) if role == "output" else own
        ]

    def _has_outputs_first(self, module: str) -> bool:
        """Both orders are published. At most one of the two stacks is square, so the shapes tell."""
        spec = self._spec
        down, fused = self._tensors[f"{module}.down_proj"], self._tensors.get(f"{module}.gate_up_proj")
        if spec.hidden != spec.expert_intermediate:
            return down.shape[1:2] == (spec.hidden,)
        return fused is not None and fused.shape[1:2] != (spec.hidden,)


def _chosen(values: np.ndarray, place: Place) -> np.ndarray:
    return values if place.rows is None else values[place.rows]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
