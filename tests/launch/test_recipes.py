"""The command that starts a plan."""

import json
import os
import subprocess

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from typer.main import get_command
from typer.testing import CliRunner

import whale
from tests.launch.logs import flags_of, log_of
from tests.tiny_configs import TINY
from whale.api import errors
from whale.api.routes import planning
from whale.cli.commands import app
from whale.inputs.logs import read_log
from whale.service.launch.calibration import request_for
from whale.service.plans import estimate_plan

ODD = "my data; $(touch gotcha) 'x' \"y\" `touch gotcha` * \\"
# Their blocks are not Megatron's, or their tiny configs have a setting without a flag.
REFUSED = (
    "bert",
    "roberta",
    "gemma2",
    "gemma3_text",
    "olmo2",
    "gpt_neox",
    "mixtral/gelu",
    "llama4_text",
    "phi3/longrope",
    *("llama/llama3", "llama/yarn", "qwen2/yarn", "deepseek_v2", "deepseek_v3", "gpt_oss"),
)
SP = "sequence_parallel=true"


def read_back(plan):
    return estimate_plan(request_for(read_log(log_of(plan, whale.recipe(plan)), "log"), plan.cluster))


@pytest.mark.parametrize(
    ("runtime", "strategy", "expected"),
    [
        (
            "megatron-core",
            f"dp=2,tp=2,cp=2,pp=2,micro_batch_size=2,zero=1,{SP},tp_overlap=true,layers=5:3,recompute=full,recompute_blocks=2",
            "tensor-model-parallel-size=2 context-parallel-size=2 micro-batch-size=2 global-batch-size=32 num-layers=8 "
            "decoder-first-pipeline-num-layers=5 decoder-last-pipeline-num-layers=3 recompute-method=block "
            "recompute-num-layers=2 num-query-groups=4 ffn-hidden-size=5632 tp-comm-overlap=True vocab-size=32000",
        ),
        (
            "megatron-core",
            "dp=8,interleave=2,layers=2:3:3:0,micro_batch_size=1,zero=1,shard_group=4",
            "pipeline-model-parallel-layout=Et*2|t*3|t*3|L num-distributed-optimizer-instances=2",
        ),
        (
            "torchtitan",
            f"dp=8,tp=2,{SP},zero=3,shard_group=4,micro_batch_size=2,recompute=full",
            "parallelism.data_parallel_replicate_degree=2 parallelism.data_parallel_shard_degree=4 "
            "training.local_batch_size=2 activation_checkpoint.mode=full model.flavor=whale",
        ),
        (
            "torchtitan",
            "dp=4,cp=2,zero=2,micro_batch_size=2,interleave=2,layers=2:3:2:1",
            "parallelism.pipeline_parallel_schedule=Interleaved1F1B training.local_batch_size=8 "
            "parallelism.pipeline_parallel_microbatch_size=2 parallelism.fsdp_reshard_after_forward=never",
        ),
    ],
)
def test_the_flags_say_the_plan_and_read_back_to_its_estimate(priced, runtime, strategy, expected):
    plan = priced(strategy, runtime)
    recipe = whale.recipe(plan)
    flags = {flag: str(value) for flag, value in flags_of(recipe.argv).items()}
    assert flags.items() >= dict(pair.split("=") for pair in expected.split()).items()
    assert (recipe.runtime, recipe.nodes, recipe.devices_per_node) == (runtime, 2, 8)
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in recipe.env) == ("tp_overlap" in strategy)
    assert read_back(plan).estimate == plan.estimate == priced(plan.strategy, runtime).estimate


@pytest.mark.parametrize(
    ("runtime", "strategy", "message"),
    [
        ("megatron-core", "pp=2,micro_batch_size=1,schedule=gpipe", "schedule=1f1b"),
        ("megatron-core", "dp=3", "batch"),
        ("torchtitan", "dp=4,zero=1", "zero"),
        ("fsdp", "dp=4", "--runtime torchtitan"),
    ],
)
def test_what_a_stack_cannot_run_is_refused_by_name(priced, runtime, strategy, message):
    plan = priced(strategy, runtime)
    assert bool(plan.outside) == (runtime != "fsdp")
    with pytest.raises(whale.InputError, match=message):
        whale.recipe(plan)


def run_script(text, folder, **environment):
    """Run it with stand-ins that print their arguments, and return those of each task."""
    tools = {
        "scontrol": "printf 'a\\nb\\n'",
        "srun": '[ "$1" = --kill-on-bad-exit ] && shift; for n in 0 1; do SLURM_PROCID=$n "$@"; done',
        "torchrun": 'printf "%s\\n" "$@"; echo',
        "whale": 'printf "%s\\n" "${TF_CONFIG:-}" "$@"; echo',
    }
    for name, body in tools.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    environment |= {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", "-c", text, "job", "--more"], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0 and not (folder / "gotcha").exists(), done.stderr
    return [task.split("\n") for task in done.stdout.decode().split("\n\n")[:-1]]


@pytest.mark.parametrize("runtime", ["megatron-core", "torchtitan"])
def test_the_scripts_pass_users_text_on_as_it_is(priced, tmp_path, runtime):
    plan = priced("dp=16", runtime, tokens="1B", mtbf="100h", checkpoint_time="10s")
    recipe = whale.recipe(plan, data=ODD, tokenizer=ODD, checkpoint_dir=ODD, name=ODD)
    argv = [*recipe.argv]
    assert argv.count(ODD) >= 3 and {str(plan.totals.steps), str(plan.totals.checkpoints.interval_steps)} <= set(argv)
    [command] = run_script(recipe.command, tmp_path, NODE_RANK="1", MASTER_ADDR="a")
    first, _ = run_script(recipe.slurm, tmp_path)
    assert command[-len(argv) :] == argv and first[-len(argv) - 1 :] == [*argv, "--more"] and "a:29500" in first
    assert "#SBATCH --job-name=my_data_touch_gotcha_x_y_touch_gotcha_\n#SBATCH --nodes=2\n" in recipe.slurm
    assert all((tmp_path / name).read_text() == text for name, text in recipe.files.items())
    for text in ("--load", "a\n#SBATCH --uid=0"):
        with pytest.raises(whale.InputError, match="--data must be one line"):
            whale.recipe(plan, data=text)


def test_our_own_runtime_gets_a_whale_run_command_for_each_host(priced, tmp_path):
    plan = priced("dp=16", "xla", steps=7)
    recipe = whale.recipe(plan, data=ODD, checkpoint_dir="saved")
    for index, (hosts, _, *argv, _) in enumerate(run_script(recipe.slurm, tmp_path, MODEL="a b.json")):
        assert json.loads(hosts) == {
            "cluster": {"worker": ["a:2222", "b:2222"]},
            "task": {"type": "worker", "index": index},
        }
        given = get_command(app).commands["run"].make_context("run", argv).params
        assert (given["model"], given["data"], given["plan"], given["steps"]) == ("a b.json", ODD, plan.id, 7)
    assert index == 1


def test_the_command_prices_an_edited_plan_again(priced, tmp_path):
    document = priced("dp=8,micro_batch_size=2", steps=77).to_dict()
    (tmp_path / "plan.json").write_text(json.dumps(document | {"zero": 1}))
    printed = json.loads(CliRunner().invoke(app, ["recipe", str(tmp_path / "plan.json"), "--json"]).stdout)
    assert printed["version"] == "0.16.1" and {"--use-distributed-optimizer", "77"} <= set(printed["argv"])
    (tmp_path / "plan.json").write_text(json.dumps(document | {"micro_batch_samples": 24}))
    assert CliRunner().invoke(app, ["recipe", str(tmp_path / "plan.json")]).exit_code == 2


def test_torchtitan_compiles_nothing_under_zero_bubble(priced):
    strategy = "dp=8,pp=2,zero=3,micro_batch_size=1,interleave=2,schedule="
    plain, deferring = (whale.recipe(priced(strategy + name, "torchtitan")) for name in ("1f1b", "zero_bubble"))
    assert "--compile.enable" in plain.argv and "--compile.enable" not in deferring.argv
    assert "InterleavedZeroBubble" in deferring.argv and any("nothing is compiled" in note for note in deferring.notes)
    with pytest.raises(whale.InputError, match="no recompute"):
        whale.recipe(priced(strategy + "zero_bubble,recompute=selective", "torchtitan"))


def test_the_route_gives_the_same_recipe(priced):
    service = FastAPI()
    service.include_router(planning.router)
    errors.install(service)
    client, plan = TestClient(service), priced("dp=8")
    answer = client.get(f"/v1/plans/{plan.id}/recipe", params={"data": ODD})
    assert answer.json() == whale.recipe(plan, data=ODD).to_dict()
    refused = client.get(f"/v1/plans/{priced('dp=3').id}/recipe")
    assert refused.status_code == 422 and "does not divide the batch" in refused.json()["error"]["message"]
    assert client.get(f"/v1/plans/{'0' * 16}/recipe").status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in TINY if name != "vit"])
def test_each_family_reads_back_with_its_parameters_or_is_refused(family):
    plan = whale.estimate(TINY[family], "1xH100", batch_size=2, seq_len=8, strategy="dp=1", runtime="megatron-core")
    if family in REFUSED:
        with pytest.raises(whale.InputError, match=r"no flags for|train decoders"):
            whale.recipe(plan)
    else:
        assert read_back(plan).model.parameters == pytest.approx(plan.model.parameters, rel=0.01)
