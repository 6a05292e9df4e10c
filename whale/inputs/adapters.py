"""What a file of LoRA adapters says about itself."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from whale.errors import InputError
from whale.ir import records

SUFFIX = ".safetensors"
METADATA_KEY = "whale_adapters"


@dataclass(frozen=True)
class AdapterNotes:
    rank: int
    base_checksum: int  # of one frozen kernel, since adapters are worthless on other weights


def read_notes(path: Path) -> AdapterNotes:
    from whale.inputs.published import open_file

    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path, which starts from {Path.cwd()}.")
    try:
        notes = json.loads(open_file(path).metadata[METADATA_KEY])
    except (KeyError, json.JSONDecodeError):
        raise InputError(
            f"{path} holds no adapters that Whale saved. Name a file from `whale run --lora RANK --save FILE{SUFFIX}`."
        ) from None
    return records.from_json(AdapterNotes, notes, f"The adapters {path}")
