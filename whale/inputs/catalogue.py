"""Known devices, and the node that each usually comes in.

GPU rates are dense peaks from secondary tables, which docs/devices.md names for each card. Node sizes, networks, PCIe
rates, bridges, latencies and everything about the CPU are assumed.
"""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from whale.errors import InputError
from whale.inputs.device_names import DeviceName, parse_device_name
from whale.ir.cluster import Device, Link

# One CPU core, and the link between CPU devices of one host.
CPU = Device(
    name="cpu",
    kind="cpu",
    memory_bytes=8 * 2**30,
    memory_bytes_per_s=10e9,
    float32_flops_per_s=60e9,
    float16_flops_per_s=10e9,
    bfloat16_flops_per_s=10e9,
    source="assumed",
)
CPU_LINK = Link(bytes_per_s=5e9, latency_s=20e-6, kind="memory")
CPU_NETWORK = Link(bytes_per_s=10e9 / 8, latency_s=100e-6)

NVLINK_LATENCY_S = 3e-6
PCIE_LATENCY_S = 5e-6
NETWORK_LATENCY_S = 10e-6
_PCIE_BYTES_PER_S = {3: 15.75e9, 4: 31.5e9, 5: 63e9}  # 16 lanes, one way, by generation
# An optional NVLink bridge joins two cards, or four H200 NVL. One way.
_BRIDGE_GB_PER_S = {
    **dict.fromkeys(("A40", "RTX-A6000", "RTX-3090"), 56),
    **dict.fromkeys(("A100-PCIe-40GB", "A100-PCIe-80GB", "H100-PCIe", "H100-NVL"), 300),
    "H200-NVL": 450,
}
_BRIDGED_CARDS = {"H200-NVL": 4}
_RACK_DEVICES = {"GB200": 72, "GB300": 72}  # that NVLink joins
# GeForce cards cannot read each other's memory. The others can, but not in the cloud machines that they mostly come in.
_WITHOUT_PEER_ACCESS = ("RTX-3090", "RTX-4090", "RTX-5090", "T4", "A10G", "L4")
_ADA = ("L4", "L20", "L40", "L40S", "RTX-4090")
_WITH_FASTER_FP4 = ("B300", "GB300")


@dataclass(frozen=True)
class Generation:
    capability: int  # CUDA's major compute capability
    pcie: int
    held_mib: int  # by the driver and one CUDA context, as the pools in public logs of TensorFlow imply

    @property
    def card_bytes_per_s(self) -> float:
        """The fastest network card that one slot of its PCIe feeds."""
        return 100e9 / 8 * 2 ** (self.pcie - 3)


PASCAL = Generation(6, pcie=3, held_mib=480)
VOLTA = Generation(7, pcie=3, held_mib=730)
TURING = Generation(7, pcie=3, held_mib=560)
AMPERE_HBM = Generation(8, pcie=4, held_mib=1190)
AMPERE_ADA = Generation(8, pcie=4, held_mib=930)  # with GDDR
HOPPER = Generation(9, pcie=5, held_mib=1000)
HOPPER_HBM3E = Generation(9, pcie=5, held_mib=3440)  # from a single log
BLACKWELL = Generation(10, pcie=5, held_mib=1500)  # assumed


@dataclass(frozen=True)
class Entry:
    """A device with its usual node."""

    device: Device
    generation: Generation
    listed_bytes: int  # the total memory that nvidia-smi prints
    devices_per_node: int
    nvlink: Link | None  # that joins all of a node's devices
    bridge: Link | None
    bus: Link  # PCIe, or the host's memory for CPU devices
    network: Link

    @property
    def link(self) -> Link:
        return self.nvlink or self.bus

    @property
    def format_speedups(self) -> dict[str, int]:
        """The formats of products that it has beyond 16 bits, with their peak rates in multiples of that one's."""
        name, capability = self.device.name.partition("-MIG-")[0], self.generation.capability
        if capability >= BLACKWELL.capability:
            return {"fp8": 2, "mxfp8": 2, "nvfp4": 6 if name in _WITH_FASTER_FP4 else 4}
        return {"fp8": 2} if capability >= HOPPER.capability or name in _ADA else {}

    @property
    def bridged_cards(self) -> int:
        return _BRIDGED_CARDS.get(self.device.name, 2)

    def rack_domain(self, devices: int, nodes: int) -> int | None:
        """How many devices of so many nodes NVLink joins, where that is more than a node.

        A job that outgrows a rack takes a power of two of each, so that its groups do not straddle two.
        """
        rack = _RACK_DEVICES.get(self.device.name, 0) // self.devices_per_node
        if nodes == 1 or not rack or devices > self.devices_per_node:
            return None
        return devices * (nodes if nodes <= rack else 2 ** (rack.bit_length() - 1))

    @property
    def sources(self) -> dict[str, str]:
        """Whether each figure is measured, from a datasheet or assumed."""
        rates = dict.fromkeys(("memory", "memory_bandwidth", "flops"), self.device.source)
        return rates | {"link": "datasheet" if self.nvlink else "assumed", "node": "assumed", "network": "assumed"}

    @property
    def is_mig_slice(self) -> bool:
        return "-MIG-" in self.device.name

    @property
    def link_name(self) -> str:
        return "NVLink" if self.nvlink else "PCIe" if self.device.kind == "gpu" else "shared memory"


def _gpu(
    name: str,
    generation: Generation,
    memory_gib: int,
    listed_mib: int,
    memory_gb_per_s: float,
    float32_tflops: float,
    float16_tflops: float,
    nvlink_gb_per_s: float | None,
    devices_per_node: int,
    network_gbit_per_s: float,
) -> Entry:
    half = float16_tflops * 1e12
    device = Device(
        name=name,
        kind="gpu",
        memory_bytes=memory_gib * 2**30,
        memory_bytes_per_s=memory_gb_per_s * 1e9,
        float32_flops_per_s=float32_tflops * 1e12,
        float16_flops_per_s=half,
        bfloat16_flops_per_s=half if generation.capability >= 8 else None,
        source="datasheet",
    )
    return Entry(
        device,
        generation,
        listed_mib * 2**20,
        devices_per_node,
        nvlink=_nvlink(nvlink_gb_per_s),
        bridge=_nvlink(_BRIDGE_GB_PER_S.get(name)),
        bus=Link(_PCIE_BYTES_PER_S[generation.pcie], PCIE_LATENCY_S, "pcie", name not in _WITHOUT_PEER_ACCESS),
        network=Link(network_gbit_per_s * 1e9 / 8, NETWORK_LATENCY_S),
    )


def _nvlink(gb_per_s: float | None) -> Link | None:
    return Link(gb_per_s * 1e9, NVLINK_LATENCY_S, "nvlink") if gb_per_s else None


# A vague name takes its first match, so within a model SXM comes before PCIe and less memory before more.
# fmt: off
_GPUS = (
    #    name              generation   GiB  listed  GB/s float32 float16 NVLink node Gbit/s
    _gpu("P100",           PASCAL,       16,  16384,  732,   10.6,   21.2,    80,  8,  100),
    _gpu("P100-PCIe",      PASCAL,       16,  16384,  732,    9.3,   18.7,  None,  4,   25),
    _gpu("T4",             TURING,       16,  15360,  300,    8.1,     65,  None,  4,   50),
    _gpu("V100-16GB",      VOLTA,        16,  16384,  900,   15.7,    125,   150,  8,  100),
    _gpu("V100-32GB",      VOLTA,        32,  32768,  900,   15.7,    125,   150,  8,  100),
    _gpu("V100-PCIe-16GB", VOLTA,        16,  16384,  900,   14.1,    112,  None,  4,   25),
    _gpu("V100-PCIe-32GB", VOLTA,        32,  32768,  900,   14.1,    112,  None,  4,   25),
    _gpu("V100S",          VOLTA,        32,  32768, 1134,   16.4,    130,  None,  4,   25),
    _gpu("A10",            AMPERE_ADA,   24,  23028,  600,   62.5,    125,  None,  4,   50),
    _gpu("A10G",           AMPERE_ADA,   24,  23028,  600,     35,     70,  None,  4,   50),
    _gpu("A30",            AMPERE_HBM,   24,  24576,  933,   82.6,    165,  None,  4,   50),
    _gpu("A40",            AMPERE_ADA,   48,  46068,  696,   74.8,  149.7,  None,  4,  100),
    _gpu("L4",             AMPERE_ADA,   24,  23034,  300,     60,    121,  None,  8,  100),
    _gpu("L20",            AMPERE_ADA,   48,  46068,  864,   59.8,  119.5,  None,  8,  200),
    _gpu("L40",            AMPERE_ADA,   48,  46068,  864,   90.5,    181,  None,  8,  200),
    _gpu("L40S",           AMPERE_ADA,   48,  46068,  864,    183,    362,  None,  8,  200),
    _gpu("RTX-A6000",      AMPERE_ADA,   48,  49140,  768,   77.4,  154.8,  None,  4,   25),
    _gpu("RTX-3090",       AMPERE_ADA,   24,  24576,  936,   35.6,     71,  None,  4,   10),
    _gpu("RTX-4090",       AMPERE_ADA,   24,  24564, 1008,   82.6,  165.2,  None,  4,   10),
    _gpu("RTX-5090",       BLACKWELL,    32,  32607, 1792,  104.8,  209.5,  None,  4,   10),
    _gpu("A100-40GB",      AMPERE_HBM,   40,  40960, 1555,    156,    312,   300,  8, 1600),
    _gpu("A100-80GB",      AMPERE_HBM,   80,  81920, 2039,    156,    312,   300,  8, 1600),
    _gpu("A100-PCIe-40GB", AMPERE_HBM,   40,  40960, 1555,    156,    312,  None,  4,  100),
    _gpu("A100-PCIe-80GB", AMPERE_HBM,   80,  81920, 1935,    156,    312,  None,  4,  100),
    _gpu("A800",           AMPERE_HBM,   80,  81920, 2039,    156,    312,   200,  8,  800),
    _gpu("A800-PCIe",      AMPERE_HBM,   80,  81920, 1935,    156,    312,  None,  4,  100),
    _gpu("H100",           HOPPER,       80,  81559, 3350,  494.5,    989,   450,  8, 3200),
    _gpu("H100-PCIe",      HOPPER,       80,  81559, 2000,    378,    756,  None,  4,  200),
    _gpu("H100-NVL",       HOPPER,       94,  95830, 3900,  417.5,    835,  None,  4,  200),
    _gpu("H800",           HOPPER,       80,  81559, 3350,  494.5,    989,   200,  8, 3200),
    _gpu("H800-PCIe",      HOPPER,       80,  81559, 2000,    378,    756,  None,  4,  200),
    _gpu("GH200",          HOPPER,       96,  97871, 4000,  494.5,    989,   450,  4,  800),
    _gpu("H200",           HOPPER_HBM3E, 141, 143771, 4800, 494.5,    989,   450,  8, 3200),
    _gpu("H200-NVL",       HOPPER_HBM3E, 141, 143771, 4800, 417.5,    835,  None,  4,  400),
    _gpu("GH200-144GB",    HOPPER_HBM3E, 144, 143771, 4800, 494.5,    989,   450,  2,  400),
    _gpu("H20",            HOPPER,       96,  97871, 4000,     74,    148,   450,  8, 1600),
    _gpu("H20-141GB",      HOPPER_HBM3E, 141, 143771, 4800,    74,    148,   450,  8, 1600),
    _gpu("B200",           BLACKWELL,   180, 183359, 8000,   1125,   2250,   900,  8, 3200),
    _gpu("GB200",          BLACKWELL,   186, 189471, 8000,   1250,   2500,   900,  4, 1600),
    _gpu("B300",           BLACKWELL,   288, 275040, 8000,   1125,   2250,   900,  8, 6400),
    _gpu("GB300",          BLACKWELL,   288, 284208, 8000,   1250,   2500,   900,  4, 3200),
)
# fmt: on

_CPU_ENTRY = Entry(CPU, Generation(0, 0, 0), CPU.memory_bytes, 1, None, None, CPU_LINK, CPU_NETWORK)
CATALOGUE = {entry.device.name: entry for entry in (*_GPUS, _CPU_ENTRY)}
_MODELS = {name: parsed.model for name in CATALOGUE if (parsed := parse_device_name(name))}

# Lends its node, PCIe 4 and 100 Gbit/s, to a GPU that the catalogue lacks. Its rates must never be used for that GPU.
PLAIN_NODE = replace(CATALOGUE["L4"], bus=CATALOGUE["L40"].bus)


class Found(NamedTuple):
    entry: Entry
    notes: tuple[str, ...]  # what had to be assumed about a vague name


def find_device(name: str) -> Found | None:
    """Look a device up by any usual spelling."""
    parsed = parse_device_name(name)
    if not parsed:
        return None
    entries = [entry for key, entry in CATALOGUE.items() if _MODELS[key] == parsed.model and _matches(entry, parsed)]
    if not entries:
        return None
    first, notes = entries[0], list[str]()
    if first.device.name != parsed.model:  # "H20" is a whole name, and "A100" is not
        others = [one.device.name for one in entries[1:] if one.device.memory_bytes != first.device.memory_bytes]
        if others and "NVL" not in others[0]:
            notes.append(f"{name.strip()} is taken as {first.device.name}; the other is {others[0]}.")
    entry = _mig_slice(first, parsed.mig_profile) if parsed.mig_profile else first
    return Found(entry, tuple(notes)) if entry else None


def _matches(entry: Entry, name: DeviceName) -> bool:
    is_on_board = {
        None: True,
        "SXM": entry.nvlink is not None,
        "PCIE": entry.nvlink is None,
        "NVL": entry.device.name.endswith("NVL"),
    }
    return is_on_board[name.board] and name.memory_gib in (None, entry.device.memory_bytes // 2**30)


def _mig_slice(whole: Entry, profile: str) -> Entry | None:
    """A profile such as 3g.20gb has 3 of the GPU's 7 compute slices, and 20 GB with their part of the bandwidth."""
    device, gigabytes = whole.device, int(profile.rpartition(".")[2].removesuffix("gb"))
    compute_slices, memory_slices = (4, 4) if device.name == "A30" else (7, 8)
    compute = int(profile[0]) / compute_slices
    memory = round(gigabytes * 2**30 / device.memory_bytes * memory_slices) / memory_slices
    if not (device.bfloat16_flops_per_s and compute <= 1 and 0 < memory <= 1):
        return None
    part = replace(
        device,
        name=f"{device.name}-MIG-{profile}",
        memory_bytes=gigabytes * 2**30,
        memory_bytes_per_s=device.memory_bytes_per_s * memory,
        float32_flops_per_s=device.float32_flops_per_s * compute,
        float16_flops_per_s=device.float16_flops_per_s * compute,
        bfloat16_flops_per_s=device.bfloat16_flops_per_s * compute,
        source="assumed",
    )
    return replace(whole, device=part, listed_bytes=gigabytes * 10**9, devices_per_node=1, nvlink=None, bridge=None)


ASK_FOR_FIGURES = (
    "give its memory, memory_bandwidth and float32_tflops in a cluster file, with float16_tflops and bfloat16_tflops "
    "where it has them, or run `whale calibrate -o cluster.yaml` on its machine"
)


def unknown_device(name: str, where: str) -> InputError:
    keys = {key.upper(): key for key in CATALOGUE}
    bare = re.sub(r"NVIDIA|TESLA", "", name.upper()).strip()
    close = [keys[key] for key in difflib.get_close_matches(bare, keys, n=3, cutoff=0.5)]
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(
        f"{where}: unknown device {name!r}.{guess} The catalogue has {', '.join(CATALOGUE)}. "
        f"For another device, {ASK_FOR_FIGURES}."
    )
