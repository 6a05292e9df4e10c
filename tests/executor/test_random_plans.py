"""Any valid plan for any graph has parity: seeded draws of both."""

import random
from functools import partial
from itertools import pairwise
from math import prod

import keras
import pytest
from keras import layers, ops

import whale
from tests import models
from tests.models import biased
from tests.parity import assert_parity
from whale.ir.structure import Structure

LENGTH, WIDTH = 6, 12


def random_model(seed):
    draw = random.Random(seed)
    tokens = keras.Input((LENGTH,), dtype="int32")
    shared = layers.Dense(WIDTH, activation="tanh", kernel_regularizer="l2", **biased())
    unary = [
        lambda x: layers.Dense(WIDTH, activation=draw.choice(["tanh", "silu", "gelu"]), **biased())(x),
        lambda x: layers.Dense(WIDTH, use_bias=False)(layers.Dense(7, activation="tanh", **biased())(x)),
        lambda x: layers.Conv1D(WIDTH, 3, padding="same", **biased())(x),
        lambda x: layers.Permute((2, 1))(layers.Dense(LENGTH, **biased())(layers.Permute((2, 1))(x))),
        lambda x: layers.Reshape((LENGTH, WIDTH))(ops.softmax(layers.Reshape((LENGTH, 3, 4))(x))),
        lambda x: layers.LayerNormalization()(x),
        lambda x: layers.Dropout(0.2)(x),
        lambda x: x * ops.sigmoid(ops.mean(x, axis=draw.choice([1, 2]), keepdims=True)),
        lambda x: ops.cumsum(x, axis=draw.choice([1, 2])) / 4,
        shared,
    ]
    binary = [
        lambda x, y: x + y,
        lambda x, y: x * ops.tanh(y),
        lambda x, y: ops.concatenate([x[..., :5], y[..., 5:]], axis=-1),
        lambda x, y: layers.GroupQueryAttention(3, 4, 2, use_bias=False)(x, y),
        lambda x, y: layers.MultiHeadAttention(3, 4, use_bias=False)(x, y),
    ]
    made = [layers.Embedding(13, WIDTH, embeddings_initializer=keras.initializers.RandomNormal(stddev=1))(tokens)]
    for _ in range(6):
        step = draw.choice(unary + binary)
        made.append(step(made[-1]) if step in unary else step(made[-1], draw.choice(made)))
    optimizer = draw.choice([models.sgd, partial(keras.optimizers.SGD, 0.1, 0.9, global_clipnorm=0.5)])
    return models.compiled(tokens, layers.Dense(11, **biased())(made[-1]), optimizer)


def data():
    return models.batches(models.integers(13, 50, LENGTH), models.integers(11, 50, LENGTH, seed=2))


def random_plan(build, seed):
    draw = random.Random(seed)
    plan = whale.estimate(build, "local:16", data=data, strategy="dp=1").to_dict()
    units = Structure(whale.profile(build, data=data).at(models.BATCH)).units
    named = plan["stages"][0]["layers"]
    for layer, unit in zip(named, units, strict=True):
        if "split" in layer:
            layer["split"] = [draw.choice(["batch", "batch", "none", *unit.weight_splits]) for _ in range(2)]
    devices = draw.sample(range(15), 15)
    shapes = draw.choices([(1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2)], k=draw.randint(1, 3))
    meshes = [{"mesh": shape, "devices": [devices.pop() for _ in range(prod(shape))]} for shape in shapes]
    weigh = random.Random(-seed)
    for mesh in meshes:
        mesh["shares"] = [[weigh.randint(1, 5) for _ in range(size)] * (weigh.random() < 0.6) for size in mesh["mesh"]]
    meshes *= draw.randint(1, 2)  # interleaved
    cuts = [0, *sorted(draw.sample(range(1, len(named)), len(meshes) - 1)), len(named)]
    plan["stages"] = [mesh | {"layers": named[a:b]} for mesh, (a, b) in zip(meshes, pairwise(cuts), strict=True)]
    return plan | {
        "micro_batch_samples": draw.choice([10, 5, 5, 3]),
        "schedule": draw.choice(["1f1b", "gpipe"]),
        "recompute": draw.choice(["none", "selective", "full"]),
        "zero": draw.randrange(4),
        "offload": draw.choice(["none", "none", "optimizer", "all"]),
        "sequence_parallel": draw.random() < 0.5,
    }


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed != 5)) for seed in range(40)])
def test_a_random_plan_for_a_random_graph_has_parity(seed):
    build = partial(random_model, seed)
    assert_parity(build, data, cluster=None, plan=random_plan(build, seed))


def test_batch_shares_and_shard_sizes_that_follow_speed_have_parity():
    plan = whale.estimate(models.mlp, "local:4", data=models.mlp_data, strategy="dp=2,tp=2").to_dict()
    plan["stages"][0]["shares"] = [[7, 3], [3, 1]]
    run = assert_parity(models.mlp, models.mlp_data, cluster=None, plan=plan)
    large, small = (device.weight_bytes for device in run.devices[:2])
    assert run.plan.stages[0].shares == ((7, 3), (3, 1)) and large > 2 * small
