"""Tokens a second, MFU, and the totals of a whole training."""

import random
from dataclasses import replace

import pytest
from rich.console import Console

import whale
from tests.api import samples
from whale.cli import views
from whale.inputs.aims import read_amount, read_margin
from whale.inputs.failures import Failures, goodput
from whale.ir.plan import Aim
from whale.planner.report.figures import totals

LAYERS, HIDDEN, WIDTH, WORDS, LENGTH = 2, 64, 96, 200, 2048
LLAMA = {
    "model_type": "llama",
    "vocab_size": WORDS,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "intermediate_size": WIDTH,
}
CLUSTER = {"nodes": [{"device": "H100", "devices": 2, "price_per_hour": 6}]}


@pytest.fixture(scope="module")
def profile():
    return whale.profile(LLAMA, seq_len=LENGTH, precision="bf16")


def estimate(profile, strategy="dp=2", **options):
    return whale.estimate(profile, CLUSTER, batch_size=8, strategy=strategy, **options)


@pytest.mark.parametrize("strategy", ["dp=2", "dp=2,recompute=full"])
def test_mfu_counts_the_products_once_and_half_of_causal_attention(profile, strategy):
    plan = estimate(profile, strategy)
    weights = LAYERS * (4 * HIDDEN**2 + 3 * HIDDEN * WIDTH) + HIDDEN * WORDS
    per_token, found = 6 * weights + 6 * LAYERS * HIDDEN * LENGTH, plan.estimate
    assert found.tokens_per_s == pytest.approx(8 * LENGTH / found.step_time_s)
    peak = 2 * plan.cluster.groups[0].device.bfloat16_flops_per_s
    assert found.mfu == pytest.approx(per_token * found.tokens_per_s / peak, rel=0.01)
    assert found.mfu_range[0] < found.mfu < found.mfu_range[1]
    assert found.tokens_per_s_range[0] < found.tokens_per_s < found.tokens_per_s_range[1]
    assert all(other.estimate.mfu and other.estimate.tokens_per_s for other in plan.baselines)


def test_tokens_give_whole_steps_and_their_totals(profile):
    plan = estimate(profile, tokens="1M")
    total = plan.totals
    assert (total.steps, total.tokens) == (62, 62 * 8 * LENGTH) and total == estimate(profile, steps=62).totals
    assert total.time_s == pytest.approx(62 * plan.estimate.step_time_s)
    assert (total.gpu_hours, total.cost) == pytest.approx((total.time_s / 1800, total.time_s / 600))
    assert total.cost_range == pytest.approx([62 * end_s / 600 for end_s in plan.estimate.step_time_range_s])
    assert estimate(profile).totals is None and estimate(profile).id != plan.id


def test_an_unchanged_plan_keeps_its_amount_until_it_is_given_another(profile):
    plan = whale.plan(profile, CLUSTER, batch_size=8, tokens=1e6, mtbf="2h", checkpoint_time="1s")
    assert whale.estimate(profile, plan=plan.to_dict()) == plan == whale.Plan.from_dict(plan.to_dict())
    assert whale.estimate(profile, plan=plan, batch_size=16, tokens="1M").totals.steps == 31
    assert whale.estimate(profile, plan=plan, steps=5).totals.steps == 5
    console = Console(width=200, record=True)
    console.print(views.plan(plan))
    shown = console.export_text()
    assert all(words in shown for words in ("tokens a second", "MFU", "GPU-hours", "Cost", "Write a checkpoint every"))


def test_only_a_language_model_has_tokens():
    def model():
        import keras

        built = keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(2)])
        built.compile("sgd", "mse")
        return built

    assert estimate(model).estimate.tokens_per_s is None
    with pytest.raises(whale.InputError, match="no language model"):
        estimate(model, tokens="1B")


@pytest.mark.parametrize("typed", ["1.4T", " 1400 b", "1.4e12", 1.4e12, "1,400,000,000,000", "1.4 trillion tokens"])
def test_tokens_as_people_type_them(typed):
    assert read_amount(None, typed, None, None, None).tokens == 1_400_000_000_000


@pytest.mark.parametrize("typed", ["1,4T", "1,400B", "0", "-1T", "1.5", "1TB", "nan", True, float("inf"), "1e99", ""])
def test_other_counts_are_refused(typed):
    with pytest.raises(whale.InputError, match="--tokens must be"):
        read_amount(None, typed, None, None, None)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((5, "1T", None, None, None), "only one"),
        ((5, None, "9h", None, None), "both --mtbf and --checkpoint-time"),
        ((None, None, "9h", "1s", None), "amount of training"),
        ((5, None, "50000", "1s", None), "--mtbf must be a time with its unit"),
    ],
)
def test_an_incomplete_amount_is_refused(given, message):
    with pytest.raises(whale.InputError, match=message):
        read_amount(*given)


def test_a_margin_leaves_that_much_free(profile):
    assert read_margin("10 %") == read_margin(0.1) == 0.1 and read_margin(0) == 0
    with pytest.raises(whale.InputError, match="--memory-margin must be from 0 to 50%"):
        whale.plan(profile, CLUSTER, batch_size=8, memory_margin="10")
    plans = [whale.plan(profile, "1xH100", batch_size=512, memory_margin=margin) for margin in (0, "50%")]
    tight, roomy = (plan.fullest.peak_bytes / plan.fullest.capacity_bytes for plan in plans)
    assert roomy <= 0.5 < tight and [plan.search.aim.memory_margin for plan in plans] == [0, 0.5]


def test_the_middle_of_a_long_step_is_not_shown_as_idle(profile):
    plan = whale.estimate(profile, CLUSTER, batch_size=4096, strategy="pp=2,micro_batch_size=1")
    console = Console(width=200, record=True)
    console.print(views.plan(plan))
    assert "~" * 40 in console.export_text()


def simulated_s(failures, steps, step_s, interval, chance):
    """Train, with a failure at random times."""
    now = 0.0
    for _ in range(steps // interval):
        needed = interval * step_s + failures.checkpoint_s
        attempt = needed
        while (lasted := chance.expovariate(1 / failures.between_s)) < attempt:
            now, attempt = now + lasted, failures.restart_s + needed
        now += attempt
    return now


def test_the_time_with_failures_is_that_of_a_simulated_training_and_its_interval_the_best():
    plan = samples.plan()
    plan = replace(plan, devices_used=1000, estimate=replace(plan.estimate, step_time_s=10.0))
    aim, steps = Aim(mtbf_s=3.6e6, checkpoint_time_s=120, restart_time_s=600), 2_000_000
    total, failures, chance = totals(plan, aim, steps), Failures.of(aim, 1000), random.Random(0)
    best = total.checkpoints.interval_steps
    times = [simulated_s(failures, steps, 10.0, interval, chance) for interval in (best, best // 2, best * 2)]
    assert total.time_s == pytest.approx(times[0], rel=0.01) and times[0] < min(times[1:])
    assert total.checkpoints.added_s == pytest.approx(total.time_s - steps * 10)
    assert goodput(aim, 1000) == pytest.approx(steps * 10 / total.time_s, rel=1e-3)


def test_a_hopeless_failure_rate_still_gives_a_plan_that_opens(profile):
    plan = estimate(profile, tokens="1000T", mtbf=1e-9, checkpoint_time=1e18, restart_time=1e18)
    assert whale.Plan.from_dict(plan.to_dict()).totals.time_s > 1e15
