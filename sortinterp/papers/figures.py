"""Figures that studies share: scores against a setting, and every seed of a few groups."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd

from sortinterp.studies import statistics
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, new_panels
from sortinterp.views.runs.sweeps import add_means, add_null, cell_label, grid_axis


def lines(
    title: str, runs: pd.DataFrame, x: str, x_title: str, scores: Mapping[str, str], by: str, *, log_x: bool = True
) -> Figure:
    """A panel for each of `scores`, with a line for each value of `by`, and its baseline where the table has one."""
    subtitle = "Mean over seeds, with its 95% interval"
    if any(f"{score}_null" in runs for score in scores):
        subtitle += ". Dotted: the baseline of the line of that colour"
    figure, places = new_panels(title, list(scores.values()), x_title, subtitle=subtitle)
    for score, place in zip(scores, places, strict=True):
        for index, (value, group) in enumerate(runs.groupby(by)):
            name, colour = cell_label([by], [value]), theme.colour(index)
            add_means(figure, group, x, score, name, colour=colour, **place)
            if f"{score}_null" in runs:
                add_null(figure, group, x, f"{score}_null", name, colour=colour, **place)
    grid_axis(figure, runs[x], log=log_x)
    return figure


def dots(title: str, groups: Mapping[str, pd.DataFrame], scores: Mapping[str, str], *, columns: int = 3) -> Figure:
    """A panel for each of `scores`, with each group's seeds, their mean and its interval, and the baseline."""
    subtitle = "A dot for each seed, beside the mean and its 95% interval. Grey bar: the baseline"
    figure, places = new_panels(title, list(scores.values()), subtitle=subtitle, columns=columns, panel_height=200)
    for score, place in zip(scores, places, strict=True):
        for index, (name, group) in enumerate(groups.items()):
            if not group[score].notna().any():
                continue
            mean, colour = statistics.mean(group[score]), theme.colour(index)
            style = {"mode": "markers", "name": theme.text(name), "showlegend": False, **place}
            spread = index + np.linspace(-0.3, 0, len(group))
            seeds = {"color": theme.faded(colour, 0.55), "size": 6}
            figure.add_scatter(x=spread, y=group[score], marker=seeds, hovertemplate="%{y:.4~g}", **style)
            interval = {"array": [mean.high - mean.value], "arrayminus": [mean.value - mean.low], "color": colour}
            centre = {"color": colour, "size": 9, "symbol": "diamond"}
            hover = f"%{{y:.4~g}} ({mean.low:.3g} to {mean.high:.3g})"
            figure.add_scatter(
                x=[index + 0.2], y=[mean.value], error_y=interval, marker=centre, hovertemplate=hover, **style
            )
            if f"{score}_null" in group:
                style |= {"mode": "lines", "line": {"color": theme.GREY, "width": 2}}
                style["hovertemplate"] = "baseline %{y:.3f}"
                figure.add_scatter(x=[index - 0.35, index + 0.35], y=[group[f"{score}_null"].mean()] * 2, **style)
    names = ["<br>".join(theme.texts(textwrap.wrap(name, 9, break_long_words=False))) for name in groups]
    ticks = {"tickvals": list(range(len(groups))), "ticktext": names, "tickangle": 0}
    return figure.update_xaxes(range=[-0.6, len(groups) - 0.4], showgrid=False, **ticks)
