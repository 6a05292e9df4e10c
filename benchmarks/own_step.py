"""A model's own `train_step` on one device, against stock Keras's.

Target: at most 1.05 times stock Keras. Both go through `fit`, take turns, and are compared by their medians.
`gan` takes two gradients, with an update between them. `vae` takes one, clips it, and keeps three metrics.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import whale

whale.use_cpu_devices(1)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from keras import layers, ops  # noqa: E402

BATCH, LATENT, SIDE, STEPS = 32, 32, 16, 8


def encoder(outputs: int) -> keras.Model:
    hidden = [layers.Conv2D(filters, 3, 2, "same", activation="leaky_relu") for filters in (32, 64)]
    return keras.Sequential([keras.Input((SIDE, SIDE, 3)), *hidden, layers.Flatten(), layers.Dense(outputs)])


def decoder() -> keras.Model:
    start = [keras.Input((LATENT,)), layers.Dense(SIDE * SIDE * 4, "relu"), layers.Reshape((SIDE // 4, SIDE // 4, 64))]
    hidden = layers.Conv2DTranspose(32, 3, 2, "same", activation="relu")
    return keras.Sequential([*start, hidden, layers.Conv2DTranspose(3, 3, 2, "same", activation="sigmoid")])


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.critic, self.generator, self.seeds = encoder(1), decoder(), keras.random.SeedGenerator(0)
        self.d_optimizer, self.g_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()
        self.d_loss, self.g_loss = keras.metrics.Mean(), keras.metrics.Mean()

    def fakes(self) -> tf.Tensor:
        return self.generator(keras.random.normal((BATCH, LATENT), seed=self.seeds))

    def train_step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        fake = self.fakes()
        with tf.GradientTape() as tape:
            d_loss = ops.mean(ops.softplus(self.critic(fake)) + ops.softplus(-self.critic(real)))
        self.d_optimizer.apply(tape.gradient(d_loss, self.critic.trainable_weights), self.critic.trainable_weights)
        with tf.GradientTape() as tape:
            g_loss = ops.mean(ops.softplus(-self.critic(self.fakes())))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": self.d_loss(d_loss), "g_loss": self.g_loss(g_loss)}


class VAE(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder, self.seeds = encoder(2 * LATENT), decoder(), keras.random.SeedGenerator(0)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "error", "kl")]

    def train_step(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
            drawn = mean + ops.exp(log_variance / 2) * keras.random.normal(mean.shape, seed=self.seeds)
            error = ops.sum(ops.square(images - self.decoder(drawn))) / BATCH
            kl = ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / (2 * BATCH)
            loss = error + kl
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 1.0)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {found.name: found(value) for found, value in zip(self.trackers, (loss, error, kl), strict=True)}


def compiled(kind: type[keras.Model]) -> keras.Model:
    model = kind()
    model.compile("adam")
    return model


def step_times(model: keras.Model, data: tf.data.Dataset, clock: Callable[[], float]) -> list[float]:
    marks: list[float] = []
    timer = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: marks.append(clock()))
    model.fit(data, steps_per_epoch=STEPS + 1, callbacks=[timer], verbose=0, shuffle=False)
    return [after - before for before, after in itertools.pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is not idle")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    data = tf.data.Dataset.from_tensors(tf.random.uniform((BATCH, SIDE, SIDE, 3), seed=0)).repeat()
    print(f"{'workload':<10}{'stock':>10}{'Whale':>10}{'ratio':>7}{'predicted':>11}")
    for kind in (GAN, VAE):
        stock, ours = compiled(kind), whale.parallelize(compiled(kind), strategy="dp=1")
        times: list[list[float]] = [[], []]
        for _ in range(options.rounds):
            for found, model in zip(times, (stock, ours), strict=True):
                found += step_times(model, data, clock)
        stock_s, ours_s = map(statistics.median, times)
        figures = f"{stock_s:>9.4f}s{ours_s:>9.4f}s{ours_s / stock_s:>7.2f}{ours.plan.estimate.step_time_s:>10.4f}s"
        print(f"{kind.__name__.lower():<10}{figures}")


if __name__ == "__main__":
    main()
