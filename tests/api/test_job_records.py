"""What a supervisor stores of a job's output, and which devices a job is shown."""

import json
import random
import re
import secrets

import pytest

from whale.api.errors import ApiError
from whale.api.jobs.devices import Machine
from whale.api.jobs.journal import Journal
from whale.api.jobs.log import Log
from whale.inputs.clusters import load_cluster
from whale.remote import limits
from whale.store import jobs


@pytest.fixture
def job_id():
    made = secrets.token_hex(8)
    jobs.create(id=made, name="", fingerprint="", site="", device_kind="cpu", device_count=1, progress="", request={})
    jobs.claim(made, [0])
    return made


def log_of(job_id):
    return "".join(row["text"] for row in jobs.logs(job_id, 0, 10_000).rows)


def test_any_bytes_can_be_logged(job_id):
    journal = Journal(job_id)
    for data in (b"caf\xc3", b"\xa9\x00\xff"):
        journal.output(data)
        journal.flush()
    assert (log_of(job_id), jobs.open_line(job_id)) == ("", "café?\ufffd")


@pytest.mark.parametrize("seed", range(5))
def test_a_log_over_the_limit_keeps_its_start_and_its_end(job_id, monkeypatch, seed):
    monkeypatch.setattr(limits, "LOG_CHARACTERS", 2000)
    choices, printed, log = random.Random(seed), "", Log(job_id)
    for number in range(60):
        text = f"<{number}>" * choices.choice([1, 10, 300]) + "\n"
        printed += text
        log.add(text)
        if choices.random() < 0.5:
            log.flush()
            log = choices.choice([log, Log(job_id)])  # as after a restart
    log.flush()
    start, notice, end = re.split(r"\n(\[.*\])\n", log_of(job_id))
    assert "left out" in notice and start and printed.startswith(start) and printed.endswith(end)
    assert len(end) >= 1000 and len(start + end) <= 2000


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
