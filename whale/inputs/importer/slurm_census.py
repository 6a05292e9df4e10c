"""Turn Slurm's nodes into machines. Slurm counts the GPUs, and nvidia-smi, if it was given, says what they are."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from whale.errors import InputError
from whale.inputs.catalogue import find_device, unknown_device
from whale.inputs.importer.evidence import Evidence
from whale.inputs.importer.machines import Machine
from whale.inputs.importer.nvidia_smi import Gpu
from whale.inputs.importer.parts import model_in
from whale.inputs.importer.slurm import ADVICE, ANY_NODE, Node
from whale.inputs.units import counted

_SLICE = re.compile(r"(?<!\d)[1-7]g\.\d+gb")
_BRANDS = ("", "gpu", "tesla", "nvidia", "geforce", "quadro", "volta", "ampere", "hopper", "turing", "pascal", "rtx")


class Equals(NamedTuple):
    """Nodes of one kind."""

    machine: Machine
    hosts: list[str]
    file: str  # that lists them
    memory_mib: int | None  # the least of any


def equal_nodes(evidence: Evidence, listed: list[Machine], device: str | None) -> list[Equals]:
    if device and not find_device(device):
        raise unknown_device(device, "--device")
    kinds: dict[tuple[Gpu, ...], list[tuple[str, Node]]] = defaultdict(list)
    known: dict[object, tuple[Gpu, ...]] = {}
    for host, node in _usable(evidence).items():
        key = node.gpus, node.clues, host if any(one.host == host for one in listed) else model_in(host)
        if key not in known:
            own = [machine for machine in listed if machine.host == host] or listed
            known[key] = _gpus(host, node, own, device, evidence)
        kinds[known[key]].append((host, node))
    if kinds.pop((), None):
        evidence.remarks.append("Nodes whose GPUs are all MIG slices are left out: NCCL cannot join slices.")
    if not kinds:
        raise InputError(
            "Slurm's nodes have only MIG slices, which NCCL cannot join. Import a partition of whole GPUs."
        )
    found = []
    for gpus, same in kinds.items():
        file, sizes = same[0][1].file, [node.memory_mib for _, node in same if node.memory_mib]
        machine = next((one for one in listed if one.gpus[0] == gpus[0]), Machine(gpus, file))
        machine = replace(machine, gpus=gpus, topology=machine.topology if len(machine.gpus) == len(gpus) else None)
        found.append(Equals(machine, [host for host, _ in same if host], file, min(sizes, default=None)))
    return found


def _usable(evidence: Evidence) -> dict[str, Node]:
    """The nodes that have GPUs and can take a job. A hostfile narrows them down."""
    nodes = dict(evidence.slurm)
    everywhere = nodes.pop(ANY_NODE, None)
    if evidence.hosts:
        nodes = {name: nodes.get(name, Node(host.file)) for name, host in evidence.hosts.items()}
    if everywhere:
        nodes = {name: node if node.gpus == () else node.joined(everywhere) for name, node in nodes.items()}
        nodes = nodes or {ANY_NODE: everywhere}
    with_gpus = {name: node for name, node in nodes.items() if node.gpus}
    if not with_gpus:
        raise InputError(f"{next(iter(nodes.values())).file} lists no node with a GPU among its GRES. {ADVICE}")
    if others := len(nodes) - len(with_gpus):
        evidence.remarks.append(f"Left out: {counted(others, 'node')} for which Slurm lists no GPU.")
    running = {name: node for name, node in with_gpus.items() if not node.is_down} or with_gpus
    if down := [name for name in with_gpus if name not in running]:
        evidence.remarks.append(f"Left out: {counted(len(down), 'node')}, down or drained, such as {down[0]}.")
    return running


def _gpus(host: str, node: Node, listed: list[Machine], device: str | None, evidence: Evidence) -> tuple[Gpu, ...]:
    gpus: list[Gpu] = []
    for kind, count in node.gpus or ():
        if not _SLICE.search(kind):
            gpus += [_gpu(kind, host, node, listed, device, evidence)] * count
    return tuple(gpus)


def _gpu(kind: str, host: str, node: Node, listed: list[Machine], device: str | None, evidence: Evidence) -> Gpu:
    """A site names its types freely, so the features, the partition and the host's name are clues too."""
    clues = f"{kind} {node.clues}".lower()
    named = kind if find_device(kind) else model_in(kind)
    if not named and kind not in _BRANDS and not (device or listed):
        named = model_in(node.clues) or kind  # the catalogue may lack it
    hinted = named or (None if device else model_in(node.clues) or model_in(host))
    model = hinted and model_in(hinted)
    seen = list(dict.fromkeys(one.gpus[0] for one in listed if not model or model_in(one.device) == model))
    if len(seen) == 1:
        return seen[0]
    if device and (not hinted or model == model_in(device)):
        return Gpu(device)
    if not hinted:
        raise InputError(
            f"{node.file} does not say which GPUs {host or 'the node'} has. Add its output of nvidia-smi, or name "
            "them, as in --device A100-80GB."
        )
    if not named:
        evidence.guesses.append(f"GPUs without a type are taken to be {hinted}, by their nodes' features or names.")
    board = "-pcie" if "pcie" in clues and "pcie" not in hinted else "-nvl" if re.search(r"nvl\b", clues) else ""
    sizes = re.findall(r"(?<![a-z\d])(\d{2,3})(?:gi?b?)?(?![a-z\d])", clues)
    names = [*(f"{hinted}{board}-{size}gb" for size in sizes if "gb" not in hinted), f"{hinted}{board}"]
    return Gpu(next((name for name in names if find_device(name)), hinted))
