"""The inputs that a probe runs on: the user's own, or the standard set for the model."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from sortinterp.models.adapter import Adapter
from sortinterp.models.agent import Agent
from sortinterp.tasks.inputs import as_batch, ranks
from sortinterp.tasks.permutations import is_sorted, permutations, random_unsorted

MAX_EXHAUSTIVE_LENGTH = 9
SAMPLES = 100_000
SEQUENCE_SAMPLES = 1024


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
        listed = _standard_permutations(agent.length)
        return Starts(listed, listed, np.arange(len(listed)), agent.length <= MAX_EXHAUSTIVE_LENGTH)
    values = as_batch(inputs).values
    ranked = ranks(values, agent.length)
    kept = np.flatnonzero(~is_sorted(ranked))
    if len(kept) == 0:
        raise ValueError(f"no swap is right for {values[0].tolist()}, which is sorted. Pass an unsorted sequence.")
    if left_out := len(values) - len(kept):
        warnings.warn(f"{left_out:,} of {len(values):,} inputs left out: no swap is right once sorted.", stacklevel=3)
    return Starts(ranked[kept], values[kept], kept, exhaustive=False)


def _standard_permutations(length: int) -> Int[np.ndarray, "batch length"]:
    return permutations(length, samples=None if length <= MAX_EXHAUSTIVE_LENGTH else SAMPLES)


def encoded(adapter: Adapter, inputs: Any = None, length: int | None = None) -> Int[np.ndarray, "batch position"]:
    """The token ids of `inputs`; without any, those of the model's standard inputs, with `length` items if given."""
    if inputs is not None:
        return adapter.encode(inputs)
    if adapter.ranked:
        return adapter.tokens(_standard_permutations(adapter.max_length))
    return adapter.tokens(random_indices(adapter, np.random.default_rng(0), SEQUENCE_SAMPLES, length))


def random_indices(
    adapter: Adapter, generator: np.random.Generator, count: int, length: int | None = None
) -> Int[np.ndarray, "count length"]:
    """Random inputs as indices into the vocabulary: with `length` items, or else as many as the model takes."""
    size = len(adapter.vocab)
    if adapter.ranked:
        return random_unsorted(generator, count, size)
    if adapter.distinct:
        return generator.permuted(np.tile(np.arange(size), (count, 1)), axis=1)[:, : length or adapter.max_length]
    return generator.integers(size, size=(count, length or adapter.max_length))


def vocab_indices(adapter: Adapter, tokens: Int[np.ndarray, "batch position"]) -> Int[np.ndarray, "batch length"]:
    """The inverse of `Adapter.tokens`."""
    index_of = np.zeros(max(adapter.token_ids) + 1, np.int64)
    index_of[list(adapter.token_ids)] = np.arange(len(adapter.token_ids))
    return index_of[tokens[:, len(adapter.prefix) :]]


def as_tuples(rows: Shaped[np.ndarray, "batch length"]) -> list[tuple[Any, ...]]:
    """Sequences as cells of a table."""
    return list(zip(*rows.T.tolist(), strict=True))
