"""`whale recipe`: a plan's command, for the stack that it was priced for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from whale.costmodel.runtimes import EXECUTED, require_executable, runtime_of
from whale.errors import InputError
from whale.inputs.configs import PRESETS
from whale.inputs.precision import refuse_to_run
from whale.ir import records
from whale.ir.plan import Plan
from whale.service.launch import megatron, scripts, titan
from whale.service.launch.job import TRIAL_STEPS, Launch, Places, checkpoint_steps, job_of, refuse
from whale.service.launch.scripts import Nodes, Variable
from whale.service.plans import up_to_date
from whale.service.requests import PlanSpec

_STACKS = {"megatron-core": megatron, "megatron": megatron, "torchtitan": titan}


@dataclass(frozen=True)
class Recipe:
    """How to start a plan. `command` and `slurm` are whole shell texts, and the rest are their parts."""

    runtime: str
    stack: str
    version: str  # of the stack
    argv: tuple[str, ...]  # the training script's arguments
    env: dict[str, str]
    files: dict[str, str]  # that the command writes first, by name
    nodes: int
    devices_per_node: int
    command: str
    slurm: str
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(self)
        return document


def recipe_of(given: PlanSpec, places: Places) -> Recipe:
    plan, is_current = up_to_date(given)
    runtime = str(runtime_of(plan.cluster).stack)
    if runtime in EXECUTED:
        launch, nodes = _own_launch(plan, places), _nodes(plan)
        notes = list(launch.notes)
    elif stack := _STACKS.get(runtime):
        launch, nodes = stack.launch(job_of(plan, stack.STACK), places), _nodes(plan)
        is_even = nodes.count * nodes.devices == plan.devices_used
        refuse(launch.stack, {"nodes with different numbers of GPUs": not is_even, "CPUs": not nodes.has_gpus})
        notes = [*launch.notes, *_stack_notes(plan, places, runtime)]
    else:
        raise InputError(f"The {runtime} runtime is no one program with flags. Plan with --runtime torchtitan.")
    if not plan.estimate.fits:
        notes.insert(0, "This plan is predicted not to fit in memory.")
    if not is_current:
        notes.append("The plan's profile is not stored here, so an edit to the plan was not priced or checked again.")
    about = f"Plan {plan.id}, {plan.strategy}, for {launch.stack} {launch.version}."
    longest_s = plan.totals.time_range_s[1] if plan.totals else None
    return Recipe(
        runtime=runtime,
        stack=launch.stack,
        version=launch.version,
        argv=tuple(map(str, launch.argv)),
        env=launch.env,
        files=launch.files,
        nodes=nodes.count,
        devices_per_node=nodes.devices,
        command=scripts.command(launch, nodes),
        slurm=scripts.slurm(launch, nodes, places.name or plan.model.name, about, longest_s),
        notes=tuple(notes),
    )


def _nodes(plan: Plan) -> Nodes:
    cluster, devices = plan.cluster, {device for stage in plan.stages for device in stage.devices}
    if not devices or not 0 <= min(devices) <= max(devices) < cluster.size:
        raise InputError(f"The plan's devices are not those of {cluster.name}. Plan again.")
    used = Counter(map(cluster.node_of, devices))
    return Nodes(len(used), max(used.values()), all(cluster.group_of(node).device.kind == "gpu" for node in used))


def _stack_notes(plan: Plan, places: Places, stack: str) -> list[str]:
    notes = ["It trains from scratch, with a usual learning rate. Flags that you add at the end replace its own."]
    if not plan.totals:
        notes.append(f"It runs a trial of {TRIAL_STEPS} steps. For a whole training, plan with --tokens or --steps.")
    elif not places.checkpoint_dir:
        notes.append("It writes no checkpoints. Pass --checkpoint-dir.")
    if stack == "megatron":
        notes.append("The plan was priced for an older Megatron. --runtime megatron-core prices this version.")
    used = {plan.cluster.group_of(stage.devices[at]).device.name for stage in plan.stages for at in (0, -1)}
    if len({group.device.name for group in plan.cluster.groups}) > 1:
        notes.append(f"The plan uses {' and '.join(sorted(used))}. Ask Slurm for those, as with sbatch --constraint.")
    return notes


def _own_launch(plan: Plan, places: Places) -> Launch:
    require_executable(plan)
    refuse_to_run(plan.precision)
    model = places.model or (plan.model.name if plan.model.name in PRESETS else Variable("MODEL"))
    argv = [model, "--data", places.data or Variable("DATA"), "--plan", plan.id]
    if plan.totals:
        argv += ["--steps", str(plan.totals.steps)]
    if places.checkpoint_dir:
        argv += ["--checkpoint-dir", places.checkpoint_dir, "--checkpoint-every", str(checkpoint_steps(plan))]
    notes = [f"Set {word}, or pass --{word.lower()}." for word in argv if isinstance(word, Variable)]
    notes.append("The id names the plan in this WHALE_HOME. Elsewhere, give --plan the plan's file.")
    if _nodes(plan).count > 1:
        notes.append("Start the command on every host under TF_CONFIG, as the Slurm script does, or add --ray.")
    return Launch("Whale", metadata.version("whale-planner"), ("whale", "run"), tuple(argv), notes=tuple(notes))
