"""The wires that some groups of devices get when they all communicate at once.

An *island* is the devices that NVLink joins, or a node without it. A group has two levels: inside its islands, and
between them, over the network or over the PCIe of a node with bridged cards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import ceil, log2, sqrt
from typing import NamedTuple

import numpy as np

from whale.costmodel.fitted import NUMBERS
from whale.inputs.catalogue import HOPPER, find_device
from whale.ir.cluster import Cluster, Link, NodeGroup

# Assumed, apart from TCP's rate: an all-reduce over a shaped link took 1.1 to 1.2 times the ring's formula.
_ON_CPUS = {"efficiency": 0.87, "start": 0.0, "hop": 1.0, "chunk_s": 0.0}
_UNDER_A_SWITCH = 2  # assumed: so many neighbours on PCIe reach each other without the host


class Wire(NamedTuple):
    """A link as one group gets it."""

    bytes_per_s: float
    start_s: float
    hop_s: float
    chunk_s: float

    def seconds(self, hops: float, size_bytes: float) -> float:
        """Data is pipelined in chunks, and the best size of chunk adds a term that grows with the root of its time."""
        busy_s = size_bytes / self.bytes_per_s
        return hops * self.hop_s + busy_s + sqrt(busy_s * self.chunk_s)

    def slowed(self, factor: float) -> Wire:
        return Wire(self.bytes_per_s / factor, self.start_s * factor, self.hop_s * factor, self.chunk_s * factor)


class Spread(NamedTuple):
    """How groups lie on a cluster. Each part of a link is that of the group that gets the least."""

    ranks: int
    islands: int
    inside: frozenset[tuple[Link, float]]
    between: frozenset[tuple[Link, float]]  # as a whole island's members get it together
    on_gpus: bool
    switch_adds: bool  # whether NVSwitch adds up the values itself
    spans_nodes: bool


class Topology(NamedTuple):
    """The slowest of some groups of devices that communicate at once."""

    ranks: int
    islands: int
    inside: Wire
    between: Wire
    on_gpus: bool
    switch_adds: bool


def efficiency_of(link: Link, on_gpus: bool) -> float:
    """The part of a link's rate that a large collective gets."""
    return _fit(link, on_gpus)["efficiency"]


def ends_efficiency(group: NodeGroup) -> float:
    """The same for a collective of just a node's first and last GPU."""
    link = group.link
    is_direct = link.kind != "pcie" or (link.peer_access and group.devices <= _UNDER_A_SWITCH)
    return efficiency_of(link, on_gpus=True) / (1 if is_direct else 2)


def _fit(link: Link, on_gpus: bool) -> dict[str, float]:
    return NUMBERS["links"].get(link.kind, _ON_CPUS) if on_gpus else _ON_CPUS


def topology(cluster: Cluster, groups: Sequence[Sequence[int]]) -> Topology:
    return wired(spread(cluster, np.array(groups)))


def wired(found: Spread) -> Topology:
    inside = _slowest(found.inside, found.on_gpus, 1)
    between = _slowest(found.between, found.on_gpus, found.islands) if found.between else inside
    return Topology(found.ranks, found.islands, inside, between, found.on_gpus, found.switch_adds)


def _slowest(links: Iterable[tuple[Link, float]], on_gpus: bool, islands: int) -> Wire:
    """The more nodes a group spans, the more of its flows meet others between the network's switches."""
    wires = []
    for link, part in links:
        fit = _fit(link, on_gpus)
        congestion = 1 + fit.get("congestion", 0.0) * log2(max(islands, 2) / 2)
        rate = link.bytes_per_s * part * fit["efficiency"] / congestion
        wires.append(Wire(rate, link.latency_s * fit["start"], link.latency_s * fit["hop"], fit["chunk_s"]))
    rates, *delays = zip(*wires, strict=True)
    return Wire(min(rates), *map(max, delays))


def spread(cluster: Cluster, groups: np.ndarray) -> Spread:
    """`groups` has a row of devices for each group."""
    groups = np.sort(groups, axis=1)
    islands, nodes, kinds = cluster.islands(groups), cluster.nodes(groups), cluster.group_indices(groups)
    enters_island, enters_node = _changes(islands), _changes(nodes)
    leaves = (enters_island.sum(axis=1) > 1)[:, None]
    uses_network = (enters_island & enters_node).sum(axis=1)[:, None] > 1
    present = np.flatnonzero(np.bincount(kinds.ravel())).tolist()
    on_gpus = all(cluster.groups[kind].device.kind == "gpu" for kind in present)
    inside, between, switch_adds = set(), set(), True
    for kind in present:
        group, own = cluster.groups[kind], kinds == kind
        inside.add((group.link, _bus_part(group, own, groups, nodes) if group.link.kind == "pcie" else 1.0))
        switch_adds &= _switch_adds(group)
        if (own & uses_network).any():
            between.add((group.network, _network_part(group, own & uses_network, islands, nodes)))
        if group.bus and (own & enters_island & ~enters_node).any():  # a ring leaves each island by one card
            crowd = _most_on_a_node(nodes[own & leaves & enters_island])
            between.add((group.bus, min(1.0, 2 / crowd)))
    most_islands, spans_nodes = int(enters_island.sum(axis=1).max()), bool(enters_node[:, 1:].any())
    links = frozenset(inside), frozenset(between)
    return Spread(groups.shape[1], most_islands, *links, on_gpus, switch_adds, spans_nodes)


def _changes(places: np.ndarray) -> np.ndarray:
    """Which members of each group are its first in their place."""
    found = np.ones(places.shape, bool)
    found[..., 1:] = places[..., 1:] != places[..., :-1]
    return found


def _most_on_a_node(nodes: np.ndarray) -> int:
    return int(np.bincount(nodes).max())


def _bus_part(group: NodeGroup, chosen: np.ndarray, groups: np.ndarray, nodes: np.ndarray) -> float:
    """Neighbours with peer access get PCIe's whole rate. Between all others NCCL copies through the host's memory,
    so each byte crosses the host's bridge twice, and the devices that communicate share one link's rate."""
    switches = groups - (groups - nodes) % _UNDER_A_SWITCH
    if group.link.peer_access and not (chosen & _changes(switches) & ~_changes(nodes)).any():
        return 1.0
    return 1 / _most_on_a_node(nodes[chosen][np.unique(groups[chosen], return_index=True)[1]])


def _network_part(group: NodeGroup, chosen: np.ndarray, islands: np.ndarray, nodes: np.ndarray) -> float:
    """The least that a group's members in one island get together, in multiples of one node's network.

    The devices that leave a node at once share its network. NCCL sends through the card nearest to each, so a device
    gets no more than one card, and a group that has all of a node's devices uses all its cards.
    """
    rows, nodes = np.nonzero(chosen)[0], nodes[chosen]
    parts = 1 / np.maximum(np.bincount(nodes)[nodes], min(_cards(group), group.devices))
    places = np.minimum(islands[chosen], nodes)
    starts = np.flatnonzero(_changes(places) | _changes(rows))
    return round(float(np.add.reduceat(parts, starts).min()), 9)


@lru_cache(maxsize=256)
def _cards(group: NodeGroup) -> int:
    if group.network_cards or group.device.kind != "gpu" or group.network.kind != "network":
        return group.network_cards or 1
    found = find_device(group.device.name)
    generation = found.entry.generation if found else HOPPER
    return ceil(round(group.network.bytes_per_s / generation.card_bytes_per_s, 6))


@lru_cache(maxsize=256)
def _switch_adds(group: NodeGroup) -> bool:
    """Since Hopper, in the nodes of eight and the racks that have a switch."""
    found = find_device(group.device.name)
    if not (found and found.entry.nvlink and group.link.kind == "nvlink" and group.island > 4):
        return False
    return found.entry.generation.capability >= HOPPER.capability
