"""Jobs, and what they report. A change of status names the status that it leaves, so one process makes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from whale.store.database import transaction, upsert
from whale.store.listings import Listing, Row, Window, columns_except, fetch, newest_first, page
from whale.store.tables import JobStatus, job_attempts, job_epochs, job_logs, job_steps, jobs

UNFINISHED = ("queued", "running")
RETRIABLE: tuple[JobStatus, ...] = ("failed", "cancelled")


class Tail(NamedTuple):
    """Part of a job's logs or steps."""

    rows: list[Row]
    next: int
    done: bool


def create(**given: Any) -> bool:
    """Queue a job. False if another job has its key."""
    blank = {"status": "queued", "slots": [], "cancel_requested": False, "steps_done": 0, "devices": []}
    with transaction() as connection:
        insert = upsert(connection, jobs).values(created_at=datetime.now(UTC), **blank, **given)
        return bool(connection.scalar(insert.on_conflict_do_nothing(index_elements=["key"]).returning(jobs.c.id)))


def find(job_id: str) -> Row | None:
    return _one(jobs.c.id == job_id)


def find_by_key(key: str) -> Row | None:
    return _one(jobs.c.key == key)


def _one(condition: sa.ColumnElement[bool]) -> Row | None:
    with transaction() as connection:
        return next(iter(_with_attempts(connection, fetch(connection, sa.select(jobs).where(condition)))), None)


def _with_attempts(connection: sa.Connection, found: list[Row]) -> list[Row]:
    """Add each job's attempts, their number, and the time for which they have run."""
    by_job: dict[str, list[Row]] = {job["id"]: [] for job in found}
    query = sa.select(job_attempts).where(job_attempts.c.job_id.in_(by_job)).order_by(job_attempts.c.number)
    now = datetime.now(UTC)
    for attempt in fetch(connection, query):
        attempt["run_time_s"] = max(0.0, ((attempt["finished_at"] or now) - attempt["started_at"]).total_seconds())
        by_job[attempt.pop("job_id")].append(attempt)
    for job in found:
        attempts = by_job[job["id"]]
        run_time_s = sum(attempt["run_time_s"] for attempt in attempts) if attempts else None
        job.update(attempts=attempts, attempt_count=len(attempts), run_time_s=run_time_s)
    return found


def listing(status: JobStatus | None, window: Window) -> Listing:
    conditions = [jobs.c.status == status] if status else []
    found = page(columns_except(jobs, "request", "devices", "open_line"), conditions, newest_first(jobs), window)
    with transaction() as connection:
        return found._replace(items=_with_attempts(connection, found.items))


def unfinished(site: str) -> list[Row]:
    """Oldest first."""
    query = sa.select(*(jobs.c[name] for name in ("id", "status", "device_kind", "device_count", "slots")))
    query = query.where(jobs.c.status.in_(UNFINISHED), jobs.c.site == site).order_by(jobs.c.created_at, jobs.c.id)
    with transaction() as connection:
        return fetch(connection, query)


def count_by_status() -> dict[str, int]:
    with transaction() as connection:
        return dict(connection.execute(sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)).all())


def _change(connection: sa.Connection, job_id: str, was: JobStatus, **values: Any) -> bool:
    return (
        connection.execute(jobs.update().where(jobs.c.id == job_id, jobs.c.status == was).values(values)).rowcount > 0
    )


def claim(job_id: str, slots: Sequence[int], from_step: int = 0) -> bool:
    """True for the one caller that may start the job, which then has a new attempt."""
    now = datetime.now(UTC)
    first_start = sa.func.coalesce(jobs.c.started_at, sa.literal(now, jobs.c.started_at.type))
    values = {"status": "running", "slots": list(slots), "started_at": first_start, "progress": "Starting"}
    with transaction() as connection:
        if not _change(connection, job_id, "queued", **values):
            return False
        _go_back(connection, job_id, from_step)
        earlier = connection.execute(sa.select(sa.func.count()).where(job_attempts.c.job_id == job_id)).scalar_one()
        attempt = {"number": earlier + 1, "started_at": now, "status": "running", "from_step": from_step}
        connection.execute(job_attempts.insert().values(job_id=job_id, **attempt))
    return True


def finish(
    job_id: str, status: JobStatus, exit_status: int, error: str | None = None, ran_until: datetime | None = None
) -> bool:
    """`ran_until` is for a job that is found dead only later."""
    with transaction() as connection:
        if is_ours := _change(connection, job_id, "running", **_ended(status, exit_status), error=error):
            _end_attempt(connection, job_id, status, error, ran_until)
        return is_ours


def requeue(job_id: str, progress: str, cause: str, ran_until: datetime | None = None) -> bool:
    waiting = jobs.update().where(jobs.c.id == job_id, jobs.c.status == "running", ~jobs.c.cancel_requested)
    with transaction() as connection:
        if is_ours := connection.execute(waiting.values(status="queued", slots=[], progress=progress)).rowcount > 0:
            _end_attempt(connection, job_id, "interrupted", cause, ran_until)
        return is_ours


def _end_attempt(
    connection: sa.Connection, job_id: str, status: str, cause: str | None, ran_until: datetime | None
) -> None:
    running = job_attempts.update().where(job_attempts.c.job_id == job_id, job_attempts.c.status == "running")
    steps_done = sa.select(jobs.c.steps_done).where(jobs.c.id == job_id).scalar_subquery()
    ended_at = sa.literal(ran_until or datetime.now(UTC), job_attempts.c.finished_at.type)
    finished_at = sa.case((job_attempts.c.started_at > ended_at, job_attempts.c.started_at), else_=ended_at)
    connection.execute(running.values(status=status, cause=cause, to_step=steps_done, finished_at=finished_at))


def retry(job_id: str, from_step: int, progress: str) -> bool:
    """Queue a failed or cancelled job again."""
    values = {
        **dict.fromkeys(("finished_at", "error", "exit_status")),
        **{"status": "queued", "slots": [], "cancel_requested": False, "progress": progress},
    }
    with transaction() as connection:
        if not any(_change(connection, job_id, status, **values) for status in RETRIABLE):
            return False
        _go_back(connection, job_id, from_step)
    return True


def _go_back(connection: sa.Connection, job_id: str, step: int) -> None:
    """Forget the steps and epochs after this step, which are trained again."""
    loss = sa.select(job_steps.c.loss).where(job_steps.c.job_id == job_id, job_steps.c.step == step).scalar_subquery()
    connection.execute(jobs.update().where(jobs.c.id == job_id).values(steps_done=step, loss=loss))
    for table in (job_steps, job_epochs):
        connection.execute(table.delete().where(table.c.job_id == job_id, table.c.step > step))


def log_sizes(job_id: str) -> dict[int, int]:
    """The characters in each row of the log, by position and in order."""
    query = sa.select(job_logs.c.position, sa.func.length(job_logs.c.text)).where(job_logs.c.job_id == job_id)
    with transaction() as connection:
        return dict(connection.execute(query.order_by(job_logs.c.position)).all())


def open_line(job_id: str) -> str:
    """The log's last line, while the job may still draw over it."""
    with transaction() as connection:
        return connection.scalar(sa.select(jobs.c.open_line).where(jobs.c.id == job_id)) or ""


def write_log(job_id: str, texts: Mapping[int, str], dropped: range = range(0), open_line: str = "") -> None:
    """Drop the rows at some positions, and then add those that are not there yet."""
    with transaction() as connection:
        connection.execute(jobs.update().where(jobs.c.id == job_id).values(open_line=open_line or None))
        if dropped:
            between = job_logs.c.position.between(dropped[0], dropped[-1])
            connection.execute(job_logs.delete().where(job_logs.c.job_id == job_id, between))
        if rows := [{"job_id": job_id, "position": position, "text": text} for position, text in texts.items()]:
            connection.execute(upsert(connection, job_logs).on_conflict_do_nothing(), rows)


def cancel(job_id: str) -> None:
    """End a queued job, or ask a running one's supervisor to end it."""
    with transaction() as connection:
        if not _change(connection, job_id, "queued", **_ended("cancelled", 1), cancel_requested=True):
            _change(connection, job_id, "running", cancel_requested=True)


def _ended(status: JobStatus, exit_status: int) -> Row:
    return {"status": status, "exit_status": exit_status, "finished_at": datetime.now(UTC), "progress": ""}


def record(job_id: str, fields: Row, steps: Sequence[Row], epochs: Sequence[Row] = ()) -> bool:
    """Store what a running job has reported, and say whether it may go on. Repeating a call does no harm."""
    with transaction() as connection:
        for counter, rows in ((job_steps.c.step, steps), (job_epochs.c.epoch, epochs)):
            if rows:  # a job that has resumed trains some again
                table, again = counter.table, counter >= min(row[counter.name] for row in rows)
                connection.execute(table.delete().where(table.c.job_id == job_id, again))
                insert = upsert(connection, table).on_conflict_do_nothing()
                connection.execute(insert, [{"job_id": job_id, **row} for row in rows])
        if fields:
            _change(connection, job_id, "running", **fields)
        wanted = sa.select(jobs.c.id).where(jobs.c.id == job_id, jobs.c.status == "running", ~jobs.c.cancel_requested)
        return connection.scalar(wanted) is not None


def epochs(job_id: str, limit: int) -> list[Row]:
    """The last so many, in order."""
    query = sa.select(*columns_except(job_epochs, "job_id")).where(job_epochs.c.job_id == job_id)
    with transaction() as connection:
        return fetch(connection, query.order_by(job_epochs.c.epoch.desc()).limit(limit))[::-1]


def logs(job_id: str, after: int, limit: int) -> Tail | None:
    return _tail(job_logs.c.position, job_id, after, limit)


def steps(job_id: str, after: int, limit: int) -> Tail | None:
    return _tail(job_steps.c.step, job_id, after, limit)


def _tail(counter: sa.Column[int], job_id: str, after: int, limit: int) -> Tail | None:
    table = counter.table
    query = sa.select(*columns_except(table, "job_id")).where(table.c.job_id == job_id, counter > after)
    with transaction() as connection:
        # The status is read first: once a job has ended, all its rows are there.
        status = connection.scalar(sa.select(jobs.c.status).where(jobs.c.id == job_id))
        rows = fetch(connection, query.order_by(counter).limit(limit))
    if status is None:
        return None
    return Tail(rows, rows[-1][counter.name] if rows else after, status not in UNFINISHED and len(rows) < limit)
