"""A submitted job with validation data and callbacks, which is killed midway."""

import json
import shutil

import keras
import pytest

from tests import fit_script as script
from tests.api.server import Server


@pytest.mark.slow
def test_a_killed_job_resumes_and_stops_at_the_epoch_and_weights_of_stock_keras(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    shutil.copy(script.__file__, work / "train.py")
    line = ["train.py:model", "--data", "train.py:data", "--validation-data", "train.py:validation"]
    line += ["--callbacks", "train.py:deadly_callbacks", "--epochs", script.EPOCHS, "--seed", script.SEED]
    line += ["--cluster", "local:2", "--strategy", "dp=2", "--checkpoint-every", 5]
    with Server(tmp_path / "home", "--cpu-devices", "2") as server:
        done = server.whale("submit", *line, "--save", "out.keras", "--log-dir", "logs", "--json", cwd=work)
        assert done.returncode == 0, done.stderr
        job = json.loads(done.stdout)
        status = " ".join(server.whale("jobs", "status", job["id"]).stdout.split())
        refused = server.whale("jobs", "download", job["id"], "--logs", "-o", "logs", cwd=work)

    monkeypatch.chdir(tmp_path)
    stock = script.in_stock_keras()
    epochs = len(stock.history.epoch)
    history = {name: [epoch["metrics"][name] for epoch in job["epochs"]] for name in job["epochs"][0]["metrics"]}
    script.assert_as_in_keras(stock, keras.saving.load_model(work / "out.keras"), history)
    assert epochs < script.EPOCHS and job["steps_done"] == job["steps_total"] == script.STEPS_AN_EPOCH * epochs

    killed, resumed = job["attempts"]
    assert (killed["status"], killed["to_step"], resumed["status"], resumed["from_step"]) == (
        "interrupted",
        13,
        "succeeded",
        10,
    )
    assert "signal 9" in killed["cause"] and killed["cause"] in status and "val_accuracy" in status
    first_log, second_log = done.stderr.split("The job starts again")
    assert "Resuming" not in first_log and "Resuming" in second_log and f"Epoch {epochs}: " in second_log
    for table in ("history.csv", "files/own.csv"):
        assert len((work / "logs" / table).read_text().splitlines()) == 1 + epochs
    assert (work / "logs/files/best.weights.h5").is_file() and list((work / "logs/validation").glob("events.*"))
    assert refused.returncode == 2 and "logs is in use" in refused.stderr
