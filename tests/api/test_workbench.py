"""What the dashboard is told, without a browser: clusters as text, and messages in the form's words."""

from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whale.api.cluster_text import cluster_text
from whale.api.errors import ApiError, blaming
from whale.api.form import in_form_words
from whale.errors import InputError
from whale.inputs.clusters import load_cluster

NODES = st.fixed_dictionaries(
    {"device": st.sampled_from(["T4", "A100-80GB", "H100", "P100"]), "devices": st.integers(1, 8)},
    optional={
        "count": st.integers(1, 64),
        "link": st.sampled_from(["pcie", "37.5 GB/s"]),
        "network": st.sampled_from(["35 Gbit/s", "4.4 GB/s"]),
        "network_latency": st.just("21 us"),
        "memory": st.sampled_from(["11 GiB", "12 GB", "900 MiB"]),
        "host_memory": st.just("512 GiB"),
        "float16_tflops": st.just(123.4),
        "price_per_hour": st.sampled_from([0, 24.5]),
    },
)
OWN_CARDS = st.sampled_from(
    [
        {"device": "Ours: v2", "devices": 2, "like": "V100-16GB"},
        {"device": "X1", "devices": 4, "memory": "8 GiB", "memory_bandwidth": "300 GB/s", "float32_tflops": 9},
    ]
)


def figures(cluster):
    """Every number of its nodes."""
    parts = (
        part
        for group in cluster.groups
        for value in asdict(replace(group, device=replace(group.device, source=""))).values()
        for part in (value.values() if isinstance(value, dict) else [value])
    )
    return [part or 0 for part in parts if not isinstance(part, str)]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(NODES | OWN_CARDS, min_size=1, max_size=2), st.sampled_from(["lab", "8xT4", "a: b #1", "1e3", "no", "ü"])
)
def test_a_clusters_text_is_read_as_that_cluster(nodes, name):
    cluster = load_cluster({"name": name, "nodes": nodes})
    again = load_cluster(cluster_text(cluster))
    assert again.name == name and figures(again) == pytest.approx(figures(cluster), rel=1e-9)


def test_the_text_leaves_out_what_the_catalogue_supplies():
    assert cluster_text(load_cluster("12xH100+2xT4")) == "12xH100+2xT4"
    text = "name: lab\nnodes:\n  - device: T4\n    devices: 4\n    count: 2\n    network: 35 Gbit/s"
    assert cluster_text(load_cluster(text)) == text


@pytest.mark.parametrize(
    ("message", "ours"),
    [
        (
            "A budget needs the amount of training. Pass --steps.",
            "A budget needs the amount of training. Fill in “Steps of training”.",
        ),
        ("It has no length. Leave --seq-len out.", "It has no length. Leave “Sequence length” empty."),
        ("yields a plan: no --strategy; --batch-size 4", "yields a plan: an empty “Strategy”; “Global batch size” 4"),
        ("steps: Input should be a valid integer.", "“Steps of training”: Input should be a valid integer."),
        (
            "Add a micro_batch_size for fewer steps on the cluster.",
            "Add a micro_batch_size for fewer steps on the cluster.",
        ),
    ],
)
def test_messages_name_the_forms_fields(message, ours):
    assert in_form_words(message) == ours


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("--budget must be an amount above 0.", "budget"),
        ("It has no attention. Leave --attention out.", "attention"),
        ("Lower a degree, or name a larger --cluster.", "strategy"),
    ],
)
def test_an_error_blames_the_option_that_it_is_about(message, field):
    with pytest.raises(ApiError) as raised, blaming("strategy"):
        raise InputError(message)
    assert raised.value.problem.field == field and "--" not in raised.value.problem.message
