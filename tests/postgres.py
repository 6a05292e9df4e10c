"""Empty databases of both kinds. `make test-postgres` starts the PostgreSQL server that WHALE_TEST_POSTGRES names."""

import os
import secrets
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

DATABASES = ("sqlite", "postgresql")


def administer(statement):
    """Run one statement on the server, outside the tests' databases."""
    server = os.environ.get("WHALE_TEST_POSTGRES")
    if not server:
        reason = "needs PostgreSQL: run `make test-postgres`, or set WHALE_TEST_POSTGRES to a server's URL"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql(statement)


@contextmanager
def empty_database(kind):
    """Yield a WHALE_DATABASE_URL, or None for the SQLite file in WHALE_HOME."""
    if kind == "sqlite":
        yield None
        return
    name = f"whale_{secrets.token_hex(6)}"
    administer(f"CREATE DATABASE {name}")
    try:
        yield sa.make_url(os.environ["WHALE_TEST_POSTGRES"]).set(database=name).render_as_string(hide_password=False)
    finally:
        administer(f"DROP DATABASE {name} WITH (FORCE)")
