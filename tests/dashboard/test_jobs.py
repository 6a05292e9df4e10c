"""Following jobs."""

import re
import tarfile
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.pages import MARKUP, amount, drawn
from tests.store.rows import queue
from whale.store import deletion, jobs

MODELS = (Path(__file__).parents[1] / "models.py").read_text()

# The job waits for a file, so the test sees it running however fast the machine is.
GATED = """
import pathlib, time

def gated():
    print({line!r}, flush=True)
    while not pathlib.Path({gate!r}).exists():
        time.sleep(0.05)
    return mlp()

def endless_data():
    return mlp_data().repeat()
"""


def submit(server, gate, **request):
    files = {"models.py": MODELS + GATED.format(line=MARKUP, gate=str(gate))}
    defaults = {"data": "models.py:endless_data", "cluster": "local:2", "strategy": "dp=2", "steps": 12}
    response = server.submit(files, **defaults | request)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def status(page):
    return page.locator(".heading .badge")


def test_follows_a_job_to_its_end(dashboard, server, tmp_path):
    page = dashboard.open("/jobs")
    job_id = submit(server, tmp_path / "gate", model="models.py:gated", name=MARKUP)
    page.get_by_role("link", name=MARKUP).click()  # the list finds it without a reload
    expect(status(page)).to_have_text("Running")
    expect(page.locator(".log")).to_contain_text(MARKUP)
    (tmp_path / "gate").touch()

    expect(status(page)).to_have_text("Succeeded")
    steps = server.get(f"/v1/jobs/{job_id}/steps")["items"]
    expect(dashboard.stat("Steps")).to_have_text("12 of 12")
    expect(page.locator(".log")).to_have_text(server.get(f"/v1/jobs/{job_id}/logs")["text"])
    assert drawn(dashboard.chart("Loss")) == [[[step["step"], step["loss"]] for step in steps]]
    measured, predicted = drawn(dashboard.chart("Step time"))
    assert [time for _, time in measured] == [step["step_time_s"] for step in steps]
    assert {time for _, time in predicted} == {server.get(f"/v1/jobs/{job_id}")["predicted_step_time_s"]}
    for name in ("Predicted step time", "Measured step time"):
        expect(dashboard.stat(name)).to_have_text(re.compile(r"\d m?s"))
    expect(page.get_by_role("table", name="Devices").locator("tbody tr")).to_have_count(2)
    expect(page.locator(".injected")).to_have_count(0)
    assert "model.weights.h5" in zipfile.ZipFile(dashboard.download("Download model").path()).namelist()


def test_the_loss_grows_through_an_outage_until_the_job_is_cancelled(dashboard, server, tmp_path):
    job_id = submit(server, tmp_path / "gate", model="models.py:mlp", steps=10**8)
    page = dashboard.open(f"/jobs/{job_id}")
    expect(dashboard.chart("Loss")).to_be_visible()
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.get_by_text("This page keeps trying")).to_be_visible()
    before = dashboard.stat("Steps").inner_text()
    page.unroute("**/v1/**")
    expect(dashboard.stat("Steps")).not_to_have_text(before)
    expect(page.get_by_text("This page keeps trying")).to_be_hidden()
    dashboard.expect_logged("ERR_FAILED")

    page.once("dialog", lambda dialog: dialog.accept())
    dashboard.button("Cancel job").click()
    expect(status(page)).to_have_text("Cancelled")
    [points] = drawn(dashboard.chart("Loss"))
    assert [step for step, _ in points] == list(range(1, len(points) + 1))
    with tarfile.open(dashboard.download("Download checkpoint").path()) as checkpoint:
        assert {int(name.partition("/")[0].removeprefix("step-")) for name in checkpoint.getnames()} == {len(points)}


def test_a_failed_job_shows_its_cause_and_is_retried_and_deleted(dashboard, server, tmp_path):
    job_id = submit(server, tmp_path / "gate", model="no-such-model")
    page = dashboard.open(f"/jobs/{job_id}")
    expect(status(page)).to_have_text("Failed")
    expect(page.get_by_role("alert")).to_contain_text("Unknown model")
    for name in ("Cancel job", "Download checkpoint"):
        expect(dashboard.button(name)).to_be_hidden()

    dashboard.button("Retry job").click()
    expect(page.locator(".log")).to_contain_text("The job starts again")
    expect(status(page)).to_have_text("Failed")
    page.once("dialog", lambda dialog: dialog.accept())
    dashboard.button("Delete job").click()
    expect(dashboard.title).to_have_text("Jobs")
    assert server.client.get(f"/v1/jobs/{job_id}").status_code == 404


@pytest.fixture
def staged(home):
    """A running job that belongs to another service, so that the test can say what it reports."""
    job_id = "5" * 16
    queue(job_id, site="elsewhere", request={"model": "a.py:model", "data": "a.py:data"})
    jobs.claim(job_id, [0])
    yield job_id
    jobs.finish(job_id, "cancelled", 1)
    deletion.delete_job(job_id)


def test_the_list_stays_scrolled_while_a_job_runs(dashboard, staged):
    dashboard.page.set_viewport_size({"width": 390, "height": 800})
    page = dashboard.open("/jobs")
    scroller = page.locator(".scroll")
    scroller.evaluate("element => (element.scrollLeft = 200)")
    jobs.record(staged, {"steps_done": 77_777}, [])
    expect(scroller).to_contain_text("77,777")
    assert scroller.evaluate("element => element.scrollLeft") == 200


def test_attempts_epochs_and_the_open_line_follow_the_job(dashboard, staged):
    def epoch(number, **metrics):
        return {"epoch": number, "step": 5 * number, "metrics": metrics}

    jobs.record(staged, {"steps_done": 7}, [], [epoch(1, loss=2.0, val_loss=2.5)])
    jobs.write_log(staged, {1: "Epoch 2\n"}, open_line="1/5")
    page = dashboard.open(f"/jobs/{staged}")
    expect(page.locator(".log")).to_have_text("Epoch 2\n1/5")
    jobs.requeue(staged, "Waiting", "The machine restarted.")
    jobs.claim(staged, [0], from_step=5)
    jobs.record(staged, {"steps_done": 10}, [], [epoch(2, loss=1.0, val_loss=None)])
    jobs.write_log(staged, {2: "5/5\n"})
    expect(page.locator(".log")).to_have_text("Epoch 2\n5/5\n")
    expect(page.get_by_role("table", name="Epochs")).to_contain_text("Not finite")
    assert [(row["Outcome"], row["Cause"], row["Steps"]) for row in dashboard.rows("Attempts")] == [
        ("Interrupted", "The machine restarted.", "1 to 7"),
        ("Running", "", "From 6"),
    ]
    assert drawn(dashboard.chart("Metrics by epoch")) == [[[1, 2], [2, 1]], [[1, 2.5], [2, None]]]
    assert dashboard.download("Download log").path().read_text() == "Epoch 2\n5/5\n"


# The first attempt kills itself after its third step. Each draws Keras's progress bar as it would in a terminal.
CRASHING = """
import os, pathlib, signal

def callbacks():
    bar = keras.utils.Progbar(4, interval=0)
    bar._dynamic_display = True

    def after_step(step, logs):
        bar.update(step + 1)
        if step == 2 and not pathlib.Path({mark!r}).exists():
            pathlib.Path({mark!r}).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]

def four_batches():
    return mlp_data().take(4)
"""


@pytest.mark.slow
def test_a_job_that_crashes_shows_each_attempt_its_validation_and_a_clean_log(dashboard, server, tmp_path):
    files = {"models.py": MODELS + CRASHING.format(mark=str(tmp_path / "crashed"))}
    names = {"model": "mlp", "data": "four_batches", "validation_data": "four_batches", "callbacks": "callbacks"}
    request = {field: f"models.py:{name}" for field, name in names.items()}
    job = server.finished(server.submit(files, cluster="local:1", epochs=2, checkpoint_every=1, **request).json()["id"])
    page = dashboard.open(f"/jobs/{job['id']}")
    expect(status(page)).to_have_text("Succeeded")
    crashed, resumed = dashboard.rows("Attempts")
    assert (crashed["Outcome"], resumed["Outcome"]) == ("Interrupted", "Succeeded") and "signal 9" in crashed["Cause"]
    assert [amount(row["val_loss"]) for row in dashboard.rows("Epochs")] == pytest.approx(
        [epoch["metrics"]["val_loss"] for epoch in job["epochs"][::-1]], rel=1e-3
    )
    expect(page.locator(".log")).to_contain_text("4/4 ━━━━")
    log = page.locator(".log").inner_text()
    assert not re.search(r"[\x00-\x09\x0b-\x1f]|\[\d+m", log)
    assert ["Resuming" in attempt for attempt in log.split("The job starts again")] == [False, True]
