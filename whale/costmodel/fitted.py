"""The numbers that were fitted to published measurements. `benchmarks/accuracy/refit.py` writes their file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("fitted.json")
NUMBERS: dict[str, Any] = json.loads(PATH.read_text())
