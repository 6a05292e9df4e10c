"""A runtime: what a training stack does with a plan. The cost model prices the same plan differently for each."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

# Which ops run as one kernel: none, what a compiler such as XLA merges, or a library's handwritten layers.
Fusion = Literal["none", "compiler", "library"]
# What a library's `recompute=selective` runs again: attention's scores; every op but attention and every other product
# of weights; the norms and activation functions; or the norms and the routed experts.
Selective = Literal["attention", "ops", "activations", "experts"]
Stack = Literal["tensorflow", "xla", "megatron", "fsdp", "megatron-core", "torchtitan"]


@dataclass(frozen=True)
class Traits:
    """How a stack is built, where that changes what it costs. The defaults are those of Whale's own executor."""

    pools_memory: bool = True  # it takes one pool at its start, and not blocks as it needs them
    tensorflow_transport: bool = True  # its tensors travel through TensorFlow's ops, with the limits of those
    flat_buffers: bool = False  # weights and dense gradients lie in large buffers, on which collectives work in place
    scatters_sends: bool = False  # a stage sends each device a slice, and the next stage gathers those
    updates_every_copy: bool = False  # of a weight that several stages hold
    # Its layers store weights in the form that they need, make their own masks, and decide what they recompute.
    handwritten_layers: bool = False


_LIBRARY = Traits(
    pools_memory=False,
    tensorflow_transport=False,
    flat_buffers=True,
    scatters_sends=True,
    updates_every_copy=True,
    handwritten_layers=True,
)
TRAITS: dict[Fusion, Traits] = {"none": Traits(), "compiler": Traits(), "library": _LIBRARY}

# By the end of a field's name.
_LIMITS = {"factor": (0.01, 100), "overlap": (0, 1), "ahead": (0, 1), "headroom": (0, 0.9), "bytes": (0, 1e12)}


@dataclass(frozen=True)
class Runtime:
    """Times and factors hold on GPUs. docs/cost-model.md explains each field to those who write their own."""

    name: str
    fusion: Fusion = "none"
    fused_loss: bool = False  # cross-entropy works on the logits as they are, with no float32 copies
    selective: Selective = "attention"
    # Under mixed precision. A float32 weight is cast for each use, and a 16-bit one has a float32 master copy.
    weight_bits: Literal[16, 32] = 32
    collective_bits: Literal[16, 32] = 32  # of weights and gradients on the wire
    float16_gradient_copies: float = 1.0  # what a gradient takes, in multiples of its float32 size
    bfloat16_gradient_copies: float = 1.0

    narrows_gradients: bool = False  # it can add up gradients in bfloat16, where a plan has no room for float32 ones
    allows_narrow_gradients: bool = False  # that changes the maths, so only with this do searches and recipes use it
    dispatches_once: bool = False  # a routed token crosses the network once for each node that has experts of its
    gathers_routed: bool = False  # the devices that split an expert gather a copy of each token for each of its experts
    tuned_attention: bool = (
        False  # its flash kernels are written for each chip, and reach a like part of any chip's rate
    )
    keeps_gathered: bool = False  # in a pipeline, zero=3 keeps whole weights and gradients until the step ends

    product_factor: float = 1.0  # the time of products, against that of the best kernels
    traffic_factor: float = 1.0  # the same for kernels that memory's bandwidth bounds
    update_factor: float = 1.0  # and for the optimizer
    attention_factor: float = 1.0  # and for flash attention
    expert_factor: float = 1.0  # and for sorting tokens to their experts, and those experts' activations
    cast_factor: float = 1.0  # and for the casts to a narrow format
    accumulate_factor: float = 1.0  # and for adding a micro-batch's gradients to the step's
    collective_factor: float = 1.0  # and for collectives inside a node, against NCCL alone
    network_factor: float = 1.0  # and for their part between nodes
    # On top of those two: for weights and gradients between nodes, for a pipeline's sends, and for routed tokens.
    reduction_factor: float = 1.0
    send_factor: float = 1.0
    dispatch_factor: float = 1.0
    launch_s: float = 8e-6  # the host's time to start one kernel
    collective_launch_s: float = 2e-5
    routing_s: float = 0.0  # the host's time for one layer of routed experts, in each pass
    expert_launch_s: float = 0.0  # and on top of that, for each product or cast of each of a device's experts
    run_ahead: float = 0.0  # the part of the host's time for an op that it can spend earlier in the pass
    call_s: float = 3e-4  # to start a pass
    step_s: float = 0.0  # once a step

    # The part of each kind of communication that runs behind compute.
    gradient_overlap: float = 1.0  # of the reduction at the end of a step
    weight_overlap: float = 0.0  # of ZeRO's gathers and scatters in each pass
    tensor_overlap: float = 0.0  # of tensor parallelism's collectives in the backward pass
    product_overlap: float = 0.0  # of those in both passes, under tp_overlap
    ring_overlap: float = 0.0  # of the keys and values that go round under cp
    bucket_overlap: float = 0.0  # of every stage's reduction, and of its gather after the update

    reserve_bytes: float = 2.0**30  # workspaces, and whatever else the stack counts beside its tensors
    headroom: float = 0.0  # the part of a device's memory that a plan must leave free
    spare_temporaries: float = 0.0  # and so many free blocks of the size of its largest op's temporaries
    fragmentation: float = 0.0  # what its allocator holds beyond the live tensors, as a part of them
    gather_retention: float = 0.0  # the part of a pass's gathered sequences that its allocator has not yet reused

    fitted_runs: int = 0  # how many of the user's own runs its numbers were fitted to
    stack: Stack | None = None  # the known runtime that it is, or starts from. Never None once the record is made

    @property
    def traits(self) -> Traits:
        return TRAITS[self.fusion]

    def __post_init__(self) -> None:
        if self.stack is None:  # as in the plans of 0.1.0, whose stacks differ in these fields
            library = "megatron" if self.weight_bits == 16 else "fsdp"
            object.__setattr__(self, "stack", {"none": "tensorflow", "compiler": "xla"}.get(self.fusion, library))
        if not 0 <= self.fitted_runs <= 10**6:
            raise ValueError("fitted_runs must be a count")
        for name in (field.name for field in fields(self) if field.type == "float"):
            least, most = next((limits for end, limits in _LIMITS.items() if name.endswith(end)), (0, 100))
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be from {least} to {most:g}")
