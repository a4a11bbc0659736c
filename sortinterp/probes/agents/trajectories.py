"""Where the greedy policy ends up, from many starts at once: in sorted order, or on a loop."""

import math

import numpy as np
from jaxtyping import Int

from sortinterp.models.agent import Agent, Policy
from sortinterp.models.protocol import chunks
from sortinterp.probes.hooks import FOLDED_CHUNK_FLOATS
from sortinterp.probes.inputs import Starts
from sortinterp.progress import progress_bar
from sortinterp.tasks.permutations import is_sorted, swapped


def episode_ends(agent: Agent, starts: Starts, actions: Int[np.ndarray, " batch"]) -> Int[np.ndarray, "batch length"]:
    """Where greedy play ends from each start, given its first move: sorted, or at a state on a loop."""
    if not starts.exhaustive:
        return _follow(agent.policy(), swapped(starts.ranks, actions))
    ends = _successors(actions, agent.length)
    for _ in range(len(ends).bit_length()):  # each pass doubles the steps taken, and no path outlasts the states
        ends, before = ends[ends], ends
        if np.array_equal(ends, before):
            break
    return np.vstack([np.arange(agent.length), starts.ranks]).take(ends[1:], axis=0)


def _successors(actions: Int[np.ndarray, " batch"], length: int) -> Int[np.ndarray, " state"]:
    """The lexicographic index of the state after each state. Sorted order, index 0, leads to itself.

    An index's factorial digits count the smaller items to the right, so a swap changes only its own two digits.
    """
    place = np.array([math.factorial(length - 1 - position) for position in range(length)])
    index = np.arange(1, len(actions) + 1)
    left_place, right_place = place[actions], place[actions + 1]
    left, right = index // left_place % (length - actions), index // right_place % (length - actions - 1)
    descending = left > right
    change = (right + ~descending - left) * left_place + (left - descending - right) * right_place
    return np.concatenate([[0], index + change])


def _follow(policy: Policy, states: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
    """Where each state ends. Episodes of one batch end together, so small batches let the bar move from the start."""
    ends = []
    with progress_bar(len(states), "sorting", "input", delay=2, leave=False) as bar:
        for rows in chunks(len(states), states.shape[1], FOLDED_CHUNK_FLOATS):
            ends.append(_follow_batch(policy, states[rows]))
            bar.update(len(ends[-1]))
    return np.concatenate(ends)


def _follow_batch(policy: Policy, states: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
    """Step every state until it is sorted or meets itself again, by Brent's cycle detection."""
    ends = states.copy()
    moving = np.flatnonzero(~is_sorted(states))
    states = marks = states[moving]
    steps = 0
    while len(moving):
        states = swapped(states, policy(states).argmax(axis=1))
        done = is_sorted(states) | (states == marks).all(axis=1)
        if done.any():
            ends[moving[done]] = states[done]
            moving, states, marks = moving[~done], states[~done], marks[~done]
        steps += 1
        if steps.bit_count() == 1:
            marks = states
    return ends
