"""Each op type described once, as factors over its dims. FLOPs, shardings and collectives derive from this table."""

from whale.ir.rules import gradients, shapes
from whale.ir.rules.ops import ELEMENTWISE
from whale.ir.rules.table import Call, describe

__all__ = ["ELEMENTWISE", "Call", "describe", "gradients", "shapes"]
