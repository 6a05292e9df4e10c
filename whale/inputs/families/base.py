"""The settings that all families have, and the types of their fields."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, field_validator

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Count, Name, Number, OpenDocument, Whole
from whale.ir.records import naming, plain_key, plain_keys

OWN_MODEL = "or build the model yourself and give it as file.py:function."
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **{"gelu": "gelu", "relu": "relu", "relu2": "relu2", "silu": "silu", "swish": "silu"},
}
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
}
_STORAGE_FORMATS = ("fp8", "mxfp4")  # only how the published files hold weights that are trained in bfloat16


def only(buildable: object) -> AfterValidator:
    """Refuse a setting's other values."""

    def check(value: object) -> object:
        if value != buildable:
            shown = "null" if buildable is None else str(buildable).lower()
            raise ValueError(f"Whale cannot build this. Set it to {shown}, {OWN_MODEL}")
        return value

    return AfterValidator(check)


def _activation(name: str) -> str:
    if plain_key(name) not in _ACTIVATIONS:
        raise ValueError(f"Whale does not know it. Use one of {', '.join(_ACTIVATIONS)}, {OWN_MODEL}")
    return _ACTIVATIONS[plain_key(name)]


Positions = Annotated[Count, Field(le=2**24)]
Vocabulary = Annotated[Whole, Field(ge=2, le=2**24)]
Layers = Annotated[Count, Field(le=1024)]
LayerIndex = Annotated[Whole, Field(ge=0, le=1024)]
Width = Annotated[Count, Field(le=2**20)]
Heads = Annotated[Count, Field(le=4096)]
Activation = Annotated[Name, AfterValidator(_activation)]
Choice = Annotated[Name, AfterValidator(plain_key)]
Epsilon = Annotated[Number, Field(ge=1e-30, le=1)]
Dropout = Annotated[Number, Field(le=0.99)]
Positive = Annotated[Number, Field(ge=1e-9)]
AtLeastOne = Annotated[Number, Field(ge=1)]
Off = Annotated[bool, only(False)]


class _Quantisation(OpenDocument):
    weight_block_size: tuple[Width, Width] = (128, 128)


class Family(OpenDocument):
    """What all families have, with Llama's defaults. Each alias is the config's key for a field of Architecture."""

    fixed: ClassVar[Mapping[str, Any]] = {}  # the fields of Architecture that no key of the family changes

    classes: Vocabulary = Field(alias="vocab_size")
    layers: Layers = Field(alias="num_hidden_layers")
    hidden: Width = Field(alias="hidden_size")
    heads: Heads = Field(alias="num_attention_heads")
    intermediate: Width = Field(alias="intermediate_size")
    positions: Positions = Field(2048, alias="max_position_embeddings")
    activation: Activation = Field("silu", alias="hidden_act")
    norm_epsilon: Epsilon = Field(1e-6, alias="rms_norm_eps")
    tied: bool = Field(False, alias="tie_word_embeddings")
    initializer_stddev: Annotated[Positive, Field(le=10)] = Field(0.02, alias="initializer_range")
    stored_dtype: Choice = Field("", alias="dtype")
    torch_dtype: Choice = ""  # its name before Transformers 5
    add_cross_attention: Off = False
    quantization_config: object = None
    pruned_heads: object = None

    @classmethod
    def check_other_key(cls, key: str, known: list[str], given: Collection[str]) -> None:
        if not key.startswith("_"):  # Transformers' own copy of a setting, as in `_sliding_window_pattern`
            super().check_other_key(key, known, given)

    @field_validator("pruned_heads")
    @classmethod
    def _is_unused(cls, value: object) -> None:
        if value:
            raise ValueError(f"Whale trains whole weights. Remove it, {OWN_MODEL}")

    @field_validator("quantization_config")
    @classmethod
    def _is_only_storage(cls, value: object) -> object:
        method = plain_keys(value).get("quant_method") if isinstance(value, Mapping) else None
        if value and plain_key(method) not in _STORAGE_FORMATS:
            raise ValueError(
                f"Whale trains unquantised weights, and expands only {' and '.join(_STORAGE_FORMATS)}. "
                f"Name the unquantised model, {OWN_MODEL}"
            )
        return value

    def completed(self, model: Architecture) -> Architecture:
        """Check and fill in what depends on several keys. `model` has the fields that it shares with this class."""
        if not model.head_dim and self.hidden % self.heads:
            raise InputError(f"{self.shown('heads')} does not divide {self.shown('hidden')}. Choose a divisor.")
        named = (self.stored_dtype or self.torch_dtype).removeprefix("torch.")
        with naming("quantization_config"):
            block = _Quantisation.model_validate(self.quantization_config or {}).weight_block_size
        return replace(
            model,
            fp8_block=block,
            head_dim=model.head_dim or self.hidden // self.heads,
            key_value_heads=model.key_value_heads or self.heads,
            dtype=_DTYPES.get(named, "bfloat16" if self.quantization_config else "float32"),
        )

    def shown(self, field: str) -> str:
        return f"{type(self).model_fields[field].alias or field} ({getattr(self, field)})"
