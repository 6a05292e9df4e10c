from collections import Counter
from dataclasses import replace

from tests.api import samples
from whale.store import labels, listings, queries
from whale.store.listings import Window

ALL = Window(1000, 0)


def found(search):
    return [row["id"] for row in listings.plans(search, ALL).items]


def test_labels_are_listed_and_searched_and_change_no_document():
    plan, profile = samples.plan(), samples.profile()
    queries.save_profile(profile), queries.save_plan(plan)
    document = queries.plan_json(plan.id)
    labels.label_plan(plan.id, "Für Q3"), labels.label_profile(profile.id, "Ürsula")
    later = replace(plan, id="f" * 16, attention="flash")
    queries.save_plan(later), queries.save_plan(plan)

    assert (listings.plan(plan.id)["label"], listings.plan(later.id)["model_label"]) == ("Für Q3", "Ürsula")
    assert (found("FÜR q3"), found("ürsula float32"), found("flash")) == ([plan.id], [later.id, plan.id], [later.id])
    assert listings.profiles("Ürsula FLOAT32", ALL).total == 1
    labels.label_profile(profile.id, None)
    assert found("ürsula") == [] and queries.plan_json(plan.id) == document


def test_layers_add_up_their_ops():
    profile = samples.profile()
    queries.save_profile(profile, samples.CONFIG)
    flops = Counter()
    for row in profile.op_rows():
        flops[row["layer"]] += row["flops"]
    layers = listings.layers(profile.id, "flops", ALL).items
    assert [(row["layer"], row["flops"]) for row in layers] == flops.most_common()
    assert sum(row["parameters"] for row in layers) == profile.parameters
    assert listings.layers(profile.id, "position", Window(2, 0)).total == len(flops)
    assert queries.profile_config(profile.id) == samples.CONFIG
