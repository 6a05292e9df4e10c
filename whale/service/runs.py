"""Run and verify."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.errors import InputError
from whale.inputs.models import Buildable, Config, StoredProfile, classify
from whale.inputs.strategy import Strategy
from whale.ir.cluster import Cluster
from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.ir.results import Run, Verification
from whale.planner.planning import require_fit
from whale.service import plans
from whale.service.plans import ClusterSpec, PlanSpec, StrategySpec
from whale.service.profiles import Profiled, check_counts, open_data, profile_source
from whale.service.progress import report

if TYPE_CHECKING:
    from whale.executor.training import StepReport
    from whale.profiler.batches import Batches


@dataclass(frozen=True)
class Job:
    model: Any
    batches: Batches
    plan: Plan


def use_cpu_devices(count: int) -> None:
    """Make `count` CPU devices. Call it first if you use TensorFlow before Whale, and plan for `local:N`."""
    check_counts(count=count)
    from whale.profiler.startup import reserve_cpu_devices

    reserve_cpu_devices(count)


def run(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    save: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    local_batch_norm: bool = False,
) -> Run:
    """Train under a strategy or plan, or else under the best plan. The result's `model` has the trained weights."""
    check_counts(steps=steps, epochs=epochs)
    if steps and epochs:
        raise InputError("Pass only one of --steps and --epochs.")
    destination = None if save is None else check_destination(Path(save).expanduser())
    job = prepare(model, data, cluster, strategy, plan, seed, precision, local_batch_norm)
    return train(job, steps, epochs, destination)


def train(
    job: Job,
    steps: int | None,
    epochs: int | None,
    destination: Path | None,
    on_step: Callable[[StepReport], None] | None = None,
) -> Run:
    from whale.executor import training

    batches, count = training.stream(job.batches, steps, epochs)
    trainer = training.make_trainer(job.model, job.plan)
    result = training.train(trainer, job.plan, batches, count, report, on_step)
    report("Gathering the weights")
    trained = trainer.write_back()
    if destination:
        training.save(trained, destination)
    return replace(result, model=trained)


def verify(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int = 5,
    seed: int | None = None,
    precision: str | None = None,
    local_batch_norm: bool = False,
) -> Verification:
    """Train a few steps under the plan and in stock Keras, and compare the losses and every weight."""
    check_counts(steps=steps)
    job = prepare(model, data, cluster, strategy, plan, seed, precision, local_batch_norm)
    from whale.executor import training, verification

    return verification.verify(job.model, job.plan, list(training.stream(job.batches, steps, None)[0]), report)


def check_destination(path: Path) -> Path:
    """Refuse before training what would fail after it."""
    if not path.name.endswith((".keras", ".weights.h5")):
        raise InputError(f"Cannot save to {path}. End the name with .keras, or with .weights.h5 for weights alone.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot save to {path}. Name a file in a folder that exists and that you can write to.")
    return path


def prepare(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None,
    strategy: StrategySpec | None,
    plan: PlanSpec | None,
    seed: int | None,
    precision: str | None,
    local_batch_norm: bool,
) -> Job:
    source = trainable(model, precision)
    if seed is not None and not 0 <= seed < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    choice, devices = plans.read_choice(strategy, plan, cluster)
    start_tensorflow(devices)
    from whale.profiler.models import load_model, set_seed

    # The order of a plain Keras script: the seed, the model, the data. Only a config needs the data first.
    batches = None
    if isinstance(source, Config):
        set_seed(seed)
        batches = open_data(data, None, None)
    set_seed(seed)
    report("Building the model")
    built = load_model(source, batches and batches.spec)
    batches = batches or open_data(data, None, None)
    return Job(
        built,
        batches,
        choose(profile_source(source, built, batches.spec, None, None), choice, devices, local_batch_norm),
    )


def trainable(model: Any, precision: str | None) -> Buildable:
    source = classify(model, precision)
    if isinstance(source, Profile | StoredProfile):
        raise InputError("A profile has no weights to train. Name the model itself, and its plan with --plan.")
    return source


def start_tensorflow(cluster: Cluster) -> None:
    report("Starting TensorFlow")
    use_cpu_devices(max(1, sum(group.devices * group.count for group in cluster.groups if group.device.kind == "cpu")))


def choose(profiled: Profiled, choice: Strategy | Plan | None, cluster: Cluster, local_batch_norm: bool) -> Plan:
    if choice is None:
        return plans.stored(plans.planner_for(profiled, cluster, local_batch_norm).find(Strategy(), None))
    chosen = plans.priced(choice, profiled, cluster, local_batch_norm)
    require_fit(chosen, searched=False)
    return chosen
