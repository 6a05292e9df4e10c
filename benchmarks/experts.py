"""keras-hub's Mixtral with 2 of 16 experts for each token, in stock Keras and under Whale on one device.

Target: at least twice as fast. The two take turns, and are compared by their medians.
Run it as `python -m benchmarks.experts`.
"""

import statistics
import time

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import keras_hub  # noqa: E402
import numpy as np  # noqa: E402

BATCH, LENGTH, VOCABULARY, ROUNDS = 8, 128, 1000, 5


def mixtral() -> keras.Model:
    backbone = keras_hub.models.MixtralBackbone(
        vocabulary_size=VOCABULARY,
        num_layers=2,
        num_query_heads=4,
        num_key_value_heads=2,
        hidden_dim=128,
        intermediate_dim=448,
        num_experts=16,
        top_k=2,
    )
    model = keras.Model(backbone.input, backbone.token_embedding(backbone.output, reverse=True))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main() -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype="int32")
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones((BATCH, LENGTH), "int32")}
    stock, ours = mixtral(), whale.parallelize(mixtral, strategy="dp=1")
    times: tuple[list[float], list[float]] = [], []
    for _ in range(1 + ROUNDS):
        for found, model in zip(times, (stock, ours), strict=True):
            started = time.perf_counter()
            model.train_on_batch(inputs, tokens[:, 1:])
            found.append(time.perf_counter() - started)
    stock_s, ours_s = (statistics.median(found[1:]) for found in times)
    print(f"stock {stock_s:.3f} s, Whale {ours_s:.3f} s: {stock_s / ours_s:.2f} times as fast")
    print(f"predicted {ours.plan.estimate.step_time_s:.3f} s")


if __name__ == "__main__":
    main()
