"""Open the database, and bring its schema up to date."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from whale.errors import InputError

_MIGRATION_LOCK = 0x5768616C65  # any number that all Whale processes agree on


def home() -> Path:
    return Path(os.environ.get("WHALE_HOME") or "~/.whale").expanduser().absolute()


def database_url() -> str:
    if url := os.environ.get("WHALE_DATABASE_URL"):
        return url
    try:
        home().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {home()}: {error.strerror}. Set WHALE_HOME to a folder of yours.") from None
    return sa.URL.create("sqlite", database=str(home() / "whale.db")).render_as_string()


@contextmanager
def transaction() -> Iterator[sa.Connection]:
    try:
        with _engine(database_url()).begin() as connection:
            yield connection
    except sa.exc.IntegrityError:
        raise
    except (sa.exc.SQLAlchemyError, ImportError) as error:
        where = "WHALE_DATABASE_URL" if os.environ.get("WHALE_DATABASE_URL") else str(home() / "whale.db")
        cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
        raise InputError(
            f"Cannot use the database at {where}: {cause}. Check it, or choose another with WHALE_HOME or "
            "WHALE_DATABASE_URL; PostgreSQL needs whale-planner[postgres]."
        ) from None


@cache
def _engine(url: str) -> sa.Engine:
    is_sqlite = url.startswith("sqlite")
    engine = sa.create_engine(url, connect_args={"timeout": 60} if is_sqlite else {})
    if is_sqlite:
        sa.event.listen(engine, "connect", _enforce_foreign_keys)
    _migrate(engine)
    return engine


def _enforce_foreign_keys(connection: Any, _record: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")


def _migrate(engine: sa.Engine) -> None:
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
