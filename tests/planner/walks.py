"""Random walks from the root of a search's tree to a leaf."""

import random
from math import inf

from whale.planner.search.branch import Level


def leaves(problem, pins, seed=0):
    """Yield leaves without end, each with the highest bound on the way to it."""
    draw, arrangements = random.Random(seed), problem.tree(pins).arrangements()
    for _ in range(10_000):
        tree = problem.tree(pins)
        branches = [draw.choice(tree.roots(draw.choice(arrangements)))]
        while not (last := branches[-1]).leaf:
            children = [branch for branch in last.expand(inf) if not branch.is_extra]
            below = [branch for branch in children if branch.level > last.level]
            alike = [branch for branch in children if branch.level == last.level]
            if not below and last.level in (Level.FAMILY, Level.SIZE, Level.SCHEDULE, Level.CUTS):  # a closer bound
                below = alike[:1]
            if not below and (below := [branch for branch in children if branch.level in (Level.QUICK, Level.EXACT)]):
                branches = []  # a stronger saver, of which the bounds so far say nothing
            if not below:
                break
            branches.append(draw.choice(below))
        if last.leaf:
            yield last.leaf, max(branch.bound_s for branch in branches)


def bounds_over_steps(problem, pins, count):
    found = zip(range(count), leaves(problem, pins), strict=False)
    return [bound_s / problem.simulate(leaf).estimate.step_time_s for _, (leaf, bound_s) in found]
