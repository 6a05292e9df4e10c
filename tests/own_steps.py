"""Small models with steps of their own, in plain Keras, written in the several ways in which users write them."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops, optimizers

BATCH, LATENT = 6, 5
_RNG = np.random.default_rng(0)
IMAGES = _RNG.uniform(size=(3 * BATCH, 4, 4, 2)).astype("float32")
LABELS = _RNG.integers(3, size=len(IMAGES)).astype("int32")
IDS = _RNG.integers(7, size=(len(IMAGES), 4)).astype("int32")


def images():
    return tf.data.Dataset.from_tensor_slices(IMAGES).batch(BATCH, drop_remainder=True)


def labelled():
    return tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(BATCH, drop_remainder=True)


def tokens():
    return tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(BATCH, drop_remainder=True)


def adam(rate=0.01):
    """With a large epsilon, or it would turn the rounding of a gradient that is truly zero into steps."""
    return optimizers.Adam(rate, epsilon=1e-3)


def encoder(outputs, name, *middle):
    hidden = [layers.Conv2D(6, 3, 2, "same"), *middle, layers.LeakyReLU(0.2), layers.Flatten()]
    return keras.Sequential([keras.Input((4, 4, 2)), *hidden, layers.Dense(outputs)], name=name)


def decoder(name, *middle):
    hidden = [layers.Dense(24, "tanh"), layers.Reshape((2, 2, 6)), *middle]
    last = layers.Conv2DTranspose(2, 3, 2, "same", activation="sigmoid")
    return keras.Sequential([keras.Input((LATENT,)), *hidden, last], name=name)


class GAN(keras.Model):
    def __init__(self, discriminator, generator):
        super().__init__()
        self.discriminator, self.generator = discriminator, generator
        self.seed_generator = keras.random.SeedGenerator(1337)

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn
        self.d_loss, self.g_loss = keras.metrics.Mean(name="d_loss"), keras.metrics.Mean(name="g_loss")

    @property
    def metrics(self):
        return [self.d_loss, self.g_loss]

    def train_step(self, real):
        size = ops.shape(real)[0]
        fake = self.generator(keras.random.normal((size, LATENT), seed=self.seed_generator))
        labels = ops.concatenate([ops.ones((size, 1)), ops.zeros((size, 1))], axis=0)
        labels += 0.05 * tf.random.uniform(tf.shape(labels))
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.discriminator(ops.concatenate([fake, real], axis=0), training=True))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        noise = keras.random.normal((size, LATENT), seed=self.seed_generator)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ops.zeros((size, 1)), self.discriminator(self.generator(noise, training=True)))
        self.g_optimizer.apply(
            tape.gradient(g_loss, self.generator.trainable_weights), self.generator.trainable_weights
        )
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def gan(kind=GAN, discriminator=lambda: encoder(1, "discriminator", layers.Dropout(0.2))):
    model = kind(discriminator(), decoder("generator", layers.BatchNormalization()))
    model.compile(adam(), adam(0.02), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


class WGAN(GAN):
    def penalty(self, real, fake):
        mixed = real + tf.random.uniform([tf.shape(real)[0], 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            scores = self.discriminator(mixed, training=True)
        slopes = tape.gradient(scores, [mixed])[0]
        return tf.reduce_mean((tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=[1, 2, 3])) - 1.0) ** 2)

    def train_step(self, real):
        critic, generator, shape = self.discriminator, self.generator, (tf.shape(real)[0], LATENT)
        for _ in range(2):
            noise = tf.random.normal(shape)
            with tf.GradientTape() as tape:
                fake = generator(noise, training=True)
                distance = tf.reduce_mean(critic(fake, training=True)) - tf.reduce_mean(critic(real, training=True))
                d_loss = distance + 10 * self.penalty(real, fake)
            self.d_optimizer.apply(tape.gradient(d_loss, critic.trainable_variables), critic.trainable_variables)
        with tf.GradientTape() as tape:
            g_loss = -tf.reduce_mean(critic(generator(tf.random.normal(shape), training=True), training=True))
        self.g_optimizer.apply(tape.gradient(g_loss, generator.trainable_variables), generator.trainable_variables)
        return {"d_loss": d_loss, "g_loss": g_loss}


def wgan():
    return gan(WGAN)


class TwoTapes(GAN):
    """Both gradients come from one forward pass."""

    @tf.function
    def train_step(self, real):
        critic, generator = self.discriminator, self.generator
        with tf.GradientTape() as g_tape, tf.GradientTape() as d_tape:
            fake = generator(tf.random.normal((tf.shape(real)[0], LATENT)), training=True)
            of_real, of_fake = critic(real, training=True), critic(fake, training=True)
            g_loss = self.loss_fn(tf.ones_like(of_fake), of_fake)
            d_loss = self.loss_fn(tf.ones_like(of_real), of_real) + self.loss_fn(tf.zeros_like(of_fake), of_fake)
        g_slopes = g_tape.gradient(g_loss, generator.trainable_variables)
        d_slopes = d_tape.gradient(d_loss, critic.trainable_variables)
        self.g_optimizer.apply(g_slopes, generator.trainable_variables)
        if self.g_optimizer.iterations % 2 == 1:
            self.d_optimizer.apply(d_slopes, critic.trainable_variables)
        return {"d_loss": d_loss, "g_loss": g_loss}


def spectral_gan():
    def critic():
        hidden = [layers.SpectralNormalization(layers.Conv2D(6, 3, 2, "same", activation="silu")), layers.Flatten()]
        return keras.Sequential([keras.Input((4, 4, 2)), *hidden, layers.Dense(1)], name="discriminator")

    return gan(TwoTapes, critic)


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = encoder(2 * LATENT, "encoder"), decoder("decoder")
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "reconstruction_loss", "kl_loss")]

    @property
    def metrics(self):
        return self.trackers

    def losses_of(self, data):
        mean, log_variance = ops.split(self.encoder(data), 2, axis=1)
        drawn = mean + ops.exp(0.5 * log_variance) * keras.random.normal(ops.shape(mean))
        errors = ops.mean(ops.sum(keras.losses.binary_crossentropy(data, self.decoder(drawn)), axis=(1, 2)))
        kl = ops.mean(ops.sum(-0.5 * (1 + log_variance - ops.square(mean) - ops.exp(log_variance)), axis=1))
        return errors + kl, errors, kl

    def logs(self, losses):
        for tracker, loss in zip(self.trackers, losses, strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def train_step(self, data):
        with tf.GradientTape() as tape:
            losses = self.losses_of(data)
        slopes, norm = tf.clip_by_global_norm(tape.gradient(losses[0], self.trainable_weights), 0.5)
        self.optimizer.apply_gradients(zip(slopes, self.trainable_weights, strict=True))
        return self.logs(losses) | {"norm": norm, "rate": self.optimizer.learning_rate}

    def test_step(self, data):
        return self.logs(self.losses_of(data))

    def predict_step(self, data):
        mean = self.encoder(data)[:, :LATENT]
        return {"code": mean, "image": self.decoder(mean)}


def vae():
    model = VAE()
    model.compile(optimizer=adam())
    return model


class Distiller(keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = encoder(3, "teacher"), keras.Sequential(name="student")
        for layer in (layers.Flatten(), layers.Dense(6, "gelu"), layers.Dense(3)):  # built by the first step
            self.student.add(layer)

    def call(self, x):
        return self.student(x)

    def train_step(self, data):
        x, y = data
        soft = ops.softmax(self.teacher(x, training=False) / 3)
        with tf.GradientTape() as tape:
            logits = self.student(x, training=True)
            gap = ops.mean(keras.losses.kl_divergence(soft, ops.softmax(logits / 3)))
            loss = 0.3 * self.compute_loss(y=y, y_pred=logits) + 9 * gap
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.student.trainable_variables), self.student.trainable_variables)
        for metric in self.metrics:
            metric.update_state(loss) if metric.name == "loss" else metric.update_state(y, logits)
        return self.get_metrics_result() | {"gap": gap}


def distiller():
    model = Distiller()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizers.LossScaleOptimizer(adam(), dynamic_growth_steps=2), loss, metrics=["accuracy"])
    return model


class SimCLR(keras.Model):
    def __init__(self):
        super().__init__()
        self.augment = keras.Sequential([layers.RandomFlip(), layers.GaussianNoise(0.1)], name="augment")
        self.encoder, self.head, self.probe = encoder(6, "encoder"), layers.Dense(6, name="head"), layers.Dense(3)

    def compile(self, contrastive_optimizer, probe_optimizer):
        super().compile(optimizer=None)
        self.optimizers = {"contrastive": contrastive_optimizer, "probe": probe_optimizer}
        self.c_accuracy = keras.metrics.SparseCategoricalAccuracy(name="c_accuracy")
        self.p_accuracy = keras.metrics.SparseCategoricalAccuracy(name="p_accuracy")

    def train_step(self, data):
        x, y = data
        views = [self.augment(x, training=True) for _ in range(2)]
        with tf.GradientTape() as tape:
            first, second = (ops.normalize(self.head(self.encoder(view, training=True)), axis=1) for view in views)
            similarities, labels = ops.matmul(first, ops.transpose(second)) / 0.5, ops.arange(ops.shape(x)[0])
            both = (similarities, ops.transpose(similarities))
            c_loss = sum(keras.losses.sparse_categorical_crossentropy(labels, s, from_logits=True) for s in both) / 2
        weights = self.encoder.trainable_weights + self.head.trainable_weights
        self.optimizers["contrastive"].apply(tape.gradient(c_loss, weights), weights)
        self.c_accuracy.update_state(labels, similarities)
        with tf.GradientTape() as tape:
            logits = self.probe(self.encoder(x, training=False))
            p_loss = ops.mean(keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))
        self.optimizers["probe"].apply(
            tape.gradient(p_loss, self.probe.trainable_weights), self.probe.trainable_weights
        )
        self.p_accuracy.update_state(y, logits)
        return {
            "c_loss": ops.mean(c_loss),
            "c_accuracy": self.c_accuracy.result(),
            "p_accuracy": self.p_accuracy.result(),
        }

    def test_step(self, data):
        self.p_accuracy.update_state(data[1], self.probe(self.encoder(data[0], training=False)))
        return {"p_accuracy": self.p_accuracy.result()}


def simclr():
    model = SimCLR()
    model.compile(adam(), optimizers.SGD(0.1, momentum=0.9))
    return model


class Diffusion(keras.Model):
    def __init__(self, batch_norm):
        super().__init__()
        noisy, variances = keras.Input((4, 4, 2)), keras.Input((1, 1, 1))
        x = layers.Conv2D(6, 3, padding="same", activation="swish")(noisy) + layers.Dense(6, use_bias=False)(variances)
        x = layers.BatchNormalization(center=False)(x) if batch_norm else x
        self.network = keras.Model([noisy, variances], layers.Conv2D(2, 1)(x), name="network")
        self.ema_network = keras.models.clone_model(self.network)
        self.ema_network.name = "ema_network"
        self.noise_loss = keras.metrics.Mean(name="n_loss")

    def denoised(self, network, clean, training):
        size = ops.shape(clean)[0]
        noises, angles = keras.random.normal(ops.shape(clean)), keras.random.uniform((size, 1, 1, 1), 0.3, 1.5)
        noisy = ops.cos(angles) * clean + ops.sin(angles) * noises
        return self.loss(noises, network([noisy, ops.sin(angles) ** 2], training=training))

    def train_step(self, clean):
        with tf.GradientTape() as tape:
            loss = self.denoised(self.network, clean, training=True)
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.noise_loss.update_state(loss)
        for weight, average in zip(self.network.weights, self.ema_network.weights, strict=True):
            average.assign(0.8 * average + 0.2 * weight)
        return {"n_loss": self.noise_loss.result()}

    def test_step(self, clean):
        self.noise_loss.update_state(self.denoised(self.ema_network, clean, training=False))
        return {"n_loss": self.noise_loss.result()}


def diffusion(batch_norm=False):
    model = Diffusion(batch_norm)
    model.compile(optimizers.AdamW(0.01, weight_decay=0.1, epsilon=1e-3), keras.losses.mean_squared_error)
    return model


class SharpnessAware(keras.Sequential):
    """It moves its weights, takes a second gradient there, and moves them back."""

    def train_step(self, data):
        (x, y), weights = data, self.trainable_variables
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        first = tape.gradient(loss, weights)
        moves = [0.05 * tf.convert_to_tensor(slope) / tf.linalg.global_norm(first) for slope in first]
        for weight, move in zip(weights, moves, strict=True):
            weight.assign_add(move)
        with tf.GradientTape() as tape:
            second = self.compute_loss(y=y, y_pred=self(x, training=True))
        slopes = tape.gradient(second, weights)
        for weight, move in zip(weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(slopes, weights)
        return {"loss": loss}


class Accumulating(keras.Sequential):
    """It keeps sums of its gradients, applies them at every second step, and skips a step whose loss is not finite."""

    def compile(self, *args):
        super().compile(*args)
        self.count = keras.Variable(0, dtype="int32", trainable=False)
        self.sums = [keras.Variable(ops.zeros(weight.shape), trainable=False) for weight in self.trainable_weights]

    def apply_sums(self):
        self.optimizer.apply([total.value for total in self.sums], self.trainable_weights)
        for total in self.sums:
            total.assign(ops.zeros(total.shape))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            with tape.stop_recording():
                own = self(x)
            predicted = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=predicted) + ops.mean(own * predicted)
        for total, slope in zip(self.sums, tape.gradient(loss, self.trainable_weights), strict=True):
            total.assign_add(tf.convert_to_tensor(slope))
        self.count.assign_add(1)
        tf.cond((self.count % 2 == 0) & tf.math.is_finite(loss), self.apply_sums, lambda: None)
        return {"loss": loss}


class PenalisingSlopes(keras.Sequential):
    """Its loss depends on the gradients of its weights."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = self.compute_loss(y=y, y_pred=self(x, training=True))
            slopes = inner.gradient(loss, self.layers[-1].trainable_weights)
            loss += sum(ops.sum(ops.square(slope)) for slope in slopes)
        self.optimizer.apply(outer.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Delegating(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def classifier(kind):
    hidden = [layers.Embedding(7, 6), layers.Flatten(), layers.Dense(6, "tanh", kernel_regularizer="l2")]
    model = kind([keras.Input((4,), dtype="int32"), *hidden, layers.Dense(3)])
    model.compile(adam(), lambda y, logits: ops.sum(ops.square(ops.one_hot(y, 3) - logits), -1))
    return model
