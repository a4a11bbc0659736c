"""The two observations: how ordered attention is, and whether the move is at its largest gap.

The arithmetic keeps inputs on the last axis, so that each step is one long loop.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.models.adapter import Adapter
from sortinterp.models.agent import Agent
from sortinterp.models.architecture import Architecture
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import chosen_heads, read, untrained
from sortinterp.probes.inputs import draw_inputs, unsorted_starts
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SwapTask

Observations = Int[np.ndarray, "batch length"]

_NULL_INPUTS = 1024
_NULL_PARAMETERS = 2**24  # drawn for all the untrained agents of one null together
_standard_nulls: dict[tuple[Architecture, Adapter, SwapTask], np.ndarray] = {}


def inputs_last(array: np.ndarray) -> np.ndarray:
    """`array` with its first axis moved to the end."""
    return np.ascontiguousarray(np.moveaxis(array, 0, -1))


def order_agreement(
    observations: Observations, scores: Float[np.ndarray, "batch head length"]
) -> Float[np.ndarray, "head batch"]:
    """The share of position pairs that `scores` orders as the tokens do; a tie in the scores counts one half.

    Only pairs that show two different items count. An input with no such pair gets NaN.
    """
    length = observations.shape[1]
    tokens, rows = inputs_last(observations.astype(np.int8)), inputs_last(scores)
    is_item = tokens < length  # the blank is the token `length`
    balance, pairs = np.zeros((scores.shape[1], len(observations)), np.int16), np.zeros(len(observations), np.int16)
    for apart in range(1, length):
        left, right = rows[:, :-apart], rows[:, apart:]
        by_score = (left > right).view(np.int8) - (left < right).view(np.int8)
        by_token = np.sign(tokens[:-apart] - tokens[apart:]) * (is_item[:-apart] & is_item[apart:])
        balance += (by_score * by_token).sum(axis=1, dtype=np.int16)
        pairs += np.abs(by_token).sum(axis=0, dtype=np.int16)
    return balance / np.where(pairs, 2 * pairs, np.nan) + 0.5


def gap_credits(
    pattern: Float[np.ndarray, "batch head length"],
    actions: Int[np.ndarray, " batch"],
    correct: Bool[np.ndarray, "batch swap"],
    swaps: Int[np.ndarray, "swap 2"] | None,
) -> Float[np.ndarray, "2 4 head batch"]:
    """`top1`, `top2`, `top1_null` and `top2_null`: first for orientation +1, then for -1.

    The gap of a swap of i and j is p[i] - p[j], and tied gaps share their credit. Without `swaps`, all are NaN.
    """
    result = np.full((2, 4, pattern.shape[1], len(actions)), np.nan)
    if swaps is None:
        return result
    rows, is_right, inputs = inputs_last(pattern), inputs_last(correct), np.arange(len(actions))
    count = partial(np.sum, axis=-2, dtype=np.int16)
    gaps, n_right = rows[:, swaps[:, 0]] - rows[:, swaps[:, 1]], count(is_right)
    for side, oriented in enumerate([gaps, -gaps]):
        is_first = oriented == oriented.max(axis=1, keepdims=True)
        is_second = oriented == np.where(is_first, -np.inf, oriented).max(axis=1, keepdims=True)
        firsts, seconds = count(is_first), count(is_second)
        chosen = [each[:, actions, inputs] for each in (is_first, is_second)]
        at_random = [count(each & is_right) / n_right for each in (is_first, is_second)]
        for place, (first, second) in [(0, chosen), (2, at_random)]:
            result[side, place] = top = first / firsts
            result[side, place + 1] = np.where(firsts > 1, 2 * top, first + second / np.maximum(seconds, 1))
    return result


def orientation(raw_order: float) -> int:
    """+1 where attention rises with the token, -1 where it falls. Rounding does not tip an exact half."""
    return -1 if raw_order < 0.5 - 1e-12 else 1


def best_head(raw_order: Float[np.ndarray, " head"]) -> int:
    """The index of the head with the highest `order`; the first, where only rounding parts them."""
    return int(np.abs(raw_order - 0.5).round(12).argmax())


class RunningMean:
    """The mean over the last axis of the arrays added, without their NaNs; NaN where there is nothing else."""

    def __init__(self) -> None:
        self._sum, self._count = np.zeros(()), np.zeros(())

    def add(self, values: Float[np.ndarray, "*axes batch"]) -> None:
        total, count = values.sum(axis=-1), values.shape[-1]
        if np.isnan(total).any():
            total, count = np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1)
        self._sum, self._count = self._sum + total, self._count + count

    @property
    def value(self) -> Float[np.ndarray, "*axes"]:
        return self._sum / np.where(self._count, self._count, np.nan)


def raw_orders(model: AdaptedModel, observations: Observations) -> Float[np.ndarray, " head"]:
    """Each head's `raw_order`."""
    mean, length = RunningMean(), observations.shape[1]
    for each in read(model, model.adapter.lay_out(observations)):
        mean.add(order_agreement(observations[each.rows], each.scores[..., -length:]))
    return mean.value


def ordered_head(
    agent: Agent, layer: int | None = None, head: int | None = None, observations: Observations | None = None
) -> tuple[int, float]:
    """The best-ordered head that `layer` and `head` allow, as an index into `head_labels`, and its `raw_order`."""
    allowed = chosen_heads(agent, layer, head)
    raw = raw_orders(agent, unsorted_starts(agent).observations if observations is None else observations)
    index = allowed[best_head(raw[allowed])]
    return index, float(raw[index])


def untrained_agents(agent: Agent) -> Iterator[AdaptedModel]:
    """The seeded models of the agent's shape over which its baselines are averaged: 64, or fewer if they are costly."""
    architecture = agent.network.architecture
    count = np.clip(_NULL_PARAMETERS // architecture.n_parameters, 4, 16 if architecture_obstacle(architecture) else 64)
    return (untrained(architecture, agent.adapter, seed) for seed in range(count))


def untrained_orders(agent: Agent, observations: Observations | None = None) -> Float[np.ndarray, "agent head"]:
    """The `order` of each head of `untrained_agents`, on up to 1,024 of `observations` or of the task's own."""
    if observations is None:
        key = agent.network.architecture, agent.adapter, agent.swap_task
        if key not in _standard_nulls:  # threads that race here store equal values
            is_listed = math.factorial(agent.length) <= _NULL_INPUTS and not agent.task.is_noisy
            drawn = draw_inputs(agent, np.random.default_rng(0), _NULL_INPUTS)
            _standard_nulls[key] = untrained_orders(agent, permutations(agent.length) if is_listed else drawn)
        return _standard_nulls[key]
    if len(observations) > _NULL_INPUTS:
        observations = np.random.default_rng(0).choice(observations, _NULL_INPUTS, replace=False)
    raw = np.array([raw_orders(each, observations) for each in untrained_agents(agent)])
    return np.maximum(raw, 1 - raw)
