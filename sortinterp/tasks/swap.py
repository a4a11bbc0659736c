"""The task of an agent: sort a permutation, one move at a time."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp import checks
from sortinterp.tasks import permutations
from sortinterp.tasks.inputs import for_one_or_many, ranks

SORTED_REWARD = 1.0
STEP_REWARD = -0.001
MAX_EPISODE_STEPS = 1000

SHAPING = {"sparse": 0.0, "shaped": 0.1}
"""For each kind of reward, what a move gains for each unit by which the distance falls."""

States = Int[np.ndarray, "batch length"]


class Transition(NamedTuple):
    """The states that moves lead to, their rewards, and which of the states are sorted."""

    states: States
    rewards: Float[np.ndarray, " batch"]
    is_sorted: Bool[np.ndarray, " batch"]


@dataclass(frozen=True)
class SwapTask:
    """Sorting `length` distinct items by adjacent swaps."""

    length: int = 6

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", permutations.checked_length(self.length))

    @property
    def n_tokens(self) -> int:
        """The number of different tokens that an agent can see."""
        return self.length

    @property
    def n_actions(self) -> int:
        """The number of moves."""
        return len(self.table)

    @functools.cached_property
    def table(self) -> Int[np.ndarray, "action position"]:
        """The moves: after action `a`, the sequence `x` is `x[table[a]]`."""
        return np.array([[*range(i), i + 1, i, *range(i + 2, self.length)] for i in range(self.length - 1)])

    @functools.cached_property
    def swaps(self) -> Int[np.ndarray, "action 2"]:
        """The positions i < j that each move exchanges."""
        return np.nonzero(self.table != np.arange(self.length))[1].reshape(-1, 2)

    def distance(self, sequences: Any) -> Int[np.ndarray, "*batch"]:
        """The fewest moves that sort one sequence, or each of a batch."""
        return for_one_or_many(lambda values: permutations.inversions(ranks(values, self.length)), sequences)

    def correct(self, sequences: Any) -> Bool[np.ndarray, "*batch action"]:
        """Which moves lower the distance, for one sequence or each of a batch."""
        return for_one_or_many(lambda values: permutations.descents(ranks(values, self.length)), sequences)

    def apply(self, states: np.ndarray, actions: Int[np.ndarray, " batch"]) -> np.ndarray:
        """A copy of a batch, with each row moved by its action."""
        return np.take_along_axis(states, self.table[actions], axis=1)

    def step(self, states: States, actions: Int[np.ndarray, " batch"], reward: str = "sparse") -> Transition:
        """One step of the environment for each of a batch of permutations."""
        reached = self.apply(states, actions)
        is_sorted = permutations.is_sorted(reached)
        rewards = np.where(is_sorted, SORTED_REWARD, STEP_REWARD)
        if shaping := SHAPING[checks.one_of("reward", reward, SHAPING)]:
            rewards += shaping * (self.distance(states) - self.distance(reached))
        return Transition(reached, rewards, is_sorted)

    def sample(self, generator: np.random.Generator, count: int, nearly_sorted: float | None = None) -> States:
        """Unsorted permutations: uniform draws, or with the chance `nearly_sorted` ones that need few moves."""
        if nearly_sorted is None:
            return permutations.random_unsorted(generator, count, self.length)
        return permutations.mixed_inputs(generator, count, self.length, nearly_sorted)
