"""One step of imitation, and the agent that a run of them ends in. Imitation and repair both train this way."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.models.agent import Agent
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.network import Network, check_finite
from sortinterp.models.trained import Training
from sortinterp.tasks.permutations import descents
from sortinterp.training.imitation_gradients import LEAST_EXPONENT, autograd_forward, folded_forward
from sortinterp.training.ppo.runs import TrainingDiverged

_BETAS = (0.9, 0.99)
_EPSILON = 1e-8
_MAX_GRAD_NORM = 1.0


def imitation_loss(
    logits: Float[np.ndarray, "swap batch"], right: Bool[np.ndarray, "swap batch"]
) -> tuple[float, Float[np.ndarray, "swap batch"]]:
    """The mean of -log(the total probability of the right swaps), and its gradient. No right swap is preferred."""
    log_total, policy = _normalised(logits)
    log_right, target = _normalised(np.where(right, logits, -np.inf))
    return float((log_total - log_right).mean()), (policy - target) / logits.shape[1]


def _normalised(
    logits: Float[np.ndarray, "swap batch"],
) -> tuple[Float[np.ndarray, " batch"], Float[np.ndarray, "swap batch"]]:
    top = logits.max(axis=0)
    weights = np.exp(np.maximum(logits - top, LEAST_EXPONENT))
    total = weights.sum(axis=0)
    return top + np.log(total), weights / total


class Imitator:
    """Adam on a copy of an agent's weights, which lie in one flat vector."""

    def __init__(self, start: Agent, device: str = "cpu") -> None:
        self._start, self._device, self._architecture = start, device, start.network.architecture
        weights = start.network.weights()
        check_finite(weights)
        self._flat = np.concatenate([array.ravel() for array in weights.values()], dtype=np.float32)
        parts = np.split(self._flat, np.cumsum([array.size for array in weights.values()])[:-1])
        self._weights = {name: part.reshape(weights[name].shape) for name, part in zip(weights, parts, strict=True)}
        self._mean, self._square = np.zeros((2, len(self._flat)), np.float32)
        self._is_folded = device == "cpu" and architecture_obstacle(self._architecture) is None
        self._forward = (
            folded_forward if self._is_folded else autograd_forward(self._architecture, self._weights, device)
        )
        self.steps = 0

    def update(self, tokens: Int[np.ndarray, "batch length"], learning_rate: float) -> tuple[float, float]:
        """Take one step on unsorted permutations. Returns the loss and the accuracy on them before it."""
        right = np.ascontiguousarray(descents(tokens).T)
        with np.errstate(all="ignore"):  # divergence is reported below
            logits, backward = self._forward(self._weights, tokens)
            loss, d_logits = imitation_loss(logits, right)
            self._adam(np.concatenate([each.ravel() for each in backward(d_logits).values()]), learning_rate)
        if not (math.isfinite(loss) and np.isfinite(self._flat).all()):
            raise TrainingDiverged(
                f"training diverged by step {self.steps:,}: the weights or gradients are no longer finite. "
                f"Lower learning_rate (it is {learning_rate:g})."
            )
        return loss, float(right[logits.argmax(axis=0), np.arange(len(tokens))].mean())

    def _adam(self, gradient: Float[np.ndarray, " weights"], learning_rate: float) -> None:
        self.steps += 1
        first, second = _BETAS
        gradient *= _MAX_GRAD_NORM / max(float(np.linalg.norm(gradient)), _MAX_GRAD_NORM)
        self._mean += (1 - first) * (gradient - self._mean)
        self._square += (1 - second) * (gradient * gradient - self._square)
        size = np.sqrt(self._square / (1 - second**self.steps)) + _EPSILON
        self._flat -= learning_rate / (1 - first**self.steps) * self._mean / size

    def network(self) -> Network:
        """A copy of the weights as they are now."""
        return Network(self._architecture, {name: array.copy() for name, array in self._weights.items()})

    def agent(self, method: str, seed: int, settings: dict[str, Any], history: dict[str, np.ndarray]) -> Agent:
        """The result. Its settings lie under the method's name, so that PPO never takes them for its own."""
        earlier, critic = self._start.training, self._start.critic_network
        training = Training(
            methods=(*earlier.methods, method),
            steps=self.steps,
            seed=seed,
            settings=earlier.settings | {method: settings | {"earlier_steps": earlier.steps}},
            engine="numpy" if self._is_folded else "torch",
            device=self._device,
            history=history,
        )
        return Agent(self.network(), training=training, critic=critic and critic.copy())
