"""Notice when the batches grow longer than a plan has room for."""

from __future__ import annotations

from math import prod
from typing import Any

from whale.ir.plan import Memory, Plan
from whale.profiler.batches import resized, spec_of, tensors_of


class Lengths:
    """`spec` is that of the batch for which the plan was made."""

    def __init__(self, spec: Any, plan: Plan, trains: bool) -> None:
        self.longest, self._plan, self._trains = spec, plan, trains
        self._planned = _sizes(spec)
        self._growth = self._priced_growth = 1.0

    def outgrows(self, batch: Any) -> bool:
        """Whether this batch might not fit. Attention's activations grow with the square of the length, at worst."""
        growth = max(size / max(planned, 1) for size, planned in zip(_sizes(batch), self._planned, strict=False))
        if growth <= self._growth:
            return False
        self._growth, self.longest = growth, resized(spec_of(batch), self._plan.batch_size)
        memories = (stage.estimate.memory for stage in self._plan.stages if stage.estimate)
        return any(memory.excess_bytes + (growth**2 - 1) * self._growing_bytes(memory) > 0 for memory in memories)

    def _growing_bytes(self, memory: Memory) -> int:
        """An op's temporaries are no larger than what the backward pass keeps, if there is one."""
        return 2 * memory.activation_bytes if self._trains else memory.activation_bytes + memory.workspace_bytes

    @property
    def has_grown(self) -> bool:
        """Since the plan was last priced."""
        return self._growth > self._priced_growth

    def priced(self) -> Any:
        """Return the spec of the longest batch, for which the plan is about to be priced."""
        self._priced_growth = self._growth
        return self.longest


def _sizes(batch: Any) -> list[int]:
    """The elements that each tensor has for a sample."""
    return [prod(tuple(tensor.shape)[1:]) for tensor in tensors_of(batch)]
