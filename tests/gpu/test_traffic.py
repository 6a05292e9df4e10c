"""What a warm step sends on the stand-in: the NCCL calls that were priced, and next to nothing through host memory."""

from collections import Counter
from functools import partial
from math import prod
from unittest import mock

import numpy as np
import pytest

from tests.gpu import stand_in

slow = pytest.mark.slow
STRATEGIES = ["dp=4", "dp=4,zero=3", "tp=2,pp=2,micro_batch_size=4"]
MORE_STRATEGIES = [
    "dp=2,tp=2,zero=1,micro_batch_size=2",
    "dp=2,pp=2,zero=2,micro_batch_size=2,recompute=full",
    "dp=2,tp=2,recompute=selective,sequence_parallel=true",
]
DIVIDED = ["dp=2,cp=2,ep=4,attention_blocks=true", "cp=2,tp=2,cp_mode=all_to_all,ep=2"]


def warm_step(name, strategy, metrics):
    """Train as `whale run` does, and count what this host's GPUs do in the third step."""
    from tests.gpu import workloads
    from tests.gpu.simulated import simulated_calls
    from whale.profiler.batches import tensors_of
    from whale.service.training.request import RunRequest
    from whale.service.training.runs import Watcher, execute

    build, data, counts = partial(getattr(workloads, name), metrics), getattr(workloads, f"{name}_data"), []
    watcher = Watcher(on_step=lambda _: counts.append(stand_in.since(counts[-1]) if counts[1:] else stand_in.counts()))
    # The stand-in's sums are stale memory. One that looked like a NaN would have its weight read to make sure.
    with mock.patch("whale.executor.finiteness.np", wraps=np, isfinite=lambda values: np.ones_like(values, bool)):
        run = execute(RunRequest(model=build, data=data, strategy=strategy, steps=3), watcher)
    assert run.plan.runtime == "xla" and all("GPU" in device.name for device in run.devices)
    return {
        "counted": counts[2],
        "simulated": simulated_calls(run.plan, build, data),
        "weight_bytes": 4 * run.plan.model.parameters,
        "batch_bytes": sum(prod(tensor.shape) * tensor.dtype.size for tensor in tensors_of(next(iter(data())))),
    }


def warm_steps(name, strategies, metrics=None):
    return {strategy: warm_step(name, strategy, metrics) for strategy in strategies}


def check(hosts):
    for strategy, first in hosts[0].items():
        totals = {}
        for counted in (host[strategy]["counted"] for host in hosts):
            for kind in (kind for kind, found in counted.items() if isinstance(found, dict) and found["calls"]):
                totals.setdefault(kind, Counter()).update(calls=counted[kind]["calls"], bytes=counted[kind]["bytes"])
        nccl = {kind: dict(found) for kind, found in totals.items() if kind.startswith("nccl")}
        assert nccl == first["simulated"], strategy
        copied = sum(
            found["bytes"] for way, found in totals.items() if way in ("host_to_device", "device_to_host", "peer")
        )
        copies_of_batch = 2 if "tp=2" in strategy or "recompute=full" in strategy else 1  # for two GPUs, or two passes
        copies_of_batch *= 2 if "cp=2" in strategy else 1  # each GPU gets whole rows, and cuts its positions
        assert copied - copies_of_batch * first["batch_bytes"] < 0.01 * first["weight_bytes"], strategy


@pytest.mark.parametrize(
    ("name", "hosts", "strategies"),
    [
        ("cnn", 2, STRATEGIES[1:2]),
        pytest.param("cnn", 2, STRATEGIES, marks=slow),
        pytest.param("cnn", 1, STRATEGIES + MORE_STRATEGIES[:2], marks=slow),
        pytest.param("llama", 1, STRATEGIES, marks=slow),
        pytest.param("llama", 1, MORE_STRATEGIES, marks=slow),
        pytest.param("mixtral", 2, DIVIDED, marks=slow),
        pytest.param("llama", 2, STRATEGIES, marks=slow),
        pytest.param("llama", 2, ["dp=4,zero=2,shard_group=2"], marks=slow),
    ],
)
def test_the_nccl_calls_of_a_step_are_those_that_were_simulated(name, hosts, strategies):
    check(stand_in.call(warm_steps, name, strategies, gpus=4 // hosts, hosts=hosts, options=["--wait"], seconds=1500))
