"""A kernel's time stays physical for shapes and devices that no timing has, and a collective's for any group."""

import itertools
from dataclasses import replace

import pytest

from whale.costmodel import kernels
from whale.costmodel.collectives import collective_s
from whale.costmodel.kernels import Product
from whale.costmodel.topology import topology
from whale.inputs.catalogue import CATALOGUE
from whale.inputs.clusters import load_cluster

GPUS = [entry.device for entry in CATALOGUE.values() if entry.device.kind == "gpu"]
UNKNOWN = replace(CATALOGUE["H100"].device, name="Z1", float16_flops_per_s=9e15, memory_bytes_per_s=2e13)


def product(batch, m, n, k):
    return Product(batch, m, n, k, 2 * batch * (m * n + n * k + m * k))


@pytest.mark.parametrize("device", [*GPUS, UNKNOWN], ids=lambda device: device.name)
def test_no_product_beats_the_datasheet_and_a_large_one_comes_close(device):
    rates = kernels.rates_of(device, "float16")
    for shape in itertools.product((1, 4096), *[(1, 72, 4096, 2**21)] * 3):
        found = product(*shape)
        limit_s = max(found.flops / device.float16_flops_per_s, found.bytes / device.memory_bytes_per_s)
        assert limit_s < kernels.product_s(rates, found) < 25 * limit_s
    large = product(1, 16384, 16384, 16384)
    assert 0.5 < large.flops / kernels.product_s(rates, large) / device.float16_flops_per_s < 0.97


def test_small_and_unaligned_products_reach_less():
    rates = kernels.rates_of(CATALOGUE["A100-80GB"].device, "float16")

    def reached(*shape):
        return product(1, *shape).flops / kernels.product_s(rates, product(1, *shape))

    assert reached(8192, 8192, 8192) > reached(1024, 1024, 1024) > reached(128, 1024, 1024)
    assert reached(8192, 8192, 8192) > 2 * reached(8192, 8191, 8192)


def cluster(**node):
    return load_cluster({"nodes": [{"device": "A100-80GB", "devices": 8, "count": 4} | node]})


def all_reduce_s(size_bytes, groups, **node):
    return collective_s("all_reduce", size_bytes, topology(cluster(**node), groups))


def test_a_large_all_reduce_over_nvlink_reaches_the_known_bus_bandwidth():
    assert 2**32 * 2 * 7 / 8 / all_reduce_s(2**32, [range(8)]) == pytest.approx(230e9, rel=0.1)


def test_groups_that_leave_a_node_together_share_its_network():
    columns = [range(first, 32, 8) for first in range(8)]
    alone, together = (all_reduce_s(2**30, groups, network="100 Gbit/s") for groups in (columns[:1], columns))
    assert together / alone == pytest.approx(8, rel=0.05)


def test_only_what_other_nodes_lack_crosses_a_slow_network():
    # A flat ring would send 2 x 15/16 of the buffer over each node's network, and the tree sends it once.
    assert all_reduce_s(2**30, [range(16)], network="10 Gbit/s") == pytest.approx(2**30 / 1.25e9, rel=0.15)


def test_latency_grows_with_the_logarithm_of_the_nodes():
    few, many = (all_reduce_s(8, [range(8 * count)], count=count) for count in (16, 256))
    assert few < many < 2.1 * few


def test_pcie_is_slower_than_nvlink_and_slower_still_when_crowded():
    pair, crowd = (all_reduce_s(2**28, [range(count)], link="pcie") for count in (2, 8))
    assert crowd > 2 * pair > 10 * all_reduce_s(2**28, [range(2)])
