"""Runtimes and flash attention change the estimate as their stacks would, and a plan remembers them."""

import json
from functools import cache

import pytest

import whale
from tests import models
from whale.costmodel import step, workload
from whale.costmodel.runtimes import RUNTIMES, load_runtime, require_executable

LAYERS, WIDTH, HEADS, LENGTH = 12, 1024, 16, 2048
GPT = {
    "model_type": "gpt2",
    "n_layer": LAYERS,
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_positions": LENGTH,
    "vocab_size": 64,
}


@cache
def gpt():
    return whale.profile(GPT, precision="mixed_float16")


def estimate(strategy="dp=8", **options):
    return whale.estimate(gpt(), "8xA100-80GB", batch_size=8, strategy=strategy, **options)


@pytest.mark.parametrize(
    ("strategy", "attention", "bytes_per_element"),
    [
        ("dp=8", "standard", 34 + 5 * HEADS * LENGTH / WIDTH),
        ("dp=8", "flash", 34),
        ("dp=8,recompute=selective", "standard", 34),
        ("dp=2,tp=4,micro_batch_size=1", "standard", 10 + (24 + 5 * HEADS * LENGTH / WIDTH) / 4),
        ("dp=2,tp=4,micro_batch_size=1,sequence_parallel=true", "flash", 34 / 4),
    ],
)
def test_megatron_keeps_what_korthikanti_et_al_derive(strategy, attention, bytes_per_element):
    kept = estimate(strategy, runtime="megatron", attention=attention).estimate.memory.activation_bytes
    again = 5 * HEADS * LENGTH**2 * ("selective" in strategy)  # one block's scores, while they are made again
    assert kept == pytest.approx(LAYERS * LENGTH * WIDTH * bytes_per_element + again, rel=0.06)


def test_fusion_and_flash_attention_save_time_and_16_bit_weights_have_a_master():
    plain, compiled = estimate(runtime="tensorflow"), estimate()
    library, flash = estimate(runtime="megatron"), estimate(runtime="megatron", attention="flash")
    assert compiled.runtime == "xla" and compiled.estimate.step_time_s < 0.8 * plain.estimate.step_time_s
    assert flash.estimate.step_time_s < library.estimate.step_time_s < plain.estimate.step_time_s
    memory = library.estimate.memory
    assert (memory.weight_bytes, memory.optimizer_bytes) == (2 * gpt().parameters, 12 * gpt().parameters)
    assert len({plan.id for plan in (plain, compiled, library, flash)}) == 4


def test_fsdp_hides_gathers_behind_compute():
    hidden = estimate("dp=8,zero=3", runtime="fsdp").estimate
    exposed = estimate("dp=8,zero=3", runtime={"base": "fsdp", "weight_overlap": 0}).estimate
    assert hidden.compute_s == exposed.compute_s and hidden.communication_s < 0.7 * exposed.communication_s


@pytest.mark.parametrize("strategy", ["dp=2,tp=2,pp=2,micro_batch_size=1,recompute=selective", "pp=6,recompute=full"])
def test_pricing_equal_blocks_once_changes_nothing(strategy, monkeypatch):
    folded = estimate(strategy)
    monkeypatch.setattr(workload, "_likeness", lambda _, units: units)
    monkeypatch.setattr(step, "stage_likeness", lambda _, stage: stage)
    whole = whale.estimate(gpt(), plan=folded)
    assert whole.estimate.step_time_s == pytest.approx(folded.estimate.step_time_s)
    assert [stage.estimate.memory for stage in whole.stages] == [stage.estimate.memory for stage in folded.stages]


def test_a_plan_keeps_its_runtime_precision_and_attention():
    plan = estimate(runtime={"base": "megatron", "name": "ours", "launch_s": "0.2 ms"}, attention="flash")
    again = whale.estimate(GPT, plan=json.loads(json.dumps(plan.to_dict())))
    assert (again.runtime, again.precision, again.attention) == ("ours", "mixed_float16", "flash")
    assert again.estimate == plan.estimate and again.cluster.runtime.launch_s == pytest.approx(2e-4)


def test_only_whales_own_runtimes_can_run():
    require_executable(estimate())
    with pytest.raises(whale.InputError, match="flash attention"):
        require_executable(estimate(attention="flash"))
    plan = whale.estimate(models.mlp, "local:2", data=models.mlp_data, strategy="dp=2", runtime="megatron")
    with pytest.raises(whale.InputError, match="made for the megatron runtime"):
        whale.run(models.mlp, models.mlp_data, plan=plan, steps=1)


def test_an_estimate_says_when_no_measurement_backs_it():
    def width(plan):
        low, high = plan.estimate.step_time_range_s
        assert low < plan.estimate.step_time_s < high
        return high / low

    backed, unbacked = estimate(), estimate("dp=4,tp=2")
    assert not backed.notes and not estimate("dp=4,tp=2", runtime="megatron").notes
    assert "No GPU measurement backs the xla runtime with split weights" in unbacked.notes[0]
    assert width(unbacked) > width(backed)
    other = whale.estimate(gpt(), "8xA10", batch_size=8, strategy="dp=8")
    assert "No GPU measurement backs the speed of A10" in other.notes[0]


def test_a_runtime_file_changes_its_base(tmp_path):
    path = tmp_path / "stack.yaml"
    path.write_text("base: FSDP\nfused_loss: false\nreserve_bytes: 2 GiB\nweight_bits: 16\n")
    found = load_runtime(path)
    assert (found.name, found.fused_loss, found.reserve_bytes, found.weight_bits) == ("custom fsdp", False, 2**31, 16)
    assert found.weight_overlap == RUNTIMES["fsdp"].weight_overlap


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("megatrn", "Did you mean megatron"),
        ("missing.yaml", "does not exist"),
        ({"base": "jax"}, "write one of"),
        ({"name": "xla"}, "name of its own"),
        ({"lanch_s": 1}, "Did you mean 'launch_s'"),
        ({"weight_overlap": 2}, "from 0 to 1"),
        ({"product_factor": 0}, "from 0.01"),
        ({"fusion": "all"}, "fusion"),
        ({"weight_bits": 8}, "weight_bits"),
    ],
)
def test_a_bad_runtime_is_refused_with_its_cause(given, cause):
    with pytest.raises(whale.InputError, match=cause):
        load_runtime(given)


def test_flash_attention_needs_attention():
    with pytest.raises(whale.InputError, match="has no attention"):
        whale.profile(models.mlp, attention="flash")
