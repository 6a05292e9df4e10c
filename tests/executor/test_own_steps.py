"""Models with their own train_step, test_step or predict_step."""

from functools import cache, partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import whale
from tests import own_steps
from tests.own_steps import classifier, images, labelled, tokens
from whale.profiler.optimizer import optimizers_of

CASES = {
    "gan": (own_steps.gan, images),
    "wgan": (own_steps.wgan, images),
    "two tapes": (own_steps.spectral_gan, images),
    "vae": (own_steps.vae, images),
    "distiller": (own_steps.distiller, labelled),
    "simclr": (own_steps.simclr, labelled),
    "diffusion": (own_steps.diffusion, images),
    "diffusion with batch norm": (partial(own_steps.diffusion, batch_norm=True), images),
    "sharpness": (partial(classifier, own_steps.SharpnessAware), tokens),
    "accumulating": (partial(classifier, own_steps.Accumulating), tokens),
    "penalising": (partial(classifier, own_steps.PenalisingSlopes), tokens),
    "delegating": (partial(classifier, own_steps.Delegating), tokens),
}
VALIDATED = ("vae", "distiller", "simclr", "diffusion")
PIPELINE = "pp=2,micro_batch_size=2"


def fitted(name, wrap):
    build, data = CASES[name]
    keras.utils.set_random_seed(3)
    model = wrap(build)
    validation = data() if name in VALIDATED else None
    return model, model.fit(data(), epochs=2, validation_data=validation, shuffle=False, verbose=0).history


@cache
def stock(name):
    return fitted(name, lambda build: build())


def assert_same_fit(name, strategy):
    (theirs, their_logs), (ours, our_logs) = (
        stock(name),
        fitted(name, partial(whale.parallelize, cluster="local:4", strategy=strategy)),
    )
    assert our_logs.keys() == their_logs.keys()
    for key in their_logs:
        np.testing.assert_allclose(our_logs[key], their_logs[key], 1e-4, 1e-5, err_msg=key)
    for own, other in zip(ours.variables, theirs.variables, strict=True):
        np.testing.assert_allclose(own.numpy(), other.numpy(), 1e-4, 1e-5, err_msg=own.path)
    return ours


def test_a_gan_has_parity_and_splits_its_noise_by_batch():
    model = assert_same_fit("gan", "dp=3")
    assert optimizers_of(model.keras_model) == [model.d_optimizer, model.g_optimizer]
    assert int(model.d_optimizer.iterations) == int(model.g_optimizer.iterations) == 6
    program = model._whale_steps.prepare(next(iter(images()))).program
    products = [index for index, op in enumerate(program.graph.ops) if op.rule.family == "product"]
    assert all(program.share(program.compute(index)) == pytest.approx(1 / 3) for index in products)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *((name, "dp=3") for name in ("wgan", "vae", "distiller", "simclr", "diffusion with batch norm")),
        *((name, "tp=3") for name in ("gan", "wgan", "vae", "distiller", "simclr", "diffusion")),
        *((name, "dp=2,tp=2,zero=3") for name in ("wgan", "two tapes", "diffusion", "sharpness", "penalising")),
        *((name, PIPELINE) for name in ("vae", "distiller", "diffusion", "accumulating", "delegating")),
        ("gan", "dp=2,zero=2,recompute=full"),
        ("two tapes", "dp=2,zero=1,recompute=selective,offload=optimizer"),
        ("simclr", "dp=4,zero=1"),
        ("accumulating", "dp=3,zero=2"),
    ],
)
def test_a_models_own_steps_have_parity(name, strategy):
    assert_same_fit(name, strategy)


@pytest.mark.slow
def test_a_models_own_predict_step_runs_before_and_after_training():
    keras.utils.set_random_seed(0)
    model = whale.parallelize(own_steps.vae, "local:2", strategy="dp=2")
    for _ in range(2):
        ours, theirs = (found.predict(own_steps.IMAGES[:5], verbose=0) for found in (model, model.keras_model))
        for key in ("code", "image"):
            np.testing.assert_allclose(ours[key], theirs[key], 1e-4, 1e-5)
        model.fit(own_steps.IMAGES, batch_size=7, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wgan", "distiller"])
def test_verify_and_run_report_the_logged_loss_of_each_batch(name):
    build, data = CASES[name]
    verified = whale.verify(build, data, "local:2", strategy="dp=2", steps=3, seed=1)
    assert verified.passed and len(verified.reference_losses) == 3
    run = whale.run(build, data, "local:2", strategy="dp=2", steps=3, seed=1)
    np.testing.assert_allclose(run.losses, verified.reference_losses, 1e-4, 1e-5)


@pytest.mark.slow
def test_the_profile_and_the_estimate_cover_the_whole_step():
    profile = whale.profile(own_steps.wgan, data=images)
    model = own_steps.wgan()
    convolutions = [op for op in profile.graph.ops if op.type == "Conv2D"]
    assert len(convolutions) == 2 * 3 + 1 and all(op.backward for op in convolutions)
    memory = whale.estimate(profile, "local:1", strategy="dp=1", batch_size=6).estimate.memory
    assert memory.optimizer_bytes == 2 * 4 * sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert len(whale.plan(profile, "local:4", batch_size=6).stages) == 1
    for strategy, words in (("pp=2", "A pipeline needs one loss"), ("micro_batch_size=2", "Micro-batches would")):
        with pytest.raises(whale.InputError, match=f"{words}.*train_step takes several gradients"):
            whale.estimate(profile, "local:2", strategy=strategy, batch_size=6)


def test_a_step_that_trains_a_plain_variable_is_refused_by_name():
    scale = tf.Variable(1.0, name="scale")

    class Scaled(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self(data[0]) * scale)
            return {"slope": tape.gradient(loss, scale)}

    with pytest.raises(whale.InputError, match="trains scale:0, a plain"):
        whale.plan(classifier(Scaled), "local:1", data=tokens)
