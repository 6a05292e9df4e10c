"""Undo what terminals and launchers do to a tool's output: colours, labels, and the lines of several hosts mixed."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from whale.errors import InputError

MAX_LINES = 200_000
_LINE_CHARACTERS = 2000  # no tool prints more that matters

# Terminals' escapes; then mpirun --tag-output, the time stamps of container logs, and a mail's quotes.
_ESCAPE = re.compile(r"\x1b?\[\d{1,2}(?:;\d{1,3})*m|\x1b\[[\d;?]*[A-Za-z]")
_STAMP = re.compile(r"\[[^\]]*\]<std(?:out|err)>:|\[?\d{4}-\d\d-\d\dT[\d:.]+Z?\]? |(?:> ?)+")
_LABEL = re.compile(r" *([\w.-]+):(?: |\t|$)")  # of pdsh, clush and srun --label


@dataclass
class Section:
    """The lines that one host printed, with their numbers in the file."""

    file: str
    host: str | None
    lines: list[tuple[int, str]] = field(default_factory=list)

    def place(self, number: int) -> str:
        return f"{self.file}, line {number}"


def short_name(host: str) -> str:
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]


def lines_of(text: str, file: str, characters: int = _LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, and without escapes and stamps."""
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{file} is over the limit of {MAX_LINES:,} lines. Run the tool without NCCL_DEBUG or a loop.")
    for number, line in enumerate(text.split("\n"), 1):
        line = _ESCAPE.sub("", line[:characters]).replace("\N{NO-BREAK SPACE}", " ")
        if stamp := _STAMP.match(line):
            line = line[stamp.end() :]
        if line.strip():
            yield number, line.strip()


def sections_of(text: str, file: str, hosts: Collection[str] = ()) -> list[Section]:
    """A prompt or a heading that names one of `hosts` starts that host's section."""
    sections: dict[str | None, Section] = {}
    key: str | None
    heading = None
    for number, line in lines_of(text, file):
        label = _LABEL.match(line)
        if label and line[label.end() :].strip():
            key, line = short_name(label[1]), line[label.end() :]
        else:
            key = heading = _host_named(line, hosts) or heading
        if key not in sections:
            sections[key] = Section(file, None if key is None or key.isdigit() else key)
        if line.strip():
            sections[key].lines.append((number, line.strip()))
    return list(sections.values())


def _host_named(line: str, hosts: Collection[str]) -> str | None:
    if not hosts or re.search(r"\||\bRank\b|NCCL|mpirun|slots=|\bGPU\d", line):
        return None
    # The last, as in "login:~$ ssh node2 nvidia-smi".
    return next((name for name in map(short_name, reversed(re.findall(r"[\w.-]+", line))) if name in hosts), None)
