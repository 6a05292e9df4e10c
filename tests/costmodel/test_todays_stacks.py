"""What megatron-core and torchtitan do with a plan: narrow products, overlap, recomputation, experts and long steps."""

import json
from functools import cache
from itertools import pairwise

import pytest

import whale
from whale.costmodel import confidence, simulate, step
from whale.costmodel.runtimes import RUNTIMES, load_runtime
from whale.inputs.clusters import load_cluster
from whale.ir import records
from whale.ir.runtime import Runtime

LAYERS, WIDTH, INNER, LENGTH, KEYS = 4, 4096, 14336, 4096, 1024
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 64,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 4}


@cache
def profile(has_experts=False, lora=None):
    return whale.profile(MIXTRAL if has_experts else LLAMA, seq_len=LENGTH, precision="bf16", lora=lora)


def plan(strategy="dp=8", runtime="megatron-core", cluster="8xH100", batch_size=8, model=None, **options):
    model = model or profile()
    return whale.estimate(model, cluster, batch_size=batch_size, strategy=strategy, runtime=runtime, **options)


def estimate(*arguments, **options):
    return plan(*arguments, **options).estimate


def kept_each(*arguments, **options):
    """The bytes that one block keeps for one token."""
    return estimate(*arguments, **options).memory.activation_bytes / LAYERS / LENGTH


def test_a_runtime_knows_its_stack():
    assert load_runtime({"base": "torchtitan", "name": "ours"}).stack == "torchtitan"
    for name in ("tensorflow", "xla", "megatron", "fsdp"):  # as 0.1.0 stored them
        stored = {key: value for key, value in records.to_json(RUNTIMES[name]).items() if key != "stack"}
        assert records.from_json(Runtime, stored, "The runtime").stack == name


def test_a_block_keeps_its_keys_unrepeated_and_narrow_inputs_narrow():
    inputs = 2 * WIDTH + INNER  # of the products, but for attention's result
    others = 4 * WIDTH + 2 * KEYS + 2 * INNER + 2 * WIDTH / LAYERS  # with the last norm's input and result
    assert kept_each() == pytest.approx(2 * (inputs + others), rel=0.03)
    assert kept_each(precision="fp8") == pytest.approx(inputs + 2 * others, rel=0.03)


def test_narrower_products_are_quicker_but_by_less_than_their_peak():
    times = [estimate(cluster="8xB200", precision=name).compute_s for name in (None, "fp8", "nvfp4")]
    assert times[0] / 2 < times[1] < times[0] / 1.15 and times[0] / 4 < times[2] < times[1]


@pytest.mark.parametrize(("cluster", "precision"), [("8xA100-80GB", "fp8"), ("8xH100", "nvfp4")])
def test_a_format_that_the_device_lacks_is_refused(cluster, precision):
    with pytest.raises(whale.InputError, match=f"has no products in {precision}"):
        plan(cluster=cluster, precision=precision)


def test_overlap_hides_collectives_but_no_more_than_the_products_last():
    strategy = "tp=8,micro_batch_size=1,sequence_parallel=true"
    plain, hiding = (estimate(strategy + more) for more in ("", ",tp_overlap=true"))
    assert hiding.communication_s < 0.8 * plain.communication_s
    slow = {"nodes": [{"device": "H100", "devices": 8, "link": "5 GB/s"}]}
    plain, hiding = (estimate(strategy + more, cluster=slow) for more in ("", ",tp_overlap=true"))
    assert 0 < plain.step_time_s - hiding.step_time_s < plain.compute_s
    assert len({estimate(strategy + more, "xla").step_time_s for more in ("", ",tp_overlap=true")}) == 1


def test_a_ring_runs_beside_attention():
    strategy, exposed = "cp=2,micro_batch_size=1", {"base": "megatron-core", "ring_overlap": 0}
    assert estimate(strategy).communication_s < estimate(strategy, exposed).communication_s


def test_a_ring_merges_a_part_of_attention_from_each_device():
    moved_bytes = LAYERS * 2 * 7 * 5 * (LENGTH // 8 * WIDTH * 2)  # both passes, and seven other devices
    quiet = {"base": "megatron-core", "launch_s": 0}
    ring, dealt = (estimate(f"cp=8,cp_mode={mode}", quiet, batch_size=8).compute_s for mode in ("ring", "all_to_all"))
    assert 1 < (ring - dealt) / (8 * moved_bytes / 3.35e12) < 2


def test_torchtitan_keeps_every_other_products_result():
    strategy = "dp=8,zero=3,recompute="
    kept = 2 * (3 * WIDTH + KEYS + INNER)  # the block's input, the queries, the values, attention's result and the gate
    remade = kept_each(strategy + "none", "torchtitan") / LAYERS
    assert kept < kept_each(strategy + "selective", "torchtitan") < kept + remade
    times = [estimate(strategy + level, "torchtitan").compute_s for level in ("none", "selective", "full")]
    assert 1.05 * times[0] < times[1] < times[2] / 1.05


def test_megatrons_named_modules_save_more_the_more_they_cost():
    runtimes = [{"base": "megatron-core", "selective": kind} for kind in ("attention", "activations", "experts")]
    found = [estimate("dp=8,ep=8,recompute=selective", runtime, model=profile(True)) for runtime in runtimes]
    assert found[0].step_time_s < found[1].step_time_s < found[2].step_time_s
    assert found[0].memory.activation_bytes > found[1].memory.activation_bytes > found[2].memory.activation_bytes


def test_experts_have_the_state_of_their_own_devices():
    experts = LAYERS * 16 * 3 * WIDTH * INNER
    rest = profile(True).parameters - experts
    memory = estimate("dp=16,ep=8,zero=1", cluster="16xH100", batch_size=16, model=profile(True)).memory
    assert memory.gradient_bytes == pytest.approx(4 * (experts / 8 + rest), rel=0.01)
    assert memory.optimizer_bytes == pytest.approx(12 * (experts + rest) / 16, rel=0.01)


def test_a_token_crosses_the_network_once_for_each_node():
    each_time = {"base": "megatron-core", "dispatches_once": False}
    options = {"cluster": "16xH100", "batch_size": 16, "model": profile(True)}
    once, often = (estimate("dp=16,ep=16", runtime, **options) for runtime in ("megatron-core", each_time))
    assert once.communication_s < 0.7 * often.communication_s


@pytest.mark.slow
def test_frozen_products_make_no_gradient_of_their_weights():
    whole, tuned = (estimate("dp=8,micro_batch_size=1", batch_size=512, model=profile(lora=rank)) for rank in (None, 8))
    assert 0.55 < tuned.compute_s / whole.compute_s < 0.85
    assert tuned.memory.gradient_bytes + tuned.memory.optimizer_bytes < whole.memory.weight_bytes / 20


def test_gradients_are_narrow_only_where_wide_ones_do_not_fit():
    wide = estimate()
    small = {"nodes": [{"device": "H100", "devices": 8, "memory": f"{wide.peak_memory_bytes // 2**20 + 1000} MiB"}]}
    narrow, refusing = (
        estimate(cluster=small, runtime={"base": "megatron-core", "narrows_gradients": may}) for may in (True, False)
    )
    assert wide.memory.gradient_bytes == 4 * profile().parameters == 2 * narrow.memory.gradient_bytes
    assert narrow.fits and refusing.memory.gradient_bytes == wide.memory.gradient_bytes


def test_only_a_runtime_that_allows_narrow_gradients_gets_them_from_a_search_or_a_recipe():
    size_mib = estimate().peak_memory_bytes // 2**20 + 1000
    small = {"nodes": [{"device": "H100", "devices": 8, "memory": f"{size_mib} MiB"}]}
    request = {"cluster": small, "batch_size": 8}
    for allows in (False, True):
        runtime = {"base": "megatron-core", "allows_narrow_gradients": allows}
        given = whale.estimate(profile(), strategy="dp=8", runtime=runtime, **request)
        assert given.estimate.narrow_gradients
        assert ("--grad-reduce-in-bf16" in whale.recipe(given).argv) == allows
    found = whale.plan(profile(), strategy="dp=8,micro_batch_size=1", runtime="megatron-core", **request)
    assert not found.estimate.narrow_gradients and not found.cluster.runtime.narrows_gradients
    assert whale.estimate(profile(), plan=found).estimate == found.estimate


def test_hybrid_sharding_keeps_its_gathers_inside_a_node():
    slow = {"nodes": [{"device": "H100", "devices": 8, "count": 2, "network": "100 Gbit/s"}]}
    strategy = "dp=16,zero=3,micro_batch_size=1"
    full, hybrid = (estimate(strategy + more, "torchtitan", slow, 64) for more in ("", ",shard_group=8"))
    assert hybrid.step_time_s < full.step_time_s / 2
    assert hybrid.memory.optimizer_bytes == pytest.approx(2 * full.memory.optimizer_bytes, rel=0.01)


def test_a_pipeline_under_torchtitan_gathers_its_weights_once():
    regathering = {"base": "torchtitan", "keeps_gathered": False}
    strategy = "dp=4,pp=2,zero=3,micro_batch_size=1"
    once, often = (estimate(strategy, runtime, batch_size=64) for runtime in ("torchtitan", regathering))
    assert once.communication_s < often.communication_s
    assert once.memory.weight_bytes == pytest.approx(3 * often.memory.weight_bytes, rel=0.01)  # 4 / 4 bytes, and 2 more


@pytest.mark.parametrize("more", ["", ",interleave=2", ",schedule=gpipe", ",schedule=zero_bubble"])
def test_continuing_a_schedule_gives_what_following_it_does(more, monkeypatch):
    followed = plan(f"pp=2,micro_batch_size=2{more}", batch_size=2 * 41 + 1)
    monkeypatch.setattr(step, "MOST_FOLLOWED", 0)
    continued = whale.estimate(profile(), plan=followed)
    assert continued.estimate.step_time_s == pytest.approx(followed.estimate.step_time_s, rel=5e-3)
    assert continued.estimate.compute_s == pytest.approx(followed.estimate.compute_s)
    assert continued.estimate.memory == followed.estimate.memory
    assert len(continued.timeline[0]) < len(followed.timeline[0])
    assert continued.timeline[0][-1].end_s == pytest.approx(followed.timeline[0][-1].end_s, rel=5e-3)


def test_a_plan_of_very_many_micro_batches_stays_small():
    long = plan("pp=4,micro_batch_size=1", batch_size=65536)
    assert len(json.dumps(long.to_dict(), indent=2)) < 2e6
    for events in long.timeline:
        assert all(before.end_s <= after.start_s + 1e-6 for before, after in pairwise(events))
        assert max(event.micro_batch or 0 for event in events) == 65535
    assert max(events[-1].end_s for events in long.timeline) == pytest.approx(long.estimate.step_time_s)


def test_experts_and_unmeasured_parts_widen_the_range():
    def width(found):
        return found.estimate.step_time_range_s[1] / found.estimate.step_time_s

    dense, routed = plan("dp=8,zero=1"), plan("dp=8,ep=8,zero=1", model=profile(True))
    unmeasured = plan("dp=8,ep=8,zero=3", "torchtitan", model=profile(True))
    assert 1 < width(dense) < width(routed) < width(unmeasured)
    assert any("torchtitan runtime with routed experts" in note for note in unmeasured.notes)
    assert not any("No GPU measurement" in note for note in dense.notes + routed.notes)


def test_only_gpus_get_a_memory_margin():
    assert confidence.memory_margin(load_cluster("local:2")) == 0
    assert 0 < confidence.memory_margin(load_cluster("8xH100")) <= confidence.MOST_MARGIN


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "domain"), [(3, None), (4, 12), (8, 2)])
def test_stages_that_are_wired_alike_are_priced_once_and_cost_what_they_do_apart(devices, domain, monkeypatch):
    deep = whale.profile(LLAMA | {"num_hidden_layers": 12}, seq_len=LENGTH, precision="bf16")
    cluster = {"nodes": [{"device": "H100", "devices": devices, "count": 24 // devices, "nvlink_domain": domain}]}
    shared = plan("tp=2,pp=12,micro_batch_size=1", cluster=cluster, batch_size=12, model=deep)
    monkeypatch.setattr(simulate, "wiring_of_stages", lambda _, meshes: range(len(meshes)))
    assert whale.estimate(deep, plan=shared).timeline == shared.timeline


def test_tuned_attention_keeps_up_with_a_newer_chip():
    portable = {"base": "megatron-core", "tuned_attention": False}
    older, newer = (
        estimate(runtime=portable, cluster=cluster).compute_s / estimate(cluster=cluster).compute_s
        for cluster in ("8xA100-80GB", "8xH100")
    )
    assert 1 < older < newer
