"""Read the matrix of `nvidia-smi topo -m`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from whale.errors import InputError
from whale.inputs.importer.transcript import Section

_GPU = re.compile(r"GPU\d{1,4}")
_CELL = re.compile(r"X|NV(\d{1,2})|SYS|SOC|NODE|PHB|PXB|PIX|PSB|C2C|N/A")
_MOST_PORTS = 18  # of any GPU so far


@dataclass(frozen=True)
class Topology:
    nvlinks: tuple[tuple[int, ...], ...]  # between each pair of GPUs
    file: str
    line: int
    host: str | None

    def links_of_each(self, gpus: Sequence[int]) -> int:
        """The NVLinks that each of `gpus` can use at once; 0 unless they join all, since a ring then crosses PCIe."""
        reached, pending = {gpus[0]}, [gpus[0]]
        while pending:
            row = self.nvlinks[pending.pop()]
            found = [gpu for gpu in gpus if row[gpu] and gpu not in reached]
            reached.update(found)
            pending += found
        if len(reached) < len(gpus):
            return 0
        rows = [[self.nvlinks[one][other] for other in gpus] for one in gpus]
        # Behind a switch, every pair shows the same links, which are all that a GPU has.
        return min(sum(row) if sum(row) <= _MOST_PORTS else max(row) for row in rows)


def read_topologies(section: Section) -> list[Topology]:
    found = []
    for at, (number, line) in enumerate(section.lines):
        words = line.split()
        if words[0] == "GPU0" and len(words) > 1 and (words[1] in ("GPU1", "CPU") or re.match(r"NIC|mlx", words[1])):
            gpus = list(filter(_GPU.fullmatch, words))
            rows = section.lines[at + 1 : at + 1 + len(gpus)]
            # `topo -p2p` prints a matrix of the same shape, which says nothing of links.
            if not any(re.search(r"\s(OK|CNS|GNS|TNS|NS)\b", row) for _, row in rows):
                found.append(Topology(_matrix(gpus, rows, section, number), section.file, number, section.host))
    return found


def _matrix(gpus: list[str], rows: list[tuple[int, str]], section: Section, start: int) -> tuple[tuple[int, ...], ...]:
    matrix = []
    for index, gpu in enumerate(gpus):
        number, line = rows[index] if index < len(rows) else (start, "missing")
        label, *words = line.split()
        cells = list(filter(None, map(_CELL.fullmatch, words[: len(gpus)])))
        if label != gpu or len(cells) < len(gpus) or cells[index][0] != "X":
            raise InputError(
                f"{section.place(number)}: the matrix has no whole row for {gpu}. "
                "Save it with `nvidia-smi topo -m > topo.txt`, since a terminal wraps its lines."
            )
        matrix.append(tuple(int(cell[1] or 0) for cell in cells))
    return tuple(matrix)
