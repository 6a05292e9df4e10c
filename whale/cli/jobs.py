"""`whale jobs`, and what `whale submit` does once its job is queued."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from whale.cli import job_views, options
from whale.cli.console import reporting_errors, show, to_text
from whale.cli.deletion import delete_stored
from whale.errors import InputError

if TYPE_CHECKING:
    from whale.remote.client import Client, Document

app = typer.Typer(no_args_is_help=True, help="Follow, cancel, retry and delete the service's jobs, and fetch models.")

JobId = Annotated[str, typer.Argument(metavar="ID", show_default=False, help="As `whale jobs list` shows it.")]


def connect() -> Client:
    from whale.remote.client import Client

    return Client()


def leave_running(job: Document, save: Path | None, log_dir: Path | None, as_json: bool) -> None:
    if save:
        print(f"When it has ended, run: whale jobs download {job['id']} -o {save}", file=sys.stderr)
    if log_dir:
        print(f"For its logs, run: whale jobs download {job['id']} --logs -o {log_dir}", file=sys.stderr)
    _show(job, as_json)


def see_through(client: Client, job: Document, destination: Path | None, log_dir: Path | None, as_json: bool) -> None:
    """Stream a new job's log, fetch its model and its folder of logs, and exit with its result."""
    print(f"Job {job['id']} is {job['status']} on {client.url}.", file=sys.stderr)
    with reporting_errors(as_json):
        job = _follow(client, job["id"], sys.stderr if as_json else sys.stdout)
        if destination and job["status"] == "succeeded":
            print(f"Saved to {_download(client, job, destination)}.", file=sys.stderr)
        if log_dir and job.get("has_log_dir"):
            print(f"The logs are in {client.download_log_dir(job['id'], log_dir)}.", file=sys.stderr)
    if as_json or job["status"] == "succeeded":
        _show(job, as_json)
    _exit_as(job)


def _follow(client: Client, job_id: str, output: TextIO) -> Document:
    drawn = ""
    try:
        for text, open_line in client.logs(job_id, follow=True):
            erase = "\r\x1b[K" if drawn else ""
            drawn = open_line[: shutil.get_terminal_size().columns - 1] if output.isatty() else ""
            print(erase, text, drawn, sep="", end="", file=output, flush=True)
    except KeyboardInterrupt:
        print(f"\nThe job carries on. To stop it, run: whale jobs cancel {job_id}", file=sys.stderr)
        raise typer.Exit(130) from None
    return client.job(job_id)


def _exit_as(job: Document) -> None:
    if job["status"] != "succeeded":
        print(f"Error: {job['error'] or 'The job was cancelled.'}", file=sys.stderr)
        for line in job_views.ways_on(job):
            print(line, file=sys.stderr)
    raise typer.Exit(job["exit_status"])


def _show(job: Document, as_json: bool) -> None:
    show(as_json, lambda: job, lambda: job_views.job(job))


def _download(client: Client, job: Document, output: Path | None) -> Path:
    if not job["model_file"]:
        way_out = " Add --checkpoint to fetch its last checkpoint." if job.get("checkpoint_step") else ""
        raise InputError(f"Job {job['id']} has no trained model: its status is {job['status']}.{way_out}")
    suffix = ".weights.h5" if job["model_file"].endswith(".h5") else Path(job["model_file"]).suffix
    path = (output or Path()).expanduser()
    path = path / f"{Path(job['id']).name}{suffix}" if path.is_dir() else path
    if not path.name.endswith(suffix):
        raise InputError(f"The job kept a {suffix} file. Run: whale jobs download {job['id']} -o NAME{suffix}")
    client.download(job["id"], path)
    return path


@app.command("list", epilog="Example: whale jobs list --status running")
def list_jobs(
    status: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    limit: Annotated[int, typer.Option(help="Show so many.")] = 50,
    as_json: options.Json = False,
) -> None:
    """Show the newest jobs."""
    with reporting_errors(as_json):
        page = connect().get("/v1/jobs", status=status, limit=limit)
    show(as_json, lambda: page, lambda: job_views.jobs(page))


@app.command(epilog="Example: whale jobs status 3f9c2a7b1d4e8f60")
def status(job_id: JobId, as_json: options.Json = False) -> None:
    """Show a job's progress, and its measured step time beside the predicted one."""
    with reporting_errors(as_json):
        job = connect().job(job_id)
    _show(job, as_json)


@app.command(epilog="Example: whale jobs logs 3f9c2a7b1d4e8f60 --follow")
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on to the end, and exit with the result.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print what a job has printed."""
    with reporting_errors(as_json):
        client = connect()
        if follow and not as_json:
            _exit_as(_follow(client, job_id, sys.stdout))
        parts = list(client.logs(job_id, follow))
        text = "".join(part.text for part in parts) + parts[-1].open_line
        print(to_text({"id": job_id, "text": text}) + "\n" if as_json else text, end="")
        if follow:
            _exit_as(client.job(job_id))


@app.command(epilog="Example: whale jobs cancel 3f9c2a7b1d4e8f60")
def cancel(job_id: JobId, as_json: options.Json = False) -> None:
    """Stop a job, or take it out of the queue."""
    with reporting_errors(as_json):
        job = connect().cancel(job_id)
    _show(job, as_json)


@app.command(epilog="Example: whale jobs retry 3f9c2a7b1d4e8f60")
def retry(job_id: JobId, as_json: options.Json = False) -> None:
    """Queue a failed or cancelled job again. It goes on from its last checkpoint, if it has one."""
    with reporting_errors(as_json):
        job = connect().retry(job_id)
    _show(job, as_json)
    print(f"To follow it: whale jobs logs {job['id']} --follow", file=sys.stderr)


@app.command(epilog="Example: whale jobs delete 3f9c2a7b1d4e8f60")
def delete(job_id: JobId, as_json: options.Json = False) -> None:
    """Remove a job that has ended, with its folder, model, checkpoints and log."""
    delete_stored("job", job_id, as_json)


@app.command(epilog="Example: whale jobs download 3f9c2a7b1d4e8f60 -o trained.keras")
def download(
    job_id: JobId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file or folder; ID.keras by default.")
    ] = None,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Fetch its last checkpoint into a folder, ID-checkpoints by default.")
    ] = False,
    logs: Annotated[
        bool, typer.Option("--logs", help="Fetch its logs and the files that it wrote, into ID-logs by default.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Fetch a job's trained model, its last checkpoint, or its logs for TensorBoard."""
    with reporting_errors(as_json):
        if checkpoint and logs:
            raise InputError("Pass only one of --checkpoint and --logs.")
        client = connect()
        job = client.job(job_id)
        if checkpoint:
            folder = output or Path(f"{Path(job['id']).name}-checkpoints")
            path = client.download_checkpoint(job["id"], folder.expanduser())
        elif logs:
            path = client.download_log_dir(job["id"], (output or Path(f"{Path(job['id']).name}-logs")).expanduser())
        else:
            path = _download(client, job, output)
    print(to_text({"id": job_id, "path": str(path)}) if as_json else f"Saved to {path}.")
