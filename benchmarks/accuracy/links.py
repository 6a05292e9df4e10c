"""Fit each kind of link's efficiency and latency to the collective timings."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.accuracy.fitting import fit
from benchmarks.accuracy.tables import entry_of, read_rows
from whale.costmodel.collectives import collective_s
from whale.costmodel.fitted import NUMBERS
from whale.costmodel.topology import topology
from whale.ir.cluster import Cluster, NodeGroup

KINDS = {"send_recv": "send"}
# Each node's network in Gbit/s, as the cloud states it. The other two-node timings are of unknown networks.
NETWORKS = {"p4de.24xlarge": 400, "p5.48xlarge": 3200}
PRIORS = {
    "nvlink": {"efficiency": 0.75, "start": 2.0, "hop": 0.3, "chunk_s": 1e-5, "in_switch": 1.3},
    "pcie": {"efficiency": 0.7, "start": 1.0, "hop": 0.3, "chunk_s": 1e-6},
    "network": {"start": 2.0, "hop": 1.0, "chunk_s": 1e-5},
}
# How hard each kind is held to its priors. Two of the three PCIe systems have bridges, and say little of its latency.
PULLS = {"nvlink": 0.1, "pcie": 0.4, "network": 0.1}
# Two clouds' networks cannot tell a network's efficiency from what its large chunks lose, so that one is assumed.


class Timing(NamedTuple):
    system: str
    cluster: Cluster
    kind: str
    size_bytes: float
    seconds: float

    @property
    def link(self) -> str:
        group = self.cluster.groups[0]
        return "network" if group.count > 1 else "pcie" if group.island < group.devices else group.link.kind


def read_timings(folder: Path) -> list[Timing]:
    found = []
    for row in read_rows(folder, "collectives"):
        entry, nodes, devices = entry_of(row["gpu"]), int(row["nodes"]), int(row["ranks_per_node"])
        if row["collective"] in ("broadcast", "reduce") or (nodes > 1 and row["system"] not in NETWORKS):
            continue
        network = replace(entry.network, bytes_per_s=NETWORKS.get(row["system"], 8) * 1e9 / 8)
        group = NodeGroup(entry.device, devices, nodes, entry.link, network)
        if "pairwise" in row["system"]:  # PCIe cards under bridges
            card = entry_of(f"{row['gpu']}-PCIe")
            group = NodeGroup(card.device, devices, 1, card.bridge, network, nvlink_domain=2, bus=card.bus)
        cluster = Cluster("", (group,))
        kind = KINDS.get(row["collective"], row["collective"])
        found.append(Timing(row["system"], cluster, kind, float(row["size_bytes"]), float(row["time_us"]) / 1e6))
    return found


def log_errors(timings: list[Timing], links: dict) -> np.ndarray:
    with mock.patch.dict(NUMBERS, links=links):
        where = {cluster: topology(cluster, [range(cluster.size)]) for cluster in {t.cluster for t in timings}}
    return np.log([collective_s(t.kind, t.size_bytes, where[t.cluster]) / t.seconds for t in timings])


def fit_links(timings: list[Timing]) -> dict:
    """NVLink comes first, since the timings over networks also use it."""
    links = {kind: NUMBERS["links"][kind] | prior for kind, prior in PRIORS.items()}
    for kind in PRIORS:
        links[kind] = _fit_link([timing for timing in timings if timing.link == kind], links, kind)
    return links


def _fit_link(timings: list[Timing], links: dict, kind: str) -> dict:
    def numbers(values: np.ndarray) -> dict:
        pairs = zip(PRIORS[kind], np.exp(values), strict=True)
        return links[kind] | {key: float(f"{value:.4g}") for key, value in pairs}

    start = np.log(list(PRIORS[kind].values()))
    return numbers(fit(lambda values: log_errors(timings, links | {kind: numbers(values)}), start, PULLS[kind]))


def score_links(folder: Path) -> list[tuple[str, int, float, float]]:
    """For each kind of link, with each system left out in turn: the timings, and the error of all and from 16 MiB."""
    timings, found = read_timings(folder), {kind: [] for kind in PRIORS}
    for system in sorted({timing.system for timing in timings}):
        held = [timing for timing in timings if timing.system == system]
        errors = np.abs(np.expm1(log_errors(held, fit_links([t for t in timings if t.system != system]))))
        for timing, error in zip(held, errors, strict=True):
            found[timing.link].append((error, timing.size_bytes >= 2**24))
    return [
        (kind, len(pairs), np.mean([e for e, _ in pairs]), np.mean([e for e, large in pairs if large]))
        for kind, pairs in found.items()
    ]
