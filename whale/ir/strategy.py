"""The keys of a strategy such as `dp=4,tp=2,zero=1`. The parser, the search and the dashboard all read `KEYS`."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

from whale.ir.axes import Division
from whale.ir.graph import ALL_DEVICES
from whale.ir.schedule import DEFAULT_SCHEDULE, SCHEDULES, ScheduleName

Recompute = Literal["none", "selective", "full"]
Offload = Literal["none", "optimizer", "all"]
Zero = Literal[0, 1, 2, 3]
ContextMode = Literal["ring", "all_to_all"]


@dataclass(frozen=True)
class Key:
    meaning: str
    takes: Literal["count", "choice", "counts", "layer names"]
    # The first is the default. A memory saver's go from the weakest to the strongest.
    choices: tuple[Any, ...] = ()
    # Those of a saver's choices that change a program's instructions, and not only where its variables are kept.
    lowered: tuple[Any, ...] = ()
    # What a saver places differently, if anything. The search keeps prices that a saver cannot change.
    places: Literal["ops", "variables"] | None = None

    def stronger_than(self, choice: object) -> Any:
        """The next choice, or None after the last."""
        later = self.choices[self.choices.index(choice) + 1 :]
        return later[0] if later else None


KEYS = {
    "dp": Key("Replicas that split the batch", "count"),
    "tp": Key("Devices that split each weight", "count"),
    "pp": Key("Pipeline stages", "count"),
    "cp": Key("Devices that split each sequence", "count"),
    "cp_mode": Key(
        "Under cp, attention passes keys round, or deals out its heads",
        "choice",
        get_args(ContextMode),
        lowered=("all_to_all",),
        places="ops",
    ),
    "ep": Key("How many of a stage's devices share out the experts", "count"),
    "etp": Key("Devices that split each expert under ep: 1, or tp", "count"),
    "micro_batch_size": Key("Samples in one replica's micro-batch", "count"),
    "interleave": Key("Stages that each mesh runs in turn", "count"),
    "schedule": Key("The order of a pipeline's passes", "choice", tuple(SCHEDULES)),
    "recompute": Key(
        "What the backward pass computes again", "choice", get_args(Recompute), lowered=("selective", "full")
    ),
    "recompute_blocks": Key("How many of each stage's first blocks are recomputed", "count"),
    "attention_blocks": Key(
        "Attention takes its queries in blocks, and keeps no scores", "choice", (False, True), lowered=(True,)
    ),
    "zero": Key(
        "Replicas share the optimizer's state, then gradients, then weights",
        "choice",
        get_args(Zero),
        lowered=(3,),
        places="variables",
    ),
    "shard_group": Key("How many replicas share under zero, if not all", "count"),
    "offload": Key("What the host's memory holds", "choice", get_args(Offload), lowered=("all",), places="variables"),
    "sequence_parallel": Key(
        "tp also splits the sequence, between its layers", "choice", (False, True), lowered=(True,), places="ops"
    ),
    "tp_overlap": Key("tp's collectives run beside its products", "choice", (False, True), lowered=(True,)),
    "layers": Key("Blocks in each stage, as in 5:7:6:6", "counts"),
    "replicate": Key("Layers that split the batch, by name, as in replicate=backbone", "layer names"),
    "split": Key("Layers that split their weights, by name, as in split=head:4", "layer names"),
    "stage": Key("Layers that form a pipeline stage, by name, as in stage=encoder+decoder", "layer names"),
}


def as_text(choice: object) -> str:
    """A choice as a strategy writes it."""
    return str(choice).lower()


@dataclass(frozen=True)
class Savers:
    """The memory savers, which trade time for memory, and the other switches that hold for a whole plan."""

    recompute: Recompute = "none"
    zero: Zero = 0
    offload: Offload = "none"
    sequence_parallel: bool = False
    recompute_blocks: int | None = None
    attention_blocks: bool = False
    cp_mode: ContextMode = "ring"
    tp_overlap: bool = False

    @classmethod
    def of(cls, record: object) -> Savers:
        """The savers of a record that has them as fields, such as a plan."""
        return cls(**{field.name: getattr(record, field.name) for field in fields(cls)})

    @property
    def fetches_weights(self) -> bool:
        """Whether a device has a whole shard of a weight only while an op uses it."""
        return self.zero == 3 or self.offload == "all"

    def in_use(self) -> dict[str, Any]:
        return {name: choice for name, choice in vars(self).items() if choice != getattr(Savers, name)}

    def without(self, *names: str) -> Savers:
        return Savers(**{name: choice for name, choice in vars(self).items() if name not in names})

    def lowered(self) -> Savers:
        """Only those that change a program's instructions."""
        return Savers(**{name: choice for name, choice in vars(self).items() if choice in KEYS[name].lowered})


@cache
def placing(savers: Savers, what: Literal["ops", "variables"]) -> Savers:
    """Only those of the savers that change where these are placed."""
    return savers.without(*(name for name, key in KEYS.items() if key.places != what))


class LayerPin(NamedTuple):
    """An annotation given by a layer's name, as in `split=head:4`."""

    kind: str
    pattern: str
    devices: int = ALL_DEVICES


@dataclass(frozen=True)
class Outline:
    """What a plan's strategy says in words, where keys do not reach. It stands for the fastest plan that it fits."""

    words: str
    shapes: tuple[tuple[int, ...], ...] = ()  # of the meshes, in order
    is_hybrid: bool = False
    rows: int | None = None  # of a micro-batch, over all replicas


@dataclass(frozen=True)
class Strategy:
    """A key at None is open: `plan` searches it, and `estimate`, `run` and `verify` leave it off."""

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    micro_batch_size: int | None = None
    schedule: ScheduleName | None = None
    interleave: int | None = None
    recompute: Recompute | None = None
    zero: Zero | None = None
    offload: Offload | None = None
    sequence_parallel: bool | None = None
    cp: int | None = None
    cp_mode: ContextMode | None = None
    ep: int | None = None
    etp: int | None = None
    shard_group: int | None = None
    recompute_blocks: int | None = None
    attention_blocks: bool | None = None
    tp_overlap: bool | None = None
    layers: tuple[int, ...] | None = None
    layer_pins: tuple[LayerPin, ...] = ()
    outline: Outline | None = None

    @property
    def has_degrees(self) -> bool:
        return bool(self.dp or self.tp or self.pp or self.cp or self.ep)

    @property
    def division(self) -> Division:
        """With the open degrees off."""
        return Division(self.cp or 1, self.ep or 1, self.etp, self.shard_group)

    @property
    def text(self) -> str:
        """As `read_strategy` takes it."""
        words = {name: as_text(value) for name in KEYS if (value := getattr(self, name, None)) is not None}
        if self.layers:
            words["layers"] = ":".join(map(str, self.layers))
        for kind, pattern, devices in self.layer_pins:
            pin = pattern if devices == ALL_DEVICES else f"{pattern}:{devices}"
            words[kind] = f"{words[kind]}+{pin}" if kind in words else pin
        keys = [f"{name}={word}" for name, word in words.items()]
        return ",".join([self.outline.words, *keys] if self.outline else keys)

    @property
    def schedule_or_default(self) -> ScheduleName:
        return self.schedule or DEFAULT_SCHEDULE

    def savers(self, otherwise: Savers | None = None) -> Savers:
        """The savers that it pins, with the open ones as in `otherwise`, or off."""
        given = {field.name: getattr(self, field.name) for field in fields(Savers)}
        return replace(otherwise or Savers(), **{name: value for name, value in given.items() if value is not None})
