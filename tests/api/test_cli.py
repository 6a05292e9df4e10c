"""`whale serve`, and the planning commands with WHALE_SERVER set."""

import json
import socket
import stat

import psutil
import pytest
from typer.testing import CliRunner

from tests.api import samples
from tests.api.samples import SCRIPT, Script
from tests.api.server import Server
from whale.cli import app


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


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("jobs list", {"WHALE_TOKEN": "wrong"}, "refused the token"),
        ("jobs list", {"WHALE_TOKEN": ""}, "There is no token"),
        ("jobs list", {"WHALE_TOKEN": "two words"}, "one word"),
        ("jobs list", {"WHALE_SERVER": "ftp://127.0.0.1"}, "Set it to an address"),
        ("jobs status nothing", {}, "There is no job"),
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
