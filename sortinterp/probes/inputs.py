"""The inputs that a probe runs on: the user's own, or the standard set for the model."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from sortinterp.models.agent import Agent
from sortinterp.tasks.permutations import is_sorted, permutations
from sortinterp.tasks.sequences import as_batch, ranks

MAX_EXHAUSTIVE_LENGTH = 9
SAMPLES = 100_000


class Starts(NamedTuple):
    """Unsorted inputs for an agent.

    Attributes:
        ranks: The inputs as permutations of 0..length-1.
        values: The inputs as they were given.
        numbers: Each input's row in the batch given.
        exhaustive: Whether they are every unsorted permutation, in lexicographic order.
    """

    ranks: Int[np.ndarray, "batch length"]
    values: Shaped[np.ndarray, "batch length"]
    numbers: Int[np.ndarray, " batch"]
    exhaustive: bool


def unsorted_starts(agent: Agent, inputs: Any = None) -> Starts:
    """The unsorted rows of `inputs`; without any, all permutations up to length 9 and seeded samples beyond."""
    if inputs is None:
        exhaustive = agent.length <= MAX_EXHAUSTIVE_LENGTH
        listed = permutations(agent.length, samples=None if exhaustive else SAMPLES)
        return Starts(listed, listed, np.arange(len(listed)), exhaustive)
    values = as_batch(inputs).values
    ranked = ranks(values, agent.length)
    kept = np.flatnonzero(~is_sorted(ranked))
    if len(kept) == 0:
        raise ValueError(f"no swap is right for {values[0].tolist()}, which is sorted. Pass an unsorted sequence.")
    if left_out := len(values) - len(kept):
        warnings.warn(f"{left_out:,} of {len(values):,} inputs left out: no swap is right once sorted.", stacklevel=3)
    return Starts(ranked[kept], values[kept], kept, exhaustive=False)


def as_tuples(rows: Shaped[np.ndarray, "batch length"]) -> list[tuple[Any, ...]]:
    """Sequences as cells of a table."""
    return list(zip(*rows.T.tolist(), strict=True))
