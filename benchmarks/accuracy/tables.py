"""Read the folder of published measurements."""

import csv
from pathlib import Path

from whale.inputs.catalogue import Entry, find_device

Row = dict[str, str]


def read_rows(folder: Path, name: str) -> list[Row]:
    path = folder / f"{name}.csv"
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Name the folder that holds the published measurements.")
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def entry_of(gpu: str) -> Entry:
    """An A100 of unknown memory is taken as the larger one."""
    found = find_device("A100-80GB" if gpu == "A100" else gpu)
    if found is None:
        raise SystemExit(f"The catalogue has no {gpu}. Add it to whale/inputs/catalogue.py.")
    return found[0]
