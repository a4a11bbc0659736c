"""The width paper's two observations in one agent: attention by token, and the last row with its gaps."""

from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.probes.agents import observations as metrics
from sortinterp.probes.agents.observations import raw_orders
from sortinterp.probes.hooks import head_labels, probed_agent, read
from sortinterp.probes.inputs import unsorted_starts
from sortinterp.tasks.inputs import as_batch, ranks
from sortinterp.tasks.permutations import is_sorted, permutations
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import label, one_sequence
from sortinterp.views.core.figures import Figure, add_line, new_figure
from sortinterp.views.models.attention import head_names

_VIOLIN_SAMPLES = 2_000


class OrderedHead(NamedTuple):
    """A head's place in `head_labels`, its order metrics, and words for it that are empty if it is the only one."""

    place: int
    order: float
    orientation: int
    words: str


def ordered_head(agent: Agent, layer: int | None = None, head: int | None = None) -> OrderedHead:
    """The best-ordered head among those allowed. Cheaper than `evaluate`, which also plays every sort to its end."""
    labels = head_labels(agent)
    layer = None if layer is None else checks.whole("layer", layer, 0, labels[-1][0])
    head = None if head is None else checks.whole("head", head, 0, labels[-1][1])
    allowed = [place for place, each in enumerate(labels) if layer in (None, each[0]) and head in (None, each[1])]
    raw = raw_orders(agent, unsorted_starts(agent).ranks)
    place = allowed[metrics.best_head(raw[allowed])]
    words = f" ({head_names(agent)[place]})" if len(labels) > 1 else ""
    return OrderedHead(place, max(raw[place], 1 - raw[place]), metrics.orientation(raw[place]), words)


def attention_by_token(agent: Any, inputs: Any = None, *, layer: int | None = None, head: int | None = None) -> Figure:
    """The last row's attention to each token over many inputs, as violins: the width paper's Figures 6 and 7.

    Args:
        agent: The agent.
        inputs: A batch. By default every unsorted permutation up to length 6, and 2,000 seeded samples beyond.
        layer: The layer to show.
        head: The head to show. Among the heads that `layer` and `head` allow, the best-ordered is taken.

    Example:
        >>> figure = si.views.attention_by_token(si.reference_agent(length=6))
    """
    subject = probed_agent(agent)
    length, sampled = subject.length, inputs is None and subject.length > 6
    if inputs is None:
        inputs = permutations(length, samples=_VIOLIN_SAMPLES if sampled else None)
    tokens = ranks(as_batch(inputs).values, length)
    shown = ordered_head(subject, layer, head)
    by_token = np.take_along_axis(_last_rows(subject, tokens, shown), tokens.argsort(axis=1), axis=1)
    figure = new_figure(
        f"Last-row attention by token{shown.words}",
        "token (0 is the smallest item)",
        "attention weight",
        subtitle=f"Over {len(tokens):,} {'sampled ' * sampled}input{'s' * (len(tokens) > 1)}. "
        "If attention encodes the order, the violins rise or fall from left to right.",
    )
    for token, weights in enumerate(by_token.T):
        figure.add_trace(_violin(token, weights))
    add_line(figure, np.arange(length), by_token.mean(axis=0), "mean", colour=theme.VERMILION)
    return figure.update_xaxes(dtick=1 + length // 33, showgrid=False).update_yaxes(rangemode="tozero")


def last_row(agent: Any, sequence: Any, *, layer: int | None = None, head: int | None = None) -> Figure:
    """The last attention row over the items of one sequence, with the largest gap and the chosen swap marked.

    Args:
        agent: The agent.
        sequence: The input.
        layer: The layer to show.
        head: The head to show. Among the heads that `layer` and `head` allow, the best-ordered is taken.

    Example:
        >>> figure = si.views.last_row(si.reference_agent(length=6), [3, 1, 2, 6, 4, 5])
    """
    subject, values = probed_agent(agent), one_sequence(sequence)
    tokens, names = ranks(values, subject.length), [label(value) for value in values[0]]
    shown = ordered_head(subject, layer, head)
    (row,), action = _last_rows(subject, tokens, shown), subject.act(tokens[0])
    gaps = shown.orientation * (row[:-1] - row[1:])
    largest = np.flatnonzero(gaps == gaps.max())

    figure = new_figure(
        f"The last attention row{shown.words}",
        "item, in input order",
        "attention weight",
        subtitle=_verdict(tokens, names, action, largest, shown.orientation),
    )
    places, ticks = np.arange(len(row)), [theme.text(name) for name in names]
    figure.add_bar(x=places, y=row, width=0.5, name="attention", marker_color=theme.BLUE, hovertext=ticks)
    figure.update_traces(hovertemplate="item %{hovertext}: %{y:.4~g}<extra></extra>")
    figure.add_trace(_gap_marks(row, largest))
    figure.add_trace(_swap_mark(action, 1.12 * row.max()))
    return figure.update_xaxes(tickvals=places, ticktext=ticks, showgrid=False)


def _last_rows(
    agent: Agent, tokens: Int[np.ndarray, "batch length"], head: OrderedHead
) -> Float[np.ndarray, "batch length"]:
    readings = read(agent, agent.adapter.tokens(tokens))
    return np.concatenate([each.pattern[:, head.place, len(agent.adapter.prefix) :] for each in readings])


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


def _gap_marks(row: Float[np.ndarray, " length"], pairs: Int[np.ndarray, " tied"]) -> go.Scatter:
    """A step from the top of each pair's left bar to the top of its right bar."""
    return go.Scatter(
        x=[at for pair in pairs for at in (pair - 0.25, pair + 0.5, pair + 0.5, pair + 1.25, None)],
        y=[at for pair in pairs for at in (row[pair], row[pair], row[pair + 1], row[pair + 1], None)],
        name="largest gap",
        mode="lines",
        line={"color": theme.ORANGE, "width": 5},
        hoverinfo="name",
    )


def _swap_mark(action: int, height: float) -> go.Scatter:
    return go.Scatter(
        x=[action, action + 1],
        y=[height, height],
        name="chosen swap",
        mode="lines+markers",
        line={"color": theme.INK, "width": 2},
        marker={"symbol": "triangle-down", "size": 13},
        hoverinfo="name",
    )


def _verdict(tokens: np.ndarray, names: list[str], action: int, largest: np.ndarray, orientation: int) -> str:
    merit = "correct" if tokens[0, action] > tokens[0, action + 1] else "wrong"
    merit = "the input is already sorted" if is_sorted(tokens)[0] else merit
    place = "not at" if action not in largest else "at" if len(largest) == 1 else "tied for"
    direction = "Gaps are drops" if orientation > 0 else "Its order is reversed, so gaps are rises"
    return (
        f"Swaps {names[action]} and {names[action + 1]} ({merit}), {place} the largest gap. {direction} to the right."
    )
