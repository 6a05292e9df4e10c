"""A stage's time and memory, for every range of units that it could take."""

from __future__ import annotations

from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

from whale.costmodel import memory
from whale.costmodel.stage import Amount, Temporaries, exposed_reduction_s, spare_bytes, temporaries
from whale.planner.pipeline.candidate import Pipeline
from whale.planner.tables.pricing import VariablePrice
from whale.planner.tables.ranges import Ranges
from whale.planner.tables.seats import Seat


class StageTimes(NamedTuple):
    forward_s: Amount
    backward_s: Amount
    last_forward_s: Amount  # of the last micro-batch, which may be shorter
    last_backward_s: Amount
    reduce_s: Amount  # what the backward pass does not hide
    update_s: Amount

    def busy_s(self, micro_batches: int) -> Amount:
        """All its passes in a step."""
        return (micro_batches - 1) * (self.forward_s + self.backward_s) + self.last_forward_s + self.last_backward_s


class StageMemory(NamedTuple):
    static_bytes: Amount  # weights, gradients and optimizer state
    kept_bytes: Amount  # for each micro-batch in flight
    passing_bytes: Amount  # made again for one backward pass
    in_pass_bytes: Amount  # these two are its `Temporaries`, with the spare bytes
    after_passes_bytes: Amount

    def excess_bytes(self, room_bytes: float, in_flight_bytes: Amount) -> Amount:
        """How far over its capacity a device is, if its micro-batches in flight keep so much."""
        needed = Temporaries(self.in_pass_bytes, self.after_passes_bytes)
        return self.static_bytes + needed.peak_bytes(in_flight_bytes + self.passing_bytes) - room_bytes


class StageCosts:
    """One stage of a pipeline. Each figure is an array over some ranges of units."""

    def __init__(self, pipeline: Pipeline, stage: int, ranges: Ranges) -> None:
        self._pipeline, self._stage, self._ranges = pipeline, stage, ranges
        self._seats = pipeline.seats.by_mesh[stage % pipeline.meshes]

    @cached_property
    def times(self) -> StageTimes:
        """The devices of a mesh work in step, so each part takes as long as on the slowest."""
        by_seat = [self._times(seat) for seat in self._seats]
        times = StageTimes(*(reduce(np.maximum, parts) for parts in zip(*by_seat, strict=True)))
        if self._stage or len(by_seat) == 1:
            return times
        ends = (found.last_backward_s + found.reduce_s for found in by_seat)  # a fast device reduces while it waits
        return times._replace(reduce_s=reduce(np.maximum, ends) - times.last_backward_s)

    @cached_property
    def busy_s(self) -> np.ndarray:
        return self.times.busy_s(self._pipeline.micro_batches)

    @cached_property
    def memory(self) -> dict[Seat, StageMemory]:
        return {seat: self._memory(seat) for seat in self._seats}

    def put_off_s(self, last: bool) -> np.ndarray:
        """The part of a backward pass that makes the weights' gradients, on the first seat."""
        seat = self._seats[0]
        return self._ranges.sum(self._pipeline.table(seat, last).put_off_s) + self._tied_weights(seat).pass_s

    def excess_bytes(self, in_flight: int) -> np.ndarray:
        room_bytes = self._pipeline.room_bytes
        by_seat = (
            held.excess_bytes(room_bytes(seat), in_flight * held.kept_bytes) for seat, held in self.memory.items()
        )
        return reduce(np.maximum, by_seat)

    def _times(self, seat: Seat) -> StageTimes:
        ranges, tied = self._ranges, self._tied_weights(seat)
        table, last = self._pipeline.table(seat), self._pipeline.table(seat, last=True)
        passes = self._passes(seat, False, tied.pass_s)
        last_forward_s, last_backward_s = passes if last is table else self._passes(seat, True, tied.pass_s)
        reduce_s = ranges.sum(table.reduce_s) + tied.reduce_s
        if self._stage:
            reduce_s = reduce_s + seat.site.call_s
        else:
            compute_s = last_backward_s - ranges.sum(last.backward_bridges_s)
            reduce_s = exposed_reduction_s(seat.site, reduce_s, ranges.sum(table.reduced_bytes), compute_s)
        return StageTimes(
            *passes, last_forward_s, last_backward_s, reduce_s, ranges.sum(table.update_s) + tied.update_s
        )

    def _passes(self, seat: Seat, last: bool, tied_s: float) -> tuple[np.ndarray, np.ndarray]:
        pipeline, ranges, call_s = self._pipeline, self._ranges, seat.site.call_s
        table, recomputed = pipeline.table(seat, last), pipeline.recomputed(seat, last)
        forward_s, backward_s = ranges.sum(table.forward_s) + call_s, ranges.sum(table.backward_s) + (call_s + tied_s)
        if blocks := pipeline.candidate.savers.recompute_blocks:
            backward_s = backward_s + ranges.sum_of_first(recomputed.backward_s - table.backward_s, blocks)
        if pipeline.stages > 1:
            backward_s = backward_s - table.unreplayed_s[ranges.cuts.positions][ranges.last]
        if self._stage == 0:
            return forward_s, backward_s
        is_ahead = pipeline.receives_ahead(self._stage, table.seat)
        crossing = partial(ranges.crossing, further=pipeline.seats.from_further[self._stage % pipeline.meshes])

        def with_transfers(own_s: np.ndarray, sent_s: np.ndarray, saved_s: np.ndarray) -> np.ndarray:
            if not is_ahead:
                return own_s + crossing(sent_s, -saved_s)
            nothing = np.zeros_like(sent_s)
            return np.maximum(own_s + crossing(nothing, -saved_s), crossing(sent_s, nothing))

        sent, saved = pipeline.transfers_s(self._stage, table, ranges.cuts), recomputed.bridges_s(ranges.cuts)
        forward_s, backward_s = map(with_transfers, (forward_s, backward_s), sent, saved)
        return forward_s, backward_s

    def _memory(self, seat: Seat) -> StageMemory:
        pipeline, ranges, table = self._pipeline, self._ranges, self._pipeline.table(seat)
        working_bytes = ranges.most(table.working_bytes)
        needed = temporaries(
            seat.site,
            working_bytes=working_bytes,
            gradient_bytes=ranges.sum(table.gradient_bytes),
            dense_bytes=ranges.sum(table.dense_bytes),
            largest_dense_bytes=ranges.most(table.largest_dense_bytes),
            updated_bytes=ranges.most(table.updated_bytes),
            reduces=seat.mesh.dp * seat.mesh.cp > 1 and table.savers.zero < 2,
            is_one_function=pipeline.stages == pipeline.micro_batches == 1,
        )
        spare = spare_bytes(seat.site, working_bytes) / seat.site.waste * (1 - pipeline.candidate.margin)
        most = (
            ranges.most
            if memory.remakes_by_unit(pipeline.cache.structure.graph, table.savers)
            else ranges.most_by_segment
        )
        return StageMemory(
            static_bytes=ranges.sum(table.static_bytes) + self._tied_weights(seat).static_bytes,
            kept_bytes=pipeline.kept_bytes(seat, ranges),
            passing_bytes=most(table.passing_bytes),
            in_pass_bytes=needed.in_pass_bytes + spare,
            after_passes_bytes=needed.after_passes_bytes + spare,
        )

    def _tied_weights(self, seat: Seat) -> VariablePrice:
        """The cost of the weights that the stage uses, and an earlier one owns."""
        total = VariablePrice()
        for users, variables in self._pipeline.cache.folding.shared.items() if self._stage else ():
            cost = self._pipeline.second_holder(self._stage, seat, users[-1], variables)
            if not self._ranges.cuts.is_in_first_stage(users[0]):
                cost = cost._replace(update_s=0.0)  # the owner may be nearer than the first stage
            holds = self._ranges.holds_without_owning(users)
            total = VariablePrice(
                *(before + np.where(holds, more, 0) for before, more in zip(total, cost, strict=True))
            )
        return total


def stage_costs(pipeline: Pipeline, ranges: Ranges) -> list[StageCosts]:
    """By stage. Stages with the same seats and links share one."""
    seats, has_tied_weights = pipeline.seats, bool(pipeline.cache.folding.shared)
    known: dict[object, StageCosts] = {}
    found = [StageCosts(pipeline, 0, ranges)]
    for stage in range(1, pipeline.stages):
        mesh = stage % pipeline.meshes
        links = seats.from_previous[mesh], seats.from_further[mesh], has_tied_weights and seats.from_first[mesh]
        if links not in known:
            known[links] = StageCosts(pipeline, stage, ranges)
        found.append(known[links])
    return found
