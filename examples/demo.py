"""Profile, plan and train the digits model on four devices, then score the saved file in stock Keras."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = ["examples/digits.py:model", "--data", "examples/digits.py:data"]
CLUSTER = ["--cluster", "examples/small-devices.yaml"]
PLAN, DATA_PARALLEL, TRAINED = "out/plan.json", "out/data-parallel.json", "out/digits.keras"


def whale(*arguments: str) -> None:
    print(f"\n$ whale {' '.join(arguments)}\n", flush=True)
    if status := subprocess.run([sys.executable, "-m", "whale", *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def held_out_accuracy() -> float:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import digits
    import keras

    _, images, _, labels = digits.split()
    return keras.saving.load_model(ROOT / TRAINED).evaluate(images, labels, verbose=0, return_dict=True)["accuracy"]


def main() -> None:
    (ROOT / "out").mkdir(exist_ok=True)
    whale("profile", *MODEL)
    whale("estimate", *MODEL, *CLUSTER, "--strategy", "dp=4", "-o", DATA_PARALLEL)
    whale("plan", *MODEL, *CLUSTER, "-o", PLAN)
    whale("run", *MODEL, "--plan", PLAN, "--epochs", "5", "--seed", "0", "--save", TRAINED)
    accuracy = held_out_accuracy()
    print(f"\nStock Keras loads {TRAINED} and scores {accuracy:.1%} on the held-out digits.")
    if accuracy <= 0.9:
        sys.exit("That is too low: it should be above 90%.")
    ids = ",".join(json.loads((ROOT / name).read_text())["id"] for name in (DATA_PARALLEL, PLAN))
    print(
        "\nTo see these plans in the dashboard, run\n\n    .venv/bin/whale serve\n\n"
        f"Sign in with the link that it prints, then open http://127.0.0.1:8000/#/compare?plans={ids}"
    )


if __name__ == "__main__":
    main()
