"""Figures over many models: means across seeds with their intervals, and the nulls beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp import checks
from sortinterp.studies import statistics
from sortinterp.sweeps.summaries import varied_settings
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, add_line, new_figure

_WORDS = {
    "d_model": "Width (d_model)",
    "length": "Sequence length",
    "steps": "Training steps",
    "accuracy": "Accuracy",
    "sorted_share": "Share of starts that end sorted",
    "order": "Order in the last attention row",
    "top1": "Swaps at the largest gap",
    "top2": "Swaps at one of the two largest gaps",
}


def in_words(column: str) -> str:
    return _WORDS.get(column, column.replace("_", " ").capitalize())


def cell_label(names: Sequence[str], values: Sequence[Any]) -> str:
    """Such as `length 6, steps 1M`."""
    return ", ".join(f"{name} {compact(value)}" for name, value in zip(names, values, strict=True))


def compact(value: Any) -> str:
    """A setting's value as a label."""
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        return str(value)
    for suffix, unit in (("M", 10**6), ("k", 10**3)):
        if value >= unit and float(value) % (unit // 10) == 0:
            return f"{value / unit:g}{suffix}"
    return f"{value:.10g}"


def add_means(
    figure: Figure,
    runs: pd.DataFrame,
    x: str,
    y: str,
    name: str,
    *,
    shares: bool = False,
    within: str | None = None,
    counts: bool = False,
    **style: Any,
) -> None:
    """Add the mean of `y` at each `x`, with its interval. With `counts`, write the number of models at each point."""
    points = statistics.summary(runs, y, x, shares=shares, within=within)
    notes = [f"{count} model{'s' * (count != 1)}" for count in points["count"]]
    add_line(figure, points[x], points.value, name, low=points.low, high=points.high, notes=notes, **style)
    if counts:
        font = {"size": 10, "color": style.get("colour", theme.BLUE)}
        labels = go.Scatter(x=points[x], y=points.high.fillna(points.value), text=points["count"].astype(str))
        labels.update(mode="text", textposition="top center", textfont=font, cliponaxis=False)
        labels.update(hoverinfo="skip", showlegend=False, legendgroup=theme.text(name))
        figure.add_trace(labels, row=style.get("row"), col=style.get("col"))


def add_null(figure: Figure, runs: pd.DataFrame, x: str, y: str, name: str, **style: Any) -> None:
    """Add the mean of a null at each `x`, as a dotted line."""
    means = runs.groupby(x)[y].mean()
    style.setdefault("colour", theme.GREY)
    add_line(figure, means.index, means, name, dash="dot", markers=False, **style)


def grid_axis(figure: Figure, values: pd.Series, *, log: bool = True) -> None:
    """Put a tick at each value of the setting, on a log scale where one is asked for and fits."""
    ticks = values.dropna().drop_duplicates().sort_values()
    if ticks.dtype.kind not in "iuf":
        figure.update_xaxes(type="category")
        return
    figure.update_xaxes(type="log" if log and ticks.min() > 0 else "linear")
    if len(ticks) <= 14:
        figure.update_xaxes(tickvals=ticks.tolist(), ticktext=[compact(tick) for tick in ticks], tickangle=0)


def curve(
    runs: pd.DataFrame,
    x: str = "d_model",
    y: str = "accuracy",
    *,
    by: str | Sequence[str] | None = None,
    null: str | None = None,
    shares: bool = False,
    log_x: bool = True,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
) -> Figure:
    """A score against a setting: the mean over seeds, its 95% interval, and the score's null.

    Args:
        runs: A table with a row for each model, such as `sweep` returns.
        x: The column of the setting.
        y: The column of the score.
        by: The columns whose values get a line each. Unless given, every other setting that the sweep varies.
        null: The column of the null; `y` followed by `_null` unless given, if there is one.
        shares: Whether `y` is true or false for each model. The interval is then Wilson's, not the bootstrap's.
        log_x: Whether the setting is on a log scale, where all its values are positive.
        title: The figure's title.
        x_title: The title of the horizontal axis.
        y_title: The title of the vertical axis.

    Example:
        >>> runs = si.sweep("runs", length=3, d_model=[4, 8], seed=range(2), steps=2048)
        >>> si.views.curve(runs, "d_model", "order").save("order.html").name
        'order.html'
    """
    if not isinstance(runs, pd.DataFrame):
        raise TypeError(f"expected the table that sortinterp.sweep returns, but got {type(runs).__name__}.")
    keys = [name for name in varied_settings(runs) if name != x] if by is None else np.atleast_1d(by).tolist()
    null = null or (f"{y}_null" if f"{y}_null" in runs else None)
    for column in (x, y, *keys, *([null] if null else [])):
        checks.one_of("a column", column, list(runs.columns))
    if not runs[y].notna().any():
        raise ValueError(f"no run has a value of {y}, so there is nothing to draw.")

    x_title, y_title = x_title or in_words(x), y_title or in_words(y)
    subtitle = "Share of models, with Wilson's 95% interval" if shares else "Mean over seeds, with its 95% interval"
    figure = new_figure(
        title or f"{y_title} against {x}", x_title, y_title, subtitle=subtitle + "; dotted: the null" * bool(null)
    )
    for index, (values, group) in enumerate(runs.groupby(keys, dropna=False) if keys else [((), runs)]):
        name, colour = cell_label(keys, values), theme.colour(index)
        dash = "dash" if index // len(theme.COLOURS) % 2 else "solid"
        add_means(figure, group, x, y, name or y_title, shares=shares, colour=colour, dash=dash)
        if null:
            add_null(
                figure, group, x, null, f"Null ({name})" if keys else "Null", colour=colour if keys else theme.GREY
            )
    grid_axis(figure, runs[x], log=log_x)
    return figure
