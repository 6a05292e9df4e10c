"""Time the search from stored profiles, each case in a process of its own.

python benchmarks/search.py [CASE...]      the table in docs/search.md
python benchmarks/search.py --commands     `whale plan` from start to end, with and without a stored profile
python benchmarks/search.py --scaling      ten times the blocks, and ten times the devices
python benchmarks/search.py --limits       `--time-limit 2` on very large inputs, and very many micro-batches

Each row has its target. A search also aims at a gap of 2% and 2 GB, and the rest of a command at 1 s.
With `--plans FOLDER` each plan is written there, without its ids and times, so that two versions can be compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from search_models import DEEPSEEK_V3, GPT_2_7B, LLAMA2_7B, LLAMA2_70B, LLAMA3_8B, LLAMA3_405B

MODELS = Path(__file__).with_name("search_models.py")
BFLOAT16, FLOAT16 = ["--precision", "mixed_bfloat16"], ["--precision", "mixed_float16"]
FLASH, MEGATRON = [*BFLOAT16, "--attention", "flash"], ["--runtime", "megatron-core"]
# The model, how to profile it, the cluster, the batch size, other flags, and the search's target in seconds.
CASES = {
    "llama3-8b": (LLAMA3_8B, ["--seq-len", 8192, *FLASH], "8xH100", 128, MEGATRON, 1),
    "bert-large": ("bert-large", ["--seq-len", 384], "64xV100-16GB", 512, [], 1),
    "resnet50-100k": ("resnet50-100k", [], "64xV100-16GB", 2048, [], 1),
    "llama3-405b": (LLAMA3_405B, ["--seq-len", 8192, *FLASH], "1024xH100", 2048, MEGATRON, 5),
    "llama3-405b-long": (LLAMA3_405B, ["--seq-len", 131072, *FLASH], "1024xH100", 128, MEGATRON, 5),
    "deepseek-v3": (DEEPSEEK_V3, ["--seq-len", 4096, *FLASH], "2048xH100", 8192, MEGATRON, 10),
    "llama2-7b": (LLAMA2_7B, ["--seq-len", 2048, *BFLOAT16], "8xA100-40GB", 64, [], 2),
    "gpt3-175b": ("gpt3-175b", BFLOAT16, "1024xA100-80GB", 1536, [], 5),
    "unet3d": (f"{MODELS}:unet3d", [], "16xV100-32GB", 16, [], 5),
    "t5-3b": (f"{MODELS}:t5_3b", [], "16xV100-32GB", 128, [], 5),
    "two-kinds": (GPT_2_7B, FLOAT16, "32xA100-40GB+96xV100-16GB", 2048, [], 5),
    "three-kinds": (GPT_2_7B, FLOAT16, "256xA100-40GB+256xV100-16GB+256xT4", 2048, [], 20),
}


def whale(folder, command, model, *flags, home=None):
    """Return a command's document, its seconds from start to end, and its peak memory in bytes."""
    if isinstance(model, dict):
        (folder / "config.json").write_text(json.dumps(model))
        model = folder / "config.json"
    line = [sys.executable, "-m", "whale", command, str(model), *map(str, flags), "--json"]
    with (folder / "output.json").open("w+") as output:
        started = time.monotonic()
        child = subprocess.Popen(line, stdout=output, env=os.environ | ({"WHALE_HOME": str(home)} if home else {}))
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(f"{' '.join(line)} failed")
        output.seek(0)
        return json.load(output), seconds, usage.ru_maxrss * 1024


def planned(folder, model, flags, cluster, batch_size, more=(), command="plan"):
    profile = whale(folder, "profile", model, *flags)[0]["id"] if flags is not None else model
    return whale(folder, command, profile, "--cluster", cluster, "--batch-size", batch_size, *more)


def comparable(plan):
    return plan | {"id": "", "model": plan["model"] | {"profile": ""}, "search": plan["search"] | {"seconds": 0}}


def cases(folder, names, known, plans):
    print("| Case | Search | Target | Gap | Command | Memory | Step | Plan |\n|" + " --- |" * 8)
    for name in names:
        model, flags, cluster, batch_size, more, target_s = CASES[name]
        plan, seconds, peak_bytes = planned(
            folder, *((known[name], None) if name in known else (model, flags)), cluster, batch_size, more
        )
        if plans:
            plans.mkdir(exist_ok=True)
            (plans / f"{name}.json").write_text(json.dumps(comparable(plan), indent=1))
        search = plan["search"]
        print(
            f"| {name} | {search['seconds']:.1f} s | {target_s} s | {search['gap']:.1%} | {seconds:.1f} s | "
            f"{peak_bytes / 1e9:.2f} GB | {plan['estimate']['step_time_s']:.3g} s | {plan['strategy']} |",
            flush=True,
        )


def commands(folder):
    flags = ["--seq-len", 4096, *BFLOAT16, "--cluster", "256xA100-80GB", "--batch-size", 1024]
    for state in ("never seen", "stored"):
        plan, seconds, _ = whale(folder, "plan", LLAMA2_70B, *flags, home=folder / "home")
        print(f"Llama-2-70B, {state}: {seconds:.1f} s, of which the search {plan['search']['seconds']:.1f} s")


def scaling(folder):
    for blocks, devices in ((12, 64), (120, 64), (12, 640)):
        plan = planned(folder, GPT_2_7B | {"n_layer": blocks}, BFLOAT16, f"{devices}xA100-80GB", 1280)[0]
        print(f"{blocks} blocks on {devices} GPUs: {plan['search']['seconds']:.1f} s, gap {plan['search']['gap']:.1%}")


def limits(folder):
    for blocks, devices in ((1000, 64), (32, 100_000)):
        model, cluster = GPT_2_7B | {"n_layer": blocks}, f"{devices}xH100"
        seconds = planned(folder, model, BFLOAT16, cluster, 65_536, ["--time-limit", 2])[1]
        print(f"{blocks:,} blocks on {devices:,} GPUs with --time-limit 2: {seconds:.1f} s (target 7 s)")
    strategy = ["--strategy", "pp=8,micro_batch_size=1"]
    plan, seconds, _ = planned(folder, GPT_2_7B, BFLOAT16, "8xH100", 65_536, strategy, "estimate")
    print(f"65,536 micro-batches: {seconds:.1f} s (target 3 s), {len(json.dumps(plan)) / 1e6:.2f} MB (target 2 MB)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--limits", action="store_true")
    parser.add_argument("--profile", action="append", default=[], metavar="CASE=PROFILE", help="skip its profiling")
    parser.add_argument("--plans", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.commands:
            commands(Path(name))
        elif arguments.limits:
            limits(Path(name))
        elif arguments.scaling:
            scaling(Path(name))
        else:
            known = dict(item.split("=") for item in arguments.profile)
            cases(Path(name), arguments.cases or CASES, known, arguments.plans)


if __name__ == "__main__":
    main()
