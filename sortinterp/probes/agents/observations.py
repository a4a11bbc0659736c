"""The two observations: how ordered attention is, and whether the move is at its largest gap.

The arithmetic keeps inputs on the last axis, so that each step is one long loop.
"""

import math

import numpy as np
from jaxtyping import Bool, Float, Int

from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.models.folding import architecture_obstacle
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import read, untrained
from sortinterp.tasks.permutations import permutations

_NULL_INPUTS = 1024
_NULL_PARAMETERS = 2**24  # drawn for all the untrained agents of one null together
_standard_nulls: dict[tuple[Architecture, Adapter], np.ndarray] = {}


def inputs_last(array: np.ndarray) -> np.ndarray:
    """`array` with its first axis moved to the end."""
    return np.ascontiguousarray(np.moveaxis(array, 0, -1))


def order_agreement(
    ranks: Int[np.ndarray, "batch length"], scores: Float[np.ndarray, "batch head length"]
) -> Float[np.ndarray, "head batch"]:
    """The share of position pairs that `scores` orders as `ranks` does; a tie counts one half."""
    length = ranks.shape[1]
    tokens, rows = inputs_last(ranks.astype(np.int8)), inputs_last(scores)
    balance = np.zeros((scores.shape[1], len(ranks)), np.int16)
    for distance in range(1, length):
        left, right = rows[:, :-distance], rows[:, distance:]
        signs = (left > right).view(np.int8) - (left < right).view(np.int8)
        balance += (signs * np.sign(tokens[:-distance] - tokens[distance:])).sum(axis=1, dtype=np.int16)
    return balance / (length * (length - 1)) + 0.5


def gap_ranks(
    pattern: Float[np.ndarray, "batch head length"],
) -> tuple[Int[np.ndarray, "head swap batch"], Int[np.ndarray, "head swap batch"]]:
    """For each swap a, how many gaps lie strictly above p[a] - p[a+1], and how many strictly below."""
    rows = inputs_last(pattern)
    gaps = rows[:, :-1] - rows[:, 1:]
    above, below = np.zeros((2, *gaps.shape), np.int8)
    for other in range(gaps.shape[1]):
        above += gaps[:, other, None] > gaps
        below += gaps[:, other, None] < gaps
    return above, below


def top_k_credit(k: int, above: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """The chance that a gap is among the k largest, with `above` gaps over it and ties broken at random."""
    return np.minimum(np.maximum(k - above, np.zeros_like(above)), tied) / tied


def gap_credits(
    pattern: Float[np.ndarray, "batch head length"],
    actions: Int[np.ndarray, " batch"],
    correct_swaps: Bool[np.ndarray, "batch swap"],
) -> Float[np.ndarray, "2 4 head batch"]:
    """`top1`, `top2`, `top1_null` and `top2_null`: first for orientation +1, then for -1."""
    above, below = gap_ranks(pattern)
    tied = correct_swaps.shape[1] - above - below
    weights = inputs_last(correct_swaps).astype(float)
    weights /= weights.sum(axis=0)
    inputs = np.arange(len(actions))
    result = np.empty((2, 4, len(above), len(actions)))
    for side, ahead in enumerate([above, below]):
        for k in (1, 2):
            credit = top_k_credit(k, ahead, tied)
            result[side, k - 1] = credit[:, actions, inputs]
            result[side, k + 1] = np.einsum("hsb,sb->hb", credit, weights)
    return result


def orientation(raw_order: float) -> int:
    """+1 where attention rises with the token, -1 where it falls. Rounding does not tip an exact half."""
    return 1 if raw_order >= 0.5 - 1e-12 else -1


def best_head(raw_order: Float[np.ndarray, " head"]) -> int:
    """The index of the head with the highest `order`; the first, where only rounding parts them."""
    return int(np.abs(raw_order - 0.5).round(12).argmax())


def is_correct(
    ranks: Int[np.ndarray, "batch length"], actions: Int[np.ndarray, " batch"]
) -> Bool[np.ndarray, " batch"]:
    """Whether each chosen pair is out of order."""
    inputs = np.arange(len(ranks))
    return ranks[inputs, actions] > ranks[inputs, actions + 1]


def raw_orders(model: AdaptedModel, ranks: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, " head"]:
    """Each head's `raw_order` over permutations."""
    items = slice(len(model.adapter.prefix), None)
    readings = read(model, model.adapter.tokens(ranks))
    totals = [order_agreement(ranks[each.rows], each.scores[..., items]).sum(axis=1) for each in readings]
    return np.sum(totals, axis=0) / len(ranks)


def untrained_orders(
    model: AdaptedModel, ranks: Int[np.ndarray, "batch length"] | None = None
) -> Float[np.ndarray, "agent head"]:
    """The `order` of each head of seeded untrained agents of the model's shape, on `ranks` or the standard inputs."""
    architecture, adapter = shape = model.network.architecture, model.adapter
    if ranks is not None:
        return _untrained_orders(architecture, adapter, ranks)
    if shape not in _standard_nulls:  # threads that race here store equal values
        samples = None if math.factorial(adapter.max_length) <= _NULL_INPUTS else _NULL_INPUTS
        _standard_nulls[shape] = _untrained_orders(*shape, permutations(adapter.max_length, samples=samples))
    return _standard_nulls[shape]


def _untrained_orders(
    architecture: Architecture, adapter: Adapter, ranks: Int[np.ndarray, "batch length"]
) -> Float[np.ndarray, "agent head"]:
    if len(ranks) > _NULL_INPUTS:
        ranks = np.random.default_rng(0).choice(ranks, _NULL_INPUTS, replace=False)
    parameters = sum(map(math.prod, architecture.parameter_shapes().values()))
    most = 16 if architecture_obstacle(architecture) else 64
    seeds = range(np.clip(_NULL_PARAMETERS // parameters, 4, most))
    raw = np.array([raw_orders(untrained(architecture, adapter, seed), ranks) for seed in seeds])
    return np.maximum(raw, 1 - raw)
