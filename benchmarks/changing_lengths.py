"""Epochs over 100 lengths in random order, on one device, against stock Keras.

Targets: the first epoch, with planning and compiling, takes at most 3 times as long as stock Keras's, and later ones
1.1 times. Later epochs take turns, and are compared by their medians. `grew` is the growth of the process's memory.
"""

import argparse
import statistics
import time
from pathlib import Path

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers  # noqa: E402

BATCH, VOCABULARY, WIDTH, LENGTHS = 16, 1000, 128, range(8, 108)


def transformer() -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(ids)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, WIDTH // 4)(normed, normed, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(layers.LayerNormalization()(x)))
    model = keras.Model(ids, layers.Dense(VOCABULARY)(x))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def sentences() -> tf.data.Dataset:
    def batch(length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids = tf.random.stateless_uniform((BATCH, length), (length, 0), 0, VOCABULARY, tf.int32)
        return ids, ids

    lengths = np.random.default_rng(0).permutation(LENGTHS).astype("int32")
    return tf.data.Dataset.from_tensor_slices(lengths).map(batch)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is not idle")
    options = parser.parse_args()
    clock, data = time.process_time if options.cpu_time else time.perf_counter, sentences()
    warm_up = keras.Sequential([layers.Dense(1)])  # so that neither side pays for TensorFlow's first function
    warm_up.compile("adam", "mse")
    warm_up.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    models = {"stock": transformer(), "Whale": whale.parallelize(transformer, strategy="dp=1")}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    grown: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(options.epochs):
        for name, model in models.items():
            started, before = clock(), resident_mib()
            model.fit(data, shuffle=False, verbose=0)
            seconds[name].append(clock() - started)
            grown[name].append(resident_mib() - before)
    print(f"{'epochs':<8}{'stock':>9}{'Whale':>9}{'ratio':>7}{'stock grew':>14}{'Whale grew':>14}")
    for label, epochs in (("first", slice(1)), ("later", slice(1, None))):
        stock_s, ours_s = (statistics.median(found[epochs]) for found in seconds.values())
        growth = "".join(f"{sum(found[epochs]):>10.0f} MiB" for found in grown.values())
        print(f"{label:<8}{stock_s:>8.2f}s{ours_s:>8.2f}s{ours_s / stock_s:>7.2f}{growth}")


if __name__ == "__main__":
    main()
