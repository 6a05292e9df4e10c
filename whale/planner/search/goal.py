"""What the search minimises, and the limits of time and money within which it must stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from whale.inputs.failures import goodput
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim

HOUR_S = 3600


def has_prices(cluster: Cluster) -> bool:
    return all(group.price_per_hour is not None for group in cluster.groups)


def price_per_hour(cluster: Cluster, devices: Sequence[int]) -> float | None:
    """A node is paid for in full if any of its devices is used."""
    if not has_prices(cluster):
        return None
    numbers = np.arange(devices.start, devices.stop) if isinstance(devices, range) else np.array(devices)
    counts = np.bincount(cluster.group_indices(np.unique(cluster.nodes(numbers)))).tolist()
    return sum((group.price_per_hour or 0.0) * count for group, count in zip(cluster.groups, counts, strict=False))


@dataclass(frozen=True)
class Goal:
    cluster: Cluster
    aim: Aim = field(default_factory=Aim)

    @property
    def weighs_cost(self) -> bool:
        return self.aim.minimize == "cost" or self.aim.budget is not None

    def rate(self, devices: Sequence[int]) -> float:
        """What a second on these devices counts for. Without prices, each device costs the same."""
        if self.aim.minimize == "time":
            return 1.0
        price = price_per_hour(self.cluster, devices)
        return len(devices) if price is None else max(price, 1e-12)

    def longest_s(self, devices: Sequence[int]) -> float:
        """The slowest step on these devices that keeps to the deadline and the budget."""
        price = price_per_hour(self.cluster, devices) if self.aim.budget is not None else None
        affordable_s = self.aim.budget / price * HOUR_S if self.aim.budget is not None and price else inf
        longest_s = min(affordable_s, self.aim.deadline_s or inf) / (self.aim.steps or 1)
        return longest_s * goodput(self.aim, len(devices)) if longest_s < inf else inf
