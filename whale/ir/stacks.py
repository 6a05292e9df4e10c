"""What each training stack can express. The search stays inside that, and an estimate says when it lies outside.

The rules are those of Megatron-LM 0.16.1, torchtitan 0.2.2 and PyTorch's FSDP. Whale's own executor runs every plan.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from math import gcd

from whale.ir.dimensions import Dim
from whale.ir.layout import Axis
from whale.ir.program import Assignment
from whale.ir.strategy import Strategy, as_text
from whale.ir.structure import Structure
from whale.ir.units import BATCH, NOTHING

Faults = Iterator[tuple[str, str]]  # each broken rule's name, and a sentence
Counts = tuple[int, ...]  # blocks in each stage
_MOST_LESS = 4  # the first and the last stage are relieved of fewer blocks than this


@dataclass(frozen=True)
class Stack:
    choices: Mapping[str, tuple[object, ...]]  # for each key that it limits, the values that it has
    combinations: Callable[[Limits, Strategy], Faults]  # its rules on keys together
    zero_levels: tuple[int, ...]  # those that the search tries. Any other that it has must be pinned
    zero_in_a_node: tuple[int, ...] = ()  # and those that it tries with dp alone in one node, as far as runs back them
    takes_any_counts: bool = True  # of blocks in each stage
    lacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for a degree, the families that have none


def _megatron(limits: Limits, s: Strategy) -> Faults:
    tp, cp, graph = s.tp or 1, s.cp or 1, limits.structure.graph
    if (s.zero or 0) > 1 and tp * cp * (s.pp or 1) > 1:
        yield "fsdp", f"zero={s.zero} is Megatron's FSDP, which goes with no tp, cp or pp."
    if s.offload == "optimizer" and s.zero == 0:
        yield "offload", "offload=optimizer needs zero=1."
    if s.recompute_blocks and s.recompute == "selective":
        yield "blocks", "recompute_blocks needs recompute=full."
    if tp > 1 and s.sequence_parallel is False and (s.tp_overlap or limits.structure.fewest_experts):
        yield "sequence", f"{'tp_overlap' if s.tp_overlap else 'tp with experts'} needs sequence_parallel=true."
    if cp > 1 and not graph.flash_attention:
        yield "flash", "cp needs flash attention."
    if cp > 1 and s.cp_mode == "all_to_all" and limits.heads % (tp * cp):
        yield "dealt", f"cp_mode=all_to_all deals out {limits.heads} heads of keys, which tp x cp must divide."
    if (s.ep or 1) > 1 and graph.half_dtype == "float16":
        yield "float16", "ep needs bfloat16, not float16."
    if limits.family == "gpt_oss" and tp > 1 and (s.etp == tp or s.ep == 1):
        yield "biases", "Experts with biases cannot be split: tp needs ep, with etp=1."


def _torchtitan(limits: Limits, s: Strategy) -> Faults:
    dp, tp, cp, pp, ep = (degree or 1 for degree in (s.dp, s.tp, s.cp, s.pp, s.ep))
    if s.zero == 0 and (cp * ep > 1 or (dp > 1 and tp * pp > 1)):
        yield "fsdp", "With tp, pp, cp or ep, replicas share their weights: they need zero=2 or 3."
    if s.offload == "all" and (s.zero == 0 or (s.dp and dp * cp == 1)):
        yield "offload", "offload=all needs replicas under zero=2 or 3."
    if s.shard_group and s.shard_group % (cp if ep == 1 else max(cp, ep // (tp if s.etp == 1 else 1))):
        yield "group", f"shard_group={s.shard_group} must hold whole groups of cp and of ep."
    if tp > 1 and s.sequence_parallel is False:
        yield "sequence", "tp needs sequence_parallel=true."
    if limits.length % (2 * cp * tp):
        yield "length", f"2 x cp x tp must divide the sequence of {limits.length}."
    if ep > 1 and ep % (cp * (tp if s.etp == 1 else 1)):
        yield "experts", "ep must be a multiple of cp, and with etp=1 of cp x tp."
    if tp > 1 and limits.family.startswith("deepseek") and limits.structure.graph.product_format == "fp8":
        yield "fp8", f"{limits.family} has no tp in fp8."
    if pp > 1 and s.interleave and s.schedule == ("gpipe" if s.interleave > 1 else "zero_bubble"):
        yield "turns", f"schedule={s.schedule} needs interleave={'1' if s.interleave > 1 else '2 or more'}."
    # PyTorch makes the weights' gradients in a second walk back. Compiled or recomputed blocks fail or repeat in it.
    if s.pp != 1 and s.schedule == "zero_bubble" and (s.recompute not in (None, "none") or (s.tp_overlap and tp > 1)):
        yield "second", "schedule=zero_bubble runs without compilation, and so goes with no recompute or tp_overlap."
    if s.schedule == "1f1b" and (limits.micro_batches(s) or pp) < pp:
        yield "few", f"1F1B needs a micro-batch for each of the {pp} stages."


def _fsdp(_: Limits, s: Strategy) -> Faults:
    if s.offload == "all" and s.zero == 0:
        yield "offload", "offload=all needs zero=2 or 3."


_MEGATRON = {"schedule": ("1f1b",), "offload": ("none", "optimizer"), "attention_blocks": (False,)}
_PYTORCH: dict[str, tuple[object, ...]] = {
    "zero": (0, 2, 3),
    "offload": ("none", "all"),
    "recompute_blocks": (),
    "attention_blocks": (False,),
    "cp_mode": ("ring",),
}
STACKS = {
    "megatron-core": Stack(_MEGATRON, _megatron, (1,), zero_in_a_node=(3,)),
    "megatron": Stack({**_MEGATRON, "zero": (0, 1), "tp_overlap": (False,)}, _megatron, (0, 1)),
    "torchtitan": Stack(
        {**_PYTORCH, "schedule": ("1f1b", "gpipe", "zero_bubble")},
        _torchtitan,
        (0, 2, 3),
        takes_any_counts=False,
        lacks={"pp": ("qwen3", "qwen3_moe", "gpt_oss"), "cp": ("gpt_oss", "deepseek_v2", "deepseek_v3", "llama4")},
    ),
    "fsdp": Stack(
        {**_PYTORCH, "recompute": ("none", "full"), **dict.fromkeys(("tp", "pp", "cp", "ep"), (1,))}, _fsdp, (0, 2, 3)
    ),
}


class Layers:
    """A model as these stacks' layers would split it."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure

    @cached_property
    def splits(self) -> dict[int, str]:
        """What tp splits in each leader of a transformer: its heads, its feed-forward width, or the vocabulary.

        One layer spreads such a dim over the devices and the next sums over it. The residual stream is never split.
        Empty for a model without attention, which these stacks have no layers for.
        """
        structure, parts = self.structure, self.structure.dimensions.parts
        options = {
            leader: {name: structure.dimensions.of(dim) for name, dim in structure.units[leader].weight_splits.items()}
            for leader in (structure.leaders if structure.attentions else ())
        }
        users = Counter(dim for found in options.values() for dim in set(found.values()))
        hidden = max(users, key=users.__getitem__, default=None)
        picks = {
            leader: max(others, key=lambda name: users[found[name]])
            for leader, found in options.items()
            if (others := [name for name, dim in found.items() if dim != hidden])
        }
        agreeing = Counter(options[leader][name] for leader, name in picks.items())

        def is_split(leader: int, dim: Dim) -> bool:
            if users[dim] > 1:
                return agreeing[dim] == users[dim]
            is_vocabulary = structure.block_of_unit[leader] < 0 and hidden is not None and parts[dim] > parts[hidden]
            return is_vocabulary or bool(structure.units[leader].experts)

        chosen = {leader: name for leader, name in picks.items() if is_split(leader, options[leader][name])}
        return {leader: chosen.get(leader, NOTHING) for leader in options}

    @cached_property
    def _widths(self) -> dict[Dim, int]:
        """The dims that tp splits inside blocks, with their parts. A vocabulary is padded to fit."""
        units, dimensions = self.structure.units, self.structure.dimensions
        blocks = self.structure.block_of_unit
        split = ((at, name) for at, name in self.splits.items() if name != NOTHING and blocks[at] >= 0)
        return {dim: dimensions.parts[dim] for dim in (dimensions.of(units[at].weight_splits[n]) for at, n in split)}

    @cached_property
    def tp_parts(self) -> int:
        """What tp must divide; 0 if anything does."""
        return gcd(*self._widths.values())

    @cached_property
    def heads(self) -> int:
        """Of keys and values."""
        classes = (self.structure.dimensions.classes(found.scores).values() for found in self.structure.attentions)
        return gcd(*(self._widths.get(dim, 0) for found in classes for dim in found))


class Limits(Layers):
    """A stack's rules for one model and batch. `family` is that of the model's config, if it has one."""

    def __init__(self, stack: Stack, structure: Structure, family: str | None = None) -> None:
        super().__init__(structure)
        self.stack, self.family, self.length = stack, family or "", structure.sequence_length

    def keeps_experts_whole(self, tp: int, ep: int) -> bool:
        """Whether etp is 1 unless a strategy says otherwise: while there are experts left to deal out."""
        return tp > 1 and ep % tp == 0 and ep < self.structure.fewest_experts

    def micro_batches(self, s: Strategy) -> int | None:
        rows = (s.dp or 0) * (s.micro_batch_size or 0)
        return -(-self.structure.graph.batch_size // rows) if rows else None

    def faults(self, s: Strategy) -> Faults:
        """The rules that a strategy breaks, whatever its open keys become."""
        for key, values in self.stack.choices.items():
            if (value := getattr(s, key)) is not None and value not in values:
                others = f"only {key}={' or '.join(map(as_text, values))}" if values else f"no {key}"
                yield key, f"It has {others}."
        for key, families in self.stack.lacks.items():
            if (getattr(s, key) or 1) > 1 and self.family in families:
                yield key, f"It has no {key} for {self.family}."
        yield from self._divisibility(s)
        yield from self.stack.combinations(self, s)

    def _divisibility(self, s: Strategy) -> Faults:
        tp, cp, pp, ep = (degree or 1 for degree in (s.tp, s.cp, s.pp, s.ep))
        batch_size, experts = self.structure.graph.batch_size, self.structure.fewest_experts
        if batch_size % (rows := (s.dp or 1) * (s.micro_batch_size or 1)):
            yield "batch", f"dp x micro_batch_size is {rows}, which does not divide the batch of {batch_size}."
        if self.tp_parts % tp:
            yield "heads", f"tp={tp} must divide {self.tp_parts}, to split the heads of keys and the widths evenly."
        if experts % ep:
            yield "ep", f"ep={ep} does not divide the {experts} experts."
        if self.length % (ways := (2 * cp if cp > 1 else 1) * (tp if s.sequence_parallel else 1)):
            yield "length", f"The sequence of {self.length} cannot be cut into {ways} equal parts."
        if (s.interleave or 1) > 1 and (self.micro_batches(s) or pp) % pp:
            yield "rounds", f"Under interleave, pp={pp} must divide the {self.micro_batches(s)} micro-batches."
        if s.layers and not self.takes(s.layers, s.interleave or 1):
            yield "layers", "Its flags cannot give the stages these numbers of blocks."

    def broken_by(self, assignment: Assignment) -> list[str]:
        """A sentence for each rule that a plan breaks."""
        structure, mesh, found = self.structure, assignment.meshes[0], []
        rows = assignment.micro_batch_rows or structure.graph.batch_size
        if any(other.shape != mesh.shape or other.shares for other in assignment.meshes) or rows % mesh.dp:
            found.append("Its stages have one shape, and its devices equal shares.")
        splits = assignment.splits
        differs = (splits[at][Axis.TP] != name for at, name in self.splits.items() if structure.units[at].is_weighted)
        has_dp = mesh.dp == 1 or all(choices[Axis.DP] == BATCH for choices in splits.values())
        if not has_dp or (mesh.tp > 1 and (any(differs) or BATCH in (choices[Axis.TP] for choices in splits.values()))):
            found.append("Its dp splits the batch, and its tp the heads, the feed-forward width and the vocabulary.")
        if (counts := stage_blocks(structure, assignment.starts)) is None:
            found.append("It cuts a pipeline only between blocks.")
        cp, ep, _, shard_group = mesh.division
        strategy = Strategy(
            dp=mesh.dp,
            tp=mesh.tp,
            pp=len(assignment.meshes) // assignment.interleave,
            cp=cp,
            ep=ep,
            etp=1 if mesh.roles and mesh.roles[Axis.TP].experts else mesh.tp,
            shard_group=shard_group,
            micro_batch_size=-(-rows // mesh.dp),
            interleave=assignment.interleave,
            schedule=assignment.schedule,
            layers=counts if len(assignment.meshes) > 1 else None,
            **vars(assignment.savers),
        )
        return list(dict.fromkeys([*found, *(sentence for _, sentence in self.faults(strategy))]))

    def takes(self, counts: Counts, interleave: int) -> bool:
        if self.stack.takes_any_counts:
            return 0 not in counts[1:-1]
        return titan_flags(counts, interleave) is not None

    def layouts(self, stages: int, interleave: int) -> list[Counts]:
        """The nearly even numbers of blocks that it can give so many stages, with the two ends relieved of a few."""
        blocks, found = len(self.structure.blocks), list[Counts]()
        for first, last in product(range(_MOST_LESS), repeat=2):
            each, spare = divmod(blocks + first + last, stages)
            starts = {0, 1, stages - 1 - spare, stages - spare} if self.stack.takes_any_counts else {0}
            for start in sorted(starts) if each >= max(first, last, 1) else ():
                found.append(_relieved([each + ((at - start) % stages < spare) for at in range(stages)], first, last))
        return [counts for counts in dict.fromkeys(found) if self.takes(counts, interleave)]


def _relieved(counts: Sequence[int], first: int, last: int) -> Counts:
    return (counts[0] - first, *counts[1:-1], counts[-1] - last) if len(counts) > 1 else (counts[0] - first - last,)


def titan_flags(counts: Counts, interleave: int) -> tuple[int, int, int | None] | None:
    """torchtitan's flags for these stages: the layers less in the first and the last, and `layers_per_stage`.

    It counts each end as that many layers, deals all out evenly, and gives the spare ones to the first stages.
    Without `layers_per_stage` a pipeline has one or two turns. Returns None if no flags give these counts.
    """
    stages = len(counts)
    for first, last in ((first, less - first) for less in range(2 * max(counts) + 1) for first in range(less + 1)):
        total = sum(counts) + first + last
        each, spare = divmod(total, stages)
        if each >= max(first, last, 1) and counts[0] == each + (spare > 0) - first and counts[-1] == each - last:
            per_stage = -(-total // stages)
            is_reached = interleave <= 2 or -(-total // per_stage) == stages
            if is_reached and _relieved([each + (at < spare) for at in range(stages)], first, last) == tuple(counts):
                return first, last, per_stage if interleave > 2 else None
    return None


def stage_blocks(structure: Structure, starts: Sequence[int]) -> Counts | None:
    """How many blocks each stage has. None if a stage starts inside a block, before the first or after the last."""
    blocks = structure.blocks
    for start in starts[1:]:
        is_among = blocks and blocks[0].start <= start <= blocks[-1].stop
        if not is_among or any(block.start < start < block.stop for block in blocks):
            return None
    spans = pairwise((*starts, len(structure.units)))
    return tuple(sum(start <= block.start < stop for block in blocks) for start, stop in spans)


def outside(structure: Structure, assignment: Assignment, stack: str | None, family: str | None = None) -> list[str]:
    """A sentence for each rule of a stack that a plan breaks."""
    return Limits(STACKS[stack], structure, family).broken_by(assignment) if stack in STACKS else []
