"""Each memory saver has parity, holds what it says, and is priced and searched."""

from functools import partial

import keras
import pytest
from keras import layers, ops

import whale
from tests import models
from tests.parity import assert_parity
from whale.ir.binding import bind
from whale.ir.instructions import Move
from whale.ir.program import Program
from whale.ir.structure import Structure

MLP = partial(models.mlp, models.adam, 6)  # every weight divides by three
TRANSFORMER = partial(models.transformer, blocks=2)
GPT = {"model_type": "gpt2", "n_layer": 8, "n_embd": 1024, "n_head": 16, "vocab_size": 32000, "n_positions": 512}


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("rest", ["", "pp=2,micro_batch_size=2"])
def test_zero_spreads_state_and_then_weights(zero, rest):
    run = assert_parity(MLP, models.mlp_data, f"dp=3,zero={zero},{rest}")
    total = 4 * run.model.count_params()
    assert sum(device.optimizer_bytes for device in run.devices) == 2 * total
    assert sum(device.weight_bytes for device in run.devices) == total * (1 if zero == 3 else 3)
    gradient_bytes = sum(stage.estimate.memory.gradient_bytes for stage in run.plan.stages)
    assert gradient_bytes == total // 3 + (total if zero == 1 and rest else 0)


@pytest.mark.parametrize(
    "strategy",
    [
        "dp=4,zero=2",
        "dp=4,zero=1,micro_batch_size=1",
        pytest.param("dp=6,zero=2,micro_batch_size=1,offload=all", marks=pytest.mark.slow),
        pytest.param("dp=4,pp=2,zero=1,micro_batch_size=1,offload=optimizer", marks=pytest.mark.slow),
        pytest.param("dp=4,tp=2,zero=3,micro_batch_size=1", marks=pytest.mark.slow),
    ],
)
def test_groups_of_zero_add_up_each_gradient_once(strategy):
    """It takes SGD, since Adam hides a gradient that is some times too large."""
    assert_parity(models.mlp, models.mlp_data, f"{strategy},shard_group=2")


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_offloaded_shards_are_on_no_device_of_the_plan(offload):
    run = assert_parity(MLP, models.mlp_data, f"dp=2,tp=2,micro_batch_size=2,offload={offload}")
    assert not any(device.optimizer_bytes for device in run.devices)
    assert [device.weight_bytes > 0 for device in run.devices] == [offload == "optimizer"] * 4
    assert run.plan.estimate.memory.optimizer_bytes == 0


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param("dp=2,pp=2,interleave=2,micro_batch_size=1,zero=3,recompute=selective", marks=pytest.mark.slow),
        pytest.param("tp=3,sequence_parallel=true,offload=all", marks=pytest.mark.slow),
    ],
)
def test_savers_combine_on_a_tied_transformer_with_dropout(strategy):
    assert_parity(TRANSFORMER, models.transformer_data, strategy)


def test_each_saver_lowers_what_it_should():
    profile = whale.profile(GPT)

    def estimate(strategy):
        return whale.estimate(profile, "8xA100-40GB", batch_size=64, strategy=strategy).estimate

    kept = [estimate(f"dp=8,recompute={kind}") for kind in ("none", "selective", "full")]
    assert (
        kept[0].memory.activation_bytes > 1.5 * kept[1].memory.activation_bytes > 1.5 * kept[2].memory.activation_bytes
    )
    assert kept[0].step_time_s < kept[1].step_time_s < kept[2].step_time_s
    plain, sequence = estimate("dp=2,tp=4"), estimate("dp=2,tp=4,sequence_parallel=true")
    assert sequence.memory.activation_bytes < plain.memory.activation_bytes
    plain, turns = estimate("pp=2,micro_batch_size=16"), estimate("pp=2,micro_batch_size=16,interleave=2")
    assert turns.bubble_s < 0.8 * plain.bubble_s
    assert estimate("dp=8,offload=optimizer").step_time_s > kept[0].step_time_s


def test_the_planner_reaches_for_zero_and_offload_when_nothing_else_fits():
    def cluster(devices, memory):
        return {"nodes": [{"device": "A100-40GB", "devices": devices, "memory": memory}]}

    options = {"batch_size": 4, "seq_len": 64}
    assert whale.plan(GPT, cluster(4, "2.2 GiB"), strategy="dp=4", **options).zero >= 1
    assert whale.plan(GPT, cluster(1, "2.2 GiB"), **options).offload != "none"


class Experts(layers.Layer):
    """GShard's layer: each token goes to one expert, which has room for two tokens of each sample."""

    def build(self, shape):
        self.router = self.add_weight(shape=(shape[-1], 4), name="router", initializer="random_normal")
        self.inner = self.add_weight(shape=(4, shape[-1], 16), name="inner")
        self.outer = self.add_weight(shape=(4, 16, shape[-1]), name="outer")

    def call(self, x):
        gates = ops.softmax(ops.einsum("gsm,me->gse", x, self.router))
        chosen = ops.one_hot(ops.argmax(gates, -1), 4)
        places = ops.one_hot(ops.cast(ops.cumsum(chosen, 1) - 1, "int32"), 2) * chosen[..., None]
        combine = places * gates[..., None]
        hidden = ops.tanh(ops.einsum("egcm,emh->egch", ops.einsum("gsec,gsm->egcm", places, x), self.inner))
        return ops.einsum("gsec,egcm->gsm", combine, ops.einsum("egch,ehm->egcm", hidden, self.outer))


def test_experts_get_their_tokens_by_all_to_all():
    def build():
        tokens = keras.Input((7,), dtype="int32")
        x = layers.Embedding(31, 8, keras.initializers.RandomNormal(stddev=1))(tokens)
        return models.compiled(tokens, layers.Dense(31)(x + Experts(name="experts")(x)))

    plan = whale.estimate(build, "local:4", data=models.transformer_data, strategy="dp=2,tp=2").to_dict()
    for layer in plan["stages"][0]["layers"]:
        if "split" in layer:
            layer["split"][1] = {"experts#2": "inner:0", "experts#3": "outer:0"}.get(layer["name"], "batch")
    run = assert_parity(build, models.transformer_data, plan=plan)
    assert {device.weight_bytes for device in run.devices} == {4 * (run.model.count_params() - 4 * 8 * 16)}
    structure = Structure(whale.profile(build).at(models.BATCH))
    (segment,) = Program(structure, bind(run.plan, structure), models.BATCH).stages[0]
    inner = [(step.source.layout[1], step.target.layout[1]) for step in segment if isinstance(step, Move)]
    assert sum(before.kind == after.kind == "sharded" and before.dim != after.dim for before, after in inner) == 2
