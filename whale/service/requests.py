"""What a user asks for: a model's profile, or a plan for it. `training/request.py` adds a run under that plan.

Each record extends the one before it. A field has the same name as its Python keyword, its flag and its REST field, so
the interfaces pass their arguments on by name, and nothing between them and an option's user has to list it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Self, get_args

from whale.costmodel.runtimes import RuntimeSpec, load_runtime, runtime_of_plan
from whale.errors import InputError
from whale.inputs.aims import AMOUNT_OPTIONS, read_aim, read_amount, read_margin
from whale.inputs.clusters import load_cluster
from whale.inputs.files import read_json
from whale.inputs.models import Config, classify
from whale.inputs.strategy import read_strategy
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.graph import ProductFormat
from whale.ir.plan import Aim, Plan
from whale.ir.runtime import Runtime
from whale.ir.strategy import Strategy
from whale.store import queries

ClusterSpec = str | os.PathLike[str] | Mapping[str, object]
StrategySpec = str | Mapping[str, object]
PlanSpec = Plan | str | os.PathLike[str] | Mapping[str, object]

STORED_ID = re.compile(r"[0-9a-f]{16}")  # of a profile or a plan

# The fields that `to_dict` writes as records.
_RECORDS = {"cluster": Cluster, "runtime": Runtime, "strategy": Strategy, "plan": Plan, "aim": Aim}


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """A model, and how to capture it."""

    model: Any
    data: Any = None
    batch_size: int | None = None
    seq_len: int | None = None
    precision: str | None = None
    attention: str | None = None
    lora: int | None = None  # the rank of the adapters that a config trains in place of its weights
    measure: bool = False  # whether its ops are also timed on this machine

    def __post_init__(self) -> None:
        if self.attention not in (None, "standard", "flash"):
            raise InputError(f"Unknown attention {self.attention!r}. Use standard or flash.")
        check_counts(batch_size=self.batch_size, seq_len=self.seq_len, lora=self.lora)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not at their defaults, as JSON values. The model and the data must be text or content."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return {name: records.to_json(value) if is_dataclass(value) else value for name, value in given.items()}

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        values = dict(document)
        for name, kind in _RECORDS.items():
            if isinstance(values.get(name), dict):
                values[name] = records.from_json(kind, values[name], f"The stored request's {name}")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class PlanRequest(ModelRequest):
    """A model on a cluster. A search takes `strategy` as pins. An estimate or a run follows `strategy` or `plan`."""

    cluster: ClusterSpec | Cluster | None = None
    runtime: RuntimeSpec | Runtime | None = None
    strategy: StrategySpec | Strategy | None = None
    plan: PlanSpec | None = None
    local_batch_norm: bool = False
    aim: Aim | None = None
    time_limit: float | None = None  # of a search, in seconds
    memory_margin: str | float | None = None  # the part of each device that a search leaves free

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_limit is not None and not self.time_limit > 0:
            raise InputError(f"--time-limit must be more than 0 seconds, not {self.time_limit}.")
        if self.memory_margin is not None:
            read_margin(self.memory_margin)

    @classmethod
    def for_search(
        cls,
        *,
        cluster: ClusterSpec | Cluster,
        minimize: str | None,
        budget: float | None,
        deadline: str | float | None,
        frontier: bool,
        **others: Any,
    ) -> Self:
        """The interfaces give a search's aim as separate options."""
        amount = read_amount(*(others.pop(name, None) for name in AMOUNT_OPTIONS))
        return cls(aim=read_aim(amount, minimize, budget, deadline, frontier), cluster=load_cluster(cluster), **others)

    @classmethod
    def for_estimate(cls, **options: Any) -> Self:
        """An estimate's aim is only the amount of training, if one is given."""
        amount = read_amount(*(options.pop(name, None) for name in AMOUNT_OPTIONS))
        return cls(aim=None if amount == Aim() else amount, **options)

    @property
    def is_local(self) -> bool:
        """Whether each host is to use the devices that it finds on itself. Ask before `resolved` reads the cluster."""
        if not self.cluster:
            return self.plan is None
        return isinstance(self.cluster, str) and self.cluster.partition(":")[0].strip().lower() == "local"

    def resolved(self) -> Self:
        """This request with its plan, strategy, cluster and runtime read. A plan fills in what was left open."""
        request = self if self.plan is None else self._inheriting(self.plan)
        strategy, runtime = request.strategy, request.runtime
        if not isinstance(strategy, Strategy | None):
            strategy = read_strategy(strategy)
        cluster = load_cluster(request.cluster or "local")
        if not isinstance(runtime, Runtime | None):
            runtime = load_runtime(runtime)
        if runtime is not None:
            cluster = replace(cluster, runtime=runtime)
        return replace(request, strategy=strategy, cluster=cluster, runtime=runtime)

    def _inheriting(self, given: PlanSpec) -> Self:
        if self.strategy is not None:
            raise InputError("A plan already holds a strategy. Pass only one of --strategy and --plan.")
        plan = read_plan(given)
        inherited: dict[str, Any] = {"runtime": runtime_of_plan(plan), "attention": plan.attention}
        if self.data is None:  # data has its own shape
            inherited |= {"batch_size": plan.batch_size, "seq_len": plan.seq_len}
        # Only a config takes a precision. A profile's content is slow to read, so it is not classified just for that.
        if not is_profile_content(self.model) and isinstance(classify(self.model, None), Config):
            inherited |= {"precision": plan.precision, "lora": plan.lora}
        elif plan.precision in get_args(ProductFormat):  # which any model in mixed_bfloat16 can be priced in
            inherited["precision"] = plan.precision
        return replace(
            self,
            **{name: value for name, value in inherited.items() if getattr(self, name) is None},
            plan=plan,
            cluster=self.cluster or plan.cluster,
            local_batch_norm=self.local_batch_norm or plan.local_batch_norm,
        )

    @property
    def devices(self) -> Cluster:
        """The cluster of a resolved request, with its runtime."""
        assert isinstance(self.cluster, Cluster), "the request is not resolved"
        return self.cluster

    @property
    def choice(self) -> Strategy | Plan | None:
        """The plan or the strategy of a resolved request."""
        choice = self.strategy if self.plan is None else self.plan
        assert isinstance(choice, Strategy | Plan | None), "the request is not resolved"
        return choice


def check_counts(**counts: object) -> None:
    """Refuse any value but None or a positive whole number. Each keyword names the flag that gave its value."""
    for name, value in counts.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**31:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} must be a whole number from 1 to {2**31 - 1:,}, not {value!r}.")


def is_profile_content(model: object) -> bool:
    return isinstance(model, Mapping) and "graph" in model


def read_plan(given: PlanSpec) -> Plan:
    """Read a plan from its content, its id in the store, or its file."""
    if isinstance(given, Plan):
        return given
    if isinstance(given, Mapping):
        return Plan.from_dict(dict(given))
    if STORED_ID.fullmatch(str(given)) and (found := queries.load_plan(str(given))):
        return found
    return Plan.from_dict(read_json(given, "plan"), f"The plan {given}")
