"""The list of commands. Each is thin: it calls one function of `whale.service` and shows its result."""

from __future__ import annotations

from typing import Annotated

import typer

import whale
from whale.cli import cluster, deletion, inference, jobs, planning, training
from whale.cli.calibrate import calibrate
from whale.cli.compare import compare
from whale.cli.doctor import doctor
from whale.cli.export import export
from whale.cli.recipe import recipe
from whale.cli.serve import serve

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"whale-planner {whale.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Plan and run hybrid-parallel training for an unchanged Keras model."""


app.command(epilog="Example: whale profile bert-large --seq-len 384")(planning.profile)
app.command(epilog="Example: whale plan resnet50-100k --cluster 64xV100-16GB --batch-size 2048")(planning.plan)
app.command(epilog="Example: whale estimate gpt2 --cluster 8xA100-40GB --batch-size 64 --strategy dp=4,tp=2")(
    planning.estimate
)
app.command(epilog="Example: whale run digits.py:model --data digits.py:data --cluster local:4 --strategy dp=2,tp=2")(
    training.run
)
app.command(epilog="Example: whale verify digits.py:model --data digits.py:data --cluster local:2 --strategy tp=2")(
    training.verify
)
app.command(epilog="Example: whale evaluate digits.py:model --data digits.py:data --weights digits.keras")(
    inference.evaluate
)
app.command(epilog="Example: whale predict digits.py:model --data digits.py:data -o predictions.npy")(inference.predict)
app.command(epilog="Example: whale export digits.py:model --checkpoint-dir checkpoints --save digits.keras")(export)
app.command(epilog="Example: whale compare plan.json 3f9c0a1b2d4e5f60")(compare)
app.command(epilog="Example: whale recipe plan.json --slurm -o train.sbatch")(recipe)
app.command(epilog="Example: whale calibrate -o machine.yaml")(calibrate)
app.command(epilog="Example: whale serve --port 8000")(serve)
app.command(epilog="Example: whale submit digits.py:model --data digits.py:data --cluster local:2")(training.submit)
app.command(epilog="Example: whale doctor --json")(doctor)
app.add_typer(jobs.app, name="jobs")
app.add_typer(deletion.plans, name="plans")
app.add_typer(deletion.profiles, name="profiles")
app.add_typer(cluster.app, name="cluster")
