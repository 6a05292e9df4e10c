"""Time `whale plan` from stored profiles, each case in a process of its own.

python benchmarks/search.py [CASE...]      the table in docs/search.md
python benchmarks/search.py --limits       `--time-limit 2` on very large inputs, and very many micro-batches
python benchmarks/search.py --commands     `whale plan` from start to end, with and without a stored profile
python benchmarks/search.py --scaling      ten times the blocks, and ten times the devices

Each row names the targets that it misses: its search's time, 1 s for the rest of the command, a gap of 2%, and 2 GB.
With `--home FOLDER` the profiles are stored there, so that a second run traces nothing. Empty it when the profiler
changes. With `--plans FOLDER` each plan is written there, without its ids and times, to compare two versions.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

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
    "two-kinds": (GPT_2_7B, FLOAT16, "32xA100-40GB+96xV100-16GB", 2048, [], 5),
    "three-kinds": (GPT_2_7B, FLOAT16, "256xA100-40GB+256xV100-16GB+256xT4", 2048, [], 20),
}
# These run only when they are named.
MORE_CASES = {
    "llama2-7b": (LLAMA2_7B, ["--seq-len", 2048, *BFLOAT16], "8xA100-40GB", 64, [], 2),
    "gpt3-175b": ("gpt3-175b", BFLOAT16, "1024xA100-80GB", 1536, [], 5),
    "unet3d": (f"{MODELS}:unet3d", [], "16xV100-32GB", 16, [], 5),
    "t5-3b": (f"{MODELS}:t5_3b", [], "16xV100-32GB", 128, [], 5),
}
_ID = re.compile(r'"id": "(\w+)"')


class Ran(NamedTuple):
    document: dict
    seconds: float
    processor_s: float  # less than `seconds` if other work shares the cores
    peak_bytes: int


def whale(home, command, model, *flags):
    home.mkdir(parents=True, exist_ok=True)
    if isinstance(model, dict):
        (home / "config.json").write_text(json.dumps(model))
        model = home / "config.json"
    line = [sys.executable, "-m", "whale", command, str(model), *map(str, flags), "--json"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, names = time.monotonic(), {"WHALE_HOME": str(home), "WHALE_DATABASE_URL": "", "WHALE_SERVER": ""}
        child = subprocess.Popen(line, stdout=output, stderr=errors, env=os.environ | names)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        output.seek(0), errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(line)} failed:\n{errors.read()}")
        # A profile's document is large, and a child counts the memory of the parent that it was copied from.
        document = json.load(output) if command != "profile" else {"id": _ID.search(output.read(999))[1]}
        return Ran(document, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def stored_profile(home, model, flags):
    index, key = home / "profiles.json", json.dumps([model, flags])
    ids = json.loads(index.read_text()) if index.exists() else {}
    if key not in ids:
        ids[key] = whale(home, "profile", model, *flags).document["id"]
        index.write_text(json.dumps(ids))
    return ids[key]


def planned(home, model, flags, cluster, batch_size, more=(), command="plan"):
    kernels = flags[flags.index("--attention") :] if "--attention" in flags else []  # the stored profile has none
    profile = stored_profile(home, model, flags)
    return whale(home, command, profile, "--cluster", cluster, "--batch-size", batch_size, *kernels, *more)


def missed(**pairs):
    """Each is a figure with its target."""
    return ", ".join(name for name, (figure, target) in pairs.items() if figure > target) or "none"


def comparable(plan):
    return plan | {"id": "", "model": plan["model"] | {"profile": ""}, "search": plan["search"] | {"seconds": 0}}


def cases(home, names, plans):
    print("| Case | Search | Target | Rest | Processor | Gap | Memory | Missed | Step | Plan |\n|" + " --- |" * 10)
    for name in names:
        *request, target_s = (CASES | MORE_CASES)[name]
        plan, seconds, processor_s, peak_bytes = planned(home, *request)
        if plans:
            plans.mkdir(exist_ok=True)
            (plans / f"{name}.json").write_text(json.dumps(comparable(plan), indent=1))
        search_s, gap = plan["search"]["seconds"], plan["search"]["gap"]
        rest_s = seconds - search_s
        misses = missed(search=(search_s, target_s), rest=(rest_s, 1), gap=(gap, 0.02), memory=(peak_bytes, 2e9))
        print(
            f"| {name} | {search_s:.1f} s | {target_s} s | {rest_s:.1f} s | {processor_s:.1f} s | {gap:.1%} | "
            f"{peak_bytes / 1e9:.2f} GB | {misses} | {plan['estimate']['step_time_s']:.4g} s | {plan['strategy']} |",
            flush=True,
        )


def commands():
    flags = ["--seq-len", 4096, *BFLOAT16, "--cluster", "256xA100-80GB", "--batch-size", 1024]
    with tempfile.TemporaryDirectory() as home:
        for state in ("never seen", "stored"):
            plan, seconds, *_ = whale(Path(home), "plan", LLAMA2_70B, *flags)
            print(f"Llama-2-70B, {state}: {seconds:.1f} s, of which the search {plan['search']['seconds']:.1f} s")


def scaling(home):
    for blocks, devices in ((12, 64), (120, 64), (12, 640)):
        plan = planned(home, GPT_2_7B | {"n_layer": blocks}, BFLOAT16, f"{devices}xA100-80GB", 1280).document
        print(f"{blocks} blocks on {devices} GPUs: {plan['search']['seconds']:.1f} s, gap {plan['search']['gap']:.1%}")


def limits(home):
    print("| Case | Command | Target | Processor | Gap | Memory | Missed | Step | Plan |\n|" + " --- |" * 9)
    hurried, strategy = (["--time-limit", 2], "plan", 7), (["--strategy", "pp=8,micro_batch_size=1"], "estimate", 3)
    for blocks, devices, (flags, command, target_s) in ((1000, 64, hurried), (32, 100_000, hurried), (32, 8, strategy)):
        model = GPT_2_7B | {"n_layer": blocks}
        plan, seconds, processor_s, peak_bytes = planned(
            home, model, BFLOAT16, f"{devices}xH100", 65_536, flags, command
        )
        name, size, gap = f"{blocks:,} blocks on {devices:,} GPUs", len(json.dumps(plan)), plan["search"]["gap"]
        gap_text = "" if gap is None else f"{gap:.1%}"
        figures = {"time": (seconds, target_s), "memory": (peak_bytes, 2e9)}
        if command == "estimate":
            name, figures["size"] = f"65,536 micro-batches, in a plan of {size / 1e6:.2f} MB", (size, 2e6)
        print(
            f"| {name} | {seconds:.1f} s | {target_s} s | {processor_s:.1f} s | {gap_text} | "
            f"{peak_bytes / 1e9:.2f} GB | {missed(**figures)} | {plan['estimate']['step_time_s']:.4g} s | "
            f"{plan['strategy']} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | MORE_CASES))
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--limits", action="store_true")
    parser.add_argument("--home", type=Path, metavar="FOLDER")
    parser.add_argument("--plans", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = (arguments.home or Path(temporary)).absolute()
        if arguments.commands:
            commands()
        elif arguments.limits:
            limits(home)
        elif arguments.scaling:
            scaling(home)
        else:
            cases(home, arguments.cases or CASES, arguments.plans)


if __name__ == "__main__":
    main()
