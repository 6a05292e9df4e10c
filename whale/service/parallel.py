"""`whale.parallelize`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from whale.ir.plan import Plan
from whale.service import plans, runs
from whale.service.plans import ClusterSpec, PlanSpec, StrategySpec
from whale.service.profiles import check_counts, profile_source

if TYPE_CHECKING:
    from whale.executor.parallel_model import ParallelModel


def parallelize(
    model: Any,
    cluster: ClusterSpec | None = None,
    *,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    seq_len: int | None = None,
    precision: str | None = None,
    local_batch_norm: bool = False,
) -> ParallelModel:
    """Wrap a compiled model, or its builder, so that `fit`, `evaluate` and `predict` run under a plan.

    Without a strategy or a plan, the best plan for the first batch is used. `seq_len` and `precision` are for configs.
    """
    check_counts(seq_len=seq_len)
    source = runs.trainable(model, precision)
    choice, devices = plans.read_choice(strategy, plan, cluster)
    runs.start_tensorflow(devices)
    from whale.executor.parallel_model import ParallelModel
    from whale.profiler.models import load_model

    built = load_model(source, None, seq_len)

    def choose(spec: Any) -> Plan:
        return runs.choose(profile_source(source, built, spec, None, None), choice, devices, local_batch_norm)

    return ParallelModel(built, choose)
