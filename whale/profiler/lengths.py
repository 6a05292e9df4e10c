"""The longest batch of a dataset whose shapes change, which is the one to plan for."""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

from whale.profiler.batches import Batches, resized, spec_of, tensors_of

_LOOKED_AT = 1000  # batches


def longest_spec(batches: Batches) -> Any:
    """That of the first batch, unless lengths are open. It reads on, so it is for data that will not be trained on."""
    if not any(None in tuple(spec.shape)[1:] for spec in tensors_of(batches.dataset.element_spec) if spec.shape.rank):
        return batches.spec
    specs = map(spec_of, itertools.islice(batches.epoch(), _LOOKED_AT))
    longest = max(specs, key=lambda spec: sum(prod(tensor.shape[1:]) for tensor in tensors_of(spec)))
    batches.close()
    is_whole = tensors_of(longest)[0].shape[0] == batches.batch_size
    return longest if is_whole else resized(longest, batches.batch_size)
