"""Charts of what the probes find in one agent: causal tests, failures and linear probes."""

import pandas as pd
import plotly.graph_objects as go

from sortinterp.probes.agents.failures import Failures
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import probe_result, probe_table, spelled
from sortinterp.views.core.figures import Figure, new_figure, new_panels
from sortinterp.views.core.theme import text

_MOST_LOOPS = 10
_SHARE_AXIS = {"range": [0, 1.08], "tickformat": ".0%", "dtick": 0.25}
_PROBE_SERIES = {
    "chance": ("chance", {"color": theme.GREY, "symbol": "line-ew-open", "size": 14, "line_width": 2}),
    "untrained_accuracy": ("untrained model", {"color": theme.ORANGE, "symbol": "diamond", "size": 13}),
    "accuracy": ("this model", {"color": theme.BLUE, "size": 8}),
}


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
    return figure.update_xaxes(**_SHARE_AXIS).update_yaxes(autorange="reversed", showgrid=False)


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


def linear_probe(table: pd.DataFrame) -> Figure:
    """A table from `linear_probe`: each probe's held-out accuracy, beside an untrained model's and chance.

    Example:
        >>> figure = si.views.linear_probe(si.linear_probe(si.reference_agent(length=4)))
    """
    table = probe_table(table, "sortinterp.linear_probe", ["target", "position", "other", *_PROBE_SERIES])
    targets = [(target == "order", rows) for target, rows in table.groupby("target", sort=False)]
    figure, places = new_panels(
        "Linear probes of the last position",
        ["Which of two items is larger" if paired else "Which item is at a position" for paired, _ in targets],
        ["pair of positions" if paired else "position" for paired, _ in targets],
        "held-out accuracy",
        columns=1,
        panel_height=190,
    )
    for (paired, rows), place in zip(targets, places, strict=True):
        x = [f"{at}, {other}" if paired else str(at) for at, other in zip(rows.position, rows.other, strict=True)]
        for column, (name, marker) in _PROBE_SERIES.items():
            legend = {"name": name, "legendgroup": name, "showlegend": place is places[0]}
            figure.add_scatter(x=x, y=rows[column], mode="markers", marker=marker, **legend, **place)
    return figure.update_xaxes(type="category").update_yaxes(**_SHARE_AXIS, hoverformat=".1%")


def _percent(share: float) -> str:
    """A share for a bar's label, where only a perfect one reads as 100%."""
    return "" if pd.isna(share) else "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def _counts(wrong: pd.Series, totals: pd.Series) -> list[str]:
    return [f"{count:,} of {total:,}" for count, total in zip(wrong, totals, strict=True)]


def _bars(x: pd.Series, y: pd.Series, notes: list[str]) -> go.Bar:
    hover = "%{x}: %{y:.3~p}<br>%{hovertext}<extra></extra>"
    return go.Bar(x=x, y=y.to_numpy(float), width=0.7, marker_color=theme.BLUE, hovertext=notes, hovertemplate=hover)
