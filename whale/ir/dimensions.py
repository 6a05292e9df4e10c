"""Union-find over factors. It finds the batch, heads, hidden and vocabulary dimensions without knowing any layer."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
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
        self._graph, self._sets = graph, UnionFind[Dim]()
        # Most dims are new when an op meets them, and simply take its class. Only the others need a union.
        self._earlier: dict[Dim, Dim] = {}
        for dim in linked:
            self._earlier[dim] = next(iter(self._earlier), dim)
        self._firsts: dict[int, dict[int, Dim]] = {}
        self._classes: dict[int, dict[int, Dim]] = {}
        meet, join = self._earlier.setdefault, self._sets.join
        for index in ops:
            op = graph.ops[index]
            first = self._firsts[index] = {}
            for tensor, factors in zip(op.inputs + op.outputs, op.rule.dims, strict=True):
                for position, factor in enumerate(factors):
                    if factor in first:
                        if (found := meet((tensor, position), first[factor])) is not first[factor]:
                            join(first[factor], found)
                    elif factor != WHOLE:
                        first[factor] = meet((tensor, position), (tensor, position))

    @cached_property
    def parts(self) -> dict[Dim, int]:
        """Into how many equal parts every dim of a class divides. Shards hold whole parts, so a head is never cut."""
        found: dict[Dim, int] = {}
        tensors = self._graph.tensors
        for earlier, size in {(earlier, tensors[t].shape[at]) for (t, at), earlier in self._earlier.items()}:
            name = self._sets.find(earlier)
            found[name] = gcd(found.get(name, 0), size)
        return found

    def of(self, dim: Dim) -> Dim:
        return self._sets.find(self._earlier.get(dim, dim))

    def classes(self, op: int) -> dict[int, Dim]:
        """The class of each of an op's factors."""
        if op not in self._classes:
            self._classes[op] = {factor: self._sets.find(dim) for factor, dim in self._firsts[op].items()}
        return self._classes[op]

    def factors(self, name: Dim) -> dict[int, int]:
        """`factor` for all ops that have one."""
        members = {dim for dim in set(self._earlier.values()) if self._sets.find(dim) == name}
        firsts = self._firsts.items()
        return {op: factor for op, first in firsts for factor in reversed(first) if first[factor] in members}

    def factor(self, op: int, name: Dim | None) -> int | None:
        """Return the op's first factor in a class."""
        for factor, found in self.classes(op).items():
            if found == name:
                return factor
        return None
