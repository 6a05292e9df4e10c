"""Turn equal nodes into the entries of a cluster file, each figure with its source."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from whale.errors import InputError
from whale.inputs.importer.census import Batch
from whale.inputs.importer.evidence import Evidence
from whale.inputs.importer.machines import Machine, nearest
from whale.inputs.importer.nccl_log import Run
from whale.inputs.importer.nvidia_smi import Gpu
from whale.inputs.importer.parts import Part, alike, identify, model_in
from whale.inputs.importer.rates import Measurement, Unusable, measure
from whale.inputs.units import counted, format_size

# Of one NVLink, one way. Older links are slower, but the rate of a whole GPU is capped at the catalogue's.
_NVLINK_BYTES_PER_S = 25e9
_NVLINK_PORTS = 18
_CATALOGUE = "assumed: the catalogue"
# What the user is asked for, about a GPU that the catalogue lacks.
_SPEEDS = {
    "memory_bandwidth": "write it as in 900 GB/s",
    "float32_tflops": "the dense peak, with TF32 if the GPU has it",
    "float16_tflops": "the dense peak",
    "bfloat16_tflops": "the dense peak; leave it empty if the GPU has none",
}


@dataclass(frozen=True)
class Figure:
    key: str
    value: str | float | None
    source: str  # "measured", "given", "assumed" or "missing", a colon, and where it comes from
    measurement: Measurement | None = None  # where the value is a run's raw result, to be fitted to the cost model

    @property
    def is_default(self) -> bool:
        """Such a figure stays out of the file, so that every plan lists it among its assumptions."""
        return self.source == _CATALOGUE


@dataclass(frozen=True)
class Entry:
    figures: tuple[Figure, ...]
    hosts: tuple[str, ...]

    @property
    def lacks_figures(self) -> bool:
        return any(figure.value is None for figure in self.figures)

    def content(self) -> dict[str, str | float | None]:
        return {figure.key: figure.value for figure in self.figures if not figure.is_default}


def entries_of(batches: list[Batch], evidence: Evidence, network: str | None) -> list[Entry]:
    measured: dict[int, list[Measurement]] = defaultdict(list)
    for run in evidence.runs:
        try:
            for index, measurement in _measurements(run, batches, evidence):
                measured[index].append(measurement)
        except Unusable as reason:
            evidence.remarks.append(f"{run.place}: this run of nccl-tests is not used: {reason}.")
    entries = []
    for index, batch in enumerate(batches):
        by_name: dict[str, list[int]] = defaultdict(list)
        for position in _usable(batch.machine, evidence):
            by_name[identify(batch.machine.gpus[position]).name].append(position)
        if len(by_name) > 1:
            evidence.guesses.append(
                f"{batch.machine.file} mixes {' and '.join(by_name)}. A node has one kind of device, so each kind is "
                "a node of its own here. Remove any that only drives a display."
            )
        for positions in by_name.values():
            part = min((identify(batch.machine.gpus[at]) for at in positions), key=lambda p: p.memory_bytes or inf)
            evidence.guesses += part.guesses
            figures = [
                *_device(part, batch),
                Figure("devices", len(positions), batch.devices_source),
                Figure("count", batch.count, batch.count_source),
                *_link(part, batch, positions, [found for found in measured[index] if found.nodes == 1], evidence),
                *_network(part, [found for found in measured[index] if found.nodes > 1], network, evidence),
            ]
            if batch.host_memory:
                figures.append(Figure("host_memory", f"{batch.host_memory[0]} MiB", batch.host_memory[1]))
            entries.append(Entry(tuple(figures), tuple(batch.hosts)))
    return entries


def _usable(machine: Machine, evidence: Evidence) -> list[int]:
    """The positions of the GPUs that one job can use together. NCCL joins no MIG slice to another device."""
    gpus = machine.gpus
    whole = [position for position, gpu in enumerate(gpus) if not gpu.in_mig_mode]
    if len(whole) == len(gpus):
        return whole
    if whole:
        evidence.guesses.append(f"{machine.file} has GPUs in MIG mode, which are left out: NCCL cannot join slices.")
        return whole
    sizes = [(part.size, position) for position, gpu in enumerate(gpus) for part in gpu.slices]
    if not sizes:
        raise InputError(
            f"{machine.file} has its GPUs in MIG mode, and shows no slice. Add the output of `nvidia-smi -L`, or turn "
            "MIG off."
        )
    if len(sizes) > 1:
        evidence.guesses.append(f"Only the largest MIG slice in {machine.file} counts: NCCL cannot join slices.")
    _, position = max(sizes)
    return [position]


def _measurements(run: Run, batches: list[Batch], evidence: Evidence) -> list[tuple[int, Measurement]]:
    """What a run measured, with the index of each batch that it ran on."""
    owners = _owners(run, batches)
    found = measure(run, max(len(batches[index].machine.gpus) for index in owners))
    if found.nodes == 1:
        owners = [index for index in owners if len(batches[index].machine.gpus) <= found.ranks]
        if not owners:
            raise Unusable(f"it ran on only {found.ranks} of a node's GPUs, which may be joined better than all")
    elif found.ranks < found.nodes * min(len(batches[index].machine.gpus) for index in owners):
        evidence.guesses.append(f"{run.file} left GPUs idle, so it may have used only some of a node's network cards.")
    evidence.understood.append(f"{run.file}: nccl-tests' {found}")
    evidence.guesses += found.guesses
    if run.skipped_lines:
        skipped = counted(len(run.skipped_lines), "damaged row")
        evidence.remarks.append(f"{run.file}, line {run.skipped_lines[0]}: {skipped} left out.")
    return [(index, found) for index in owners]


def _owners(run: Run, batches: list[Batch]) -> list[int]:
    hosts, gpus = {rank.host for rank in run.ranks.values()}, {Gpu(rank.device) for rank in run.ranks.values()}
    machines = [batch.machine for batch in batches]
    if gpus:
        same = [index for index, found in enumerate(machines) if any(alike(gpu, found.gpus[0]) for gpu in gpus)]
        owners = [index for index in same if hosts.intersection(batches[index].hosts)] or same
    else:
        model = model_in(run.file)
        near = [found for found in machines if model and model_in(found.device) == model] or nearest(run.file, machines)
        owners = [index for index, found in enumerate(machines) if found in near]
        if len({found.device for found in near}) > 1:
            raise Unusable("it names no GPUs, and there are several kinds, so put the GPU's model in its file's name")
    if not owners:
        raise Unusable("no node has the GPUs that it ran on")
    return owners


def _device(part: Part, batch: Batch) -> list[Figure]:
    machine = batch.machine
    source = f"measured: {machine.file}" if machine.file else "given: --device, or a log"
    sized = next((one.file for one in machine.listings if one.gpus[0].memory_bytes), machine.file)
    figures = [Figure("device", part.name, source)]
    if part.memory_bytes:
        figures.append(Figure("memory", f"{part.memory_bytes // 2**20} MiB", f"measured: {sized}"))
    elif part.is_known:
        figures.append(Figure("memory", format_size(part.entry.device.memory_bytes), _CATALOGUE))
    else:
        figures.append(Figure("memory", None, "missing: write it as in 24 GiB"))
    if not part.is_known:
        figures += [Figure(key, None, f"missing: {advice}") for key, advice in _SPEEDS.items()]
    return figures


def _link(part: Part, batch: Batch, gpus: list[int], measured: list[Measurement], evidence: Evidence) -> list[Figure]:
    topology, nvlink = batch.machine.topology, part.entry.nvlink
    if len(gpus) == 1:
        return []
    if measured:
        best = _best(measured, evidence)
        sent = f"{best.bytes_per_s / 1e9:.4g} GB/s"
        source = f"measured: each device sent {sent} in {best.run.file}"
        return [Figure("link", sent, source, best), *_latency("link_latency", measured)]
    if not topology:
        return [Figure("link", "nvlink" if nvlink else "pcie", _CATALOGUE)]
    links = topology.links_of_each(gpus)
    if not links:
        if any(topology.nvlinks[one][other] for one in gpus for other in gpus):
            evidence.guesses.append(f"NVLink joins only some GPUs in {topology.file}, so all are priced on PCIe.")
        elif nvlink and part.is_known:
            evidence.guesses.append(
                f"{topology.file} shows no NVLink for {part.name}. Check that it is of topo -m, not -mp."
            )
        return [Figure("link", "pcie", f"measured: {topology.file}; its rate is assumed")]
    nvlink = nvlink or part.entry.bridge
    rate = links * max(_NVLINK_BYTES_PER_S, nvlink.bytes_per_s / _NVLINK_PORTS if nvlink else 0)
    source = f"measured: {counted(links, 'NVLink')} for each GPU in {topology.file}; their rate is assumed"
    return [Figure("link", "nvlink" if nvlink and rate >= nvlink.bytes_per_s else f"{rate / 1e9:g} GB/s", source)]


def _network(part: Part, measured: list[Measurement], given: str | None, evidence: Evidence) -> list[Figure]:
    default = Figure("network", _bits(part.entry.network.bytes_per_s), _CATALOGUE)
    stated = Figure("network", given, "given: --network") if given else None
    if not measured:
        return [stated or default]
    best = _best(measured, evidence)
    source = f"measured: each node sent at least this in {best.run.file}"
    return [stated or Figure("network", _bits(best.bytes_per_s), source), *_latency("network_latency", measured)]


def _best(measured: list[Measurement], evidence: Evidence) -> Measurement:
    """Take the fastest run, since each is a lower bound on the link's rate."""
    worst, best = (pick(measured, key=lambda found: found.bytes_per_s) for pick in (min, max))
    if (ratio := best.bytes_per_s / worst.bytes_per_s) > 1.5:
        evidence.guesses.append(f"{best.run.place} shows {ratio:.1f} times the rate of {worst.run.place}, and is used.")
    return best


def _bits(bytes_per_s: float) -> str:
    return f"{bytes_per_s * 8 / 1e9:.4g} Gbit/s"


def _latency(key: str, measured: list[Measurement]) -> list[Figure]:
    best = min((found for found in measured if found.least_s), key=lambda found: found.least_s or 0, default=None)
    if not best or not best.least_s:
        return []
    time = f"{best.least_s * 1e6:.3g} us"
    return [Figure(key, time, f"measured: a small all_reduce took {time} in {best.run.file}", best)]
