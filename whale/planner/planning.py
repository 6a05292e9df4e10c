"""The planner's three services: find a plan, price a strategy, and price a stored plan again."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from whale.costmodel.simulate import Simulation
from whale.errors import InputError, NoFitError
from whale.inputs.strategy import LayerPin, Strategy
from whale.inputs.units import format_size
from whale.ir import plan as documents
from whale.ir.binding import bind
from whale.ir.plan import Alternative, Plan
from whale.ir.structure import Structure
from whale.planner.annotated import with_layer_pins
from whale.planner.report import Request, alternative, make_plan
from whale.planner.search import Search


class Planner:
    def __init__(
        self, request: Request, batch_size: int, progress: Callable[[str], None], pins: tuple[LayerPin, ...] = ()
    ) -> None:
        self._request, self._started = request, time.monotonic()
        graph = with_layer_pins(request.profile.at(batch_size), pins)
        self._structure = Structure(graph.with_local_statistics() if request.local_batch_norm else graph)
        self._search = Search(self._structure, request.cluster, progress)

    def find(self, pins: Strategy, time_limit_s: float | None) -> Plan:
        deadline = self._started + (float("inf") if time_limit_s is None else time_limit_s)
        best, *others = self._search.best(pins, deadline=deadline)
        notes = ["The time limit ended the search early."] * (time.monotonic() > deadline)
        baselines = self._baselines(tuned=best.estimate.fits)
        is_free = pins == Strategy() and self._search.annotated is None
        notes += self._overruled(pins)
        # A baseline is a plan too, so the answer is never worse than one.
        contenders = [s for s in baselines.values() if s.estimate.fits and is_free and s not in (best, *others)]
        if best.estimate.fits:
            best, *others = sorted([best, *others, *contenders], key=lambda s: s.estimate.step_time_s)
        if self._search.micro_batch_obstacle and not pins.micro_batch_size:
            notes.append(f"Micro-batches are ruled out: {self._search.micro_batch_obstacle.cause}.")
        size = self._request.cluster.size
        if (used := best.program.assignment.devices_used) < size and is_free and best.estimate.fits:
            notes.append(
                f"It uses {used} of {size} devices: with more, the time spent on communication and on "
                "starting kernels is predicted to exceed the compute that they save."
            )
        plan = self._finish(best, notes, baselines)
        require_fit(plan, searched=True)
        return replace(plan, runners_up=tuple(alternative(f"runner-up {n}", s) for n, s in enumerate(others[:3], 1)))

    def price(self, strategy: Strategy) -> Plan:
        return self._finish(self._search.priced(strategy), self._overruled(strategy), self._baselines(tuned=False))

    def _overruled(self, strategy: Strategy) -> list[str]:
        overruled = self._search.annotated is not None and strategy.has_degrees
        return ["The strategy's dp, tp and pp take the place of the model's annotations."] * overruled

    def price_again(self, plan: Plan) -> Plan:
        profile, cluster = self._request.profile, self._request.cluster
        if plan.model.fingerprint != profile.fingerprint:
            raise InputError(
                f"The plan is for {plan.model.name} ({plan.model.parameters:,} parameters), and {profile.name} "
                f"({profile.parameters:,}) has other weights. Plan again for this model."
            )
        now = {"batch size": self._structure.graph.batch_size, "length": profile.seq_len, "cluster": cluster.name}
        then = {"batch size": plan.batch_size, "length": plan.seq_len, "cluster": plan.cluster.name}
        notes = [
            f"The plan was made for {what} {then[what]}, and is priced again for {now[what]}."
            for what in now
            if now[what] != then[what] and then[what] and now[what]
        ]
        simulation = self._search.simulate(bind(replace(plan, cluster=cluster), self._structure))
        return self._finish(simulation, notes, self._baselines(tuned=False))

    def _baselines(self, tuned: bool) -> dict[str, Simulation]:
        """One device, and data parallelism. If `tuned`, they may accumulate and recompute in order to fit."""
        batch_size = self._structure.graph.batch_size
        found = {}
        for name, dp in (("one device", 1), ("data parallel", min(self._request.cluster.size, batch_size))):
            pins = Strategy(dp=dp, tp=1, pp=1)
            fitted = self._search.best(pins, count=1, closest=False) if tuned else []
            found[name] = fitted[0] if fitted else self._search.priced(pins)
        return found

    def _finish(self, simulation: Simulation, notes: Sequence[str], baselines: dict[str, Simulation]) -> Plan:
        gap = max(0.0, 1 - self._search.bound_s / simulation.estimate.step_time_s)
        search = documents.Search(time.monotonic() - self._started, gap, self._search.candidates.count)
        listed: tuple[Alternative, ...] = tuple(alternative(name, found) for name, found in baselines.items())
        return replace(make_plan(self._request, simulation, search, notes), baselines=listed)


def require_fit(plan: Plan, searched: bool) -> None:
    if plan.estimate.fits:
        return
    memories = [stage.estimate.memory for stage in plan.stages if stage.estimate]
    worst = max(memories, key=lambda held: held.peak_bytes - held.capacity_bytes)
    shortfall = worst.peak_bytes - worst.capacity_bytes
    fixed = worst.weight_bytes + worst.gradient_bytes + worst.optimizer_bytes
    if not searched:
        way_out = "Let `whale plan` search, or add tp, pp, a micro_batch_size or recompute=full"
    elif fixed > worst.capacity_bytes:
        way_out = "Add devices or take larger ones, remove pins from --strategy, or freeze some weights"
    else:
        way_out = "Add devices, shorten the inputs, use mixed precision or a smaller batch, or remove pins"
    subject = f"No plan for {plan.model.name} fits on {plan.cluster.name}. The closest" if searched else "This plan"
    raise NoFitError(
        f"{subject}, {plan.strategy}, is {format_size(shortfall)} short: a device of "
        f"{format_size(worst.capacity_bytes)} needs {format_size(worst.peak_bytes)}, of which weights, gradients and "
        f"optimizer state take {format_size(fixed)} and activations {format_size(worst.activation_bytes)}. {way_out}.",
        shortfall,
    )
