"""A one-layer, one-head agent as a table of votes, and the order that those votes hold."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from sortinterp.lazy import pd
from sortinterp.models.adapter import Adapter
from sortinterp.models.agent import Agent, as_agent
from sortinterp.models.architecture import Architecture
from sortinterp.models.folding import Folded, fold, folding_obstacle
from sortinterp.models.protocol import chunks
from sortinterp.probes.hooks import untrained
from sortinterp.probes.tables import tidy
from sortinterp.result import Result, number
from sortinterp.tasks.inputs import for_one_or_many
from sortinterp.tasks.swap import SwapTask

MAX_VOTES = 2**25
_MOST_EXPONENT = 600  # exp of more would overflow once it is multiplied and summed
_NULL_AGENTS = 32
_NULL_WORK = 2**24  # parameters and votes, over all the untrained agents


@dataclass(frozen=True, repr=False, eq=False)
class Votes(Result):
    """What each item, at each position, adds to each action. The action with the greatest sum is the agent's choice.

    Attributes:
        table: `[last token, token, position, action]`. Summed over an input's positions, it gives the logits times
            the softmax's denominator, which is positive.
        code: `[last token, token]`: the leading component of how a token's vote depends on its position. Its sign is
            chosen so that it mostly rises, and it is NaN for the last token itself.
        share: For each last token, the share of that dependence that the leading component holds.
        order: `vote_order`: the share of token pairs that `code` ranks as their values, averaged over last tokens.
        order_null: The same for untrained agents of this shape. Both are None where tokens have no order to hold.
        agent: The agent that votes.
    """

    table: Float[np.ndarray, "last token position action"]
    code: Float[np.ndarray, "last token"]
    share: Float[np.ndarray, " last"]
    order: float | None
    order_null: float | None
    agent: Agent

    def tally(self, sequence: Any) -> Float[np.ndarray, "*batch action"]:
        """The votes for each action, summed over the items of one sequence, or of each of a batch."""

        def summed(values: np.ndarray) -> np.ndarray:
            tokens = self.agent.adapter.indices(values)
            return np.add.reduce([self.table[tokens[:, -1], column, at] for at, column in enumerate(tokens.T)])

        return for_one_or_many(summed, sequence)

    def to_frame(self) -> pd.DataFrame:
        """The table with a row for each vote: `last`, `token`, `position`, `action` and `vote`."""
        axes = zip(["last", "token", "position", "action"], self.table.shape, strict=True)
        return tidy([{name: np.arange(size)} for name, size in axes], vote=self.table.copy())

    def _sentences(self) -> list[str]:
        words = [
            "Each item adds a vote to each move's score, and the agent makes the move with the greatest sum.",
            f".table has shape {self.table.shape}: the input's last token, the item's token, its position, the move.",
        ]
        if self.order is not None and self.order_null is not None:
            words.append(
                f"The share of pairs of items that the votes put in order (vote_order) is {number(self.order)}, "
                f"against a baseline of {number(self.order_null)} for untrained agents."
            )
        return words


def votes(model: Any) -> Votes:
    """The exact table of votes of an agent with one attention-only layer and one head.

    Unlike attention, it shows the order of the tokens whether the agent keeps that in its QK or in its OV circuit.

    Example:
        >>> table = si.votes(si.reference_agent(length=4))
        >>> int(table.tally([0, 3, 1, 2]).argmax()), table.order
        (1, 1.0)
    """
    agent = as_agent(model)
    if obstacle := votes_obstacle(agent):
        raise ValueError(
            f"this agent has no table of votes: {obstacle}. Votes need one attention-only layer with one head. "
            "sortinterp.explain describes any agent from its choices."
        )
    table, (order, null) = vote_table(fold(agent)), vote_orders(agent)
    items = agent.length if order is not None else 0
    return Votes(table, *_leading_codes(table[:items, :items]), order, null, agent)


def votes_obstacle(agent: Agent) -> str | None:
    """Why the agent has no table of votes, or None if it has one."""
    if obstacle := folding_obstacle(agent):
        return obstacle
    if (heads := agent.network.architecture.n_heads) > 1:
        return f"it has {heads} heads"
    if (size := agent.task.n_tokens**2 * agent.length * agent.task.n_actions) > MAX_VOTES:
        return f"it would hold {size:,} numbers, and the limit is {MAX_VOTES:,}"
    if np.ptp(_scores(Folded.from_weights(agent.network.weights())), axis=(1, 2)).max() > 2 * _MOST_EXPONENT:
        return "its attention scores differ by too much for their exponentials to be held as floats"
    return None


def vote_orders(agent: Agent) -> tuple[float, float] | tuple[None, None]:
    """`vote_order` and its baseline. They are None without votes, or without two tokens to rank beside the last."""
    if not isinstance(agent.task, SwapTask) or agent.length < 3 or votes_obstacle(agent):
        return None, None
    return _order(fold(agent)), _untrained_order(agent.network.architecture, agent.adapter)


def vote_table(folded: Folded) -> Float[np.ndarray, "last token position action"]:
    """The votes of a one-head agent. Where exp would overflow, a last token's votes are scaled by one factor."""
    scores, tokens = _scores(folded), folded.n_tokens
    low, high = scores.min(axis=(1, 2), keepdims=True), scores.max(axis=(1, 2), keepdims=True)
    scores = scores - np.where(np.maximum(-low, high) > _MOST_EXPONENT, (low + high) / 2, 0)
    table = folded.direct[:, None, None] + (folded.ov[0, :tokens, None] + folded.ov[0, tokens:])
    table *= np.exp(scores)[..., None]
    return table


def _scores(folded: Folded) -> Float[np.ndarray, "last token position"]:
    return folded.qk[0, :, : folded.n_tokens, None] + folded.qk[0, :, None, folded.n_tokens :]


def _leading_codes(
    table: Float[np.ndarray, "last token position action"],
) -> tuple[Float[np.ndarray, "last token"], Float[np.ndarray, " last"]]:
    """For each last token, the leading token code of the token-by-position interaction, and its share of that."""
    items = len(table)
    codes, shares, is_other = np.full((items, items), np.nan), np.zeros(items), ~np.eye(items, dtype=bool)
    for lasts in chunks(items, table[:1].size, budget=2**18):
        interaction = table[lasts, :, :-1][is_other[lasts]].reshape(-1, items - 1, items - 1, table.shape[-1])
        sizes = np.abs(interaction).max(axis=(1, 2, 3), keepdims=True)
        interaction /= np.where(sizes, sizes, 1)
        for axis in (3, 1, 2):
            interaction -= interaction.mean(axis=axis, keepdims=True)
        unfolded = interaction.reshape(len(interaction), items - 1, -1)
        # The left singular vectors are the eigenvectors of this small matrix.
        powers, vectors = np.linalg.eigh(unfolded @ unfolded.transpose(0, 2, 1))
        is_real = powers[:, -1] >= 1e-26  # else it is only rounding, as under uniform attention: every pair is a tie
        signs = np.where(_rising_share(vectors[..., -1]) >= 0.5, 1, -1)
        signs[~is_real] = 0
        codes[lasts][is_other[lasts]] = (vectors[..., -1] * signs[:, None]).ravel()
        np.divide(powers[:, -1], powers.sum(axis=1), out=shares[lasts], where=is_real)
    return codes, shares


def _rising_share(codes: Float[np.ndarray, "last token"]) -> Float[np.ndarray, " last"]:
    """The share of token pairs in which the greater token has the greater code; a tie counts one half."""
    smaller, greater = np.triu_indices(codes.shape[1], k=1)
    return (np.sign(codes[:, greater] - codes[:, smaller]).mean(axis=1) + 1) / 2


def _order(folded: Folded) -> float:
    items = folded.length  # the blank of a hidden item has no place in the order
    codes, _ = _leading_codes(vote_table(folded)[:items, :items])
    return float(_rising_share(codes[~np.isnan(codes)].reshape(items, -1)).mean())


@functools.lru_cache(maxsize=256)
def _untrained_order(architecture: Architecture, adapter: Adapter) -> float:
    work = architecture.n_parameters + architecture.d_vocab**2 * architecture.n_ctx * architecture.d_vocab_out
    seeds = range(np.clip(_NULL_WORK // work, 4, _NULL_AGENTS))
    return float(np.mean([_order(fold(untrained(architecture, adapter, seed))) for seed in seeds]))
