"""The families with learnt positions, whose blocks are keras-hub's TransformerEncoder and TransformerDecoder."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Count, Whole
from whale.inputs.families.base import (
    OWN_MODEL,
    Activation,
    Choice,
    Dropout,
    Epsilon,
    Family,
    Heads,
    Layers,
    Off,
    Positions,
    Width,
    only,
)
from whale.ir.records import plain_keys

_Side = Annotated[Count, Field(le=2**14)]
_Sides = Annotated[tuple[_Side, _Side], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else (v, v))]


class _Classic(Family):
    """With BERT's keys and defaults."""

    activation: Activation = Field("gelu", alias="hidden_act")
    norm_epsilon: Epsilon = Field(1e-12, alias="layer_norm_eps")
    tied: bool = Field(True, alias="tie_word_embeddings")
    dropout: Dropout = Field(0.1, alias="hidden_dropout_prob")
    attention_dropout: Dropout = Field(0.1, alias="attention_probs_dropout_prob")

    def completed(self, model: Architecture) -> Architecture:
        if self.dropout != self.attention_dropout:
            raise InputError(
                f"{self.shown('dropout')} and {self.shown('attention_dropout')} differ, but keras-hub's block has "
                f"one dropout rate. Set both to the same value, {OWN_MODEL}"
            )
        if self.activation == "relu2":
            raise InputError(f"{self.shown('activation')}: keras-hub's block lacks it. Use another, {OWN_MODEL}")
        return super().completed(model)


class Bert(_Classic):
    positions: Positions = Field(512, alias="max_position_embeddings")
    segments: Width = Field(2, alias="type_vocab_size")
    is_decoder: Off = False
    position_embedding_type: Annotated[Choice, only("absolute")] = "absolute"

    def completed(self, model: Architecture) -> Architecture:
        return replace(super().completed(model), embedding_dropout=self.dropout)


class Roberta(Bert):
    padding_id: Annotated[Whole, Field(ge=0)] = Field(1, alias="pad_token_id")

    def completed(self, model: Architecture) -> Architecture:
        if self.padding_id + 1 >= self.positions:
            raise InputError(f"positions start after {self.shown('padding_id')}, so raise {self.shown('positions')}.")
        return super().completed(model)


class Gpt2(_Classic):
    layers: Layers = Field(alias="n_layer")
    hidden: Width = Field(alias="n_embd")
    heads: Heads = Field(alias="n_head")
    intermediate: Annotated[Count, Field(le=2**22)] = Field(0, alias="n_inner")  # by default, four times the width
    positions: Positions = Field(1024, alias="n_positions")
    activation: Activation = Field("gelu_tanh", alias="activation_function")
    norm_epsilon: Epsilon = Field(1e-5, alias="layer_norm_epsilon")
    dropout: Dropout = Field(0.1, alias="resid_pdrop")
    attention_dropout: Dropout = Field(0.1, alias="attn_pdrop")
    embedding_dropout: Dropout = Field(0.1, alias="embd_pdrop")
    scale_attn_weights: Annotated[bool, only(True)] = True
    scale_attn_by_inverse_layer_idx: Off = False

    @model_validator(mode="before")
    @classmethod
    def _take_common_keys(cls, content: dict[Any, object]) -> dict[str, object]:
        """Transformers also takes the other families' keys for these, and lets them win."""
        values = plain_keys(content)
        for field in ("layers", "hidden", "heads", "positions"):
            if (common := values.get(str(Family.model_fields[field].alias))) is not None:
                values[str(cls.model_fields[field].alias)] = common
        return values

    def completed(self, model: Architecture) -> Architecture:
        return replace(super().completed(model), intermediate=self.intermediate or 4 * self.hidden)


class Vit(_Classic):
    classes: Annotated[Whole, Field(ge=2, le=2**24)] = Field(0, alias="num_labels")
    id2label: dict[Any, object] | None = None
    dropout: Dropout = Field(0, alias="hidden_dropout_prob")
    attention_dropout: Dropout = Field(0, alias="attention_probs_dropout_prob")
    image_size: _Sides = (224, 224)
    patch: _Sides = Field((16, 16), alias="patch_size")
    num_channels: Heads = 3
    qkv_bias: Annotated[bool, only(True)] = True

    def completed(self, model: Architecture) -> Architecture:
        if any(patch > side for patch, side in zip(self.patch, self.image_size, strict=True)):
            raise InputError(f"{self.shown('patch')} is larger than {self.shown('image_size')}. Lower it.")
        classes = self.classes or len(self.id2label or ()) or 2
        if classes < 2:
            raise InputError(f"id2label has one label, and Whale builds a classifier. List two or more, {OWN_MODEL}")
        image = (*self.image_size, self.num_channels)
        return replace(super().completed(model), classes=classes, image=image, embedding_dropout=self.dropout)
