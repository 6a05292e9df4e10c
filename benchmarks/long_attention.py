"""The peak memory of a step with causal attention over 8,192 tokens, in stock Keras and in Whale's blocks.

Target: under a quarter of stock Keras's. TensorFlow's allocator counts both, in one process.
Run it as `python -m benchmarks.long_attention`.
"""

import os
import time

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # the CPU allocator that keeps statistics

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import keras_hub  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

LENGTH, VOCABULARY = 8192, 1000


def llama() -> keras.Model:
    backbone = keras_hub.models.LlamaBackbone(
        vocabulary_size=VOCABULARY,
        num_layers=2,
        num_query_heads=4,
        num_key_value_heads=2,
        hidden_dim=128,
        intermediate_dim=256,
    )
    model = keras.Model(backbone.input, backbone.token_embedding(backbone.output, reverse=True))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def second_step(model: keras.Model) -> tuple[int, float]:
    """Its peak in bytes, and its seconds."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(1, LENGTH + 1), dtype="int32")
    batch = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((1, LENGTH), "int32")}, tokens[:, 1:]
    model.train_on_batch(*batch)
    tf.config.experimental.reset_memory_stats("CPU:0")
    started = time.perf_counter()
    model.train_on_batch(*batch)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"], time.perf_counter() - started


def main() -> None:
    ours = whale.parallelize(llama, strategy="attention_blocks=true")
    (ours_bytes, ours_s), (stock_bytes, stock_s) = second_step(ours), second_step(llama())
    print(
        f"stock {stock_bytes / 2**20:.0f} MiB in {stock_s:.1f} s, Whale {ours_bytes / 2**20:.0f} MiB in {ours_s:.1f} s"
    )
    print(f"{ours_bytes / stock_bytes:.3f} of the memory")
    print(f"predicted {ours.plan.estimate.peak_memory_bytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
