import itertools
import random

import numpy as np
import pytest

from whale.errors import InputError
from whale.inputs.strategy import read_strategy
from whale.ir.layout import PARTIAL, REPLICATED, Ends, Mesh, Placement, apportion, boxes, route
from whale.ir.schedule import SCHEDULES, Action, Schedule, make_schedule
from whale.ir.strategy import Strategy


def slices(bounds):
    return tuple(slice(*span) for span in bounds)


def test_any_route_gives_each_device_exactly_its_box():
    draw, shape = random.Random(0), (10, 12)
    whole = np.arange(120.0).reshape(shape)
    placements = [REPLICATED, Placement("sharded", 0, 5), Placement("sharded", 1, 12)]
    for _ in range(300):
        shapes = [(draw.randint(1, 3), draw.randint(1, 3)) for _ in range(2)]
        here, there = (Mesh(tuple(range(rows * columns)), (rows, columns)) for rows, columns in shapes)
        source, target = tuple(draw.choices([*placements, PARTIAL], k=2)), tuple(draw.choices(placements, k=2))
        terms = np.prod([size for size, placement in zip(here.shape, source, strict=True) if placement == PARTIAL])
        arrived = np.zeros((len(there.devices), *shape))
        pieces = route(shape, source, here, target, there, Ends((), tuple(range(len(there.devices)))))
        own = route(shape, source, here, target, there, Ends((0,), (0,)))
        assert own == tuple(piece for piece in pieces if 0 in (piece.source, piece.target))
        for piece in pieces:
            held = boxes(shape, source, here)[piece.source]
            assert all(a <= c and d <= b for (a, b), (c, d) in zip(held, piece.bounds, strict=True))
            arrived[piece.target][slices(piece.bounds)] += whole[slices(piece.bounds)] / terms
        for rank, bounds in enumerate(boxes(shape, target, there)):
            expected = np.zeros(shape)
            expected[slices(bounds)] = whole[slices(bounds)]
            np.testing.assert_allclose(arrived[rank], expected)


def test_uneven_shards_keep_their_parts_whole():
    heads = (Placement("sharded", 0, 4),)
    assert boxes((32,), heads, Mesh((0, 1, 2), (3,))) == [((0, 16),), ((16, 24),), ((24, 32),)]


@pytest.mark.parametrize(("name", "in_flight"), [("1f1b", [3, 2, 1]), ("gpipe", [5, 5, 5]), ("eager_1f1b", [5, 3, 1])])
def test_schedules_run_each_pass_once_and_bound_the_activations(name, in_flight):
    schedule = make_schedule(name, [[], [0], [0, 1]], 3, 5)
    assert len(set(schedule.walk())) == 3 * 2 * 5 + 2
    assert [schedule.peak(mesh, [1, 1, 1]) for mesh in range(3)] == in_flight


def test_no_interleaved_schedule_deadlocks_even_with_skips():
    for name, meshes, turns, count in itertools.product(SCHEDULES, (2, 3, 4), (1, 2, 3), range(1, 14)):
        stages = meshes * turns
        schedule = make_schedule(name, [range(stage) for stage in range(stages)], meshes, count)
        put_off = (stages - 1) * count if SCHEDULES[name].defers else 0
        assert len(set(schedule.walk())) == 2 * stages * count + put_off + stages - 1


def test_a_schedule_that_would_deadlock_is_refused():
    eager = tuple(Action(kind, 0, number) for number in range(2) for kind in ("forward", "backward"))
    patient = tuple(Action(kind, 1, number) for kind in ("forward", "backward") for number in range(2))
    with pytest.raises(InputError, match="stage 0 waits forever to run the backward pass of micro-batch 0"):
        Schedule((eager, patient), ((), (0,))).check()


def test_a_strategy_reads_the_same_however_it_is_typed():
    clean = Strategy(dp=2, pp=2, micro_batch_size=4, schedule="gpipe", layers=(1, 3))
    assert read_strategy(" DP = 2, micro-batch-size=4; schedule=GPipe layers=1 : 3,") == clean
    assert read_strategy({"dp": 2, "micro_batch_size": 4, "schedule": "gpipe", "layers": [1, 3]}) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dp=0", "whole number from 1"),
        ("dp=2,dp=4", "twice"),
        ("dp", "has no value"),
        ("microbatch_size=2", "Did you mean micro_batch_size"),
        ("schedule=zigzag", "schedule=1f1b or gpipe"),
        ("pp=3,layers=1:1", "lists 2 stages"),
    ],
)
def test_a_bad_strategy_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read_strategy(text)


def test_shares_divide_a_dim_by_weight_and_leave_no_device_without_a_part():
    assert apportion(12, (100, 50)) == (8, 4) and apportion(3, (100, 1, 1)) == (1, 1, 1)
    assert apportion(2, (1, 9, 1)) == (0, 2, 0)
    mesh, split = Mesh((0, 1, 2, 3), (2, 2), ((9, 1), ())), Placement("sharded", 0, 6)
    assert boxes((12,), (split, split), mesh) == [((0, 4),), ((4, 8),), ((8, 10),), ((10, 12),)]
