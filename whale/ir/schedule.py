"""The order in which each stage works. The validator, the simulator and the executor all read this one list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from whale.errors import InputError

ScheduleName = Literal["1f1b", "gpipe"]


class Action(NamedTuple):
    kind: Literal["forward", "backward"]
    micro_batch: int


@dataclass(frozen=True)
class Schedule:
    """A list of actions for each stage. Gradients are reduced and applied when every list has ended."""

    actions: tuple[tuple[Action, ...], ...]
    sources: tuple[tuple[int, ...], ...]  # for each stage, the stages whose activations it receives

    def waits_for(self, stage: int, action: Action) -> list[tuple[int, Action]]:
        """Return the actions that must end before this one starts."""
        if action.kind == "forward":
            return [(source, action) for source in self.sources[stage]]
        later = [(other, action) for other, sources in enumerate(self.sources) if stage in sources]
        return [(stage, Action("forward", action.micro_batch)), *later]

    def in_flight(self, stage: int) -> int:
        """The most micro-batches whose activations the stage holds at once."""
        held = most = 0
        for action in self.actions[stage]:
            held += 1 if action.kind == "forward" else -1
            most = max(most, held)
        return most

    def walk(self) -> Iterator[tuple[int, Action]]:
        """Yield every action after those that it waits for, and refuse a schedule that would deadlock."""
        done: set[tuple[int, Action]] = set()
        positions = [0] * len(self.actions)
        while waiting := [stage for stage, at in enumerate(positions) if at < len(self.actions[stage])]:
            before = len(done)
            for stage in waiting:
                while positions[stage] < len(self.actions[stage]):
                    action = self.actions[stage][positions[stage]]
                    if not done.issuperset(self.waits_for(stage, action)):
                        break
                    done.add((stage, action))
                    positions[stage] += 1
                    yield stage, action
            if len(done) == before:
                kind, micro_batch = self.actions[waiting[0]][positions[waiting[0]]]
                raise InputError(
                    f"The schedule would deadlock: stage {waiting[0]} waits forever to run the {kind} pass of "
                    f"micro-batch {micro_batch}. Use schedule=1f1b or schedule=gpipe."
                )

    def check(self) -> None:
        for _ in self.walk():
            pass


def warm_up(name: ScheduleName, stage: int, stages: int, micro_batches: int) -> int:
    """How many forward passes a stage runs before its first backward pass."""
    return micro_batches if name == "gpipe" else min(micro_batches, stages - stage)


def make_schedule(name: ScheduleName, sources: Sequence[Sequence[int]], micro_batches: int) -> Schedule:
    lists = []
    for stage in range(len(sources)):
        ahead = warm_up(name, stage, len(sources), micro_batches)
        actions = [Action("forward", index) for index in range(ahead)]
        for index in range(micro_batches):
            actions.append(Action("backward", index))
            if index + ahead < micro_batches:
                actions.append(Action("forward", index + ahead))
        lists.append(tuple(actions))
    return Schedule(tuple(lists), tuple(map(tuple, sources)))
