"""Validation, callbacks and their files on Ray."""

import json
import os
import shutil
import subprocess
import sys

import keras
import pytest

from tests import fit_script as script
from tests.remote.ray_cluster import RayCluster


@pytest.mark.slow
def test_the_history_the_logs_and_the_callbacks_files_come_back(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    shutil.copy(script.__file__, work / "train.py")
    line = [sys.executable, "-m", "whale", "run", "train.py:model", "--data", "train.py:data", "--strategy", "dp=2"]
    line += ["--validation-data", "train.py:validation", "--callbacks", "train.py:callbacks", "--log-dir", "logs"]
    line += ["--epochs", str(script.EPOCHS), "--seed", str(script.SEED), "--save", "out.keras", "--json"]
    with RayCluster({"num_cpus": 1}, {"num_cpus": 1}) as cluster:
        line += ["--ray", cluster.address]
        done = subprocess.run(line, cwd=work, env=os.environ | cluster.env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    monkeypatch.chdir(tmp_path)
    stock, result = script.in_stock_keras(), json.loads(done.stdout)
    script.assert_as_in_keras(stock, keras.saving.load_model(work / "out.keras"), result["history"])
    assert result["stopped_early"] and "Epoch 2: " in done.stderr
    assert sorted(os.listdir(work)) == ["best.weights.h5", "logs", "out.keras", "own.csv", "train.py"]
    assert sorted(os.listdir(work / "logs")) == ["history.csv", "train", "validation"]
    assert len((work / "own.csv").read_text().splitlines()) == 1 + len(stock.history.epoch)
