"""The command that compares plans."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from whale.cli import options, views
from whale.cli.console import show, working

if TYPE_CHECKING:
    from whale.planner.report.comparison import Comparison, Verdict


def compare(
    plans: Annotated[list[str], typer.Argument(metavar="PLAN...", help="Two or more plans' files or ids.")],
    as_json: options.Json = False,
) -> None:
    """Rank plans, and say why each loses to the winner."""
    with working(as_json):
        found = options.planner().compare_plans(plans)
    show(as_json, found.to_dict, lambda: _view(found))


def _view(found: Comparison) -> RenderableType:
    def name(verdict: Verdict) -> str:
        return f"{'* ' if verdict.plan.name == found.winner else ''}{verdict.letter} {verdict.plan.name}"

    rows = (views.candidate(name(verdict), verdict.plan) for verdict in found.ranking)
    lines: list[RenderableType] = [views.table("Predicted step", views.CANDIDATE_HEADERS, rows), _figures(found)]
    lines.append(Text(found.summary, "bold"))
    for verdict in (verdict for verdict in found.ranking if verdict.reasons):
        fate = (
            f"takes {verdict.slowdown:.3g} times as long as the winner" if verdict.plan.estimate.fits else "cannot run"
        )
        lines.append(Text(f"Plan {verdict.letter} ({verdict.plan.strategy}) {fate}.", "bold"))
        lines += [Text(f"  {reason}") for reason in verdict.reasons]
    return Group(*lines, *(Text(f"Note: {note}", "yellow") for note in found.notes))


def _figures(found: Comparison) -> RenderableType:
    """The predictions that differ, which come before the settings."""
    letters = sorted(
        (verdict.letter for verdict in found.ranking), key=lambda letter: (letter.isdigit(), letter.zfill(9))
    )
    rows = (
        [row.name, *(f"{'* ' if at in row.best else ''}{text}" for at, text in enumerate(row.texts))]
        for row in takewhile(lambda row: row.values, found.rows)
        if len(set(row.texts)) > 1
    )
    return views.table("Differences, with * on the best", "|".join(["", *(f"{letter}>" for letter in letters)]), rows)
