"""Repeated blocks are priced and solved once."""

from __future__ import annotations

import numpy as np

from whale.ir.structure import Structure


class Folding:
    """A few units stand for all. A repeat's first and last block have other neighbours, so stand for themselves."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.stand_in = np.arange(len(structure.units))
        self.tied = list(range(len(structure.units)))  # units that take one decision: the same place in each block
        for repeat in structure.repeats:
            for unit in range(repeat.start, repeat.stop):
                block, offset = divmod(unit - repeat.start, repeat.length)
                self.tied[unit] = repeat.start + offset
                if 1 < block < repeat.count - 1:
                    self.stand_in[unit] = repeat.start + repeat.length + offset
        self.copies = np.bincount(self.stand_in, minlength=len(structure.units))
        self.units = [int(unit) for unit in np.flatnonzero(self.copies)]
        self.ops = [index for unit in self.units for index in structure.units[unit].ops]
        self.users: dict[int, list[int]] = {}  # for each weight, the units that use it
        for index, user in enumerate(structure.units):
            for variable in user.variables:
                if structure.graph.variables[variable].role != "seed":
                    self.users.setdefault(variable, []).append(index)
        self.variables = [variable for variable, units in self.users.items() if self.copies[units[0]]]

    def decider(self, op: int) -> int:
        """The leader whose decision an op takes."""
        return self.tied[self.structure.units[self.structure.unit_of_op[op]].leader]
