"""Planning requests and their answers. A process shows that it still works on a request by touching its row."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from whale.store.database import transaction, upsert
from whale.store.tables import requests

_UNFINISHED = requests.c.status.in_(("queued", "running"))


class State(NamedTuple):
    status: str
    progress: str
    http_status: int | None = None
    answer: str | None = None


def find(request_id: str) -> State | None:
    query = sa.select(*(requests.c[name] for name in State._fields)).where(requests.c.id == request_id)
    with transaction() as connection:
        row = connection.execute(query).first()
    return None if row is None else State(*row)


def enqueue(request_id: str, task: str, progress: str) -> None:
    """A request that failed before is tried again. One that has been answered stays so."""
    row = {**State("queued", progress)._asdict(), "task": task, "seen_at": datetime.now(UTC)}
    with transaction() as connection:
        insert = upsert(connection, requests).values(id=request_id, **row)
        unanswered = requests.c.status != "answered"
        connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=row, where=unanswered))


def record(request_id: str, state: State) -> None:
    """Store a sign of life, or the answer."""
    row = {**state._asdict(), "seen_at": datetime.now(UTC), **({} if state.answer is None else {"task": None})}
    with transaction() as connection:
        connection.execute(requests.update().where(requests.c.id == request_id, _UNFINISHED).values(row))


def adopt(silent_s: float) -> tuple[str, str] | None:
    """Take over a request whose process has gone silent, and return its id and task."""
    now = datetime.now(UTC)
    abandoned = _UNFINISHED & (requests.c.seen_at < now - timedelta(seconds=silent_s))
    with transaction() as connection:
        oldest = connection.scalar(sa.select(requests.c.id).where(abandoned).order_by(requests.c.seen_at).limit(1))
        if oldest is None:
            return None
        take = requests.update().where(requests.c.id == oldest, abandoned).values(seen_at=now, status="queued")
        task = connection.scalar(take.returning(requests.c.task))
    return None if task is None else (oldest, task)


def forget(older_than: timedelta) -> None:
    """Drop old answers. Their plans and profiles stay."""
    old = requests.c.seen_at < datetime.now(UTC) - older_than
    with transaction() as connection:
        connection.execute(requests.delete().where(requests.c.status.in_(("answered", "failed")), old))
