"""Gradient clipping and Adam, over the actor and the critic together.

The kernel has an Adam of its own so that a matrix can be stepped a panel at a time, as its gradient is formed: the
optimiser is half of a wide agent's time even so (`benchmarks/kernel_profile.py`). The tests hold it to
`torch.optim.Adam`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sortinterp.training.ppo.kernel.compiling import compiled, inlined
from sortinterp.training.ppo.kernel.memory import Adam
from sortinterp.training.ppo.kernel.simd import LANES, Vector, fma, load, sqrt, store
from sortinterp.training.ppo.settings import ADAM_BETAS, ADAM_EPSILON, CLIP_EPSILON

_BETA_1, _BETA_2 = ADAM_BETAS


class StepConstants(NamedTuple):
    """With the clip and both bias corrections in these, a weight costs one root and half a division."""

    first_share: np.float32
    second_share: np.float32
    epsilon: np.float32
    rate: np.float32


@compiled
def step_constants(number: int, learning_rate: float, norm: float, max_norm: float) -> StepConstants:
    """The constants of step `number`, counted from 1, for a gradient of this norm."""
    clip = min(1.0, max_norm / (norm + CLIP_EPSILON))
    correction = np.sqrt(1 - _BETA_2 ** np.float64(number))
    return StepConstants(
        np.float32(clip * (1 - _BETA_1)),
        np.float32(clip * clip * (1 - _BETA_2)),
        np.float32(ADAM_EPSILON * correction),
        np.float32(-learning_rate * correction / (1 - _BETA_1 ** np.float64(number))),
    )


@compiled
def step_weights(adam: Adam, constants: StepConstants, start: int, gradient: Float[np.ndarray, " size"]) -> None:
    """Step the weights from `start` on. Two vectors share a division, since the divider is the bottleneck."""
    for at in range(0, len(gradient), 2 * LANES):
        first, second = start + at, start + at + LANES
        mean, root = _moments(adam, constants, first, load(gradient, at))
        other_mean, other_root = _moments(adam, constants, second, load(gradient, at + LANES))
        shared = constants.rate / (root * other_root)
        store(adam.weights, first, fma(mean * other_root, shared, load(adam.weights, first)))
        store(adam.weights, second, fma(other_mean * root, shared, load(adam.weights, second)))


@inlined
def _moments(adam: Adam, constants: StepConstants, at: int, grad: Vector) -> tuple[Vector, Vector]:
    mean = fma(load(adam.first_moments, at), _BETA_1, grad * constants.first_share)
    square = fma(load(adam.second_moments, at), _BETA_2, grad * grad * constants.second_share)
    store(adam.first_moments, at, mean)
    store(adam.second_moments, at, square)
    return mean, sqrt(square) + constants.epsilon
