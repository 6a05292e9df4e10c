"""Lists, names, a plan's devices and trace, and a model's layers."""

import json
import re
from collections import defaultdict
from itertools import pairwise

import keras
import pytest
from playwright.sync_api import expect

import whale
from tests.dashboard.pages import CONFIG, MARKUP, PRICED_CLUSTER, command, drawn

pytestmark = pytest.mark.usefixtures("home")


def test_plans_that_differ_only_in_a_setting_have_different_rows(dashboard, plans):
    changes = [{}, {"runtime": "tensorflow"}, {"attention": "flash"}, {"precision": "mixed_float16"}]
    for change in changes:
        whale.estimate(CONFIG, "3xL4", batch_size=3, strategy="dp=3", **change)
    dashboard.open("/plans?q=3xL4")
    assert len({row["Precision, runtime, attention"] for row in dashboard.rows("Plans")}) == len(changes)


def test_plans_and_models_are_named(dashboard, plans):
    plan = whale.estimate(model, "1xP100", batch_size=2, strategy="dp=1")
    for address, name in ((f"/plans/{plan.id}", f"Budget {MARKUP}"), (f"/models/{plan.model.profile}", "Ranker")):
        page = dashboard.open(address)
        dashboard.button("Rename").click()
        page.keyboard.type(f" {name}\n")
        expect(dashboard.title).to_have_text(name)
    dashboard.open("/plans?q=budget+ranker")
    assert [row["Plan"] for row in dashboard.rows("Plans")] == [f"Budget {MARKUP}\nRanker\n{plan.id}"]
    dashboard.compare(plan, plans["data"])
    expect(page.get_by_role("article", name="Plan A")).to_contain_text(f"Budget {MARKUP}")
    expect(page.locator(".injected")).to_have_count(0)


def model(*last):
    built = keras.Sequential([keras.Input((6,)), keras.layers.Dense(40, name="wide"), keras.layers.Dense(3), *last])
    built.compile("sgd", "mse")
    return built


def fixed_model():
    return model(keras.layers.Lambda(lambda x: keras.ops.reshape(x, (32, 3))))


def test_a_model_with_a_fixed_batch_has_the_figures_of_whale_profile(dashboard):
    printed = command("profile", f"{__name__}:fixed_model", "--batch-size", 32)
    assert "for a batch of 32" in " ".join(printed.split())
    page = dashboard.open(f"/models/{re.search('Profile ([0-9a-f]+)', printed)[1]}")
    expect(page.get_by_role("heading", name="for a batch of 32")).to_be_visible()
    lines = [line.split() for line in printed.splitlines()]
    columns = ("Layer", "Ops", "Parameters", "Forward FLOPs", "Traffic")
    rows = [" ".join(row[name] for name in columns).split() for row in dashboard.rows("Layers")]
    assert rows[0][:1] == ["wide"] and [line for line in lines if line in rows] == rows
    assert f"{dashboard.stat('Forward pass of a sample').inner_text()} a sample" in printed


SMALL = (CONFIG, PRICED_CLUSTER, 16, "dp=2,pp=2,interleave=2,micro_batch_size=2", 2, 4)
LONG = (CONFIG, "2xT4", 3000, "pp=2,interleave=2,micro_batch_size=1", 2, 4)
GPT3 = ("gpt3-175b", "1024xA100-80GB", 1536, "dp=8,tp=8,pp=16,interleave=6,micro_batch_size=1", 16, 96)


@pytest.mark.parametrize(
    "case",
    [SMALL, *(pytest.param(case, marks=pytest.mark.slow) for case in (LONG, GPT3))],
    ids=["small", "long", "gpt3"],
)
def test_each_group_of_devices_has_one_row_everywhere(dashboard, plans, case):
    name, cluster, batch_size, strategy, groups, stages = case
    plan = whale.estimate(name, cluster, batch_size=batch_size, strategy=strategy)
    page = dashboard.plan(plan)
    rows = dashboard.chart("Simulated step").evaluate("chart => chart.instance.getOption().yAxis[0].data")
    assert rows == [f"Group {number}" for number in range(groups)]
    expect(page.get_by_role("radiogroup", name="Groups").locator("b")).to_have_text(rows)
    assert len(drawn(dashboard.chart("Predicted memory"))[0]) == groups
    expect(page.locator(".stats")).to_contain_text(f"in {groups} groups")
    expect(page.get_by_text(f"{groups} groups of devices each run {stages // groups} of the {stages}")).to_be_visible()
    page.get_by_role("radio", name=f"Stage {groups}", exact=True).check()
    expect(page.get_by_role("table", name=f"Layers of stage {groups}")).to_be_visible()

    trace = json.loads(dashboard.download("Download trace").path().read_text())
    tracks = slices_by_track(trace)
    assert len(tracks) == groups
    # No gap is more than the plan calls idle, though a long step's timeline leaves its middle out.
    is_whole = case is SMALL
    expect(page.locator(".legend", has_text="not shown")).to_have_count(0 if is_whole else 1)
    for slices, stage in zip(tracks.values(), plan.stages, strict=False):
        idle = 1 - sum(one["dur"] for one in slices) / 1e6 / plan.estimate.step_time_s
        bubble = stage.estimate.bubble_s / plan.estimate.step_time_s
        assert (bubble if is_whole else 0) - 0.01 <= idle <= bubble + 0.01


def slices_by_track(trace):
    """Check a trace against the Trace Event Format, in its JSON Object form."""
    assert trace["displayTimeUnit"] in ("ms", "ns") and isinstance(trace["otherData"], dict)
    arguments = {"process_name": ("name", str), "thread_name": ("name", str), "thread_sort_index": ("sort_index", int)}
    tracks, named = defaultdict(list), set()
    for event in trace["traceEvents"]:
        assert isinstance(event["name"], str) and isinstance(event["pid"], int) and isinstance(event["tid"], int)
        if event["ph"] == "M":  # metadata: one of a few names, each with its own argument
            argument, kind = arguments[event["name"]]
            assert isinstance(event["args"][argument], kind)
            named.add((event["name"], event["tid"]))
        else:  # a complete event, in microseconds
            assert event["ph"] == "X" and isinstance(event["cat"], str) and event["ts"] >= 0 and event["dur"] >= 0
            tracks[event["tid"]].append(event)
    for track, slices in tracks.items():  # those of one thread must nest, or not overlap
        assert ("thread_name", track) in named
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(sorted(slices, key=lambda one: one["ts"])))
    return tracks


def test_the_launch_command_takes_its_places_and_is_copied(dashboard, server, plans):
    plan = whale.estimate(CONFIG, "4xH100", batch_size=16, strategy="dp=4", runtime="megatron-core", steps=500)
    page = dashboard.plan(plan)
    launch = page.get_by_role("region", name="Launch")
    expect(launch).to_contain_text("Fill in “Checkpoint folder”")
    dashboard.field("Checkpoint folder").fill("/runs/a b")
    expect(launch.locator("pre")).to_contain_text("/runs/a b")
    recipe = server.get(f"/v1/plans/{plan.id}/recipe", checkpoint_dir="/runs/a b")
    assert dashboard.copied("Copy") == recipe["command"]
    page.get_by_role("radio", name="Slurm script").check()
    page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")  # as on HTTP
    dashboard.button("Copy").click()
    page.evaluate("delete navigator.clipboard")
    assert page.evaluate("navigator.clipboard.readText()") == recipe["slurm"]

    dashboard.plan(whale.estimate(CONFIG, "4xH100", batch_size=16, strategy="dp=4", runtime="fsdp"))
    expect(launch).to_contain_text("This plan has no command")


@pytest.mark.slow
def test_every_page_fits_a_phone(dashboard, plans):
    plan, other = plans["pipeline"], plans["data"]
    dashboard.page.set_viewport_size({"width": 390, "height": 800})
    for address in (
        *("/plans", "/models", "/jobs", f"/plans/{plan['id']}", f"/models/{plan['model']['profile']}"),
        *(f"/new?from={plan['id']}", f"/compare?plans={plan['id']},{other['id']}"),
    ):
        assert dashboard.open(address).evaluate("document.documentElement.scrollWidth") <= 390, address
