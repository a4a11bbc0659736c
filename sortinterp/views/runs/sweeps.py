"""Figures over many models: means across seeds with their intervals, and the baselines beside them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp import checks
from sortinterp.studies import statistics
from sortinterp.sweeps import summaries
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, add_line, new_figure, new_panels

_FEW_LINES, _MOST_LINES, _MOST_PANELS = 4, 16, 12
_LEGEND_WIDTH = 60  # characters in a row of a narrow figure's legend
_LONGEST_LABEL = 36
_MOST_TICKS = 14
_CELL = "cell of the grid"
_WORDS = {
    "d_model": "Width (d_model)",
    "length": "Sequence length",
    "steps": "Training steps",
    "accuracy": "Accuracy",
    "sorted_share": "Share of inputs that end sorted",
    "order": "Order in the last attention row",
    "vote_order": "Order in the votes",
    "extra_moves": "Moves beyond the fewest",
    "top1": "Swaps at the largest gap",
    "top2": "Swaps at one of the two largest gaps",
}


def in_words(column: str) -> str:
    """The axis title for a column."""
    return _WORDS.get(column, str(column).replace("_", " ").capitalize())


def cell_label(names: Sequence[str], values: Sequence[Any]) -> str:
    """Such as `length 6, steps 1M`."""
    return ", ".join(f"{name} {compact(value)}" for name, value in zip(names, values, strict=True))


def compact(value: Any) -> str:
    """A setting's value as a label."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "None"
    if isinstance(value, bool | np.bool_) or not isinstance(value, int | float | np.number):
        if len(text := str(value)) <= _LONGEST_LABEL:
            return text
        return f"{text[:24]}\N{HORIZONTAL ELLIPSIS}{zlib.crc32(text.encode()):08x}"  # the checksum keeps it apart
    for suffix, unit in (("M", 10**6), ("k", 10**3)):
        if value >= unit and float(value) % (unit // 10) == 0:
            return f"{value / unit:g}{suffix}"
    return f"{value:.10g}"


def listed(values: pd.Series) -> str:
    """A setting's different values, such as `4, 8, 32`, or their number if they are many."""
    labels = [compact(value) for value, _ in values.groupby(values, dropna=False)]
    return ", ".join(labels) if len(labels) <= _MOST_LINES else f"{len(labels):,} values"


def _on_axis(values: Any, show: Any = str) -> Any:
    """Numbers as they are, and anything else as labels. `show` is `theme.text` where `add_line` does not escape."""
    values = pd.Series(values)
    return values if values.dtype.kind in "iuf" else [show(compact(value)) for value in values]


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
    notes = ["1 model" if count == 1 else f"{count} models" for count in points["count"]]
    add_line(figure, _on_axis(points[x]), points.value, name, low=points.low, high=points.high, notes=notes, **style)
    if counts:
        font = {"size": 10, "color": style.get("colour", theme.BLUE)}
        heights = points.high.fillna(points.value)
        labels = go.Scatter(x=_on_axis(points[x], theme.text), y=heights, text=points["count"].astype(str))
        labels.update(mode="text", textposition="top center", textfont=font, cliponaxis=False)
        labels.update(hoverinfo="skip", showlegend=False, legendgroup=theme.text(name))
        figure.add_trace(labels, row=style.get("row"), col=style.get("col"))


def add_null(figure: Figure, runs: pd.DataFrame, x: str, y: str, name: str, **style: Any) -> None:
    """Add the mean of a baseline at each `x`, as a dotted line."""
    means = runs.groupby(x)[y].mean()
    style.setdefault("colour", theme.GREY)
    add_line(figure, _on_axis(means.index), means, name, dash="dot", markers=False, **style)


def grid_axis(figure: Figure, values: pd.Series, *, log: bool = True) -> None:
    """Put a tick at each value of the setting, on a log scale where one is asked for and fits. Call it last."""
    ticks = pd.Series(values.groupby(values).size().index)
    if ticks.dtype.kind not in "iuf":
        figure.update_xaxes(type="category", categoryorder="array", categoryarray=_on_axis(ticks, theme.text))
        return
    positive = ticks[ticks > 0]
    spans_a_decade = positive.max() >= 10 * positive.min()
    is_log = log and (ticks.min() > 0 or (ticks.min() == 0 and spans_a_decade))
    figure.update_xaxes(type="log" if is_log else "linear")
    places = ticks
    if is_log and ticks.min() == 0:
        if len(ticks) > _MOST_TICKS:
            low, high = np.log10([positive.min(), positive.max()])
            ticks = pd.Series([0, *10 ** np.arange(np.ceil(low), np.floor(high) + 1)[:: 1 + int(high - low) // 10]])
        places = ticks.where(ticks > 0, _draw_zero_on_log_axis(figure, positive))
    if len(ticks) <= _MOST_TICKS:
        figure.update_xaxes(tickvals=places.tolist(), ticktext=[compact(tick) for tick in ticks], tickangle=0)


def _draw_zero_on_log_axis(figure: Figure, positive: pd.Series) -> float:
    """Move the points at 0 to the left of all others, behind a dashed break in the scale. Returns their place."""
    stride = (positive.max() / positive.min()) ** 0.1
    place = positive.min() / stride**2
    for trace in figure.data:
        hover = trace.hovertemplate and trace.hovertemplate.replace("%{x}", "%{customdata}")  # the true value
        trace.update(customdata=trace.x, hovertemplate=hover)
        trace.update(x=[place if at == 0 else at for at in trace.x])
    figure.add_vline(place * stride, line={"color": theme.GREY, "dash": "dash", "width": 1})
    return place


def curve(
    runs: pd.DataFrame,
    x: str = "d_model",
    y: str | Sequence[str] = "accuracy",
    *,
    by: str | Sequence[str] | None = None,
    panels: str | Sequence[str] | None = None,
    null: str | None = None,
    shares: bool = False,
    log_x: bool = True,
    title: str | None = None,
    x_title: str | None = None,
    y_title: str | None = None,
) -> Figure:
    """A score against a setting: the mean over seeds, its 95% interval, and the score's baseline.

    Unlike runs are kept apart: every other setting that varies gets lines or panels. Whatever is pooled, because you
    chose `by` or because there are too many, is named under the title.

    Args:
        runs: A table with a row for each model, such as `sweep`, `results` or `measure` returns.
        x: The column of the setting.
        y: The column of the score; or several columns, which get a panel each.
        by: The columns whose values get a line each.
        panels: The columns whose values get a panel each.
        null: The column of the baseline; each `y` followed by `_null` unless given, if there is one.
        shares: Whether `y` is true or false for each model. The interval is then Wilson's, not the bootstrap's.
        log_x: Whether the setting is on a log scale. A value of 0 then stands at the left, behind a dashed line.
            The scale is linear if a value is negative, or if there is a 0 and the rest span less than a factor of 10.
        title: The figure's title. `""` leaves it out, as it does for the next two.
        x_title: The title of the horizontal axis.
        y_title: The title of the vertical axis.

    Example:
        >>> runs = si.sweep("runs", length=3, d_model=[4, 8], seed=range(2), steps=2048)
        >>> si.views.curve(runs, "d_model", "order").save("order.html").name
        'order.html'
    """
    if not isinstance(runs, pd.DataFrame):
        raise TypeError(f"expected the table that sortinterp.sweep returns, but got {type(runs).__name__}.")
    if not (ys := list(dict.fromkeys(np.atleast_1d(y).tolist()))):
        raise ValueError("y names no score. Give a column, such as 'accuracy', or a list of columns.")
    nulls = {name: null or f"{name}_null" for name in ys if null or f"{name}_null" in runs}
    scores = list(dict.fromkeys([*ys, *nulls.values()]))
    lines, split = (None if names is None else np.atleast_1d(names).tolist() for names in (by, panels))
    for column in (x, *scores, *(lines or ()), *(split or ())):
        checks.one_of("a column", column, list(runs.columns))
    runs, left_out = _with_scores(summaries.with_defaults(runs), x, ys, scores)
    if lines is None:
        axes = summaries.grid_axes(runs, [x, *(split or ())], scores)
        lines, split = _lines_and_panels(runs, axes) if split is None else (axes, split)
    split = split or []
    keys = list(dict.fromkeys([x, *lines, *split]))
    pooled = summaries.pooled_columns(runs, keys, scores)

    mean = f"Mean over {'seeds' if 'seed' in runs else 'rows'}, with its 95% interval"
    subtitle = "Share of models, with Wilson's 95% interval" if shares else mean
    if runs[list(nulls.values())].notna().any(axis=None):
        subtitle += "; dotted: the baseline"
    if pooled:
        subtitle += ". Pooled over " + ", ".join(f"{name} ({listed(runs[name])})" for name in pooled)
    if left_out:
        subtitle += f". Left out, for lack of a value: {left_out:,} of {left_out + len(runs):,} rows"
    models = _one_row_a_model(runs, keys, scores)
    groups = labelled_groups(models, split)
    y_titles = [in_words(name) if y_title is None else y_title for name in ys]
    score_names = [y_title or in_words(y)] if isinstance(y, str) else list(map(in_words, ys))
    title = f"{', '.join(score_names)} against {x}" if title is None else title
    x_title = in_words(x) if x_title is None else x_title
    figure, places = _canvas(title, list(groups), x_title, dict(zip(ys, y_titles, strict=True)), subtitle)
    names = list(labelled_groups(models, lines))
    for (score, panel), place in zip(itertools.product(ys, groups.values()), places, strict=True):
        for name, line in labelled_groups(panel.dropna(subset=score), lines).items():
            index, legend = names.index(name), name or (score_names[0] if len(ys) == 1 else "Mean")
            colour, dash = theme.colour(index), "dash" if index // len(theme.COLOURS) % 2 else "solid"
            add_means(figure, line, x, score, legend, shares=shares, within=_CELL, colour=colour, dash=dash, **place)
            has_null = score in nulls and line[nulls[score]].notna().any()
            if has_null and not name:
                add_null(figure, line, x, nulls[score], "Baseline", **place)
            elif has_null:
                add_null(figure, line, x, nulls[score], f"Baseline ({name})", colour=colour, **place)
                figure.data[-1].update(showlegend=False, legendgroup=theme.text(name))
    grid_axis(figure, runs[x], log=log_x)
    legend_rows = sum(len(name) + 8 for name in names) // _LEGEND_WIDTH
    return figure.update_layout(height=figure.layout.height + 20 * legend_rows)


def _with_scores(runs: pd.DataFrame, x: str, ys: Sequence[str], scores: Sequence[str]) -> tuple[pd.DataFrame, int]:
    """The rows that have `x` and any of `ys`, with all `scores` as floats, and the number of other rows."""
    for name in scores:
        try:
            runs[name] = statistics.as_values(runs[name])
        except (TypeError, ValueError):
            raise ValueError(f"the column {name} does not hold numbers, so it has no mean. Choose a score.") from None
    for y in ys:
        if runs.dropna(subset=[x, y]).empty:
            raise ValueError(f"no run has a value of {y} and of {x}, so there is nothing to draw.")
    scored = runs.dropna(subset=x).dropna(subset=list(ys), how="all")
    return scored, len(runs) - len(scored)


def _lines_and_panels(runs: pd.DataFrame, axes: Sequence[str]) -> tuple[list[str], list[str]]:
    """The axes that get lines and those that get panels. Any for which there is no room are in neither."""
    sizes = {name: size for name in axes if (size := summaries.count_cells(runs, [name])) <= _MOST_LINES}
    if len(sizes) < 2 or summaries.count_cells(runs, list(sizes)) <= _FEW_LINES:
        return list(sizes), []
    line = max(sizes, key=lambda name: (sizes[name] <= len(theme.COLOURS), sizes[name]))
    lines = [name for name in sizes if summaries.count_cells(runs, [line, name]) == sizes[line] == sizes[name]]
    panels: list[str] = []
    for name in sizes:
        if name not in lines and summaries.count_cells(runs, [*panels, name]) <= _MOST_PANELS:
            panels.append(name)
    return lines, panels


def _one_row_a_model(runs: pd.DataFrame, keys: Sequence[str], scores: Sequence[str]) -> pd.DataFrame:
    """The rows to resample, each with its cell of the grid. A model with several rows at a point counts once."""
    cell = list(dict.fromkeys([*keys, *(name for name in summaries.varied_settings(runs) if name not in scores)]))
    runs = runs.assign(
        **{_CELL: runs.groupby([name for name in cell if name != "seed"] or cell, dropna=False).ngroup()}
    )
    if "seed" not in runs:
        return runs
    models = runs.groupby([_CELL, "seed"], dropna=False)
    return runs.assign(**{name: models[name].transform("mean") for name in scores}).drop_duplicates([_CELL, "seed"])


def labelled_groups(runs: pd.DataFrame, keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """The rows for each combination of the columns `keys`, by a label such as `length 6, steps 1M`."""
    groups = runs.groupby(list(keys), dropna=False) if keys else [((), runs)]
    return {cell_label(keys, values): group for values, group in groups}


def _canvas(
    title: str, groups: Sequence[str], x: str, y_titles: Mapping[str, str], subtitle: str
) -> tuple[Figure, list[dict[str, Any]]]:
    """An empty figure, and the place of the panel for each score and group. Long titles get wide panels."""
    y, *others = y_titles.values()
    if not others and not any(groups):
        return new_figure(title, x, y, subtitle=subtitle), [{}]
    panels, ys = list(groups) * len(y_titles), [words for words in y_titles.values() for _ in groups]
    if others and len(set(ys)) == 1:  # the axes do not tell the scores apart
        panels = [", ".join(filter(None, [in_words(score), group])) for score in y_titles for group in groups]
    longest = max(map(len, panels))
    columns = 2 if longest > 30 or len(panels) == 4 or (others and len(groups) == 2) else 3
    if longest > 48:
        columns = 1
    layout: dict[str, Any] = {"subtitle": subtitle, "columns": columns, "panel_height": 220, "share_y": not others}
    figure, places = new_panels(title, panels, x, ys if others else y, **layout)
    for index, place in enumerate(places):  # the panels of one score have one scale
        first = index - index % len(groups)
        figure.update_yaxes(matches=f"y{first + 1}" if first else "y", **place)
    return figure, places
