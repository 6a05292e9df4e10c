"""Rewrite a captured model under a plan, and train it on this machine's devices."""

import whale.profiler  # noqa: F401  (starts TensorFlow quietly)
