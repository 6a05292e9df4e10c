"""The record that says which model to build for a preset or a config."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's stretch of the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True)
class Architecture:
    """Everything that shapes the model, so that equal records build equal graphs."""

    name: str
    family: str  # "resnet50", or a config's model_type
    seq_len: int | None  # None for images
    classes: int  # for a language model, its vocabulary

    layers: int = 0
    hidden: int = 0
    intermediate: int = 0
    heads: int = 0
    key_value_heads: int = 0
    head_dim: int = 0
    positions: int = 0
    tied: bool = False
    activation: str = ""  # "gelu", "gelu_tanh", "relu" or "silu"
    norm_epsilon: float = 0.0
    initializer_stddev: float = 0.0

    # BERT and GPT-2
    dropout: float = 0.0
    embedding_dropout: float = 0.0
    segments: int = 0

    # The rotary families
    rope_theta: float = 0.0
    rope_linear_factor: float = 1.0
    rope_llama3: Llama3Scaling | None = None
    sliding_window: int | None = None
    full_attention_layers: tuple[int, ...] = ()  # those that ignore the sliding window

    # Mixtral
    experts: int = 0
    experts_per_token: int = 0
    router_loss_weight: float = 0.0
