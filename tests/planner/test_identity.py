"""Two plans share an id only if they show the same."""

import json

import pytest

import whale
from tests import models
from whale.store import queries

PRICED = {"nodes": [{"device": "T4", "devices": 1, "count": 2, "price_per_hour": 1.0}]}


@pytest.fixture(scope="module")
def profile():
    return whale.profile(models.mlp)


def test_each_aim_gets_a_plan_of_its_own_and_no_stored_plan_changes(profile):
    aims = [{}, {"steps": 10}, {"steps": 100_000}, {"steps": 10, "budget": 5}, {"minimize": "cost"}, {"frontier": True}]
    plans = [whale.plan(profile, PRICED, batch_size=8, **aim) for aim in aims]
    plans.append(whale.estimate(profile, PRICED, batch_size=8, strategy=plans[0].strategy))
    assert len({plan.strategy for plan in plans}) == 1
    assert len({plan.id for plan in plans}) == len(plans)
    assert [queries.load_plan(plan.id) for plan in plans] == plans
    assert whale.plan(profile, PRICED, batch_size=8, steps=10).id == plans[1].id


def test_a_plan_that_is_priced_again_keeps_its_id_only_if_nothing_changed(profile):
    plan = whale.plan(profile, PRICED, batch_size=8, steps=10, frontier=True)
    document = json.loads(json.dumps(plan.to_dict()))
    assert whale.estimate(profile, plan=document) == plan
    assert whale.estimate(profile, plan=document, batch_size=16).id != plan.id

    document["search"]["aim"]["steps"] = 99
    edited = whale.estimate(profile, plan=document)
    assert edited.id != plan.id and edited.search.gap is None and not edited.frontier
    assert queries.load_plan(plan.id) == plan
