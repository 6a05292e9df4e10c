"""Decide which nodes the cluster has: those that nvidia-smi ran on, and those that a hostfile or a log names."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import PurePath

from whale.errors import InputError
from whale.inputs.catalogue import find_device, unknown_device
from whale.inputs.importer.evidence import Evidence
from whale.inputs.importer.hostfile import Host
from whale.inputs.importer.machines import Kind, Machine, attach_topologies, listed_machines
from whale.inputs.importer.nvidia_smi import MAX_GPUS, Gpu
from whale.inputs.importer.parts import alike, model_in
from whale.inputs.importer.rates import Unusable, lists_every_rank, measure
from whale.inputs.importer.slurm import ADVICE
from whale.inputs.importer.slurm_census import equal_nodes
from whale.inputs.units import counted

MAX_KINDS = 64
_MOST_SLOTS = 16  # a host with more slots is counting its cores, not its GPUs


@dataclass
class Batch:
    """Equal nodes."""

    machine: Machine
    count: int
    count_source: str
    devices_source: str
    hosts: list[str] = field(default_factory=list)
    host_memory: tuple[int, str] | None = None  # in MiB, with its source


def count_nodes(evidence: Evidence, device: str | None, nodes: int | None) -> list[Batch]:
    machines = listed_machines(evidence)
    logged = _logged_machines(evidence)
    # A log shows only the GPUs that it ran on, so it describes a node only where nvidia-smi does not.
    examples = list({machine.gpus[0]: None for machine in machines})
    machines += [found for found in logged.values() if not any(alike(found.gpus[0], gpu) for gpu in examples)]
    if evidence.slurm:
        return _slurm_batches(evidence, machines, device, nodes)
    if device and machines:
        evidence.remarks.append("--device is not used, because the files name the GPUs.")
    machines = machines or [_given_machine(evidence, device)]
    attach_topologies(machines, evidence)

    kinds: dict[Kind, list[Machine]] = defaultdict(list)
    for machine in machines:
        kinds[machine.kind].append(machine)
    if len(kinds) > MAX_KINDS:
        raise InputError(f"The files have {len(kinds)} kinds of node, over the limit of {MAX_KINDS}. Import fewer.")
    hosts = evidence.hosts or {name: Host(name, None, machine.file) for name, machine in logged.items()}
    owners = {machine.host: machine.kind for machine in machines if machine.host}
    examples_by_kind = [same[0] for same in kinds.values()]
    taken: dict[Kind, list[Host]] = defaultdict(list)
    for name, host in hosts.items():
        taken[owners.get(name) or _kind_of(host, logged.get(name), examples_by_kind, evidence)].append(host)
    batches = [batch for kind, same in kinds.items() for batch in _batches(same, taken[kind], evidence)]
    if nodes is not None:
        if len(batches) > 1 or (evidence.hosts and len(evidence.hosts) != nodes):
            raise InputError("--nodes is for one kind of node and no hostfile. Leave it out, and edit each count.")
        return [replace(batches[0], count=nodes, count_source="given: --nodes")]
    return [_with_unlisted_nodes(batches[0], evidence)] if len(batches) == 1 and not evidence.hosts else batches


def _slurm_batches(evidence: Evidence, listed: list[Machine], device: str | None, nodes: int | None) -> list[Batch]:
    if listed:
        attach_topologies(listed, evidence)
    kinds = equal_nodes(evidence, listed, device)
    if not listed:
        attach_topologies([kind.machine for kind in kinds], evidence)
    if len(kinds) > MAX_KINDS:
        raise InputError(f"The files have {len(kinds)} kinds of node, over the limit of {MAX_KINDS}. Import fewer.")
    if nodes is not None and len(kinds) > 1:
        raise InputError("--nodes is for one kind of node. Leave it out, and edit each count.")
    batches = []
    for machine, hosts, file, memory_mib in kinds:
        source = f"measured: {file}"
        counted_by = "given: --nodes" if nodes else source if hosts else "assumed: set --nodes"
        memory = (memory_mib, source) if memory_mib else None
        batches.append(Batch(machine, nodes or len(hosts) or 1, counted_by, source, hosts, memory))
    return batches


def _logged_machines(evidence: Evidence) -> dict[str, Machine]:
    found: dict[str, Machine] = {}
    for run in evidence.runs:
        gpus: dict[str, list[Gpu]] = defaultdict(list)
        for rank in run.ranks.values() if lists_every_rank(run) else ():
            gpus[rank.host].append(Gpu(rank.device))
        for host, own in gpus.items():
            if len(own) > MAX_GPUS:
                raise InputError(f"{run.place}: {host} has over {MAX_GPUS} ranks. Run one rank on each GPU.")
            if host not in found or len(own) > len(found[host].gpus):
                found[host] = Machine(tuple(own), run.file, host)
    return found


def _given_machine(evidence: Evidence, device: str | None) -> Machine:
    name = device or next((rank.device for run in evidence.runs for rank in run.ranks.values()), None)
    if name is None:
        raise InputError(
            "No file names the GPUs. Add one node's output of nvidia-smi, or name them, as in --device A100-80GB. "
            f"Under Slurm: {ADVICE}"
        )
    if not (found := find_device(name)):
        raise unknown_device(name, "--device" if device else evidence.runs[0].file)
    slots = Counter(host.slots for host in evidence.hosts.values() if host.slots and host.slots <= _MOST_SLOTS)
    sizes = [len(topology.nvlinks) for topology in evidence.topologies] + [size for size, _ in slots.most_common(1)]
    return Machine((Gpu(name),) * (sizes[0] if sizes else found.entry.devices_per_node), "")


def _kind_of(host: Host, logged: Machine | None, examples: list[Machine], evidence: Evidence) -> Kind:
    """Find the kind of a host that has no output of its own. Each clue in turn narrows down one example of each."""
    model = model_in(host.name)
    clues = (
        lambda machine: logged is not None and alike(logged.gpus[0], machine.gpus[0]),
        lambda machine: model is not None and model == model_in(machine.device),
        lambda machine: host.name.startswith(PurePath(machine.file).stem),
        lambda machine: _unnumbered(host.name) == _unnumbered(machine.host or ""),
        lambda machine: len(machine.gpus) == (host.slots or (logged and len(logged.gpus))),
    )
    for clue in clues if len(examples) > 1 else ():
        examples = list(filter(clue, examples)) or examples
    chosen = examples[0]
    if len(examples) > 1:
        raise InputError(
            f"{host.file}: nothing tells whether {host.name} is like {chosen.file} or {examples[1].file}. Save "
            f"its output of nvidia-smi as {host.name}.txt, or leave {host.file} out and edit each count."
        )
    if model and model != model_in(chosen.device):
        evidence.guesses.append(
            f"Hosts named {model} are taken to have {chosen.device}. Add one's output of nvidia-smi."
        )
    return chosen.kind


def _unnumbered(host: str) -> str:
    return host.rstrip("0123456789")


def _batches(machines: list[Machine], hosts: list[Host], evidence: Evidence) -> list[Batch]:
    first = _weakest(machines)
    size, files = len(first.gpus), _files(machines)
    devices_source = f"measured: {files}" if first.file else _given_size(first, evidence)
    if len(hosts) < len(machines) and not (hosts and evidence.hosts):
        if evidence.hosts:
            evidence.remarks.append(f"No host of the hostfile is like {files}, whose GPUs are kept all the same.")
        mark = "measured" if len(machines) > 1 and all(machine.host for machine in machines) else "assumed"
        source = f"{mark}: a node for each output in {files}" if first.file else "assumed: set --nodes"
        return [Batch(first, len(machines), source, devices_source)]
    if len(hosts) < len(machines):
        evidence.remarks.append(f"The hostfile has only {counted(len(hosts), 'host')} for the nodes in {files}.")

    # Slots may count cores or processes. They count GPUs only if some host has one for each.
    count_gpus = any(host.slots == size for host in hosts) and len(set(first.kind)) == 1
    seen = {machine.host for machine in machines}
    by_size: dict[int, list[Host]] = defaultdict(list)
    for host in hosts:
        follows_slots = count_gpus and host.slots and host.slots <= 2 * size and host.name not in seen
        devices = host.slots if follows_slots and host.slots else size
        by_size[min(devices, MAX_GPUS)].append(host)
        if host.slots and host.slots != devices:
            evidence.guesses.append(f"Hosts with slots={host.slots} in {host.file} are taken to have {size} GPUs.")
    batches = []
    for devices, same in by_size.items():
        machine = first if devices == size else replace(first, gpus=first.gpus[:1] * devices, topology=None)
        mark = "given" if evidence.hosts else "measured"
        alike_note = f", assumed to be like {files}" if first.file and len(hosts) > len(machines) else ""
        source = devices_source if devices == size else f"given: slots in {same[0].file}"
        batches.append(Batch(machine, len(same), f"{mark}: {same[0].file}{alike_note}", source, [h.name for h in same]))
    return batches


def _weakest(machines: list[Machine]) -> Machine:
    """Nodes of one kind work in step, so they have the least memory and the fewest links of any."""

    def links(machine: Machine) -> int:
        return machine.topology.links_of_each(range(len(machine.gpus))) if machine.topology else 0

    by_position = zip(*(machine.gpus for machine in machines), strict=True)
    gpus = (min(same, key=lambda gpu: gpu.memory_bytes or inf) for same in by_position)
    return replace(min(machines, key=links), gpus=tuple(gpus))


def _files(machines: list[Machine]) -> str:
    first, *others = dict.fromkeys(file for m in machines for file in (m.file, *(one.file for one in m.listings)))
    return f"{first} and {others[0] if len(others) == 1 else f'{len(others)} more'}" if others else first


def _given_size(machine: Machine, evidence: Evidence) -> str:
    if machine.topology:
        return f"measured: {machine.topology.file}"
    if slotted := next((host for host in evidence.hosts.values() if host.slots == len(machine.gpus)), None):
        return f"given: slots in {slotted.file}"
    evidence.guesses.append(f"Each node has {counted(len(machine.gpus), 'GPU')}, as is usual for {machine.device}.")
    return "assumed: the usual node"


def _with_unlisted_nodes(batch: Batch, evidence: Evidence) -> Batch:
    """A log without its list of ranks still shows how many there were."""
    for run in evidence.runs:
        with suppress(Unusable):
            if (nodes := measure(run, len(batch.machine.gpus)).nodes) > batch.count:
                batch = replace(batch, count=nodes, count_source=f"assumed: the nodes that {run.file} ran on")
    return batch
