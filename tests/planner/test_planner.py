import itertools
import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import keras
import pytest
from keras import layers

import whale
from tests import models
from whale.costmodel.simulate import simulate
from whale.inputs.clusters import load_cluster
from whale.ir.binding import bind
from whale.ir.layout import apportion
from whale.ir.structure import Structure
from whale.planner.report.comparison import compare
from whale.service.machine.calibration import for_pricing

GPT = {"model_type": "gpt2", "n_layer": 8, "n_embd": 1024, "n_head": 16, "vocab_size": 32000, "n_positions": 512}


@cache
def gpt(**changes):
    return whale.profile(GPT | changes)


def splits(plan):
    return {layer.name: layer.split for stage in plan.stages for layer in stage.layers if layer.split}


def test_a_wide_head_is_split_and_its_backbone_replicated():
    plan = whale.plan("resnet50-100k", "64xV100-16GB", batch_size=2048)
    chosen = splits(plan)
    assert chosen.pop("predictions")[1] == "kernel:1"
    assert set(chosen.values()) == {("batch", "batch")}
    baselines = {baseline.name: baseline.estimate for baseline in plan.baselines}
    assert plan.estimate.fits and plan.estimate.step_time_s < baselines["data parallel"].step_time_s
    assert not baselines["one device"].fits
    assert all(other.estimate.step_time_s >= plan.estimate.step_time_s for other in plan.runners_up)
    assert plan.search.gap <= 0.02 and any(note.startswith("With --local-batch-norm") for note in plan.notes)


@pytest.mark.slow
def test_gpt3_gets_a_plan_that_fits_in_under_3_gb():
    script = (
        "import whale\n"
        "plan = whale.plan('gpt3-175b', '1024xA100-80GB', batch_size=1536, precision='mixed_bfloat16')\n"
        # Not ru_maxrss, which starts from the size of the parent process.
        "resident = open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]\n"
        "print(plan.model.parameters, plan.estimate.peak_memory_bytes, resident)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    parameters, peak_bytes, resident_kib = map(int, output.split())
    assert parameters == 174_604_259_328 and peak_bytes <= 80 * 2**30 and resident_kib * 1024 < 3e9


def test_the_solver_splits_heads_and_feedforward_and_is_no_slower_than_megatrons_layout():
    plan = whale.estimate(gpt(), "8xA100-40GB", batch_size=8, strategy="tp=8")
    block = {name.rpartition("/")[2]: split[1] for name, split in splits(plan).items() if "layer_3/" in name}
    assert {block[name] for name in ("query", "key", "value", "feedforward_intermediate_dense")} == {"kernel:1"}
    assert block["feedforward_output_dense"] == "kernel:0"
    megatron = plan.to_dict()
    for layer in megatron["stages"][0]["layers"]:
        if layer["name"].endswith("attention_output"):
            layer["split"] = ["batch", "kernel:0"]
    assert plan.estimate.step_time_s <= whale.estimate(gpt(), plan=megatron).estimate.step_time_s


def test_the_solvers_shardings_are_the_best_of_an_enumeration():
    def build():
        x = inputs = keras.Input((2048,))
        for width in (8192, 1024, 4096, 30000):
            x = layers.Dense(width, activation="relu")(x)
        return models.compiled(inputs, x)

    profile, cluster = whale.profile(build), load_cluster("4xT4")
    plan = whale.estimate(profile, cluster, batch_size=512, strategy="tp=4")
    profile, cluster = for_pricing(profile, cluster)
    structure = Structure(profile.at(512))
    assignment = bind(plan, structure)
    leaders = [index for index in structure.leaders if structure.units[index].weight_splits]
    times = []
    for choice in itertools.product(["kernel:0", "kernel:1"], repeat=len(leaders)):
        chosen = {**assignment.splits, **{i: ("batch", split) for i, split in zip(leaders, choice, strict=True)}}
        times.append(simulate(structure, replace(assignment, splits=chosen), cluster).estimate.step_time_s)
    assert max(times) > 1.2 * min(times)
    assert plan.estimate.step_time_s == pytest.approx(min(times), rel=0.005)


def test_pins_are_kept_and_the_rest_is_searched():
    plan = whale.plan(gpt(), "8xV100-16GB", batch_size=64, strategy="pp=2,schedule=gpipe,interleave=1")
    assert (len(plan.stages), plan.schedule, plan.devices_used) == (2, "gpipe", 8)
    assert plan.micro_batch_samples < 64 and "stage" in plan.bottleneck
    assert [found.name for found in plan.baselines] == ["one device", "data parallel", "uniform hybrid"]
    priced = whale.estimate(gpt(), "8xV100-16GB", batch_size=64, strategy=plan.strategy)
    assert priced.baselines == plan.baselines[:2] and priced.search.gap is None


def test_time_and_memory_add_up_and_respond_to_each_choice():
    def estimate(strategy):
        return whale.estimate(gpt(), "4xA100-40GB", batch_size=32, strategy=strategy)

    plain, gpipe, again, few = (
        estimate(f"pp=4,micro_batch_size={rest}") for rest in ("1", "1,schedule=gpipe", "1,recompute=full", "8")
    )
    total, memory = plain.estimate, plain.estimate.memory
    assert total.compute_s + total.communication_s + total.bubble_s == pytest.approx(total.step_time_s)
    assert sum(list(vars(memory).values())[:5]) == total.peak_memory_bytes
    assert plain.timeline[0][-1].end_s <= total.step_time_s + 1e-6 and len(plain.timeline[0]) == 2 * 32 + 1
    assert gpipe.stages[0].estimate.memory.activation_bytes > 4 * plain.stages[0].estimate.memory.activation_bytes
    assert again.stages[0].estimate.memory.activation_bytes < plain.stages[0].estimate.memory.activation_bytes / 2
    assert 1.25 < estimate("recompute=full").estimate.compute_s / estimate("dp=1").estimate.compute_s < 1.4
    assert few.estimate.bubble_s / few.estimate.step_time_s > 2 * total.bubble_s / total.step_time_s
    assert "one micro-batch" in estimate("pp=2").notes[0]
    one = estimate("dp=1").estimate.memory
    assert (one.weight_bytes, one.optimizer_bytes) == (4 * gpt().parameters, 8 * gpt().parameters)


def test_a_tiny_model_on_a_slow_network_stays_on_one_device_and_says_why():
    cluster = {"nodes": [{"device": "T4", "devices": 1, "count": 2, "network": "100 Mbit/s"}]}
    plan = whale.plan(models.mlp, cluster, batch_size=32)
    assert plan.devices_used == 1 and "1 of 2 devices" in plan.notes[0]


def test_the_eager_schedule_hides_transfers_between_hosts_only_and_is_chosen_for_cpus():
    def estimates(cluster):
        strategies = (f"pp=2,layers=2:2,micro_batch_size=1,schedule={name}" for name in ("1f1b", "eager_1f1b"))
        return (whale.estimate(profile, cluster, batch_size=16, strategy=strategy) for strategy in strategies)

    profile = gpt(n_layer=4, n_embd=256, n_head=4, vocab_size=100)
    hosts = {"nodes": [{"device": "cpu", "devices": 1, "count": 2, "network": "100 Mbit/s"}]}
    plain, eager = estimates(hosts)
    assert eager.estimate.step_time_s < 0.95 * plain.estimate.step_time_s
    assert eager.stages[0].estimate.memory.activation_bytes > plain.stages[0].estimate.memory.activation_bytes
    assert eager.timeline[1][0].start_s > eager.timeline[0][0].end_s  # the first micro-batch is still on its way
    plain, eager = estimates("2xT4")
    assert eager.estimate.communication_s == plain.estimate.communication_s
    plan = whale.plan(profile, hosts, batch_size=4)  # with more samples, compute hides the traffic of dp=2
    assert plan.schedule.startswith("eager_") and f"schedule={plan.schedule}" in plan.strategy


def test_the_eager_zero_bubble_schedule_fills_the_wait_for_the_last_backward_pass():
    profile = gpt(n_layer=4, n_embd=256, n_head=4, vocab_size=100)
    hosts = {"nodes": [{"device": "cpu", "devices": 1, "count": 2, "network": "100 Mbit/s"}]}
    plain, deferring = (
        whale.estimate(profile, hosts, batch_size=8, strategy=f"pp=2,layers=2:2,micro_batch_size=2,schedule={name}")
        for name in ("eager_1f1b", "eager_zero_bubble")
    )
    assert deferring.estimate.step_time_s < 0.95 * plain.estimate.step_time_s
    assert [event.kind for event in deferring.timeline[1][-5:-2]] == ["weights"] * 3


def test_a_plan_without_throughput_cannot_be_compared():
    plan = whale.estimate(models.mlp, "1xT4", batch_size=8, strategy="dp=1")
    with pytest.raises(whale.InputError, match="samples_per_s"):
        compare([plan, replace(plan, estimate=replace(plan.estimate, samples_per_s=0))])


def test_a_large_vocabulary_moves_the_cuts():
    plan = whale.estimate(
        gpt(vocab_size=128000, n_embd=256, n_head=4), "4xT4", batch_size=16, strategy="pp=4,micro_batch_size=1"
    )
    assert not any("transformer_layer" in layer.name for layer in plan.stages[-1].layers)


def test_a_slow_device_gets_a_smaller_stage_and_bfloat16_is_flagged():
    profile = whale.profile(GPT, precision="mixed_bfloat16")
    plan = whale.estimate(profile, "1xT4+1xA100-80GB", batch_size=16, strategy="pp=2,micro_batch_size=1")
    assert plan.stages[0].devices == (1,) and len(plan.stages[0].layers) > 3 * len(plan.stages[1].layers)
    assert any("T4 has no bfloat16" in note for note in plan.notes)


def test_when_nothing_fits_the_shortfall_is_exact():
    def cluster(memory_bytes):
        return {"nodes": [{"device": "T4", "devices": 1, "memory": f"{memory_bytes} B"}]}

    with pytest.raises(whale.NoFitError, match=r"iB short.*no --strategy") as raised:
        whale.plan(gpt(), cluster(2**32), batch_size=8, strategy="offload=none")
    enough = cluster(2**32 + raised.value.shortfall_bytes)
    assert whale.plan(gpt(), enough, batch_size=8, strategy="offload=none").estimate.fits


def test_a_model_too_large_for_a_t4_gets_remedies_that_each_yield_a_plan():
    profile = whale.profile("llama3-8b")
    with pytest.raises(whale.NoFitError, match="GiB short") as raised:
        whale.plan(profile, "1xT4", batch_size=4)
    clusters = re.findall(r"--cluster ([\w-]+)", str(raised.value))
    assert len(clusters) == 2
    for cluster in clusters:
        assert whale.plan(profile, cluster, batch_size=4, time_limit=0.01).estimate.fits


def volumes():
    x = inputs = keras.Input((96, 96, 96, 2))
    skip = layers.Conv3D(32, 3, padding="same", activation="gelu")(x)
    x = layers.MaxPooling3D()(skip)
    for _ in range(4):
        x = layers.Conv3D(64, 3, padding="same", activation="gelu")(x)
    x = layers.concatenate([layers.Conv3DTranspose(32, 2, strides=2)(x), skip])
    return models.compiled(inputs, layers.Conv3D(3, 1)(layers.Conv3D(32, 3, padding="same", activation="gelu")(x)))


def test_activations_that_do_not_fit_are_accumulated_or_else_recomputed():
    profile, options = whale.profile(volumes), {"cluster": "2xV100-16GB", "batch_size": 24}
    assert not whale.estimate(profile, strategy="dp=2", **options).estimate.fits
    assert whale.plan(profile, **options).micro_batch_samples < 24
    plain = whale.estimate(profile, strategy="dp=2,micro_batch_size=1", **options).estimate.memory
    memory = f"{plain.peak_bytes - plain.activation_bytes // 20 + 16 * 2**30 - plain.capacity_bytes} B"
    tight = whale.plan(profile, {"nodes": [{"device": "V100-16GB", "devices": 1, "memory": memory}]}, batch_size=24)
    assert tight.micro_batch_samples == 1 and tight.recompute != "none"


def nodes(*changes, **common):
    device = {"device": "V100-32GB", "devices": 1, "network": "800 Gbit/s", **common}
    return {"nodes": [device | change for change in changes]}


SLOW = {"device": "half", "memory": "32 GiB", "memory_bandwidth": "450 GB/s", "float32_tflops": 7.85}
FAST = {"device": "whole", "memory": "32 GiB", "memory_bandwidth": "900 GB/s", "float32_tflops": 15.7}


def batch_shares(plan):
    (stage,) = plan.stages
    return dict(zip(stage.devices, apportion(plan.micro_batch_samples, stage.shares[0]), strict=True))


def test_batch_shares_follow_speed_within_memory():
    pins = "dp=2,micro_batch_size=6,recompute=none,attention_blocks=false,zero=0,offload=none"
    options = {"batch_size": 12, "strategy": pins}
    plan = whale.plan(gpt(), nodes(SLOW, FAST), **options)
    assert batch_shares(plan) == {0: 4, 1: 8}
    even = whale.estimate(gpt(), nodes(SLOW, FAST), **options)
    assert even.estimate.step_time_s > 1.3 * plan.estimate.step_time_s
    assert whale.estimate(gpt(), plan=plan.to_dict()).id == plan.id
    held = plan.estimate.memory
    memory = held.peak_bytes - held.activation_bytes // 16 + 32 * 2**30 - held.capacity_bytes
    tight = whale.plan(gpt(), nodes(SLOW, FAST | {"memory": f"{memory} B"}), memory_margin=0, **options)
    assert batch_shares(tight) == {0: 5, 1: 7}


def test_shard_sizes_follow_speed():
    plan = whale.plan(gpt(), nodes(FAST, SLOW), batch_size=4, strategy="tp=2,pp=1")
    fast, slow = plan.stages[0].shares[1]
    assert 1.5 < fast / slow < 2.5
    assert (
        plan.estimate.step_time_s
        < 0.9 * whale.estimate(gpt(), nodes(FAST, SLOW), batch_size=4, strategy="tp=2").estimate.step_time_s
    )


def test_a_harmful_device_is_left_out_with_the_reason():
    plan = whale.plan(gpt(), nodes({"device": "T4", "network": "100 Mbit/s"}, {"devices": 3}), batch_size=12)
    assert sorted(device for stage in plan.stages for device in stage.devices) == [1, 2, 3]
    assert re.search("3 of 4 devices, and leaves out 1 x T4.*of which .* is communication", plan.notes[0])
    assert whale.plan(gpt(), nodes({}, {"devices": 3}), batch_size=12).devices_used == 4


PRICED = nodes({"count": 4, "price_per_hour": 3}, network="20 Gbit/s")


def test_the_cheapest_plan_is_found_within_a_deadline_and_the_fastest_within_a_budget():
    def plan(**aim):
        return whale.plan(gpt(), PRICED, batch_size=16, strategy="tp=1", steps=3600, **aim)

    fastest, cheapest = plan(frontier=True), plan(minimize="cost")
    times = [found.estimate.step_time_s for found in fastest.frontier]
    costs = [step_s * found.price_per_hour for step_s, found in zip(times, fastest.frontier, strict=True)]
    assert [found.devices_used for found in fastest.frontier] == [4, 2, 1]
    assert times == sorted(times) and costs == sorted(costs, reverse=True)
    assert (cheapest.devices_used, cheapest.price_per_hour, cheapest.estimate.step_time_s) == (1, 3, times[-1])
    assert plan(minimize="cost", deadline=f"{times[1] * 1.01}h").devices_used == 2
    assert plan(budget=costs[1] * 1.001).estimate.step_time_s == times[1]
    with pytest.raises(whale.NoFitError, match=r"3,600 steps within 60 s\. The fastest, .* The cheapest, .* costs"):
        plan(deadline="1min")


@pytest.mark.parametrize(
    ("aim", "cause"),
    [
        ({"minimize": "money"}, "time or cost"),
        ({"budget": 5}, "needs the amount of training"),
        ({"steps": 10, "deadline": "3"}, "with its unit"),
        ({"steps": 10, "budget": float("nan")}, "above 0"),
        ({"steps": 10, "budget": 5}, "price_per_hour"),
    ],
)
def test_a_wrong_aim_is_refused(aim, cause):
    with pytest.raises(whale.InputError, match=cause):
        whale.plan(gpt(), "2xT4", batch_size=8, **aim)


def test_a_comparison_says_why_each_plan_loses_and_prices_an_edited_file_again(tmp_path):
    strategies = (
        "dp=4,micro_batch_size=4",
        "pp=4,micro_batch_size=32",
        "dp=4,micro_batch_size=4,recompute=full",
        "dp=1",
    )
    best, piped, again, large = (whale.estimate(gpt(), "4xV100-16GB", batch_size=64, strategy=s) for s in strategies)
    (tmp_path / "edited.json").write_text(json.dumps(best.to_dict() | {"recompute": "full"}))
    ranking = whale.compare(large.id, piped, tmp_path / "edited.json", best).ranking
    assert [found.plan.name for found in ranking] == [best.id, again.id, piped.id, large.id]
    assert ranking[0].reasons == () and ranking[1].slowdown > 1.2
    assert re.match("Compute takes .* longer: it recomputes", ranking[1].reasons[0])
    assert "4 stages fill and drain with 2 micro-batches" in " ".join(ranking[2].reasons)
    assert re.match("It does not fit: a device lacks .* activations", ranking[3].reasons[0])


def saved():
    plan = whale.estimate(models.mlp, "local:4", batch_size=8, strategy="tp=2,pp=2")
    return json.loads(json.dumps(plan.to_dict()))


def test_a_saved_plan_is_priced_again_for_another_batch_cluster_or_copy_of_the_model():
    plan = saved()
    assert whale.estimate(models.mlp, plan=plan).id == plan["id"] == whale.estimate(models.mlp, plan=plan["id"]).id
    moved = whale.estimate(models.mlp, "8xT4", batch_size=16, plan=plan)
    assert sum("priced again" in note for note in moved.notes) == 2
    models.mlp()
    renamed = whale.estimate(models.mlp(), plan=plan)  # its automatic names count on from the first copy's
    assert renamed.stages[0].layers[0].name != "dense"
    assert renamed.estimate.step_time_s == plan["estimate"]["step_time_s"]
    with pytest.raises(whale.InputError, match="has other weights"):
        whale.estimate(partial(models.mlp, classes=6), plan=plan)
    with pytest.raises(whale.InputError, match="has only 0 to 1"):
        whale.estimate(models.mlp, "local:2", plan=plan)


EDITS = {
    "does not place the layer loss": lambda stages: stages[1]["layers"].pop(),
    "lists the layer dense twice": lambda stages: stages[1]["layers"].append(stages[0]["layers"][0]),
    "out of the model's order": lambda stages: stages[0]["layers"].append(stages[1]["layers"].pop()),
    "no layer of the model": lambda stages: stages[0]["layers"].append({"name": "typo"}),
    "Give one of batch, none, kernel:0": lambda stages: stages[0]["layers"][0].update(split=["batch", "kernel:7"]),
    "its mesh is": lambda stages: stages[0].update(mesh=[3, 1]),
    "shares do not match": lambda stages: stages[0].update(shares=[[], [1, 2, 3]]),
    "share none": lambda stages: stages[0].update(devices=[0, 2]),
    "stages.0.mesh.0": lambda stages: stages[0].update(mesh=["two"]),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_wrongly_edited_plan_is_refused(cause):
    plan = saved()
    EDITS[cause](plan["stages"])
    with pytest.raises(whale.InputError, match=cause):
        whale.estimate(models.mlp, plan=plan)
