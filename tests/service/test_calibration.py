"""What is measured on this machine is stored, and later estimates use it."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import whale
from tests import models
from whale.cli.commands import app
from whale.inputs.clusters import load_cluster
from whale.service import calibrate
from whale.service.machine import calibration
from whale.store import measurements


@pytest.fixture(autouse=True)
def own_database(tmp_path, monkeypatch):
    monkeypatch.setenv("WHALE_HOME", str(tmp_path))
    monkeypatch.delenv("WHALE_DATABASE_URL", raising=False)


def compute_s(profile, cluster):
    return whale.estimate(profile, cluster, batch_size=64, strategy="dp=1").estimate.compute_s


def test_measured_ops_replace_the_model_on_this_machine_only():
    profile = whale.profile(models.mlp, batch_size=64, measure=True)
    times = measurements.op_times(calibration.machine())
    assert any(found.type == "MatMul" and found.flops and found.gradients == 2 for found in times)
    elsewhere = [compute_s(profile, cluster) for cluster in ("1xcpu", "1xT4")]
    measurements.save_op_times(calibration.machine(), [replace(found, forward_s=1.0) for found in times])
    assert len(measurements.op_times(calibration.machine())) == len(times)
    assert compute_s(profile, "local:1") > 1
    assert [compute_s(profile, cluster) for cluster in ("1xcpu", "1xT4")] == elsewhere


def test_a_profile_cannot_be_measured():
    with pytest.raises(whale.InputError, match="the model itself"):
        whale.profile(whale.profile(models.mlp), measure=True)


def test_a_calibration_serves_local_and_the_file_that_describes_it():
    profile, node = whale.profile(models.mlp), load_cluster("local:1").groups[0]
    before = compute_s(profile, "local:1")
    slow = replace(node.device, float32_flops_per_s=1e6, source="measured")
    measurements.save_calibration(calibration.machine(), replace(node, device=slow, step_factors=(2.0, 2.0)))
    plan = whale.estimate(profile, "local:1", batch_size=64, strategy="dp=1")
    assert plan.estimate.compute_s > 10 * before
    assert not any("assumed" in line for line in plan.assumptions) and "calibrate" in plan.assumptions[-1]
    assert compute_s(profile, calibrate.cluster_file(plan.cluster)) == pytest.approx(plan.estimate.compute_s, rel=1e-3)


def test_a_calibrated_kernel_cost_is_paid_in_every_micro_batch():
    profile, node = whale.profile(models.mlp), load_cluster("local:1").groups[0]

    def added_s(strategy):
        times = []
        for kernel_s in (0.0, 1e-3):
            measurements.save_calibration(calibration.machine(), replace(node, kernel_s=kernel_s))
            times.append(whale.estimate(profile, "local:1", batch_size=64, strategy=strategy).estimate.step_time_s)
        return times[1] - times[0]

    whole_s = added_s("dp=1")
    assert whole_s > 0.01 and added_s("micro_batch_size=16") == pytest.approx(4 * whole_s, rel=0.15)


def test_a_finished_run_records_measured_against_predicted():
    run = whale.run(models.mlp, models.mlp_data, "local:1", strategy="dp=1", steps=3)
    ((_, strategy, predicted_s, measured_s),) = measurements.runs(calibration.machine(), 10)
    assert (strategy, predicted_s, measured_s) == (run.plan.strategy, run.plan.estimate.step_time_s, run.step_time_s)


def test_calibrate_refuses_a_bad_destination_before_it_measures(tmp_path):
    result = CliRunner().invoke(app, ["calibrate", "-o", str(tmp_path / "missing" / "machine.yaml")])
    assert result.exit_code == 2 and "Cannot write" in result.output and measurements.latest() is None


@pytest.mark.slow
def test_calibrate_writes_a_cluster_file_and_stores_the_rest(tmp_path):
    path = tmp_path / "machine.json"
    assert CliRunner().invoke(app, ["calibrate", "-o", str(path)]).exit_code == 0
    assert json.loads(path.read_text())["nodes"][0]["float32_tflops"] > 0
    cluster = calibration.calibrated(load_cluster(path))
    assert cluster.groups[0].step_factors and {"Conv2D", "Softmax"} <= {found.type for found in cluster.op_times}
