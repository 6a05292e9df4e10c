"""What one op costs under a runtime's kernels."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Charge:
    """Passes count memory traffic in multiples of each operand's size."""

    forward: list[float]
    backward: list[float]
    forward_kernels: float = 0
    backward_kernels: float = 0
    saves: list[int] = field(default_factory=list)  # positions of operands
    siblings: int = 1  # products of one input, which a library runs as one
    flash: float = 0.0  # for a product inside a flash kernel: the part of its FLOPs that no mask removes
    in_attention: bool = False
    is_selected: bool = False  # whether a library's selective recomputation drops its results
    is_narrow: bool = False  # a product in the graph's `product_format`
    is_kept_narrow: bool = False  # only such products read its result, and so they keep it in their format
    # The host runs ahead of the device, so its launches are spread over a segment's ops by their size.
    forward_launches: float = 0.0
    backward_launches: float = 0.0
