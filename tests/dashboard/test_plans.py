"""Requesting, finding, reading and comparing plans."""

import json
import re

import pytest
from playwright.sync_api import expect

import whale
from tests.api.server import Server
from tests.dashboard.pages import CONFIG, MARKUP, PRICED_CLUSTER, drawn
from whale.store import queries

PARTS = ("compute_s", "communication_s", "bubble_s")


def upload(page, content):
    page.get_by_label("Model", exact=True).select_option("file")
    file = {"name": "config.json", "mimeType": "application/json", "buffer": content.encode()}
    page.get_by_label("File", exact=True).set_input_files(file)


@pytest.mark.slow
def test_requests_two_plans_and_compares_them(dashboard, server):
    page = dashboard.open("/plans")
    page.get_by_role("link", name="New plan").click()
    upload(page, json.dumps(CONFIG))
    dashboard.field("Cluster").fill(PRICED_CLUSTER)
    page.get_by_label("Global batch size").fill("32")
    dashboard.button("Find a plan").click()
    expect(dashboard.title).to_contain_text("on lab")
    found = server.get(f"/v1/plans/{page.url.rpartition('/')[2]}")
    assert found["batch_size"] == 32

    # The second request keeps the first one's model, cluster and batch.
    page.get_by_role("link", name="Change and compare").click()
    dashboard.field("Price my strategy").check()
    page.get_by_label("Strategy", exact=True).fill("pp=2")
    dashboard.button("Price the strategy").click()
    expect(dashboard.title).to_have_text("Compare plans")
    first, second = page.url.partition("plans=")[2].split(",")
    mine = server.get(f"/v1/plans/{second}")
    assert (first, mine["cluster"], len(mine["stages"])) == (found["id"], found["cluster"], 2)

    expect(page.get_by_text("Plan A is predicted to be the fastest")).to_be_visible()
    expect(dashboard.cells("Step time")).to_have_text([re.compile(r"msBest$"), re.compile(r"ms.*\d[%\u00d7]$")])
    differing, same = (group.get_by_role("rowheader").all_inner_texts() for group in page.locator("tbody").all())
    assert "Strategy" in differing and "Global batch size" in same
    times = [[plan["estimate"][part] for plan in (found, mine)] for part in PARTS]
    assert [sum(bar) for bar in zip(*drawn(dashboard.chart("Predicted step time")), strict=True)] == pytest.approx(
        [plan["estimate"]["step_time_s"] for plan in (found, mine)]
    )
    assert drawn(dashboard.chart("Predicted step time"))[0] == times[0]
    *parts, capacities = drawn(dashboard.chart("Predicted memory").nth(1))
    peaks_gib = [stage["estimate"]["memory"]["peak_bytes"] / 2**30 for stage in mine["stages"]]
    assert list(map(sum, zip(*parts, strict=True))) == pytest.approx(peaks_gib)
    assert capacities == [[0, 13_750 / 1024], [1, 13_750 / 1024]]  # what TensorFlow gets of a T4


@pytest.mark.slow
def test_the_empty_state_runs_an_example(dashboard, tmp_path):
    with Server(tmp_path) as dashboard.server:
        page = dashboard.open("/")
        dashboard.button("Run the example").click()
        expect(page.get_by_text("Plan B is predicted to be the fastest")).to_be_visible()
        expect(dashboard.cells("Model")).to_have_text(["resnet50-100k"] * 2)


def test_a_refused_request_points_at_its_field(dashboard):
    page = dashboard.open("/new")
    dashboard.field("Cluster").fill("8xA1000")
    dashboard.button("Find a plan").click()
    expect(page.get_by_role("alert")).to_contain_text("A1000")
    expect(dashboard.field("Cluster")).to_be_focused()
    expect(dashboard.field("Cluster")).to_have_attribute("aria-invalid", "true")
    dashboard.expect_logged("422")

    upload(page, "layers: 12")
    dashboard.button("Find a plan").click()
    expect(page.get_by_role("alert")).to_contain_text("config.json is not JSON")


def test_picks_outlast_a_search_and_a_reload(dashboard, plans):
    page = dashboard.open("/plans")
    for name in ("pipeline", "data"):
        page.get_by_label("Search plans").fill(plans[name]["id"])
        expect(page.locator("tbody tr")).to_contain_text([plans[name]["id"]])
        expect(page.locator("tbody tr")).to_have_count(1)
        page.get_by_role("checkbox").check()
    page.reload()
    expect(page.get_by_role("checkbox")).to_be_checked()
    page.get_by_label("Search plans").fill("nothing like this")
    expect(page.get_by_text("No plan matches")).to_be_visible()
    dashboard.button("Compare").click()
    expect(dashboard.cells("Stages")).to_have_text(["2", "1"])


def test_the_baseline_is_pinned_in_the_address(dashboard, plans):
    page = dashboard.compare(*plans.values())
    dashboard.button("Pin as baseline: plan B").click()
    expect(dashboard.cells("Devices used")).to_have_text(["8", "4", "4"])
    dashboard.button("Remove plan C").click()
    assert page.url.endswith(f"#/compare?plans={plans['pipeline']['id']},{plans['data']['id']}")
    page.reload()
    expect(dashboard.cells("Devices used")).to_have_text(["8", "4"])


def test_a_plan_that_does_not_fit_is_never_best(dashboard, plans):
    assert plans["unfit"]["estimate"]["step_time_s"] < plans["data"]["estimate"]["step_time_s"]
    page = dashboard.compare(plans["data"], plans["unfit"])
    expect(dashboard.cells("Fits in memory")).to_have_text(["Yes", "No"])
    expect(dashboard.cells("Step time").first).to_contain_text("Best")
    expect(page.locator("td:last-child", has_text="Best")).to_have_count(0)
    page.get_by_role("article", name="Plan B").get_by_role("link").first.click()
    expect(page.get_by_role("alert")).to_contain_text("This plan does not fit")


def test_cost_counts_the_nodes_in_use_and_falls_back_to_device_hours(dashboard, plans):
    def hours(plan):
        return 1e6 / plan["estimate"]["samples_per_s"] / 3600

    def shown(field):
        expect(dashboard.cells(field)).to_have_count(2)
        return [float(text) for text in dashboard.cells(field).locator("span:first-child").all_inner_texts()]

    dashboard.compare(plans["data"], plans["pipeline"])
    assert shown("Cost of 1M samples") == pytest.approx(
        [36 * hours(plans["data"]), 72 * hours(plans["pipeline"])], 0.01
    )
    dashboard.compare(plans["data"], plans["unfit"])
    expect(dashboard.cells("Cluster")).to_have_text(["lab", "small"])
    expect(dashboard.cells("Cost of 1M samples")).to_have_count(0)
    expected = [4 * hours(plans[name]) for name in ("data", "unfit")]
    assert shown("Device-hours for 1M samples") == pytest.approx(expected, 0.01)


def test_a_plan_shows_its_placement_and_timeline(dashboard, plans):
    plan = plans["pipeline"]
    page = dashboard.open(f"/plans/{plan['id']}")
    page.get_by_title("Device 5: stage 1").click()
    page.reload()
    expect(page.locator(".node .chosen")).to_have_count(4)
    query = page.get_by_role("table", name="Layers of stage 1").locator("tr", has_text="self_attention/query")
    expect(query.locator(".badge")).to_have_text([re.compile("batch .2"), re.compile("kernel dim 1 .2")])
    expect(page.get_by_role("region", name="Assumptions")).to_contain_text(plan["assumptions"][0])

    _, micro_batch, start, end = [event for event in plan["timeline"][1] if event[0] == "backward"][2]
    timeline = dashboard.chart("Simulated step")
    x, y = timeline.evaluate("(chart, at) => chart.instance.convertToPixel('grid', at)", [(start + end) / 2, 1])
    timeline.hover(position={"x": x, "y": y})
    expect(timeline.locator(".tooltip strong")).to_have_text(f"Backward of micro-batch {micro_batch}")


def test_downloads_the_plan_and_its_trace(dashboard, server, plans):
    route = f"/plans/{plans['pipeline']['id']}"
    dashboard.open(route)
    assert json.loads(dashboard.download("Download plan").path().read_text()) == server.get(f"/v1{route}")
    assert json.loads(dashboard.download("Download trace").path().read_text()) == server.get(f"/v1{route}/trace")


def test_a_plan_and_then_its_profile_are_deleted(dashboard, server, plans):
    profile = server.get(f"/v1/profiles/{plans['data']['model']['profile']}/document") | {"name": "unwanted"}
    plan = server.create("/v1/estimates", model=profile, cluster="1xT4", batch_size=2, strategy="dp=1")
    page = dashboard.open(f"/plans/{plan['id']}")
    page.once("dialog", lambda dialog: dialog.dismiss())
    dashboard.button("Delete plan").click()

    page.on("dialog", lambda dialog: dialog.accept())
    model = f"/models/{plan['model']['profile']}"
    dashboard.open(model)
    dashboard.button("Delete profile").click()
    expect(page.locator("#toast")).to_contain_text(plan["id"])
    dashboard.expect_logged("409")
    for address, button, title in (
        (f"/plans/{plan['id']}", "Delete plan", "Plans"),
        (model, "Delete profile", "Models"),
    ):
        dashboard.open(address)
        dashboard.button(button).click()
        expect(dashboard.title).to_have_text(title)
    assert [server.get(route, q="unwanted")["total"] for route in ("/v1/plans", "/v1/profiles")] == [0, 0]


def test_a_models_ops_are_sorted_and_paged(dashboard, server, plans):
    page = dashboard.open(f"/plans/{plans['data']['id']}")
    page.get_by_role("link", name="Heaviest layers").click()
    page.get_by_role("radio", name="Ops", exact=True).check()
    page.get_by_role("radio", name="Traffic").check()
    expect(page).to_have_url(re.compile("sort=bytes"))
    dashboard.button("Next").click()
    ops = server.get(f"/v1/profiles/{plans['data']['model']['profile']}/ops", sort="bytes", offset=25, limit=25)
    expect(page.locator("td:first-child small")).to_have_text([op["type"] for op in ops["items"]])
    expect(dashboard.button("Next")).to_be_focused()


def test_markup_in_names_stays_text(dashboard, server, plans, home):
    cluster = {"name": MARKUP, "nodes": [{"device": "T4", "devices": 2}]}
    plan = server.create("/v1/estimates", model=CONFIG, batch_size=16, cluster=cluster, strategy="dp=2")
    # A model's own names reach these fields too, and the strategy is the title of a tooltip.
    plan["model"]["name"] = plan["strategy"] = plan["stages"][0]["layers"][0]["name"] = MARKUP
    plan |= {"notes": [MARKUP], "assumptions": [MARKUP], "id": "b" * 16}
    queries.save_plan(whale.Plan.from_dict(plan))
    page = dashboard.page

    dashboard.open("/plans")
    expect(page.get_by_role("link", name=MARKUP, exact=True)).to_be_visible()
    for address, title in [
        (f"/plans/{plan['id']}", f"{MARKUP} on {MARKUP}"),
        (f"/compare?plans={plan['id']},{plans['data']['id']}", "Compare plans"),
    ]:
        dashboard.open(address)
        expect(dashboard.title).to_have_text(title)
        dashboard.chart("Predicted step time").hover(position={"x": 200, "y": 20})
        expect(page.locator(".tooltip strong")).to_have_text(MARKUP)
        expect(page.locator(".injected")).to_have_count(0)


def test_1024_devices_fit_the_window_of_a_laptop_and_a_phone(dashboard, server):
    cluster, strategy = "512xA100-80GB+512xV100-32GB", "dp=256,tp=2,pp=2,micro_batch_size=1"
    plan = server.create("/v1/estimates", model=CONFIG, batch_size=4096, cluster=cluster, strategy=strategy)
    page = dashboard.open(f"/plans/{plan['id']}")
    expect(page.locator(".node i")).to_have_count(1024)
    expect(page.get_by_role("radiogroup", name="Stages")).to_contain_text(re.compile("Devices 512.1023"))
    capacities = drawn(dashboard.chart("Predicted memory"))[-1]
    expected = [stage["estimate"]["memory"]["capacity_bytes"] / 2**30 for stage in plan["stages"]]
    assert capacities == [[0, expected[0]], [1, expected[1]]] and expected[0] > 2 * expected[1]
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
