"""The fields of a cluster file. Whatever a file leaves out comes from the catalogue and is listed as assumed."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from whale.errors import InputError
from whale.inputs.catalogue import PLAIN_NODE, Entry, Found, find_device, unknown_device
from whale.inputs.documents import Bytes, BytesPerSecond, Count, Document, Name, Number, OpenDocument, Seconds
from whale.inputs.units import format_bits_rate, format_bytes_rate, format_size, parse_rate, parse_size
from whale.ir.cluster import Cluster, Device, Link, NodeGroup
from whale.ir.records import naming

FORMAT = 1
MAX_DEVICES = 2**20
MAX_ENTRIES = 4096

_SPEED_KEYS = ("memory_bandwidth", "float32_tflops", "float16_tflops", "bfloat16_tflops")
_Tflops = Annotated[Number, Field(ge=1e-6, le=1e6)]


class _Node(Document):
    """An entry of the list under `nodes`. docs/clusters.md explains each field."""

    device: Name
    devices: Annotated[Count, Field(le=1024)]
    count: Annotated[Count, Field(le=MAX_DEVICES)] = 1
    link: object = None  # a word or a rate
    nvlink_domain: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    peer_access: bool | None = None
    network: BytesPerSecond | None = None
    network_cards: Annotated[Count, Field(le=1024)] | None = None
    memory: object = None  # kept as typed, since a size in GB gets a note
    price_per_hour: Number | None = None
    link_latency: Seconds | None = None
    network_latency: Seconds | None = None
    cores: Annotated[Count, Field(le=4096)] | None = None
    host_memory: Bytes | None = None
    like: Name | None = None
    memory_bandwidth: BytesPerSecond | None = None
    float32_tflops: _Tflops | None = None
    float16_tflops: _Tflops | None = None
    bfloat16_tflops: _Tflops | None = None

    synonyms: ClassVar = {
        **dict.fromkeys(("gpu", "type", "name"), "device"),
        **dict.fromkeys(("gpus", "gpus_per_node", "devices_per_node"), "devices"),
        **dict.fromkeys(("nodes", "num_nodes"), "count"),
        **dict.fromkeys(("price", "cost"), "price_per_hour"),
        **dict.fromkeys(("tflops", "fp32_tflops"), "float32_tflops"),
        **{"fp16_tflops": "float16_tflops", "bf16_tflops": "bfloat16_tflops"},
        **{"interconnect": "link", "bandwidth": "network", "latency": "network_latency"},
    }

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory, "memory")


class _Version(OpenDocument):
    format: Count = FORMAT  # read before the other keys, which a newer format may have added to


class _File(Document):
    format: Count = FORMAT
    name: Name | None = None
    nodes: list[object]
    assumptions: tuple[Name, ...] = ()

    synonyms: ClassVar = {"hosts": "nodes", "version": "format"}

    @classmethod
    def check_other_key(cls, key: str, known: list[str], given: Collection[str]) -> None:
        if key in _Node.model_fields:
            raise InputError(f"{key} describes a node. Move it into an entry of the list under 'nodes'.")
        super().check_other_key(key, known, given)

    @field_validator("nodes", "assumptions", mode="before")
    @classmethod
    def _is_short_list(cls, entries: object) -> object:
        if not isinstance(entries, list | tuple):
            raise ValueError("write a list, with each entry starting '- '.")
        if len(entries) > MAX_ENTRIES:
            raise ValueError(f"it is over the limit of {MAX_ENTRIES} entries. Give equal nodes a count.")
        return entries


def cluster_from_content(content: object, where: str, default_name: str) -> Cluster:
    with naming(where):
        if (version := _Version.model_validate(content).format) > FORMAT:
            raise InputError(f"format is {version}, and this Whale reads format {FORMAT}. Upgrade whale-planner.")
        document = _File.model_validate(content)
        if not document.nodes:
            raise InputError("nodes is empty: write a list with an entry for each kind, each starting '- device:'.")
    assumptions, groups, assumed_networks = list(document.assumptions), [], []
    for index, entry in enumerate(document.nodes):
        with naming(f"{where}, nodes[{index}]"):
            node = _Node.model_validate(entry)
            group = _group(node, assumptions)
        groups.append(group)
        if node.network is None:
            rate = format_bits_rate(group.network.bytes_per_s)
            assumed_networks.append(f"Each {group.device.name} node has a network of {rate}.")
    if sum(group.count for group in groups) > 1:
        assumptions += assumed_networks
    cluster = Cluster(document.name or default_name, tuple(groups), tuple(dict.fromkeys(assumptions)))
    if cluster.is_local:  # that name would put this machine's measurements in the place of the file's figures
        cluster = replace(cluster, name=f"file {cluster.name}")
    return within_limit(cluster, where)


def within_limit(cluster: Cluster, where: str) -> Cluster:
    if cluster.size > MAX_DEVICES:
        raise InputError(f"{where} has {cluster.size} devices, over the limit of {MAX_DEVICES}. Check each count.")
    return cluster


def find_part(name: str, memory_bytes: int | None) -> Found | None:
    """As `find_device`, with the memory to settle a vague name: an A100 with 79 GiB is the faster 80 GB part."""
    found = find_device(name)
    if not found or not found.notes or not memory_bytes:
        return found
    # The driver and ECC take up to a tenth of the nominal size.
    gibibytes = memory_bytes / 2**30
    sizes = range(math.floor(gibibytes), math.ceil(min(gibibytes / 0.9, 1024)) + 1)
    return next(filter(None, (find_device(f"{name}-{size}GB") for size in sizes)), found)


def _group(node: _Node, assumptions: list[str]) -> NodeGroup:
    entry = _entry(node, assumptions)
    device = _device(node, entry.device)
    if entry.is_mig_slice:
        if node.devices > 1:
            raise InputError(
                f"devices is {node.devices}: NCCL cannot join the MIG slices of a node. Write 1, or turn MIG off."
            )
        assumptions.append(f"{device.name} has its share of the whole GPU's rates.")
    if node.link is None and node.devices > 1:
        rate = format_bytes_rate(entry.link.bytes_per_s)
        assumptions.append(f"{device.name} devices in a node are joined by {entry.link_name} at {rate}.")
    if node.memory is None and device.kind == "cpu":
        assumptions.append(f"Each cpu device has {format_size(device.memory_bytes)} of memory.")
    if re.search(r"\d\s*[gt]b\s*$", str(node.memory), re.I):
        typed, size = " ".join(str(node.memory).split()), format_size(device.memory_bytes)
        assumptions.append(f"{typed} of memory is decimal, so {size}. A GPU's nominal size is in GiB.")
    if node.cores and device.kind != "cpu":
        raise InputError("cores counts the cores that cpu devices share. Remove it from a node of GPUs.")
    link, network = _link(node.link, entry), entry.network
    bus = entry.bus if node.peer_access is None else replace(entry.bus, peer_access=node.peer_access)
    if link.kind == "pcie":
        link = replace(link, peer_access=bus.peer_access)
        if node.peer_access is None and node.devices > 1 and not link.peer_access:
            assumptions.append(f"{device.name} devices have no peer access, and exchange through the host's memory.")
    domain = _nvlink_domain(node, entry, link, assumptions)
    return NodeGroup(
        device=device,
        devices=node.devices,
        count=node.count,
        link=replace(link, latency_s=node.link_latency or link.latency_s),
        network=Link(node.network or network.bytes_per_s, node.network_latency or network.latency_s, network.kind),
        price_per_hour=node.price_per_hour,
        shared_cores=node.cores,
        host_memory_bytes=node.host_memory,
        nvlink_domain=domain,
        bus=bus if domain and domain < node.devices else None,
        network_cards=node.network_cards,
    )


def _nvlink_domain(node: _Node, entry: Entry, link: Link, assumptions: list[str]) -> int | None:
    """None where NVLink joins just a node's devices, or none."""
    domain = node.nvlink_domain
    if link.kind != "nvlink":
        if domain:
            raise InputError("nvlink_domain counts the devices that NVLink joins. Add `link: nvlink`, or remove it.")
        return None
    if domain is None:
        domain = entry.rack_domain(node.devices, node.count) if entry.nvlink else min(entry.bridged_cards, node.devices)
        if domain not in (None, node.devices):
            assumptions.append(f"NVLink joins each {domain} {entry.device.name} devices.")
    elif domain > node.devices and domain % node.devices:
        raise InputError(f"nvlink_domain is {domain}: beyond a node, it must be whole nodes of {node.devices} devices.")
    return None if domain == node.devices else domain


def _entry(node: _Node, assumptions: list[str]) -> Entry:
    """The catalogue's entry that supplies whatever the node leaves out."""
    name = node.device
    # An import may have written `like` while the catalogue lacked the card. The card's own figures are better.
    is_real_card = name.upper().startswith(("NVIDIA ", "TESLA ")) and find_device(name)
    if node.like and is_real_card:
        assumptions.append(f"{name} is in the catalogue, so `like` is not used.")
    elif node.like:
        if not (found := find_device(node.like)):
            raise unknown_device(node.like, "like")
        entry = found.entry
        assumptions.append(f"{name} is priced like the catalogue's {entry.device.name}.")
        device = replace(entry.device, name=name, memory_bytes=entry.listed_bytes, source="assumed")
        return replace(entry, device=device)
    if found := find_part(name, node.memory_bytes):
        assumptions += found.notes
        return found.entry
    if node.model_fields_set.isdisjoint(_SPEED_KEYS):  # an import leaves them empty, which counts as set here
        raise unknown_device(name, "device")
    if missing := [key for key in ("memory", "memory_bandwidth", "float32_tflops") if getattr(node, key) is None]:
        raise InputError(
            f"{name} is not in the catalogue, so it needs its own figures. Fill in {' and '.join(missing)}, "
            "or run `whale calibrate -o cluster.yaml` on its machine."
        )
    if node.float16_tflops is None:
        assumptions.append(f"{name} is as fast in float16 as in float32.")
    float32 = _flops_per_s(node.float32_tflops) or 0
    device = replace(PLAIN_NODE.device, name=name, float16_flops_per_s=float32, bfloat16_flops_per_s=None)
    return replace(PLAIN_NODE, device=device)


def _device(node: _Node, listed: Device) -> Device:
    return replace(
        listed,
        memory_bytes=node.memory_bytes or listed.memory_bytes,
        memory_bytes_per_s=node.memory_bandwidth or listed.memory_bytes_per_s,
        float32_flops_per_s=_flops_per_s(node.float32_tflops) or listed.float32_flops_per_s,
        float16_flops_per_s=_flops_per_s(node.float16_tflops) or listed.float16_flops_per_s,
        bfloat16_flops_per_s=_flops_per_s(node.bfloat16_tflops) or listed.bfloat16_flops_per_s,
        source="given" if any(getattr(node, key) for key in _SPEED_KEYS) else listed.source,
    )


def _flops_per_s(tflops: float | None) -> float | None:
    return None if tflops is None else tflops * 1e12


def _link(typed: object, entry: Entry) -> Link:
    if typed is None:
        return entry.link
    word = typed.strip().lower() if isinstance(typed, str) else ""
    if word in ("pcie", "pci-e"):
        return entry.bus
    if word in ("nvlink", "nvswitch"):
        if not (nvlink := entry.nvlink or entry.bridge):
            raise InputError(
                f"link is {word}: the catalogue has no NVLink for {entry.device.name}. "
                "Write pcie, or a rate such as '56 GB/s'."
            )
        return nvlink
    if word[:1].isalpha():
        raise InputError(f"link is {reprlib.repr(typed)}: write nvlink, pcie or a rate such as '150 GB/s'.")
    return replace(entry.link, bytes_per_s=parse_rate(typed, "link"))
