"""Choose the plan that a model trains under, and give every host the same one."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any

from whale.errors import InputError
from whale.inputs.models import Buildable
from whale.ir import records
from whale.ir.plan import Plan
from whale.planner.planning import require_fit
from whale.service import plans
from whale.service.profiles import Profiled, capture
from whale.service.requests import PlanRequest
from whale.service.training import hosts, out_of_memory

if TYPE_CHECKING:
    from whale.executor.network import Network
    from whale.profiler.trace import Mode


@dataclass(frozen=True)
class Chooser:
    """Called with the shapes of a batch, it returns the plan for them."""

    network: Network
    request: PlanRequest  # resolved
    source: Buildable
    model: Any  # the Keras model that was built from `source`

    def __call__(self, spec: Any, mode: Mode = "train", chosen: Plan | None = None) -> Plan:
        """A plan to evaluate or predict has no room for gradients, unless it is one that the user gave.

        A plan that has been `chosen` is only priced for these shapes, without the other hosts.
        """
        from whale.executor import failures
        from whale.profiler import keras_internals, overrides
        from whale.profiler.batches import labelled
        from whale.profiler.models import describe

        is_training = mode == "train"
        if is_training:
            overrides.refuse_untrainable(self.model, describe(self.source))
        elif isinstance(self.request.choice, Plan) and keras_internals.trains_as_usual(self.model):
            spec, mode = labelled(self.model, spec[:1]) if mode == "predict" else spec, "train"
        shaped_by_spec = replace(self.request, batch_size=None, seq_len=None)
        profiled = capture(shaped_by_spec, self.source, spec, self.model, mode)
        if chosen:
            return plans.stored(plans.price(replace(self.request, strategy=None, plan=chosen), profiled))
        if self.network.size == 1:
            plan = self._choose_for_any(profiled, is_training)
        else:
            self._agree_on_model(profiled)
            # Only one host plans: a search that meets its time limit could end differently on another.
            text = json.dumps(self._choose_for_any(profiled, is_training).to_dict()) if self.network.rank == 0 else ""
            plan = Plan.from_dict(json.loads(self.network.from_first("plan", text.encode())))
        options = replace(self.request, model=None, data=None)  # the advisor outlives the run, and must not keep them
        failures.advise_with(partial(out_of_memory.advice, options, plan, self.network.rank))
        return plan

    def _agree_on_model(self, profiled: Profiled) -> None:
        from whale.profiler.optimizer import optimizers_of

        versions = {f"version of {name}": metadata.version(name) for name in ("whale-planner", "tensorflow", "keras")}
        optimizer = [_settings(found) for found in optimizers_of(self.model)]
        hosts.agree(self.network, versions | {"model": records.to_json(profiled.profile.graph), "optimizer": optimizer})

    def _choose_for_any(self, profiled: Profiled, is_training: bool) -> Plan:
        """A batch to evaluate or predict may be too small to share out, and then runs under a larger batch's plan."""
        try:
            return self._choose(profiled)
        except InputError:
            if is_training:
                raise
        choice = self.request.choice
        if isinstance(choice, Plan):
            return self._choose(replace(profiled, batch_size=choice.batch_size))
        rows = self.request.devices.size * ((choice and choice.micro_batch_size) or 1)
        return self._choose(replace(profiled, batch_size=max(rows, profiled.batch_size or 1)))

    def _choose(self, profiled: Profiled) -> Plan:
        if self.request.choice is None:
            return plans.stored(plans.search(self.request, profiled))
        plan = plans.stored(plans.price(self.request, profiled))
        require_fit(plan, searched=False)
        return plan


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    """Without Keras's automatic names, which depend on what a host has built before."""
    from whale.profiler.keras_internals import inner_optimizers

    own = {key: value for key, value in optimizer.get_config().items() if not isinstance(value, dict)}
    inner = [found.get_config() | {"name": type(found).__name__} for found in inner_optimizers(optimizer)]
    return [own | {"name": type(optimizer).__name__}, *inner]
