"""Find a GPU in the catalogue by the name and memory that a tool printed."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from whale.inputs.catalogue import CATALOGUE, Entry
from whale.inputs.cluster_file import find_part
from whale.inputs.importer.nvidia_smi import Gpu
from whale.inputs.units import format_size

_STAND_IN = "A10"  # as for an unknown GPU of the `local` cluster
# What remains of names that the table cut, where that settles the board.
_CUT_NAMES = (
    (r"-PCIE?$", "-PCIE"),
    (r"-SXM?\d?$", "-SXM"),
    (r"A100 80GB?$", "A100 80GB PCIe"),
    (r"H100 80GB?$", "H100"),
)


@dataclass(frozen=True)
class Part:
    name: str
    entry: Entry  # for a GPU that the catalogue lacks, the one that stands in
    is_known: bool
    memory_bytes: int | None
    guesses: tuple[str, ...]


def is_cut(gpu: Gpu) -> bool:
    return gpu.name.endswith(("...", "\N{HORIZONTAL ELLIPSIS}"))


def stem(gpu: Gpu) -> str:
    return gpu.name.rstrip(". \N{HORIZONTAL ELLIPSIS}") or gpu.name


@lru_cache(maxsize=1024)
def model_in(text: str) -> str | None:
    """The catalogue's model among the words of a GPU's, a host's or a file's name, as in "a100" of "gpu-a100-3"."""
    words = re.findall(r"[a-z]+\d+s?(?![a-wyz\d])", re.sub(r"(?<![a-z\d])\d+x", " ", text.lower()))
    return next((word for word in words if find_part(word, None)), None)


def alike(one: Gpu, other: Gpu) -> bool:
    """Whether two tools could have printed these for one GPU."""
    first, second = identify(one), identify(other)
    if first.memory_bytes and second.memory_bytes and not 0.9 < first.memory_bytes / second.memory_bytes < 1.11:
        return False
    return first.name == second.name or any(
        is_cut(a) and b.name.startswith(stem(a)) for a, b in ((one, other), (other, one))
    )


@lru_cache(maxsize=1024)
def identify(gpu: Gpu) -> Part:
    name, memory = stem(gpu), gpu.memory_bytes
    for pattern, whole in _CUT_NAMES if is_cut(gpu) else ():
        name = re.sub(pattern, whole, name)
    found = find_part(name, memory)
    if not found:
        model = model_in(name)
        entry = ((model and find_part(model, memory)) or (CATALOGUE[_STAND_IN],))[0]
        guesses = [f"nvidia-smi's table cuts the name {gpu.name!r}; its --query-gpu=name gives all."] * is_cut(gpu)
        if memory and not gpu.memory_is_labelled:
            guesses.append(f"The CSV has no header, so its largest size is taken as the total memory of {name}.")
        return Part(name, entry, False, memory, tuple(guesses))
    entry, notes = found
    nominal = entry.device.memory_bytes
    if memory and not 0.85 * nominal <= memory <= 1.02 * nominal:
        if not gpu.memory_is_labelled:
            return Part(entry.device.name, entry, True, None, notes)
        notes += (
            f"{gpu.name} has {format_size(memory)}, but is priced as the {format_size(nominal)} {entry.device.name}.",
        )
    return Part(entry.device.name, entry, True, memory, notes)
