"""A plan's cluster as the shortest text that a person can edit and send again."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace

from whale.errors import InputError
from whale.inputs.cluster_file import cluster_from_content
from whale.inputs.clusters import from_shorthand
from whale.ir.cluster import Cluster, NodeGroup

_Node = dict[str, str | float]


def cluster_text(cluster: Cluster) -> str:
    """Its shorthand, or a cluster file without the figures that the catalogue supplies."""
    with suppress(InputError):
        if cluster.is_local or from_shorthand(cluster.name).groups == cluster.groups:
            return cluster.name
    lines = [f"name: {_scalar(cluster.name)}", "nodes:"]
    for group in cluster.groups:
        entries = (f"{key}: {_scalar(value)}" for key, value in _shortest(group).items())
        lines.append("  - " + "\n    ".join(entries))
    return "\n".join(lines)


def _shortest(group: NodeGroup) -> _Node:
    """Drop each figure without which the node is read as the same."""
    node: _Node = {"device": group.device.name, "devices": group.devices, "count": group.count}
    figures = dict(_figures(group))
    whole = _read(node | figures)
    for key in list(figures) if whole else ():
        fewer = {name: value for name, value in figures.items() if name != key}
        if _read(node | fewer) == whole:
            figures = fewer
    return node | figures


def _figures(group: NodeGroup) -> Iterator[tuple[str, str | float]]:
    device = group.device
    yield "link", _link(group)
    yield "link_latency", f"{group.link.latency_s * 1e6:.12g} us"
    yield "network", f"{group.network.bytes_per_s * 8 / 1e9:.12g} Gbit/s"
    yield "network_latency", f"{group.network.latency_s * 1e6:.12g} us"
    yield "memory", _size(device.memory_bytes)
    yield "memory_bandwidth", f"{device.memory_bytes_per_s / 1e9:.12g} GB/s"
    for dtype in ("float32", "float16", "bfloat16"):
        if rate := getattr(device, f"{dtype}_flops_per_s"):
            yield f"{dtype}_tflops", rate / 1e12
    if group.shared_cores:
        yield "cores", group.shared_cores
    if group.host_memory_bytes:
        yield "host_memory", _size(group.host_memory_bytes)
    if group.price_per_hour is not None:
        yield "price_per_hour", group.price_per_hour


def _link(group: NodeGroup) -> str:
    node: _Node = {"device": group.device.name, "devices": group.devices}
    named = _group(node | {"link": group.link.kind})
    is_usual = named is not None and named.link.bytes_per_s == group.link.bytes_per_s
    return group.link.kind if is_usual else f"{group.link.bytes_per_s / 1e9:.12g} GB/s"


def _group(node: _Node) -> NodeGroup | None:
    try:
        return cluster_from_content({"nodes": [node]}, "The cluster", "cluster").groups[0]
    except InputError:
        return None


def _read(node: _Node) -> object:
    """The node's figures, without the source and the rounding that tell a typed one from the catalogue's."""
    if (group := _group(node)) is None:
        return None
    figures = asdict(replace(group, device=replace(group.device, source="")))
    return json.loads(json.dumps(figures), parse_float=lambda number: float(f"{float(number):.10g}"))


def _size(size_bytes: int) -> str:
    unit, power = next(
        (unit, power) for unit, power in (("GiB", 30), ("MiB", 20), ("B", 0)) if size_bytes % 2**power == 0
    )
    return f"{size_bytes >> power} {unit}"


def _scalar(value: str | float) -> str:
    if not isinstance(value, str):
        return f"{value:.12g}"
    is_plain = re.fullmatch(r"\w[\w ./+-]*\w", value) and not re.fullmatch(
        r"(?i)[\d_.e+-]+|true|false|null|yes|no|on|off", value
    )
    return value if is_plain else json.dumps(value, ensure_ascii=False)
