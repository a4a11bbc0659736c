"""Fitting the numbers of a short description to an agent's choices, by maximum likelihood."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from sortinterp.tasks.swap import SwapTask

Tokens = Int[np.ndarray, "batch length"]
Choices = Int[np.ndarray, " batch"]
Scores = Float[np.ndarray, "action batch"]  # inputs last, so that each step is one long loop
Backward = Callable[[Scores], Sequence[np.ndarray]]

_PRIOR_VARIANCE = 50.0  # of each number: wide, and only there to keep a perfect fit finite
_ITERATIONS = 250


class Linear(NamedTuple):
    """Scores `key[g, x] @ readout + bias[g]`, where g is the last item, or always 0 if there is one group."""

    key: Float[np.ndarray, "group token"]
    readout: Float[np.ndarray, "position action"]
    bias: Float[np.ndarray, "group action"]


class Weighted(NamedTuple):
    """Scores `left[left item] + right[right item] + bias[action]`, among the correct moves."""

    left: Float[np.ndarray, " item"]
    right: Float[np.ndarray, " item"]
    bias: Float[np.ndarray, " action"]


def moved_positions(task: SwapTask) -> Int[np.ndarray, "action 2"]:
    """The first and the last position that each move changes. They hold its left item and its right item."""
    is_moved = task.table != np.arange(task.length)
    return np.stack([is_moved.argmax(axis=1), task.length - 1 - is_moved[:, ::-1].argmax(axis=1)], axis=1)


def trusted_states(task: SwapTask, seen: Tokens) -> Tokens:
    """The order of the tokens as they are seen. A blank counts as being in its place, and ties keep their order."""
    values = np.where(seen == task.length, np.arange(task.length), seen)
    return values.argsort(axis=1, kind="stable").argsort(axis=1)


def fit_weighted(task: SwapTask, seen: Tokens, choices: Choices) -> Weighted:
    states = trusted_states(task, seen)
    correct = task.correct(states)
    usable = correct[np.arange(len(states)), choices]  # no numbers would make this rule take a wrong move
    lefts, rights = (np.ascontiguousarray(states[usable][:, side].T) for side in moved_positions(task).T)
    barred = np.ascontiguousarray(np.where(correct[usable], 0, -np.inf).T)

    def forward(left: np.ndarray, right: np.ndarray, bias: np.ndarray) -> tuple[Scores, Backward]:
        def backward(grad: Scores) -> list[np.ndarray]:
            return [*(np.bincount(items.ravel(), grad.ravel(), task.length) for items in (lefts, rights)), grad.sum(1)]

        return left[lefts] + right[rights] + bias[:, None] + barred, backward

    start = [np.zeros(task.length), np.zeros(task.length), np.zeros(task.n_actions)]
    return Weighted(*_maximise_likelihood(forward, start, choices[usable]))


def fit_local(task: SwapTask, seen: Tokens, choices: Choices) -> Linear:
    """A linear description in which each move reads only its own left and right item."""
    (first, last), actions = moved_positions(task).T, np.arange(task.n_actions)
    readout = np.zeros((task.length, task.n_actions))
    readout[last, actions], readout[first, actions] = -1, 1
    key = np.append(np.linspace(-1, 1, task.length), np.zeros(task.n_tokens - task.length))
    return fit_linear(Linear(key[None], readout, np.zeros((1, task.n_actions))), seen, choices, free=readout != 0)


def by_last_item(fit: Linear) -> Linear:
    """The same scores, with a copy of the key and the bias for each last item."""
    tokens = fit.key.shape[1]
    return Linear(fit.key.repeat(tokens, axis=0), fit.readout, fit.bias.repeat(tokens, axis=0))


def fit_linear(
    start: Linear, seen: Tokens, choices: Choices, free: Bool[np.ndarray, "position action"] | bool = True
) -> Linear:
    """The likeliest numbers near `start`. Only the `free` entries of the read-out move."""
    groups = seen[:, -1] if len(start.key) > 1 else np.zeros(len(seen), np.int64)
    cells, in_group = np.ascontiguousarray(groups * start.key.shape[1] + seen.T), np.eye(len(start.key))[groups].T

    def forward(key: np.ndarray, readout: np.ndarray, bias: np.ndarray) -> tuple[Scores, Backward]:
        keys = key.ravel()[cells]

        def backward(grad: Scores) -> list[np.ndarray]:
            key_grad = np.bincount(cells.ravel(), (readout @ grad).ravel(), key.size)
            return [key_grad, keys @ grad.T * free, in_group @ grad.T]

        return readout.T @ keys + bias.T @ in_group, backward

    return Linear(*_maximise_likelihood(forward, start, choices))


def on_item_scale(fit: Linear, length: int) -> Linear:
    """The same choices, with keys that rise overall and span 0 to `length - 1`, so that they read beside the items."""
    items = fit.key[:, :length]
    rising = 1 if (items @ (np.arange(length) - (length - 1) / 2)).sum() >= 0 else -1
    origin, unit = rising * (rising * items).min(), rising * (np.ptp(items) or 1) / (length - 1)
    return Linear((fit.key - origin) / unit, fit.readout * unit, fit.bias + origin * fit.readout.sum(axis=0))


def _maximise_likelihood(
    forward: Callable[..., tuple[Scores, Backward]], start: Sequence[np.ndarray], choices: Choices
) -> list[np.ndarray]:
    """The tables under which a softmax of the scores makes `choices` likeliest."""
    chosen, ends = (choices, np.arange(len(choices))), np.cumsum([table.size for table in start])[:-1]

    def tables(flat: np.ndarray) -> list[np.ndarray]:
        return [part.reshape(table.shape) for part, table in zip(np.split(flat, ends), start, strict=True)]

    def loss_and_grad(flat: np.ndarray) -> tuple[float, np.ndarray]:
        scores, backward = forward(*tables(flat))
        scores -= scores.max(axis=0)
        grad = np.exp(scores)
        totals = grad.sum(axis=0)
        loss = np.log(totals).sum() - scores[chosen].sum() + flat @ flat / (2 * _PRIOR_VARIANCE)
        grad /= totals
        grad[chosen] -= 1
        return loss, np.concatenate([part.ravel() for part in backward(grad)]) + flat / _PRIOR_VARIANCE

    flat = np.concatenate([table.ravel() for table in start])
    with threadpool_limits(1):  # the products are too small to share out
        return tables(minimize(loss_and_grad, flat, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}).x)
