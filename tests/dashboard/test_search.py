"""What the search adds to the dashboard: limits of time and money, interleaved stages, shares and reasons."""

from playwright.sync_api import expect

from tests.dashboard.pages import CONFIG, PRICED_CLUSTER, drawn
from whale.ir.strategy import KEYS


def test_interleaved_stages_share_their_devices_and_show_their_reductions(dashboard, server):
    request = {"model": CONFIG, "batch_size": 16, "cluster": PRICED_CLUSTER}
    plan = server.create("/v1/estimates", strategy="dp=2,pp=2,interleave=2,micro_batch_size=2", **request)
    page = dashboard.open(f"/plans/{plan['id']}?stage=3")
    expect(page.locator(".map .chosen")).to_have_count(2)
    expect(page.get_by_title("Device 2: group 1")).to_have_class("chosen")
    assert len(drawn(dashboard.chart("Predicted memory"))[0]) == 2
    (rows,) = drawn(dashboard.chart("Simulated step"))
    assert [row[0] for row in rows] == [0] * 4 + [1] * 4
    expect(page.get_by_role("table", name="Layers of stage 3")).to_be_visible()
    expect(page.get_by_text("Bottleneck.")).to_be_visible()
    expect(page.get_by_text("search's space")).to_have_count(0)

    plan["stages"] = [plan["stages"][0] | {"layers": [layer for stage in plan["stages"] for layer in stage["layers"]]}]
    plan["stages"][0]["shares"] = [[3, 1], []]
    uneven = server.create("/v1/estimates", model=CONFIG, plan=plan)
    page = dashboard.open(f"/plans/{uneven['id']}")
    expect(page.get_by_text("Axis 0 splits unevenly: 75% each for 1 position, 25% each")).to_be_visible()


def test_asks_for_the_cheapest_plan_within_a_deadline(dashboard, server, plans):
    page = dashboard.open(f"/new?model={plans['data']['model']['profile']}")
    dashboard.field("Cluster").fill(PRICED_CLUSTER)
    page.get_by_label("Minimize").select_option("cost")
    page.get_by_label("Steps of training").fill("1000")
    page.get_by_label("Deadline", exact=True).fill("2h")
    page.get_by_label("Also plan for fewer devices").check()
    dashboard.button("Find a plan").click()
    expect(dashboard.stat("Predicted cost")).to_be_visible()
    found = server.get(f"/v1/plans/{page.url.rpartition('/')[2]}")
    aim = {"minimize": "cost", "steps": 1000, "budget": None, "deadline_s": 7200, "frontier": True}
    assert found["search"]["aim"].items() >= aim.items()
    assert found["price_per_hour"] == 36 and found["frontier"]


def test_a_comparison_gives_the_services_reasons(dashboard, server, plans):
    page = dashboard.compare(plans["data"], plans["pipeline"])
    loser = server.get("/v1/comparisons", plan=[plans[name]["id"] for name in ("data", "pipeline")])["ranking"][1]
    expect(page.get_by_text(loser["reasons"][0])).to_be_visible()


def test_the_form_lists_every_strategy_key_with_its_choices(dashboard):
    page = dashboard.open("/new")
    rows = page.get_by_role("table", name="Strategy keys").locator("tbody tr")
    expect(rows).to_contain_text([name + key.meaning for name, key in KEYS.items()])
    expect(rows.filter(has_text="sequence_parallel")).to_contain_text("false, true")


def test_an_option_that_the_service_gains_appears_in_the_form_and_is_sent(dashboard, server):
    form = server.get("/form.json")
    blank = {
        "section": "aim",
        "hint": "",
        "blank": "",
        "choices": None,
        "minimum": None,
        "default": None,
        "routes": ["plans"],
    }
    form["fields"] += [
        blank | {"name": "spare", "label": "Spare", "type": "number"},
        blank | {"name": "pace", "label": "Pace", "type": "string", "choices": ["slow", "fast"]},
        blank | {"name": "tidy", "label": "Tidy", "type": "boolean", "default": True},
    ]
    dashboard.page.route("**/form.json", lambda route: route.fulfill(json=form))
    page = dashboard.open("/new")
    page.get_by_label("Spare").fill("0.5")
    page.get_by_label("Pace").select_option("fast")
    page.get_by_label("Tidy").uncheck()
    with page.expect_request("**/v1/plans?wait=0") as sent:
        dashboard.button("Find a plan").click()
    assert sent.value.post_data_json.items() >= {"spare": 0.5, "pace": "fast", "tidy": False, "batch_size": 64}.items()
    expect(page.get_by_role("alert")).to_contain_text("not permitted")  # by the real service
    dashboard.expect_logged("422")
    page.get_by_label("Price my strategy").check()
    expect(page.get_by_label("Spare")).to_be_hidden()
