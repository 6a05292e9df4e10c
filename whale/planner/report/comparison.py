"""Decide which of some plans wins, if any does. Every interface shows this one decision."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from whale.errors import InputError
from whale.ir import records
from whale.ir.plan import Alternative, Plan
from whale.planner.report.reasons import lack_of_memory, why_slower
from whale.planner.report.side_by_side import TIE, Per, Row, Training, parts_of, rows_of, training_of

_SAME_FLOPS = 1.005  # what tracing one model in another way may change


@dataclass(frozen=True)
class Verdict:
    plan: Alternative  # named by the plan's id
    slowdown: float  # the first-ranked plan's throughput over this one's
    reasons: tuple[str, ...]  # why it cannot run, or loses to the winner; the weightiest first
    letter: str  # by which the comparison's words name it: A for the first plan that was given


@dataclass(frozen=True)
class Comparison:
    """What `whale.compare` returns."""

    ranking: tuple[Verdict, ...]  # plans that fit come first, by their throughput
    notes: tuple[str, ...]
    winner: str | None  # the fastest plan's id. None if no plan fits, or if the plans do different work
    summary: str
    same_work: bool  # whether a sample is the same work in all the plans
    per: Per  # what `parts_s` and the reasons are for: a sample, where the batch sizes differ
    parts_s: tuple[dict[str, float], ...]  # this and `rows` have the plans in the order in which they were given
    rows: tuple[Row, ...]

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = records.to_json(self)
        return document


def compare(plans: Sequence[Plan]) -> Comparison:
    if stalled := next((plan for plan in plans if not plan.estimate.samples_per_s > 0), None):
        raise InputError(f"The plan {stalled.id} has no positive samples_per_s. Price it again with `whale estimate`.")
    order = sorted(range(len(plans)), key=lambda at: (not plans[at].estimate.fits, -plans[at].estimate.samples_per_s))
    first, other_work = plans[order[0]], _other_work(plans)
    has_winner = first.estimate.fits and not other_work
    per: Per = "step" if len({plan.batch_size for plan in plans}) == 1 else "sample"
    parts, training = parts_of(plans, per), training_of(plans, not other_work)

    def verdict(at: int) -> Verdict:
        plan = plans[at]
        slowdown = first.estimate.samples_per_s / plan.estimate.samples_per_s
        reasons = [] if plan.estimate.fits else [f"It does not fit: {lack_of_memory(plan)}"]
        if has_winner and slowdown > TIE:
            more_s = {name: seconds - parts[order[0]][name] for name, seconds in parts[at].items()}
            reasons += why_slower(plan, first, more_s, per)
        shown = Alternative(plan.id, plan.strategy, plan.devices_used, plan.estimate, plan.price_per_hour)
        return Verdict(shown, slowdown, tuple(reasons), _letter(at))

    ranking = tuple(map(verdict, order))
    if has_winner:
        summary = " ".join([_fastest(ranking), *_cheapest(plans, training, order[0]), *_missed(training)])
    else:
        cause = "they train different models" if other_work else "none is predicted to fit in memory"
        summary = f"No plan wins: {cause}."
    notes = [f"The models differ in {other_work}, so no figure is marked best."] if other_work else _notes(plans, per)
    winner, rows = first.id if has_winner else None, rows_of(plans, per, training, not other_work)
    return Comparison(ranking, tuple(notes), winner, summary, not other_work, per, tuple(parts), rows)


def _letter(position: int) -> str:
    return ascii_uppercase[position] if position < len(ascii_uppercase) else str(position + 1)


def _other_work(plans: Sequence[Plan]) -> str | None:
    """What makes a sample of one plan another amount of work than a sample of the next, if anything does."""
    if len({plan.model.fingerprint for plan in plans}) > 1:
        return "their weights"
    if len({plan.seq_len for plan in plans}) > 1:
        return "their sequence lengths"
    flops = [plan.model.flops_per_sample for plan in plans if plan.model.flops_per_sample]
    if flops and max(flops) > _SAME_FLOPS * min(flops):
        return f"the work for a sample, by {max(flops) / min(flops):.3g} times, as with inputs of another size"
    return None


def _fastest(ranking: Sequence[Verdict]) -> str:
    running = [verdict for verdict in ranking if verdict.plan.estimate.fits]
    if len(running) == 1:
        return f"Only plan {running[0].letter} is predicted to fit in memory."
    level = sorted(verdict.letter for verdict in running if verdict.slowdown <= TIE)
    if len(level) > 1:
        ahead = "equally fast" if len(level) == len(running) else "the fastest, within 1% of each other"
        return f"{_named(level)} are predicted to be {ahead}."
    among = "" if len(running) == len(ranking) else " of those that fit"
    against = next((verdict for verdict in running[1:] if verdict.letter == "A"), running[1])
    pace = f"{against.slowdown:.3g} times the throughput of plan {against.letter}"
    return f"Plan {running[0].letter} is predicted to be the fastest{among}, with {pace}."


def _cheapest(plans: Sequence[Plan], training: Training, fastest: int) -> Iterator[str]:
    """Only where that is another plan."""
    if costs := training.costs:
        cheapest = min((at for at, plan in enumerate(plans) if plan.estimate.fits), key=costs.__getitem__)
        if costs[cheapest] * TIE < costs[fastest]:
            saving = f"{1 - costs[cheapest] / costs[fastest]:.0%} less than plan {_letter(fastest)}"
            yield f"Plan {_letter(cheapest)} is the cheapest, at {saving}."


def _missed(training: Training) -> Iterator[str]:
    limits: dict[tuple[str, ...], list[str]] = {}  # by the plans that miss them
    for limit, kept in training.kept:
        if missing := tuple(_letter(at) for at, is_kept in enumerate(kept) if not is_kept):
            limits.setdefault(missing, []).append(limit)
    for missing, missed in limits.items():
        yield f"{_named(missing)} {'miss' if len(missing) > 1 else 'misses'} {' and '.join(missed)}."


def _named(letters: Sequence[str]) -> str:
    return f"Plans {', '.join(letters[:-1])} and {letters[-1]}" if len(letters) > 1 else f"Plan {letters[0]}"


def _notes(plans: Sequence[Plan], per: Per) -> list[str]:
    notes = []
    inputs: dict[str, set[object]] = {
        "clusters": {plan.cluster.groups for plan in plans},
        "runtimes": {plan.runtime for plan in plans},
        "precisions": {plan.precision for plan in plans},
        "attention kernels": {plan.attention for plan in plans},
    }
    if differing := [name for name, values in inputs.items() if len(values) > 1]:
        notes.append(f"The plans' {' and '.join(differing)} differ, which may matter more than their strategies.")
    if per == "sample":
        notes.append(
            "The batch sizes differ, so times are compared for one sample. A smaller batch has a shorter step and "
            "needs less memory, so neither of those is marked best."
        )
    if len({plan.exact for plan in plans}) > 1:
        notes.append("Some of the plans use local BatchNorm statistics, and so train other weights than the rest.")
    if len({plan.model.profile for plan in plans}) > 1 and any(plan.model.flops_per_sample is None for plan in plans):
        notes.append("A plan does not say how much work a sample is. Check that the models' inputs are of one size.")
    return notes
