"""The order in which each mesh works. The validator, the simulator and the executor all read this one list."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from whale.errors import InputError

ScheduleName = Literal["1f1b", "gpipe", "eager_1f1b", "zero_bubble", "eager_zero_bubble"]
DEFAULT_SCHEDULE: ScheduleName = "1f1b"


class Action(NamedTuple):
    # Where a stage has "weights" actions, those make the weights' gradients, and "backward" only its inputs'.
    kind: Literal["forward", "backward", "weights", "reduce"]
    stage: int
    micro_batch: int


class Transfer(NamedTuple):
    """What one stage's pass sends to the same pass of another: activations, or their gradients."""

    source: Action
    target: Action


_LENGTHS = {"forward": 1, "backward": 2, "weights": 1, "reduce": 1}  # in proportion, for stages that are balanced


@dataclass(frozen=True)
class Schedule:
    """A list of actions for each mesh. The optimizer runs when every list has ended.

    Under interleaving the stages go round the meshes several times. A stage reduces its gradients after its last
    backward pass, so that no earlier stage waits for that; the first stage does so during the pass.
    """

    actions: tuple[tuple[Action, ...], ...]
    sources: tuple[tuple[int, ...], ...]  # for each stage, the stages whose activations it receives

    @cached_property
    def _readers(self) -> list[list[int]]:
        stages = range(len(self.sources))
        return [[other for other in stages if stage in self.sources[other]] for stage in stages]

    @cached_property
    def deferring(self) -> frozenset[int]:
        """The stages that put off their weights' gradients."""
        return frozenset(action.stage for actions in self.actions for action in actions if action.kind == "weights")

    def waits_for(self, action: Action) -> list[Action]:
        """Return the actions that must end before this one starts."""
        kind, stage, micro_batch = action
        if kind == "forward":
            return [Action(kind, source, micro_batch) for source in self.sources[stage]]
        if kind in ("weights", "reduce"):
            return [Action("backward", stage, micro_batch)]
        later = (Action(kind, reader, micro_batch) for reader in self._readers[stage])
        return [Action("forward", stage, micro_batch), *later]

    def peak(self, mesh: int, kept: Sequence[int]) -> int:
        """The most that a mesh holds at once, if each stage keeps so much between a micro-batch's two passes."""
        signs = {"forward": 1, "backward": -1, "weights": -1, "reduce": 0}
        counted = (at for at in self.actions[mesh] if at.kind != "backward" or at.stage not in self.deferring)
        return max(accumulate(signs[action.kind] * kept[action.stage] for action in counted))

    def forward_only(self) -> Schedule:
        lists = (tuple(action for action in actions if action.kind == "forward") for actions in self.actions)
        return Schedule(tuple(lists), self.sources)

    def walk(self) -> Iterator[Action]:
        """Yield every action after those that it waits for, and refuse a schedule that would deadlock."""
        done: set[Action] = set()
        positions = [0] * len(self.actions)
        while waiting := [mesh for mesh, at in enumerate(positions) if at < len(self.actions[mesh])]:
            before = len(done)
            for mesh in waiting:
                while positions[mesh] < len(self.actions[mesh]):
                    action = self.actions[mesh][positions[mesh]]
                    if not done.issuperset(self.waits_for(action)):
                        break
                    done.add(action)
                    positions[mesh] += 1
                    yield action
            if len(done) == before:
                kind, stage, micro_batch = self.actions[waiting[0]][positions[waiting[0]]]
                raise InputError(
                    f"The schedule would deadlock: stage {stage} waits forever to run the {kind} pass of "
                    f"micro-batch {micro_batch}. Use schedule=1f1b or schedule=gpipe."
                )

    def in_one_order(self) -> list[Action | Transfer]:
        """All actions and the transfers between them, in one order that every mesh can follow.

        A send between GPUs blocks both ends, so each is put where the two meet if the stages are balanced: at the end
        of the pass that makes it. Of transfers that fall together, those of every other pair of meshes go first.
        """
        count, ends = len(self.actions), dict[Action, int]()
        free, keys = [0] * count, dict[Action | Transfer, tuple[int, int]]()
        for action in self.walk():
            mesh, awaited = action.stage % count, self.waits_for(action)
            start = max([free[mesh], *(ends[earlier] for earlier in awaited)])
            free[mesh] = ends[action] = start + (1 if action.stage in self.deferring else _LENGTHS[action.kind])
            keys[action] = start, 2
            for source in (earlier for earlier in awaited if earlier.stage != action.stage):
                keys[Transfer(source, action)] = ends[source], min(source.stage, action.stage) % 2
        return sorted(keys, key=keys.__getitem__)

    def check(self) -> None:
        for _ in self.walk():
            pass


def _rounds(micro_batches: int, meshes: int) -> list[range]:
    """Under interleaving, micro-batches go through a stage in rounds of at least one for each mesh."""
    count = max(1, micro_batches // meshes)
    return [range(a, b) for a, b in pairwise(micro_batches * number // count for number in range(count + 1))]


def _warm_up_1f1b(mesh: int, meshes: int, interleave: int, micro_batches: int) -> int:
    return meshes - mesh if interleave == 1 else _warm_up_eager(mesh, meshes, interleave, micro_batches)


def _warm_up_eager(mesh: int, meshes: int, interleave: int, micro_batches: int) -> int:
    longest_round = max(map(len, _rounds(micro_batches, meshes)))
    return 2 * (meshes - mesh) - 1 + (interleave - 1) * longest_round


@dataclass(frozen=True)
class ScheduleKind:
    """After its warm-up of forward passes, a mesh alternates between a backward pass and a forward one."""

    warm_up: Callable[[int, int, int, int], int]  # with the arguments of the function `warm_up`, after the name
    receives_ahead: bool = False  # it leaves a micro-batch the time to travel while the next stage computes another
    fills_waits: bool = True  # a stage has other passes to run while a micro-batch is in the later stages
    defers: int = 0  # the n-th mesh puts off its weights' gradients by n times so many passes, so others wait less


SCHEDULES: dict[ScheduleName, ScheduleKind] = {
    "1f1b": ScheduleKind(_warm_up_1f1b),
    "gpipe": ScheduleKind(lambda _, __, interleave, micro_batches: interleave * micro_batches, fills_waits=False),
    "eager_1f1b": ScheduleKind(_warm_up_eager, receives_ahead=True),  # Zhuang et al., 2022
    "zero_bubble": ScheduleKind(_warm_up_1f1b, defers=1),  # ZB-H1 of Qi et al., 2023
    "eager_zero_bubble": ScheduleKind(_warm_up_eager, receives_ahead=True, defers=2),  # their ZB-H2
}


def warm_up(name: ScheduleName, mesh: int, meshes: int, interleave: int, micro_batches: int) -> int:
    """How many forward passes a mesh runs before its first backward pass."""
    return min(interleave * micro_batches, SCHEDULES[name].warm_up(mesh, meshes, interleave, micro_batches))


Passes = list[tuple[int, int]]  # for each pass: which of the mesh's stages runs it, and on which micro-batch


@lru_cache(maxsize=256)
def pass_order(micro_batches: int, meshes: int, interleave: int) -> tuple[Passes, Passes]:
    """The order of any mesh's forward passes, and that of its backward ones."""
    rounds = _rounds(micro_batches, meshes)
    forward = [(turn, number) for found in rounds for turn in range(interleave) for number in found]
    return forward, [(interleave - 1 - turn, number) for turn, number in forward]


def make_schedule(name: ScheduleName, sources: Sequence[Sequence[int]], meshes: int, micro_batches: int) -> Schedule:
    lists = []
    for mesh in range(meshes):
        stages = range(mesh, len(sources), meshes)
        there, back = pass_order(micro_batches, meshes, len(stages))
        forward = [Action("forward", stages[turn], number) for turn, number in there]
        backward = [Action("backward", stages[turn], number) for turn, number in back]
        ahead = warm_up(name, mesh, meshes, len(stages), micro_batches)
        actions = forward[:ahead]
        put_off: deque[Action] = deque()
        for position, action in enumerate(backward):
            actions.append(action)
            if SCHEDULES[name].defers and action.stage:  # the first stage's inputs need no gradient
                put_off.append(action._replace(kind="weights"))
            if len(put_off) > SCHEDULES[name].defers * mesh:
                actions.append(put_off.popleft())
            actions += forward[position + ahead : position + ahead + 1]
        actions += put_off
        actions += [Action("reduce", stage, micro_batches - 1) for stage in stages if stage]
        lists.append(tuple(actions))
    return Schedule(tuple(lists), tuple(map(tuple, sources)))
