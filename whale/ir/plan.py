"""A plan as users see and store it: decisions by layer name, with what the cost model predicts for them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from whale.ir import records
from whale.ir.checks import check_cluster
from whale.ir.cluster import Cluster
from whale.ir.schedule import ScheduleName
from whale.ir.strategy import ContextMode, Offload, Recompute, Zero

FORMAT = 1


@dataclass(frozen=True)
class Memory:
    """The fullest device of a stage, at its peak."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    workspace_bytes: int  # temporaries, and the runtime's reserve
    peak_bytes: int
    capacity_bytes: int

    @property
    def excess_bytes(self) -> int:
        """How far the peak is over the capacity. Below zero, it fits."""
        return self.peak_bytes - self.capacity_bytes


@dataclass(frozen=True)
class StageEstimate:
    compute_s: float
    communication_s: float
    bubble_s: float
    memory: Memory


@dataclass(frozen=True)
class Estimate:
    """A prediction. The three parts of the time are the busiest stage's.

    `memory` and `peak_memory_bytes` are the fullest device's: on mixed devices, not always the largest peak.
    """

    step_time_s: float
    compute_s: float
    communication_s: float
    bubble_s: float
    samples_per_s: float
    peak_memory_bytes: int
    memory: Memory
    fits: bool
    # Where the real figures are expected to lie.
    step_time_range_s: tuple[float, float] | None = None
    peak_memory_range_bytes: tuple[int, int] | None = None
    # For a language model. MFU is the part of the GPUs' 16-bit peak that the model's own products use.
    tokens_per_s: float | None = None
    tokens_per_s_range: tuple[float, float] | None = None
    mfu: float | None = None
    mfu_range: tuple[float, float] | None = None
    narrow_gradients: bool = False  # to fit, it counts on adding up gradients in bfloat16


@dataclass(frozen=True)
class Checkpoints:
    """The best interval between checkpoints, given how often devices fail."""

    interval_steps: int
    interval_s: float
    failures: float  # how many to expect
    added_s: float  # by writing checkpoints, restarting, and doing lost steps again


@dataclass(frozen=True)
class Totals:
    """A prediction for a whole training. It includes the time that checkpoints and failures add."""

    steps: int
    tokens: int | None
    time_s: float
    time_range_s: tuple[float, float]
    gpu_hours: float
    gpu_hours_range: tuple[float, float]
    cost: float | None  # None if the cluster has no prices
    cost_range: tuple[float, float] | None
    checkpoints: Checkpoints | None = None


class Event(NamedTuple):
    kind: Literal["forward", "backward", "weights", "reduce", "update"]
    micro_batch: int | None
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Layer:
    name: str
    # For each mesh axis: "batch", "none", or a weight and its dim, as in "kernel:1". None: it follows its input.
    split: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Stage:
    devices: tuple[int, ...]
    mesh: tuple[int, ...]
    layers: tuple[Layer, ...]
    # For each mesh axis, a weight for each of its positions, in whose ratio it splits. Empty for an even split.
    shares: tuple[tuple[int, ...], ...] = ()
    estimate: StageEstimate | None = None
    # The role of each axis, as in "dp+ep", under cp, ep or shard_group. A layer's `split` then still has two entries.
    axes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Model:
    name: str
    parameters: int
    fingerprint: str
    layers_digest: str  # of the names in `stages`, to tell an edited plan from a changed Keras
    profile: str
    active_parameters: int | None = None  # those that one token uses
    flops_per_sample: int | None = None  # of the forward pass. Models of one fingerprint may differ in it
    # For a preset or a config: its `Architecture` as JSON, from which a recipe writes the model's flags.
    architecture: dict[str, Any] | None = field(default=None, repr=False, hash=False)


@dataclass(frozen=True)
class Alternative:
    """A baseline, a runner-up, or a point on the frontier of time against cost."""

    name: str
    strategy: str
    devices_used: int
    estimate: Estimate
    price_per_hour: float | None = None


@dataclass(frozen=True)
class Aim:
    """What a search minimises, and the limits within which `steps` steps of training must stay.

    An estimate's aim has only the amount of training and the failures.
    """

    minimize: Literal["time", "cost"] = "time"
    steps: int | None = None
    budget: float | None = None  # in the currency of the cluster's prices
    deadline_s: float | None = None
    frontier: bool = False  # whether smaller parts of the cluster are planned too
    tokens: int | None = None  # if the amount was given so. `steps` then follows from it
    mtbf_s: float | None = None  # the mean time between the failures of one device
    checkpoint_time_s: float | None = None
    restart_time_s: float | None = None
    memory_margin: float | None = None  # if the search was given one

    @property
    def amount(self) -> Aim:
        """Only the amount of training, and the failures."""
        return replace(self, minimize="time", budget=None, deadline_s=None, frontier=False, memory_margin=None)


@dataclass(frozen=True)
class Search:
    seconds: float = field(compare=False)  # all that differs between two runs of one search
    # How far above a lower bound on all plans this one is, in what was minimised; 0.01 is 1%. None without a search.
    gap: float | None
    candidates: int
    aim: Aim | None = None
    pins: str = ""  # the strategy that it was given


@dataclass(frozen=True)
class Plan:
    format: int
    id: str
    model: Model
    strategy: str
    batch_size: int
    seq_len: int | None
    devices_used: int
    micro_batch_samples: int  # over all replicas
    schedule: ScheduleName
    recompute: Recompute
    zero: Zero
    offload: Offload
    sequence_parallel: bool
    local_batch_norm: bool
    exact: bool  # it trains the weights that one device would
    estimate: Estimate
    search: Search
    cluster: Cluster = field(repr=False)
    stages: tuple[Stage, ...] = field(repr=False)
    runtime: str | None = None  # the name of `cluster.runtime`
    precision: str | None = None
    attention: str = "standard"
    lora: int | None = None
    recompute_blocks: int | None = None
    attention_blocks: bool = False
    cp_mode: ContextMode = "ring"
    tp_overlap: bool = False
    baselines: tuple[Alternative, ...] = field(default=(), repr=False)
    runners_up: tuple[Alternative, ...] = field(default=(), repr=False)
    frontier: tuple[Alternative, ...] = field(default=(), repr=False)  # from the fastest to the cheapest
    price_per_hour: float | None = None  # of the nodes that it uses
    totals: Totals | None = None  # if the aim has an amount of training
    bottleneck: str = ""
    whole_ops: tuple[str, ...] = ()  # ops without a rule, which every device of their stage runs in full
    outside: tuple[str, ...] = ()  # a sentence for each rule of its stack that it breaks
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = field(default=(), repr=False)
    timeline: tuple[tuple[Event, ...], ...] = field(default=(), repr=False)  # by stage

    @property
    def fullest(self) -> Memory:
        """The memory of the device that is the furthest over its capacity, or the nearest to it."""
        memories = (stage.estimate.memory for stage in self.stages if stage.estimate)
        return max(memories, key=lambda held: held.excess_bytes, default=self.estimate.memory)

    def identified(self) -> Plan:
        """The plan with its id: a digest of all that it shows, except its search's duration and its derived totals."""
        content = replace(self, id="", totals=None, search=replace(self.search, seconds=0.0))
        return replace(self, id=records.digest_record(content))

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(self)
        for stage in (stage for stage in document["stages"] if not stage["axes"]):
            del stage["axes"]
        for layer in (layer for stage in document["stages"] for layer in stage["layers"]):
            if layer["split"] is None:
                del layer["split"]
        return document

    @classmethod
    def from_dict(cls, document: object, what: str = "The plan") -> Plan:
        records.check_format(document, FORMAT, what)
        plan = records.from_json(cls, document, what)
        check_cluster(plan.cluster, f"{what}: its cluster")
        return plan
