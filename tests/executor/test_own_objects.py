"""The user's own layers, optimizer and functions under a plan, against stock Keras running the very same script."""

import copy
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, ops

import whale
from tests.models import batches, normal
from whale.profiler import keras_internals

X, Y = normal(12, 6), normal(12, 3, seed=1)
FIT = {"batch_size": 6, "shuffle": False, "verbose": 0}


def assert_close(found, expected):
    keras.tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), found, expected)


def same_as_stock(script, strategy="tp=3"):
    """`script` gets a function that makes a model parallel, or leaves it as it is."""
    results = []
    for wrap in (lambda model, **_: model, lambda model, s=strategy: whale.parallelize(model, "local:4", strategy=s)):
        keras.utils.set_random_seed(5)
        results.append(script(wrap))
    assert_close(results[1], results[0])
    return results[1]


def autoencoder(optimizer=None, **options):
    encoder = keras.Sequential([keras.Input((6,)), layers.Dense(7, "tanh", name="code")])
    model = keras.Sequential([keras.Input((6,)), encoder, layers.Dense(3, name="head")])
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), "mse", **options)
    return model, encoder


def test_every_reference_reads_the_current_weights(tmp_path):
    def script(wrap):
        model, encoder = autoencoder()
        raw, seen = encoder.layers[0].kernel.value, []
        traced_earlier = tf.function(lambda: tf.reduce_sum(encoder(X)))
        traced_earlier()
        traced_later = tf.function(lambda: tf.cond(tf.constant(True), lambda: encoder(X), lambda: tf.zeros((12, 7))))

        def look(*_):
            encoder.save(tmp_path / "encoder.keras")
            with tf.GradientTape() as tape:
                total = traced_earlier()
            saved = keras.saving.load_model(tmp_path / "encoder.keras").get_weights()
            seen.append([saved, raw.numpy(), raw[0], total, tape.gradient(total, raw), traced_later()])

        parallel = wrap(model)
        parallel.fit(X, Y, epochs=2, callbacks=[callbacks.LambdaCallback(on_epoch_end=look)], **FIT)
        parallel.train_on_batch(X[:6], Y[:6])
        look()
        return seen

    seen = same_as_stock(script)
    assert not np.allclose(seen[0][1], seen[1][1]) and not np.allclose(seen[1][1], seen[2][1])


def test_every_kind_of_write_counts_from_the_next_step():
    def script(wrap):
        model, encoder = autoencoder(keras.optimizers.Adam(0.05))
        kernel, bias = encoder.weights
        parallel = wrap(model)
        prune = tf.function(lambda: kernel.assign(ops.where(ops.abs(kernel) < 0.3, 0.0, kernel)))

        def reset_moments():
            moments = [variable for variable in parallel.optimizer.variables if len(variable.shape)]
            assert len(moments) == 8
            for moment in moments:
                moment.assign(ops.zeros_like(moment))

        writes = [
            prune,
            lambda: bias.assign(np.ones(7)),
            lambda: kernel.value[2].assign(tf.zeros(7)),
            lambda: bias.value.scatter_add(tf.IndexedSlices([1.0], [3])),
            reset_moments,
            prune,
            lambda: parallel.optimizer.iterations.assign(0),
        ]
        writer = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: writes and writes.pop(0)())
        history = parallel.fit(X, Y, epochs=4, callbacks=[writer], **FIT).history
        return history, model.get_weights(), [variable.numpy() for variable in model.optimizer.variables]

    same_as_stock(script, "dp=2,tp=2,zero=3")


def test_steps_in_which_nobody_looks_gather_and_load_nothing(monkeypatch):
    from whale.executor.shards import _Sharded

    model, encoder = autoencoder()
    parallel = whale.parallelize(model, "local:4", strategy="tp=3")
    parallel.fit(X, Y, **FIT)
    encoder(X)
    parallel.fit(
        X, Y, callbacks=[callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: encoder.weights)], **FIT
    )
    assert not any(map(keras_internals.is_allocated, [*model.weights, *model.optimizer.variables[2:]]))
    calls = []
    for name in ("read", "load"):
        method = getattr(_Sharded, name)
        monkeypatch.setattr(_Sharded, name, lambda *args, n=name, m=method: calls.append(n) or m(*args))
    parallel.fit(X, Y, callbacks=[callbacks.TerminateOnNaN(), callbacks.ReduceLROnPlateau("loss")], **FIT)
    assert calls == []
    encoder(X)
    parallel.fit(X, Y, **FIT)
    assert calls == ["read", "read"]


def test_two_parallel_models_and_a_plain_one_share_a_layer_and_take_turns():
    def script(wrap):
        first, encoder = autoencoder()
        second = keras.Sequential([keras.Input((6,)), encoder, layers.Dense(3)])
        head = first.get_layer("head")  # which the second model's loss reads, though it is no weight of that model
        second.compile("sgd", lambda y, predicted: ops.mean((y - predicted - head.bias) ** 2, axis=-1))
        models = [wrap(first), wrap(second, s="dp=2,pp=2"), first]
        losses = [model.train_on_batch(X, Y) for model in models * 2]
        return losses, first.get_weights(), second.get_weights()

    same_as_stock(script)


class Tempered(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.temperature, self.fits = layers.Dense(6), layers.Dense(3), 1.0, 0

    def call(self, x):
        return self.head(self.body(x)) / self.temperature

    def fit(self, x, y, **options):
        self.fits += 1
        return super().fit(2 * x, y, **options)


def test_attributes_freezing_and_forced_retracing_count_when_they_do_in_keras():
    def script(wrap):
        model = Tempered()
        model.compile(keras.optimizers.AdamW(0.05, weight_decay=0.01), "mse")
        parallel = wrap(model)
        parallel.temperature = 10.0
        histories = [parallel.fit(X, Y, **FIT).history]
        model.temperature, parallel.optimizer.weight_decay, model.body.trainable = 2.0, 0.9, False
        histories.append(parallel.fit(X, Y, **FIT).history)
        parallel.make_train_function(force=True)
        histories.append(parallel.fit(X, Y, **FIT).history)
        assert isinstance(parallel, Tempered)
        return histories, model.get_weights(), model.fits, parallel.temperature

    assert same_as_stock(script)[2] == 3


def test_keras_saves_and_copies_it_as_the_plain_model(tmp_path):
    parallel = whale.parallelize(lambda: autoencoder()[0], "local:4", strategy="tp=3")
    assert parallel.predict(X[:1], verbose=0).shape == (1, 3)
    parallel.fit(X, Y, **FIT)
    keras.saving.save_model(parallel, tmp_path / "model.keras")
    for loaded in (keras.saving.load_model(tmp_path / "model.keras"), copy.deepcopy(parallel)):
        assert type(loaded) is keras.Sequential
        assert_close(*([v.numpy() for v in (*m.weights, *m.optimizer.variables)] for m in (loaded, parallel)))


@pytest.mark.slow
def test_tensorflow_exports_and_checkpoints_the_shards(tmp_path):
    def script(wrap):
        model, encoder = autoencoder()
        parallel = wrap(model)
        parallel.fit(X, Y, **FIT)
        encoder.predict(X, verbose=0)
        path = tf.train.Checkpoint(model=parallel).save(tmp_path / "step")
        parallel.fit(X, Y, **FIT)
        parallel.export(tmp_path / "exported", verbose=False)
        tf.saved_model.save(parallel, tmp_path / "saved")
        parallel.fit(X, Y, **FIT)
        tf.train.Checkpoint(model=parallel).restore(path)
        exported, saved = (tf.saved_model.load(tmp_path / name) for name in ("exported", "saved"))
        served, signature = exported.serve(X), saved.signatures["serving_default"]
        return served, signature(tf.constant(X)), parallel.fit(X, Y, **FIT).history, encoder.predict(X, verbose=0)

    same_as_stock(script)


@pytest.mark.slow
@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_dataset_that_reads_a_weight_sees_it_trained(is_made_first):
    def script(wrap):
        model, encoder = autoencoder()
        parallel = None if is_made_first else wrap(model)
        codes = batches(X, Y, batch=12).map(lambda x, _: encoder(x))
        parallel = parallel or wrap(model)
        return [(parallel.train_on_batch(X, Y), next(iter(codes))) for _ in range(2)]

    same_as_stock(script)


@pytest.mark.slow
def test_several_steps_in_one_execution_and_a_generator_with_no_sample_weights():
    def script(wrap):
        parallel, ends = wrap(autoencoder(steps_per_execution=2)[0]), []
        counter = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append((batch, logs["loss"])))
        parallel.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=[counter])
        loss = parallel.evaluate(((X, Y, None) for _ in range(3)), verbose=0)
        return ends, loss, parallel.predict(X, batch_size=4, verbose=0)

    same_as_stock(script, "dp=2")


def test_one_row_is_predicted_before_the_plan_for_training_is_made():
    parallel = whale.parallelize(lambda: autoencoder()[0], "local:4", strategy="dp=2,micro_batch_size=3")
    assert_close(parallel.predict(X[:1], verbose=0), parallel.keras_model(X[:1]))
    parallel.train_on_batch(np.tile(X, (2, 1)), np.tile(Y, (2, 1)))
    assert parallel.plan.batch_size == 24


class Picky(keras.optimizers.SGD):
    """Overrides each of the three steps by which Keras reaches an update."""

    def apply_gradients(self, pairs):
        return super().apply_gradients([(ops.sign(gradient), weight) for gradient, weight in pairs])

    def apply(self, gradients, trainable_variables):
        scaled = [gradient * (1 + place) for place, gradient in enumerate(gradients)]
        return super().apply(scaled, trainable_variables)

    def update_step(self, gradient, weight, learning_rate):
        super().update_step(gradient, weight, learning_rate * (0.1 if "code/" in weight.name else 1.0))


class Halving(keras.optimizers.LossScaleOptimizer):
    def apply_gradients(self, pairs):
        return super().apply_gradients([(gradient / 2, weight) for gradient, weight in pairs])


def picky():
    optimizer = Picky(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["head"])
    return optimizer


@pytest.mark.parametrize("optimizer", [picky, pytest.param(lambda: Halving(picky()), marks=pytest.mark.slow)])
def test_an_optimizers_overrides_run(optimizer):
    result = whale.verify(lambda: autoencoder(optimizer())[0], batches(X, Y, batch=6), "local:4", strategy="tp=3")
    assert result.passed and result.max_difference < 1e-5


class Decaying(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.weights[1].assign(self.weights[1] / 2)
        return super().compute_metrics(x, y, y_pred, sample_weight)


@pytest.mark.slow
def test_metrics_that_change_a_weight_run_in_fit_and_are_refused_in_verify():
    def script(wrap):
        model = wrap(small(Decaying, metrics=["mae"]))
        return model.fit(X, Y, epochs=2, **FIT).history, model.get_weights()

    same_as_stock(script)
    with pytest.raises(whale.InputError, match=r"compute_metrics of Decaying assigns to .*bias"):
        whale.verify(lambda: small(Decaying), batches(X, Y, batch=6), "local:1")


@pytest.mark.slow
def test_a_parallel_model_is_a_frozen_layer_of_another(tmp_path):
    def script(wrap):
        critic = wrap(small())
        critic.train_on_batch(X, Y)
        critic.trainable = False
        both = keras.Sequential([keras.Input((6,)), layers.Dense(6), critic])
        both.compile("sgd", "mse")
        both = wrap(both, s="pp=2")
        losses = [model.train_on_batch(X, Y) for model in (both, critic) * 2]
        both.save(tmp_path / "both.keras")
        return losses, keras.saving.load_model(tmp_path / "both.keras").get_weights()

    same_as_stock(script)


@pytest.mark.slow
def test_backup_and_restore_resumes_an_interrupted_fit(tmp_path):
    def script(wrap):
        def fit(*more):
            model = wrap(autoencoder()[0])
            model.train_on_batch(X[:6], Y[:6])
            backup = callbacks.BackupAndRestore(tmp_path / "backup")
            return model.fit(X, Y, epochs=3, callbacks=[backup, *more], **FIT).history, model.get_weights()

        with pytest.raises(ZeroDivisionError):
            fit(callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (2 - epoch)))
        return fit()

    assert len(same_as_stock(script)[0]["loss"]) == 1


def overriding(base, name):
    return type("Mine", (base,), {name: lambda self, *args, **kwargs: getattr(base, name)(self, *args, **kwargs)})


def small(kind=keras.Sequential, optimizer="sgd", **options):
    model = kind([keras.Input((6,)), layers.Dense(3)])
    model.compile(optimizer, "mse", **options)
    return model


@pytest.mark.parametrize(
    "name", ["_make_function", "make_train_function", "make_test_function", "make_predict_function"]
)
def test_a_models_own_function_of_steps_is_refused_by_name(name):
    with pytest.raises(whale.InputError, match=f"Mine has its own {name},"):
        parallel = whale.parallelize(small(overriding(keras.Sequential, name)), "local:1")
        parallel.predict(X) if "predict" in name else (parallel.fit if "train" in name else parallel.evaluate)(X, Y)


def test_what_else_whale_would_not_run_is_refused_by_name():
    data, sgd, scaling = batches(X, Y, batch=6), keras.optimizers.SGD, keras.optimizers.LossScaleOptimizer
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        distributed = small()
    refused = {
        "its own fit": small(overriding(keras.Sequential, "fit")),
        "its own scale_loss": small(optimizer=overriding(sgd, "scale_loss")()),
        "its own _common_apply": small(optimizer=overriding(scaling, "_common_apply")(sgd())),
        "run_eagerly": small(run_eagerly=True),
        "OneDeviceStrategy": distributed,
    }
    for words, model in refused.items():
        with pytest.raises(whale.InputError, match=words):
            whale.run(model, data, "local:1")
    parallel = whale.parallelize(small(), "local:1")
    parallel.train_function = lambda iterator: {}
    with pytest.raises(whale.InputError, match="its own train_function"):
        parallel.fit(data)


@pytest.mark.filterwarnings("ignore:Layer InputLayer")
@pytest.mark.parametrize("mode", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_builder_reads_copies_and_quantizes_its_weights_as_without_whale(mode):
    def build():
        teacher = keras.Sequential([keras.Input((6,)), layers.Dense(6), layers.Dense(3)])
        model = keras.models.clone_model(teacher)
        model.set_weights(teacher.get_weights())
        kernel = teacher.layers[0].kernel
        model.layers[0].bias.assign(np.array(kernel)[1] + kernel[0] + (kernel * 2)[2])
        model.quantize(mode)
        model.layers[0].enable_lora(2)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    keras.utils.set_random_seed(0)
    stock, data = build(), batches(X, Y, batch=6)
    stock.fit(data, verbose=0)
    trained = whale.run(build, data, "local:2", strategy="dp=2", seed=0).model
    assert [weight.dtype for weight in trained.weights] == [weight.dtype for weight in stock.weights]
    assert_close(trained.get_weights(), stock.get_weights())


@pytest.mark.parametrize("change", ["values", pytest.param("weights", marks=pytest.mark.slow)])
def test_verify_fails_when_whale_builds_another_model(change):
    def build():
        model = small()
        if not keras_internals.is_allocated(model.weights[0]):  # only under Whale
            model.weights[1].assign(np.ones(3)) if change == "values" else model.layers[0].enable_lora(2)
        return model

    result = whale.verify(build, batches(X, Y, batch=6), "local:2", strategy="dp=2", steps=1)
    assert not result.passed and np.isfinite(result.max_difference)


@pytest.mark.slow
def test_verify_passes_models_that_are_built_differently_each_time_or_at_their_first_batch():
    def unrepeatable():
        shift = np.random.default_rng().normal(size=6)
        model = keras.Sequential([keras.Input((6,)), layers.Lambda(lambda x: x + shift), layers.Dense(3)])
        model.compile("sgd", "mse")
        return model

    class Late(keras.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], 3), initializer="glorot_uniform")

        def call(self, x):
            return x @ self.kernel

    def late():
        model = keras.Sequential([layers.Dropout(0.2), Late()])
        model.compile("sgd", "mse")
        return model

    def data():
        return batches(X, Y, batch=6).shuffle(2, seed=random.randrange(99))

    shared = small()
    for build in (unrepeatable, late, lambda: shared):
        assert whale.verify(build, data, "local:2", strategy="dp=2", steps=2).passed
