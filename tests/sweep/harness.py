"""Train many cases side by side in one model. Each has weights of its own, whose names say which case went wrong."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import whale
from tests.models import biased, normal
from tests.sweep.layer_cases import BATCH, DATA, ROWS
from whale.executor.training import make_trainer
from whale.ir.graph import UNKNOWN
from whale.profiler.keras_internals import fresh_names

STEPS = 3
REPLICAS, PIPELINE, ONE_MICRO_BATCH = "dp=3", "pp=2,micro_batch_size=4", "pp=2,micro_batch_size=14"


def inputs_for(keys, batch=None):
    dtypes = {key: "string" if DATA[key].dtype == object else DATA[key].dtype.name for key in keys}
    return {key: keras.Input(DATA[key].shape[1:], batch, dtype, name=key) for key, dtype in dtypes.items()}


def batch_of(cases):
    """A layer that keeps a state for each sample must know their number."""
    return BATCH if any(case.name.endswith(":stateful") for case in cases) else None


def dataset(x, *targets):
    return tf.data.Dataset.from_tensor_slices((x, *targets)).batch(BATCH, drop_remainder=True)


def branch(case, inputs):
    """A model of the case's name: a Dense layer for each float input, then the case, and then a head."""
    own = inputs_for(case.reads, batch_of([case]))
    operands = []
    for key in case.reads:
        activation = "sigmoid" if key in ("image", "grey", "boxes") else None
        is_weighted = case.behind_weights and own[key].dtype == "float32"
        operands.append(layers.Dense(own[key].shape[-1], activation, **biased())(own[key]) if is_weighted else own[key])
    made = case.use(getattr(layers, case.export), *operands)
    head = layers.Dense(1)(made if len(made.shape) == 2 else layers.Flatten()(made))
    return keras.Model(own, head, name=case.name.replace(":", "-"))({key: inputs[key] for key in own})


def of_layers(cases, optimizer=lambda: keras.optimizers.SGD(0.02)):
    """A builder and its data."""
    assert len(cases) % BATCH, "the heads together would look like a batch"
    keys = sorted({key for case in cases for key in case.reads})

    def build():
        inputs = inputs_for(keys, batch_of(cases))
        model = keras.Model(inputs, ops.concatenate([branch(case, inputs) for case in cases], -1))
        model.compile(optimizer(), lambda y, guess: ops.sum(ops.sqrt(1 + (guess - y) ** 2), -1))
        return model

    return build, dataset({key: DATA[key] for key in keys}, normal(ROWS, 1, seed=5))


def of_losses(cases, weighted=False):
    def build():
        inputs = inputs_for(["series"])
        heads = []
        for case in cases:
            own = inputs_for(["series"])["series"]
            heads.append(keras.Model(own, case.head(own), name=case.name.replace(":", "-"))(inputs["series"]))
        model = keras.Model(inputs, heads)
        model.compile(keras.optimizers.SGD(0.02), [case.loss() for case in cases])
        return model

    weights = [tuple(np.abs(normal(ROWS, seed=6)) for _ in cases)] if weighted else []
    return build, dataset({"series": DATA["series"]}, tuple(case.labels for case in cases), *weights)


def of_optimizer(make):
    """The embedding's gradient is sparse, with repeated rows."""

    def build():
        hidden = [layers.Embedding(11, 4), layers.Flatten(), layers.Dense(6, "tanh", **biased())]
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *hidden, layers.Dense(3, **biased())])
        model.compile(make(), "mse")
        return model

    return build, dataset(DATA["tokens"], normal(ROWS, 3))


def built(build):
    keras.utils.set_random_seed(7)
    with fresh_names():
        return build()


def named_weights(model):
    return {f"{layer.name}/{at}": weight.numpy() for layer in model.layers for at, weight in enumerate(layer.weights)}


def train_stock(build, data):
    model, losses = built(build), []
    before = named_weights(model)
    model.optimizer.build(model.trainable_weights)  # or else Keras traces its step twice
    for batch in data.repeat().take(STEPS):
        losses.append(model.train_on_batch(*batch, return_dict=True)["loss"])
    return losses, before, named_weights(model)


def plan_for(profile, strategy):
    return whale.estimate(profile, "local:3", batch_size=BATCH, strategy=strategy)


def sweep(build, data, strategies=(REPLICAS, PIPELINE)):
    """Assert parity under each strategy, and return the types of the ops that were not split, by outermost layer."""
    stock_losses, before, expected = train_stock(build, data)
    profile, unsplit = whale.profile(build, data=data), {}
    for strategy in strategies:
        model = built(build)
        trainer = make_trainer(model, plan_for(profile, strategy))
        batches = list(data.repeat().take(STEPS))
        losses = [trainer.train(batch) for batch in batches]
        wrong = [name for name, ours in named_weights(model).items() if not agree(ours, expected[name], before[name])]
        assert not wrong, f"{wrong} differ under {strategy}"
        np.testing.assert_allclose(losses, stock_losses, rtol=1e-4, atol=1e-5, err_msg=strategy)
        for op in unsplit_ops(trainer.step_for(batches[0]).program) if strategy == REPLICAS else ():
            unsplit.setdefault(op.layer.partition("/")[0], set()).add(op.type)
    return unsplit


def agree(ours, theirs, before):
    """Judge a weight by how far it has moved, or a small gradient could be wrong unnoticed."""
    return np.abs(ours - theirs).max() <= 1e-6 + 1e-3 * np.abs(theirs - before).max()


def unsplit_ops(program):
    """The ops for which a device holds all samples of something that comes from the data."""
    graph = program.graph
    for index, op in enumerate(graph.ops):
        if index not in program.timing.host_ops and op.outputs[0] in graph.from_data:
            operands = zip(op.operands, program.compute(index).homes, strict=True)
            sizes = [size for tensor, home in operands for size in program.shard_shape(tensor, home)]
            if any(size == UNKNOWN or (size and size % BATCH == 0) for size in sizes):
                yield op
