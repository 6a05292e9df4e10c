"""A tiny config of each model type, with its unusual settings turned on."""

SIZES = {
    "vocab_size": 51,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "pad_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
LATENT = {
    **SIZES,
    **EXPERTS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.1},
}
GEMMA = {**GROUPED, "head_dim": 8, "sliding_window": 3, "query_pre_attn_scalar": 5}
LONG_ROPE = {"type": "longrope", "short_factor": [1.5], "long_factor": [3.0]}

# By type, and after a slash by what else they show.
_SETTINGS = {
    "gpt2": {"vocab_size": 51, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 12},
    "bert": SIZES,
    "roberta": {**SIZES, "type_vocab_size": 1},
    "vit": {**SIZES, "image_size": 8, "patch_size": 4, "num_labels": 5},
    "llama": GROUPED,
    "llama/llama3": {**GROUPED, "rope_theta": 20.0, "rope_scaling": LLAMA3 | {"high_freq_factor": 4.0}},
    "llama/yarn": {**GROUPED, "head_dim": 8, "rope_scaling": YARN, "attention_bias": True, "mlp_bias": True},
    "mistral": {**GROUPED, "sliding_window": 4},
    "qwen2": {**GROUPED, "tie_word_embeddings": True},
    "qwen2/yarn": {**GROUPED, "rope_scaling": YARN},
    "mixtral": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral/gelu": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "hidden_act": "gelu"},
    "qwen3": {**GROUPED, "head_dim": 8, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3_moe": {**GROUPED, **EXPERTS, "num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "deepseek_v2": {**LATENT, "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {**LATENT, "q_lora_rank": 10},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "phi3": {**GROUPED, "sliding_window": 5},
    "phi3/longrope": {
        **GROUPED,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 4,
        "rope_scaling": LONG_ROPE,
    },
    "gpt_oss": {
        **GROUPED,
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 3,
        "swiglu_limit": 1.0,
    },
    "llama4_text": {
        **GROUPED,
        "head_dim": 8,
        "intermediate_size_mlp": 20,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 3,
        "floor_scale": 2,
        "rope_theta": 20.0,
        "rope_scaling": LLAMA3 | {"high_freq_factor": 1.0},
    },
    "olmo2": GROUPED,
    "gpt_neox": {**SIZES, "rotary_pct": 0.5},
    "nemotron": {**GROUPED, "head_dim": 8},
}
TINY = {name: {"model_type": name.partition("/")[0], **settings} for name, settings in _SETTINGS.items()}
