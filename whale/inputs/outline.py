"""Read the words with which a plan describes what no key can name, so that any plan's strategy can be given back."""

from __future__ import annotations

import re

from whale.errors import InputError
from whale.ir.strategy import Outline

_N = r"[1-9][0-9]{0,8}"
_MESH = rf"(?:[1-9][0-9]{{0,2}} of )?{_N}(?:x{_N})+"
_MESHES = re.compile(rf"\bmeshes ({_MESH}(?: ?\| ?{_MESH})*)")
_HYBRID = re.compile(rf"\bhybrid: ?dp=({_N}) with [^=]{{1,1000}}? split ({_N}) ways(?:, ?pp=([1-9][0-9]{{0,2}})\b)?")
_ROWS = re.compile(rf"\bmicro-batches of ({_N})")
_SHARES = re.compile(r"\buneven shares")


def split_outline(text: str) -> tuple[str, Outline | None]:
    """Return the keys of a strategy's text, and what its words say."""
    keys, words = " ".join(text.split()), []

    def take(pattern: re.Pattern[str]) -> re.Match[str] | None:
        nonlocal keys
        if found := pattern.search(keys):
            keys = keys.replace(found[0], "", 1)
            words.append(found[0])
        return found

    shapes: list[tuple[int, ...]] = []
    if hybrid := take(_HYBRID):
        dp, spare = divmod(int(hybrid[1]), int(hybrid[2]))
        if spare:
            raise InputError(f"The strategy splits layers {hybrid[2]} ways, which must divide its dp={hybrid[1]}.")
        shapes = [(dp, int(hybrid[2]))] * int(hybrid[3] or 1)
    elif meshes := take(_MESHES):
        for mesh in meshes[1].split("|"):
            count, _, shape = mesh.strip().rpartition(" of ")
            shapes += [tuple(map(int, shape.split("x")))] * int(count or 1)
    rows = take(_ROWS)
    take(_SHARES)  # the planner finds them wherever a mesh has devices of different speeds
    if not words:
        return text, None
    return keys, Outline(",".join(words), tuple(shapes), hybrid is not None, int(rows[1]) if rows else None)
