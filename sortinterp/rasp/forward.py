"""A compiled model's forward pass in NumPy, so that compiling and calling one need not wait for TransformerLens."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.architecture import Architecture


def can_run(architecture: Architecture) -> bool:
    return architecture.is_plain and architecture.d_mlp is not None and architecture.act_fn == "relu"


def forward(
    architecture: Architecture, weights: Mapping[str, np.ndarray], tokens: Int[np.ndarray, "batch position"]
) -> tuple[Float[np.ndarray, "batch position d_model"], Float[np.ndarray, "batch position d_vocab_out"]]:
    """The last residual stream and the logits, in the precision of the weights."""
    batch, positions = tokens.shape
    stream = (weights["embed.W_E"][tokens] + weights["pos_embed.W_pos"][:positions]).reshape(batch * positions, -1)
    for layer in range(architecture.n_layers):
        w = {name.rpartition(".")[2]: each for name, each in weights.items() if name.startswith(f"blocks.{layer}.")}
        stream += _attention(w, stream, batch, causal=architecture.attention_dir == "causal")
        live = np.flatnonzero(w["W_out"].any(axis=1))  # most layers are padded with neurons that write nothing
        stream += np.maximum(stream @ w["W_in"][:, live] + w["b_in"][live], 0) @ w["W_out"][live] + w["b_out"]
    logits = stream @ weights["unembed.W_U"] + weights["unembed.b_U"]
    return stream.reshape(batch, positions, -1), logits.reshape(batch, positions, -1)


def _attention(w: Mapping[str, np.ndarray], stream: np.ndarray, batch: int, *, causal: bool) -> np.ndarray:
    total = np.broadcast_to(w["b_O"], stream.shape).copy()
    for head in np.flatnonzero(w["W_O"].any(axis=(1, 2))):
        d_head = w["W_O"].shape[1]
        queries, keys, values = (
            (stream @ w[f"W_{letter}"][head] + w[f"b_{letter}"][head]).reshape(batch, -1, d_head) for letter in "QKV"
        )
        scores = queries @ keys.transpose(0, 2, 1) / d_head**0.5
        if causal:
            scores[:, ~np.tri(scores.shape[1], dtype=bool)] = -np.inf
        pattern = np.exp(scores - scores.max(axis=2, keepdims=True))
        pattern /= pattern.sum(axis=2, keepdims=True)
        total += (pattern @ values).reshape(-1, d_head) @ w["W_O"][head]
    return total
