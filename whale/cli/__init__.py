"""The `whale` command."""

import io
import sys

from whale.ir.garbage import without_collection

with without_collection():
    from whale.cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a command
    app(prog_name="whale")
