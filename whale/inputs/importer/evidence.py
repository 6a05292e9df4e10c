"""Read the user's files, whatever their names and order, and say what each held."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from whale.errors import InputError
from whale.inputs.files import read_text, to_text
from whale.inputs.importer.hostfile import Host, read_hosts
from whale.inputs.importer.nccl_log import Run, read_runs
from whale.inputs.importer.nvidia_smi import Listing, read_listings
from whale.inputs.importer.slurm import ANY_NODE, Node, read_nodes
from whale.inputs.importer.topology import Topology, read_topologies
from whale.inputs.importer.transcript import sections_of
from whale.inputs.units import counted

MAX_BYTES = 32 * 2**20
MAX_OUTPUTS = 1024


@dataclass
class Evidence:
    listings: list[Listing] = field(default_factory=list)
    topologies: list[Topology] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    hosts: dict[str, Host] = field(default_factory=dict)
    slurm: dict[str, Node] = field(default_factory=dict)
    understood: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)  # every plan for the cluster repeats these
    remarks: list[str] = field(default_factory=list)  # what was left out, and why

    @property
    def outputs(self) -> int:
        return len(self.listings) + len(self.topologies) + len(self.runs)


def read_files(paths: Sequence[str]) -> dict[str, str]:
    """The text of each file, once however often it is named. "-" is standard input."""
    texts = {}
    for path in {os.path.realpath(path): path for path in paths}.values():
        if path == "-":
            texts["standard input"] = to_text(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input", MAX_BYTES)
        else:
            texts["".join(c if c.isprintable() else "?" for c in path)] = read_text(path, "file", MAX_BYTES)
    return texts


def gather(texts: dict[str, str]) -> Evidence:
    # A hostfile is any file that holds no tool's output. Its names then tell whose output the others hold.
    found = _outputs(texts, ())
    files = {output.file for outputs in (found.listings, found.topologies, found.runs) for output in outputs}
    slurm = {file: its_nodes for file, text in texts.items() if (its_nodes := read_nodes(text, file))}
    files |= slurm.keys()
    listed = {file: _hostfile_lines(text) if file in files else text for file, text in texts.items()}
    hostfiles = {file: read_hosts(text, file) for file, text in listed.items() if file not in files or text.strip()}
    hosts = {host.name: host for own in hostfiles.values() for host in own}
    nodes: dict[str, Node] = {}
    for name, node in (named for own in slurm.values() for named in own.items()):
        nodes[name] = nodes[name].joined(node) if name in nodes else node
    if hosts or (nodes and found.outputs):
        found = _outputs({file: text for file, text in texts.items() if file in files}, hosts or nodes)
    found.hosts, found.slurm = hosts, nodes
    if not any(node.gpus is not None for node in nodes.values()):  # a plain sinfo names the hosts, like a hostfile
        running = {name: Host(name, None, node.file) for name, node in nodes.items() if name and not node.is_down}
        found.hosts, found.slurm = hosts or running, {}
    for file, described in slurm.items():
        count = len(described.keys() - {ANY_NODE})
        found.understood.append(f"{file}: Slurm's {counted(count, 'node') if count else 'settings for a node'}")
    found.understood += [f"{file}: a hostfile of {counted(len(own), 'host')}" for file, own in hostfiles.items()]
    return found


def _hostfile_lines(text: str) -> str:
    """Blank every line but those like `node1 slots=8`, so that errors keep the file's line numbers."""
    return "\n".join(line if re.match(r"\s*+[\w.-]++\s++slots=", line) else "" for line in text.split("\n"))


def _outputs(texts: dict[str, str], hosts: Collection[str]) -> Evidence:
    found = Evidence()
    for file, text in texts.items():
        for section in sections_of(text, file, hosts):
            found.listings += read_listings(section)
            found.topologies += read_topologies(section)
            found.runs += read_runs(section)
            if found.outputs > MAX_OUTPUTS:
                raise InputError(
                    f"{file} is over the limit of {MAX_OUTPUTS} outputs in all. Give one node of each kind."
                )
    seen: Counter[str] = Counter()
    for listing in found.listings:
        gpus = " and ".join(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in listing.gpus).items())
        seen[f"{listing.file}: nvidia-smi's {listing.form} of {gpus}"] += 1
    seen.update(f"{found.file}: the topology of {counted(len(found.nvlinks), 'GPU')}" for found in found.topologies)
    found.understood = [text if count == 1 else f"{text}, {count} times" for text, count in seen.items()]
    return found
