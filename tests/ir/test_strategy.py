"""The table of strategy keys, against the records that repeat its names."""

from dataclasses import fields
from typing import get_args

import pytest

from whale.inputs.strategy import read_strategy
from whale.ir.plan import Plan
from whale.ir.schedule import SCHEDULES, ScheduleName
from whale.ir.strategy import KEYS, Savers, Strategy, as_text

NO_KEYS = {"layer_pins", "outline"}


def names(record):
    return {field.name for field in fields(record)}


def test_each_key_is_a_field_of_a_strategy_and_each_saver_one_of_a_plan():
    assert {name for name, key in KEYS.items() if key.takes != "layer names"} == names(Strategy) - NO_KEYS
    assert names(Savers) <= names(Plan) & set(KEYS)
    assert not Savers().in_use()
    assert tuple(SCHEDULES) == get_args(ScheduleName)


@pytest.mark.parametrize("name", [name for name, key in KEYS.items() if key.takes == "choice"])
def test_each_choice_is_read_as_it_is_written(name):
    for choice in KEYS[name].choices:
        assert read_strategy(f"{name}={as_text(choice)}") == Strategy(**{name: choice})
