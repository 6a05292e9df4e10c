"""A plan in the terms that a stack's flags use, and what those flags add up to."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from whale.costmodel.runtimes import runtime_of
from whale.errors import InputError
from whale.inputs.architecture import Architecture
from whale.ir import records
from whale.ir.axes import division_of, read_roles
from whale.ir.plan import Plan
from whale.ir.runtime import Runtime

TRIAL_STEPS = 100  # of a plan that was given no amount of training. Enough for `whale calibrate --log`
LOG_STEPS = 10
_CHECKPOINT_STEPS = 1000  # without a failure rate

_BLOCK = re.compile(r"(?:^|/)transformer_layer_(\d+)/")

Flags = dict[str, object]  # True is a flag without a value, and a tuple has several. None and False are left out


@dataclass(frozen=True, kw_only=True)
class Places:
    """What a plan does not say. Each is a user's text."""

    model: str | None = None
    data: str | None = None
    tokenizer: str | None = None
    checkpoint_dir: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        for option, text in vars(self).items():
            if text is not None and (not text or not text.isprintable() or text.startswith("-")):
                raise InputError(
                    f"--{option.replace('_', '-')} must be one line of text that does not start with '-', not "
                    f"{text[:80]!r}. Put ./ before such a path."
                )


@dataclass(frozen=True)
class Launch:
    """What one stack needs to start."""

    stack: str
    version: str
    program: tuple[str, ...]  # what comes before the arguments
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # to write into the working folder first
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """A decoder on equal meshes, cut between blocks."""

    plan: Plan
    model: Architecture
    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    shard_group: int  # all of dp x cp, unless the plan has smaller groups
    blocks: tuple[int, ...]  # in each stage

    @property
    def interleave(self) -> int:
        return len(self.blocks) // self.pp

    @property
    def micro_batch_size(self) -> int:
        return self.plan.micro_batch_samples // self.dp

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.plan.cluster)

    @property
    def steps(self) -> int:
        return self.plan.totals.steps if self.plan.totals else TRIAL_STEPS


def checkpoint_steps(plan: Plan) -> int:
    return plan.totals.checkpoints.interval_steps if plan.totals and plan.totals.checkpoints else _CHECKPOINT_STEPS


def job_of(plan: Plan, stack: str) -> Job:
    if plan.model.architecture is None:
        raise InputError(
            f"{stack} builds a model from its own flags, and the plan does not hold those of {plan.model.name}. Plan "
            "again from a preset or a config.json."
        )
    model = records.from_json(Architecture, plan.model.architecture, "The plan's architecture")
    if not model.rope_theta and model.family != "gpt2":
        raise InputError(f"Recipes for {stack} train decoders, and {model.name} is a {model.family} model.")
    if plan.outside:
        raise InputError(f"{stack} cannot run this plan. {' '.join(plan.outside)} Plan again, or change the strategy.")
    if not plan.stages or not plan.stages[0].mesh or min(*plan.stages[0].mesh, plan.micro_batch_samples) < 1:
        raise InputError("The plan has no mesh or no micro-batch. Plan again.")
    first, blocks = plan.stages[0], _blocks(plan)
    roles = read_roles(first.axes, first.mesh, "Stage 0")
    (cp, ep, _, shard_group), tp = division_of(first.mesh, roles), first.mesh[-1]
    dp, pp = prod(first.mesh) // (tp * cp), len({stage.devices for stage in plan.stages})
    refuse(
        stack,
        {
            "stages of different shapes": any(s.mesh != first.mesh or any(s.shares) for s in plan.stages),
            "a cut inside a block": sum(blocks) != model.layers,
            "micro-batches of different sizes": plan.batch_size % plan.micro_batch_samples
            or plan.micro_batch_samples % dp,
            "attention_blocks": plan.attention_blocks,
            "LoRA": plan.lora,
        },
    )
    etp = 1 if roles and roles[-1].experts else tp
    return Job(plan, model, dp, tp, pp, cp, ep, etp, shard_group or dp * cp, blocks)


def _blocks(plan: Plan) -> tuple[int, ...]:
    """A block counts in each stage that has one of its weights."""
    weighted = ([layer.name for layer in stage.layers if layer.split] for stage in plan.stages)
    return tuple(len({found[1] for name in names if (found := _BLOCK.search(name))}) for names in weighted)


def refuse(stack: str, lacks: Mapping[str, object], way_out: str = "Plan again without that.") -> None:
    """Name each key whose value is true."""
    if named := [what for what, is_used in lacks.items() if is_used]:
        raise InputError(f"{stack} has no flags for {', or for '.join(named)}. {way_out}")


def refuse_stretch(stack: str, is_lacking: bool) -> None:
    """A stretch changes the scores at every length, so without it the stack would train another model."""
    way_out = 'To train without it, set the config\'s rope_scaling to {"rope_type": "default"}, and plan again.'
    refuse(stack, {"this model's stretch of its rotary positions": is_lacking}, way_out)


def as_argv(flags: Flags) -> tuple[str, ...]:
    argv = []
    for flag, value in flags.items():
        if value is not None and value is not False:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            argv += [flag, *map(str, values)]
    return tuple(argv)
