"""Whole attention patterns: CircuitsVis's interactive view, the matrix as a heatmap, and each head's entropy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from sortinterp.models.agent import Episode, as_agent
from sortinterp.models.forward import fast_pass
from sortinterp.models.protocol import AdaptedModel
from sortinterp.probes.hooks import as_array, head_labels, input_chunks, probed, run
from sortinterp.result import counted
from sortinterp.tasks.batch import Batch
from sortinterp.tasks.inputs import as_batch, by_length, ranks
from sortinterp.tasks.swap import States, SwapTask
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import (
    BLANK,
    item_labels,
    label,
    move_words,
    one_sequence,
    probe_table,
    spelled,
    token_labels,
)
from sortinterp.views.core.figures import Figure, add_line, new_figure
from sortinterp.views.core.heatmaps import Grid, heatmap, labelled, pivot
from sortinterp.views.core.view import Drawing, FixedView, View

MOST_WEIGHTS = 2_000_000  # about 15 MB of page
_MOST_STEPS = 40  # rows in the figure of an episode
_USUAL_LENGTH = 16

Patterns = Float[np.ndarray, "batch head destination source"]


class _Frame(NamedTuple):
    """One stop of a view's slider."""

    caption: str
    tokens: list[str]
    attention: Float[np.ndarray, "head destination source"]


def attention(model: Any, inputs: Any) -> View:
    """Every head's attention, in CircuitsVis. A batch gets a slider over its inputs.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        inputs: One sequence, or several, which may differ in length.

    Example:
        >>> view = si.views.attention(si.reference_agent(length=4), [3, 1, 2, 4])
    """
    subject, groups = probed(model), by_length(inputs)
    batches = [subject.adapter.batch(group.values) for group in groups]
    frames, is_one = {}, sum(map(len, batches)) == 1
    for (rows, values), patterns in zip(groups, attention_patterns(subject, batches), strict=True):
        for row, sequence, pattern in zip(rows, values, patterns, strict=True):
            labels = token_labels(subject.adapter, sequence)
            caption = f"{'Input' if is_one else f'Input {row}'}: {spelled(item_labels(subject.adapter, sequence))}"
            read = slice(len(labels))  # a batch fills up the answers that are shorter than its longest
            frames[row] = _Frame(caption, labels, pattern[:, read, read])
    return _heads_view(subject, [frames[row] for row in sorted(frames)], "Attention", "Input")


def episode(model: Any, sequence: Any, *, seed: int = 0) -> View:
    """An agent's attention at each step of sorting one sequence, in CircuitsVis, with a slider over the steps.

    An agent from `Agent.from_policy` has no attention, and gets a figure with a row for each step.

    Args:
        model: An agent on any `SwapTask`.
        sequence: The true sequence at the start.
        seed: On a task with noise or hidden items, this draws what the agent sees.

    Example:
        >>> view = si.views.episode(si.reference_agent(length=4), [4, 3, 1, 2])
    """
    subject = as_agent(model)
    task, course = subject.swap_task, subject.sort(one_sequence(sequence)[0], seed=seed)
    states = ranks(as_batch(course.states).values, task.length)
    seen = np.array([*course.observations, states[-1]]) if course.observations else states
    names = np.array([*map(label, sorted(course.states[0])), BLANK], object)
    outcomes = _outcomes(task, course, states)
    if not subject.has_network:
        return _steps_figure(task, states, seen, names, outcomes)
    sights = [f" Sees {spelled(names[each])}." for each in course.observations or []] + [""] * len(states)
    captions = [
        f"Step {step} of {len(course.actions)}: {spelled(state)}.{sights[step]} {outcomes[step]}"
        for step, state in enumerate(course.states)
    ]
    batch = subject.adapter.lay_out(seen)
    labels, (patterns,) = subject.adapter.token_labels(batch.tokens), attention_patterns(subject, [batch])
    labels[:, batch.item_positions] = names[seen]
    frames = list(map(_Frame, captions, labels.tolist(), patterns))
    return _heads_view(subject, frames, "Attention along a sort", "Step")


def _outcomes(task: SwapTask, course: Episode, states: States) -> list[str]:
    """A sentence for each state: the move made there, or how the episode ends."""
    correct = task.correct(states)
    moves = [
        move_words(task, action, course.states[step]) + ("." if correct[step, action] else ", wrongly.")
        for step, action in enumerate(course.actions)
    ]
    if course.sorted:
        return [*moves, "Sorted."]
    if task.is_noisy:
        return [*moves, "Not sorted, at the limit of moves."]
    return [*moves, f"As at step {course.states.index(course.states[-1])}: the agent is in a loop."]


def _steps_figure(task: SwapTask, states: States, seen: States, names: np.ndarray, outcomes: list[str]) -> Figure:
    """The states of an episode, one under the other, and on a noisy task what the agent saw of them."""
    shown = slice(_MOST_STEPS)
    rows = [f"{step}. {outcome}" for step, outcome in enumerate(outcomes[shown])]
    columns, panels = range(task.length), {"The sequence": states[shown]}
    if task.is_noisy:
        panels["What the agent saw"] = seen[:-1][shown]
    grids = [
        Grid(np.where(each < task.length, each, np.nan), columns, rows[: len(each)], "position", "", title, names[each])
        for title, each in panels.items()
        if len(each)
    ]
    subtitle = f"{len(states) - 1:,} moves on {task.describe()}."
    if len(states) > _MOST_STEPS:
        subtitle += f" These are the first {_MOST_STEPS} steps. At the end: {outcomes[-1]}"
    figure = heatmap("A sort, step by step", grids, "rank of the item", subtitle=subtitle, columns=1)
    return figure.update_layout(plot_bgcolor="#DDDDDD")  # behind hidden items, whose mark is black on a dark page too


def attention_matrix(model: Any, sequence: Any = None) -> Figure:
    """Each head's attention on one sequence, as a heatmap.

    Args:
        model: An agent, a sorter, a compiled model or a `HookedTransformer`.
        sequence: The input. By default, a sorted one; or a seeded draw, if a sorter's task is not the plain sort.

    Example:
        >>> figure = si.views.attention_matrix(si.reference_agent(length=6))
    """
    subject = probed(model)
    adapter = subject.adapter
    values = one_sequence(_usual_input(subject) if sequence is None else sequence)
    patterns = attention_patterns(subject, [adapter.batch(values)])[0][0]
    if is_causal(subject):
        patterns[(patterns == 0) & ~np.tri(patterns.shape[-1], dtype=bool)] = np.nan
    labels = token_labels(adapter, values[0])
    names = head_names(subject) if len(patterns) > 1 else [""]
    grids = [
        Grid(pattern, labels, labels, "source token", "destination token", name)
        for pattern, name in zip(patterns, names, strict=True)
    ]
    items = spelled(item_labels(adapter, values[0]))
    title = f"Attention on {items}" if len(items) <= 48 else "Attention"
    columns = 2 if subject.network.architecture.n_heads in (2, 4) else 3  # so that each layer starts a row
    return heatmap(title, grids, "attention weight", subtitle=_reading_note(subject), columns=columns)


def _usual_input(model: AdaptedModel) -> ArrayLike:
    """A short input: from the task, or else the start of the vocabulary, repeated where that is too short."""
    vocab, task = model.adapter.vocab, model.adapter.task
    if task is not None and not (task.is_plain_sort and task.is_uniform):
        return task.sample(0, 1, min(task.lengths_drawn, key=lambda length: abs(length - _USUAL_LENGTH)))
    length = max(model.adapter.min_length, min(model.adapter.max_length, len(vocab), _USUAL_LENGTH))
    return [vocab[index] for index in sorted(place % len(vocab) for place in range(length))]


def _reading_note(model: AdaptedModel) -> str:
    layout = model.adapter.layout()
    if layout.n_outputs > 1 and model.adapter.autoregressive:
        return "Each row shows where one position looks. After the items, the model reads the right answer so far."
    if layout.n_outputs > 1:
        return "Each row shows where one position looks."
    if model.network.architecture.n_layers == 1:
        return "Only the last row affects the output: the model is read at its last position."
    return "In the last layer, only the last row affects the output: the model is read at its last position."


def _heads_view(model: AdaptedModel, frames: Sequence[_Frame], title: str, unit: str) -> View:
    is_unmasked = any(np.triu(frame.attention, k=1).any() for frame in frames)  # a hook may have lifted the mask
    props = {
        "attentionHeadNames": head_names(model),
        "maskUpperTri": is_causal(model) and not is_unmasked,
        "positiveColor": theme.BLUE,
        "negativeColor": theme.VERMILION,
    }
    stops = [frame._asdict() | {"attention": frame.attention.round(5).tolist()} for frame in frames]
    data = {"title": title, "note": _reading_note(model), "unit": unit, "frames": stops, "props": props}
    return FixedView(Drawing("circuitsvis", title, data))


def attention_patterns(model: AdaptedModel, batches: Sequence[Batch]) -> list[Patterns]:
    """For each batch, the pattern of every head, in the order of `head_labels`."""
    count = sum(map(len, batches))
    weights = len(head_labels(model)) * sum(len(batch) * batch.n_positions**2 for batch in batches)
    if count > 1 and weights > MOST_WEIGHTS:
        raise ValueError(
            f"a view of this model holds the attention of at most {max(MOST_WEIGHTS * count // weights, 1):,} "
            f"sequences, but {count:,} are needed. Pass fewer to sortinterp.views.attention."
        )
    return [np.vstack([_patterns(model, batch[rows]) for rows in input_chunks(model, batch)]) for batch in batches]


def _patterns(model: AdaptedModel, batch: Batch) -> Patterns:
    found: list[np.ndarray] = []

    def kept(layer: int, head: int, pattern: np.ndarray, values: np.ndarray) -> np.ndarray:
        found.append(pattern)
        return pattern @ values

    if not model.network.is_built and (fast := fast_pass(model.network)):  # which spares the import of TransformerLens
        fast.logits(batch.tokens, mix=kept)
    if len(found) == len(head_labels(model)):  # the fast pass skips any head that writes nothing
        return np.stack(found, axis=1, dtype=np.float64)
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.network.architecture.n_layers)]
    return np.hstack([as_array(pattern) for pattern in run(model, batch, names)[1].values()])


def head_names(model: AdaptedModel, *, short: bool = False) -> list[str]:
    return [f"L{layer} H{head}" if short else f"layer {layer}, head {head}" for layer, head in head_labels(model)]


def is_causal(model: AdaptedModel) -> bool:
    return model.network.architecture.attention_dir == "causal"


def attention_rows(table: pd.DataFrame) -> Figure:
    table = probe_table(table, "sortinterp.attention_rows", ["input", "layer", "head", "position", "pattern"])
    table = table.sort_values(["layer", "head", "position"])
    heads = table.layer.astype(str) + "." + table["head"].astype(str)
    # A shorter input pays no attention past its end, and counts there as zero.
    shares = table.pattern / table["input"].groupby(heads).transform("nunique")
    means = pivot(table.assign(row=heads, share=shares), ["row"], "position", "share", "sum")
    grid, inputs = labelled(means, "position", "layer.head"), counted(table["input"].nunique(), "input")
    return heatmap("The last attention row", grid, "attention weight", subtitle=f"The mean over {inputs}.")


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
