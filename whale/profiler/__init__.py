"""Capture a Keras model as a graph of ops, with their FLOPs, bytes and shapes."""

from whale.profiler.startup import import_tensorflow

import_tensorflow()
