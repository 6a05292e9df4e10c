import pytest

from tests.api import samples
from tests.postgres import DATABASES, empty_database
from whale.store import database


@pytest.fixture(autouse=True, params=DATABASES)
def database_url(request, tmp_path, monkeypatch):
    """Every test runs on an empty database of each kind."""
    samples.plan()  # made once, and stored elsewhere
    with empty_database(request.param) as url:
        monkeypatch.setenv("WHALE_HOME", str(tmp_path))
        monkeypatch.setenv("WHALE_DATABASE_URL", url or "")
        yield database.database_url()
