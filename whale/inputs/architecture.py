"""The record that says which model to build for a preset or a config."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's stretch of the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True)
class Yarn:
    """YaRN stretches the frequencies that turn less than `beta_slow` times in the original length, and keeps those
    that turn more than `beta_fast` times."""

    factor: float
    beta_fast: float
    beta_slow: float
    original_positions: int
    truncate: bool  # whether the ramp between the two starts and ends at whole dims


@dataclass(frozen=True)
class LongRope:
    """Phi-3's stretch of each frequency, with other factors for a sequence beyond the original length."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_positions: int


@dataclass(frozen=True)
class Architecture:
    """Everything that shapes the model, so that equal records build equal graphs.

    A saved `DecoderBlock` holds this record, so a field keeps its name and its default.
    """

    name: str
    family: str  # "resnet50", or a config's model_type
    seq_len: int | None  # None for images
    classes: int  # for a language model, its vocabulary
    dtype: str = "float32"  # of the published weights: "float32", "float16" or "bfloat16"
    fp8_block: tuple[int, int] = (128, 128)  # if they are stored in fp8, how many share a scale

    layers: int = 0
    hidden: int = 0
    intermediate: int = 0  # the width of a feed-forward layer that is not routed
    heads: int = 0
    key_value_heads: int = 0
    head_dim: int = 0  # of a query or a key, with its rotated part
    positions: int = 0
    tied: bool = False
    activation: str = ""  # "gelu", "gelu_tanh", "relu", "relu2" or "silu"
    norm_epsilon: float = 0.0
    initializer_stddev: float = 0.0

    dropout: float = 0.0  # of what a block adds to the residual stream
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0

    # BERT and RoBERTa
    segments: int = 0
    padding_id: int | None = None  # RoBERTa counts positions from it, and skips it

    # Images
    image: tuple[int, int, int] | None = None  # height, width and channels
    patch: tuple[int, int] | None = None

    # The rest is for the rotary families. First, the shape of a block.
    norm: Literal["rms", "layer"] = "rms"
    norm_place: Literal["before", "after", "both"] = "before"  # of attention, and of the feed-forward layer
    norm_offset: float = 0.0  # what the published model adds to its norms' stored scales
    parallel_residual: bool = False  # attention and the feed-forward layer read the same input
    gated: bool = True
    gate_limit: float | None = None  # gpt-oss clips both halves of a gated layer, and adds one to the linear half
    gate_slope: float = 1.0  # with `gate_limit`, the gate is x * sigmoid(gate_slope * x)
    feedforward_bias: bool = False
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    # Attention
    qkv_bias: bool = False
    output_bias: bool = False
    # Of queries and keys: of each head, of all heads together, or of each rotated head and without a weight.
    qk_norm: Literal["head", "all_heads", "rotated"] | None = None
    score_scale: float | None = None  # None: one over the root of `head_dim`
    score_cap: float | None = None
    sinks: bool = False  # each head has a learnt score that takes part in the softmax
    sliding_window: int | None = None
    attention_chunk: int | None = None  # a token sees only its own chunk of so many positions
    full_attention_layers: tuple[int, ...] = ()  # those that ignore the window or the chunks

    # Latent attention
    key_value_rank: int = 0
    query_rank: int = 0  # zero: the queries are projected directly
    value_dim: int = 0

    # Rotary positions
    rope_theta: float = 0.0
    rope_dim: int = 0  # how much of a head is rotated: its start, or in latent attention its end
    rope_interleaved: bool = False  # neighbours are paired, and not the two halves
    rope_amplitude: float = 1.0
    rope_linear_factor: float = 1.0
    rope_llama3: Llama3Scaling | None = None
    rope_yarn: Yarn | None = None
    rope_long: LongRope | None = None
    window_rope_theta: float | None = None  # the layers with a window use this, and no scaling
    unrotated_layers: tuple[int, ...] = ()
    # In those layers a query grows by this factor of the logarithm of its position, in steps of so many positions.
    temperature: float = 0.0
    temperature_step: int = 0

    # Routed experts
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
    shared_intermediate: int = 0  # of all shared experts together
    dense_layers: tuple[int, ...] = ()  # those without experts
    router_scores: Literal["softmax", "sigmoid"] = "softmax"
    router_bias: bool = False
    router_correction: bool = False  # a fixed bias on the scores, which counts only for the choice
    router_normalises: bool = True  # the chosen experts' weights sum to one, before `router_scale`
    router_scale: float = 1.0
    router_scales_input: bool = False  # an expert's weight multiplies its input, and not its output
    expert_groups: int = 1
    groups_per_token: int = 1
    router_loss_weight: float = 0.0

    # Multi-token prediction: further blocks, each of which learns one more token ahead.
    mtp_layers: int = 0
    mtp_loss_weight: float = 0.0

    def kind_of(self, layer: int) -> tuple[bool, ...]:
        """Blocks of one kind are built alike."""
        return layer in self.full_attention_layers, layer in self.unrotated_layers, layer in self.dense_layers

    def with_layers(self, layers: Sequence[int]) -> Architecture:
        """The model whose blocks are like these of this one, in this order."""

        def kept(listed: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(at for at, layer in enumerate(layers) if layer in listed)

        return replace(
            self,
            layers=len(layers),
            full_attention_layers=kept(self.full_attention_layers),
            unrotated_layers=kept(self.unrotated_layers),
            dense_layers=kept(self.dense_layers),
        )
