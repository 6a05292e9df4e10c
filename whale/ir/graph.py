"""A computation as a flat list of ops over numbered tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import Literal

from whale.errors import InputError
from whale.ir.runtime import TRAITS, Fusion, Selective, Traits

Shape = tuple[int, ...]
Family = Literal["elementwise", "view", "product", "lookup", "reduction", "other", "whole"]
ProductFormat = Literal["fp8", "mxfp8", "nvfp4"]

ALL_DEVICES = 0  # the count of an annotation that gives none
UNKNOWN = -1  # the size of a dim that depends on values
WHOLE = -1  # the factor of a dim that cannot be split

_ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "qint8", "quint8", "int4", "uint4", "int2", "uint2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16", "qint16", "quint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "qint32"), 4),
    "complex128": 16,
}


def elements(shape: Iterable[int]) -> int:
    """Count a shape's elements; an unknown dim counts as one."""
    return abs(prod(shape))


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    dtype: str

    @cached_property
    def item_bytes(self) -> int:
        return _ITEM_BYTES.get(self.dtype) or (1 if self.dtype.startswith(("float8", "float4")) else 8)

    @cached_property
    def bytes(self) -> int:
        return elements(self.shape) * self.item_bytes


@dataclass(frozen=True)
class Rule:
    """What an op computes, as factors over the dims of its operands (inputs, then outputs), like an einsum.

    Dims that carry the same factor correspond, so the op can run on matching slices of them. An output that lacks
    the factor is then a partial sum if the factor is in `sums`.
    """

    family: Family
    dims: tuple[tuple[int, ...], ...]
    sums: tuple[int, ...] = ()


@dataclass(frozen=True)
class Backward:
    """What the op's gradient costs, in terms that hold for any shard of it."""

    gradients: tuple[int, ...]  # the inputs that receive a gradient
    saves: tuple[int, ...]  # the operands whose values it needs
    kernels: int
    flops_ratio: float  # to the forward FLOPs
    passes: tuple[float, ...]  # memory traffic, in multiples of each operand's size
    linear: bool = True  # false for a custom gradient that must see the whole of its incoming gradient


@dataclass(frozen=True)
class Loop:
    """The steps of a recurrent layer, which run one after another."""

    steps: int
    width: int  # of the widest product of a step, for each sample
    forward_kernels: int  # in each step
    backward_kernels: int
    cudnn: bool = False  # whether a GPU runs it as one cuDNN call


@dataclass(frozen=True)
class Routing:
    """Of an op that sends each token through a few of many experts.

    Its first input has each token's chosen experts. After its result come two stand-ins for what it makes on the way,
    for each token and choice: what is as wide as a token, and what is as wide as an expert.
    """

    experts: int
    chosen: int
    products: int  # in each expert, all of about one size


@dataclass(frozen=True)
class Pin:
    """The annotations around an op."""

    stage: int | None = None  # ops of one stage have one number
    replicate: int | None = None  # a count of devices, or ALL_DEVICES
    split: int | None = None


@dataclass(frozen=True)
class Op:
    name: str
    type: str
    layer: str  # the path of the user's layer, for display and for plan files
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    rule: Rule
    flops: int = 0
    backward: Backward | None = None
    # "host": needs strings or a resource; "random": draws anew on each run; "statistic": a BatchNorm mean.
    trait: Literal["host", "random", "statistic"] | None = None
    pin: Pin | None = None
    loop: Loop | None = None
    routing: Routing | None = None
    window: int | None = None  # of attention's softmax: how many keys a query sees at most

    @property
    def operands(self) -> tuple[int, ...]:
        return self.inputs + self.outputs

    def with_flops(self, flops: int) -> Op:
        """As `replace`, which takes too long for every op of a deep model."""
        other = object.__new__(Op)
        vars(other).update(vars(self), flops=flops)
        return other


@dataclass(frozen=True)
class Update:
    """What the optimizer spends on one whole variable in a step."""

    state_bytes: int
    kernels: int
    traffic_bytes: int
    densifications: int = 0  # how often it sums a sparse gradient into a dense one


@dataclass(frozen=True)
class Variable:
    name: str
    tensor: int
    role: Literal["trainable", "frozen", "seed"]
    assigned: int | None = None  # the tensor that becomes its value after the step
    update: Update | None = None


@dataclass(frozen=True)
class Graph:
    """Ops in an order that can run. A tensor that is no input, variable or op output is a constant."""

    tensors: tuple[Tensor, ...]
    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    variables: tuple[Variable, ...]
    loss: int | None = None
    outputs: tuple[int, ...] = ()  # the predictions, when metrics or the caller need them
    # For the cost model only: which ops the runtime would run as one kernel.
    fusion: Fusion = "none"
    fused_loss: bool = False
    selective: Selective = "attention"
    flash_attention: bool = False
    product_format: ProductFormat | None = None  # of the products of weights inside repeated blocks
    # Of a model with its own step. Its `samples`, such as a GAN's noise, have a batch as their first dim, like inputs.
    samples: tuple[int, ...] = ()
    has_rounds: bool = False  # it takes several gradients, or uses its weights again after their update

    @property
    def traits(self) -> Traits:
        return TRAITS[self.fusion]

    @cached_property
    def producer(self) -> dict[int, int]:
        return {tensor: index for index, op in enumerate(self.ops) for tensor in op.outputs}

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in op.inputs:
                if tensor not in found:
                    found[tensor] = [index]
                elif found[tensor][-1] != index:
                    found[tensor].append(index)
        return found

    @cached_property
    def variable_of(self) -> dict[int, int]:
        return {variable.tensor: index for index, variable in enumerate(self.variables)}

    @cached_property
    def differentiated(self) -> frozenset[int]:
        """The tensors that receive a gradient."""
        found = {op.inputs[position] for op in self.ops if op.backward for position in op.backward.gradients}
        return frozenset(found | {self.loss} if self.loss is not None and found else found)

    @cached_property
    def from_data(self) -> frozenset[int]:
        return self.downstream((*self.inputs, *self.samples))

    @cached_property
    def from_weights(self) -> frozenset[int]:
        return self.downstream(variable.tensor for variable in self.variables if variable.role != "seed")

    @cached_property
    def results(self) -> frozenset[int]:
        """The tensors that are needed after the last micro-batch, besides the loss."""
        return frozenset({*self.outputs, *(v.assigned for v in self.variables if v.assigned is not None)})

    @cached_property
    def half_dtype(self) -> str | None:
        """Under mixed precision, the 16-bit type in which the largest product runs on float32 weights."""
        heaviest = max(self.ops, key=lambda op: op.flops if op.rule.family == "product" else 0)
        dtype = self.tensors[heaviest.outputs[0]].dtype
        stored = {self.tensors[variable.tensor].dtype for variable in self.variables}
        return dtype if dtype in ("float16", "bfloat16") and dtype not in stored else None

    @cached_property
    def batch_size(self) -> int:
        return self.tensors[self.inputs[0]].shape[0]

    def is_constant(self, tensor: int) -> bool:
        return tensor not in self.producer and tensor not in self.variable_of and tensor not in self.inputs

    def downstream(self, sources: Iterable[int]) -> frozenset[int]:
        """Return `sources` and every tensor computed from them."""
        found = set(sources)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return frozenset(found)

    def upstream(self, targets: Iterable[int]) -> set[int]:
        """Return the indices of the ops that `targets` are computed by."""
        found: set[int] = set()
        pending = list(targets)
        while pending:
            index = self.producer.get(pending.pop())
            if index is not None and index not in found:
                found.add(index)
                pending.extend(self.ops[index].inputs)
        return found

    def with_batch_size(self, batch_size: int) -> Graph:
        """Resize a graph whose own batch size is a prime that divides only the sizes which grow with the batch."""
        resize = cache(lambda size: self.resized(size, batch_size))
        tensors = cache(lambda shape, dtype: Tensor(tuple(map(resize, shape)), dtype))
        return replace(
            self,
            tensors=tuple([tensors(tensor.shape, tensor.dtype) for tensor in self.tensors]),
            ops=tuple([op.with_flops(resize(op.flops)) if op.flops else op for op in self.ops]),
        )

    def resized(self, size: int, batch_size: int) -> int:
        """What one of its sizes or counts becomes in `with_batch_size`."""
        grows = size > 0 and size % self.batch_size == 0
        return self.resized(size // self.batch_size, batch_size) * batch_size if grows else size

    def with_local_statistics(self) -> Graph:
        """Let BatchNorm take the mean of the samples at hand for that of the batch, which changes the maths."""
        ops = (replace(op, rule=replace(op.rule, sums=())) if op.trait == "statistic" else op for op in self.ops)
        return replace(self, ops=tuple(ops))

    def check(self) -> None:
        """Refuse a graph that is not well formed, such as one from a damaged profile."""
        count = len(self.tensors)
        named = [*self.inputs, *(variable.tensor for variable in self.variables), *self.outputs, *self.samples]
        named += [] if self.loss is None else [self.loss]  # a graph for predictions has none
        named += [variable.assigned for variable in self.variables if variable.assigned is not None]
        if not self.inputs or not self.ops or any(not 0 <= tensor < count for tensor in named):
            raise InputError("The profile's inputs, variables or loss are not in its graph. Profile the model again.")
        rank_of, producer = {at: len(tensor.shape) for at, tensor in enumerate(self.tensors)}.get, self.producer
        for index, op in enumerate(self.ops):
            if (
                not op.outputs
                or list(map(rank_of, op.operands)) != list(map(len, op.rule.dims))
                or max([producer.get(tensor, -1) for tensor in op.inputs], default=-1) >= index
            ):
                raise InputError(f"The profile's op {op.name} does not match its tensors. Profile the model again.")


def traffic_bytes(op: Op, operand_bytes: list[int]) -> int:
    """Bytes that one run of `op` reads and writes, given the size of each operand."""
    if op.rule.family == "view":
        return 0
    if op.rule.family == "lookup":  # it touches only the part of its first input that it copies
        return sum(operand_bytes[1:]) + sum(operand_bytes[len(op.inputs) :])
    return sum(operand_bytes)
