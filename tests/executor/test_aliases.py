"""Every other name for a variable acts as it does in stock Keras: it shows later assignments, and has a gradient."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import whale
from tests.executor.test_own_objects import X, Y, same_as_stock
from tests.models import integers


class Keeper(layers.Layer):
    """It takes each kind of alias and of copy, assigns, and only then uses them, each with another factor."""

    def build(self, shape):
        self.shift = self.add_weight(shape=shape[-1:], initializer="random_normal", trainable=False)
        self.scale = self.add_weight(shape=shape[-1:], initializer="random_normal")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        value = self.shift.value
        aliases = [value, +self.shift, ops.cast(value, "float32"), ops.convert_to_tensor(self.shift), self.kept[0]()]
        copies = [tf.convert_to_tensor(value), tf.identity(value), value.read_value(), ops.cast(self.shift, "float32")]
        aliases.append(value.assign_add(tf.ones_like(value) / 8))
        self.shift.assign(self.shift / 2 + ops.mean(x, axis=0))
        total = sum(found * (1 + place) / 50 for place, found in enumerate([*aliases, *copies]))
        return x * self.kept[1]() + total + tf.gather(value, 1)


class Lookback(keras.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.kept = [(lambda inner=momentum.value: inner) for momentum in self.momentums]

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        momentum, alias, copy = self.momentums[index].value, ops.cast(variable, variable.dtype), variable.read_value()
        super().update_step(gradient, variable, learning_rate)
        variable.assign_sub((alias - copy) / 2 + momentum / 4 + self.kept[index]() / 8)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        inner = [weight.value for weight in self.trainable_weights]
        with tf.GradientTape() as tape:
            loss = ops.mean((self(data[0], training=True) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, inner), self.trainable_weights)
        return {"loss": loss, "after": tf.reduce_sum(inner[0])}


def keeping(kind=keras.Sequential):
    keeper = Keeper()
    model = kind([keras.Input((6,)), layers.Dense(7), keeper, layers.Dense(3)])
    keeper.kept = [(lambda inner=weight.value: inner) for weight in (keeper.shift, keeper.scale)]
    model.compile(Lookback(0.05, momentum=0.9), "mse")
    return model


def trained(wrap, model):
    parallel = wrap(model)
    return [parallel.train_on_batch(X, Y, return_dict=True) for _ in range(3)], model.get_weights()


def test_a_layer_and_an_optimizer_that_keep_a_value_and_then_assign():
    same_as_stock(lambda wrap: trained(wrap, keeping()), "dp=3")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [keras.Sequential, OwnStep])
def test_the_same_with_split_weights_and_in_a_step_of_the_users(kind):
    same_as_stock(lambda wrap: trained(wrap, keeping(kind)), "dp=2,tp=2,zero=3")


class Using(layers.Dense):
    def call(self, x):
        return self.use(self, x)


def using(use):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(6), layer := Using(3)])
    layer.use = use
    model.compile("sgd", "mse")
    return model


@pytest.mark.slow
def test_a_function_that_was_traced_earlier_is_traced_again():
    def script(wrap):
        model = using(tf.function(lambda layer, x: x @ layer.kernel + layer.bias))
        model(X)
        return trained(wrap, model), model(X)

    same_as_stock(script, "dp=2")


def test_what_reaches_a_variables_storage_directly_is_refused():
    def scatter(layer, x):
        layer.bias.value.scatter_add(tf.IndexedSlices([1.0], [0]))
        return x @ layer.kernel

    def insert(layer, x):
        table.insert(tf.constant(1, tf.int64), x[0, 0])
        return x @ layer.kernel

    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    concrete = using(lambda layer, x: product(x))
    product = tf.function(lambda x: x @ concrete.layers[-1].kernel).get_concrete_function(tf.TensorSpec((None, 6)))
    refused = {
        "ResourceScatterAdd op uses the storage of .*bias": using(scatter),
        "op uses the storage of .*kernel": concrete,
        "writes to a lookup table": using(insert),
    }
    for words, model in refused.items():
        with pytest.raises(whale.InputError, match=words):
            whale.profile(model, batch_size=4)


def test_an_optimizer_that_assigns_sparse_rows_is_refused():
    class Remembering(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            self.assign(self.momentums[self._get_variable_index(variable)], gradient)

    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(9, 3)])
    model.compile(Remembering(momentum=0.9), "mse")
    with pytest.raises(whale.InputError, match="Remembering assigns the sparse rows"):
        whale.parallelize(model, "local:1").train_on_batch(integers(9, 12), Y)
