"""Run each tutorial's commands as they are written."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.hosts.jobs import free_addresses

ROOT = Path(__file__).parents[2]


def follow(name, folder):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorials" / name).read_text(), re.S))
    shutil.copytree(ROOT / "examples", folder / "examples")
    added = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "WHALE_HOME": str(folder / "home"),
        "PORT": free_addresses(1)[0].partition(":")[2],
        "no_proxy": "127.0.0.1",
    }
    with (folder / "said").open("w") as said:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=folder,
            env=os.environ | added,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
        try:
            status = shell.wait(900)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert status == 0, (folder / "said").read_text()
    return (folder / "said").read_text()


@pytest.mark.slow
def test_a_unet_that_does_not_fit(tmp_path):
    said = follow("unet.md", tmp_path)
    plan = json.loads((tmp_path / "unet-plan.json").read_text())
    fits = {found["name"]: found["estimate"]["fits"] for found in plan["baselines"]}
    assert plan["devices_used"] > 1 and not fits["one device"]
    assert float(re.search(r"Held-out accuracy: (\S+)", said)[1]) > 0.9


@pytest.mark.slow
def test_the_cheapest_plan_on_a_mixed_cluster(tmp_path):
    said = follow("mixed-cluster.md", tmp_path)
    cheapest, alone = (json.loads((tmp_path / name).read_text()) for name in ("cheapest.json", "a100.json"))
    assert len(cheapest["cluster"]["groups"]) == 3 and cheapest["estimate"]["step_time_s"] * 20_000 <= 24 * 3600
    costs = [plan["estimate"]["step_time_s"] * plan["price_per_hour"] for plan in (cheapest, alone)]
    assert costs[0] <= 1.02 * costs[1]
    assert f"compare?plans={alone['id']},{cheapest['id']}" in said


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_how_many_gpus(tmp_path):
    said = follow("how-many-gpus.md", tmp_path)
    assert json.loads((tmp_path / "llama-1.json").read_text())["error"]["code"] == "no_fit"
    assert json.loads((tmp_path / "llama-8.json").read_text())["model"]["parameters"] == 8_030_261_248
    assert re.search(r"8 x H100: [\d.]+ s a step", said)


def test_a_trillion_tokens(tmp_path):
    said = follow("a-trillion-tokens.md", tmp_path)
    plan, script = json.loads((tmp_path / "plan.json").read_text()), (tmp_path / "train.sbatch").read_text()
    totals = plan["totals"]
    assert plan["devices_used"] == 32 and totals["steps"] == 238_419 and 0.25 < plan["estimate"]["mfu"] < 0.7
    assert totals["cost"] == pytest.approx(totals["time_s"] / 3600 * 4 * 20) and f"{totals['cost']:,.0f}" in said
    assert "#SBATCH --nodes=4\n" in script and "--train-iters 238419 " in script
    assert f"--save-interval {totals['checkpoints']['interval_steps']} " in script
    subprocess.run(["bash", "-n", tmp_path / "train.sbatch"], check=True)
