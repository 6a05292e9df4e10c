"""Comparisons and frontiers: the page shows what the service decided, and that does not mislead."""

import re
from functools import partial
from itertools import combinations

import keras
import pytest
from playwright.sync_api import expect

import whale
from tests.dashboard.pages import CONFIG, amount, command, drawn, seconds

pytestmark = pytest.mark.usefixtures("home")

# Each halving of the devices is slower and cheaper.
NODES = "name: nodes\nnodes:\n  - {device: T4, devices: 1, count: 8, network: 200 Gbit/s, price_per_hour: 50}\n"


def cnn(pixels):
    layers = keras.layers
    stack = [layers.Conv2D(8, 3), layers.GlobalAveragePooling2D(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((pixels, pixels, 3)), *stack])
    model.compile("sgd", "mse")
    return model


def test_one_cnn_at_two_sizes_is_two_models(dashboard):
    small, large = (whale.estimate(partial(cnn, size), "2xT4", batch_size=8, strategy="dp=2") for size in (64, 224))
    assert small.model.fingerprint == large.model.fingerprint
    page = dashboard.compare(small, large)
    expect(page.locator(".notice")).to_contain_text("The models differ in the work for a sample")
    expect(page.locator(".heading")).to_contain_text("No plan wins")
    expect(page.get_by_text(re.compile("^Best$|fastest|lose"))).to_have_count(0)
    expect(page.get_by_title("Against the baseline")).to_have_count(0)
    assert "*" not in command("compare", small.id, large.id).replace("with * on", "")


@pytest.mark.parametrize("model", [CONFIG, pytest.param("resnet50", marks=pytest.mark.slow)], ids=["gpt", "resnet50"])
def test_at_two_batch_sizes_the_reasons_agree_with_the_table(dashboard, plans, model):
    large, small = (whale.estimate(model, "8xA100-80GB", batch_size=size, strategy="dp=8") for size in (256, 64))
    page = dashboard.compare(large, small)
    said = page.get_by_role("region", name="Why the others lose to plan A").inner_text()
    losses = re.findall(r"(\w+) takes (\S+ ms) longer a sample", said)
    assert losses
    for part, loss in losses:
        ours, theirs = map(seconds, dashboard.cells(f"{part} a sample").all_inner_texts())
        assert seconds(loss) == pytest.approx(theirs - ours, abs=theirs / 100)
    rates = ["Tokens a second", "MFU"] if large.estimate.mfu else []
    best = page.locator("tr", has=page.locator(".best")).get_by_role("rowheader")
    expect(best).to_have_text(["Samples a second", *rates, "Device-hours for 1M samples"])
    bars = [sum(bar) for bar in zip(*drawn(dashboard.chart("Predicted time a sample")), strict=True)]
    assert bars == pytest.approx([1 / plan.estimate.samples_per_s for plan in (large, small)])


def test_of_plans_that_do_not_fit_none_wins(dashboard, plans):
    other = whale.estimate(
        CONFIG, "{nodes: [{device: T4, devices: 2, memory: 32 MiB}]}", batch_size=16, strategy="dp=2"
    )
    page = dashboard.compare(plans["unfit"], other)
    expect(page.locator(".heading")).to_contain_text("No plan wins: none is predicted to fit")
    expect(page.get_by_text(re.compile("^Best$|fastest|lose"))).to_have_count(0)
    expect(page.get_by_role("region", name="What does not fit").get_by_role("listitem")).to_have_count(2)
    assert command("compare", plans["unfit"]["id"], other.id, "--json")["winner"] is None


def test_after_removing_the_winner_the_page_is_the_one_at_its_address(dashboard, plans):
    three = [whale.estimate(CONFIG, "4xT4", batch_size=16, strategy=text) for text in ("dp=4", "pp=2", "tp=4")]
    page = dashboard.compare(*three)
    dashboard.button(f"Remove plan {whale.compare(*three).ranking[0].letter}").click()
    expect(page.get_by_role("article")).to_have_count(2)
    seen = page.get_by_role("main").inner_text()
    page.reload()
    expect(page.get_by_role("article")).to_have_count(2)
    assert "Why the others lose" in seen and page.get_by_role("main").inner_text() == seen


def test_a_lone_device_does_not_communicate(dashboard, plans):
    lone = whale.estimate(CONFIG, "1xT4", batch_size=8, strategy="micro_batch_size=1,offload=optimizer")
    page = dashboard.plan(lone)
    parts = page.get_by_role("region", name="Predicted step time").locator(".legend")
    expect(parts).to_contain_text("Host transfers")
    expect(parts).not_to_contain_text("Communication")
    dashboard.compare(lone, whale.estimate(CONFIG, "2xT4", batch_size=8, strategy="dp=2"))
    expect(dashboard.cells("Communication").first).to_contain_text(re.compile("^0 ms"))
    shown = seconds(dashboard.cells("Host transfers").first.inner_text())
    assert shown == pytest.approx(lone.estimate.communication_s, rel=0.006) and shown > 0


@pytest.fixture(scope="module")
def aimed(plans, server):
    """What `whale plan --json` prints for one request with three aims."""
    request = ["plan", plans["data"]["model"]["profile"], "--cluster", NODES, "--batch-size", 64, "--json"]
    request += ["--strategy", "tp=1,pp=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHALE_HOME", str(server.home))
        fastest = command(*request, "--steps", 500_000)
        deadline_s = round(2.5 * 500_000 * fastest["estimate"]["step_time_s"])
        limits = ["--deadline", f"{deadline_s}s", "--budget", round(0.98 * cost(fastest, 500_000))]
        return {
            "fastest": fastest,
            "limited": command(*request, "--steps", 500_000, "--minimize", "cost", "--frontier", *limits),
            "plain": command(*request),
        }


def cost(found, steps):
    return steps * found["estimate"]["step_time_s"] / 3600 * found["price_per_hour"]


def test_each_aim_shows_the_figures_of_whale_plan(dashboard, aimed):
    for plan in aimed.values():
        dashboard.plan(plan)
        expect(dashboard.page.locator(".heading .id")).to_have_text(plan["id"])
        steps, estimate = plan["search"]["aim"]["steps"] or 1000, plan["estimate"]
        for name, read, value in (
            ("step time", seconds, estimate["step_time_s"]),
            ("tokens a second", amount, estimate["tokens_per_s"]),
            ("MFU", lambda text: amount(text.removesuffix("%")) / 100, round(estimate["mfu"], 3)),
            ("memory", lambda text: amount(text.removesuffix(" GiB")) * 2**30, estimate["peak_memory_bytes"]),
            ("time", seconds, steps * estimate["step_time_s"]),
            ("cost", amount, cost(plan, steps)),
        ):
            assert read(dashboard.stat(f"Predicted {name}").inner_text()) == pytest.approx(value, rel=0.006), name
        (own,) = (row for row in dashboard.rows("Options") if "this plan" in row["Option"])
        assert [own["Time"], own["Cost"]] == [dashboard.stat(f"Predicted {n}").inner_text() for n in ("time", "cost")]


def test_a_comparison_shows_what_whale_compare_prints(dashboard, aimed):
    printed = command("compare", *(plan["id"] for plan in aimed.values()), "--json")
    page = dashboard.compare(*aimed.values())
    expect(page.locator(".heading p")).to_have_text(printed["summary"])
    assert "Plan B is the cheapest" in printed["summary"] and "miss the budget" in printed["summary"]
    rows = page.locator("tr:has(td)").evaluate_all(
        """rows => rows.map(({cells: [name, ...cells]}) => [
            name.innerText, [cells.map(one => one.firstChild.innerText), cells.map(one => one.matches(".best"))]])"""
    )
    assert dict(rows) == {
        row["name"]: [row["texts"], [at in row["best"] for at in range(3)]] for row in printed["rows"]
    }
    costs = [amount(text) for text in dict(rows)["Cost of 500,000 steps"][0]]
    assert costs == pytest.approx([cost(plan, 500_000) for plan in aimed.values()], abs=0.01)
    reasons = [f"Plan {one['letter']}. {' '.join(one['reasons'])}" for one in printed["ranking"] if one["reasons"]]
    expect(page.locator(".card .prose li")).to_have_text(reasons)


def test_the_frontier_shows_the_limits_and_which_options_miss_them(dashboard, aimed):
    plan = aimed["limited"]
    aim, page = plan["search"]["aim"], dashboard.plan(plan)
    rows = dashboard.rows("Options")
    for point in plan["frontier"]:
        row = next(row for row in rows if point["strategy"] == row["Option"].partition("\n")[2].replace(", ", ","))
        total_s, total = aim["steps"] * point["estimate"]["step_time_s"], cost(point, aim["steps"])
        assert (seconds(row["Time"]), amount(row["Cost"])) == pytest.approx((total_s, total), rel=0.006)
        assert ("deadline" in row["Limits"], "budget" in row["Limits"]) == (
            total_s > aim["deadline_s"],
            total > aim["budget"],
        )
    assert {"Misses the deadline", "Over the budget", "Within the limits"} <= {row["Limits"] for row in rows}
    expect(page.get_by_text("that keeps to the deadline and the budget is cheaper. Cheaper ones below")).to_be_visible()
    assert [row["Baseline, for reference"].split("\n")[0] for row in dashboard.rows("Baselines")] == [
        baseline["name"] for baseline in plan["baselines"]
    ]

    chart = dashboard.chart("Time against cost")
    deadline, budget = chart.evaluate("chart => chart.instance.getOption().series[2].markLine.data")
    first = drawn(chart)[0][0]["value"]
    assert deadline["xAxis"] / first[0] == pytest.approx(aim["deadline_s"] / seconds(rows[0]["Time"]), rel=0.006)
    assert budget["yAxis"] == aim["budget"] and len(drawn(chart)[0]) == len(rows)
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function("chart => chart.instance.getWidth() === chart.clientWidth", arg=chart.element_handle())
        boxes = chart.evaluate(
            """chart => chart.instance.getZr().storage.getDisplayList(true)
                .filter(shape => shape.style.text?.startsWith("#"))
                .map(shape => {
                    const box = shape.getBoundingRect().clone();
                    if (shape.transform) box.applyTransform(shape.transform);
                    return [box.x, box.y, box.x + box.width, box.y + box.height];
                })"""
        )
        assert len(boxes) == len(rows)
        assert not any(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in combinations(boxes, 2))
