"""`whale recipe`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from whale.cli import options
from whale.cli.console import to_text, working
from whale.inputs.files import write_text


def recipe(
    plan: Annotated[str, typer.Argument(metavar="PLAN", show_default=False, help="A plan's file or id.")],
    model: Annotated[
        str | None, typer.Option(help="For Whale's own runtimes: the MODEL that `whale run` takes.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The training data, in the form that the stack takes.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="For the other stacks: a Hugging Face tokenizer.")] = None,
    checkpoint_dir: Annotated[str | None, typer.Option(help="Where to write checkpoints, and resume from.")] = None,
    name: Annotated[str | None, typer.Option(help="The name of the Slurm job; by default the model's.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Give a script for sbatch, and not the command.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write what is printed to this file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write the command that starts a plan on its stack: Megatron-LM, torchtitan or `whale run`."""
    fields = options.request_fields(locals(), "plan", "slurm", "output")
    with working(as_json):
        from whale.service.launch.job import Places
        from whale.service.launch.recipes import recipe_of

        found = recipe_of(options.planner().fetched(plan) if options.has_server() else plan, Places(**fields))
        text = f"# For {found.stack} {found.version}.\n{found.command}"
        text = to_text(found.to_dict()) + "\n" if as_json else found.slurm if slurm else text
        if output:
            write_text(output, text)
    print(text, end="")
    for note in () if as_json else found.notes:
        typer.echo(f"Note: {note}", err=True)
