"""Changing one thing in a request, and what the form says when a request is wrong."""

import re

import keras
import pytest
from playwright.sync_api import expect

import whale
from tests.dashboard.pages import CONFIG, PRICED_CLUSTER, seconds
from tests.inputs import outputs

pytestmark = pytest.mark.usefixtures("home")


def test_a_plans_whole_request_opens_and_one_change_is_compared(dashboard, plans):
    aim = {"minimize": "cost", "steps": 2000, "deadline": "3h", "budget": 900}
    request = {"batch_size": 32, "seq_len": 256, "strategy": "tp=1,pp=1", "runtime": "tensorflow", **aim}
    old = whale.plan(CONFIG, PRICED_CLUSTER, **request)
    expected = whale.plan(CONFIG, PRICED_CLUSTER, precision="mixed_float16", **request)
    page = dashboard.plan(old)
    page.get_by_role("link", name="Change and compare").click()
    shown = {"Global batch size": "32", "Sequence length": "256", "Precision": "float32", "Runtime": "tensorflow"}
    shown |= {"Strategy": "tp=1, pp=1", "Minimize": "cost", "Steps of training": "2000", "Deadline": "3h"}
    for label, value in (shown | {"Budget": "900"}).items():
        expect(dashboard.field(label)).to_have_value(value)
    dashboard.field("Precision").select_option("mixed_float16")
    assert dashboard.submit("Find a plan")["id"] == expected.id
    expect(dashboard.cells("Precision")).to_have_text(["float32", "mixed_float16"])

    page.go_back()
    expect(dashboard.field("Precision")).to_have_value("mixed_float16")
    text = dashboard.field("Cluster").input_value()
    dashboard.field("Cluster").fill(text.replace("price_per_hour: 36", "price_per_hour: 18"))
    page.reload()
    cheaper = dashboard.submit("Find a plan")
    assert (cheaper["precision"], cheaper["price_per_hour"]) == ("mixed_float16", expected.price_per_hour / 2)


@pytest.mark.slow
def test_an_unchanged_request_gives_the_same_plan(dashboard, plans):
    runtime = {"name": "ours", "base": "xla", "call_s": 0.002}
    amount = {"tokens": "3B", "mtbf": "20h", "checkpoint_time": "90s"}
    plan = whale.estimate(CONFIG, "2xT4+1xL4", batch_size=6, strategy="dp=2,zero=1", runtime=runtime, **amount)
    page = dashboard.open(f"/new?from={plan.id}")
    expect(dashboard.field("Cluster")).to_have_value("2xT4+1xL4")
    dashboard.button("Price the strategy").click()
    expect(page.locator("#toast")).to_contain_text("the same plan")
    expect(page.locator(".heading .id")).to_have_text(plan.id)
    assert seconds(dashboard.stat("Predicted time").inner_text()) == pytest.approx(plan.totals.time_s, rel=0.02)
    expect(page.get_by_text(f"checkpoint every {plan.totals.checkpoints.interval_steps:,} steps")).to_be_visible()


def wide_head():
    layers = keras.layers
    stack = [layers.Conv2D(32, 3), layers.GlobalAveragePooling2D(), layers.Dense(100_000, name="head")]
    model = keras.Sequential([keras.Input((64, 64, 3)), *stack])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_a_strategy_in_words_is_pasted_and_an_option_is_tried(dashboard):
    plan = whale.plan(wide_head, "4xT4", batch_size=64)
    assert plan.strategy.startswith("hybrid: ")
    page = dashboard.plan(plan)
    assert dashboard.copied("Copy strategy") == plan.strategy
    shown = page.locator(".strategy").inner_text()
    page.get_by_role("link", name="Change and compare").click()
    dashboard.field("Price my strategy").check()
    dashboard.field("Strategy").fill(shown)
    priced = dashboard.submit("Price the strategy")
    assert (priced["strategy"], priced["estimate"]["step_time_s"]) == (plan.strategy, plan.estimate.step_time_s)

    dashboard.plan(plan).get_by_role("link", name="Try data parallel").click()
    assert dashboard.submit("Price the strategy")["strategy"] == plan.baselines[1].strategy


MIXTURE = {"model_type": "mixtral", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
MIXTURE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
MIXTURE |= {"num_local_experts": 4, "num_experts_per_tok": 1}


@pytest.mark.slow
def test_experts_context_and_a_split_backward_pass_are_asked_for_and_shown(dashboard):
    page = dashboard.open(f"/new?from={whale.estimate(MIXTURE, '8xH100', batch_size=8, strategy='dp=8').id}")
    dashboard.field("Strategy").fill("dp=2, cp=2, ep=2, pp=2, micro_batch_size=1, schedule=zero_bubble")
    plan = dashboard.submit("Price the strategy")
    expect(dashboard.cells("Mesh of a stage").last).to_contain_text("cp+ep 2")
    dashboard.plan(plan)
    layers = page.get_by_role("region", name="Layers on devices")
    for said in ("sequence is also split over 2 devices, with ring attention", "experts are dealt out over 2 devices"):
        expect(layers).to_contain_text(said)
    expect(layers.locator(".badge").first).to_have_text(re.compile("batch .2$"))
    expect(page.get_by_role("region", name="Simulated step")).to_contain_text("Weights' gradients")
    expect(page.locator(".stats")).to_contain_text("active for a token")


def test_back_keeps_a_chosen_file(dashboard):
    page = dashboard.open("/new")
    dashboard.field("Model").select_option("file")
    dashboard.field("File").set_input_files({"name": "ours.json", "mimeType": "application/json", "buffer": b"{}"})
    page.get_by_role("link", name="Jobs").click()
    expect(dashboard.title).to_have_text("Jobs")
    page.go_back()
    expect(dashboard.field("File")).to_have_value(re.compile("ours.json"))


def assert_at_fault(dashboard, label, words):
    alert = dashboard.page.get_by_role("alert")
    expect(alert).to_contain_text(words)
    expect(dashboard.field(label)).to_be_focused()
    expect(dashboard.page.locator("[aria-invalid=true]")).to_have_count(1)
    expect(alert).to_be_in_viewport()
    assert not re.search(r"--\w|/v1|`whale|\b(batch_size|seq_len|time_limit)", alert.inner_text())


def test_each_refusal_marks_its_field_and_names_it_as_the_form_does(dashboard, plans):
    dashboard.open(f"/new?from={plans['data']['id']}&mode=plans&strategy=tp=1,pp=1")
    valid = {"Cluster": PRICED_CLUSTER, "Steps of training": "1000000", "Global batch size": "16"}
    for label, typed, words in (
        ("Cluster", "  ", "Which devices is this plan for?"),
        ("Deadline", "1s", "No plan on lab trains 1,000,000 steps within 1 s"),
        ("Budget", "0.01", "a budget of 0.01"),
        ("Deadline", "soon", "“Deadline” must be a time"),
        ("Global batch size", "", "Fill in “Global batch size”"),
        ("Time limit", "1e9", "“Time limit” asks for"),
        ("Cluster", outputs.table(), "“Import a cluster”"),
    ):
        for name, value in (valid | {label: typed}).items():
            dashboard.field(name).fill(value)
        dashboard.button("Find a plan").click()
        assert_at_fault(dashboard, label, words)
        dashboard.field(label).fill("")
    dashboard.expect_logged("422")


@pytest.mark.parametrize(
    ("pasted", "nodes", "devices"),
    [(outputs.table(gpus=2), "2", 4), ("NODELIST GRES\ngpu[01-03] gpu:a100_80gb:4(S:0-1)\n", "", 12)],
    ids=["nvidia-smi", "sinfo"],
)
def test_a_pasted_cluster_is_imported_and_planned_for(dashboard, plans, pasted, nodes, devices):
    page = dashboard.open(f"/new?from={plans['data']['id']}")
    page.get_by_text("Import a cluster").click()
    dashboard.field("Output of nvidia-smi or sinfo").fill(pasted)
    dashboard.field("Number of nodes").fill(nodes)
    dashboard.field("Network of a node").fill("fast")
    dashboard.button("Import").click()
    assert_at_fault(dashboard, "Network of a node", "“Network of a node” is 'fast'")
    dashboard.expect_logged("422")
    dashboard.field("Network of a node").fill("25 Gbit/s")
    dashboard.field("Price of a node's hour").fill("7.5")
    dashboard.button("Import").click()
    expect(dashboard.field("Cluster")).to_have_value(re.compile("A100"))
    (group,) = dashboard.submit("Price the strategy")["cluster"]["groups"]
    assert (group["device"]["name"], group["devices"] * group["count"]) == ("A100-80GB", devices)
    assert (group["network"]["bytes_per_s"], group["price_per_hour"]) == (25e9 / 8, 7.5)


def test_no_hint_is_cut_off(dashboard):
    page = dashboard.open("/new")
    page.get_by_text("Import a cluster").click()
    cut = page.locator("form :is(input[placeholder], select):visible").evaluate_all(
        """controls => controls.filter(control => {
            const [style, ruler] = [getComputedStyle(control), document.createElement("canvas").getContext("2d")];
            ruler.font = style.font;
            const text = control.placeholder ?? control.selectedOptions[0].text;
            return ruler.measureText(text).width > control.clientWidth - 2 * parseFloat(style.paddingLeft) - 16;
        }).map(control => control.name)"""
    )
    assert cut == []
