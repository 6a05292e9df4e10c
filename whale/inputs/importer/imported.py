"""An imported cluster, and its file, which says where each figure comes from."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from whale.inputs.cluster_file import FORMAT
from whale.inputs.importer.entries import Entry

_HOSTS_SHOWN = 8


@dataclass(frozen=True)
class Imported:
    entries: tuple[Entry, ...]
    understood: tuple[str, ...]
    assumptions: tuple[str, ...]
    remarks: tuple[str, ...]

    @property
    def request(self) -> str | None:
        """What the user must fill in before a plan can use the file."""
        names = dict.fromkeys(str(entry.content()["device"]) for entry in self.entries if entry.lacks_figures)
        if not names:
            return None
        return (
            f"The catalogue lacks {' and '.join(names)}. Before you plan, fill in memory_bandwidth, float32_tflops and "
            "the other missing figures, or run `whale calibrate -o cluster.yaml` on that machine."
        )

    def content(self) -> dict[str, Any]:
        stated = {"assumptions": list(self.assumptions)} if self.assumptions else {}
        return {"format": FORMAT, "nodes": [entry.content() for entry in self.entries], **stated}

    def to_dict(self) -> dict[str, Any]:
        figures = [{one.key: {"value": one.value, "source": one.source} for one in e.figures} for e in self.entries]
        remarks = [*self.remarks, *filter(None, [self.request])]
        return {"cluster": self.content(), "figures": figures, "read": [*self.understood], "remarks": remarks}

    def to_yaml(self) -> str:
        lines = [f"# Read {text}" for text in self.understood] + [f"# {text}" for text in self.remarks]
        if self.request:
            lines.append(f"# {self.request}")
        lines += [f"format: {FORMAT}", "nodes:"]
        for entry in self.entries:
            if entry.hosts:
                more = f" and {len(entry.hosts) - _HOSTS_SHOWN} more" if len(entry.hosts) > _HOSTS_SHOWN else ""
                lines.append(f"  # {', '.join(entry.hosts[:_HOSTS_SHOWN])}{more}")
            for figure in entry.figures:
                lead = "    # " if figure.is_default else "    "
                if figure.key == "device":
                    lead = "  - "
                lines.append(f"{f'{lead}{figure.key}: {_scalar(figure.value)}':<30}  # {figure.source}")
        if self.assumptions:
            lines += ["assumptions:", *(f"  - {_scalar(text)}" for text in self.assumptions)]
        return "".join("".join(filter(str.isprintable, line)) + "\n" for line in lines)


def _scalar(value: str | float | None) -> str:
    if value is None:
        return ""
    is_plain = not isinstance(value, str) or re.fullmatch(r"nvlink|pcie|(?=.*\d)\w[\w ./,;+-]*", value, re.A)
    return str(value) if is_plain else json.dumps(value)
