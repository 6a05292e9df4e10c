"""Read the hostfiles of Open MPI, MPICH, Horovod, DeepSpeed, PBS and Slurm."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass

from whale.errors import InputError
from whale.inputs.importer.transcript import short_name

MAX_HOSTS = 65_536

_NAME = r"\w[\w.-]{0,252}+(?:\[[\d,-]++\][\w.-]*+)?"
_ENTRY = re.compile(
    rf"(?:[\w.-]++@)?(?P<name>{_NAME})(?::(?P<count>\d{{1,6}}))?(?P<options>(?:\s++[a-z_-]++=[\w.:]++)*+)", re.I | re.A
)
_OPTIONS = ("slots", "max_slots", "max-slots", "cpu", "cpus", "count", "port", "ifhn", "user", "username", "binding")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None
    file: str


def read_hosts(text: str, file: str) -> list[Host]:
    """A host that is listed again gains slots, as in Open MPI and PBS."""
    hosts: dict[str, Host] = {}
    listed = 0
    for number, line in enumerate(text.split("\n"), 1):
        line = re.sub(r" ?= ?", "=", " ".join(line.partition("#")[0].split()))
        place = f"{file}, line {number}"
        for item in filter(None, map(str.strip, re.findall(r"(?:\[[\d,-]*+\]|[^,])++", line))):
            entry = _ENTRY.fullmatch(item)
            if not entry or entry["name"].isdigit():
                raise InputError(
                    f"{place}: {reprlib.repr(line)} is not a hostfile's line, such as 'node1 slots=8', and the file "
                    "holds no output of nvidia-smi, Slurm or nccl-tests. Check the path, or save the output unedited."
                )
            slots = _slots(entry, place)
            for name in map(short_name, expanded(entry["name"], place, MAX_HOSTS - listed)):
                listed += 1
                earlier = hosts.get(name)
                total = (earlier.slots or 1) + (slots or 1) if earlier else slots
                hosts[name] = Host(name, total, file)
    if not hosts:
        raise InputError(f"{file} is empty. Check that the command which wrote it succeeded.")
    return list(hosts.values())


def _slots(entry: re.Match[str], place: str) -> int | None:
    pairs = [option.lower().split("=") for option in entry["options"].split()]
    for key, _ in pairs:
        if key not in _OPTIONS:
            raise InputError(f"{place}: unknown option {key[:80]!r}. Write the number of GPUs as slots=8.")
    counts = [value for key, value in pairs if key == "slots"] + ([entry["count"]] if entry["count"] else [])
    if len(counts) > 1 or not all(re.fullmatch(r"0*[1-9]\d{0,3}", count[:20]) for count in counts):
        raise InputError(f"{place}: give the slots once, as a whole number from 1 to 9999, such as slots=8.")
    return int(counts[0]) if counts else None


def expanded(name: str, place: str, room: int) -> list[str]:
    """Slurm's node[01-03,07] is four hosts, and so is rack[1-2]n[1-2]."""
    if name.count("[") > 8:
        raise InputError(f"{place}: {name[:80]!r} has too many ranges. Write it as in node[01-04].")
    prefix, _, rest = name.partition("[")
    spans, _, suffix = rest.partition("]")
    tails = expanded(suffix, place, room) if "[" in suffix else [suffix]
    names = [] if spans else [name]
    for span in spans.split(",") if spans else ():
        ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", span)
        if not ends or int(ends[2] or ends[1]) < int(ends[1]):
            raise InputError(f"{place}: {span[:80]!r} is not a range. Write it as in node[01-04].")
        numbers = range(int(ends[1]), int(ends[2] or ends[1]) + 1)[: max(0, room - len(names)) // len(tails) + 1]
        names += [f"{prefix}{number:0{len(ends[1])}}{tail}" for number in numbers for tail in tails]
        if len(names) > room:
            break
    if len(names) > room:
        raise InputError(f"{place}: the file is over the limit of {MAX_HOSTS:,} hosts. Use --nodes in its place.")
    return names
