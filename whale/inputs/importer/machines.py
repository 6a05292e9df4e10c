"""Join the outputs that describe one machine, so that a table, a CSV and a topology count as one node."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePath

from whale.errors import InputError
from whale.inputs.importer.evidence import Evidence
from whale.inputs.importer.nvidia_smi import Gpu, Listing
from whale.inputs.importer.parts import alike, identify, is_cut
from whale.inputs.importer.topology import Topology
from whale.inputs.importer.transcript import short_name

Kind = tuple[str, ...]  # the name of each GPU of a machine


@dataclass
class Machine:
    gpus: tuple[Gpu, ...]
    file: str  # that lists its GPUs; "" for --device
    host: str | None = None
    topology: Topology | None = None
    listings: list[Listing] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        return tuple(identify(gpu).name for gpu in self.gpus)

    @property
    def device(self) -> str:
        """The name of its first GPU."""
        return identify(self.gpus[0]).name


def listed_machines(evidence: Evidence) -> list[Machine]:
    machines: list[Machine] = []
    for listing in evidence.listings:
        host = listing.host or host_of_file(listing.file, evidence)
        same = next((machine for machine in machines if _is_same(machine, listing, host)), None)
        if same is None:
            machines.append(Machine(listing.gpus, listing.file, host, listings=[listing]))
        else:
            same.gpus, same.host = tuple(map(_joined, same.gpus, listing.gpus)), same.host or host
            same.listings.append(listing)
        if None not in listing.indices and set(listing.indices) != set(range(len(listing.gpus))):
            evidence.guesses.append(f"{listing.file} skips some GPUs' numbers. Only those that it lists are counted.")
    return machines


def host_of_file(file: str, evidence: Evidence) -> str | None:
    """The hostfile's host that a file or its folder is named after, as in node2.txt or smi_node2.txt."""
    path, hosts = PurePath(file), evidence.hosts or evidence.slurm
    pieces = re.split(r"([_.-])", f"{path.parent.name}_{path.name}")[:40]
    spans = ("".join(pieces[start:end]) for start in range(0, len(pieces), 2) for end in range(start + 1, 41, 2))
    return max((name for name in spans if name == short_name(name) and name in hosts), key=len, default=None)


def nearest(file: str, machines: Sequence[Machine]) -> list[Machine]:
    """The machines whose files are named most like `file`: a100-topo.txt goes with a100-smi.txt."""
    scores = [(machine.file == file, len(_words(file) & _words(machine.file))) for machine in machines]
    best = max(scores, default=None)
    return [machine for machine, score in zip(machines, scores, strict=True) if score == best]


@lru_cache(maxsize=1024)
def _words(file: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z\d]+", os.path.splitext(file)[0].lower()))


def attach_topologies(machines: list[Machine], evidence: Evidence) -> None:
    for topology in evidence.topologies:
        host = topology.host or host_of_file(topology.file, evidence)
        sized = [machine for machine in machines if len(machine.gpus) == len(topology.nvlinks)]
        owners = [machine for machine in sized if host and machine.host == host] or nearest(topology.file, sized)
        if owners and owners[0].file == topology.file:
            owners = [_beside(topology, owners, evidence)]
        if len({machine.kind for machine in owners}) != 1:
            problem = "several kinds of node have" if owners else "no node has"
            raise InputError(
                f"{topology.file}, line {topology.line}: the topology is of {len(topology.nvlinks)} GPUs, and "
                f"{problem} that many. Save each node's with its GPUs: (nvidia-smi; nvidia-smi topo -m) > node1.txt"
            )
        next((machine for machine in owners if not machine.topology), owners[0]).topology = topology
    by_kind = {machine.kind: machine.topology for machine in machines if machine.topology}
    for machine in machines:
        machine.topology = machine.topology or by_kind.get(machine.kind)


def _beside(topology: Topology, machines: list[Machine], evidence: Evidence) -> Machine:
    """In a file of several nodes, each topology follows its GPUs, unless the file starts with a topology."""

    def line(machine: Machine) -> int:
        return machine.listings[0].line if machine.listings else 0

    first_topology = next(other.line for other in evidence.topologies if other.file == topology.file)
    first_listing = next((other.line for other in evidence.listings if other.file == topology.file), 0)
    follows = first_listing < first_topology
    return min(machines, key=lambda m: ((line(m) < topology.line) != follows, abs(line(m) - topology.line)))


def _is_same(machine: Machine, listing: Listing, host: str | None) -> bool:
    if len(machine.gpus) != len(listing.gpus):
        return False
    uuids = {uuid for other in machine.listings[:4] for uuid in other.uuids if uuid.startswith("GPU-")}
    if uuids and any(uuid.startswith("GPU-") for uuid in listing.uuids):
        return uuids >= listing.uuids
    same = host == machine.host if host and machine.host else all(listing.form != o.form for o in machine.listings)
    return same and all(map(alike, machine.gpus, listing.gpus))


def _joined(one: Gpu, other: Gpu) -> Gpu:
    """Merge two listings of one GPU, taking each fact from the one that says more."""
    sized = max(one, other, key=lambda gpu: (bool(gpu.memory_bytes), gpu.memory_is_labelled))
    sliced = max(one, other, key=lambda g: (any(part.is_listed for part in g.slices), bool(g.slices), g.in_mig_mode))
    name = other.name if is_cut(one) else one.name
    return replace(sized, name=name, in_mig_mode=sliced.in_mig_mode, slices=sliced.slices)
