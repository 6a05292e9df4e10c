"""The `whale` command."""

from whale.cli.commands import app


def main() -> None:
    app(prog_name="whale")
