"""Fit a runtime to logs."""

import re

import pytest
from typer.testing import CliRunner

import whale
from tests.launch.logs import log_of
from whale.cli.commands import app
from whale.costmodel.runtimes import RUNTIMES
from whale.inputs.logs import read_log

# From before torchtitan printed its degrees by name.
OLD_TITAN = """[rank0]:2025-03-05 07:36:15,101 - root - INFO - Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]
[rank0]:2025-03-05 07:36:16,101 - root - INFO - Building llama3 8B with TransformerModelArgs(dim=4096, n_layers=16, \
n_heads=32, n_kv_heads=8, vocab_size=128256, multiple_of=1024, ffn_dim_multiplier=1.3, norm_eps=1e-05, eos_id=0)
[rank0]:2025-03-05 07:36:17,101 - root - INFO - Applied full activation checkpointing to the model
[rank0]:2025-03-05 07:36:18,101 - root - INFO - Training starts at step 1, with local batch size 2, global batch \
size 8, sequence length 8192, total steps 1000 (warmup 200)
[rank0]:2025-03-05 07:36:28,101 - root - INFO - step:  1  loss: 12.2465  memory: 33.21GiB(34.95%)  tps: 86  mfu: 0.50%
[rank0]:2025-03-05 07:36:48,101 - root - INFO - step: 10  loss: 10.2391  memory: 44.50GiB(47.19%)  tps: 4,096  mfu: 9%
"""


def test_an_older_log_of_torchtitan_without_its_config():
    run = read_log(OLD_TITAN, "log")
    assert (run.step_s, run.devices, run.batch_size, run.reserved_bytes) == (2.0, 8, 8, {0: 44.5 * 2**30})
    assert (run.config["num_hidden_layers"], run.config["intermediate_size"]) == (16, 14336)
    assert run.strategy.items() >= {"dp": 4, "tp": 2, "zero": 3, "micro_batch_size": 2, "recompute": "full"}.items()


@pytest.mark.slow
def test_two_runs_tell_slow_kernels_from_a_slow_network(priced, tmp_path):
    base = RUNTIMES["megatron-core"]
    truth = {"base": base.name, "product_factor": 1.3 * base.product_factor, "network_factor": 3 * base.network_factor}
    truth["fragmentation"] = 0.2
    cluster = tmp_path / "cluster.yaml"
    cluster.write_text("nodes: [{device: H100, devices: 8, count: 2, network: 200 Gbit/s}]")
    logs = [tmp_path / "one.log", tmp_path / "two.log"]
    for path, strategy in zip(logs, ("dp=8,micro_batch_size=2", "dp=16,zero=1"), strict=True):
        plan = priced(strategy, truth, cluster)
        path.write_text("".join(f" 3: {line}\r\n" for line in log_of(plan, whale.recipe(plan)).split("\n")))
    fitted = tmp_path / "runtime.yaml"
    done = CliRunner().invoke(
        app, ["calibrate", "--log", *map(str, logs), "--cluster", str(cluster), "-o", str(fitted)]
    )
    assert done.exit_code == 0, done.output
    other = "dp=8,pp=2,micro_batch_size=1"
    real, before, after = (priced(other, runtime, cluster).estimate for runtime in (truth, base.name, fitted))
    assert abs(after.step_time_s - real.step_time_s) < abs(before.step_time_s - real.step_time_s) / 3
    assert after.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, rel=0.002)


def test_one_run_is_then_predicted_as_it_was_measured(priced, tmp_path):
    plan = priced("dp=8,zero=3,micro_batch_size=2", "torchtitan")
    (tmp_path / "log").write_text(log_of(plan, whale.recipe(plan), 1.6 * plan.estimate.step_time_s))
    found = whale.calibrate(tmp_path / "log", "16xH100")
    again = priced(plan.strategy, found.runtime)
    assert again.estimate.step_time_s == pytest.approx(1.6 * plan.estimate.step_time_s, rel=0.01)
    assert found.runs[0].step_time_after_s == pytest.approx(again.estimate.step_time_s, rel=0.001)
    assert whale.recipe(again).argv == whale.recipe(plan).argv
    for cluster, message in (("4xH100", "is of 8 GPUs"), ("8xA100-80GB", "is of NVIDIA H100")):
        with pytest.raises(whale.InputError, match=message):
            whale.calibrate(tmp_path / "log", cluster)


@pytest.mark.parametrize(
    ("runtime", "removed", "message"),
    [
        ("megatron-core", r"\.\.\.", "lacks the table of arguments"),
        ("megatron-core", "seq_length", "lacks the arguments: seq_length"),
        ("megatron-core", "elapsed", "lacks the step times"),
        ("megatron-core", r"iteration +[2-6]0", "lacks step times after the warm-up"),
        ("megatron-core", "memory", "lacks the memory"),
        ("megatron-core", "vocab_size", "lacks the vocabulary"),
        ("torchtitan", "mesh|_degree", "lacks the parallel degrees"),
        ("torchtitan", "sequence length|seq_len", "lacks seq_len"),
        ("torchtitan", '"dim"', "lacks the model's dim"),
        ("torchtitan", "tps", "lacks the step times"),
        ("torchtitan", ".", "neither the arguments nor the step times"),
    ],
)
def test_a_log_that_lacks_something_is_refused_naming_it(priced, runtime, removed, message):
    plan = priced("dp=8", runtime)
    lines = log_of(plan, whale.recipe(plan)).splitlines(keepends=True)
    with pytest.raises(whale.InputError, match=f"The log a.log: it .*{message}"):
        read_log("".join(line for line in lines if not re.search(removed, line)), "a.log")


@pytest.mark.parametrize("runtime", ["megatron-core", "torchtitan"])
def test_two_runs_in_one_file_are_refused(priced, runtime):
    plans = priced("dp=8", runtime), priced("dp=4", runtime)
    with pytest.raises(whale.InputError, match="several runs"):
        read_log("".join(log_of(plan, whale.recipe(plan)) for plan in plans), "log")


def test_a_small_error_is_followed_in_part(priced, tmp_path):
    plan = priced("dp=8,zero=3,micro_batch_size=2", "torchtitan")
    (tmp_path / "log").write_text(log_of(plan, whale.recipe(plan), 1.1 * plan.estimate.step_time_s))
    (run,) = whale.calibrate(tmp_path / "log", "16xH100").runs
    assert 0.98 < run.step_time_after_s / run.step_time_s < 0.995
