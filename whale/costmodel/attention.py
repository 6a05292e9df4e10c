"""Moved to the IR."""

from whale.ir.attention import find_attention

__all__ = ["find_attention"]
