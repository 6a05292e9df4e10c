"""Lower bounds on instructions' times, for a fraction of the work of pricing them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import numpy as np

from whale.ir.instructions import HOST, Compute, Instruction
from whale.ir.layout import Axis
from whale.planner.tables.price_list import ON_ALL, PriceList
from whale.planner.tables.pricing import ANY_ROWS, Pricing, TemplateKey
from whale.planner.tables.seats import Seat

T = TypeVar("T")


class QuickTimes(Generic[T]):
    """Products and bridges are priced. Each of the many other ops gets its shard's part of the op's least time."""

    def __init__(
        self,
        pricing: Pricing,
        key: TemplateKey,
        items: PriceList[T],
        steps: Mapping[int, Instruction],
        prices_products: bool = True,
    ) -> None:
        """`steps` has the wanted instructions, by their positions in the list.

        Without `prices_products`, the bounds also hold when the same samples come in smaller micro-batches.
        """
        self._pricing, self._count = pricing, len(items.entries)
        self._priced: list[int] = []
        bounded: dict[int, Compute] = {}
        for position, step in steps.items():
            if isinstance(step, Compute) and not (
                prices_products and pricing.graph.ops[step.op].rule.family == "product"
            ):
                if not (key.has_experts and step.op in pricing.expert_ops):  # whose share is smaller
                    bounded[position] = step
            elif isinstance(step, Compute) or step.source.stage != HOST:
                self._priced.append(position)
        self._items, self._bounded, computes = items.part(self._priced), np.array(list(bounded), int), bounded.values()
        self._ops = np.array([step.op for step in computes], int)
        self._has_dp = np.array([step.splits[Axis.DP] is not None for step in computes], bool)
        self._has_rows = np.array([any(home.row_dim is not None for home in step.homes) for step in computes], bool)
        self._tp_parts = np.array([split.parts if (split := step.splits[Axis.TP]) else 0 for step in computes], int)
        self._depends_on_rows = bool((self._has_rows & ~self._has_dp).any())  # some op takes all replicas' samples
        self._known: dict[object, np.ndarray] = {}

    def times(self, seat: Seat, rows: int, price: Callable[[T], object], most: int = ON_ALL) -> np.ndarray:
        """For each pass and entry. `most` is as for `Pricing.prices`."""
        priced = self._pricing.prices("time", self._items, seat, rows, price, most=most)
        shares = seat.samples(rows), seat.tp_share, seat.mesh.cp
        key = (id(priced), seat.engine, shares, rows if self._depends_on_rows else None)
        if key not in self._known:
            found = np.zeros((self._count, 2))
            found[self._bounded] = self._pricing.least_s(seat)[self._ops] * self._shares(seat, rows)[:, None]
            found[self._priced] = priced.reshape(-1, 2) if priced.ndim > 1 else 0
            self._known[key] = found.T
        return self._known[key]

    def _shares(self, seat: Seat, rows: int) -> np.ndarray:
        """The least part of each bounded op's work in a step that the seat does in one micro-batch."""
        batch_size = self._pricing.graph.batch_size
        samples = np.where(self._has_dp, seat.samples(rows), np.where(self._has_rows, rows, batch_size))
        parts = np.where(self._tp_parts == ANY_ROWS, samples, self._tp_parts)
        tp_share = np.maximum(seat.tp_share - 2 / np.maximum(parts, 1), 0) if seat.is_uneven else seat.tp_share
        return samples / (batch_size * seat.mesh.cp) * np.where(self._tp_parts, tp_share, 1)
