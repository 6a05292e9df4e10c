"""Aims and comparisons, through the routes."""

import pytest

import whale
from tests.api import samples
from tests.api.server import problem


def test_a_comparison_is_the_one_that_python_makes(server):
    plans = [server.create("/v1/estimates", **samples.request(strategy=strategy)) for strategy in ("pp=2", "dp=1")]
    found = server.get("/v1/comparisons", plan=[plan["id"] for plan in plans])
    assert found == whale.compare(*map(whale.Plan.from_dict, plans)).to_dict() and found["ranking"][1]["reasons"]
    problem(server.client.get("/v1/comparisons", params={"plan": [plans[0]["id"], "0" * 16]}), 404)


@pytest.mark.parametrize(
    ("aim", "field"),
    [
        ({"deadline": "1h"}, "steps"),
        ({"steps": 5, "deadline": "soon"}, "deadline"),
        ({"steps": 5, "budget": 1}, "budget"),
    ],
)
def test_a_wrong_aim_is_refused_with_its_field(server, aim, field):
    assert problem(server.client.post("/v1/plans", json=samples.request(**aim)), 422)["field"] == field
