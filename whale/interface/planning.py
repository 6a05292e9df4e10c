"""Profile a model, and find, price, compare and launch its plans."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from whale.costmodel.runtimes import RuntimeSpec
from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.planner.report.comparison import Comparison
from whale.service.launch.calibration import Calibration, calibrate_from_logs
from whale.service.launch.job import Places
from whale.service.launch.recipes import Recipe, recipe_of
from whale.service.plans import compare_plans, estimate_plan, find_plan
from whale.service.profiles import profile_of
from whale.service.requests import ClusterSpec, ModelRequest, PlanRequest, PlanSpec, StrategySpec


def profile(
    model: Any,
    *,
    data: Any = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    attention: str | None = None,
    measure: bool = False,
) -> Profile:
    """Capture a model's ops with their FLOPs, bytes and shapes, and store them. No weight is allocated.

    With `measure`, each distinct op is timed on this machine's device, for later estimates.
    """
    return profile_of(ModelRequest(**locals())).profile


def plan(
    model: Any,
    cluster: ClusterSpec = "local",
    *,
    data: Any = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    attention: str | None = None,
    runtime: RuntimeSpec | None = None,
    strategy: StrategySpec | None = None,
    local_batch_norm: bool = False,
    time_limit: float | None = None,
    memory_margin: str | float | None = None,
    minimize: str | None = None,
    steps: int | None = None,
    tokens: str | float | None = None,
    mtbf: str | float | None = None,
    checkpoint_time: str | float | None = None,
    restart_time: str | float | None = None,
    budget: float | None = None,
    deadline: str | float | None = None,
    frontier: bool = False,
) -> Plan:
    """Find the fastest plan that fits, or with `minimize="cost"` the cheapest. The keys of `strategy` are pins.

    With `steps` or `tokens` it has `totals`, which count failures if one device's `mtbf` and a `checkpoint_time` are
    given. `budget` and `deadline` limit those totals. Raises `NoFitError` when no plan fits or meets them.
    """
    return find_plan(PlanRequest.for_search(**locals()))


def estimate(
    model: Any,
    cluster: ClusterSpec | None = None,
    *,
    data: Any = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    precision: str | None = None,
    lora: int | None = None,
    attention: str | None = None,
    runtime: RuntimeSpec | None = None,
    strategy: StrategySpec | None = None,
    plan: PlanSpec | None = None,
    local_batch_norm: bool = False,
    steps: int | None = None,
    tokens: str | float | None = None,
    mtbf: str | float | None = None,
    checkpoint_time: str | float | None = None,
    restart_time: str | float | None = None,
) -> Plan:
    """Price a strategy, whose missing keys are off, or a plan. One that does not fit has `estimate.fits` false."""
    return estimate_plan(PlanRequest.for_estimate(**locals()))


def compare(*plans: PlanSpec) -> Comparison:
    """Rank plans, and say why each loses to the best. A file may have been edited, so it is priced again."""
    if len(plans) == 1 and isinstance(plans[0], list | tuple):
        return compare(*plans[0])
    return compare_plans(plans)


def recipe(
    plan: PlanSpec,
    *,
    model: str | None = None,
    data: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Recipe:
    """The command that starts a plan on its stack. Raises `InputError` for what the stack cannot express."""
    given = {key: str(value) for key, value in locals().items() if key != "plan" and value is not None}
    return recipe_of(plan, Places(**given))


def calibrate(log: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], cluster: ClusterSpec) -> Calibration:
    """Fit a runtime to logs of Megatron-LM or torchtitan. `plan` and `estimate` take the result's `runtime`."""
    return calibrate_from_logs([log] if isinstance(log, str | os.PathLike) else log, cluster)
