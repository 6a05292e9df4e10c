"""Meshes with axes for the context, the experts and ZeRO's groups, and shards that are a piece of every run."""

import random
from itertools import product
from math import prod

import pytest

from whale.errors import InputError
from whale.ir.axes import Division, read_roles
from whale.ir.layout import Mesh, Placement, boxes, extent, unfolded
from whale.ir.schedule import Action, make_schedule


@pytest.mark.parametrize(
    ("dp", "tp", "division", "axes"),
    [
        (8, 2, Division(), {}),
        (8, 1, Division(ep=4), {"dp": 2, "dp+ep": 4, "tp": 1}),
        (1, 2, Division(ep=2), {"dp": 1, "tp+ep": 2}),
        (4, 2, Division(cp=2, ep=8, etp=1), {"dp": 2, "dp+ep": 2, "cp+ep": 2, "tp+ep": 2}),
        (8, 1, Division(cp=2, shard_group=4), {"dp": 4, "dp+zero": 2, "cp+zero": 2, "tp+zero": 1}),
    ],
)
def test_groups_take_neighbouring_devices(dp, tp, division, axes):
    mesh = Mesh.of(range(64), dp, tp, division)
    assert dict(zip(map(str, mesh.roles), mesh.shape, strict=False)) == axes


def test_every_mesh_that_can_be_made_has_its_degrees_and_is_read_back_from_a_plan():
    made = 0
    for dp, tp, cp, ep, etp, group in product((1, 2, 6), (1, 2), (1, 2, 3), (1, 2, 3, 4), (None, 1), (None, 2, 3)):
        try:
            mesh = Mesh.of(range(36), dp, tp, Division(cp, ep, etp, group))
        except InputError:
            continue
        made += 1
        assert (mesh.dp, mesh.tp, mesh.cp, mesh.division.ep, prod(mesh.shape)) == (dp, tp, cp, ep, dp * tp * cp)
        assert Mesh.of(range(36), dp, tp, mesh.division) == mesh
        assert read_roles(tuple(map(str, mesh.roles)), mesh.shape, "Stage 0") == mesh.roles
    assert made > 100


@pytest.mark.parametrize("names", [("dp", "xp", "tp"), ("tp", "cp", "dp"), ("dp", "tp"), ("dp+ep", "dp", "tp")])
def test_axes_that_no_strategy_gives_are_refused(names):
    with pytest.raises(InputError, match="Stage 0 has the axes"):
        read_roles(names, (2, 2, 2), "Stage 0")


def test_pieces_of_runs_are_as_large_as_their_boxes_in_the_unfolded_tensor():
    chance = random.Random(0)
    for _ in range(50):
        rows, length, mesh = chance.randint(2, 5), chance.randint(6, 9), Mesh(tuple(range(12)), (2, 3, 2))
        piece = Placement("sharded", 0, length, length)
        layout = (Placement("sharded", 0, rows), piece, chance.choice([piece, Placement("sharded", 1, 4)]))
        shape, (plain,) = unfolded((rows * length, 4), [layout])
        sizes = [prod(extent(bounds)) for bounds in boxes((rows * length, 4), layout, mesh)]
        assert sizes == [prod(extent(bounds)) for bounds in boxes(shape, plain, mesh)]
        assert sum(sizes) == rows * length * 4


@pytest.mark.parametrize(("meshes", "turns", "count"), list(product((2, 4), (1, 2), (1, 3, 8))))
def test_zero_bubble_makes_every_gradient_and_holds_no_more_than_the_first_stage_of_1f1b(meshes, turns, count):
    stages = meshes * turns
    sources = [[stage - 1] * (stage > 0) for stage in range(stages)]
    ours, plain = (make_schedule(name, sources, meshes, count) for name in ("zero_bubble", "1f1b"))
    put_off = {Action("weights", stage, number) for stage in range(1, stages) for number in range(count)}
    assert set(ours.walk()) == set(plain.walk()) | put_off
    assert max(ours.peak(mesh, [1] * stages) for mesh in range(meshes)) == plain.peak(0, [1] * stages)
