"""Whole attention patterns for the views. An agent that can be folded needs no torch for them."""

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.folding import folding_obstacle, softmax
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.agents.reading import head_labels
from sortinterp.probes.hooks import as_array, input_chunks, run

MOST_WEIGHTS = 2_000_000  # about 15 MB of page


def attention_patterns(
    model: AdaptedModel, tokens: Int[np.ndarray, "batch position"]
) -> Float[np.ndarray, "batch head destination source"]:
    """The pattern of every head, in the order of `head_labels`."""
    heads = head_labels(model)
    if (each := len(heads) * tokens.shape[1] ** 2) * len(tokens) > max(MOST_WEIGHTS, each):
        raise ValueError(
            f"a view of this model holds the attention of at most {max(MOST_WEIGHTS // each, 1):,} sequences, but "
            f"{len(tokens):,} are needed. Pass fewer to sortinterp.views.attention."
        )
    if folding_obstacle(model) is None:
        return _from_weights(model, tokens)
    names = [f"blocks.{layer}.attn.hook_pattern" for layer, head in heads if head == 0]
    caches = (run(model, tokens[rows], names)[1] for rows in input_chunks(model, tokens))
    return np.concatenate([np.hstack([as_array(cache[name]) for name in names]) for cache in caches])


def head_names(model: AdaptedModel) -> list[str]:
    return [f"layer {layer}, head {head}" for layer, head in head_labels(model)]


def is_causal(model: AdaptedModel) -> bool:
    return model.network.architecture.attention_dir == "causal"


def _from_weights(
    model: AdaptedModel, tokens: Int[np.ndarray, "batch position"]
) -> Float[np.ndarray, "batch head destination source"]:
    w = {name.rpartition(".")[2]: array.astype(np.float64) for name, array in model.network.weights().items()}
    length = tokens.shape[1]
    embedded = w["W_E"][:, None] + w["W_pos"]  # every token at every position, projected once for all inputs
    queries, keys = (embedded.reshape(length**2, -1) @ w[f"W_{x}"] + w[f"b_{x}"][:, None] for x in "QK")
    cells = tokens * length + np.arange(length)
    scores = np.stack([queries[:, row] @ keys[:, row].transpose(0, 2, 1) for row in cells]) / np.sqrt(keys.shape[-1])
    return softmax(np.where(np.tri(length, dtype=bool), scores, -np.inf) if is_causal(model) else scores)
