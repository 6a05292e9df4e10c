"""A collective's time: the best of the algorithms that NCCL has for it.

Each is some hops of latency and some time on the wire. NCCL pipelines the two levels of a group, so the slower of
them sets the pace. docs/cost-model.md has the formulas.
"""

from __future__ import annotations

from math import ceil, log2

from whale.costmodel.fitted import NUMBERS
from whale.costmodel.topology import Topology, efficiency_of
from whale.ir.instructions import MoveKind

__all__ = ["collective_s", "efficiency_of", "softly_most"]

_SHARPNESS = 4  # the best of 3, 4, 6 and 10 for a host and its GPU, on the published single-node sweeps
_SWITCH_HOPS = 7  # assumed: what goes to many peers at once waits no longer than in a node of eight


def softly_most(one_s: float, other_s: float) -> float:
    """The time of two things that run in step. Both paces vary, so when they are close, each waits for the other."""
    return float((one_s**_SHARPNESS + other_s**_SHARPNESS) ** (1 / _SHARPNESS))


def collective_s(kind: MoveKind, size_bytes: float, where: Topology) -> float:
    """`size_bytes` is the whole buffer, as in nccl-tests."""
    if where.ranks == 1:
        return 0.0
    start_s = max(where.inside.start_s, where.between.start_s)
    if kind == "send":
        return start_s + where.between.seconds(1, size_bytes)
    if kind == "all_to_all":
        return start_s + _pairwise_s(size_bytes, where)
    turns = 1 if kind in ("all_gather", "reduce_scatter") else 2
    choices = [_ring_s(size_bytes, where, turns)]
    if turns == 2:
        choices.append(_tree_s(size_bytes, where))
    if not where.on_gpus or where.ranks == where.islands:
        choices.append(_hierarchy_s(size_bytes, where, turns))
    return start_s + min(choices)


def _pipelined_s(where: Topology, inside_bytes: float, between_bytes: float) -> float:
    inside_s = where.inside.seconds(0, inside_bytes) if where.ranks > where.islands else 0.0
    between_s = where.between.seconds(0, between_bytes) if where.islands > 1 else 0.0
    return softly_most(inside_s, between_s) if where.on_gpus else max(inside_s, between_s)


def _ring_s(size_bytes: float, where: Topology, turns: int) -> float:
    """Every piece goes once round all ranks for a gather, and twice for an all-reduce."""
    ranks, islands = where.ranks, where.islands
    sent = turns * size_bytes * (ranks - 1) / ranks
    hops_s = (islands - 1) * where.between.hop_s + (ranks - islands) * where.inside.hop_s
    return turns * hops_s + _pipelined_s(where, sent, sent)


def _tree_s(size_bytes: float, where: Topology) -> float:
    """Up and down a chain in each island, or its switch, and two binary trees of islands that each carry half.

    Two islands exchange the buffer just once.
    """
    hops, inside_bytes = 2 * (where.ranks / where.islands - 1), 2 * size_bytes
    if where.switch_adds:
        inside_bytes = size_bytes * NUMBERS["links"]["nvlink"]["in_switch"]
        hops = min(hops, 2 * _SWITCH_HOPS)
    hops_s = hops * where.inside.hop_s + 2 * ceil(log2(where.islands)) * where.between.hop_s
    return hops_s + _pipelined_s(where, inside_bytes, size_bytes * min(where.islands - 1, 2))


def _hierarchy_s(size_bytes: float, where: Topology, turns: int) -> float:
    """Rings inside the islands, and between them only what the others lack, in a logarithmic number of steps.

    NCCL has this only for groups with one rank in each island.
    """
    local, islands = where.ranks / where.islands, where.islands
    inside_s = where.inside.seconds(turns * (local - 1), turns * size_bytes * (local - 1) / local)
    between_s = where.between.seconds(turns * ceil(log2(islands)), turns * size_bytes * (islands - 1) / islands)
    return inside_s + between_s


def _pairwise_s(size_bytes: float, where: Topology) -> float:
    """Each rank holds the buffer, and sends every other its piece. An island's ranks share the way out."""
    local, piece = where.ranks / where.islands, size_bytes / where.ranks
    inside_s = where.inside.seconds(min(local - 1, _SWITCH_HOPS), piece * (local - 1))
    return max(inside_s, where.between.seconds(where.islands - 1, piece * local * (where.ranks - local)))
