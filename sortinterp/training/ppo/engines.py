"""What the two PPO engines have in common: how they are driven, and what they report of each update."""

from typing import Protocol

import numpy as np
from jaxtyping import Float

from sortinterp.training.ppo.checkpoint import Checkpoint

MEASURES = (
    # Means over the update's minibatches.
    "policy_loss",
    "value_loss",
    "entropy",
    "approx_kl",
    "clip_fraction",
    # Sums over the episodes that ended during its rollout.
    "episode_return",
    "episode_length",
    "episodes",
    "sorted_episodes",
)


class Engine(Protocol):
    """Trains a population of agents that differ only in their seeds."""

    def advance(self, learning_rates: Float[np.ndarray, " updates"]) -> Float[np.ndarray, "agents updates measure"]:
        """Run an update for each learning rate, and give its `MEASURES`: NaN from where an agent has diverged."""

    def checkpoints(self) -> list[Checkpoint]:
        """A copy of where each agent stands."""
