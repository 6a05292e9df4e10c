"""The search within a stack's own space, and the choices of today's stacks."""

from dataclasses import replace
from functools import cache
from itertools import islice

import pytest

import whale
from tests.planner.walks import leaves
from whale.inputs.strategy import read_strategy
from whale.ir.binding import bind
from whale.ir.stacks import stage_blocks, titan_flags
from whale.planner.problem import Problem
from whale.planner.report.document import describe
from whale.service.machine.calibration import for_pricing
from whale.service.requests import PlanRequest

SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 4096}
SIZES |= {"num_hidden_layers": 10, "vocab_size": 64000, "max_position_embeddings": 131072}
DENSE = {"model_type": "nemotron", **SIZES}
ROUTED = {"model_type": "mixtral", **SIZES, "num_local_experts": 16, "num_experts_per_tok": 2}


@cache
def profile(routed=False, length=8192, attention="flash"):
    config = ROUTED if routed else DENSE
    return whale.profile(config, seq_len=length, precision="mixed_bfloat16", attention=attention)


def nodes(count, devices=4, **more):
    return {"nodes": [{"device": "H100", "devices": devices, "count": count, **more}]}


@cache
def problem(runtime, routed=False, memory="80 GiB", attention="flash"):
    devices = PlanRequest(model=None, cluster=nodes(4, memory=memory), runtime=runtime).resolved().devices
    return Problem(*for_pricing(profile(routed, attention=attention), devices), 48)


def outside(runtime, strategy, routed=False):
    found = problem(runtime, routed)
    return " ".join(found.outside(found.named(read_strategy(strategy))))


@pytest.mark.parametrize(
    ("runtime", "strategy", "rule"),
    [
        ("megatron-core", "dp=5", "does not divide the batch of 48"),
        ("megatron-core", "tp=3", "tp=3 must divide 4"),
        ("megatron-core", "pp=2,schedule=gpipe", "only schedule=1f1b"),
        ("megatron-core", "pp=2,interleave=2,micro_batch_size=16", "must divide the 3 micro-batches"),
        ("megatron-core", "dp=2,pp=2,zero=3", "goes with no tp, cp or pp"),
        ("torchtitan", "dp=2,zero=1", "only zero=0 or 2 or 3"),
        ("torchtitan", "pp=3,micro_batch_size=1,layers=4:2:4", "cannot give the stages"),
        ("torchtitan", "pp=2,interleave=2,micro_batch_size=1,schedule=zero_bubble,recompute=full", "no recompute"),
        ("fsdp", "pp=2", "only pp=1"),
    ],
)
def test_an_estimate_says_which_rule_of_the_stack_it_breaks(runtime, strategy, rule):
    assert rule in outside(runtime, strategy)


def test_an_estimate_takes_the_stacks_sharding_and_equal_stages():
    found = problem("megatron-core", routed=True)
    program = found.named(read_strategy("dp=2,tp=2,pp=2,ep=4,micro_batch_size=1")).program
    assignment, units = program.assignment, program.structure.units
    splits = {units[at].name.rpartition("/")[2]: split for at, (_, split) in assignment.splits.items()}
    assert [splits[name] for name in ("query", "key", "attention_output")] == ["kernel:1", "kernel:1", "kernel:0"]
    experts = next(at for at, unit in enumerate(units) if unit.experts)
    router = max(at for at in range(experts) if units[at].is_weighted)
    assert assignment.splits[router][1] == "none" and assignment.meshes[0].roles[-1].experts
    assert stage_blocks(program.structure, assignment.starts) == (5, 5)
    assert found.cache.limits.broken_by(assignment) == []
    inside_a_block = replace(assignment, starts=(0, assignment.starts[1] + 3))
    assert found.cache.limits.broken_by(inside_a_block) == ["It cuts a pipeline only between blocks."]


def test_a_stack_is_searched_without_zero_bubble_unless_that_is_pinned():
    for pins, expected in (("", "1f1b"), ("schedule=zero_bubble", "zero_bubble")):
        rules = problem("torchtitan").tree(read_strategy(pins)).rules
        assert {turns.schedule for turns in rules.turns(2, 1, is_open=True)} == {expected}


def test_torchtitans_flags_give_the_counts():
    assert titan_flags((8, 8, 8, 8), 1) == (0, 0, None)
    assert titan_flags((15, 16, 16, 16, 16, 16, 16, 15), 2) == (1, 0, None)
    assert titan_flags((1, 2, 2, 2, 2, 1), 3) == (1, 0, 2)
    assert titan_flags((3, 2, 3, 3), 1) is None


def just_enough(model, devices, **options):
    """A node in which a strategy only just fits."""
    peak_bytes = whale.estimate(model, nodes(1, devices), **options).estimate.peak_memory_bytes
    clusters = (nodes(1, devices, memory=f"{peak_bytes * percent // 100} B") for percent in range(102, 200, 3))
    # `fits` would count on gradients in bfloat16, which a search does not.
    return next(at for at in clusters if whale.estimate(model, at, **options).fullest.capacity_bytes >= peak_bytes)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("runtime", "routed", "memory", "pins", "count"),
    [
        ("megatron-core", True, "12 GiB", "pp=2", 4),
        slow("megatron-core", False, "6 GiB", "", 25),
        slow("megatron-core", True, "16 GiB", "", 25),
        slow("torchtitan", False, "12 GiB", "", 25),
        slow("torchtitan", True, "80 GiB", "schedule=zero_bubble,pp=2", 10),
        slow("fsdp", False, "6 GiB", "", 10),
        slow("xla", True, "24 GiB", "", 12),
        slow("xla", False, "80 GiB", "pp=2,recompute=full,recompute_blocks=2", 10),
    ],
)
def test_every_leaf_lies_inside_the_stack_and_above_its_bounds(runtime, routed, memory, pins, count):
    found = problem(runtime, routed, memory, "standard" if runtime == "xla" else "flash")
    some = list(islice(leaves(found, read_strategy(pins)), count))
    assert len(some) == count
    for leaf, bound_s in some:
        simulation = found.simulate(leaf)
        assert found.outside(simulation) == [], describe(simulation.program)
        assert bound_s <= simulation.estimate.step_time_s * (1 + 1e-6), describe(simulation.program)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["megatron-core", "torchtitan"])
def test_experts_get_ep_and_each_strategy_names_its_plan(runtime):
    options = {"cluster": nodes(4, memory="12 GiB"), "batch_size": 64, "runtime": runtime}
    plan = whale.plan(profile(routed=True, length=2048), **options)
    assert runtime == "torchtitan" or read_strategy(plan.strategy).ep > 1  # which can shard all weights instead
    for found in (plan, *plan.runners_up):
        again = whale.estimate(profile(routed=True, length=2048), strategy=found.strategy, **options)
        assert again.estimate == found.estimate and not again.outside, found.strategy


@pytest.mark.slow
def test_a_long_sequence_gets_cp():
    plan = whale.plan(profile(length=131072), nodes(4), batch_size=2, runtime="megatron-core")
    assert read_strategy(plan.strategy).cp > 1 and plan.devices_used == 16


@pytest.mark.slow
def test_the_search_leaves_a_margin_recomputes_no_more_than_it_must_and_says_what_a_tighter_plan_gains():
    options = {"batch_size": 4, "runtime": "megatron-core", "strategy": "dp=1,tp=1,pp=1,cp=1,offload=none"}
    cluster = just_enough(profile(), 1, **options | {"strategy": "dp=1,micro_batch_size=1"})
    tight, roomy = (whale.plan(profile(), cluster, memory_margin=margin, **options) for margin in (0, 0.2))
    assert tight.recompute == "none" and (roomy.recompute, 0 < roomy.recompute_blocks < 10) == ("full", True)
    assert roomy.estimate.peak_memory_bytes <= 0.8 * roomy.estimate.memory.capacity_bytes
    assert any(f"--memory-margin 0, {tight.strategy} would take" in note for note in roomy.notes)
    found = Problem(*for_pricing(profile(), roomy.cluster), 4)
    fewer = replace(roomy, recompute_blocks=roomy.recompute_blocks - 1)
    memory = found.simulate(bind(fewer, found.folding.structure)).estimate.memory
    assert memory.peak_bytes > 0.8 * memory.capacity_bytes
    cramped = whale.plan(
        profile(), cluster, memory_margin=0.5, **options | {"strategy": tight.strategy + ",recompute=none,offload=none"}
    )
    assert cramped.estimate.fits and any(note.startswith("No plan leaves 50%") for note in cramped.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "batch_size", "pins", "rival"),
    [
        ("torchtitan", 1, "cp=4,recompute=full", "cp=4,recompute=full,zero=3"),
        ("megatron-core", 8, "dp=4,recompute=none", "dp=4,micro_batch_size=1,zero=3"),
    ],
)
def test_a_lone_sample_under_cp_and_megatrons_fsdp_in_a_node_are_within_the_search(runtime, batch_size, pins, rival):
    model, options = profile(length=32768), {"batch_size": batch_size, "runtime": runtime}
    cluster = just_enough(model, 4, strategy=rival, **options)
    other = whale.estimate(model, cluster, strategy=rival, **options).estimate
    plan = whale.plan(model, cluster, strategy=pins, memory_margin=0, **options)
    assert plan.offload == "none" and plan.estimate.step_time_s <= other.step_time_s * (1 + 1e-6)
