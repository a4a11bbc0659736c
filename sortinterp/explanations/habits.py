"""What one agent does, in words: its habits, counted in its own moves, and what the numbers fitted to it mean."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtrc

from sortinterp.explanations.fitting import Linear, Weighted, moved_positions
from sortinterp.probes.agents.trajectories import Actions, Choose
from sortinterp.result import percent
from sortinterp.tasks.swap import SwapTask

CHANCE = 0.05  # a finding that luck would give more often than this is left out, or said to be weak
_LEAST_LEAN = 0.1  # the least difference between two shares that is called a habit
_BEYOND_RULE = 0.03  # the least part of a lean that the agent's usual rule must leave unexplained
_CLOSE, _WIDE = 0.4, 2.0  # gaps between the keys of consecutive items, where the mean gap is 1
_HEAD_START = 1.0  # between two moves' mean scores, in standard deviations of what the items add
_MOST_LISTED = 12


class Sample(NamedTuple):
    """Inputs, what the agent sees of them, its logits, and which moves are correct."""

    states: Int[np.ndarray, "batch length"]
    seen: Int[np.ndarray, "batch length"]
    logits: Float[np.ndarray, "batch action"]
    correct: Bool[np.ndarray, "batch action"]

    @property
    def choices(self) -> Actions:
        return self.logits.argmax(axis=1)

    @property
    def accuracy(self) -> float:
        return float(self.is_correct(self.choices).mean())

    def is_correct(self, actions: Actions) -> Bool[np.ndarray, " batch"]:
        return self.correct[np.arange(len(actions)), actions]


def chance_of(hits: int, trials: int, rate: float) -> float:
    """The chance of so many hits or more."""
    return float(bdtrc(hits - 1, trials, rate))


def _stands_out(hits: Bool[np.ndarray, " batch"], rate: float, tries: int) -> bool:
    """Whether the hits are well above `rate`, by more than luck would give in one of so many tries."""
    is_large = len(hits) > 0 and hits.mean() >= rate + _LEAST_LEAN
    return bool(is_large and chance_of(int(hits.sum()), len(hits), rate) * tries < CHANCE)


def main_habit(task: SwapTask, held_out: Sample, others: Sample, rules: Mapping[str, Choose], null: float) -> str:
    """What the agent mostly does, in words that follow "it", and which way it leans.

    Args:
        task: The agent's.
        held_out: The inputs on which the ladder is measured, so that the shares here are the ladder's.
        others: Further inputs, on which a lean is looked for.
        rules: The named rules, by what each does in words.
        null: How often a random correct move is the agent's.
    """
    choices, commonest = held_out.choices, int(np.bincount(held_out.choices).argmax())
    agreements = {words: choose(held_out.seen) == choices for words, choose in rules.items()}
    words = max(agreements, key=lambda each: agreements[each].sum(), default=None)
    agrees = np.zeros(len(choices), bool) if words is None else agreements[words]
    repeats = choices == commonest
    if repeats.mean() > max(agrees.mean(), 0.5) and _stands_out(repeats, 1 / task.n_actions, task.n_actions):
        return f"chooses {move_in_words(task, commonest)} on {percent(repeats.mean())} of inputs"
    if words is None or not _stands_out(agrees, null, len(rules)):
        if lean := _lean(task, others, None):
            return lean
        if words is None:
            return "has no simple habit"
        return f"follows no simple rule: the nearest {words} ({_beside_chance(agrees.mean(), 'inputs', null)})"
    habit = f"{'mostly' if agrees.mean() > 0.5 else 'often'} {words} ({_beside_chance(agrees.mean(), 'inputs', null)})"
    lean = _lean(task, others, rules[words](others.seen)) if len(others.seen) else ""
    return f"{habit}, and {lean}" if lean else habit


def move_in_words(task: SwapTask, action: int) -> str:
    """`the swap of positions 0 and 1`, or for another kind of move `the move 'flip 2'`."""
    if task.swaps is None:
        return f"the move {task.move_names[action]!r}"
    return "the swap of positions {} and {}".format(*task.swaps[action])


def _beside_chance(share: float, of: str, null: float) -> str:
    return f"{percent(share)} of {of}, against {percent(null)} by chance"


def _lean(task: SwapTask, sample: Sample, usual: Actions | None) -> str:
    """The kind of correct move that the agent prefers to a random one, beyond what its `usual` rule explains."""
    rows = np.flatnonzero(sample.is_correct(sample.choices) & (sample.correct.sum(axis=1) > 1))
    if not len(rows):
        return ""
    kinds, choices, found = _kinds_of_move(task, sample), sample.choices[rows], []
    for words, is_of_kind in kinds.items():
        hits = is_of_kind[rows, choices]
        explained = rate = float(is_of_kind[rows].mean(axis=1, where=sample.correct[rows]).mean())
        if usual is not None:  # as if it followed the rule so often, and otherwise drew a correct move
            explained += np.mean(usual[rows] == choices) * (is_of_kind[rows, usual[rows]].mean() - rate)
        if _stands_out(hits, rate, len(kinds)) and hits.mean() >= explained + _BEYOND_RULE:
            found.append((hits.mean() - rate, f"{words} ({_beside_chance(hits.mean(), 'its choices', rate)})"))
    return max(found)[1] if found else ""


def _kinds_of_move(task: SwapTask, sample: Sample) -> dict[str, Bool[np.ndarray, "batch action"]]:
    """Which moves are of each kind, by what is said of an agent that prefers them."""
    (first, last), states = moved_positions(task).T, sample.states
    places, moves = np.broadcast_to(first + last, sample.correct.shape), "moves" if task.swaps is None else "swaps"
    middle = places.mean(axis=1, where=sample.correct, keepdims=True)
    kinds = {f"favours {moves} on the left": places < middle, f"favours {moves} on the right": places > middle}
    if task.swaps is not None:
        places_an_item = (states[:, first] == last) | (states[:, last] == first)
        kinds["favours swaps that put an item in its final place"] = places_an_item
    if task.moves == "any":
        for position in range(task.length):
            is_touched = np.broadcast_to((first == position) | (last == position), sample.correct.shape)
            kinds[f"favours swaps with position {position}"] = is_touched
    return kinds


def wrong_moves(task: SwapTask, sample: Sample) -> list[str]:
    """A sentence on the agent's commonest mistake, if it has one."""
    wrong = sample.choices[~sample.is_correct(sample.choices)]
    if not len(wrong):
        return []
    commonest = int(np.bincount(wrong).argmax())
    if not _stands_out(wrong == commonest, 1 / task.n_actions, task.n_actions):
        return []
    count = (wrong == commonest).sum()
    return [f"Of its {len(wrong):,} wrong moves on held-out inputs, {count:,} are {move_in_words(task, commonest)}."]


def meaning(task: SwapTask, fit: Linear | Weighted, seen: Int[np.ndarray, "batch length"]) -> str:
    """A sentence on what the numbers that were fitted on the inputs `seen` say of the agent."""
    if isinstance(fit, Weighted):
        return _meaning_of_scores(task, fit)
    items, moves = _view_of_items(task, fit), _view_of_moves(task, fit.scores(seen))
    return f"Judging by a fit to its moves, it {items}{moves}."


def _meaning_of_scores(task: SwapTask, fit: Weighted) -> str:
    # In a correct adjacent swap, the least item is never on the left, nor the greatest on the right.
    left, right = (fit.left[1:], fit.right[:-1]) if task.moves == "adjacent" else (fit.left, fit.right)
    first_left = task.length - len(left)
    parts = {
        f"its left item ({first_left + left.argmax()} scores most and {first_left + left.argmin()} least)": left,
        f"its right item ({right.argmax()} scores most and {right.argmin()} least)": right,
        f"where it is ({move_in_words(task, int(fit.bias.argmax()))} scores most)": fit.bias,
    }
    most, second, _ = sorted(parts, key=lambda words: -parts[words].std())
    return f"Judging by a fit to its moves, what counts most for a move is {most}, and then {second}."


def _view_of_items(task: SwapTask, fit: Linear) -> str:
    """How the keys place the items, in words that follow "it"."""
    gaps = _gaps(fit.key[:, : task.length])
    if gaps.min() <= -_CLOSE:
        if task.length > _MOST_LISTED:
            return f"takes the item {gaps.argmin() + 1} to be smaller than {gaps.argmin()}"
        order = np.concatenate([[0], gaps.cumsum()]).argsort()
        return f"sees the items in the wrong order ({', '.join(map(str, order))}, from the least)"
    findings = []
    runs = [list(run) for is_close, run in itertools.groupby(range(len(gaps)), lambda i: gaps[i] < _CLOSE) if is_close]
    if runs:
        run = max(runs, key=len)
        joined = "and" if len(run) == 1 else "to"
        findings.append(f"sees the items {run[0]} {joined} {run[-1] + 1} as close together")
    if gaps.max() >= _WIDE:
        step = f"the step from {gaps.argmax()} to {gaps.argmax() + 1}"
        findings.append(f"treats {step} as {gaps.max():.1f} times the mean step between items")
    return " and ".join(findings) or "sees the items in their true order and about evenly spaced"


def _view_of_moves(task: SwapTask, scores: Float[np.ndarray, "batch action"]) -> str:
    """A clause on the move that scores more whatever the items are, if there is one."""
    scores = scores - scores.mean(axis=1, keepdims=True)  # only the differences between an input's scores matter
    means = scores.mean(axis=0)
    if np.ptp(means) <= _HEAD_START * (scores - means).std():
        return ""
    most, least = move_in_words(task, int(means.argmax())), move_in_words(task, int(means.argmin()))
    return f"; other things being equal, it likes {most} most, and {least} least"


def _gaps(keys: Float[np.ndarray, "group item"]) -> Float[np.ndarray, " gap"]:
    """The steps between consecutive items' keys, with a mean size of 1. A last item's own key acts only as a bias."""
    steps = np.diff(keys, axis=1)
    groups, lower = np.indices(steps.shape)
    counts = (len(keys) == 1) | ((groups != lower) & (groups != lower + 1))
    gaps = steps.sum(axis=0, where=counts) / np.maximum(counts.sum(axis=0), 1)
    return gaps / (np.abs(gaps).mean() or 1)
