"""Read the window of each attention from the constants in its mask. Only the cost model uses it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whale.ir.attention import find_attention, masking_ops
from whale.profiler.nodes import Capture

_ON_DISTANCES = ("Less", "LessEqual", "Greater", "GreaterEqual", "Sub", "AddV2", "FloorDiv", "MatrixBandPart")


def with_windows(capture: Capture) -> Capture:
    graph, ops = capture.graph, list(capture.graph.ops)
    for attention in find_attention(graph, range(len(ops))):
        keys = graph.tensors[ops[attention.softmax].outputs[0]].shape[-1]
        masking = (ops[index] for index in masking_ops(graph, attention.chain) if ops[index].type in _ON_DISTANCES)
        values = (capture.constants.get(tensor) for op in masking for tensor in op.inputs)
        distances = (abs(float(value)) for value in values if isinstance(value, np.ndarray) and not value.shape)
        if window := min((int(found) for found in distances if 1 < found < keys - 1), default=None):
            ops[attention.softmax] = replace(ops[attention.softmax], window=window)
    return replace(capture, graph=replace(graph, ops=tuple(ops)))
