"""Profile each config in a folder, each in a new process, and compare its parameters with Transformers' count.

    python -m benchmarks.configs FOLDER

The counts need WHALE_STACKS_PYTHON, a Python with torch and transformers. It fails if one differs, or if a profile
takes over 30 s of CPU or 3 GB.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_S, MOST_BYTES = 30, 3e9


def counts_in_transformers(paths):
    if not (python := os.environ.get("WHALE_STACKS_PYTHON")):
        return [None] * len(paths)
    script = Path(__file__).parents[1] / "tests/transformers_side.py"
    return json.loads(subprocess.check_output([python, "-I", script, "count", *paths]))


def profile(path):
    """Return the parameters, the seconds on the clock and of CPU, and the peak bytes."""
    with tempfile.TemporaryDirectory() as home:
        code = "import sys, whale; print(whale.profile(sys.argv[1]).parameters)"
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", code, path], stdout=subprocess.PIPE, env=os.environ | {"WHALE_HOME": home}
        ) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
    return int(output), time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main():
    paths = sorted(Path(sys.argv[1]).glob("*.json"))
    passed = bool(paths)
    print("| Config | Parameters | In Transformers | Time | CPU | Memory |\n| --- | --: | --: | --: | --: | --: |")
    for path, expected in zip(paths, counts_in_transformers(paths), strict=True):
        parameters, wall_s, cpu_s, peak_bytes = profile(path)
        theirs = "not counted" if expected is None else f"{expected:,}"
        print(
            f"| {path.stem} | {parameters:,} | {theirs} | {wall_s:.1f} s | {cpu_s:.1f} s | {peak_bytes / 1e9:.2f} GB |"
        )
        passed &= expected in (None, parameters) and cpu_s < MOST_S and peak_bytes < MOST_BYTES
    sys.exit(not passed)


if __name__ == "__main__":
    main()
