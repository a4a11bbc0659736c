"""Folding a one-layer agent into three small tables, from which its output follows at any width in O(length^2)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.architecture import Architecture
from sortinterp.models.network import check_finite
from sortinterp.models.protocol import AdaptedModel, chunks


def softmax(scores: Float[np.ndarray, "*batch options"]) -> Float[np.ndarray, "*batch options"]:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Folded:
    """The tables, in float64. A `source` is a token (the first `n_tokens`) or a position (the rest).

    Attributes:
        qk: The attention score that the last position, holding a given token, gives to each source.
        ov: What attending wholly to a source adds to each output.
        direct: What the last token and the biases add to each output.
    """

    qk: Float[np.ndarray, "head token source"]
    ov: Float[np.ndarray, "head source output"]
    direct: Float[np.ndarray, "token output"]

    @classmethod
    def from_weights(cls, weights: Mapping[str, np.ndarray]) -> Folded:
        check_finite(weights)
        w = {name.rpartition(".")[2]: array.astype(np.float64) for name, array in weights.items()}
        sources = np.vstack([w["W_E"], w["W_pos"]])
        last = w["W_E"] + w["W_pos"][-1]
        queries = last @ w["W_Q"] + w["b_Q"][:, None]
        keys = sources @ w["W_K"]  # b_K shifts a whole row of scores, which softmax ignores
        readout = w["W_O"] @ w["W_U"]
        return cls(
            qk=queries @ keys.transpose(0, 2, 1) / np.sqrt(keys.shape[-1]),
            ov=sources @ (w["W_V"] @ readout),
            direct=(last + w["b_O"]) @ w["W_U"] + np.einsum("hk,hka->a", w["b_V"], readout) + w["b_U"],
        )

    @property
    def n_tokens(self) -> int:
        return len(self.direct)

    @property
    def length(self) -> int:
        return self.ov.shape[1] - self.n_tokens

    def scores(self, tokens: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, "batch head length"]:
        """The last row of attention scores, up to a constant for each row."""
        last = tokens[:, -1]
        return (self.qk[:, last[:, None], tokens] + self.qk[:, last, self.n_tokens :]).transpose(1, 0, 2)

    def logits_given(
        self, tokens: Int[np.ndarray, "batch length"], pattern: Float[np.ndarray, "batch head length"]
    ) -> Float[np.ndarray, "batch output"]:
        """The output for `tokens`, if the last attention row were `pattern`."""
        batch, heads, _ = pattern.shape
        # A token that is repeated gets the attention of all its positions.
        cells = self.n_tokens * np.arange(batch * heads).reshape(batch, heads, 1) + tokens[:, None]
        by_token = np.bincount(cells.ravel(), pattern.ravel(), batch * heads * self.n_tokens).reshape(batch, heads, -1)
        by_source = np.concatenate([by_token, pattern], axis=2).reshape(len(tokens), -1)
        return self.direct[tokens[:, -1]] + by_source @ self.ov.reshape(by_source.shape[1], -1)

    def logits(self, tokens: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, "batch output"]:
        """The output for `tokens`."""
        parts = (
            tokens[rows] for rows in chunks(len(tokens), len(self.qk) * max(self.length, self.n_tokens), budget=2**17)
        )
        return np.concatenate([self.logits_given(part, softmax(self.scores(part))) for part in parts])


def architecture_obstacle(architecture: Architecture) -> str | None:
    """Why models of this architecture cannot be folded, or None if they can."""
    if architecture.n_layers != 1:
        return f"it has {architecture.n_layers} layers"
    if architecture.d_mlp is not None:
        return "it has an MLP"
    if architecture.normalization_type is not None:
        return f"it has a norm ({architecture.normalization_type})"
    if architecture.options:
        return f"its config sets {', '.join(architecture.options)}"
    return None


def folding_obstacle(model: AdaptedModel) -> str | None:
    """Why the tables cannot stand in for `model` as it is now, or None if they can.

    Once the user has held the real model, it may have been changed in any way, so the tables are run against it.
    """
    if not model.has_network:
        return "it is a function, with no weights"
    network, adapter = model.network, model.adapter
    architecture = network.architecture
    if obstacle := architecture_obstacle(architecture):
        return obstacle
    reads_a_row = adapter.token_ids == tuple(range(len(adapter.vocab))) and adapter.min_length == architecture.n_ctx
    outputs_actions = adapter.last_only and adapter.columns == tuple(range(architecture.d_vocab_out))
    if not (reads_a_row and outputs_actions) or adapter.temperature != 1:
        return "it does not read a bare row of tokens and output only an action"
    if not network.is_built:
        return None
    return network.alteration(shortcut=lambda tokens: Folded.from_weights(network.weights()).logits(tokens)[:, None])


def fold(model: AdaptedModel) -> Folded:
    """The tables of the model's current weights, for the tokens of its task."""
    if obstacle := folding_obstacle(model):
        raise ValueError(
            f"this model cannot be folded: {obstacle}. "
            "Folding needs an agent with one attention-only layer, learned positions, no norm and no hooks."
        )
    weights = model.network.weights()
    return Folded.from_weights(weights | {"embed.W_E": weights["embed.W_E"][: len(model.adapter.vocab)]})
