"""Open the database, and bring its schema up to date."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from whale.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_MIGRATIONS = Path(__file__).parents[1] / "migrations" / "versions"
_MIGRATION_LOCK = 0x5768616C65  # any number that all Whale processes agree on
_CONNECTIONS = 12  # kept open once they have been needed
_UNUSED_SHARE = 0.25  # of SQLite's file, above which it is rewritten


class StoreError(InputError):
    """The database cannot be reached or used."""


def home() -> Path:
    return Path(os.environ.get("WHALE_HOME") or "~/.whale").expanduser().absolute()


def database_url() -> str:
    if url := os.environ.get("WHALE_DATABASE_URL"):
        # Hosting providers write this scheme, which SQLAlchemy does not know.
        return re.sub(r"^postgres://", "postgresql://", url)
    try:
        home().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {home()}: {error.strerror}. Set WHALE_HOME to a folder of yours.") from None
    return _sqlite_url(home())


def _sqlite_url(folder: Path) -> str:
    return sa.URL.create("sqlite", database=str(folder / "whale.db")).render_as_string()


@contextmanager
def transaction(other_home: Path | None = None) -> Iterator[sa.Connection]:
    """On our database, or on the SQLite file of another WHALE_HOME."""
    try:
        with _engine(_sqlite_url(other_home) if other_home else database_url()).begin() as connection:
            yield connection
    except sa.exc.IntegrityError:
        raise
    except (sa.exc.SQLAlchemyError, ImportError) as error:
        has_url = os.environ.get("WHALE_DATABASE_URL") and not other_home
        where = "WHALE_DATABASE_URL" if has_url else str((other_home or home()) / "whale.db")
        cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
        raise StoreError(
            f"Cannot use the database at {where}: {cause}. Check it, or choose another with WHALE_HOME or "
            "WHALE_DATABASE_URL; PostgreSQL needs whale-planner[postgres]."
        ) from None


def share_between_processes() -> None:
    """Let SQLite's readers go on during a write. Only the service asks, since this mode fails on network disks."""
    with transaction() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")


def check() -> None:
    with transaction() as connection:
        connection.execute(sa.select(1))


def release_space() -> None:
    """Shrink SQLite's file once much of it is unused. PostgreSQL vacuums by itself."""
    # Shrinking needs some room itself. If it fails, later rows still reuse the space.
    with suppress(StoreError), transaction() as connection:
        if connection.dialect.name == "sqlite":
            unused = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            if unused > _UNUSED_SHARE * connection.exec_driver_sql("PRAGMA page_count").scalar_one():
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


@cache
def _engine(url: str) -> sa.Engine:
    if url.startswith("sqlite"):
        engine = sa.create_engine(url, connect_args={"timeout": 60}, pool_size=_CONNECTIONS)
        sa.event.listen(engine, "connect", _enforce_foreign_keys)
    else:
        # The ping replaces connections that a restart of the database has broken.
        engine = sa.create_engine(url, connect_args={"connect_timeout": 10}, pool_size=_CONNECTIONS, pool_pre_ping=True)
    if not _is_current(engine):  # the usual case takes no lock, and spares a command the import of Alembic
        _migrate(engine)
    return engine


def _enforce_foreign_keys(connection: Any, _record: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")


def _is_current(engine: sa.Engine) -> bool:
    """Each migration's file starts with the number of its revision."""
    newest = max(path.name.partition("_")[0] for path in _MIGRATIONS.glob("[0-9]*.py"))
    with engine.connect() as connection:
        has_version = sa.inspect(connection).has_table("alembic_version")
        return has_version and connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == newest


def _migrate(engine: sa.Engine) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", "whale:migrations")
    with engine.begin() as connection:
        # Processes that start together take turns, so only one of them changes the schema.
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif engine.dialect.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise InputError(f"A newer Whale has written this database ({error}). Upgrade whale-planner.") from None
