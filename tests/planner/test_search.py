"""The search against an enumeration that shares nothing with it but the simulator."""

import itertools
import random
import statistics
from functools import cache

import keras
import pytest
from keras import layers

import whale
from tests import models
from tests.planner.walks import bounds_over_steps
from whale.costmodel.runtimes import RUNTIMES
from whale.costmodel.simulate import simulate
from whale.inputs.clusters import load_cluster
from whale.ir.layout import Mesh
from whale.ir.program import Assignment
from whale.ir.strategy import Savers, Strategy
from whale.ir.structure import Structure
from whale.planner.pipeline.candidate import Candidate, Pipeline
from whale.planner.pipeline.replay import Replay
from whale.planner.problem import Problem
from whale.planner.tables.folding import WHOLE_LABEL
from whale.planner.tables.ranges import Spans
from whale.service.machine.calibration import for_pricing
from whale.service.requests import PlanRequest

EXACT = 1e-6


def random_model(seed):
    """Three products of very different sizes, in a chain or with a skip."""
    draw = random.Random(seed)
    widths = [draw.choice([256, 1024, 4096, 16384]) for _ in range(4)]
    skips = draw.random() < 0.5
    inputs = keras.Input((draw.choice([16, 128, 512]), widths[0]))
    first = layers.Dense(widths[1], activation="relu", use_bias=False)(inputs)
    second = layers.Dense(widths[1] if skips else widths[2], activation=draw.choice([None, "tanh"]))(first)
    return models.compiled(inputs, layers.Dense(widths[3])(first + second if skips else second), models.adam)


def random_case(seed):
    draw = random.Random(seed)
    devices, count = draw.choice([(1, 2), (1, 3), (3, 1), (2, 2), (1, 4)])
    node = {"device": draw.choice(["T4", "V100-16GB", "A100-40GB"]), "devices": devices, "count": count}
    cluster = {"nodes": [node | {"network": draw.choice(["10 Gbit/s", "50 Gbit/s", "400 Gbit/s"])}]}
    return whale.profile(lambda: random_model(seed)), cluster, draw.choice([2, 4, 6, 8])


def waits_for_the_stage_before(structure, starts):
    """The space's rule for cuts: each stage has weights, and reads a result of the unit just before it."""
    graph, units = structure.graph, structure.units
    for start, stop in itertools.pairwise((*starts, len(units))):
        read = {tensor for unit in units[start:stop] for op in unit.ops for tensor in graph.ops[op].inputs}
        made = {tensor for op in units[start - 1].ops for tensor in graph.ops[op].outputs}
        if (start and not read & made) or not any(unit.weight_splits for unit in units[start:stop]):
            return False
    return True


def every_plan(structure, size, savers):
    batch_size, units = structure.graph.batch_size, structure.units
    for dp, tp, pp in itertools.product(range(1, size + 1), repeat=3):
        if dp * tp * pp > size or dp > batch_size:
            continue
        meshes = tuple(Mesh(tuple(range(at, at + dp * tp)), (dp, tp)) for at in range(0, dp * tp * pp, dp * tp))
        options = [[*units[leader].weight_splits] or ["none"] for leader in structure.leaders]
        if tp == 1 or pp == 1:
            options = [["none"] if tp == 1 else sorted({"batch", "none", *names}) for names in options]
        shardings = [found for found in itertools.product(*options) if tp == 1 or any(":" in name for name in found)]
        cuts = [(0, *found) for found in itertools.combinations(range(1, len(units)), pp - 1)]
        share = -(-batch_size // dp)
        sizes = [n for n in range(1, share + 1) if share % n == 0 or n & (n - 1) == 0 or n == -(-share // 2)]
        for starts, sharding, samples, schedule, saver in itertools.product(
            [starts for starts in cuts if waits_for_the_stage_before(structure, starts)],
            shardings,
            sizes,
            ["1f1b", "gpipe"][: 1 + (pp > 1)],
            savers,
        ):
            splits = {leader: ("batch", name) for leader, name in zip(structure.leaders, sharding, strict=True)}
            rows = samples * dp if samples * dp < batch_size else None
            if dp > 1 or "batch" in sharding or not saver.zero:
                yield Assignment(meshes, starts, splits, rows, schedule, saver)


def enumerated(profile, cluster, batch_size, savers):
    priced, devices = for_pricing(profile, load_cluster(cluster))
    structure = Structure(priced.at(batch_size))
    return [simulate(structure, found, devices).estimate for found in every_plan(structure, devices.size, savers)]


def assert_is_the_best(plan, estimates):
    times = sorted(estimate.step_time_s for estimate in estimates if estimate.fits)
    assert times[-1] > 1.2 * times[0]
    assert plan.estimate.fits and plan.estimate.step_time_s <= times[0] * (1 + EXACT)
    if plan.schedule != "zero_bubble" and "shard_group" not in plan.strategy:  # which the enumeration lacks
        assert plan.estimate.step_time_s == pytest.approx(times[0], rel=EXACT)
    assert plan.estimate.step_time_s / (1 + plan.search.gap) <= times[0] * (1 + EXACT)


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow if seed not in quick)]


@pytest.mark.parametrize("seed", seeds([2], range(30)))
def test_the_plan_is_the_best_of_an_enumeration(seed):
    profile, cluster, batch_size = random_case(seed)
    plan = whale.plan(
        profile, cluster, batch_size=batch_size, strategy="interleave=1,sequence_parallel=false", memory_margin=0
    )
    assert_is_the_best(plan, enumerated(profile, cluster, batch_size, [Savers(zero=zero) for zero in range(3)]))


@pytest.mark.parametrize("seed", seeds([], range(12)))
def test_with_too_little_memory_for_that_plan_it_is_the_best_that_fits(seed):
    profile, cluster, batch_size = random_case(seed)
    pins = "interleave=1,sequence_parallel=false,offload=none"
    savers = [Savers(recompute, zero) for recompute in ("none", "selective", "full") for zero in range(4)]
    roomy = whale.plan(profile, cluster, batch_size=batch_size, strategy=pins).estimate.memory
    spare = load_cluster(cluster).groups[0].device.memory_bytes - roomy.capacity_bytes
    tensors = roomy.peak_bytes - roomy.workspace_bytes
    cluster["nodes"][0]["memory"] = f"{roomy.peak_bytes + spare - tensors // 10} B"
    estimates = enumerated(profile, cluster, batch_size, savers)
    if any(estimate.fits for estimate in estimates):
        plan = whale.plan(profile, cluster, batch_size=batch_size, strategy=pins, memory_margin=0)
        assert_is_the_best(plan, estimates)
    else:
        with pytest.raises(whale.NoFitError):
            whale.plan(profile, cluster, batch_size=batch_size, strategy=pins)


@cache
def gpt():
    config = {"model_type": "gpt2", "n_layer": 8, "n_embd": 1024, "n_head": 16, "vocab_size": 32000}
    return whale.profile(config | {"n_positions": 512})


@pytest.mark.parametrize("cluster", seeds(["2xV100-16GB+2xT4"], ["4xV100-16GB+4xT4", "8xT4", "16xA100-40GB"]))
def test_the_plan_is_no_worse_than_any_uniform_strategy_and_is_the_same_each_time(cluster):
    options = {"cluster": cluster, "batch_size": 32}
    plan, size = whale.plan(gpt(), **options), load_cluster(cluster).size
    assert plan.search.gap <= 0.02 and whale.plan(gpt(), **options).id == plan.id
    draw = random.Random(0)
    for dp, tp in itertools.product([1, 2, 4, 8], repeat=2):
        if pp := min(size // (dp * tp), 8):
            savers = draw.choice(["", "zero=1", "recompute=selective", "sequence_parallel=true"])
            strategy = f"dp={dp},tp={tp},pp={pp},micro_batch_size={draw.choice([1, 2, 4])},{savers}"
            other = whale.estimate(gpt(), strategy=strategy, **options).estimate
            assert not other.fits or other.step_time_s >= plan.estimate.step_time_s, strategy


@pytest.mark.parametrize(
    ("cluster", "runtime"),
    [
        ("2xA100-40GB+2xT4", None),
        ({"nodes": [{"device": "cpu", "devices": 2, "count": 2, "memory": "32 GB", "network": "50 Mbit/s"}]}, None),
        *(pytest.param("8xV100-16GB", name, marks=pytest.mark.slow) for name in RUNTIMES),
    ],
)
def test_no_bound_on_the_way_to_a_plan_exceeds_its_simulated_step(cluster, runtime):
    profile, devices = for_pricing(gpt(), PlanRequest(model=None, cluster=cluster, runtime=runtime).resolved().devices)
    ratios = bounds_over_steps(Problem(profile, devices, 20), Strategy(), 25)
    assert 0.98 < statistics.median(ratios) <= max(ratios) <= 1 + EXACT


def test_the_bounds_hold_where_a_tensor_skips_a_stage_over_a_network_that_beats_pcie():
    cluster = {"nodes": [{"device": "T4", "devices": 2, "count": 4, "network": "400 Gbit/s"}]}
    profile, devices = for_pricing(gpt(), PlanRequest(model=None, cluster=cluster).resolved().devices)
    problem = Problem(profile, devices, 20)
    cache, meshes = problem.cache, tuple(Mesh.of([device]) for device in range(8))
    pipeline = Pipeline(cache, Candidate(meshes, 20, (WHOLE_LABEL,) * len(cache.folding.leaders), Savers()))
    cuts, draw = problem.tree(Strategy()).stage_levels.cuts(8), random.Random(0)
    for _ in range(12):
        replay = Replay(pipeline, Spans(cuts, (0, *sorted(draw.sample(range(1, cuts.count // 2), 7)), cuts.count - 1)))
        step_s = problem.simulate(pipeline.assignment(replay.starts)).estimate.step_time_s
        assert replay.step_s() <= step_s * (1 + EXACT)


def test_a_time_limit_gives_a_plan_that_fits_and_a_bound_that_still_holds():
    options = {"cluster": "4xT4", "batch_size": 32}
    hurried, best = whale.plan(gpt(), time_limit=1e-3, **options), whale.plan(gpt(), **options)
    assert hurried.estimate.fits and "time limit" in hurried.notes[0]
    assert hurried.search.candidates < best.search.candidates
    assert hurried.estimate.step_time_s / (1 + hurried.search.gap) <= best.estimate.step_time_s
