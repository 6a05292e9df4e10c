"""Read what Slurm says of its nodes: the output of `sinfo` and `scontrol show node`, slurm.conf and gres.conf."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from whale.errors import InputError
from whale.inputs.importer.hostfile import MAX_HOSTS, expanded
from whale.inputs.importer.nvidia_smi import MAX_GPUS
from whale.inputs.importer.transcript import lines_of, short_name

ANY_NODE = ""  # the name under which a gres.conf describes whichever node it lies on
ADVICE = 'Save the output of: sinfo -N -o "%N %G %m %f %T"'

_NAME_COLUMNS = ("NODELIST", "HOSTNAMES")
_COLUMN = re.compile(r"[A-Z][A-Z_:()/]*")
_HOSTS = re.compile(r"(?:[\w.,-]|\[[\d,-]++\])++", re.A)
_GPU = re.compile(r"(?:gres[:/])?gpu(?::(?!\d++$)(?P<type>[\w.+-]++))?(?::no_consume)?[:=](?P<count>\d{1,6})", re.I)
_SETTING = re.compile(r"""(?<!\S)(\w++)=("[^"]*+"|\S*+)""")
_UNUSABLE = re.compile(r"down|dra?i?n|fail|inval|future|futr", re.I)
_LONGEST_LINE = 100_000


@dataclass(frozen=True)
class Node:
    file: str
    gpus: tuple[tuple[str, int], ...] | None = None  # each type, or "", with its count. None: the file does not say
    clues: str = ""  # its features and partitions, which often name the GPU
    memory_mib: int | None = None
    is_down: bool = False

    def joined(self, other: Node) -> Node:
        """Two accounts of one node. The one that names its GPUs' types says more."""
        best = max(self, other, key=lambda node: (any(kind for kind, _ in node.gpus or ()), node.gpus is not None))
        clues = " ".join(dict.fromkeys(f"{self.clues} {other.clues}".split()[:64]))
        memory_mib = self.memory_mib or other.memory_mib
        return replace(best, clues=clues, memory_mib=memory_mib, is_down=self.is_down or other.is_down)


def read_nodes(text: str, file: str) -> dict[str, Node]:
    """Empty if the text has nothing of Slurm's."""
    nodes: dict[str, Node] = {}
    listed, lines = 0, list(lines_of(text, file, _LONGEST_LINE))
    for place, names, node in (*_table(lines, file), *_settings(lines, file)):
        hosts = _hosts(names, place, 4 * MAX_HOSTS - listed) if names else [ANY_NODE]
        listed += len(hosts)  # once for each of a node's partitions
        for host in hosts:
            nodes[host] = nodes[host].joined(node) if host in nodes else node
    for place, names, node in _gres_lines(lines, file):
        hosts = _hosts(names, place, 4 * MAX_HOSTS - listed) if names else [ANY_NODE]
        listed += len(hosts)
        for host in hosts:
            earlier = nodes.get(host, Node(file))
            adds = earlier.gpus and earlier.memory_mib is None and not earlier.clues  # to other lines of gres.conf
            total = Counter(dict(earlier.gpus or ())) + Counter(dict(node.gpus or ()))
            nodes[host] = replace(node, gpus=_checked(total, place)) if adds else earlier.joined(node)
    return nodes


def _hosts(names: str, place: str, room: int) -> list[str]:
    if not _HOSTS.fullmatch(names):
        raise InputError(f"{place}: the list of nodes {names[:80]!r} is cut short or damaged. {ADVICE}")
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[\d,-]++\]|[^,])++", names):
        hosts += map(short_name, expanded(item, place, min(room, MAX_HOSTS) - len(hosts)))
    return hosts


def _table(lines: list[tuple[int, str]], file: str) -> Iterator[tuple[str, str, Node]]:
    """The rows of sinfo, whatever its columns. Without its header, a row must be just the nodes and their GRES."""
    columns: list[str] = []
    for number, line in lines:
        place, separator = f"{file}, line {number}", "|" if "|" in line else ";" if ";" in line else None
        cells = [cell.strip() for cell in line.split(separator)]
        if set(cells) & set(_NAME_COLUMNS) and all(_COLUMN.fullmatch(cell) for cell in cells if cell):
            columns = cells
            continue
        if not columns and len(cells) == 2 and re.match(r"(?:.*,)?gpu:|\(null\)", cells[1]) and "=" not in cells[0]:
            row = {"NODELIST": cells[0], "GRES": cells[1]}
        elif columns and len(cells) >= len(columns) and (len(cells) == len(columns) or "REASON" in columns[-1]):
            row = dict(zip(columns, cells, strict=False))
        elif columns and re.search(r"\bgpu:", line) and not _SETTING.match(line):
            raise InputError(f"{place}: the row does not have the header's {len(columns)} columns. {ADVICE}")
        else:
            continue
        names = row.get("NODELIST") or row.get("HOSTNAMES")
        if not names or row.get("NODES") == "0" or names in ("n/a", "(null)") or re.search(r"[$#=]|^sinfo$", line[:80]):
            continue
        if row.get("NODES", "").isdigit() and len(_hosts(names, place, MAX_HOSTS)) != int(row["NODES"][:9]):
            raise InputError(f"{place}: the list {names[:80]!r} does not have the row's {row['NODES']} nodes. {ADVICE}")
        clues = " ".join(row.get(name, "") for name in ("AVAIL_FEATURES", "ACTIVE_FEATURES", "FEATURES", "PARTITION"))
        gpus = _gpus(row["GRES"], place) if "GRES" in row else None
        yield place, names, Node(file, gpus, clues.strip(), _mebibytes(row.get("MEMORY")), _is_down(row.get("STATE")))


def _settings(lines: list[tuple[int, str]], file: str) -> Iterator[tuple[str, str, Node]]:
    """The nodes of scontrol, which indents a node's further lines, and those of slurm.conf."""
    records: list[tuple[int, dict[str, str]]] = []
    is_open = False
    for number, line in lines:
        values = _values(line)
        if line.lower().startswith("nodename=") and "name" not in values and "autodetect" not in values:
            records.append((number, values))
            is_open = True
        elif is_open and values and "partitionname" not in values and "name" not in values:
            records[-1] = records[-1][0], values | records[-1][1]
        else:
            is_open = is_open and not values
    defaults: dict[str, str] = {}
    for number, own in records:
        place, values = f"{file}, line {number}", defaults | own
        if own["nodename"].upper() == "DEFAULT":
            defaults = values
            continue
        counted = ",".join(re.findall(r"gres/gpu=\d+", values.get("cfgtres", "")))
        names = ("availablefeatures", "features", "feature", "partitions")
        clues = " ".join(values.get(name, "") for name in names).strip()
        gpus, memory_mib = _gpus(values.get("gres") or counted, place), _mebibytes(values.get("realmemory"))
        yield place, own["nodename"], Node(file, gpus, clues, memory_mib, _is_down(values.get("state")))


def _gres_lines(lines: list[tuple[int, str]], file: str) -> Iterator[tuple[str, str, Node]]:
    for number, line in lines:
        values, place = _values(line), f"{file}, line {number}"
        if values.get("name", "").lower() == "gpu":
            devices = re.findall(r"(?:\[[\d,-]++\]|[^,])++", values.get("file", ""))
            count = sum(len(expanded(device, place, MAX_HOSTS)) for device in devices)
            if values.get("count", "").isdigit():
                count = int(values["count"][:9])
            gpus = _checked(Counter({values.get("type", "").lower(): count or 1}), place)
            yield place, values.get("nodename", ANY_NODE), Node(file, gpus)
        elif "autodetect" in values and "name" not in values:
            yield place, values.get("nodename", ANY_NODE), Node(file)


def _values(line: str) -> dict[str, str]:
    return {key.lower(): value.strip('"') for key, value in reversed(_SETTING.findall(line.partition("#")[0]))}


def _gpus(gres: str, place: str) -> tuple[tuple[str, int], ...]:
    """From a list such as gpu:a100:4(S:0-1),shard:16."""
    found: Counter[str] = Counter()
    for item in re.sub(r"\([^()]*+\)?", "", gres).split(","):
        if gpu := _GPU.fullmatch(item):
            found[(gpu["type"] or "").lower()] += int(gpu["count"])
        elif item.lower().startswith("gpu:"):
            raise InputError(f"{place}: the GRES {item[:80]!r} has no count, so it is cut short. {ADVICE}")
    return _checked(found, place)


def _checked(gpus: Counter[str], place: str) -> tuple[tuple[str, int], ...]:
    if gpus.total() > MAX_GPUS:
        raise InputError(f"{place}: a node has {gpus.total():,} GPUs, over the limit of {MAX_GPUS}.")
    return tuple((+gpus).items())


def _mebibytes(text: str | None) -> int | None:
    """sinfo writes 512000+ for nodes that have at least that. Slurm's default of 1 says nothing."""
    found = re.fullmatch(r"(\d{4,9})\+?", text or "")
    return int(found[1]) if found else None


def _is_down(state: str | None) -> bool:
    """A cloud's node that is powered down starts when a job needs it."""
    return bool(_UNUSABLE.search(re.sub(r"pow\w*", "", state or "", flags=re.I)))
