"""Known devices, and the node that each usually comes in.

GPU rates are dense peaks from secondary tables: winston-zhang-orz/gpu-specs, Stas Bekman's ml-engineering,
tech4gamers and NeuSight. Node sizes, networks, PCIe rates, latencies and everything about the CPU are assumed.
"""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass

from whale.errors import InputError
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


@dataclass(frozen=True)
class Entry:
    """A device with its usual node."""

    device: Device
    devices_per_node: int
    nvlink: Link | None
    bus: Link  # PCIe, or the host's memory for CPU devices
    network: Link

    @property
    def link(self) -> Link:
        return self.nvlink or self.bus

    @property
    def sources(self) -> dict[str, str]:
        """Whether each figure is measured, from a datasheet or assumed."""
        rates = dict.fromkeys(("memory", "memory_bandwidth", "flops"), self.device.source)
        return rates | {"link": "datasheet" if self.nvlink else "assumed", "node": "assumed", "network": "assumed"}

    @property
    def link_name(self) -> str:
        return "NVLink" if self.nvlink else "PCIe" if self.device.kind == "gpu" else "shared memory"


def _gpu(
    name: str,
    memory_gib: int,
    memory_gb_per_s: float,
    float32_tflops: float,
    float16_tflops: float,
    bfloat16: bool,
    nvlink_gb_per_s: float | None,
    pcie_generation: int,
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
        bfloat16_flops_per_s=half if bfloat16 else None,
        source="datasheet",
    )
    return Entry(
        device,
        devices_per_node,
        nvlink=Link(nvlink_gb_per_s * 1e9, NVLINK_LATENCY_S, "nvlink") if nvlink_gb_per_s else None,
        bus=Link(_PCIE_BYTES_PER_S[pcie_generation], PCIE_LATENCY_S, "pcie"),
        network=Link(network_gbit_per_s * 1e9 / 8, NETWORK_LATENCY_S),
    )


# A vague name takes its first match, so within a model SXM comes before PCIe and less memory before more.
# fmt: off
_GPUS = (
    #    name              GiB  GB/s  float32 float16 bfloat16 NVLink PCIe node Gbit/s
    _gpu("P100",            16,  732,   10.6,  21.2,  False,     80,   3,   8,  100),
    _gpu("P100-PCIe",       16,  732,    9.3,  18.7,  False,   None,   3,   4,   25),
    _gpu("T4",              16,  300,    8.1,    65,  False,   None,   3,   4,   50),
    _gpu("V100-16GB",       16,  900,   15.7,   125,  False,    150,   3,   8,  100),
    _gpu("V100-32GB",       32,  900,   15.7,   125,  False,    150,   3,   8,  100),
    _gpu("V100-PCIe-16GB",  16,  900,   14.1,   112,  False,   None,   3,   4,   25),
    _gpu("V100-PCIe-32GB",  32,  900,   14.1,   112,  False,   None,   3,   4,   25),
    _gpu("A10",             24,  600,   62.5,   125,   True,   None,   4,   4,   50),
    _gpu("L4",              24,  300,     60,   121,   True,   None,   4,   8,  100),
    _gpu("L40S",            48,  864,    183,   362,   True,   None,   4,   8,  200),
    _gpu("A100-40GB",       40, 1555,    156,   312,   True,    300,   4,   8, 1600),
    _gpu("A100-80GB",       80, 2039,    156,   312,   True,    300,   4,   8, 1600),
    _gpu("A100-PCIe-40GB",  40, 1555,    156,   312,   True,   None,   4,   4,  100),
    _gpu("A100-PCIe-80GB",  80, 1935,    156,   312,   True,   None,   4,   4,  100),
    _gpu("H100",            80, 3350,  494.5,   989,   True,    450,   5,   8, 3200),
    _gpu("H100-PCIe",       80, 2000,    378,   756,   True,   None,   5,   4,  200),
    _gpu("GH200",           96, 4000,  494.5,   989,   True,    450,   5,   4,  800),
    _gpu("H200",           141, 4800,  494.5,   989,   True,    450,   5,   8, 3200),
    _gpu("B200",           180, 8000,   1125,  2250,   True,    900,   5,   8, 3200),
)
# fmt: on

CATALOGUE = {entry.device.name: entry for entry in (*_GPUS, Entry(CPU, 1, None, CPU_LINK, CPU_NETWORK))}

_NAME = re.compile(r"(?:NVIDIA-?)?(?:TESLA-?)?([A-Z]+\d+S?|CPU)((?:-(?:SXM\d?|PCIE|\d+-?(?:GIB|GB|G)|HBM\d?E?))*)")


def find_device(name: str) -> tuple[Entry, tuple[str, ...]] | None:
    """Look a device up by any usual spelling. Also returns what had to be assumed about a vague name."""
    match = _NAME.fullmatch(re.sub(r"[\s_\u2010-\u2015-]+", "-", name.strip().upper()))
    if not match:
        return None
    model, details = match.groups()
    entries = [entry for key, entry in CATALOGUE.items() if key.upper().split("-")[0] == model]
    if "PCIE" in details:
        entries = [entry for entry in entries if not entry.nvlink]
    if "SXM" in details:
        entries = [entry for entry in entries if entry.nvlink]
    memory = re.search(r"-(\d+)-?G", details)
    # nvidia-smi names the 96 GB GH200 by its host's memory.
    if memory and (model, memory[1]) not in {("GH200", "120"), ("GH200", "480")}:
        entries = [entry for entry in entries if entry.device.memory_bytes == int(memory[1]) * 2**30]
    if not entries:
        return None
    first = entries[0].device
    larger = [entry.device.name for entry in entries if entry.device.memory_bytes != first.memory_bytes]
    return entries[0], ((f"{name.strip()} is taken as {first.name}; the other is {larger[0]}.",) if larger else ())


def unknown_device(name: str, where: str) -> InputError:
    keys = {key.upper(): key for key in CATALOGUE}
    bare = re.sub(r"NVIDIA|TESLA", "", name.upper()).strip()
    close = [keys[key] for key in difflib.get_close_matches(bare, keys, n=3, cutoff=0.5)]
    guess = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(
        f"{where}: unknown device {name!r}.{guess} The catalogue has {', '.join(CATALOGUE)}. "
        "For another device, give its memory, memory_bandwidth and float32_tflops in a cluster file."
    )
