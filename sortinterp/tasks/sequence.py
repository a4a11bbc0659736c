"""The supervised task: read a sequence, and output it sorted. Its random inputs, and its benchmarks."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, Shaped

BENCHMARKS = ("token_accuracy", "sequence_accuracy", "all_ascending", "contains_all_inputs")
HELD_OUT_COUNT = 1000
_HELD_OUT_KEY = 0x5027  # any fixed number: every run is measured on the same inputs


@dataclass(frozen=True)
class SortingTask:
    """Sequences of `length` items from 0..vocab-1, independent or, with `unique`, without repeats."""

    length: int
    vocab: int
    unique: bool = False

    def __post_init__(self) -> None:
        if self.unique and self.vocab < self.length:
            raise ValueError(
                f"{self.length} unique values cannot be drawn from a vocabulary of {self.vocab}. "
                f"Use a vocabulary of at least {self.length}, or allow repeats."
            )

    @property
    def size(self) -> int:
        """The number of different inputs."""
        return math.perm(self.vocab, self.length) if self.unique else self.vocab**self.length

    def sample(self, generator: np.random.Generator, count: int) -> Int[np.ndarray, "count length"]:
        """Independent uniform draws from all inputs."""
        if not self.unique:
            return generator.integers(self.vocab, size=(count, self.length))
        return np.stack([generator.choice(self.vocab, self.length, replace=False) for _ in range(count)])

    def every_input(self) -> Int[np.ndarray, "count length"]:
        """All inputs, in lexicographic order."""
        values = range(self.vocab)
        rows = (
            itertools.permutations(values, self.length)
            if self.unique
            else itertools.product(values, repeat=self.length)
        )
        return np.array(list(rows), np.int64)

    def held_out(self) -> Int[np.ndarray, "count length"]:
        """The fixed inputs on which training is measured."""
        return self.sample(np.random.default_rng(_HELD_OUT_KEY), HELD_OUT_COUNT)

    def training_batch(self, generator: np.random.Generator, count: int) -> Int[np.ndarray, "count length"]:
        """Draws that avoid the held-out inputs, unless the task is too small to spare them."""
        batch = self.sample(generator, count)
        while redraw := [row for row, sequence in enumerate(batch) if sequence.tobytes() in self._reserved]:
            batch[redraw] = self.sample(generator, len(redraw))
        return batch

    @functools.cached_property
    def _reserved(self) -> frozenset[bytes]:
        spared = self.held_out() if self.size >= 10 * HELD_OUT_COUNT else ()
        return frozenset(sequence.tobytes() for sequence in spared)


def benchmarks(
    inputs: Shaped[np.ndarray, "batch length"], outputs: Shaped[np.ndarray, "batch length"]
) -> dict[str, Shaped[np.ndarray, " batch"]]:
    """Each of `BENCHMARKS` for each input: the share of right positions, and three yes-or-no answers."""
    right = outputs == np.sort(inputs, axis=1)
    ascending = (outputs[:, :-1] <= outputs[:, 1:]).all(axis=1)
    contained = (inputs[:, :, None] == outputs[:, None, :]).any(axis=2).all(axis=1)
    return dict(
        zip(BENCHMARKS, map(np.asarray, [right.mean(axis=1), right.all(axis=1), ascending, contained]), strict=True)
    )
