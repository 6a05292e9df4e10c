"""`whale cluster import`, with measured figures restated so that the cost model gives the measured times.

A cluster file holds a link's peak rate and the latency of one hop. The cost model takes its own losses off the first
and adds up the second, so a run's raw results would count both twice.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import replace

from whale.costmodel.hardware import Site
from whale.errors import InputError
from whale.inputs.catalogue import PLAIN_NODE, find_device
from whale.inputs.cluster_file import FORMAT, MAX_DEVICES, cluster_from_content
from whale.inputs.importer.census import count_nodes
from whale.inputs.importer.entries import Entry, Figure, entries_of
from whale.inputs.importer.evidence import gather
from whale.inputs.importer.imported import Imported
from whale.inputs.importer.rates import Measurement
from whale.inputs.units import parse_rate
from whale.ir.layout import Mesh

_WHERE = "The imported cluster"
_SMALL_BYTES = 8

_Node = dict[str, str | float | None]


def import_cluster(
    texts: dict[str, str],
    *,
    device: str | None = None,
    nodes: int | None = None,
    network: str | None = None,
    price_per_hour: float | None = None,
) -> Imported:
    """`texts` holds each file's text by its name. The other arguments say what the files may not."""
    if nodes is not None and not 1 <= nodes <= MAX_DEVICES:
        raise InputError(f"--nodes must be from 1 to {MAX_DEVICES}, not {nodes}.")
    if network is not None:
        parse_rate(network, "--network")
    if price_per_hour is not None and not 0 <= price_per_hour <= 1e9:
        raise InputError(f"--price-per-hour must be an amount from 0, not {price_per_hour}.")
    evidence = gather(texts)
    entries = entries_of(count_nodes(evidence, device, nodes), evidence, network and " ".join(network.split()))
    if price_per_hour is not None:
        price = Figure("price_per_hour", price_per_hour, "given: --price-per-hour")
        entries = [replace(entry, figures=(*entry.figures, price)) for entry in entries]
    guesses = (
        textwrap.shorten("".join(filter(str.isprintable, text)), 400) for text in dict.fromkeys(evidence.guesses)
    )
    imported = Imported(
        tuple(map(_fitted, entries)), tuple(evidence.understood), tuple(guesses), tuple(dict.fromkeys(evidence.remarks))
    )
    # Write nothing that cannot be read, once its missing figures are filled in.
    cluster_from_content(imported.content() | {"nodes": list(map(_readable, imported.entries))}, _WHERE, "imported")
    return imported


def _readable(entry: Entry) -> _Node:
    """A link's time does not depend on its devices' rates, so any will do where they are missing."""
    return entry.content() | ({"like": PLAIN_NODE.device.name} if entry.lacks_figures else {})


def _fitted(entry: Entry) -> Entry:
    """In this order, since each figure's time includes those before it."""
    figures = {figure.key: figure for figure in entry.figures}
    for key, fit in (("link_latency", _latency), ("link", _peak_rate), ("network_latency", _latency)):
        if key in figures and (measurement := figures[key].measurement):
            figures[key] = fit(figures[key], measurement, _readable(entry))
            entry = replace(entry, figures=tuple(figures.values()))
    return entry


def _latency(figure: Figure, run: Measurement, node: _Node) -> Figure:
    def too_long(microseconds: float) -> bool:
        site = _site(node | {figure.key: f"{microseconds} us"}, run)
        return site.all_reduce_s(_SMALL_BYTES, (0,)) > (run.least_s or 0)

    return replace(figure, value=f"{_threshold(too_long, 0.1, 1e6):.3g} us", source=f"{figure.source}; this is one hop")


def _peak_rate(figure: Figure, run: Measurement, node: _Node) -> Figure:
    size, turns = run.run.largest.size_bytes, 2 if run.collective == "all_reduce" else 1
    measured_s = turns * size * (run.ranks - 1) / run.ranks / run.bytes_per_s

    def too_fast(gigabytes_per_s: float) -> bool:
        site = _site(node | {"link": f"{gigabytes_per_s} GB/s"}, run)
        return (site.all_reduce_s if turns == 2 else site.all_gather_s)(size, (0,)) < measured_s

    # A switch that adds the values itself makes a run look faster than NVLink is.
    known = None if "like" in node else find_device(str(node["device"]))
    most = known.entry.nvlink.bytes_per_s / 1e9 if known and known.entry.nvlink else 1e4
    rate = _threshold(too_fast, 1e-3, most)
    return replace(figure, value=f"{rate:.4g} GB/s", source=f"{figure.source}; this is the peak behind it")


def _site(node: _Node, run: Measurement) -> Site:
    """The devices of the run, as the cost model sees them."""
    shape = {"devices": run.ranks // run.nodes, "count": run.nodes}
    cluster = cluster_from_content({"format": FORMAT, "nodes": [node | shape]}, _WHERE, "imported")
    return Site(cluster, Mesh(tuple(range(cluster.size)), (cluster.size,)), cluster.size)


def _threshold(is_over: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(18):  # to four digits
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_over(middle) else (middle, high)
    return high
