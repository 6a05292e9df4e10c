import pytest


@pytest.fixture(autouse=True, scope="session")
def whale_home(tmp_path_factory):
    """Keep the tests away from the user's own database, and start TensorFlow with CPU devices to spare."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHALE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("WHALE_DATABASE_URL", raising=False)
        yield


def pytest_configure():
    import whale

    whale.use_cpu_devices(16)
