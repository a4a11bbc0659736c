"""Sets of moves, each move a permutation of positions, and the fewest of them that sort a sequence."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Int

from sortinterp import checks
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.permutations import MAX_LENGTH, MAX_LISTED_LENGTH, lexicographic_index

Moves = tuple[tuple[int, ...], ...]

MAX_MOVES = math.comb(MAX_LENGTH, 2)


def _swap(length: int, i: int, j: int) -> tuple[int, ...]:
    return tuple({i: j, j: i}.get(position, position) for position in range(length))


NAMED_MOVES: dict[str, Callable[[int], Moves]] = {
    "adjacent": lambda n: tuple(_swap(n, i, i + 1) for i in range(n - 1)),
    "any": lambda n: tuple(_swap(n, i, j) for i, j in itertools.combinations(range(n), 2)),
    "prefix": lambda n: tuple((*reversed(range(count)), *range(count, n)) for count in range(2, n + 1)),
}


def checked_moves(moves: Any, length: int) -> str | Moves:
    """The name of a set of moves, or the user's own as tuples. A list that equals a named set gets that name."""
    if isinstance(moves, str):
        return checks.one_of("moves", moves.strip().lower(), NAMED_MOVES)
    try:
        rows = [as_batch(move).values.ravel().tolist() for move in checks.limited("moves", moves, MAX_MOVES)]
    except ValueError as error:
        raise ValueError(
            f"moves must be one of {', '.join(map(repr, NAMED_MOVES))}, or a list of permutations of the positions, "
            f"such as [[1, 0, 2], [1, 2, 0]]: {error}"
        ) from None
    for row in rows:
        if len(row) != length or set(row) != set(range(length)):
            raise ValueError(
                f"the move {row} is no permutation of the {length} positions. A move lists each of 0 to {length - 1} "
                f"once, in their new order: {list(_swap(length, 0, 1))} swaps the first two items."
            )
    own = tuple(tuple(map(int, row)) for row in rows)
    return next((name for name, build in NAMED_MOVES.items() if build(length) == own), own)


@functools.lru_cache(maxsize=64)
def move_table(moves: str | Moves, length: int) -> Int[np.ndarray, "action position"]:
    """The moves as the rows of a read-only array."""
    table = np.array(NAMED_MOVES[moves](length) if isinstance(moves, str) else moves, np.int64).reshape(-1, length)
    table.flags.writeable = False
    return table


def cycle_labels(states: Int[np.ndarray, "batch length"]) -> Int[np.ndarray, "batch length"]:
    """For each position, the least position on its cycle. A swap within a cycle splits it; any other joins two."""
    labels = np.broadcast_to(np.arange(states.shape[1], dtype=np.int8), states.shape)
    for _ in range((states.shape[1] - 1).bit_length()):  # each round looks twice as far along the cycle
        labels = np.minimum(labels, np.take_along_axis(labels, states, axis=1))
        states = np.take_along_axis(states, states, axis=1)
    return labels


def check_searchable(length: int) -> None:
    if length > MAX_LISTED_LENGTH:
        raise ValueError(
            f"the fewest moves are found by a search of every sequence, which is limited to length "
            f"{MAX_LISTED_LENGTH}, but the length is {length}. Only 'adjacent' and 'any' serve longer sequences."
        )


@functools.lru_cache(maxsize=16)
def searched_distances(moves: str | Moves, length: int) -> Int[np.ndarray, " permutation"]:
    """The fewest moves that sort each permutation, in lexicographic order, by breadth-first search from the goal."""
    undo = move_table(moves, length).argsort(axis=1)
    distances = np.full(math.factorial(length), -1, np.int16)
    distances[0], depth, left = 0, 0, len(distances) - 1
    frontier = np.arange(length, dtype=np.int8)[:, None]  # [position, state], so that a move only reorders rows
    while left and frontier.size:
        depth, found = depth + 1, [frontier[:, :0]]
        for move in undo:
            earlier = frontier[move]
            index = lexicographic_index(earlier.T)
            is_new = distances[index] < 0
            distances[index[is_new]] = depth
            found.append(earlier[:, is_new])
            if not (left := left - found[-1].shape[1]):
                break
        frontier = np.hstack(found)
    if left:
        stuck = next(itertools.islice(itertools.permutations(range(length)), int(distances.argmin()), None))
        raise ValueError(
            f"these moves cannot sort {left:,} of the {len(distances):,} sequences of length {length}, such as "
            f"{list(stuck)}. Add moves until they reach every order; all the adjacent swaps would."
        )
    distances.flags.writeable = False
    return distances
