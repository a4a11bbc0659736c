"""Views of one agent: its last attention row, causal tests, failures and head ablations."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent
from sortinterp.probes.agents import observations as metrics
from sortinterp.probes.agents.failures import Failures
from sortinterp.probes.agents.observations import raw_orders
from sortinterp.probes.hooks import chosen_heads, probed_agent, read
from sortinterp.probes.inputs import unsorted_starts
from sortinterp.tasks.inputs import as_batch, ranks
from sortinterp.tasks.permutations import permutations
from sortinterp.tasks.swap import SwapTask
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import label, move_words, one_sequence, probe_result, probe_table, spelled
from sortinterp.views.core.figures import Figure, add_line, new_figure, new_panels
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.theme import text
from sortinterp.views.models.attention import head_names

_MOST_LOOPS = 10
_ABLATION_PANELS = {
    "accuracy_without": "Accuracy without the head",
    "accuracy_alone": "Accuracy with the head alone",
    "changed": "Choices that change without the head",
}
_ABLATION_NULLS = {"accuracy": "all heads", "accuracy_no_heads": "no heads"}
_VIOLIN_SAMPLES = 2_000


class OrderedHead(NamedTuple):
    """A head's place in `head_labels`, its order metrics, and words for it that are empty if it is the only one."""

    place: int
    order: float
    orientation: int
    words: str


def ordered_head(agent: Agent, layer: int | None = None, head: int | None = None) -> OrderedHead:
    """The best-ordered head among those allowed. Cheaper than `evaluate`, which also plays every sort to its end."""
    allowed, names = chosen_heads(agent, layer, head), head_names(agent)
    raw = raw_orders(agent, unsorted_starts(agent).ranks)
    place = allowed[metrics.best_head(raw[allowed])]
    words = f" ({names[place]})" if len(names) > 1 else ""
    return OrderedHead(place, max(raw[place], 1 - raw[place]), metrics.orientation(raw[place]), words)


def attention_by_token(agent: Any, inputs: Any = None, *, layer: int | None = None, head: int | None = None) -> Figure:
    """The last row's attention to each token over many inputs, as violins.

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
    pairs = subject.task.swaps
    gaps = shown.orientation * (row[pairs[:, 0]] - row[pairs[:, 1]])
    largest = np.flatnonzero(gaps == gaps.max())

    figure = new_figure(
        f"The last attention row{shown.words}",
        "item, in input order",
        "attention weight",
        subtitle=_verdict(subject.task, values[0], action, largest, shown.orientation),
    )
    places, ticks = np.arange(len(row)), [theme.text(name) for name in names]
    figure.add_bar(x=places, y=row, width=0.5, name="attention", marker_color=theme.BLUE, hovertext=ticks)
    figure.update_traces(hovertemplate="item %{hovertext}: %{y:.4~g}<extra></extra>")
    figure.add_trace(_gap_marks(row, pairs[largest]))
    figure.add_trace(_swap_mark(pairs[action], 1.12 * row.max()))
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


def _swap_mark(pair: Int[np.ndarray, " 2"], height: float) -> go.Scatter:
    return go.Scatter(
        x=pair,
        y=[height, height],
        name="chosen swap",
        mode="lines+markers",
        line={"color": theme.INK, "width": 2},
        marker={"symbol": "triangle-down", "size": 13},
        hoverinfo="name",
    )


def _verdict(task: SwapTask, items: Any, action: int, largest: np.ndarray, orientation: int) -> str:
    merit = "correct" if task.correct(items)[action] else "wrong"
    merit = "the input is already sorted" if task.distance(items) == 0 else merit
    place = "not at" if action not in largest else "at" if len(largest) == 1 else "tied for"
    direction = "Gaps are drops" if orientation > 0 else "Its order is reversed, so gaps are rises"
    return f"{move_words(task, action, items)} ({merit}), {place} the largest gap. {direction} to the right."


def causal_tests(table: pd.DataFrame) -> Figure:
    """A table from `causal_tests`: the agent's accuracy under each alteration of its attention.

    Example:
        >>> figure = si.views.causal_tests(si.causal_tests(si.reference_agent(length=5)))
    """
    table = probe_table(table, "sortinterp.causal_tests", ["test", "accuracy", "donor_accuracy", "description"])
    figure = new_figure(
        "Causal tests",
        "share of swaps that are correct",
        "alteration",
        subtitle="Accuracy survives where attention keeps what the choice depends on.",
        height=190 + 42 * len(table),
    )
    tests = zip(table.description, table.test, strict=True)
    names = [f"{text(words)}<br><i>{text(test)}</i>" for words, test in tests]
    figure.add_bar(
        x=table.accuracy,
        y=names,
        orientation="h",
        name="correct for the input",
        marker_color=theme.faded(theme.SKY, 0.75),
        text=[_percent(share) for share in table.accuracy],
        insidetextanchor="start",
        hovertemplate="%{x:.2%}",
    )
    figure.add_scatter(
        x=table.donor_accuracy,
        y=names,
        mode="markers",
        name="correct for the other input",
        marker={"symbol": "diamond", "size": 13, "color": theme.VERMILION, "line": {"color": "white", "width": 1}},
        hovertemplate="%{x:.2%}",
    )
    return figure.update_xaxes(**theme.PERCENT_AXIS).update_yaxes(type="category", autorange="reversed", showgrid=False)


def failures(found: Failures) -> Figure:
    """The result of `failures`: errors by position and by disorder, and the loops that catch the most starts.

    Example:
        >>> figure = si.views.failures(si.failures(si.reference_agent(length=5)))
    """
    found = probe_result(found, "sortinterp.failures", Failures)
    loops = found.loops.head(_MOST_LOOPS)
    loop_title = f"Top {len(loops)} of {found.n_loops:,} loops" if found.n_loops > len(loops) else "Loops"
    figure, places = new_panels(
        "Failures",
        ["Errors by position", "Errors by disorder", loop_title],
        ["swap chosen", "inversions in the input", "loop"],
        ["share that are wrong", "share that are wrong", "share of starts caught"],
        subtitle=f"Wrong on {found.wrong:,} of {found.n_inputs:,} inputs. "
        f"Starts that end in a loop: {found.loops.starts.sum():,}.",
    )
    by_position, by_inversions = found.by_position, found.by_inversions
    cycles = ["<br>".join(text(spelled(state)) for state in states) for states in loops.states]
    bars = [
        _bars(by_position.position, by_position.error_rate, _counts(by_position.wrong, by_position.chosen)),
        _bars(by_inversions.inversions, by_inversions.error_rate, _counts(by_inversions.wrong, by_inversions.inputs)),
        _bars(loops.loop, loops.share, cycles),
    ]
    for bar, place in zip(bars, places, strict=True):
        figure.add_trace(bar, **place)
        figure.update_xaxes(dtick=1 + len(bar.x) // 7, showticklabels=len(bar.x) > 0, **place)
        if not (bar.y > 0).any():
            figure.add_annotation(text="none", showarrow=False, x=0.5, y=0.5, xref="x domain", yref="y domain", **place)
        figure.update_yaxes(range=[0, 1.05 * max([0, *bar.y]) or 1], tickformat=".3~p", **place)
    return figure.update_xaxes(showgrid=False).update_layout(showlegend=False)


def _percent(share: float) -> str:
    """A share for a bar's label, where only a perfect one reads as 100%."""
    return "" if pd.isna(share) else "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def _counts(wrong: pd.Series, totals: pd.Series) -> list[str]:
    return [f"{count:,} of {total:,}" for count, total in zip(wrong, totals, strict=True)]


def _bars(x: pd.Series, y: pd.Series, notes: list[str]) -> go.Bar:
    hover = "%{x}: %{y:.3~p}<br>%{hovertext}<extra></extra>"
    return go.Bar(x=x, y=y.to_numpy(float), width=0.7, marker_color=theme.BLUE, hovertext=notes, hovertemplate=hover)


def ablate_heads(table: pd.DataFrame) -> Figure:
    """A table from `ablate_heads`: accuracy without each head and with it alone, by swap if the table is.

    Example:
        >>> figure = si.views.ablate_heads(si.ablate_heads(si.reference_agent(length=5), by_swap=True))
    """
    table = probe_table(table, "sortinterp.ablate_heads", ["layer", "head", *_ABLATION_PANELS, *_ABLATION_NULLS])
    if "swap" not in table:
        table = table.assign(swap="any")
    grids = []
    for column, title in _ABLATION_PANELS.items():
        heads = table.pivot_table(column, ["layer", "head"], "swap", dropna=False)
        rows = heads.set_axis([f"L{layer} H{head}" for layer, head in heads.index])
        if column != "changed":
            rows = pd.concat(
                [rows, table.groupby("swap")[list(_ABLATION_NULLS)].mean().rename(columns=_ABLATION_NULLS).T]
            )
        grids.append(
            Grid(rows, list(rows.columns), list(rows.index), "swap that the whole agent chooses", "head", title)
        )
    subtitle = "A head is removed by putting its mean output in its place."
    return heatmap("Head ablations", grids, "share of inputs", subtitle=subtitle, limits=(0, 1), columns=2)
