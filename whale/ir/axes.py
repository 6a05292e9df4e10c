"""The axes of a mesh that is divided further than into dp x tp: for the context, the experts or ZeRO's groups.

A mesh's devices are numbered with tp varying fastest, then cp, then dp. Experts and ZeRO's groups take neighbours
among those same devices, so each may cut the dp or the cp axis in two. `dp=8,ep=4` has the axes dp (2), dp+ep (4)
and tp (1). The first axis is always dp's and the last tp's.
"""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from math import gcd, prod
from typing import Literal, NamedTuple, cast

from whale.errors import InputError
from whale.ir.graph import Shape

Kind = Literal["dp", "cp", "tp"]


class Role(NamedTuple):
    kind: Kind
    experts: bool = False  # the experts are dealt out along it
    shard_group: bool = False  # it lies inside ZeRO's groups. Where no axis does, ZeRO spreads over all

    def __str__(self) -> str:
        return self.kind + "+ep" * self.experts + "+zero" * self.shard_group


Roles = tuple[Role, ...]


class Division(NamedTuple):
    """The degrees beside dp and tp."""

    cp: int = 1
    ep: int = 1
    etp: int | None = None  # 1, or tp. By default tp, if the experts then still find their devices
    shard_group: int | None = None


UNDIVIDED = Division()


@cache
def divide(dp: int, tp: int, division: Division) -> tuple[Shape, Roles]:
    """Return a mesh's shape, and the role of each axis. A mesh of just dp x tp needs no roles."""
    cp, ep, etp, shard_group = division
    if etp not in (None, 1, tp):
        raise InputError(f"etp must be 1, or equal to tp, which is {tp}. It cannot be {etp}.")
    takes_tp = ep > 1 and tp > 1 and (etp == 1 or (etp is None and dp * cp % ep > 0))
    among_replicas, spare = divmod(ep, tp if takes_tp else 1)
    if spare or dp * cp % among_replicas:
        raise InputError(
            f"ep={ep} cannot divide the devices of dp={dp}, cp={cp} and tp={tp}. It must divide dp x cp, or else "
            "(with etp=1) be a multiple of tp that divides dp x cp x tp."
        )
    if shard_group and dp * cp % shard_group:
        raise InputError(f"shard_group={shard_group} must divide the {dp * cp} replicas of dp={dp} x cp={cp}.")
    has_groups = shard_group not in (None, dp * cp)
    if cp == ep == 1 and not has_groups:
        return (dp, tp), ()
    if has_groups and shard_group == 1:
        raise InputError("shard_group=1 would spread nothing. Leave zero and shard_group out.")
    axes = [(tp, Role("tp", takes_tp, has_groups))]
    left = among_replicas, shard_group if shard_group and has_groups else 1
    kinds: tuple[tuple[Kind, int], ...] = (("cp", cp), ("dp", dp))
    for kind, size in kinds:
        experts, group = (gcd(count, size) for count in left)
        left = left[0] // experts, left[1] // group
        for inner, outer in pairwise(sorted({1, experts, group, size})):
            if outer % inner:
                raise InputError(f"ep={ep} and shard_group={shard_group} overlap. Make one a multiple of the other.")
            axes.append((outer // inner, Role(kind, outer <= experts, outer <= group)))
    if dp == 1:
        axes.append((1, Role("dp")))
    return tuple(size for size, _ in axes[::-1]), tuple(role for _, role in axes[::-1])


def division_of(shape: Shape, roles: Roles) -> Division:
    """Undo `divide`."""
    axes = list(zip(shape, roles, strict=False))
    cp, ep = prod(size for size, role in axes if role.kind == "cp"), prod(size for size, role in axes if role.experts)
    group = [size for size, role in axes[:-1] if role.shard_group]
    is_default = not roles or not roles[-1].experts or prod(shape[:-1]) % ep > 0
    return Division(cp, ep, None if is_default else 1, prod(group) if group else None)


def read_roles(names: tuple[str, ...], shape: Shape, where: str) -> Roles:
    """The roles as a plan names them. They must be those of some strategy."""
    parts = [name.split("+") for name in names]
    roles = tuple(Role(cast(Kind, found[0]), "ep" in found, "zero" in found) for found in parts)
    dp = prod(size for size, role in zip(shape, roles, strict=False) if role.kind == "dp")
    if names and (
        tuple(map(str, roles)) != names or divide(dp, shape[-1], division_of(shape, roles)) != (shape, roles)
    ):
        raise InputError(
            f"{where} has the axes {list(names)}, which no strategy gives for a mesh of {list(shape)}. To change cp, "
            "ep or shard_group, estimate a strategy that has them."
        )
    return roles
