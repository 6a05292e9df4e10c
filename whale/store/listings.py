"""Pages of summaries. Rows are plain dictionaries, with times in UTC."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from whale.store import tables
from whale.store.database import transaction

Row = dict[str, Any]


class Window(NamedTuple):
    limit: int
    offset: int


class Listing(NamedTuple):
    items: list[Row]
    total: int


def fetch(connection: sa.Connection, query: sa.Select[Any]) -> list[Row]:
    result = connection.execute(query)
    names = list(result.keys())
    rows = [dict(zip(names, values, strict=True)) for values in result.all()]
    for name in (name for name in names if name.endswith("_at")):
        for row in rows:
            row[name] = row[name] and _in_utc(row[name])
    return rows


def _in_utc(time: datetime) -> datetime:
    """SQLite drops the zone of what we store, and PostgreSQL answers in its own."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def columns_except(table: sa.Table, *names: str) -> list[sa.Column[Any]]:
    return [column for column in table.c if column.name not in names]


def page(
    columns: Sequence[Any], conditions: Iterable[sa.ColumnElement[bool]], order: Iterable[Any], window: Window
) -> Listing:
    table, where = columns[0].table, list(conditions)
    query = sa.select(*columns).where(*where).order_by(*order).limit(window.limit).offset(window.offset)
    with transaction() as connection:
        rows = fetch(connection, query)
        if len(rows) < window.limit and (rows or not window.offset):
            return Listing(rows, window.offset + len(rows))  # the last page tells the total, which saves a scan
        count = sa.select(sa.func.count()).select_from(table).where(*where)
        return Listing(rows, connection.execute(count).scalar_one())


def newest_first(table: sa.Table) -> tuple[Any, ...]:
    return table.c.created_at.desc(), table.c.id.desc()


def _having_words(text: sa.ColumnElement[str], search: str) -> list[sa.ColumnElement[bool]]:
    return [text.contains(word, autoescape=True) for word in search.lower().split()]


_MODEL_LABEL = sa.select(tables.profiles.c.label).where(tables.profiles.c.id == tables.plans.c.profile)
_PLAN = [
    *columns_except(tables.plans, "words", "candidates"),
    _MODEL_LABEL.scalar_subquery().label("model_label"),
    (tables.plans.c.candidates > 0).label("searched"),
]
_PROFILE = columns_except(tables.profiles, "document", "config")


def plans(search: str, window: Window) -> Listing:
    return page(_PLAN, _having_words(tables.plans.c.words, search), newest_first(tables.plans), window)


def plan(plan_id: str) -> Row | None:
    return _first(sa.select(*_PLAN).where(tables.plans.c.id == plan_id))


def profiles(search: str, window: Window) -> Listing:
    table = tables.profiles
    label, precision = (sa.func.coalesce(column, "") for column in (table.c.label, table.c.precision))
    text = table.c.id + " " + table.c.name + " " + label + " " + precision
    # Lowered by the database on both sides, since SQLite lowers only ASCII.
    words = [text.icontains(word, autoescape=True) for word in search.split()]
    return page(_PROFILE, words, newest_first(table), window)


def profile(profile_id: str) -> Row | None:
    return _first(sa.select(*_PROFILE).where(tables.profiles.c.id == profile_id))


def _first(query: sa.Select[Any]) -> Row | None:
    with transaction() as connection:
        return next(iter(fetch(connection, query)), None)


def ops(profile_id: str, sort: str, window: Window) -> Listing:
    """Largest first by the column `sort`, or in the graph's order by `position`."""
    table = tables.ops
    order = [table.c.position] if sort == "position" else [table.c[sort].desc(), table.c.position]
    return page(columns_except(table, "profile_id", "document"), [table.c.profile_id == profile_id], order, window)


def layers(profile_id: str, sort: str, window: Window) -> Listing:
    """The ops' totals for each layer, sorted as `ops` are."""
    table = tables.ops
    totals = (sa.func.sum(table.c[name]).label(name) for name in ("flops", "backward_flops", "bytes", "parameters"))
    first = sa.func.min(table.c.position).label("position")
    query = sa.select(table.c.layer, first, sa.func.count().label("ops"), *totals)
    found = query.where(table.c.profile_id == profile_id).group_by(table.c.layer).subquery()
    order = [found.c.position] if sort == "position" else [found.c[sort].desc(), found.c.position]
    return page(list(found.c), [], order, window)
