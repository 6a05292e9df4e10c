"""`whale cluster import`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from whale.cli import options
from whale.cli.console import reporting_errors, to_text
from whale.errors import InputError
from whale.inputs.files import write_text

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _cluster() -> None:
    """Describe a cluster."""


@app.command("import", epilog="Example: whale cluster import smi.txt topo.txt hostfile all_reduce.log -o lab.yaml")
def import_(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            show_default=False,
            help="Output of nvidia-smi (the table, --query-gpu, -L, -q, topo -m), of sinfo or scontrol show node; "
            "gres.conf, hostfiles and logs of nccl-tests, in any order. - is standard input.",
        ),
    ],
    device: Annotated[str | None, typer.Option(help="The GPU, such as A100-80GB, where no file names it.")] = None,
    nodes: Annotated[int | None, typer.Option(help="The number of equal nodes, in place of a hostfile.")] = None,
    network: Annotated[str | None, typer.Option(help="Each node's total rate, such as '100 Gbit/s'.")] = None,
    price_per_hour: Annotated[float | None, typer.Option(help="The price of each node.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write the cluster to this YAML or JSON file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a cluster file from nvidia-smi, Slurm, hostfiles and nccl-tests' logs, with each figure's source."""
    from whale.inputs.importer.evidence import read_files
    from whale.service.machine.cluster_import import import_cluster

    with reporting_errors(as_json):
        if output and os.path.realpath(output) in map(os.path.realpath, files):
            raise InputError(f"-o {output} would overwrite a file that is being read. Choose another name.")
        texts = read_files(files)
        imported = import_cluster(texts, device=device, nodes=nodes, network=network, price_per_hour=price_per_hour)
        if output:
            is_json = output.suffix.lower() == ".json"
            write_text(output, to_text(imported.content()) + "\n" if is_json else imported.to_yaml())
    print(to_text(imported.to_dict()) if as_json else imported.to_yaml().rstrip("\n"))
    if imported.request and not as_json:
        typer.echo(imported.request, err=True)
