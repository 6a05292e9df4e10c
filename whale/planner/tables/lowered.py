"""The folded model under one sharding, as lists of things to price and the units that pay for them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, cached_property
from itertools import chain

import numpy as np

from whale.costmodel import memory
from whale.ir.instructions import HOST, Compute, Instruction, Move
from whale.ir.layout import REPLICATED, Axis
from whale.ir.program import Program
from whale.planner.tables.cuts import Cuts, Read
from whale.planner.tables.folding import Labels
from whale.planner.tables.price_list import PriceList
from whale.planner.tables.pricing import Pricing, TemplateKey
from whale.planner.tables.quick_times import QuickTimes


class Charges:
    """Who pays for which entries of a price list. The payers are units, by their positions in the folding."""

    def __init__(self, pairs: Iterable[tuple[int, int]], payer_count: int) -> None:
        self._payers, self._entries = np.fromiter(chain.from_iterable(pairs), int).reshape(-1, 2).T.copy()
        self._count = payer_count

    def sum(self, prices: np.ndarray) -> np.ndarray:
        return np.bincount(self._payers, prices[self._entries], self._count)

    def most(self, prices: np.ndarray) -> np.ndarray:
        column = np.zeros(self._count)
        np.maximum.at(column, self._payers, prices[self._entries])
        return column


def _is_for_a_later_user(program: Program, step: Instruction) -> bool:
    """A stage of its own would hold a shared weight as it needs it, and have no such bridge."""
    graph = program.graph
    if isinstance(step, Compute) or step.tensor not in graph.variable_of or step.source.stage == HOST:
        return False
    first = graph.consumers[step.tensor][0]
    return step.target != program.compute(first).homes[graph.ops[first].inputs.index(step.tensor)]


class Lowered:
    """The folded model's instructions under one sharding, whatever is recomputed."""

    def __init__(self, pricing: Pricing, key: TemplateKey, labels: Labels) -> None:
        folding, graph = pricing.folding, pricing.graph
        self._pricing, self._key = pricing, key
        self.template = template = pricing.template(key, labels)
        steps = template.lower(index for index in folding.ops if index not in template.timing.host_ops)
        self.instructions = tuple(step for step in steps if not _is_for_a_later_user(template, step))
        self.steps: PriceList[Instruction] = pricing.new_list()
        self.charged: dict[Instruction, tuple[int, int]] = {}  # the unit that pays, and the entry
        self._bridges: list[tuple[Read, int]] = []  # with the entry
        reader = 0
        for step in reversed(self.instructions):  # a bridge is paid for by the op after it
            payer = reader = step.op if isinstance(step, Compute) else reader
            entry = pricing.list_instruction(self.steps, step, template, step)
            if isinstance(step, Move) and step.source.stage != HOST and step.tensor in graph.producer:
                maker = graph.producer[step.tensor]
                made, read = (folding.copies[folding.position_of_op[op]] for op in (maker, reader))
                if step.kind == "all_reduce" and made == read:  # partial sums never leave their stage
                    payer = maker
                elif step.tensor in graph.ops[reader].inputs:
                    self._bridges.append(((reader, graph.ops[reader].inputs.index(step.tensor)), entry))
            self.charged[step] = folding.position_of_op[payer], entry
        self.all = self.charges(self.charged.values())
        self.computes = self.charges(at for step, at in self.charged.items() if isinstance(step, Compute))
        self.replaced, self.arrives_whole = cache(self._replaced), cache(self._arrives_whole)

    @cached_property
    def quick(self) -> QuickTimes[Instruction]:
        return QuickTimes(self._pricing, self._key, self.steps, self._examples)

    @cached_property
    def floor(self) -> QuickTimes[Instruction]:
        return QuickTimes(self._pricing, self._key, self.steps, self._examples, prices_products=False)

    @property
    def _examples(self) -> dict[int, Instruction]:
        return {position: entry.example for position, entry in enumerate(self.steps.entries)}

    def charges(self, pairs: Iterable[tuple[int, int]]) -> Charges:
        return Charges(pairs, len(self._pricing.folding.copies))

    def _arrives_whole(self, cuts: Cuts) -> np.ndarray:
        """For each of `cuts.reads`, whether every device on the tp axis would receive all of it."""
        homes = (self.template.compute(op).homes[at] for op, at in cuts.reads)
        is_whole = np.array([home.layout[Axis.TP] == REPLICATED for home in homes], bool)
        return is_whole & (not self._pricing.graph.traits.scatters_sends)

    def _replaced(self, cuts: Cuts) -> Charges:
        """The bridges that a cut would replace with a transfer. Here the payers are `cuts.reads`."""
        pairs = ((cuts.numbers[read], entry) for read, entry in self._bridges if read in cuts.numbers)
        return Charges(pairs, len(cuts.reads))


class Variables:
    """Some of the folded model's variables under one sharding. Each is paid for by its first user."""

    def __init__(self, pricing: Pricing, key: TemplateKey, labels: Labels, only_large: bool) -> None:
        folding, template = pricing.folding, pricing.template(key, labels)
        chosen = folding.large_variables if only_large else folding.variables
        self.items: PriceList[int] = pricing.new_list()
        payers = (folding.position[folding.users[index][0]] for index in chosen)
        entries = (pricing.list_variable(self.items, template, index, index) for index in chosen)
        self.charges = Charges(zip(payers, entries, strict=True), len(folding.copies))


class Retained:
    """What the backward pass keeps, makes again and replays."""

    def __init__(self, pricing: Pricing, lowered: Lowered, key: TemplateKey) -> None:
        folding, graph, structure, savers = pricing.folding, pricing.graph, pricing.structure, key.savers
        program, charges = lowered.template.with_recompute(savers.recompute), lowered.charges
        self._structure = structure
        self.buffers: PriceList[memory.Buffer] = pricing.new_list()

        def listed(buffers: dict[memory.Buffer, int]) -> Charges:
            return charges(
                (folding.position_of_op[op], pricing.list_buffer(self.buffers, key, *b)) for b, op in buffers.items()
            )

        def twin(buffer: memory.Buffer) -> memory.Buffer:
            tensor, home = buffer
            if (op := graph.producer.get(tensor)) is None:
                return buffer
            return graph.ops[folding.twin(op)].outputs[graph.ops[op].outputs.index(tensor)], home

        found = memory.residuals(program, lowered.instructions)
        # The last block's result may be kept by that block already.
        kept = {b: op for b, op in found.kept.items() if twin(b) == b or twin(b) not in found.kept}
        if savers.recompute != "full":
            self.kept, self.passing = listed(kept), listed(found.remade)
            self.replayed = charges([lowered.charged[step] for step in found.replayed])
            # A cut between a replayed step and the op that needs it spares the earlier stage that replay.
            spans = ((*lowered.charged[step], folding.position_of_op[op]) for step, op in found.replayed.items())
            self.for_later = charges([(at, entry) for own, entry, last in spans for at in range(own + 1, last + 1)])
            return
        # A segment's input stays with the stage that made it: as a checkpoint, or until its gradient is back.
        checkpoints: dict[memory.Buffer, int] = {}
        for op in folding.ops:
            for tensor in graph.ops[op].outputs if op not in program.timing.host_ops else ():
                crosses = structure.segment_of_op(graph.consumers.get(tensor, [op])[-1]) > structure.segment_of_op(op)
                if crosses and (buffer := memory.buffer_of(program, tensor, program.home(tensor, 0))):
                    checkpoints.setdefault(buffer, op)
        self.kept, self.passing, self.for_later = listed(checkpoints), listed(kept), charges([])
        self.replayed = charges([at for step, at in lowered.charged.items() if memory.is_replayed(program, step)])

    @cached_property
    def grows(self) -> np.ndarray:
        """For each entry of `buffers`, whether it grows with the batch."""
        return np.array([self._structure.has_batch(tensor) for _, _, (tensor, _) in self.buffers.entries], bool)
