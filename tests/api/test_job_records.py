"""What a supervisor stores of a job's output, and which devices a job is shown."""

import json
import secrets

import pytest

from whale.api.errors import ApiError
from whale.api.jobs.devices import Machine
from whale.api.jobs.journal import Journal
from whale.inputs.clusters import load_cluster
from whale.service import limits
from whale.store import jobs


@pytest.fixture
def job_id():
    made = secrets.token_hex(8)
    jobs.create(id=made, name="", fingerprint="", site="", device_kind="cpu", device_count=1, progress="", request={})
    jobs.claim(made, [0])
    return made


def test_any_bytes_can_be_logged_up_to_the_limit(job_id, monkeypatch):
    monkeypatch.setattr(limits, "LOG_CHARACTERS", 8)
    journal = Journal(job_id)
    for data in (b"caf\xc3", b"\xa9\x00\xff", b"0123456789", b"dropped"):
        journal.output(data)
        journal.flush()
    first, notice = "".join(row["text"] for row in jobs.logs(job_id, 0, 10).rows).splitlines()
    assert first == "café?\ufffd01" and "limit" in notice


def test_a_loss_that_is_not_finite_is_null_and_warm_up_is_not_measured(job_id):
    journal = Journal(job_id)
    for number, (loss, seconds) in enumerate([(2.0, 9.0), (float("inf"), 0.5), (float("nan"), 1.5)], 1):
        step = {"number": number, "total": None, "loss": loss, "seconds": seconds, "samples": 9, "is_warm": number > 1}
        line = json.dumps({"step": step}).encode() + b"\n"
        journal.events(line[:20])
        journal.events(line[20:])
    journal.flush()
    assert [(row["loss"], row["samples_per_s"]) for row in jobs.steps(job_id, 0, 9).rows] == [
        (2, 1),
        (None, 18),
        (None, 6),
    ]
    job = jobs.find(job_id)
    assert (job["steps_done"], job["loss"], job["measured_step_time_s"]) == (3, None, 1.0)


def test_a_job_is_shown_only_its_own_gpus(monkeypatch):
    machine = Machine(load_cluster("3xT4"), cpu_devices=2)
    assert machine.need(load_cluster("2xT4")) == ("gpu", 2)
    with pytest.raises(ApiError, match="can give a job 3"):
        machine.need(load_cluster("4xT4"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.environment([0, 2], "gpu")["CUDA_VISIBLE_DEVICES"] == "0,2"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc,7")
    assert machine.environment([1, 2], "gpu")["CUDA_VISIBLE_DEVICES"] == "GPU-abc,7"
    assert machine.environment([0, 1], "cpu")["CUDA_VISIBLE_DEVICES"] == ""
