"""What can be checked of the GPU path without a GPU: its kernels, its order of collectives, and XLA."""

from collections import defaultdict
from functools import partial

import keras
import pytest
from tensorflow.python.eager import context

import whale
from tests import models
from tests.parity import assert_parity
from whale.executor import training
from whale.ir.instructions import HOST
from whale.profiler import tf_internals

_NO_KERNEL_NEEDED = {"Placeholder", "NoOp"}


def gpu_routines(build, data, strategy, monkeypatch):
    """Build a step for GPUs. Only the variables' storage stays on the CPU."""
    plan = whale.estimate(build, "8xA100-40GB", data=data, strategy=strategy)
    names = defaultdict(lambda: "/device:CPU:0", {HOST: "/device:CPU:0"} | {n: f"/device:GPU:{n}" for n in range(8)})
    monkeypatch.setattr(training, "devices_for", lambda _: names)
    model = build()
    step = training.make_trainer(model, plan).step_for(next(iter(data())))
    return {id(routine): routine for routine in (step.start, *step.routines.values(), step.end)}.values()


def with_policy(name, build):
    def built():
        keras.config.set_dtype_policy(name)
        try:
            return build()
        finally:
            keras.config.set_dtype_policy("float32")

    return built


ONE_BLOCK = partial(models.transformer, models.adam, 1)
CASES = [
    (with_policy("mixed_bfloat16", ONE_BLOCK), models.transformer_data, "dp=2,tp=2,pp=2,micro_batch_size=1"),
    (with_policy("mixed_float16", partial(models.cnn, batch_norm=True)), models.cnn_data, "dp=2,tp=2,zero=3"),
    (models.unet, models.unet_data, "dp=2,tp=2,recompute=full"),
]


@pytest.mark.parametrize(("build", "data", "strategy"), CASES)
def test_every_op_has_a_gpu_kernel_and_collectives_have_one_order(build, data, strategy, monkeypatch):
    groups = 0
    for routine in gpu_routines(build, data, strategy, monkeypatch):
        on_gpus = [op for op in routine.ops if "GPU" in op.device and op.type not in _NO_KERNEL_NEEDED]
        assert not {
            (op.type, *(t.dtype.name for t in op.inputs)) for op in on_gpus if not tf_internals.has_kernel(op, "GPU")
        }
        members, previous = defaultdict(list), {}
        for op in (op for op in on_gpus if op.type == "NcclAllReduce"):
            members[op.get_attr("shared_name")].append(op)
            assert op.device not in previous or previous[op.device] in op.control_inputs
            previous[op.device] = op
        order = list(members)
        for name, group in members.items():
            assert len({op.device for op in group}) == len(group) == group[0].get_attr("num_devices")
            # With each group taken as one op, all edges point the same way, so there is no cycle to wait in.
            earlier = tf_internals.ancestors(group) - set(group)
            waits = {op.get_attr("shared_name") for op in earlier if op.type == "NcclAllReduce"}
            assert waits <= set(order[: order.index(name)])
        groups += len(members)
    assert groups > 4


def test_xla_segments_have_parity_and_really_compile():
    def build():
        model = ONE_BLOCK()
        model.compile(models.sgd(), model.loss, jit_compile=True)
        return model

    def plain():
        model = build()
        model.jit_compile = False
        return model

    run = assert_parity(build, models.transformer_data, "dp=2,tp=2,micro_batch_size=5", reference=plain)
    trainer, batch = training.make_trainer(run.model, run.plan), next(iter(models.transformer_data()))
    trainer.step_for(batch)
    context.enable_run_metadata()
    try:
        trainer.train(batch)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    executed = [node.op for function in functions for graph in function.partition_graphs for node in graph.node]
    assert "_XlaRun" in executed
