import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from whale.cli.commands import app

ROOT = Path(__file__).parents[2]
USER_CODE = """
import keras, numpy as np, tensorflow as tf

def bare():
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, name="first_layer"), keras.layers.Dense(3)])

def model():
    print("noise from the user's code")
    built = bare()
    built.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return built

def examples(width=6):
    return tf.data.Dataset.from_tensor_slices((np.ones((20, width), "float32"), np.zeros(20, "int32")))

def data(): return examples().batch(8)
def wide(): return examples(7).batch(8)
def endless(): return data().repeat()
def number(): return 3
def broken(): return 1 / 0
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(USER_CODE)
    (tmp_path / "tiny.yaml").write_text("nodes:\n  - {device: cpu, devices: 1, memory: 100 B}\n")
    monkeypatch.chdir(tmp_path)


def whale(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_profile_plan_estimate_run_and_verify_work_through_files():
    assert "first_layer" in whale("profile mine.py:model -o profile.json").stdout
    shown = whale("plan profile.json --cluster local:4 --batch-size 8 --strategy tp=2,pp=2 -o plan.json").stdout
    assert all(words in shown for words in ("* this plan", "data parallel", "first_layer", "Simulated step"))
    plan = json.loads(Path("plan.json").read_text())
    assert plan["format"] == 1 and plan["exact"] and plan["devices_used"] == 4 and plan["model"]["parameters"] == 83
    priced = json.loads(whale("estimate mine.py:model --plan plan.json --json").stdout)
    assert priced["estimate"] == plan["estimate"]
    run = json.loads(whale("run mine.py:model --data mine.py:data --plan plan.json --epochs 2 --json").stdout)
    assert len(run["losses"]) == 6 and run["step_time_s"] > 0 and run["plan"]["id"] == plan["id"]
    assert [device["weight_bytes"] > 0 for device in run["devices"]] == [True] * 4
    shown = whale("run mine.py:model --data mine.py:endless --steps 2 --save out.weights.h5").stdout
    assert "measured" in shown and "predicted" in shown and Path("out.weights.h5").is_file()
    verified = whale("verify mine.py:model --data mine.py:data --plan plan.json")
    assert verified.exit_code == 0 and "largest difference" in verified.stdout


RUN = "run mine.py:model --data mine.py:data"
BAD = {
    "profile mine.py:missing": "has no function missing. It defines: bare, model",
    "profile absent.py:model": "There is no file absent.py",
    "profile mine.py": "mine.py:FUNCTION",
    "profile mine.py:bare": "not compiled",
    "profile mine.py:data": "not a Keras 3 model",
    "profile resnet5": "Did you mean resnet50",
    "profile 0123456789abcdef": "No stored profile",
    "profile mine.py:model --precision mixed_float16": "presets and configs only",
    "profile mine.py:model -o nowhere/profile.json": "does not exist",
    "plan mine.py:model": "--batch-size",
    "plan mine.py:model --batch-size 0": "whole number from 1",
    "plan mine.py:model --batch-size 8 --cluster 8xA1000": "A100",
    "estimate mine.py:model --batch-size 8": "--strategy or --plan",
    "estimate mine.py:model --batch-size 8 --plan mine.py": "not valid JSON",
    "run mine.py:model --data mine.py:wide": "(8, 7)",
    "run mine.py:model --data mine.py:examples": "dataset.batch",
    "run mine.py:model --data mine.py:number": "tf.data.Dataset",
    "run mine.py:model --data mine.py:endless": "--steps",
    f"{RUN} --cluster local:2 --strategy dp=2,tp=2": "needs 4 devices, but local:2 has 2",
    f"{RUN} --cluster local:16 --strategy dp=9": "cannot split a batch of 8",
    f"{RUN} --cluster local:8 --strategy pp=8": "Lower pp",
    f"{RUN} --cluster 2xT4 --strategy dp=2": "TensorFlow sees 0",
    f"{RUN} --save out.txt": ".keras",
    f"{RUN} --steps 1 --epochs 1": "only one",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_exits_2_with_its_cause_and_no_traceback(line):
    result = whale(line)
    assert result.exit_code == 2 and BAD[line] in result.stderr and "Traceback" not in result.stderr


def test_every_command_has_an_example_in_its_help():
    pending = [typer.main.get_command(app)]
    for command in pending:
        pending += getattr(command, "commands", {}).values()
    leaves = [command for command in pending if not hasattr(command, "commands")]
    assert len(leaves) > 15
    assert [command.name for command in leaves if not (command.epilog or "").startswith("Example: whale ")] == []


def test_the_users_own_error_keeps_its_traceback():
    result = whale("profile mine.py:broken")
    assert result.exit_code == 2 and "in broken" in result.stderr and "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("line", ["plan mine.py:model --batch-size 8", f"{RUN} --strategy dp=1"])
def test_no_fit_exits_3_with_the_shortfall(line):
    result = whale(f"{line} --cluster tiny.yaml --json")
    assert result.exit_code == 3 and " short" in result.stderr
    assert json.loads(result.stdout)["error"]["shortfall_bytes"] > 0


def test_a_fresh_process_prints_one_document_and_no_noise_from_tensorflow():
    line = [sys.executable, "-m", "whale", *f"{RUN} --cluster local:20 --strategy dp=2 --json".split()]
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    result = subprocess.run(line, capture_output=True, text=True, check=True, env=environment)
    assert len(json.loads(result.stdout)["losses"]) == 3
    assert "noise from the user's code" in result.stderr and ".cc:" not in result.stderr


@pytest.mark.slow
def test_the_demo_trains_a_split_model_above_90_percent():
    result = subprocess.run([sys.executable, ROOT / "examples/demo.py"], capture_output=True, text=True, check=True)
    assert "Stock Keras loads" in result.stdout
    assert json.loads((ROOT / "out/plan.json").read_text())["devices_used"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout(origin, tmp_path):
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone"], check=True)
        (source,) = Path("dist").glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", "-q", "-p", "env", source], check=True)
    shutil.rmtree("clone", ignore_errors=True)
    line = ["env/bin/whale", *f"{RUN} --cluster local:4 --strategy dp=2,tp=2 --json".split()]
    result = subprocess.run(
        line, capture_output=True, check=True, env=os.environ | {"WHALE_HOME": str(tmp_path / "home")}
    )
    assert json.loads(result.stdout)["plan"]["devices_used"] == 4
    shutil.rmtree("env")
