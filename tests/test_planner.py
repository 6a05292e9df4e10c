import itertools
import json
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
from whale.ir.structure import Structure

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


@pytest.mark.slow
def test_gpt3_gets_a_plan_that_fits_in_under_3_gb():
    script = (
        "import resource, whale\n"
        "plan = whale.plan('gpt3-175b', '1024xA100-80GB', batch_size=1536, precision='mixed_bfloat16')\n"
        "print(plan.model.parameters, plan.estimate.peak_memory_bytes, resource.getrusage(0).ru_maxrss)"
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
    structure = Structure(profile.at(512))
    assignment = bind(plan, structure)
    leaders = [index for index in structure.leaders if structure.units[index].weight_splits]
    times = []
    for choice in itertools.product(["kernel:0", "kernel:1"], repeat=len(leaders)):
        chosen = {**assignment.splits, **{i: ("batch", split) for i, split in zip(leaders, choice, strict=True)}}
        times.append(simulate(structure, replace(assignment, splits=chosen), cluster).estimate.step_time_s)
    assert max(times) > 1.2 * min(times)
    assert plan.estimate.step_time_s == pytest.approx(min(times), rel=0.005)


def test_the_search_is_no_worse_than_uniform_strategies_and_no_better_than_its_bound():
    options = {"cluster": "8xV100-16GB", "batch_size": 64}
    plan = whale.plan(gpt(), **options)
    assert 0 < plan.search.gap < 1
    assert whale.plan(gpt(), **options).id == plan.id
    for strategy in ("dp=8", "dp=4,tp=2", "dp=2,pp=4,micro_batch_size=2", "tp=8", "dp=2,tp=2,pp=2,micro_batch_size=4"):
        other = whale.estimate(gpt(), strategy=strategy, **options).estimate
        assert not other.fits or other.step_time_s >= plan.estimate.step_time_s


def test_pins_are_kept_and_the_rest_is_searched():
    plan = whale.plan(gpt(), "8xV100-16GB", batch_size=64, strategy="pp=2,schedule=gpipe")
    assert (len(plan.stages), plan.schedule, plan.devices_used) == (2, "gpipe", 8)
    assert plan.micro_batch_samples < 64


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
    assert 1.2 < again.estimate.compute_s / total.compute_s < 1.5
    assert few.estimate.bubble_s / few.estimate.step_time_s > 2 * total.bubble_s / total.step_time_s
    assert "one micro-batch" in estimate("pp=2").notes[0]
    one = estimate("dp=1").estimate.memory
    assert (one.weight_bytes, one.optimizer_bytes) == (4 * gpt().parameters, 8 * gpt().parameters)


def test_a_tiny_model_on_a_slow_network_stays_on_one_device_and_says_why():
    cluster = {"nodes": [{"device": "T4", "devices": 1, "count": 2, "network": "100 Mbit/s"}]}
    plan = whale.plan(models.mlp, cluster, batch_size=32)
    assert plan.devices_used == 1 and "1 of 2 devices" in plan.notes[0]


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

    with pytest.raises(whale.NoFitError, match="GiB short") as raised:
        whale.plan(gpt(), cluster(2 * 2**30), batch_size=8)
    assert whale.plan(gpt(), cluster(2 * 2**30 + raised.value.shortfall_bytes), batch_size=8).estimate.fits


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
    "share none": lambda stages: stages[0].update(devices=[0, 2]),
    "stages.0.mesh.0": lambda stages: stages[0].update(mesh=["two"]),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_wrongly_edited_plan_is_refused(cause):
    plan = saved()
    EDITS[cause](plan["stages"])
    with pytest.raises(whale.InputError, match=cause):
        whale.estimate(models.mlp, plan=plan)
