"""Telling apart the loops that a greedy policy ends in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sortinterp.tasks.permutations import is_sorted, swapped

Ranks = Int[np.ndarray, "batch length"]
Choose = Callable[[Ranks], Int[np.ndarray, " batch"]]


class Loop(NamedTuple):
    """A cycle of states, from its lexicographically first. `actions[i]` is the swap made in `states[i]`."""

    states: tuple[tuple[int, ...], ...]
    actions: tuple[int, ...]


def find_loops(choose: Choose, ends: Ranks) -> tuple[list[Loop], Int[np.ndarray, " batch"]]:
    """The loops that the states `ends` lead to, the most often met first, and each state's loop; -1 if it sorts."""
    keys = _keys(ends)
    distinct = list(dict.fromkeys(keys))
    moves = _moves(choose, distinct)
    loops: list[Loop] = []
    number_of = {bytes(range(ends.shape[1])): -1}
    for key in distinct:
        path: dict[bytes, int] = {}
        while key not in number_of and key not in path:
            path[key], key = len(path), moves[key][1]
        if key in path:
            cycle = list(path)[path[key] :]
            first = cycle.index(min(cycle))
            cycle = cycle[first:] + cycle[:first]
            number_of[key] = len(loops)
            loops.append(Loop(tuple(map(tuple, cycle)), tuple(moves[state][0] for state in cycle)))
        number_of |= dict.fromkeys(path, number_of[key])
    numbers = np.array([number_of[key] for key in keys])
    counts = np.bincount(numbers + 1, minlength=len(loops) + 1)[1:].tolist()
    order = sorted(range(len(loops)), key=lambda number: (-counts[number], loops[number].states[0]))
    return [loops[number] for number in order], np.append(np.argsort(order), -1)[numbers]


def _keys(states: Ranks) -> list[bytes]:
    """Each state as bytes, which hash quickly and sort as the states do."""
    return states.astype(np.uint8, order="C").view(f"V{states.shape[1]}").ravel().tolist()


def _moves(choose: Choose, keys: list[bytes]) -> dict[bytes, tuple[int, bytes]]:
    """The action and the next state of every unsorted state that can be reached from `keys`."""
    moves: dict[bytes, tuple[int, bytes]] = {}
    while keys:
        states = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1).astype(np.int64)
        states = states[~is_sorted(states)]
        if len(states) == 0:
            break
        actions = choose(states)
        reached = _keys(swapped(states, actions))
        moves |= zip(_keys(states), zip(actions.tolist(), reached, strict=True), strict=True)
        keys = [key for key in dict.fromkeys(reached) if key not in moves]
    return moves
