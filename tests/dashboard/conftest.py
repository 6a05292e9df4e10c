"""Real Chromium against a real `whale serve`."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import whale
from tests.api.server import PATIENCE_S, Server
from tests.dashboard.pages import CONFIG, PRICED_CLUSTER, Dashboard


@pytest.fixture(scope="session")
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        reason = "The dashboard's tests need chromium on PATH."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return found


# Not for the session: Playwright keeps an event loop running, and no other test could start one meanwhile.
@pytest.fixture(scope="module")
def browser(chromium):
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="session")
def server(chromium, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("dashboard")) as started:
        yield started


@pytest.fixture
def home(server, monkeypatch):
    """Let this process use the service's database. It has TensorFlow running, so it traces sooner than a worker."""
    monkeypatch.setenv("WHALE_HOME", str(server.home))


@pytest.fixture(scope="session")
def plans(server):
    """Three plans of one model. The last has so little memory that it does not fit, and is the fastest."""
    small = {"name": "small", "nodes": [{"device": "H100", "devices": 4, "memory": "32 MiB"}]}
    asked = {
        "data": (PRICED_CLUSTER, "dp=4"),
        "pipeline": (PRICED_CLUSTER, "dp=2,tp=2,layers=1:1,micro_batch_size=2"),
        "unfit": (small, "dp=4"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHALE_HOME", str(server.home))
        whale.profile(CONFIG)
    return {
        name: server.create("/v1/estimates", model=CONFIG, batch_size=16, cluster=cluster, strategy=strategy)
        for name, (cluster, strategy) in asked.items()
    }


@pytest.fixture
def dashboard(browser, server):
    """A new browser profile. The test fails if a page logs an error or asks another host for anything."""
    clipboard = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1280, "height": 900}, permissions=clipboard) as context:
        opened = Dashboard(context.new_page(), server)
        yield opened
    assert opened.problems == []
