"""The models of the search benchmarks that are no presets. Profiling allocates none of their weights."""

LLAMA2_7B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
LLAMA2_70B = LLAMA2_7B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
}
LLAMA3_8B = LLAMA2_7B | {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA3_405B = LLAMA3_8B | {
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "num_attention_heads": 128,
    "intermediate_size": 53248,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "vocab_size": 129280,
    "max_position_embeddings": 4096,
}
GPT_2_7B = {"model_type": "gpt2", "n_layer": 32, "n_embd": 2560, "n_head": 32, "vocab_size": 50257, "n_positions": 2048}


def unet3d():
    """Five levels over 128 x 128 x 128 voxels, with nnU-Net's widths and a norm over each sample."""
    import keras
    from keras import layers

    def level(x, filters):
        for _ in range(2):
            x = layers.ReLU()(layers.GroupNormalization(8)(layers.Conv3D(filters, 3, padding="same")(x)))
        return x

    x = volumes = keras.Input((128, 128, 128, 4))
    skips = []
    for filters in (32, 64, 128, 256):
        skips.append(level(x, filters))
        x = layers.MaxPooling3D()(skips[-1])
    x = level(x, 320)
    for skip in reversed(skips):
        x = layers.Conv3DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = level(layers.concatenate([x, skip]), skip.shape[-1])
    return _compiled(volumes, layers.Conv3D(4, 1)(x))


def t5_3b():
    """T5-3B, with 512 tokens into the encoder and 512 into the decoder."""
    import keras
    import keras_hub

    backbone = keras_hub.models.T5Backbone(
        vocabulary_size=32128,
        num_layers=24,
        num_heads=32,
        hidden_dim=1024,
        intermediate_dim=16384,
        key_value_dim=128,
        use_gated_activation=False,
        activation="relu",
        tie_embedding_weights=True,
    )
    inputs = {name: keras.Input((512,), dtype="int32", name=name) for name in backbone.input}
    return _compiled(inputs, backbone.token_embedding(backbone(inputs)["decoder_sequence_output"], reverse=True))


def _compiled(inputs, logits):
    import keras

    model = keras.Model(inputs, logits)
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
