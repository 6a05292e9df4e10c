"""Any move between any two homes gives each device its shard, and its gradient is the move's transpose."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

from tests.hosts.jobs import Job
from tests.parity import ON_GPUS
from whale.executor.linking import link
from whale.executor.meshes import Meshes
from whale.executor.moves import run_move
from whale.executor.network import Network
from whale.executor.routine import RoutineBuilder
from whale.executor.segments import Compiler
from whale.executor.shards import slices
from whale.ir.graph import Tensor
from whale.ir.instructions import Home, bridge
from whale.ir.layout import PARTIAL, REPLICATED, Mesh, Placement, axes_of, extent
from whale.ir.schedule import SCHEDULES, Action, Transfer, make_schedule

SHAPE = (5, 7, 6)


def random_layout(rng, may_be_partial):
    choices = [REPLICATED, *(Placement("sharded", dim, size) for dim, size in enumerate(SHAPE))]
    return tuple(rng.choice([*choices, PARTIAL] if may_be_partial else choices) for _ in range(2))


def check_moves(seed, meshes):
    """Every host draws the same numbers, and checks its own shards. Returns the kinds of move that ran."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    source, target = Home(0, random_layout(rng, True)), Home(rng.choice([0, 0, 0, 1]), random_layout(rng, False))
    dtype = rng.choice(["float32", "bfloat16", "int32"])  # every sum below is exact in each
    here, there = (meshes.by_stage[home.stage] for home in (source, target))

    def part(array, home, rank):
        return array[slices(meshes.box(SHAPE, home, rank))]

    def term_of(rank):
        return tuple(here.coordinates[rank][axis] for axis in axes_of(source.layout, PARTIAL, here.shape))

    terms = {
        key: numbers.integers(9, size=SHAPE).astype("float32") for key in sorted(map(term_of, range(len(here.devices))))
    }
    slopes = [numbers.integers(9, size=extent(meshes.box(SHAPE, target, rank))) for rank in range(len(there.devices))]
    builder, like, moves = RoutineBuilder("moves"), Tensor(SHAPE, dtype), bridge(0, source, target)
    with builder.graph.as_default():
        value = placed(meshes, source, dtype, lambda rank: part(terms[term_of(rank)], source, rank))
        gradient = placed(meshes, target, dtype, slopes.__getitem__)
        for move in moves:
            value = run_move(meshes, value, like, move)
        for move in reversed(moves):
            gradient = run_move(meshes, gradient, like, move, backwards=True)
    builder.outputs.update(((at,), t) for at, t in enumerate((*value.values(), *gradient.values())))
    found = [
        tensor.numpy().astype(float) for tensor in link([builder.build()], meshes.network, Compiler())({}).values()
    ]
    for rank, shard in zip(value, found, strict=False):
        np.testing.assert_array_equal(shard, part(sum(terms.values()), target, rank))
    # The replicas of each term hold parts of its gradient, which is the sum of all slopes.
    wanted, got = np.zeros(SHAPE), {key: np.zeros(SHAPE) for key in terms}
    for rank, slope in enumerate(slopes):
        part(wanted, target, rank)[...] += slope
    for own in meshes.network.gather(
        "gradients", list(zip(gradient, (a.tolist() for a in found[len(value) :]), strict=False))
    ):
        for rank, shard in own:
            view = part(got[term_of(rank)], source, rank)
            view += np.reshape(shard, view.shape)
    for total in got.values():
        np.testing.assert_array_equal(total, wanted)
    return {move.kind for move in moves}


def placed(meshes, home, dtype, values):
    value = {}
    for rank, device in meshes.own(home).items():
        with tf.device(device):
            value[rank] = tf.cast(tf.identity(tf.constant(values(rank), tf.float32)), dtype)
    return value


@pytest.mark.parametrize("shares", [pytest.param((), marks=pytest.mark.slow), ((5, 1, 1), ())])
def test_random_moves_and_their_gradients(shares):
    stages = {0: Mesh(tuple(range(6)), (3, 2), shares), 1: Mesh(tuple(range(6, 10)), (2, 2))}
    meshes = Meshes(
        stages, dict(enumerate(device.name for device in tf.config.list_logical_devices("CPU"))), Network.current
    )
    kinds = set().union(*(check_moves(seed, meshes) for seed in range(50)))
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "slice", "send"}


@pytest.mark.skipif(not ON_GPUS, reason="needs real GPUs: run `make test-gpu`")
def test_random_moves_between_gpus():
    names = dict(enumerate(f"/device:GPU:{at}" for at, _ in enumerate(tf.config.list_logical_devices("GPU"))))
    pairs = len(names) // 2
    stages = {0: Mesh(tuple(range(2 * pairs)), (pairs, 2)), 1: Mesh((1, 0), (2, 1))}
    assert "all_gather" in set().union(
        *(check_moves(seed, Meshes(stages, names, Network.current)) for seed in range(50))
    )


def on_hosts():
    """Run by each of three hosts. The meshes list the hosts out of TensorFlow's order, as they are from eleven up."""
    names = dict(enumerate(Network.current.device(host, f"/device:CPU:{at}") for host in (1, 2, 0) for at in (1, 0)))
    meshes = Meshes({0: Mesh(tuple(range(6)), (3, 2)), 1: Mesh((5, 2, 1, 3), (2, 2))}, names, Network.current)
    assert len(set().union(*(check_moves(seed, meshes) for seed in range(50)))) == 6


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_one_order_keeps_each_meshs_list_and_sends_between_the_two_passes(name):
    for meshes, turns, micro_batches in itertools.product((2, 3, 4), (1, 2), (1, 4, 9)):
        sources = [sorted({0, stage - 1}) if stage else [] for stage in range(meshes * turns)]
        schedule = make_schedule(name, sources, meshes, micro_batches)
        place = {task: at for at, task in enumerate(schedule.in_one_order())}
        for actions in schedule.actions:
            assert [place[action] for action in actions] == sorted(place[action] for action in actions)
        transfers = [task for task in place if isinstance(task, Transfer)]
        assert len(transfers) == 2 * micro_batches * sum(map(len, sources))
        assert all(place[task.source] < place[task] < place[task.target] for task in transfers)
        assert sum(isinstance(task, Action) for task in place) == sum(map(len, schedule.actions))


@pytest.mark.slow
def test_random_moves_between_hosts(tmp_path):
    script = "import whale; whale.use_cpu_devices(2); from tests.executor.test_moves import on_hosts; on_hosts()"
    with Job(tmp_path, *[["-c", script]] * 3) as job:
        job.succeeds()
