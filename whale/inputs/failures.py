"""What failures cost a long training, and how often it should write a checkpoint.

Devices fail independently and at a constant rate, and one failure stops all. With M between a job's failures, R to
restart and C to write a checkpoint, T of work and its checkpoint are expected to take M e^(R/M) (e^((T+C)/M) - 1)
(Daly, 2006). That counts the failures during a checkpoint or a restart too.
"""

from __future__ import annotations

from math import exp, expm1, log1p
from typing import NamedTuple, Self

from whale.ir.plan import Aim

_LARGEST_POWER = 15  # a job that fails so often never ends, and its time must only stay finite


class Failures(NamedTuple):
    between_s: float  # the mean time between failures of the whole job
    checkpoint_s: float
    restart_s: float

    @classmethod
    def of(cls, aim: Aim, devices: int) -> Self | None:
        if not aim.mtbf_s:
            return None
        return cls(aim.mtbf_s / devices, aim.checkpoint_time_s or 0.0, aim.restart_time_s or 0.0)

    def expected_s(self, work_s: float) -> float:
        """The time until this much work is done and its checkpoint is written."""
        restarts, tries = (
            min(seconds / self.between_s, _LARGEST_POWER) for seconds in (self.restart_s, work_s + self.checkpoint_s)
        )
        return max(self.between_s * exp(restarts) * expm1(tries), work_s + self.checkpoint_s)

    @property
    def best_interval_s(self) -> float:
        """The work between two checkpoints, x times M, for which -log(1 - x) - x = C / M."""
        low, high = 0.0, 1.0
        for _ in range(50):
            x = (low + high) / 2
            low, high = (x, high) if -log1p(-x) - x < self.checkpoint_s / self.between_s else (low, x)
        return high * self.between_s


def goodput(aim: Aim, devices: int) -> float:
    """The part of the time that goes into steps which last, with checkpoints at the best interval."""
    failures = Failures.of(aim, devices)
    return failures.best_interval_s / failures.expected_s(failures.best_interval_s) if failures else 1.0
