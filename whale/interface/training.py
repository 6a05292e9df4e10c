"""Train a model under a plan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from whale.ir.results import Run, Verification
from whale.remote import dispatch
from whale.service.requests import ClusterSpec, PlanRequest, PlanSpec, StrategySpec, check_counts
from whale.service.training import hosts, inference, runs
from whale.service.training.request import Destination, InferenceRequest, RunRequest

if TYPE_CHECKING:
    from whale.executor.parallel_model import ParallelModel


def run(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation_data: Any = None,
    validation_steps: int | None = None,
    callbacks: Any = None,
    log_dir: Destination | None = None,
    seed: int | None = None,
    save: Destination | None = None,
    precision: str | None = None,
    lora: int | None = None,
    local_batch_norm: bool = False,
    checkpoint_dir: Destination | None = None,
    checkpoint_every: int | None = None,
    ray: str | None = None,
    trace: bool = False,
) -> Run:
    """Train under a strategy or plan, or else under the best plan.

    `data` and `validation_data` are what `fit` takes, with arrays as a tuple, or functions that return that.
    The result's `model` has the trained weights, except on Ray, where only `save` brings them back.
    """
    return dispatch.train(RunRequest(**locals()), runs.Watcher(), keeps_model=True)


def verify(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    steps: int = 5,
    batch_size: int | None = None,
    seed: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    local_batch_norm: bool = False,
) -> Verification:
    """Train a few steps under the plan and in stock Keras, and compare the losses and every weight."""
    return runs.verify(RunRequest(**locals()))


def evaluate(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    weights: Destination | None = None,
    checkpoint_dir: Destination | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
) -> dict[str, Any]:
    """Return the loss and the compiled metrics by name. `weights` or `checkpoint_dir` replaces the model's weights."""
    return inference.evaluate(InferenceRequest(**locals())).metrics


def predict(
    model: Any,
    data: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    weights: Destination | None = None,
    checkpoint_dir: Destination | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    output: Destination | None = None,
) -> Any:
    """Return what Keras's `predict` would. It is also written to `output`, a .npy or .npz file, if that is given."""
    return inference.predict(InferenceRequest(**locals())).predictions


def parallelize(
    model: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    seq_len: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    local_batch_norm: bool = False,
) -> ParallelModel:
    """Wrap a compiled model, or its builder, so that `fit`, `evaluate` and `predict` run under a plan.

    Without a strategy or a plan, the best plan for the first batch is used. `seq_len` and `precision` are for configs.
    """
    return runs.parallelize(PlanRequest(**locals()))


def use_cpu_devices(count: int) -> None:
    """Make `count` CPU devices, and join the hosts of any TF_CONFIG. Call it before any TensorFlow work of yours."""
    check_counts(count=count)
    hosts.join(count)
