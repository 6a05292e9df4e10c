"""`whale serve`, and the planning commands with WHALE_SERVER set."""

import json
import platform
import socket
import stat
from dataclasses import replace

import psutil
import pytest
import typer
from typer.testing import CliRunner

import whale
from tests.api import samples
from tests.api.samples import SCRIPT, Script
from tests.api.server import Server
from whale.cli import app
from whale.inputs.clusters import load_cluster
from whale.service.machine.calibration import machine
from whale.store import measurements


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("service")
    with Server(home, env=Script(home).env) as started:
        yield started


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    """Run a command in this process, as a user whose WHALE_HOME is not the service's."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "profile.json").write_text(json.dumps(samples.profile().to_dict()))
    usual = {"WHALE_HOME": str(tmp_path / "home"), "WHALE_SERVER": server.url, "WHALE_TOKEN": server.token}

    def run(line, **env):
        return CliRunner().invoke(app, line.split(), env=usual | Script(tmp_path).env | env, catch_exceptions=False)

    return run


def flags_of(name):
    parameters = typer.main.get_command(app).commands[name].params
    return {flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")}


def test_the_first_start_needs_no_set_up(server):
    assert stat.S_IMODE((server.home / "token").stat().st_mode) == 0o600 and len(server.token) >= 32
    listening = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert server.whale("jobs", "list").returncode == 0  # it finds the token by itself


def test_a_port_in_use_is_explained(server):
    done = server.whale("serve", "--port", server.port)
    assert done.returncode == 2 and "--port" in done.stderr and "Traceback" not in done.stderr


def test_code_is_profiled_here_and_planned_there(server, command, tmp_path):
    (tmp_path / "pair.yaml").write_text("nodes:\n- {device: T4, devices: 2}\n")
    line = "plan train.py:model --data train.py:data --cluster pair.yaml --json -o plan.json"
    there = json.loads(command(line).stdout)
    assert server.get(f"/v1/plans/{there['id']}") == there and Script(server.home).loads() == []
    here = json.loads(command(line, WHALE_SERVER="").stdout)
    assert (here["id"], here["estimate"]) == (there["id"], there["estimate"])
    for plan in ("plan.json", there["id"]):
        again = command(f"estimate {there['model']['profile']} --plan {plan} --json", WHALE_HOME=str(tmp_path / "new"))
        assert json.loads(again.stdout)["estimate"] == there["estimate"]


def test_plans_made_locally_in_the_same_home_are_served(server, command):
    line = "estimate profile.json --cluster 2xL4 --batch-size 4 --strategy tp=2 --json"
    plan = json.loads(command(line, WHALE_SERVER="", WHALE_HOME=str(server.home)).stdout)
    assert [summary["id"] for summary in server.get("/v1/plans", q="2xL4")["items"]] == [plan["id"]]


def test_exit_statuses_are_those_of_local_planning(command, tmp_path):
    (tmp_path / "tiny.yaml").write_text("nodes:\n- {device: T4, devices: 1, memory: 1 MiB}\n")
    no_fit = command("plan profile.json --cluster tiny.yaml --batch-size 4 --json")
    assert no_fit.exit_code == 3 and json.loads(no_fit.stdout)["error"]["shortfall_bytes"] > 0
    assert command("estimate profile.json --cluster 2xT4 --batch-size 4 --strategy dp=4").exit_code == 2


def test_submitting_again_with_a_key_gives_the_same_job(server, command, tmp_path):
    line = "submit train.py:model --data train.py:data --no-wait --key nightly --json"
    first = json.loads(command(line).stdout)
    (tmp_path / "train.py").touch()
    assert json.loads(command(line).stdout)["id"] == first["id"]
    assert json.loads(command(f"jobs cancel {first['id']} --json").stdout)["status"] == "cancelled"
    assert command(f"jobs delete {first['id']}").exit_code == 0
    assert json.loads(command(line).stdout)["id"] != first["id"]  # its key is free again
    server.cancel_jobs()


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("jobs list", {"WHALE_TOKEN": "wrong"}, "refused the token"),
        ("jobs list", {"WHALE_TOKEN": ""}, "There is no token"),
        ("jobs list", {"WHALE_TOKEN": "two words"}, "one word"),
        ("jobs list", {"WHALE_SERVER": "ftp://127.0.0.1"}, "Set it to an address"),
        ("jobs status nothing", {}, "There is no job"),
        ("jobs retry nothing", {}, "There is no job"),
        ("jobs delete a/cancel", {}, "is not a job's id"),
        ("submit absent.py:model --data train.py:data", {}, "There is no file"),
        ("submit train.py:model --data ignored.py:data", {}, "Add !ignored.py"),
        (f"submit {__file__}:model --data train.py:data", {}, "outside the folder"),
        ("submit profile.json --data train.py:data", {}, "no weights"),
        ("submit train.py:model --data train.py:data --save out.txt", {}, "Cannot save"),
        ("submit train.py:model --data train.py:data --cluster 8xH100", {}, "can give a job 0"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value.replace(__file__, "outside.py"),
)
def test_mistakes_are_explained(command, tmp_path, line, env, words):
    (tmp_path / "ignored.py").touch()
    (tmp_path / ".whaleignore").write_text("ignored.py\n")
    done = command(line, **env)
    assert done.exit_code == 2 and words in done.stderr


def test_a_service_that_is_not_there_is_explained(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = command("jobs list", WHALE_SERVER=f"127.0.0.1:{closed.getsockname()[1]}")
    assert done.exit_code == 1 and "Start `whale serve`" in done.stderr


PLANNING_LINES = [
    "plan config.json --cluster priced.yaml --batch-size 4 --seq-len 8 --precision mixed_float16 --attention flash "
    "--runtime stack.yaml --strategy pp=1 --local-batch-norm --time-limit 500 --minimize cost --steps 10 --budget 5 "
    "--deadline 1h --frontier --output plan.json",
    "estimate config.json --plan plan.json",
    "estimate config.json --plan plan.json --batch-size 6 --cluster 2xL4 --attention standard --runtime xla",
    "estimate profile.json --cluster 2xT4 --batch-size 4 --strategy dp=2 --local-batch-norm --output other.json",
    "estimate profile.json --plan other.json --steps 100 --mtbf 50000h --checkpoint-time 60s --restart-time 5min",
    "plan config.json --cluster 2xT4 --batch-size 4 --seq-len 8 --strategy pp=1 --lora 2 --tokens 1M --mtbf 50000h "
    "--checkpoint-time 60s --restart-time 5min --memory-margin 5%",
    "estimate config.json --cluster 2xT4 --batch-size 4 --seq-len 8 --strategy dp=2 --lora 2 --tokens 1M",
    "estimate config.json --plan other.json --seq-len 8 --precision mixed_float16",
]


def test_no_option_is_lost_on_the_way_to_the_service(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(samples.CONFIG))
    (tmp_path / "priced.yaml").write_text("nodes:\n- {device: T4, devices: 1, count: 2, price_per_hour: 1}\n")
    (tmp_path / "stack.yaml").write_text("base: xla\nname: ours\n")
    for line in PLANNING_LINES:
        there, here = (json.loads(command(f"{line} --json", **env).stdout) for env in ({}, {"WHALE_SERVER": ""}))
        assert "error" not in here
        assert whale.Plan.from_dict(there) == whale.Plan.from_dict(here), line
    for name in ("plan", "estimate"):
        tried = {word for line in PLANNING_LINES if line.startswith(name) for word in line.split()}
        assert flags_of(name) - tried == {"--data", "--json"}


def test_submit_has_the_options_of_run():
    assert flags_of("run") - flags_of("submit") == {"--checkpoint-dir", "--ray", "--trace"}


def test_local_is_priced_with_what_was_measured_here_and_not_there(server, command, tmp_path, monkeypatch):
    def calibrate(home, flops_per_s):
        monkeypatch.setenv("WHALE_HOME", str(home))
        (node,) = load_cluster("local:2").groups
        device = replace(node.device, float32_flops_per_s=flops_per_s)
        measurements.save_calibration(machine(), replace(node, device=device))

    calibrate(server.home, 9e9)
    monkeypatch.setattr(platform, "node", lambda: "laptop")
    calibrate(tmp_path / "home", 1e6)
    line = "estimate profile.json --cluster local:2 --batch-size 4 --strategy dp=2 --json"
    there, here = (json.loads(command(line, **env).stdout) for env in ({}, {"WHALE_SERVER": ""}))
    assert there["cluster"]["groups"][0]["device"]["float32_flops_per_s"] == 1e6
    assert (there["estimate"], there["cluster"]["name"]) == (here["estimate"], "laptop's local:2")


@pytest.mark.parametrize("is_remote", [True, False])
def test_plans_and_profiles_are_deleted_where_they_were_stored(server, command, is_remote):
    env = {} if is_remote else {"WHALE_SERVER": ""}
    line = "estimate profile.json --cluster 2xA10 --batch-size 4 --strategy dp=2 --json"
    plan_id = json.loads(command(line, **env).stdout)["id"]
    assert json.loads(command(f"plans delete {plan_id} --json", **env).stdout) == {"id": plan_id, "deleted": True}
    for kind in ("plan", "profile"):
        again = command(f"{kind}s delete {plan_id}", **env)
        assert again.exit_code == 2 and f"There is no {kind}" in again.stderr
    assert json.loads(command(line, **env).stdout)["id"] == plan_id  # and an equal request stores it again
    assert command(f"plans delete {plan_id}", **env).exit_code == 0
