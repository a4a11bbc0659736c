"""Views of one agent: its last attention row, causal tests and head ablations."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent, as_agent
from sortinterp.probes.agents import observations
from sortinterp.probes.hooks import chosen_heads, read
from sortinterp.probes.inputs import draw_inputs
from sortinterp.result import counted
from sortinterp.tasks.inputs import as_batch
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SwapTask
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import (
    item_labels,
    move_words,
    moved_positions,
    one_sequence,
    probe_table,
)
from sortinterp.views.core.figures import Figure, add_line, new_figure
from sortinterp.views.core.heatmaps import by_output, heatmap, labelled, pivot
from sortinterp.views.core.theme import text
from sortinterp.views.models.attention import head_names
from sortinterp.views.models.scores import share_bars

_ABLATION_PANELS = {  # each panel's title, and the label of a head's row in it
    "accuracy_without": ("Accuracy with one head removed", "all but {}"),
    "accuracy_alone": ("Accuracy with one head alone", "only {}"),
    "changed": ("Choices that change with one head removed", "all but {}"),
}
_ABLATION_NULLS = {"accuracy": "all", "accuracy_no_heads": "none"}
_ABLATION_AXES = {"swap": "move that the whole agent chooses", "position": "output position"}
_VIOLIN_SAMPLES = 2_000


class OrderedHead(NamedTuple):
    """A head's place in `head_labels`, its order metrics, and words for it that are empty if it is the only one."""

    place: int
    order: float
    orientation: int
    words: str


def ordered_head(agent: Agent, layer: int | None = None, head: int | None = None) -> OrderedHead:
    """The best-ordered head among those allowed. The user's own environment has no order, and gets the first."""
    if isinstance(agent.task, SwapTask):
        place, raw = observations.ordered_head(agent, layer, head)
    else:
        place, raw = chosen_heads(agent, layer, head)[0], math.nan
    names = head_names(agent)
    words = f" ({names[place]})" if len(names) > 1 else ""
    return OrderedHead(place, max(raw, 1 - raw), observations.orientation(raw), words)


def attention_by_token(model: Any, inputs: Any = None, *, layer: int | None = None, head: int | None = None) -> Figure:
    """The last row's attention to each token over many inputs, as violins.

    Args:
        model: An agent.
        inputs: A batch. By default every unsorted permutation up to length 6; beyond that, or on a task with noise or
            hidden items, 2,000 seeded samples.
        layer: The layer to show.
        head: The head to show. Among the heads that `layer` and `head` allow, the best-ordered is taken.

    Example:
        >>> figure = si.views.attention_by_token(si.reference_agent(length=6))
    """
    subject = as_agent(model)
    task, shown, is_sorting = subject.task, ordered_head(subject, layer, head), isinstance(subject.task, SwapTask)
    sampled = inputs is None and (not is_sorting or task.is_noisy or task.length > 6)
    if sampled:
        tokens = draw_inputs(subject, np.random.default_rng(0), _VIOLIN_SAMPLES)
    else:
        tokens = subject.adapter.indices(permutations(task.length) if inputs is None else as_batch(inputs).values)
    rows, met = _last_rows(subject, tokens, shown), np.unique(tokens)
    subtitle = f"Over {counted(len(tokens), 'sampled input' if sampled else 'input')}."
    if is_sorting:
        subtitle += " If attention encodes the order, the violins rise or fall from left to right."
    x = "token (0 is the smallest item)" if is_sorting else "token"
    figure = new_figure(f"Last-row attention by token{shown.words}", x, "attention weight", subtitle=subtitle)
    is_item = (met < task.length) | (not is_sorting)
    figure.add_traces([_violin(token, rows[tokens == token]) for token in met.tolist()])
    means = [rows[tokens == token].mean() for token in met[is_item]]
    add_line(figure, met[is_item], means, "mean", colour=theme.VERMILION)
    ticks = np.where(is_item, met.astype(str), "hidden")
    figure.update_xaxes(tickvals=met.tolist(), ticktext=ticks.tolist(), showgrid=False)
    return figure.update_yaxes(rangemode="tozero")


def last_row(model: Any, sequence: Any, *, layer: int | None = None, head: int | None = None) -> Figure:
    """The last attention row over the items of one sequence, with the largest gap and the chosen move marked.

    Only swaps have gaps.

    Args:
        model: An agent.
        sequence: The input; on a task with noise or hidden items, what the agent sees.
        layer: The layer to show.
        head: The head to show. Among the heads that `layer` and `head` allow, the best-ordered is taken.

    Example:
        >>> figure = si.views.last_row(si.reference_agent(length=6), [3, 1, 2, 6, 4, 5])
    """
    subject, values = as_agent(model), one_sequence(sequence)
    task, shown, tokens = subject.task, ordered_head(subject, layer, head), subject.adapter.indices(values)
    names = item_labels(subject.adapter, values[0])
    (row,), action = _last_rows(subject, tokens, shown), int(subject.policy()(tokens).argmax())
    if isinstance(task, SwapTask):
        subtitle = move_words(task, action, names) + _merit(task, tokens[0], action)
        marks = [_move_mark(moved_positions(task, action), 1.12 * row.max(), "move" if task.swaps is None else "swap")]
    else:
        subtitle, marks = f"Takes {task.move_names[action]}", []
    if isinstance(task, SwapTask) and task.swaps is not None:
        gaps = shown.orientation * (row[task.swaps[:, 0]] - row[task.swaps[:, 1]])
        largest = np.flatnonzero(gaps == gaps.max())
        marks.insert(0, _gap_marks(row, task.swaps[largest]))
        place = "at" if len(largest) == 1 else "tied for"
        if action not in largest:
            place = "not at"
        direction = "Gaps are drops" if shown.orientation > 0 else "Its order is reversed, so gaps are rises"
        subtitle += f", {place} the largest gap. {direction} to the right"

    title, places, ticks = f"The last attention row{shown.words}", np.arange(len(row)), theme.texts(names)
    figure = new_figure(title, "item, in input order", "attention weight", subtitle=subtitle + ".")
    figure.add_bar(x=places, y=row, width=0.5, name="attention", marker_color=theme.BLUE, hovertext=ticks)
    figure.update_traces(hovertemplate="item %{hovertext}: %{y:.4~g}<extra></extra>")
    return figure.add_traces(marks).update_xaxes(tickvals=places, ticktext=ticks, showgrid=False)


def _merit(task: SwapTask, tokens: Int[np.ndarray, " length"], action: int) -> str:
    """Whether a move is right, in brackets; nothing for an observation that cannot be the true sequence."""
    if sorted(tokens) != list(range(task.length)):
        return ""
    if task.distance(tokens) == 0:
        return " (the input is already sorted)"
    merit = "correct" if task.correct(tokens)[action] else "wrong"
    return f" ({merit}, if this is the true sequence)" if task.is_noisy else f" ({merit})"


def _last_rows(
    agent: Agent, tokens: Int[np.ndarray, "batch length"], head: OrderedHead
) -> Float[np.ndarray, "batch length"]:
    batch = agent.adapter.lay_out(tokens)
    return np.concatenate([each.pattern[:, head.place, batch.item_positions] for each in read(agent, batch)])


def _violin(token: int, weights: Float[np.ndarray, " batch"]) -> go.Violin:
    return go.Violin(
        x0=token,
        y=weights.astype(np.float32),
        name=f"token {token}",
        width=0.8,
        points=False,
        spanmode="hard",
        line={"color": theme.BLUE, "width": 1.5},
        fillcolor=theme.faded(theme.BLUE, 0.3),
        hoveron="violins",
        yhoverformat=".3~g",
        showlegend=False,
    )


def _gap_marks(row: Float[np.ndarray, " length"], pairs: Int[np.ndarray, "tied 2"]) -> go.Scatter:
    """A step from the top of each pair's left bar to the top of its right bar."""
    return go.Scatter(
        x=[at for i, j in pairs for at in (i - 0.25, j - 0.5, j - 0.5, j + 0.25, None)],
        y=[at for i, j in pairs for at in (row[i], row[i], row[j], row[j], None)],
        name="largest gap",
        mode="lines",
        line={"color": theme.ORANGE, "width": 5},
        hoverinfo="name",
    )


def _move_mark(positions: Int[np.ndarray, " moved"], height: float, noun: str) -> go.Scatter:
    return go.Scatter(
        x=positions,
        y=[height] * len(positions),
        name=f"chosen {noun}",
        mode="lines+markers",
        line={"color": theme.INK, "width": 2},
        marker={"symbol": "triangle-down", "size": 13},
        hoverinfo="name",
    )


def causal_tests(table: pd.DataFrame) -> Figure:
    """A table from `causal_tests`: the agent's accuracy under each alteration of its attention.

    Example:
        >>> figure = si.views.causal_tests(si.causal_tests(si.reference_agent(length=5)))
    """
    table = probe_table(table, "sortinterp.causal_tests", ["test", "accuracy", "donor_accuracy", "description"])
    subtitle = "Under each alteration of attention. A diamond scores the same moves against another input."
    figure = new_figure("Causal tests", "share of moves that are correct", "alteration", subtitle=subtitle)
    labels = [f"{text(row.description)}<br><i>{text(row.test)}</i>" for row in table.itertuples()]
    names = ["correct for the input", "correct for the other input"]
    return share_bars(figure, labels, table.accuracy, table.donor_accuracy, names)


def ablate_heads(table: pd.DataFrame) -> Figure:
    """A table from `ablate_heads`: accuracy without each head and with it alone, by move or position if the table is.

    Positions do not line up between inputs of different lengths, so each length has its own panels.

    Example:
        >>> figure = si.views.ablate_heads(si.ablate_heads(si.reference_agent(length=5), by_swap=True))
    """
    table = probe_table(table, "sortinterp.ablate_heads", ["layer", "head", *_ABLATION_PANELS, *_ABLATION_NULLS])
    by = next((column for column in _ABLATION_AXES if column in table), "inputs")
    table, grids = table.assign(inputs="all"), []
    parts = {f", {n} items": rows for n, rows in table.groupby("length")} if "length" in table else {"": table}
    for (column, (title, kept)), (length, part) in itertools.product(_ABLATION_PANELS.items(), parts.items()):
        heads = pivot(part.sort_values(["layer", "head", by]), ["layer", "head"], by, column)
        rows = heads.set_axis([kept.format(f"L{layer} H{head}") for layer, head in heads.index])
        if column != "changed":
            rows = pd.concat([rows, part.groupby(by)[list(_ABLATION_NULLS)].mean().rename(columns=_ABLATION_NULLS).T])
        grid = by_output(rows, table, "") if by == "swap" else labelled(rows, by, "")
        grids.append(grid._replace(x=_ABLATION_AXES.get(by, by), y="heads kept", title=title + length))
    subtitle = "A head is removed by putting its mean output in its place."
    if "token_accuracy" in table and by != "position":
        subtitle += " Accuracy counts whole sequences."
    return heatmap("Head ablations", grids, "share of inputs", subtitle=subtitle, limits=(0, 1), columns=2)
