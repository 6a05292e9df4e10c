"""Ways in which parallel training goes silently wrong. Each must have parity, or be refused by name."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import whale
from tests import models
from tests.models import batches, biased, compiled, integers, normal
from tests.parity import assert_parity
from whale.executor import trainer
from whale.executor.step import Step

HYBRID = "dp=2,tp=2,pp=2,micro_batch_size=2"
NO_MICRO_BATCHES = "dp=3,tp=2"


def around(layer, optimizer=models.sgd, loss=None):
    """A builder for a small network with the layer that `layer()` returns in its middle."""

    def build():
        inputs = keras.Input((6,))
        x = layer()(layers.Dense(12, activation="tanh", **biased())(inputs))
        return compiled(inputs, layers.Dense(5, **biased())(x), optimizer, loss)

    return build


def applying(function):
    return around(lambda: layers.Lambda(function, output_shape=(12,), name="special"))


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


def test_regularisers_and_an_early_add_loss_count_once():
    def build():
        inputs = keras.Input((6,))
        x = Penalised()(layers.Dense(12, kernel_regularizer="l2", activity_regularizer="l1", **biased())(inputs))
        x = layers.Dense(
            9,
            activation="tanh",
            kernel_regularizer=keras.regularizers.L1L2(0.01, 0.01),
            bias_regularizer="l2",
            **biased(),
        )(x)
        return compiled(inputs, layers.Dense(5)(x))

    run = assert_parity(build, models.mlp_data, HYBRID)
    assert sum(device.weight_bytes for device in run.devices) < 4 * 4 * run.model.count_params()


def tagger(reduction):
    tokens = keras.Input((8,), dtype="int32")
    x = layers.Dense(8, activation="tanh", **biased())(layers.Embedding(11, 6, mask_zero=True)(tokens))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    return compiled(tokens, layers.Dense(3)(x), models.adam, loss)


def padded_tokens():
    lengths = np.tile([1, 0, 2, 1, 8, 8, 8, 8, 0, 0], 5)
    tokens = (integers(10, 50, 8) + 1) * (np.arange(8) < lengths[:, None])
    return batches(tokens.astype("int32"), integers(3, 50, 8, seed=2), np.abs(normal(50, 8)))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", "none"])
def test_masks_and_sample_weights_use_the_global_divisor(reduction):
    assert_parity(partial(tagger, reduction), padded_tokens, "dp=2,pp=2,micro_batch_size=2")


OPTIMIZERS = {
    "global_clipnorm": lambda: keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.1),
    "clipnorm": lambda: keras.optimizers.Adam(1e-2, clipnorm=0.05),
    "lamb": lambda: keras.optimizers.Lamb(1e-2),
    "adafactor": lambda: keras.optimizers.Adafactor(1e-2),
    "rmsprop": lambda: keras.optimizers.RMSprop(1e-2, clipvalue=0.02),
    "schedule": lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 5, warmup_steps=2), 0.5),
}


def recommender(optimizer, rows=11):
    ids = keras.Input((4,), dtype="int32")
    x = layers.Flatten()(layers.Embedding(rows, 6)(ids))
    x = layers.Dense(9, activation="tanh", kernel_constraint=keras.constraints.MaxNorm(0.8), **biased())(x)
    return compiled(ids, layers.Dense(5, **biased())(x), optimizer)


def repeated_ids():
    return batches(integers(11, 50, 4), integers(5, 50, seed=3))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_norms_cover_whole_variables_and_sparse_gradients_act_as_in_keras(name):
    assert_parity(partial(recommender, OPTIMIZERS[name]), repeated_ids, HYBRID)


@pytest.mark.slow
def test_a_table_of_a_million_rows_with_repeated_ids_exchanges_only_those_rows():
    run = assert_parity(partial(recommender, models.adam, 1_000_000), repeated_ids, "dp=3,tp=2,micro_batch_size=2")
    assert run.plan.estimate.memory.gradient_bytes < 10_000
    assert max(device.weight_bytes for device in run.devices) < 0.51 * 4 * run.model.count_params()


@pytest.mark.slow
def test_lora_keeps_optimizer_state_for_its_adapters_alone():
    def build():
        inputs = keras.Input((6,))
        adapted = [layers.Dense(width, "tanh", lora_rank=2, **biased()) for width in (12, 9)]
        x = adapted[1](adapted[0](inputs))
        return compiled(inputs, layers.Dense(5, trainable=False)(x), partial(keras.optimizers.Adam, 1e-2))

    assert_parity(build, models.mlp_data, HYBRID)
    run = assert_parity(build, models.mlp_data, "pp=2")
    trained = sum(np.prod(weight.shape) for weight in run.model.trainable_weights)
    assert sum(device.optimizer_bytes for device in run.devices) == 2 * 4 * trained
    assert sum(stage.estimate.memory.optimizer_bytes for stage in run.plan.stages) == 2 * 4 * trained


@pytest.mark.parametrize(("batch", "strategy"), [(10, "dp=4"), (1, "tp=2")])
def test_the_global_batch_stays_as_it_is_when_the_devices_do_not_divide_it(batch, strategy):
    data = partial(batches, normal(50, 6), integers(5, 50), batch=batch)
    assert assert_parity(models.mlp, data, strategy).plan.batch_size == batch


@pytest.mark.slow
def test_seven_blocks_on_three_stages_place_each_layer_once():
    run = assert_parity(partial(models.transformer, blocks=7), models.transformer_data, "pp=3,micro_batch_size=5")
    names = [layer.name for stage in run.plan.stages for layer in stage.layers]
    assert len(names) == len(set(names))
    assert sum(device.weight_bytes for device in run.devices) == 4 * (run.model.count_params() + 31 * 16)


def test_a_keras_mask_is_used_two_stages_later():
    def build():
        tokens = keras.Input((8,), dtype="int32")
        with whale.stage():
            x = layers.Embedding(11, 6, mask_zero=True)(tokens)
        with whale.stage():
            x = layers.Dense(8, activation="tanh", **biased())(x)
        with whale.stage():
            return compiled(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))

    def data():
        tokens = (integers(10, 50, 8) + 1) * (np.arange(8) <= integers(8, 50, 1))
        return batches(tokens.astype("int32"), integers(3, 50, seed=2))

    assert len(assert_parity(build, data, None, "local:3").plan.stages) == 3


def test_weights_excluded_from_decay():
    def build():
        model = models.mlp(partial(keras.optimizers.AdamW, 0.01, 5.0))
        model.optimizer.exclude_from_weight_decay([model.get_layer("head").kernel], ["bias"])
        return model

    assert_parity(build, models.mlp_data, "tp=2")


@pytest.mark.parametrize("strategy", ["tp=2", "tp=3,recompute=full"])
def test_101_classes_with_label_smoothing(strategy):
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    run = assert_parity(
        partial(models.mlp, classes=101, loss=loss),
        lambda: batches(normal(50, 6), np.eye(101, dtype="float32")[integers(101, 50)]),
        strategy,
    )
    assert run.model.output_shape == (None, 101)


TRANSFORMER = partial(models.transformer, blocks=3)


@pytest.mark.parametrize(
    "strategy", ["recompute=full", pytest.param("dp=2,tp=3,micro_batch_size=3,recompute=full", marks=pytest.mark.slow)]
)
def test_recomputation_draws_the_same_dropout_masks(strategy):
    assert_parity(TRANSFORMER, models.transformer_data, strategy)


@pytest.mark.slow
def test_gpipe_with_recomputation_and_a_tied_embedding_over_three_stages():
    strategy = "layers=1:1:1,micro_batch_size=4,schedule=gpipe,recompute=full"
    run = assert_parity(TRANSFORMER, models.transformer_data, strategy)
    table_bytes = 31 * 16 * 4
    assert sum(device.weight_bytes for device in run.devices) == 4 * run.model.count_params() + table_bytes


NORMALISED = partial(models.cnn, batch_norm=True)


@pytest.mark.parametrize("strategy", [NO_MICRO_BATCHES, "dp=2,pp=2,recompute=full"])
def test_batch_norm_spans_the_global_batch(strategy):
    assert assert_parity(NORMALISED, models.cnn_data, strategy).plan.exact


def test_batch_norm_refuses_micro_batches_unless_it_is_made_local():
    options = {"cluster": "local:2", "strategy": "dp=2,micro_batch_size=2", "steps": 1, "seed": 0}
    with pytest.raises(whale.InputError, match=r"BatchNorm layer batch_normalization .*--local-batch-norm"):
        whale.run(NORMALISED, models.cnn_data, **options)
    images, labels = normal(8, 8, 8, 3), integers(7, 8)
    run = whale.run(NORMALISED, batches(images, labels), local_batch_norm=True, **options)
    assert not run.plan.exact
    keras.utils.set_random_seed(0)
    features = NORMALISED().layers[1](images).numpy().reshape(4, -1, 6)
    expected = 0.99 + 0.01 * features.var(axis=1).mean(axis=0)
    np.testing.assert_allclose(run.model.layers[2].moving_variance, expected, rtol=1e-5)


def dice(labels, logits):
    truth, predicted = ops.one_hot(ops.cast(labels, "int32"), 5), ops.softmax(logits)
    return 1 - 2 * ops.sum(truth * predicted) / (ops.sum(truth) + ops.sum(predicted**2))


def in_batch_negatives(_, embeddings):
    scores = ops.matmul(embeddings, ops.transpose(embeddings + 1))
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(scores)[0]), scores, from_logits=True)


@pytest.mark.parametrize("loss", [dice, in_batch_negatives])
def test_a_loss_that_couples_samples(loss):
    build = partial(models.mlp, loss=loss)
    assert_parity(build, models.mlp_data, NO_MICRO_BATCHES)
    with pytest.raises(whale.InputError, match="op in loss needs all samples"):
        whale.estimate(build, "local:2", data=models.mlp_data, strategy="micro_batch_size=2")


@tf.custom_gradient
def clipped_gradient(x):
    return tf.identity(x), lambda incoming: tf.clip_by_value(incoming, -0.01, 0.01)


@tf.custom_gradient
def normalised_gradient(x):
    return 2 * x, lambda incoming: tf.clip_by_norm(incoming, 0.05)


@tf.custom_gradient
def straight_through(x):
    return tf.round(4 * x) / 4, lambda incoming: incoming * tf.cast(tf.abs(x) < 0.5, x.dtype)


def looped(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, tf.sin(x) * 1.1), (0, x))[1]


def selected(x):
    return x + tf.reduce_mean(tf.boolean_mask(x, x > 0))


SPECIAL = {
    "clipped gradient": (clipped_gradient, HYBRID),
    "straight through": (straight_through, HYBRID + ",recompute=full"),
    "silu": (keras.activations.silu, HYBRID),
    "inside tf.function": (tf.function(lambda x: clipped_gradient(x) * 2), HYBRID),
    "normalised gradient": (normalised_gradient, NO_MICRO_BATCHES),
    "no rule": (lambda x: tf.tensor_scatter_nd_update(x, [[0, 0]], [1.0]), NO_MICRO_BATCHES),
    "loop": (looped, "dp=2,pp=3"),
    "condition": (lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x * x, lambda: -x), "dp=2,tp=2,recompute=full"),
    "map_fn": (lambda x: tf.map_fn(tf.cumsum, x), "dp=2,pp=2"),
    "shape from values": (selected, "dp=2,pp=2"),
    "numpy": (lambda x: x * tf.reshape(tf.numpy_function(np.sign, [x], tf.float32), x.shape), "dp=2"),
    "rows of other samples": (lambda x: x + tf.gather(x, tf.range(x.shape[0])[::-1]), NO_MICRO_BATCHES),
    "batch size in Python": (lambda x: x + tf.pad(x[: x.shape[0] // 2], [(0, (x.shape[0] + 1) // 2), (0, 0)]), "dp=3"),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_unusual_ops(name):
    function, strategy = SPECIAL[name]
    assert_parity(applying(function), partial(batches, normal(50, 6), integers(5, 50), drop=True), strategy)


def test_an_op_without_a_rule_is_listed_and_forbids_micro_batches():
    build = applying(SPECIAL["no rule"][0])
    plan = whale.estimate(build, "local:2", batch_size=8, strategy="dp=2")
    assert any(name.startswith("special/TensorScatterUpdate") for name in plan.whole_ops)
    with pytest.raises(whale.InputError, match="TensorScatterUpdate op in special has no rule"):
        whale.estimate(build, "local:2", batch_size=8, strategy="micro_batch_size=2")


@pytest.mark.slow
def test_dilated_grouped_and_depthwise_convolutions_split_by_batch():
    def build():
        images = keras.Input((8, 8, 3))
        x = layers.Conv2D(6, 3, dilation_rate=2, padding="same", activation="tanh", **biased())(images)
        x = layers.DepthwiseConv2D(3, depth_multiplier=2, **biased())(layers.Conv2D(4, 3, groups=2)(x))
        x = layers.GroupNormalization(2)(layers.UpSampling2D(interpolation="bilinear")(x))
        x = layers.Conv1D(4, 3, dilation_rate=2, padding="causal")(layers.Reshape((-1, 8))(x))
        return compiled(images, layers.Dense(7)(layers.GlobalAveragePooling1D()(layers.GaussianNoise(0.1)(x))))

    assert_parity(build, models.cnn_data, "dp=2,tp=2,micro_batch_size=3")


def test_a_last_batch_smaller_than_the_replicas_and_a_seeded_shuffle():
    def data():
        return tf.data.Dataset.from_tensor_slices((normal(34, 6), integers(5, 34))).shuffle(34).batch(16)

    assert_parity(around(partial(layers.Dropout, 0.3)), data, "dp=4,tp=2,micro_batch_size=2")


@pytest.mark.slow
def test_lengths_that_change_from_batch_to_batch_are_each_traced_once(monkeypatch):
    def data():
        shapes = [(3, 8), (1, 31), (3, 5), (2, 64)]
        found = [(integers(31, *shape), integers(31, *shape, seed=2)) for shape in shapes]
        return tf.data.Dataset.from_generator(
            lambda: found, output_signature=(tf.TensorSpec((None, None), "int32"),) * 2
        )

    built = []
    monkeypatch.setattr(trainer, "Step", lambda *arguments: built.append(1) or Step(*arguments))
    assert_parity(partial(models.transformer, blocks=1, length=None), data, "dp=2,pp=2")
    assert len(built) == 4  # for five steps


def test_dictionary_inputs_two_losses_and_a_layer_called_twice():
    def build():
        inputs = {"left": keras.Input((6,), name="left"), "right": keras.Input((6,), name="right")}
        shared = layers.Dense(6, activation="tanh", **biased())
        early = layers.Dense(8, activation="tanh")(shared(inputs["left"]))
        late = shared(layers.Dense(6)(early) + inputs["right"])
        model = keras.Model(inputs, {"size": layers.Dense(1)(early), "kind": layers.Dense(5, "softmax")(late)})
        losses = {"size": "mse", "kind": "sparse_categorical_crossentropy"}
        model.compile(models.sgd(), losses, loss_weights={"size": 0.3, "kind": 1.0}, metrics={"kind": "accuracy"})
        return model

    def data():
        x = {"left": normal(50, 6), "right": normal(50, 6, seed=1)}
        return batches(x, {"size": normal(50, 1, seed=2), "kind": integers(5, 50)})

    assert_parity(build, data, "dp=2,pp=3,micro_batch_size=2")
    assert whale.profile(build).id == whale.profile(build).id


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.frozen = layers.Dense(12, activation="tanh", trainable=False)
        self.hidden, self.head = layers.Dense(9, activation="tanh"), layers.Dense(5)
        self.unused = self.add_weight(shape=(3,), initializer="ones", name="unused")
        self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False, name="seen")

    def call(self, x):
        x = self.hidden(self.frozen(x))
        self.seen.assign_add(ops.sum(x))
        return self.head(x)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_subclassed_model_with_a_frozen_stage_an_unused_weight_and_a_running_sum():
    def build():
        model = Subclassed()
        model.compile(models.adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    run = assert_parity(build, models.mlp_data, "dp=2,pp=3,micro_batch_size=2")
    assert [device.optimizer_bytes > 0 for device in run.devices] == [False] * 2 + [True] * 4


def test_a_builder_that_sets_weights_and_adapts_keeps_them():
    def build():
        scaler = layers.Normalization()
        scaler.adapt(normal(20, 6) * 3 + 1)
        initializer = lambda shape, dtype: np.random.normal(size=shape).astype(dtype)  # noqa: E731
        model = keras.Sequential(
            [keras.Input((6,)), scaler, layers.Dense(8, kernel_initializer=initializer), layers.Dense(5)]
        )
        model.layers[-1].set_weights([normal(8, 5), normal(5)])
        model.compile(models.sgd(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    assert_parity(build, models.mlp_data, "dp=2,tp=2")


def test_strings_are_looked_up_on_the_host():
    def build():
        words = keras.Input((2,), dtype="string")
        x = layers.Embedding(4, 6)(layers.StringLookup(vocabulary=["a", "b", "c"])(words))
        return compiled(words, layers.Dense(5)(layers.Flatten()(x)))

    assert_parity(build, lambda: batches(np.array(list("abcd"))[integers(4, 50, 2)], integers(5, 50)), HYBRID)


def test_an_overflow_skips_the_step_on_every_device_and_halves_the_scale():
    def build():
        inputs = keras.Input((6,))
        x = layers.Dense(5, dtype="mixed_float16")(layers.Dense(12, "tanh", dtype="mixed_float16")(inputs))
        return compiled(inputs, x, lambda: keras.optimizers.LossScaleOptimizer(models.sgd(), initial_scale=2.0**30))

    run = whale.run(build, models.mlp_data, "local:4", strategy="dp=2,tp=2", steps=3, seed=0)
    keras.utils.set_random_seed(0)
    for ours, initial in zip(run.model.get_weights(), build().get_weights(), strict=True):
        np.testing.assert_array_equal(ours, initial)
    assert float(run.model.optimizer.dynamic_scale.numpy()) == 2.0**27


@pytest.mark.slow
def test_an_overflow_on_one_device_skips_the_step_on_all():
    def build():
        inputs = keras.Input((6,))
        x = layers.Dense(5, dtype="mixed_float16")(layers.Dense(12, dtype="mixed_float16")(inputs))
        return compiled(inputs, x, lambda: keras.optimizers.LossScaleOptimizer(models.sgd(), initial_scale=4.0))

    x = normal(8, 6)
    x[7] = 1e6  # beyond float16, in the last replica's share
    model = whale.parallelize(build, "local:4", strategy="dp=4")
    before = model.get_weights()
    model.train_on_batch(x, integers(5, 8))
    for ours, initial in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(ours, initial)
    assert float(model.keras_model.optimizer.dynamic_scale.numpy()) == 2.0
    model.train_on_batch(normal(8, 6), integers(5, 8))
    assert all(np.isfinite(a).all() and (a != b).any() for a, b in zip(model.get_weights(), before, strict=True))


def test_loss_scaling_in_float32_has_parity():
    build = partial(models.mlp, lambda: keras.optimizers.LossScaleOptimizer(models.sgd(), dynamic_growth_steps=2))
    assert float(assert_parity(build, models.mlp_data, HYBRID).model.optimizer.dynamic_scale.numpy()) == 2.0**17


class Counting(layers.Layer):
    def build(self, _):
        self.calls = tf.Variable(0.0, trainable=False)

    def call(self, x):
        tf.raw_ops.AssignAddVariableOp(resource=self.calls.handle, value=1.0)
        return x


REFUSED = {
    "writes to a plain tf.Variable": around(Counting),
    "Multinomial op in special draws": applying(lambda x: x + tf.cast(tf.random.categorical(x, 1), x.dtype)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_trained_correctly_is_refused_when_it_is_planned(cause):
    with pytest.raises(whale.InputError, match=cause):
        whale.plan(REFUSED[cause], "local:2", batch_size=8)
