"""The rules of the ops that read a tensor's shape, which stay in a graph only where a length varies."""

from __future__ import annotations

from whale.ir.rules.table import Call, Factors, rule


@rule("Shape Size")
def _of_shape(call: Call) -> Factors:
    """Any shard shows the size of the whole."""
    return Factors("other", [range(len(call.inputs[0]))], [()])
