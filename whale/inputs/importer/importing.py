"""From the user's files to a cluster file that says where each figure comes from."""

from __future__ import annotations

import json
import re
import textwrap
from dataclasses import dataclass
from typing import Any

from whale.errors import InputError
from whale.inputs.cluster_file import FORMAT, MAX_DEVICES, cluster_from_content
from whale.inputs.importer.census import count_nodes
from whale.inputs.importer.entries import Entry, entries_of
from whale.inputs.importer.evidence import gather
from whale.inputs.units import parse_rate

_HOSTS_SHOWN = 8


@dataclass(frozen=True)
class Imported:
    entries: tuple[Entry, ...]
    understood: tuple[str, ...]
    assumptions: tuple[str, ...]
    remarks: tuple[str, ...]

    def content(self) -> dict[str, Any]:
        nodes = [{one.key: one.value for one in entry.figures if not one.is_default} for entry in self.entries]
        return {
            "format": FORMAT,
            "nodes": nodes,
            **({"assumptions": list(self.assumptions)} if self.assumptions else {}),
        }

    def to_dict(self) -> dict[str, Any]:
        figures = [{one.key: {"value": one.value, "source": one.source} for one in e.figures} for e in self.entries]
        return {"cluster": self.content(), "figures": figures, "read": [*self.understood], "remarks": [*self.remarks]}

    def to_yaml(self) -> str:
        lines = [f"# Read {text}" for text in self.understood] + [f"# {text}" for text in self.remarks]
        lines += [f"format: {FORMAT}", "nodes:"]
        for entry in self.entries:
            if entry.hosts:
                more = f" and {len(entry.hosts) - _HOSTS_SHOWN} more" if len(entry.hosts) > _HOSTS_SHOWN else ""
                lines.append(f"  # {', '.join(entry.hosts[:_HOSTS_SHOWN])}{more}")
            for figure in entry.figures:
                lead = "  - " if figure.key == "device" else "    # " if figure.is_default else "    "
                lines.append(f"{f'{lead}{figure.key}: {_scalar(figure.value)}':<30}  # {figure.source}")
        if self.assumptions:
            lines += ["assumptions:", *(f"  - {_scalar(text)}" for text in self.assumptions)]
        return "".join("".join(filter(str.isprintable, line)) + "\n" for line in lines)


def import_cluster(
    texts: dict[str, str], *, device: str | None = None, nodes: int | None = None, network: str | None = None
) -> Imported:
    """`texts` holds each file's text by its name. The other arguments say what the files may not."""
    if nodes is not None and not 1 <= nodes <= MAX_DEVICES:
        raise InputError(f"--nodes must be from 1 to {MAX_DEVICES}, not {nodes}.")
    if network is not None:
        parse_rate(network, "--network")
    evidence = gather(texts)
    entries = entries_of(count_nodes(evidence, device, nodes), evidence, network and " ".join(network.split()))
    guesses = (textwrap.shorten("".join(filter(str.isprintable, text)), 400) for text in evidence.guesses)
    imported = Imported(
        tuple(entries),
        tuple(evidence.understood),
        tuple(dict.fromkeys(guesses)),
        tuple(dict.fromkeys(evidence.remarks)),
    )
    cluster_from_content(imported.content(), "The imported cluster", "imported")  # write nothing that cannot be read
    return imported


def _scalar(value: str | int) -> str:
    is_plain = isinstance(value, int) or re.fullmatch(r"nvlink|pcie|(?=.*\d)\w[\w ./,;+-]*", value, re.A)
    return str(value) if is_plain else json.dumps(value)
