"""The compiled steps of one mode: one for each shape of batch, or one for all lengths where those vary."""

from __future__ import annotations

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import PeerError
from whale.executor.rounds import RoundsStep
from whale.executor.step import Step
from whale.executor.varying import Spread
from whale.ir.graph import Shape
from whale.profiler.batches import spec_of

AnyStep = Step | RoundsStep
Shapes = tuple[Shape, ...]  # of a batch's tensors
Dims = frozenset[tuple[int, int]]  # each a tensor's place among those, and one of its dims

_KEPT_STEPS, _KEPT_OPS = 16, 20_000  # the oldest step goes when there are more of both
_TRIES = 2  # at a step for all lengths, for each size of batch

_log = logging.getLogger(__name__)


class Opening(NamedTuple):
    """What a step for all lengths is built from."""

    spec: Any  # with None for each dim that varies
    example: Any
    like: Spread  # of a step for one length


class _Open(NamedTuple):
    step: AnyStep
    longest: Shapes | None  # that it takes, if there is a limit
    dims: Dims


class StepCache:
    """The first shape gets a step of its own, which is the fastest. A second length makes one that takes any.

    `build` takes a batch's spec, or an `Opening`. A step for all lengths has no XLA, so with `xla` it is made only
    when there are too many to keep. On several devices it `has_limit`: a lookup's gradient is padded to the longest.
    """

    def __init__(self, build: Callable[[Any], AnyStep], xla: bool, has_limit: bool) -> None:
        self._build, self._fixed_first, self._has_limit = build, _KEPT_STEPS if xla else 1, has_limit
        self._steps: OrderedDict[Hashable, AnyStep | _Open] = OrderedDict()
        self._firsts: dict[Hashable, tuple[Shapes, Spread]] = {}  # for each kind of batch
        self._varying: dict[Hashable, Dims] = {}
        self._lengths = Counter[Hashable]()  # how many steps for one length have been built
        self._failures = Counter[Hashable]()

    def find(self, batch: Any) -> AnyStep | None:
        kind, shapes = _describe(batch)
        for key in ((kind, shapes), (kind, _sizes(shapes), "open")):
            found = self._steps.get(key)
            if isinstance(found, _Open):
                found = found.step if self._takes(found, kind, shapes) else None
            if found:
                self._steps.move_to_end(key)
                return found
        return None

    def _takes(self, found: _Open, kind: Hashable, shapes: Shapes) -> bool:
        if not self._differing(kind, shapes) <= found.dims:
            return False
        return found.longest is None or all(shapes[at][dim] <= found.longest[at][dim] for at, dim in found.dims)

    def _differing(self, kind: Hashable, shapes: Shapes) -> Dims:
        first = self._firsts[kind][0] if kind in self._firsts else shapes
        dims = ((at, dim) for at, shape in enumerate(shapes) for dim in range(1, len(shape)))
        return frozenset((at, dim) for at, dim in dims if shapes[at][dim] != first[at][dim])

    def step_for(self, batch: Any) -> AnyStep:
        if found := self.find(batch):
            return found
        (kind, shapes), spec = _describe(batch), spec_of(batch)
        dims = self._varying[kind] = self._varying.get(kind, frozenset()) | self._differing(kind, shapes)
        key: Hashable = (kind, _sizes(shapes), "open")
        is_due = dims and self._lengths[kind] >= self._fixed_first and self._failures[key] < _TRIES
        if is_due and (opened := self._open(spec, kind, key, shapes)):
            self._steps[key], step = opened, opened.step
        else:
            key = kind, shapes
            step = self._steps[key] = self._build(spec)
            self._firsts.setdefault(kind, (shapes, Spread.of(step.program)))
            self._lengths[kind] += 1
        self._steps.move_to_end(key)
        while len(self._steps) > _KEPT_STEPS and sum(map(_count_ops, self._steps.values())) > _KEPT_OPS:
            self._steps.popitem(last=False)
        return step

    def _open(self, spec: Any, kind: Hashable, key: Hashable, shapes: Shapes) -> _Open | None:
        """The example is the longest batch that the step will take. A model may refuse one that is longer than real."""
        dims, (first, like), earlier = self._varying[kind], self._firsts[kind], self._steps.get(key)
        seen = [shapes, first, *([earlier.longest] if isinstance(earlier, _Open) and earlier.longest else [])]

        def example(size_for: Callable[[int], int | None]) -> Any:
            return tuple(
                tuple(
                    size_for(max(s[at][dim] for s in seen)) if (at, dim) in dims else size
                    for dim, size in enumerate(shape)
                )
                for at, shape in enumerate(shapes)
            )

        real, rounded = example(lambda size: size), example(lambda size: 1 << (size - 1).bit_length())
        for longest in dict.fromkeys((rounded, real) if self._has_limit else (real,)):
            try:
                step = self._build(
                    Opening(_with_shapes(spec, example(lambda _: None)), _with_shapes(spec, longest), like)
                )
            except (tf.errors.OpError, PeerError):
                raise
            except Exception:  # a step for this one shape will work, or say what is wrong with the model
                _log.debug("No step takes all lengths, so each gets its own.", exc_info=True)
            else:
                return _Open(step, longest if self._has_limit and _pads_rows(step) else None, dims)
        self._failures[key] += 1
        return None


def _pads_rows(step: AnyStep) -> bool:
    graph = step.program.graph
    return any(op.type == "GatherV2" and op.backward and op.inputs[1] in (step.trace.varying or ()) for op in graph.ops)


def _count_ops(found: AnyStep | _Open) -> int:
    program = (found.step if isinstance(found, _Open) else found).program
    return len(program.graph.ops) * len(program.assignment.meshes[0].devices)


def _describe(batch: Any) -> tuple[Hashable, Shapes]:
    leaves = [(path, tensor) for path, tensor in keras.tree.flatten_with_path(batch) if tensor is not None]
    shapes = tuple(tuple(tensor.shape) for _, tensor in leaves)
    return tuple((path, t.dtype, len(shape)) for (path, t), shape in zip(leaves, shapes, strict=True)), shapes


def _sizes(shapes: Shapes) -> Shapes:
    """Those of the batch."""
    return tuple(shape[:1] for shape in shapes)


def _with_shapes(spec: Any, shapes: Any) -> Any:
    given = iter(shapes)
    leaves = [found and tf.TensorSpec(next(given), found.dtype) for found in keras.tree.flatten(spec)]
    return keras.tree.pack_sequence_as(spec, leaves)
