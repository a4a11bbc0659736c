"""Reading a model's output and the last row of its attention: folded where it can be, else through hooks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.folding import Folded, fold, folding_obstacle, softmax
from sortinterp.models.protocol import AdaptedModel, chunks
from sortinterp.probes.hooks import as_array, checked_logits, input_chunks, probed, run

FOLDED_CHUNK_FLOATS = 2**16  # small enough for the processor's cache


class Reading(NamedTuple):
    """A model's last position on the inputs `rows`. Heads are those of `head_labels`; sources include any BOS."""

    rows: slice
    logits: Float[np.ndarray, "batch column"]
    scores: Float[np.ndarray, "batch head source"]
    pattern: Float[np.ndarray, "batch head source"]


def head_labels(model: AdaptedModel) -> list[tuple[int, int]]:
    """Every (layer, head), layer by layer."""
    architecture = model.network.architecture
    if architecture.n_layers == 0:
        raise ValueError("this model has no layers, so it has no attention to measure. Use one with n_layers >= 1.")
    return [(layer, head) for layer in range(architecture.n_layers) for head in range(architecture.n_heads)]


def chosen_heads(model: AdaptedModel, layer: int | None, head: int | None) -> list[int]:
    """The indices into `head_labels` of the heads in `layer` with the number `head`; None allows any."""
    labels = head_labels(model)
    layer = None if layer is None else checks.whole("layer", layer, 0, labels[-1][0])
    head = None if head is None else checks.whole("head", head, 0, labels[-1][1])
    return [index for index, label in enumerate(labels) if layer in (None, label[0]) and head in (None, label[1])]


def read(model: AdaptedModel, tokens: Int[np.ndarray, "batch position"]) -> Iterator[Reading]:
    """Readings of token ids, in chunks. Scores are fixed only up to a constant for each row."""
    return read_hooked(model, tokens) if folding_obstacle(model) else read_folded(fold(model), tokens)


def read_folded(folded: Folded, tokens: Int[np.ndarray, "batch length"]) -> Iterator[Reading]:
    for rows in chunks(len(tokens), len(folded.qk) * folded.length, FOLDED_CHUNK_FLOATS):
        scores = folded.scores(tokens[rows])
        pattern = softmax(scores)
        yield Reading(rows, folded.logits_given(tokens[rows], pattern), scores, pattern)


def read_hooked(model: AdaptedModel, tokens: Int[np.ndarray, "batch position"]) -> Iterator[Reading]:
    layers = sorted({layer for layer, _ in head_labels(probed(model))})
    names = [(f"blocks.{layer}.attn.hook_attn_scores", f"blocks.{layer}.attn.hook_pattern") for layer in layers]
    for rows in input_chunks(model, tokens):
        logits, kept = run(model, tokens[rows], [name for pair in names for name in pair])
        all_scores, all_patterns = [], []
        for scores, pattern in ((kept[first], kept[second]) for first, second in names):
            # Where no hook has edited the pattern, take the softmax again in float64: sharp attention underflows in
            # float32, and its gaps would then tie where the folded ones do not.
            unedited = (scores.softmax(dim=-1) == pattern)[:, :, -1].all(dim=-1).cpu().numpy()
            all_scores.append(as_array(scores[:, :, -1]))
            all_patterns.append(as_array(pattern[:, :, -1]))
            all_patterns[-1][unedited] = softmax(all_scores[-1][unedited])
        yield Reading(rows, checked_logits(as_array(logits[:, -1])), np.hstack(all_scores), np.hstack(all_patterns))
