"""Find the plan with the shortest predicted step, and prove how far it can be from the best.

docs/architecture.md has a glossary of the terms below.

The problem
-----------
A model is a sequence of units 0..n-1. For a batch of B samples, a plan chooses

    A   an arrangement: p meshes, each of dp x cp x tp devices, of which ep share out the experts
    r   the samples in a micro-batch, of which there are m = ceil(B / r)
    x   a sharding: what the tp axis splits in each leader
    v   the memory savers, the schedule and the interleaving
    c   the cuts 0 = c[0] < ... < c[S] = n. Stage s takes the units from c[s] to c[s+1], on mesh s mod p

    minimise    rate(A) * T(A, r, x, v, c)
    subject to  peak(d) <= (1 - margin) * capacity(d)    for each device d
                T <= longest(A)
                the runtime's stack can express the plan (`search/rules.py`)

T and peak are the simulator's. `rate` is 1 for time and the meshes' price for cost, and `longest` follows from a budget
and a deadline (`search/goal.py`). A *candidate* is (A, r, x, v).

The bounds
----------
The search is best-first branch and bound. Each level of its tree fixes more, and has a lower bound on T for all plans
below it. Only a leaf is simulated. With t[u] a lower bound on both passes of unit u for one micro-batch, e[s] one on
what stage s's cut and calls add, U one on the update, and like meshes:

    Level        Fixes            T is at least                                     Where
    ARRANGEMENT  A                sum of the ops' least times / devices             search/floor.py
    FAMILY       the allowed x    min over x of (least times + bridges) / (dp p)    sharding/relaxation.py
    SIZE         r                (sum t + sum e) / (1 - (1 - 1/m)^p) + U           search/floor.py
    QUICK        x, shares, v     the same, with a replica's instructions priced    pipeline/rough.py
    EXACT                         the same, for each schedule and its even cuts     pipeline/bounds.py
    SCHEDULE     the schedule     the same, with whole pieces that fit in memory    pipeline/bounds.py
    CUTS         c                max over s of (fill + busy + idle + drain) + U    pipeline/stage_dp.py
    LEAF                          the schedule, followed with the tables' times     pipeline/replay.py

The SIZE bound comes from stage s needing m times its own load w[s], after the first micro-batch has passed through
the stages before: T >= m w[s] + sum of w[j] for j < s. The loads add up to W = sum t + sum e, and the largest right
side is least when all are equal, at W / (1 - (1 - 1/m)^p). Under interleaving and `zero_bubble` a stage need not
wait so long, so there the SIZE bound is m W / p. Those take even cuts, and from EXACT on a stage waits for the first
turn's passes, or for the forward ones alone. An integer program chooses x (`sharding/ilp.py`), or else the stack does.

A stage also reduces its gradients, for a time R[s]. Only the first hides some of that, behind a part g of its last
backward pass. So T >= (m W + sum R) / (p + g/m) + U too. From SIZE on, the variables must fit as well.

Down to SCHEDULE, the prices are those of one replica and of the large variables, which many candidates share
(`tables/least_costs.py`). Only the few that come further are priced in full.

Under a stack, cp or ep, the t of SIZE are already prices: those on two replicas, which every dp and p share. With whole
blocks in each stage, T is also at least m ceil(blocks / p) times the quickest block. Recomputing only some blocks costs
at least the bytes that are lacking, at the best rate of time to bytes of any block.

The bounds rely on three things in the cost model: a pass takes at least the sum of its instructions, no split of an op
beats `least_time`, and smaller messages are no faster by the byte. The gap of a plan is its value over the lowest bound
that is still open, less one.

The parts
---------
Each imports only those after it: `planning`, `report`, `problem`, `search`, `pipeline`, `cache`, `sharding`, `tables`.
"""
