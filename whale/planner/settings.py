"""The lower part of the tree: from a setting to its cuts, and to stronger memory savers where memory holds it back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import get_args

import numpy as np

from whale.inputs.strategy import Strategy
from whale.ir.storage import Offload, Recompute, Zero
from whale.planner import balance, bounds
from whale.planner.annotated import Annotated
from whale.planner.bench import Bench
from whale.planner.branch import Branch
from whale.planner.cuts import Cuts, candidate_cuts, cuts_for_layers
from whale.planner.folding import BATCH_LABEL
from whale.planner.loads import Pipeline, Setting
from whale.planner.replay import Replay
from whale.planner.stages import Cutter, Cutting, Path, even_path

# The stage DP first looks only at cuts that stay within these multiples of a perfect balance.
SLACKS = (1.15, 1.6, np.inf)
_LADDERS = {"zero": get_args(Zero), "offload": get_args(Offload), "recompute": get_args(Recompute)}
_MOST_SHIFTS = 4  # of shares, towards devices with room


class Settings:
    def __init__(self, bench: Bench, pins: Strategy, annotated: Annotated | None, offloads: bool, balances: bool) -> None:
        self._bench, self._pins, self.offloads, self._balances = bench, pins, offloads, balances
        self._fixed = annotated.cuts if annotated else cuts_for_layers(bench.structure, pins.layers) if pins.layers else None
        self.are_chained = self._fixed is None  # each stage is known to wait for the one before
        self.count = 0
        self._seen: set[Setting] = set()
        self.cuts = cache(self._cuts)

    def _cuts(self, stages: int) -> Cuts:
        structure = self._bench.structure
        if self._fixed is not None:
            return self._bench.cuts(*self._fixed.tolist())
        return self._bench.cuts(*(candidate_cuts(structure, stages).tolist() if stages > 1 else (0, len(structure.units))))

    def most_crossing(self, stages: int) -> int:
        return self.cuts(stages).most_crossing * (self._pins.interleave or 1)

    @staticmethod
    def has_replicas(setting: Setting) -> bool:
        return any(mesh.shape[0] > 1 or (mesh.shape[1] > 1 and BATCH_LABEL in setting.labels) for mesh in setting.meshes)

    def branches(self, settings: Sequence[Setting]) -> Iterator[Branch]:
        for setting in settings:
            if setting not in self._seen:
                self._seen.add(setting)
                self.count += 1
                yield self._bounded(Pipeline(self._bench, setting))

    def _bounded(self, pipeline: Pipeline) -> Branch:
        self._bench.spend(150)
        if pipeline.stages == 1 or self._fixed is not None:
            return self._along(pipeline, self.path_by_rule(pipeline))
        bound_s = self.balanced_s(pipeline)
        return Branch(bound_s, partial(self._within_memory, pipeline, bound_s))

    def balanced_s(self, pipeline: Pipeline) -> float:
        setting = pipeline.setting
        pass_s, update_s = bounds.even_s(pipeline, self.cuts(pipeline.stages))
        is_alike = len({(seats[0].engine, seats[0].mesh.shape, seats[0].mesh.shares) for seats in set(pipeline.seats)}) == 1
        if setting.interleave == 1 and pipeline.last_rows == setting.rows and is_alike:
            pass_s *= bounds.bubble_factor(pipeline.stages, 1, pipeline.count)
        return pass_s + update_s

    def _within_memory(self, pipeline: Pipeline, bound_s: float, _: float) -> Iterator[Branch]:
        self._bench.spend(20 * len(pipeline.seats))
        if bounds.fullness(pipeline, activations=False) > 1:
            yield from self._relieved(pipeline.setting, activations=False)
        elif bounds.fullness(pipeline, activations=True) > 1:
            yield from self._relieved(pipeline.setting)
        elif pipeline.setting.interleave == 1:
            yield from self._cut(pipeline, bound_s, 0)
        elif path := self.path_by_rule(pipeline):
            yield self._along(pipeline, path)

    def _relieved(self, setting: Setting, activations: bool = True) -> Iterator[Branch]:
        """Each saver that is not pinned, one level up. Recomputation is of no use while the weights do not fit."""
        useful = {"zero": self.has_replicas(setting), "offload": self.offloads, "recompute": activations}
        for name, levels in _LADDERS.items():
            stronger = dict(pairwise(levels)).get(getattr(setting.savers, name))
            if stronger and useful[name] and getattr(self._pins, name) is None:
                yield from self.branches([replace(setting, savers=replace(setting.savers, **{name: stronger}))])

    def path_by_rule(self, pipeline: Pipeline) -> Path:
        """The cuts that are given, or else the most even, which interleaved stages take."""
        setting, cuts = pipeline.setting, self.cuts(pipeline.stages)
        if cuts.count - 1 == pipeline.stages:
            return tuple(range(cuts.count))
        seats = tuple((seats[0].engine, seats[0].inner, seats[0].samples(setting.rows)) for seats in pipeline.seats)
        key = (seats, setting.labels, setting.savers.sequence_parallel, pipeline.count > 1, pipeline.stages, cuts)
        if key not in self._bench.paths:
            self._bench.paths[key] = even_path(pipeline, cuts)
            self._bench.spend(60 * pipeline.stages)
        return self._bench.paths[key]

    def replay(self, pipeline: Pipeline, path: Path) -> Replay:
        cuts = self.cuts(pipeline.stages)
        band = cuts.band(min(-(-max(b - a for a, b in pairwise(path)) // 4) * 4, cuts.count - 1))
        self._bench.spend(400 + 15 * pipeline.stages)
        return Replay(pipeline, band, pipeline.loads(band), path)

    def _along(self, pipeline: Pipeline, path: Path) -> Branch:
        replay = self.replay(pipeline, path)
        return Branch(replay.busiest_s(), partial(self._fitted, pipeline, replay))

    def _fitted(self, pipeline: Pipeline, replay: Replay, _: float) -> Iterator[Branch]:
        def relieved(excess_bytes: float, activations: bool = True) -> Iterator[Branch]:
            yield from self._relieved(pipeline.setting, activations)
            yield from self._shifted(pipeline, replay, excess_bytes)

        self._bench.spend(300 + 30 * pipeline.stages)
        if len(pipeline.seats[0]) == 1 and bounds.fullness(pipeline, activations=False) > 1:
            return self._relieved(pipeline.setting, activations=False)
        if (excess_bytes := replay.excess_bytes()) > 0:
            return relieved(excess_bytes)
        return iter([Branch(self._step_s(replay), relieved, pipeline.assignment(replay.starts))])

    def _step_s(self, replay: Replay) -> float:
        self._bench.spend(replay.actions)
        return replay.step_s()

    def _shifted(self, pipeline: Pipeline, replay: Replay, excess_bytes: float) -> Iterator[Branch]:
        setting = pipeline.setting
        if self._balances and pipeline.stages == 1 and len(pipeline.seats[0]) > 1 and setting.shifts < _MOST_SHIFTS:
            unseen_bytes = excess_bytes - replay.excess_bytes()
            if mesh := balance.within_memory(pipeline, replay.first_memory(), unseen_bytes):
                yield from self.branches([replace(setting, meshes=(mesh,), shifts=setting.shifts + 1)])

    def _cut(self, pipeline: Pipeline, balanced_s: float, attempt: int, _: float = 0.0) -> Iterator[Branch]:
        limit_s = balanced_s * SLACKS[attempt]
        cutter = Cutter(pipeline, self.cuts(pipeline.stages), limit_s)
        if cutter.is_memory_bound:
            yield from self._relieved(pipeline.setting)
        found = self._run(cutter)
        if found.path:
            yield from self._around(pipeline, cutter, found)
        if limit_s < np.inf:
            yield Branch(limit_s, partial(self._cut, pipeline, balanced_s, attempt + 1), is_extra=bool(found.path))

    def _run(self, cutter: Cutter, *arguments: object) -> Cutting:
        self._bench.spend(500 + len(cutter.loads) * (150 + cutter.band.last.size / 15))
        return cutter.cut(*arguments)  # type: ignore[arg-type]

    def _around(self, pipeline: Pipeline, cutter: Cutter, found: Cutting) -> Iterator[Branch]:
        yield Branch(found.bound_s, partial(self._leaf, pipeline, cutter, found.path, 0.0))
        if any(low < high for low, high in found.windows):
            yield Branch(found.bound_s, partial(self._halved, pipeline, cutter, found), is_extra=True)

    def _leaf(self, pipeline: Pipeline, cutter: Cutter, path: Path, spare_bytes: float, _: float) -> Iterator[Branch]:
        replay = Replay(pipeline, cutter.band, cutter.loads, path)

        def relieved(excess_bytes: float) -> Iterator[Branch]:
            """The tables miss a little memory, so cut again with that much to spare."""
            yield from self._relieved(pipeline.setting)
            more_bytes = excess_bytes - replay.excess_bytes()
            if more_bytes > spare_bytes and (again := self._run(cutter.sparing(more_bytes))).path:
                yield Branch(again.bound_s, partial(self._leaf, pipeline, cutter, again.path, more_bytes))

        yield Branch(self._step_s(replay), relieved, pipeline.assignment(replay.starts))

    def _halved(self, pipeline: Pipeline, cutter: Cutter, found: Cutting, limit_s: float) -> Iterator[Branch]:
        """Branch on the middle one of the stages whose start is still open."""
        open_stages = [stage for stage, (low, high) in enumerate(found.windows) if low < high]
        stage = open_stages[len(open_stages) // 2]
        (low, high), at = found.windows[stage], found.path[stage]
        for window in ((low, at - 1), (at, at), (at + 1, high)):
            if window[0] <= window[1]:
                half = self._run(cutter, (*found.windows[:stage], window, *found.windows[stage + 1 :]), limit_s)
                yield from self._around(pipeline, cutter, half) if half.path else ()
