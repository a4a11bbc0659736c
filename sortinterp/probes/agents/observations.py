"""The two observations as arithmetic on arrays. Inputs are on the last axis, so that each step is one long loop."""

import numpy as np
from jaxtyping import Bool, Float, Int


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
