"""Gradient clipping and Adam, over the actor and the critic together."""

import numpy as np

from sortinterp.training.kernel.buffers import Adam
from sortinterp.training.kernel.compiling import compiled
from sortinterp.training.kernel.simd import LANES, WIDE, fma, load, load_wide, sqrt, store, total, zeros_like
from sortinterp.training.settings import ADAM_BETAS, ADAM_EPSILON, CLIP_EPSILON

_BETA_1, _BETA_2 = ADAM_BETAS


@compiled
def step(adam: Adam, number: int, learning_rate: float, max_grad_norm: np.float32) -> bool:
    """Take step `number`, counted from 1, and say whether the gradient was finite."""
    weights, gradient, first_moments, second_moments = adam
    even = odd = zeros_like(load_wide(gradient, 0))
    for at in range(0, len(gradient), 2 * WIDE):
        first, second = load_wide(gradient, at), load_wide(gradient, at + WIDE)
        even, odd = fma(first, first, even), fma(second, second, odd)
    norm = np.sqrt(total(even + odd))
    clip = min(1.0, max_grad_norm / (norm + CLIP_EPSILON))

    # The clip and both bias corrections go into the constants, which leaves one root and one division per weight.
    correction = np.sqrt(1 - _BETA_2 ** np.float64(number))
    rate, epsilon = -learning_rate * correction / (1 - _BETA_1 ** np.float64(number)), ADAM_EPSILON * correction
    first_share, second_share = clip * (1 - _BETA_1), clip * clip * (1 - _BETA_2)
    for at in range(0, len(weights), LANES):
        slope = load(gradient, at)
        mean = fma(load(first_moments, at), _BETA_1, slope * first_share)
        square = fma(load(second_moments, at), _BETA_2, slope * slope * second_share)
        store(first_moments, at, mean)
        store(second_moments, at, square)
        store(weights, at, fma(mean / (sqrt(square) + epsilon), rate, load(weights, at)))
    return np.isfinite(norm)
