"""The part of the space that a strategy in words stands for."""

from __future__ import annotations

from dataclasses import replace

from whale.errors import InputError
from whale.ir.cluster import Cluster
from whale.ir.strategy import Outline, Strategy
from whale.planner.search.space import Arrangement


def outlined(arrangements: list[Arrangement], outline: Outline, cluster: Cluster) -> list[Arrangement]:
    def shapes(arrangement: Arrangement) -> tuple[tuple[int, ...], ...]:
        return tuple(mesh.shape for mesh in arrangement.meshes)

    if not outline.shapes:
        return arrangements
    found = [one for one in arrangements if one.stages == len(outline.shapes) and shapes(one) == outline.shapes]
    if not found:
        raise InputError(
            f"The planner makes no plan with “{outline.words}” on {cluster.name}. Use the cluster and the batch size "
            "that it was made for, or give dp, tp and pp."
        )
    return found


def with_open_keys_off(strategy: Strategy, batch_size: int) -> Strategy:
    """Only what the words leave unsaid is then searched: the devices, the cuts, the splits and the shares."""
    assert strategy.outline is not None
    return replace(
        strategy,
        **vars(strategy.savers()),
        schedule=strategy.schedule_or_default,
        interleave=strategy.interleave or 1,
        outline=replace(strategy.outline, rows=strategy.outline.rows or batch_size),
    )
