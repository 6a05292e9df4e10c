"""Import this before `keras.saving.load_model`, for a model that Whale built from a config with layers of its own."""

from whale.profiler.zoo.blocks import DecoderBlock, LookaheadLoss

__all__ = ["DecoderBlock", "LookaheadLoss"]
