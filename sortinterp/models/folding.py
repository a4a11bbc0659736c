"""Folding a one-layer agent into three small tables, from which its output follows at any width in O(length^2)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.adapter import Adapter
from sortinterp.models.architecture import Architecture
from sortinterp.models.network import check_finite
from sortinterp.models.protocol import AdaptedModel, chunks


def softmax(scores: Float[np.ndarray, "*batch options"]) -> Float[np.ndarray, "*batch options"]:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Folded:
    """The tables, in float64. A `source` is a token (the first `length`) or a position (the rest).

    Attributes:
        qk: The attention score that the last position, holding a given token, gives to each source.
        ov: What attending wholly to a source adds to each output.
        direct: What the last token and the biases add to each output.
    """

    qk: Float[np.ndarray, "head length source"]
    ov: Float[np.ndarray, "head source output"]
    direct: Float[np.ndarray, "length output"]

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
    def length(self) -> int:
        return len(self.direct)

    def scores(self, tokens: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, "batch head length"]:
        """The last row of attention scores, up to a constant for each row."""
        last = tokens[:, -1]
        return (self.qk[:, last[:, None], tokens] + self.qk[:, last, self.length :]).transpose(1, 0, 2)

    def logits_given(
        self, tokens: Int[np.ndarray, "batch length"], pattern: Float[np.ndarray, "batch head length"]
    ) -> Float[np.ndarray, "batch output"]:
        """The output for permutations `tokens`, if the last attention row were `pattern`."""
        by_token = np.empty(pattern.shape)
        np.put_along_axis(by_token, tokens[:, None], pattern, axis=2)
        by_source = np.concatenate([by_token, pattern], axis=2).reshape(len(tokens), -1)
        return self.direct[tokens[:, -1]] + by_source @ self.ov.reshape(by_source.shape[1], -1)

    def logits(self, tokens: Int[np.ndarray, "batch length"]) -> Float[np.ndarray, "batch output"]:
        """The output for permutations `tokens`."""
        parts = (tokens[rows] for rows in chunks(len(tokens), len(self.qk) * self.length, budget=2**17))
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
    """Why `model` cannot be folded as it is now, or None if it can."""
    architecture = model.network.architecture
    length = architecture.n_ctx
    if obstacle := architecture_obstacle(architecture):
        return obstacle
    sizes = (architecture.d_vocab, architecture.d_vocab_out)
    if model.adapter != Adapter.for_agent(length) or sizes != (length, length - 1):
        return "it does not read a bare permutation and output only a swap"
    return model.network.alteration()


def fold(model: AdaptedModel) -> Folded:
    """The tables of the model's current weights."""
    if obstacle := folding_obstacle(model):
        raise ValueError(
            f"this model cannot be folded: {obstacle}. "
            "Folding needs an agent with one attention-only layer, learned positions, no norm and no hooks."
        )
    return Folded.from_weights(model.network.weights())
