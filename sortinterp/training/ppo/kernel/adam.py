"""Gradient clipping and Adam, over the actor and the critic together.

The gradient of a head's matrix is `left.T @ right` for two thin factors that `unfold` leaves behind. It is not
written out whole: its norm follows from the factors, and a panel of rows at a time is formed in the first-level cache
as Adam reaches it. So a step makes one pass over the large arrays. Where there are many tokens or actions for the
width, the factors are not thin, and the gradient is written out after all.

That is why the kernel has an Adam of its own: the optimiser is half of a wide agent's time even so
(`benchmarks/kernel_profile.py`). The tests hold it to `torch.optim.Adam`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sortinterp.models.architecture import Architecture
from sortinterp.training.ppo.kernel.compiling import compiled, inlined
from sortinterp.training.ppo.kernel.memory import Adam, Network, Workspace
from sortinterp.training.ppo.kernel.one_layer import gradient_factors
from sortinterp.training.ppo.kernel.products import dot, multiply, multiply_transposed
from sortinterp.training.ppo.kernel.simd import LANES, Vector, fma, load, sqrt, store
from sortinterp.training.ppo.settings import ADAM_BETAS, ADAM_EPSILON, CLIP_EPSILON

_BETA_1, _BETA_2 = ADAM_BETAS


class StepConstants(NamedTuple):
    """With the clip and both bias corrections in these, a weight costs one root and half a division."""

    first_share: np.float32
    second_share: np.float32
    epsilon: np.float32
    rate: np.float32


def factored_rank(shape: Architecture) -> int:
    """The most rows that a factor has, or 0 if this network's gradient is better written out."""
    rank = max(shape.d_vocab, shape.d_vocab_out)
    return rank if rank <= 64 else 0


@compiled
def step(work: Workspace, number: int, learning_rate: float) -> bool:
    """Take step `number`, counted from 1, and say whether the gradient was finite."""
    norm = np.sqrt(_squared_norm(work.actor) + _squared_norm(work.critic))
    clip = min(1.0, work.settings.max_grad_norm / (norm + CLIP_EPSILON))
    correction = np.sqrt(1 - _BETA_2 ** np.float64(number))
    constants = StepConstants(
        np.float32(clip * (1 - _BETA_1)),
        np.float32(clip * clip * (1 - _BETA_2)),
        np.float32(ADAM_EPSILON * correction),
        np.float32(-learning_rate * correction / (1 - _BETA_1 ** np.float64(number))),
    )
    _step_network(work.actor, work, constants)
    _step_network(work.critic, work, constants)
    return np.isfinite(norm)


@inlined
def _factored(net: Network) -> int:
    """How many matrices have their gradient only as factors: all or none."""
    return 4 * len(net.weights.w_o) if net.grams.size else 0


@compiled
def _squared_norm(net: Network) -> float:
    """|left.T @ right|^2 is the sum of the elementwise product of the factors' Gram matrices."""
    grams, gradient, heads = net.grams, net.gradient, len(net.weights.w_o)
    for matrix in range(_factored(net), 4 * heads):
        left, right = gradient_factors(net, matrix)
        out = gradient.w_qkv[matrix // 3, matrix % 3] if matrix < 3 * heads else gradient.w_o[matrix - 3 * heads]
        multiply(out, left.T, right, False)
    square = np.float64(dot(net.formed_gradient, net.formed_gradient))
    for matrix in range(_factored(net)):
        left, right = gradient_factors(net, matrix)
        rank, part = len(left), 0.0
        multiply_transposed(grams[0][:rank], left, left, False)
        multiply_transposed(grams[1][:rank], right, right, False)
        for row in range(rank):
            for column in range(rank):
                part += grams[0, row, column] * grams[1, row, column]
        square += abs(part)  # rounding can take it below zero
    return square


@compiled
def _step_network(net: Network, work: Workspace, constants: StepConstants) -> None:
    step_weights(work.adam, constants, net.start, net.formed_gradient)
    start = net.start + len(net.formed_gradient)
    for matrix in range(_factored(net)):
        left, right = gradient_factors(net, matrix)
        panel = work.panel_by_d_head if matrix < 3 * len(net.weights.w_o) else work.panel_by_d_model
        for top in range(0, left.shape[1], len(panel)):
            rows = panel[: left.shape[1] - top]
            multiply(rows, left.T[top:], right, False)
            step_weights(work.adam, constants, start, work.panel[: rows.size])
            start += rows.size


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
