"""Collectives follow the wiring: network cards, PCIe's bridges and peer access, and NVLink beyond or within a node."""

import random
from dataclasses import replace

import numpy as np
import pytest

import whale
from whale.costmodel.collectives import collective_s
from whale.costmodel.topology import topology
from whale.inputs.clusters import load_cluster
from whale.ir import records
from whale.ir.cluster import Cluster

GIB = 2**30
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def nodes(device="H100", devices=8, count=4, **more):
    return load_cluster({"nodes": [{"device": device, "devices": devices, "count": count} | more]})


def seconds(cluster, groups, kind="all_gather", size_bytes=GIB):
    return collective_s(kind, size_bytes, topology(cluster, groups))


def test_a_group_gets_the_network_cards_of_its_own_devices():
    def pair_of_nodes_s(local, **more):
        return seconds(nodes(network="800 Gbit/s", **more), [[*range(local), *range(8, 8 + local)]], "all_reduce")

    assert pair_of_nodes_s(1, network_cards=8) == pytest.approx(4 * pair_of_nodes_s(4, network_cards=8), rel=0.1)
    assert pair_of_nodes_s(1, network_cards=1) == pytest.approx(pair_of_nodes_s(8, network_cards=8), rel=0.02)
    assert pair_of_nodes_s(1) == pair_of_nodes_s(1, network_cards=2)  # an H100's usual card has 400 Gbit/s


def test_nvlink_works_while_the_network_does():
    alone_s, across_s = (seconds(nodes(network="12800 Gbit/s"), [range(n)], "all_reduce") for n in (8, 16))
    assert across_s == pytest.approx(alone_s, rel=0.1)


def test_a_ring_takes_all_but_one_piece_through_each_nodes_network():
    found_s = seconds(nodes(network="10 Gbit/s"), [range(16)])
    assert 1 < found_s / (GIB * 15 / 16 / 1.25e9) < 1.15


def test_pcie_is_shared_by_all_that_go_through_the_host():
    pairs = [[0, 1], [2, 3]]
    direct, through_host = (nodes("L40S", 4, 1, peer_access=access) for access in (True, False))
    assert seconds(direct, pairs) == seconds(direct, pairs[:1])
    assert seconds(direct, [[0, 2]]) == pytest.approx(2 * seconds(direct, pairs), rel=0.02)
    assert seconds(through_host, pairs[:1]) == pytest.approx(2 * seconds(direct, pairs), rel=0.02)
    assert seconds(through_host, pairs) == pytest.approx(4 * seconds(direct, pairs), rel=0.02)


def test_a_card_without_peer_access_says_so_and_can_be_given_it():
    assert "no peer access" in " ".join(nodes("T4", 4).assumptions)
    assert "without peer access" in load_cluster("4xRTX-4090").assumptions[0]
    assert nodes("T4", 4, peer_access=True).groups[0].link.peer_access


def test_a_bridge_joins_only_its_own_cards():
    bridged, plain = nodes("H100-NVL", 4, 1, link="nvlink"), nodes("H100-NVL", 4, 1)
    pairs = [[0, 1], [2, 3]]
    assert 5 * seconds(bridged, pairs) < seconds(bridged, [range(4)]) < seconds(plain, [range(4)])


@pytest.mark.parametrize(("count", "domain"), [(4, 4), (8, 8), (72, 72), (256, 64)])
def test_nvlink_joins_a_rack(count, domain):
    for cluster in (load_cluster(f"{count}xGB200"), nodes("GB200", 4, count // 4)):
        assert cluster.groups[0].island == domain
        assert records.from_json(Cluster, records.to_json(cluster), "The cluster") == cluster


def test_a_rack_is_far_quicker_than_its_nodes_alone():
    rack, apart = nodes("GB200", 4, 32), nodes("GB200", 4, 32, nvlink_domain=4)
    assert 5 * seconds(rack, [range(64)], "all_to_all") < seconds(apart, [range(64)], "all_to_all")
    assert seconds(rack, [range(128)], "all_to_all") > 3 * seconds(rack, [range(64)], "all_to_all")


def test_islands_start_anew_in_each_group_and_each_node():
    racks, bridged = nodes("GB200", 4, 3, nvlink_domain=8), nodes("A40", 3, 2, link="nvlink")
    mixed = replace(racks, groups=racks.groups + bridged.groups)
    assert mixed.islands(np.arange(18)).tolist() == [0] * 8 + [8] * 4 + [12, 12, 14, 15, 15, 17]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"nvlink_domain": 12}, "whole nodes of 8"),
        ({"nvlink_domain": 0}, "nvlink_domain"),
        ({"link": "pcie", "nvlink_domain": 2}, "Add `link: nvlink`"),
        ({"network_cards": 0}, "network_cards"),
        ({"peer_access": "sometimes"}, "peer_access"),
    ],
)
def test_impossible_wiring_is_refused(node, cause):
    with pytest.raises(whale.InputError, match=cause):
        nodes(**node)


def test_no_smaller_message_is_faster_by_the_byte():
    """The planner's bounds rely on it."""
    rng = random.Random(0)
    clusters = [nodes(), nodes("T4", 4, 8), nodes("GB200", 4, 8, nvlink_domain=8), nodes("A40", 8, 4, link="nvlink")]
    for _ in range(200):
        cluster, kind, width = rng.choice(clusters), rng.choice(KINDS), rng.choice((2, 4, 8, 16))
        table = np.arange(32).reshape(width, -1)
        where = topology(cluster, rng.choice((table.T, table.reshape(-1, width))))
        small = 2 ** rng.uniform(3, 32)
        small_s, large_s = (collective_s(kind, size, where) for size in (small, 3 * small))
        assert small_s < large_s <= 3 * small_s
