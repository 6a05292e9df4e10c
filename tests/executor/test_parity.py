"""Three kinds of model under each kind of plan: the same weights as one device, and only its own shards on each."""

from functools import partial

import numpy as np
import pytest

import whale
from tests import models
from tests.parity import assert_parity

HYBRID = "dp=2,tp=2,pp=2,micro_batch_size=2"
BUILDERS = {
    (name, optimizer.__name__): partial(getattr(models, name), optimizer)
    for name in ("cnn", "transformer", "unet")
    for optimizer in (models.sgd, models.adam)
}
# Adam would hide a gradient of the wrong scale, so where only one optimizer runs quickly, it is SGD.
SGD_FIRST = [pytest.param(*key, marks=[pytest.mark.slow] * (key[1] != "sgd")) for key in BUILDERS]
CNN_FIRST = [pytest.param(*key, marks=[] if key[0] == "cnn" else [pytest.mark.slow]) for key in BUILDERS]
ONE_FIRST = [pytest.param(*key, marks=[pytest.mark.slow] * (key != ("cnn", "sgd"))) for key in BUILDERS]
TIED_BYTES = {"cnn": 0, "transformer": 31 * 16 * 4, "unet": 0}


def parity(name, optimizer, strategy, **options):
    data = getattr(models, f"{name}_data")
    run = assert_parity(BUILDERS[name, optimizer], data, strategy, zero_gradients=["key/bias"], **options)
    held = np.array([device.weight_bytes for device in run.devices])
    for number, stage in enumerate(run.plan.stages):
        devices = [device for device in run.devices if device.stage == number]
        assert max(device.weight_bytes for device in devices) == stage.estimate.memory.weight_bytes
        assert max(device.optimizer_bytes for device in devices) == stage.estimate.memory.optimizer_bytes
    return run, held, 4 * run.model.count_params()


@pytest.mark.parametrize(("name", "optimizer"), CNN_FIRST)
def test_data_parallel(name, optimizer):
    _, held, total = parity(name, optimizer, "dp=3")
    assert list(held) == [total] * 3


@pytest.mark.parametrize(("name", "optimizer"), CNN_FIRST)
def test_operator_sharding(name, optimizer):
    run, held, total = parity(name, optimizer, "tp=2")
    vectors = sum(4 * int(np.prod(weight.shape)) for weight in run.model.weights if len(weight.shape) == 1)
    # Every kernel is split; only biases and norms may be on both devices.
    assert total <= held.sum() <= total + vectors
    assert held.max() < 0.6 * total


@pytest.mark.parametrize(("name", "optimizer"), SGD_FIRST)
def test_pipeline(name, optimizer):
    _, held, total = parity(name, optimizer, "pp=3,micro_batch_size=2")
    assert len(held) == 3 and held.min() > 0
    assert held.sum() == total + TIED_BYTES[name]


@pytest.mark.parametrize(("name", "optimizer"), ONE_FIRST)
def test_all_three_together(name, optimizer):
    _, held, total = parity(name, optimizer, HYBRID)
    by_replica = held.reshape(2, 2, 2).swapaxes(0, 1)
    assert held.min() > 0 and np.array_equal(by_replica[0], by_replica[1])
    assert total <= by_replica[0].sum() - TIED_BYTES[name] < 1.1 * total


@pytest.mark.parametrize(("name", "optimizer"), ONE_FIRST)
def test_the_planners_own_choice_when_one_device_is_too_small(name, optimizer):
    data = getattr(models, f"{name}_data")
    least = whale.estimate(BUILDERS[name, optimizer], data=data, strategy="micro_batch_size=1,recompute=full")
    capacity = int(0.8 * least.estimate.peak_memory_bytes)
    cluster = {"nodes": [{"device": "cpu", "devices": 4, "memory": f"{capacity} B"}]}
    run, held, total = parity(name, optimizer, None, cluster=cluster)
    assert run.plan.devices_used > 1 and run.plan.estimate.peak_memory_bytes <= capacity
    assert held.max() < total


def test_a_replicated_backbone_and_a_split_head_on_the_same_devices():
    build = partial(models.mlp, classes=101)
    plan = whale.estimate(build, "local:3", data=models.mlp_data, strategy="tp=3").to_dict()
    for layer in plan["stages"][0]["layers"]:
        if "split" in layer:
            layer["split"] = ["none", "kernel:1" if layer["name"] == "head" else "batch"]
    run = assert_parity(build, models.mlp_data, plan=plan)
    backbone = 7 * 12 + 13 * 9
    assert [device.weight_bytes for device in run.devices] == [4 * (backbone + 10 * n) for n in (34, 34, 33)]
    assert run.plan.strategy == "hybrid: dp=3 with head split 3 ways"
