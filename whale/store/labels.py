"""The names that people give to plans and profiles. They are no part of a document, which never changes."""

from __future__ import annotations

import sqlalchemy as sa

from whale.store.database import transaction
from whale.store.listings import Row, fetch
from whale.store.tables import plans, profiles

_SEARCHED = ("id", "model", "cluster", "strategy", "precision", "runtime", "attention", "label")


def label_plan(plan_id: str, label: str | None) -> None:
    with transaction() as connection:
        connection.execute(plans.update().where(plans.c.id == plan_id).values(label=label))
        _index_again(connection, plans.c.id == plan_id)


def label_profile(profile_id: str, label: str | None) -> None:
    with transaction() as connection:
        connection.execute(profiles.update().where(profiles.c.id == profile_id).values(label=label))
        _index_again(connection, plans.c.profile == profile_id)


def words_of(connection: sa.Connection, plan: Row) -> str:
    """What a search finds in a row of `plans`."""
    model_label = connection.scalar(sa.select(profiles.c.label).where(profiles.c.id == plan["profile"]))
    words = " ".join(text.lower()[:200] for text in (*map(plan.get, _SEARCHED), model_label) if text)
    return words.encode()[:2600].decode(errors="ignore")  # PostgreSQL limits an index's entries


def _index_again(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    for plan in fetch(connection, sa.select(plans).where(which)):
        connection.execute(plans.update().where(plans.c.id == plan["id"]).values(words=words_of(connection, plan)))
