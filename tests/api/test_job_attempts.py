"""A job's attempts and epochs in the store, and its log as a terminal shows it."""

import contextlib
import io
import json
import random
import secrets
import tarfile
import time
from datetime import timedelta
from pathlib import Path

import keras
import pytest

from whale.api.jobs import submission
from whale.api.jobs.files import JobFolder
from whale.api.jobs.folder_tar import tar_of
from whale.api.jobs.journal import Journal
from whale.api.jobs.terminal import Terminal
from whale.api.schemas.jobs import JobRequest
from whale.store import jobs
from whale.store.listings import Window


@pytest.fixture
def job_id():
    made = secrets.token_hex(8)
    jobs.create(id=made, name="", fingerprint="", site="", device_kind="cpu", device_count=1, progress="", request={})
    return made


def log_of(job_id):
    return "".join(row["text"] for row in jobs.logs(job_id, 0, 10_000).rows)


def report_epochs(job_id, *numbers, loss):
    journal = Journal(job_id)
    for number in numbers:
        journal.events(json.dumps({"epoch": {"epoch": number, "step": 4 * number, "metrics": loss}}).encode() + b"\n")
        journal.events(json.dumps({"fields": {"steps_done": 4 * number}}).encode() + b"\n")
    journal.output(b"1/9\r2/9")
    journal.flush()


def test_each_attempt_keeps_its_steps_its_time_and_its_cause(job_id):
    assert jobs.find(job_id)["run_time_s"] is None
    jobs.claim(job_id, [0])
    report_epochs(job_id, 1, 2, 3, loss={"val_loss": 1.0})
    started = jobs.find(job_id)["started_at"]
    jobs.requeue(job_id, "Waiting", "It was killed.", started + timedelta(seconds=30))
    jobs.claim(job_id, [0], from_step=8)
    assert [row["epoch"] for row in jobs.epochs(job_id, 9)] == [1, 2]
    report_epochs(job_id, 2, 3, 4, loss={"val_loss": None})
    jobs.finish(job_id, "failed", 1, "It broke.")
    jobs.retry(job_id, 16, "Waiting")
    jobs.claim(job_id, [0], from_step=16)

    job = jobs.find(job_id)
    assert [(one["status"], one["cause"], one["from_step"], one["to_step"]) for one in job["attempts"]] == [
        ("interrupted", "It was killed.", 0, 12),
        ("failed", "It broke.", 8, 16),
        ("running", None, 16, None),
    ]
    assert job["started_at"] == started and job["attempts"][0]["run_time_s"] == 30 < job["run_time_s"]
    (listed,) = [item for item in jobs.listing("running", Window(1000, 0)).items if item["id"] == job_id]
    assert listed["attempt_count"] == 3 and listed["run_time_s"] >= job["run_time_s"]
    assert [row["metrics"]["val_loss"] for row in jobs.epochs(job_id, 9)] == [1.0, None, None, None]
    assert log_of(job_id) == "2/9\n[The job starts again. It was interrupted. It was killed.]\n"


def shown(text, seed):
    """However the pipe cuts the text."""
    terminal, cuts = Terminal(), sorted(random.Random(seed).choices(range(len(text)), k=seed * 5))
    ended = [terminal.write(text[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    return "".join(ended), terminal.open_line


@pytest.mark.parametrize("seed", range(4))
def test_control_codes_act_as_in_a_terminal(seed):
    for text, expected in {
        "one\r\ntwo\tx\r\n": ("one\ntwo\tx\n", ""),
        "100%\r5": ("", "500%"),
        "100%\r5\x1b[K\n\x1b[1;32mok\x1b[0m\x07": ("5\n", "ok"),
        "ab\b\b\b\bc\x1b[3Gd\x1b[2De\x1b[2Cf": ("", "ced f"),
        "old\x1b[2K\r\x1b[?25lnew\x1b(B\n\x1b]8;;http://a\x1b\\link\x1b]8;;\x07": ("new\n", "link"),
    }.items():
        assert shown(text, seed) == expected


def test_a_progress_bar_of_keras_leaves_its_last_state(monkeypatch):
    monkeypatch.setattr(keras.src.utils.io_utils, "is_interactive_logging_enabled", lambda: True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        bar = keras.utils.Progbar(3, interval=0)
        for step in (1, 2, 3):
            bar.update(step, [("loss", 0.5)])
    assert "\b" in printed.getvalue() and "\x1b" in printed.getvalue()
    text, open_line = shown(printed.getvalue(), 3)
    assert text.startswith("3/3 " + "━" * 20) and text.rstrip().endswith("loss: 0.5000")
    assert text[:-1].isprintable() and not open_line


def test_a_line_without_an_end_is_not_held_for_ever():
    terminal = Terminal()
    assert len("".join(terminal.write("." * 1000) for _ in range(100))) > 80_000


def test_the_folder_of_logs_has_what_the_job_wrote_and_not_what_was_uploaded(tmp_path):
    folder = JobFolder(tmp_path)
    for path in (folder.work / "train.py", folder.request, folder.log_dir / "train/events", folder.work / "out/best"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
        time.sleep(0.02)  # a file's time is as coarse as the kernel's tick
    (folder.work / "link").symlink_to(folder.request)
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_of(folder.outputs())))) as archive:
        found = {entry.name: archive.extractfile(entry).read() for entry in archive}
    assert found == {"train/events": b"events", "files/out/best": b"best"}


def test_a_key_of_the_released_service_still_matches_its_request():
    stored = json.loads((Path(__file__).parents[1] / "released/service/answers.json").read_text())
    requests = [answer["request"] for answer in stored.values() if "request" in answer]
    assert requests and all(submission._asked(JobRequest(**request)) == request for request in requests)
    assert submission._asked(JobRequest(**requests[0], callbacks="a.py:f")) != requests[0]
