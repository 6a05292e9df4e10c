"""The decoders that route each token to a few experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.inputs.documents import Count, Number, Whole
from whale.inputs.families.base import (
    OWN_MODEL,
    AtLeastOne,
    Choice,
    Epsilon,
    Heads,
    LayerIndex,
    Layers,
    Off,
    Positions,
    Positive,
    Width,
    only,
)
from whale.inputs.families.rotary import Biased, Mistral, Qwen, Rotary, Windowed, full_layers
from whale.ir.records import plain_keys

_Experts = Annotated[Count, Field(le=4096)]
_LayerList = Annotated[tuple[LayerIndex, ...], Field(max_length=1024)]
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")  # Transformers takes one for another


class _Routed(Rotary):
    experts: _Experts = Field(8, alias="num_local_experts")
    experts_per_token: Count = Field(2, alias="num_experts_per_tok")
    router_jitter_noise: Annotated[Number, only(0)] = 0

    @model_validator(mode="before")
    @classmethod
    def _take_any_count_of_experts(cls, content: dict[Any, object]) -> dict[str, object]:
        values = plain_keys(content)
        own = str(cls.model_fields["experts"].alias)
        given = [values[key] for key in (own, *_EXPERT_KEYS) if values.get(key) is not None]
        return values | {own: given[0]} if given else values

    def completed(self, model: Architecture) -> Architecture:
        if self.experts_per_token > self.experts:
            raise InputError(f"{self.shown('experts_per_token')} is more than {self.shown('experts')}. Lower it.")
        return replace(
            super().completed(model),
            expert_intermediate=model.expert_intermediate or self.intermediate,
            dense_layers=tuple(filter(self.is_dense, range(self.layers))),
        )

    def is_dense(self, layer: int) -> bool:
        return False


class _Balanced(_Routed):
    output_router_logits: bool = False  # Transformers adds the balancing loss only when these are asked for
    router_aux_loss_coef: Number = 0.001

    def completed(self, model: Architecture) -> Architecture:
        weight = self.router_aux_loss_coef if self.output_router_logits else 0.0
        return replace(super().completed(model), router_loss_weight=weight)


class Mixtral(Mistral, _Balanced):
    norm_epsilon: Epsilon = Field(1e-5, alias="rms_norm_eps")
    rope_theta: AtLeastOne = 1e6
    sliding_window: Positions | None = None


class Qwen3Moe(Qwen, Biased, _Balanced):
    fixed: ClassVar = {"qk_norm": "head"}

    key_value_heads: Heads | None = Field(4, alias="num_key_value_heads")
    intermediate: Width = Field(6144, alias="intermediate_size")  # most have no layer that uses it
    experts: _Experts = Field(128, alias="num_experts")
    experts_per_token: Count = Field(8, alias="num_experts_per_tok")
    expert_intermediate: Width = Field(768, alias="moe_intermediate_size")
    router_normalises: bool = Field(False, alias="norm_topk_prob")
    decoder_sparse_step: Layers = 1
    mlp_only_layers: _LayerList = ()

    def sees_everything(self, layer: int) -> bool:
        return False

    def is_dense(self, layer: int) -> bool:
        return layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step != 0


class GptOss(Windowed, Biased, _Balanced):
    # Its softmax over the chosen experts is the one over all of them, normalised again.
    fixed: ClassVar = {"sinks": True, "feedforward_bias": True, "router_bias": True}

    head_dim: Width | None = 64
    key_value_heads: Heads | None = Field(8, alias="num_key_value_heads")
    positions: Positions = Field(131072, alias="max_position_embeddings")
    norm_epsilon: Epsilon = Field(1e-5, alias="rms_norm_eps")
    qkv_bias: bool = Field(True, alias="attention_bias")
    sliding_window: Positions | None = 128
    rope_theta: AtLeastOne = 150000
    experts: _Experts = Field(128, alias="num_local_experts")
    experts_per_token: Count = Field(4, alias="num_experts_per_tok")
    gate_limit: Positive = Field(7, alias="swiglu_limit")
    gate_slope: Positive = Field(1.702, alias="swiglu_alpha")

    def rope_settings(self) -> tuple[str, object]:
        key, content = super().rope_settings()
        default = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
        return key, content or default

    def sees_everything(self, layer: int) -> bool:
        return layer % 2 == 1


class Llama4(Biased, _Routed):
    fixed: ClassVar = {
        "rope_interleaved": True,
        "router_scores": "sigmoid",
        "router_normalises": False,
        "router_scales_input": True,
    }

    head_dim: Width | None = 128
    key_value_heads: Heads | None = Field(8, alias="num_key_value_heads")
    positions: Positions = Field(131072, alias="max_position_embeddings")
    norm_epsilon: Epsilon = Field(1e-5, alias="rms_norm_eps")
    rope_theta: AtLeastOne = 5e5
    intermediate: Width = Field(16384, alias="intermediate_size_mlp")
    expert_intermediate: Width = Field(alias="intermediate_size")
    experts: _Experts = Field(16, alias="num_local_experts")
    experts_per_token: Count = Field(1, alias="num_experts_per_tok")
    moe_layers: _LayerList | None = None
    interleave_moe_layer_step: Layers = 1
    use_qk_norm: bool = True
    no_rope_layers: Annotated[tuple[bool, ...], Field(max_length=1024)] = ()  # despite its name, 1 for a rotated layer
    no_rope_layer_interval: Layers = 4
    attention_chunk: Positions | None = Field(8192, alias="attention_chunk_size")
    layer_types: object = None
    attn_temperature_tuning: Annotated[Whole, Field(ge=0)] | bool = True  # the first configs wrote 4
    attn_scale: Number = 0.1
    temperature_step: Positions = Field(8192, alias="floor_scale")

    def completed(self, model: Architecture) -> Architecture:
        rotated = self.no_rope_layers or [(at + 1) % self.no_rope_layer_interval != 0 for at in range(self.layers)]
        if len(rotated) < self.layers:
            raise InputError(f"no_rope_layers: list 1 or 0 for all {self.layers} layers.")
        unrotated = tuple(at for at in range(self.layers) if not rotated[at])
        full = full_layers(self.layer_types, "chunked_attention", self.layers)
        return replace(
            super().completed(model),
            shared_intermediate=self.expert_intermediate,
            qk_norm="rotated" if self.use_qk_norm else None,
            unrotated_layers=unrotated,
            full_attention_layers=unrotated if full is None else full,
            temperature=self.attn_scale if self.attn_temperature_tuning else 0.0,
        )

    def is_dense(self, layer: int) -> bool:
        if self.moe_layers is not None:
            return layer not in self.moe_layers
        return (layer + 1) % self.interleave_moe_layer_step != 0


class _Deepseek(Biased, _Routed):
    query_rank: Width | None = Field(1536, alias="q_lora_rank")
    key_value_rank: Width = Field(512, alias="kv_lora_rank")
    qk_nope_head_dim: Width = 128
    rope_dim: Width = Field(64, alias="qk_rope_head_dim")
    value_dim: Width = Field(128, alias="v_head_dim")
    first_k_dense_replace: LayerIndex = 0
    moe_layer_freq: Annotated[Whole, only(1)] = 1
    n_shared_experts: Annotated[Whole, Field(ge=0, le=4096)] = 1
    n_group: _Experts = 1
    topk_group: _Experts = 1

    def completed(self, model: Architecture) -> Architecture:
        # Transformers writes the rotated part as head_dim. All heads have keys of their own, from one latent.
        head_dim = self.qk_nope_head_dim + self.rope_dim
        model = super().completed(
            replace(model, head_dim=head_dim, key_value_heads=self.heads, query_rank=self.query_rank or 0)
        )
        model = replace(model, shared_intermediate=self.n_shared_experts * model.expert_intermediate)
        if not self.limits_groups() or self.topk_group >= self.n_group:
            return model
        size, rest = divmod(self.experts, self.n_group)
        if rest or size < 2 or size * self.topk_group < self.experts_per_token:
            raise InputError(
                f"{self.shown('n_group')} must divide {self.shown('experts')} into groups of two or more, of which "
                f"{self.shown('topk_group')} hold {self.shown('experts_per_token')}. Change them."
            )
        return replace(model, expert_groups=self.n_group, groups_per_token=self.topk_group)

    def limits_groups(self) -> bool:
        return True

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace


class DeepseekV2(_Deepseek):
    fixed: ClassVar = {"rope_interleaved": True}

    experts: _Experts = Field(64, alias="n_routed_experts")
    experts_per_token: Count = Field(alias="num_experts_per_tok")
    expert_intermediate: Width = Field(1407, alias="moe_intermediate_size")
    n_shared_experts: Annotated[Whole, Field(ge=0, le=4096)] = 2
    router_scale: Positive = Field(1, alias="routed_scaling_factor")
    router_normalises: Off = Field(False, alias="norm_topk_prob")  # Transformers and DeepSeek's own code differ on it
    scoring_func: Annotated[Choice, only("softmax")] = "softmax"
    topk_method: Choice = "greedy"
    mlp_bias: Off = False

    def limits_groups(self) -> bool:
        if self.topk_method not in ("greedy", "group_limited_greedy"):
            raise InputError(f"{self.shown('topk_method')}: use greedy or group_limited_greedy, {OWN_MODEL}")
        return self.topk_method == "group_limited_greedy"


class DeepseekV3(_Deepseek):
    fixed: ClassVar = {"router_scores": "sigmoid", "router_correction": True}

    positions: Positions = Field(4096, alias="max_position_embeddings")
    rope_interleaved: bool = Field(True, alias="rope_interleave")
    experts: _Experts = Field(256, alias="n_routed_experts")
    experts_per_token: Count = Field(8, alias="num_experts_per_tok")
    expert_intermediate: Width = Field(2048, alias="moe_intermediate_size")
    first_k_dense_replace: LayerIndex = 3
    n_group: _Experts = 8
    topk_group: _Experts = 4
    router_scale: Positive = Field(2.5, alias="routed_scaling_factor")
    router_normalises: bool = Field(True, alias="norm_topk_prob")
    scoring_func: Annotated[Choice, only("sigmoid")] = "sigmoid"
