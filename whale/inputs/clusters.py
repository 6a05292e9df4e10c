"""Turn any form of CLUSTER into a Cluster record."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path

from whale.errors import InputError
from whale.inputs.catalogue import find_device, unknown_device
from whale.inputs.cluster_file import MAX_DEVICES, cluster_from_content, within_limit
from whale.inputs.files import parse_json, read_text
from whale.inputs.local_cluster import local_cluster, local_cpu_cluster
from whale.inputs.units import counted, format_bits_rate, format_bytes_rate
from whale.inputs.yaml_text import parse_yaml
from whale.ir.cluster import Cluster, NodeGroup

_FORMS = "Give local, local:4, a shorthand such as 64xA100-80GB or 8xV100-32GB+8xP100, or a YAML or JSON file."
_MAX_BYTES = 2**20
_MAX_SHORTHAND_CHARACTERS = 1000
_TOOL_OUTPUT = re.compile(r"NVIDIA-SMI|memory\.total|CPU Affinity|busbw| slots=")
_TERM = re.compile(r"(-?\d{1,12})\s*[x*\u00d7]\s*(.+)", re.I)


def load_cluster(spec: str | os.PathLike[str] | Mapping[str, object] | Cluster) -> Cluster:
    if isinstance(spec, Cluster):
        return spec
    if isinstance(spec, Mapping):
        return cluster_from_content(spec, "The cluster", "cluster")
    if isinstance(spec, os.PathLike):
        return _from_file(Path(spec))
    if not isinstance(spec, str) or not spec.strip():
        raise InputError(f"{reprlib.repr(spec)} is not a cluster. {_FORMS}")
    text = spec.lstrip("\ufeff").strip()
    if text.lower() == "local":
        return local_cluster()
    if "\n" in text or text.startswith("{"):
        return _from_text(spec.lstrip("\ufeff"), "The cluster", "cluster")
    if text.lower().startswith("local:"):
        return local_cpu_cluster(text.partition(":")[2])
    if os.path.isfile(text) or "/" in text or text.lower().endswith((".yaml", ".yml", ".json")):
        return _from_file(Path(text))
    return from_shorthand(text)


def _from_file(path: Path) -> Cluster:
    text = read_text(path, "cluster file", _MAX_BYTES)
    return _from_text(text, f"The cluster file {path}", path.stem, is_json=path.suffix.lower() == ".json")


def _from_text(text: str, where: str, name: str, *, is_json: bool = False) -> Cluster:
    if _TOOL_OUTPUT.search(text) and not re.search(r"nodes\W?\s?:", text, re.I):
        raise InputError(f"{where} is a tool's output or a hostfile. Make a cluster file with `whale cluster import`.")
    # YAML's parser reads most JSON, but explains its mistakes badly and refuses indentation with tabs.
    parse = parse_json if is_json or re.match(r'\s*\{\s*"', text) else parse_yaml
    return cluster_from_content(parse(text, where), where, name)


def from_shorthand(text: str) -> Cluster:
    """Fill each device's usual nodes; what is left over makes one smaller node."""
    if len(text) > _MAX_SHORTHAND_CHARACTERS:
        raise InputError(f"The cluster is over the limit of {_MAX_SHORTHAND_CHARACTERS} characters. Write a file.")
    where = f"The cluster {text!r}"
    groups: list[NodeGroup] = []
    names: list[str] = []
    assumptions: list[str] = []
    for term in text.split("+"):
        match = _TERM.fullmatch(term.strip())
        count, name = (int(match[1]), match[2]) if match else (1, term)
        found = find_device(name)
        if not found and not match:
            raise InputError(f"{where}: {term.strip()!r} is neither a file nor a count and a device. {_FORMS}")
        if not found:
            raise unknown_device(name, where)
        if not 1 <= count <= MAX_DEVICES:
            raise InputError(f"{where} asks for {count} devices. Give a count from 1 to {MAX_DEVICES}.")
        entry, notes = found
        full, rest = divmod(count, entry.devices_per_node)
        shapes = [shape for shape in ((full, entry.devices_per_node), (1, rest)) if 0 not in shape]
        for nodes, devices in shapes:
            domain = entry.rack_domain(devices, nodes)
            groups.append(NodeGroup(entry.device, devices, nodes, entry.link, entry.network, nvlink_domain=domain))
        names.append(f"{count}x{entry.device.name}")

        layout = [" and ".join(f"{counted(nodes, 'node')} of {devices}" for nodes, devices in shapes)]
        if min(count, entry.devices_per_node) > 1:
            layout.append(f"{entry.link_name} at {format_bytes_rate(entry.link.bytes_per_s)} inside a node")
        if domain := entry.rack_domain(entry.devices_per_node, max(1, full)):
            layout[-1] = f"NVLink at {format_bytes_rate(entry.link.bytes_per_s)} among each {domain} devices"
        elif min(count, entry.devices_per_node) > 1 and not entry.link.peer_access:
            layout[-1] += " without peer access"
        if count > entry.devices_per_node or "+" in text:
            layout.append(f"a network of {format_bits_rate(entry.network.bytes_per_s)} for each node")
        assumptions += [*notes, f"{names[-1]} is {', '.join(layout)}."]
    return within_limit(Cluster("+".join(names), tuple(groups), tuple(dict.fromkeys(assumptions))), where)
