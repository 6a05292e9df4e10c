"""Union-find over factors. It finds the batch, heads, hidden and vocabulary dimensions without knowing any layer."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from math import gcd
from typing import Generic, TypeVar

from whale.ir.graph import WHOLE, Graph

T = TypeVar("T", bound=Hashable)
Dim = tuple[int, int]  # a tensor and one of its dims


class UnionFind(Generic[T]):
    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def find(self, item: T) -> T:
        root = item
        while root in self._parent:
            root = self._parent[root]
        while item != root:
            self._parent[item], item = root, self._parent[item]
        return root

    def join(self, first: T, second: T) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parent[second] = first


class Dimensions:
    """The classes of dims that some ops link. A class is named by one of its dims."""

    def __init__(self, graph: Graph, ops: Iterable[int], linked: Iterable[Dim] = ()) -> None:
        self._sets = UnionFind[Dim]()
        members: dict[int, dict[int, Dim]] = {}
        seen: list[Dim] = list(linked)
        for dim in seen[1:]:
            self._sets.join(seen[0], dim)
        for index in ops:
            op = graph.ops[index]
            first = members[index] = {}
            for tensor, factors in zip(op.operands, op.rule.dims, strict=True):
                for position, factor in enumerate(factors):
                    if factor != WHOLE:
                        seen.append((tensor, position))
                        self._sets.join(first.setdefault(factor, seen[-1]), seen[-1])
        # For each op, the class of each of its factors.
        self.classes = {index: {f: self.of(dim) for f, dim in first.items()} for index, first in members.items()}
        # Into how many equal parts every dim of a class divides. Shards hold whole parts, so a head is never cut.
        self.parts: dict[Dim, int] = {}
        for tensor, position in seen:
            name = self.of((tensor, position))
            self.parts[name] = gcd(self.parts.get(name, 0), graph.tensors[tensor].shape[position])

    def of(self, dim: Dim) -> Dim:
        return self._sets.find(dim)

    def factor(self, op: int, name: Dim | None) -> int | None:
        """Return the op's first factor in a class."""
        for factor, found in self.classes[op].items():
            if found == name:
                return factor
        return None
