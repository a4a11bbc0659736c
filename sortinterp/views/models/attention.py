"""Whole attention patterns: CircuitsVis's interactive view, the matrix as a heatmap, and each head's entropy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from sortinterp.models.agent import Episode
from sortinterp.models.folding import folding_obstacle, softmax
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import as_array, head_labels, input_chunks, probed, probed_agent, run
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.swap import SwapTask
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import move_words, one_sequence, probe_table, spelled, token_labels
from sortinterp.views.core.figures import Figure, add_line, new_figure
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.view import Drawing, FixedView, View

MOST_WEIGHTS = 2_000_000  # about 15 MB of page


def attention(model: Any, inputs: Any) -> View:
    """Every head's attention, in CircuitsVis. A batch gets a slider over its inputs.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: One sequence or a batch.

    Example:
        >>> view = si.views.attention(si.reference_agent(length=4), [3, 1, 2, 4])
    """
    values = as_batch(inputs).values
    counts = [f"Input {row}: " if len(values) > 1 else "Input: " for row in range(len(values))]
    captions = [count + spelled(sequence) for count, sequence in zip(counts, values, strict=True)]
    return _heads_view(probed(model), values, "Attention", "Input", captions)


def episode(agent: Any, sequence: Any) -> View:
    """An agent's attention at each step of sorting one sequence, in CircuitsVis, with a slider over the steps.

    Example:
        >>> view = si.views.episode(si.reference_agent(length=4), [4, 3, 1, 2])
    """
    subject = probed_agent(agent)
    course = subject.sort(one_sequence(sequence)[0])
    captions = [_step_caption(subject.task, course, step) for step in range(len(course.states))]
    return _heads_view(probed(subject), course.states, "Attention along a sort", "Step", captions)


def attention_matrix(model: Any, sequence: Any = None) -> Figure:
    """Each head's attention on one sequence, as a heatmap.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        sequence: The input. By default, the start of the model's vocabulary in order.

    Example:
        >>> figure = si.views.attention_matrix(si.reference_agent(length=6))
    """
    subject = probed(model)
    adapter = subject.adapter
    values = one_sequence(_in_order(subject) if sequence is None else sequence)
    (patterns,) = attention_patterns(subject, adapter.encode(values))
    if is_causal(subject):
        patterns[(patterns == 0) & ~np.tri(patterns.shape[-1], dtype=bool)] = np.nan
    labels = token_labels(adapter, values[0])
    names = head_names(subject) if len(patterns) > 1 else [""]
    grids = [
        Grid(pattern, labels, labels, "source item", "destination item", name)
        for pattern, name in zip(patterns, names, strict=True)
    ]
    title = f"Attention on {spelled(values[0])}" if len(labels) <= 16 else "Attention"
    columns = 2 if subject.network.architecture.n_heads in (2, 4) else 3  # so that each layer starts a row
    return heatmap(title, grids, "attention weight", subtitle=_reading_note(subject), columns=columns)


def _in_order(model: AdaptedModel) -> list[Any]:
    """The first values of the vocabulary, repeated where it is shorter than the shortest input."""
    vocab = model.adapter.vocab
    length = max(model.adapter.min_length, min(model.adapter.max_length, len(vocab), 16))
    return [vocab[index] for index in sorted(place % len(vocab) for place in range(length))]


def _reading_note(model: AdaptedModel) -> str:
    if not model.adapter.last_only:
        return "Each row shows where one position looks."
    if model.network.architecture.n_layers == 1:
        return "Only the last row affects the output: the agent is read at its last position."
    return "In the last layer, only the last row affects the output: the agent is read at its last position."


def _step_caption(task: SwapTask, course: Episode, step: int) -> str:
    state = course.states[step]
    if step == len(course.actions):
        outcome = "Sorted." if course.sorted else "Seen before: the agent is in a loop."
    else:
        action = course.actions[step]
        outcome = move_words(task, action, state) + ("." if task.correct(state)[action] else ", wrongly.")
    return f"Step {step} of {len(course.actions)}: {spelled(state)}. {outcome}"


def _heads_view(model: AdaptedModel, sequences: Any, title: str, unit: str, captions: Sequence[str]) -> View:
    patterns = attention_patterns(model, model.adapter.encode(sequences))
    frames = [
        {"caption": caption, "tokens": token_labels(model.adapter, sequence), "attention": pattern.round(5).tolist()}
        for caption, sequence, pattern in zip(captions, sequences, patterns, strict=True)
    ]
    props = {
        "attentionHeadNames": head_names(model),
        "maskUpperTri": is_causal(model) and not np.triu(patterns, k=1).any(),  # a hook may have lifted the mask
        "positiveColor": theme.BLUE,
        "negativeColor": theme.VERMILION,
    }
    data = {"title": title, "note": _reading_note(model), "unit": unit, "frames": frames, "props": props}
    return FixedView(Drawing("circuitsvis", title, data))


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
    if not model.network.is_built and folding_obstacle(model) is None:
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
    """The patterns of a foldable agent in NumPy, which spares a first view the ten seconds of importing torch."""
    w = {name.rpartition(".")[2]: array.astype(np.float64) for name, array in model.network.weights().items()}
    length = tokens.shape[1]
    embedded = w["W_E"][:, None] + w["W_pos"]  # every token at every position, projected once for all inputs
    queries, keys = (embedded.reshape(-1, w["W_E"].shape[1]) @ w[f"W_{x}"] + w[f"b_{x}"][:, None] for x in "QK")
    cells = tokens * length + np.arange(length)
    scores = np.stack([queries[:, row] @ keys[:, row].transpose(0, 2, 1) for row in cells]) / np.sqrt(keys.shape[-1])
    return softmax(np.where(np.tri(length, dtype=bool), scores, -np.inf) if is_causal(model) else scores)


def attention_entropy(table: pd.DataFrame) -> Figure:
    """A table from `attention_entropy`: each head's entropy, beside that of uniform attention.

    Example:
        >>> figure = si.views.attention_entropy(si.attention_entropy(si.reference_agent(length=4)))
    """
    table = probe_table(table, "sortinterp.attention_entropy", ["layer", "head", "entropy", "uniform_entropy"])
    subtitle = "Mean over inputs and output positions. Lower is more focused."
    figure = new_figure("Attention entropy", "layer", "entropy (nats)", subtitle=subtitle)
    for index, (head, rows) in enumerate(table.groupby("head")):
        figure.add_bar(x=rows.layer, y=rows.entropy, name=f"head {head}", marker_color=theme.colour(index))
    uniform = table.groupby("layer").uniform_entropy.mean()
    edges = [layer + side for layer in uniform.index for side in (-0.5, 0.5)]
    add_line(figure, edges, uniform.repeat(2), "uniform attention", colour=theme.GREY, dash="dot", markers=False)
    return figure.update_xaxes(tickvals=list(uniform.index), showgrid=False)
