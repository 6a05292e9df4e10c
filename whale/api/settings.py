"""What `whale serve` can be told."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    token: str = field(repr=False)
    workers: int  # searches at once
    queue: int  # searches that may wait for a worker
    timeout_s: float  # of one search, with its profiling
    cpu_devices: int  # shared out between jobs
