"""Views of `failures`: an agent's errors and loops, and a sequence model's attention where it errs."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp import checks
from sortinterp.probes.agents.failures import Failures
from sortinterp.proofs.failures.result import SequenceFailures
from sortinterp.proofs.judges import Mistake, SequenceJudge
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import label, probe_result, spelled
from sortinterp.views.core.figures import Figure, new_panels
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.theme import text
from sortinterp.views.models.attention import attention_patterns, head_names

_MOST_LOOPS = 10
_MOST_OUTPUTS, _MOST_COLUMNS = 12, 20  # as many as a phone has room to write in, and to label


def failures(found: Failures | SequenceFailures, *, example: int = 0) -> Figure:
    """The result of `failures`.

    For a sequence model, one failing input: its output under the right answer, and where each head looks from the first
    wrong output. For an agent, errors by move and by distance from sorted, and the loops that catch the most starts.

    Args:
        found: What `failures` returned.
        example: For a sequence model, the row of `found.examples` to draw.

    Example:
        >>> figure = si.views.failures(si.failures(si.reference_agent(length=5)))
    """
    if isinstance(found, SequenceFailures):
        return _failing_input(found, example)
    return _errors_and_loops(probe_result(found, "sortinterp.failures", Failures))


def _failing_input(found: SequenceFailures, example: int) -> Figure:
    if not (sources := found._sources()):
        raise ValueError("no failing input was found, so there is none to draw. Print the result instead.")
    judge, items, mistake, condition = sources[checks.whole("example", example, 0, len(sources) - 1)]
    if judge.mistake(items) != mistake:
        raise ValueError("the model's weights or hooks have changed since it made this error. Call failures again.")
    wrong = mistake.first_wrong
    first = max(0, min(wrong - _MOST_OUTPUTS // 2, len(mistake.right) - _MOST_OUTPUTS))
    grids = [_answers(mistake, range(first, min(first + _MOST_OUTPUTS, len(mistake.right))))]
    if judge.model.has_network and judge.model.network.architecture.n_layers:
        grids.append(_attention(judge, items, wrong))
    subtitle = f"The input is {spelled(mistake.input)}." + (f" In it, {condition}." if condition else "")
    title = f"The model gives {label(mistake.given[wrong])} where {label(mistake.right[wrong])} is right"
    figure = heatmap(title, grids, "attention weight", subtitle=subtitle, columns=1)
    frame = {"x0": wrong - first - 0.5, "x1": wrong - first + 0.5, "y0": -0.5, "y1": 1.5}
    figure.add_shape(type="rect", **frame, line={"color": theme.VERMILION, "width": 3}, row=1, col=1)
    figure.data[0].update(hoverinfo="skip", hovertemplate=None)
    figure.update_xaxes(tickfont_size=10, row=2, col=1)
    return figure.update_coloraxes(showscale=len(grids) > 1)


def _answers(mistake: Mistake, positions: range) -> Grid:
    output = [*map(label, mistake.given), *[""] * len(mistake.right)]
    cells = [[label(mistake.right[at]) for at in positions], [output[at] for at in positions]]
    return Grid(np.zeros((2, len(positions))), positions, ["right", "given"], "output position", "", "", cells)


def _attention(judge: SequenceJudge, items: tuple[int, ...], output: int) -> Grid:
    """Up to its first error a model has read the right answer, so teacher forcing shows the attention that it paid."""
    model, batch = judge.model, judge.batch(np.array([items]))
    query = batch.output_positions.start + output
    seen = query + 1 if model.network.architecture.attention_dir == "causal" else batch.n_positions
    weights = attention_patterns(model, [batch])[0][0, :, query, :seen]
    shown = np.sort(np.argsort(-weights.max(axis=0), kind="stable")[:_MOST_COLUMNS])
    tokens = [label(each) for each in model.adapter.token_labels(batch.tokens[0])]
    title = f"Attention at output {output}, from the token {tokens[query]}"
    cells = np.char.mod("%.2f", weights[:, shown]).tolist()  # more digits would not fit
    heads = head_names(model, short=True)
    if len(shown) == seen:
        return Grid(weights, tokens[:seen], heads, "token read", "", title, cells)
    placed = [f"{tokens[at]} at {at - batch.item_positions.start}" for at in shown]
    x = f"the {len(shown)} most attended of {seen} tokens, with their positions"
    return Grid(weights[:, shown], placed, heads, x, "", title, cells)


def _errors_and_loops(found: Failures) -> Figure:
    by_move, by_distance, loops = found.by_move, found.by_distance, found.loops.head(_MOST_LOOPS)
    cycles = ["<br>".join(text(spelled(state)) for state in states) for states in loops.states]
    bars = [
        _bars(theme.texts(by_move.move), by_move.error_rate, _counts(by_move.wrong, by_move.chosen)),
        _bars(by_distance.distance, by_distance.error_rate, _counts(by_distance.wrong, by_distance.inputs)),
    ]
    titles = ["Errors by move", "Errors by distance"]
    subtitle = f"Wrong on {found.wrong:,} of {found.n_inputs:,} inputs."
    if found.n_loops is None:
        subtitle += " On a noisy task, chance ends any loop."
    else:
        bars.append(_bars(loops.loop, loops.share, cycles))
        titles.append(f"Top {len(loops)} of {found.n_loops:,} loops" if found.n_loops > len(loops) else "Loops")
        subtitle += f" Inputs that end in a loop: {found.loops.starts.sum():,}."
    figure, places = new_panels(
        "Failures",
        titles,
        ["move chosen", "fewest moves that sort the input", "loop"],
        ["share that are wrong", "share that are wrong", "share of inputs caught"],
        subtitle=subtitle,
    )
    for bar, place in zip(bars, places, strict=True):
        figure.add_trace(bar, **place)
        ticks = {"type": "category"} if place is places[0] else {"dtick": 1 + len(bar.x) // 7}
        figure.update_xaxes(**ticks, showticklabels=len(bar.x) > 0, **place)
        if not (bar.y > 0).any():
            figure.add_annotation(text="none", showarrow=False, x=0.5, y=0.5, xref="x domain", yref="y domain", **place)
        figure.update_yaxes(range=[0, 1.05 * max([0, *bar.y]) or 1], tickformat=".3~p", **place)
    return figure.update_xaxes(showgrid=False).update_layout(showlegend=False)


def _counts(wrong: pd.Series, totals: pd.Series) -> list[str]:
    return [f"{count:,} of {total:,}" for count, total in zip(wrong, totals, strict=True)]


def _bars(x: Any, y: pd.Series, notes: list[str]) -> go.Bar:
    hover = "%{x}: %{y:.3~p}<br>%{hovertext}<extra></extra>"
    return go.Bar(x=x, y=y.to_numpy(float), width=0.7, marker_color=theme.BLUE, hovertext=notes, hovertemplate=hover)
