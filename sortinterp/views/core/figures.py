"""Plotly figures in the theme, and the lines and bands that many of them share. All labels here are plain text."""

import html
import json
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from sortinterp.views.core import theme
from sortinterp.views.core.theme import text
from sortinterp.views.core.view import Drawing, View

_SUBTITLE_WIDTH = 92  # characters that fit the narrowest figure


class Figure(go.Figure, View):
    """A Plotly figure that is also a `View`: it has `html()` and `save(path)`, and needs no network in a notebook.

    Example:
        >>> figure = si.views.attention_matrix(si.reference_agent(length=4))
        >>> figure.update_layout(title="My title").save("matrix.html").name
        'matrix.html'
    """

    _ipython_display_ = None  # Plotly's own goes through its global renderer, which may need a network or an extension
    _repr_html_ = View._repr_html_

    def _repr_mimebundle_(self, *_: Any, **__: Any) -> dict[str, str]:
        return {"text/plain": View.__repr__(self)}  # IPython adds `_repr_html_`

    def _drawing(self) -> Drawing:
        data = json.loads(self.to_json(validate=False))
        data["layout"].setdefault("height", theme.HEIGHT)
        return Drawing("plotly", html.unescape(self.layout.title.text or "Figure"), data)


def new_figure(title: str, x: str = "", y: str = "", *, subtitle: str = "", height: int = theme.HEIGHT) -> Figure:
    """An empty figure in the theme. `x` and `y` say in words what the axes measure."""
    lines = textwrap.wrap(subtitle, _SUBTITLE_WIDTH)
    return Figure(
        layout={
            "template": theme.TEMPLATE,
            "title": {"text": text(title), "subtitle": {"text": "<br>".join(map(text, lines))}},
            "xaxis": {"title": {"text": text(x)}},
            "yaxis": {"title": {"text": text(y)}},
            "height": height + 16 * len(lines[1:]),
            "margin": {"t": 68 + 16 * len(lines) if lines else 56},
        }
    )


def new_panels(
    title: str,
    panels: Sequence[str],
    x: str | Sequence[str] = "",
    y: str | Sequence[str] = "",
    *,
    subtitle: str = "",
    columns: int = 3,
    panel_height: int = 260,
    share_y: bool = False,
) -> tuple[Figure, list[dict[str, Any]]]:
    """A figure with a grid of titled panels, and each panel's `{"row": r, "col": c}`.

    `x` and `y` are one axis title for all panels, or one for each.
    """
    columns = min(columns, len(panels))
    rows, gap = math.ceil(len(panels) / columns), 100
    inner_height = rows * panel_height + (rows - 1) * gap
    figure = new_figure(title, subtitle=subtitle, height=inner_height + 190)
    spacing = 0.1 if share_y else 0.27 if isinstance(y, str) else 0.42  # room for nothing, ticks, or ticks and a title
    figure.set_subplots(
        rows,
        columns,
        subplot_titles=[text(panel) for panel in panels],
        shared_yaxes=share_y,
        vertical_spacing=gap / inner_height,
        horizontal_spacing=min(spacing / columns, 0.15),
    )
    figure.update_annotations(font_size=13, yshift=4).update_layout(margin_t=figure.layout.margin.t + 20 * any(panels))
    places = [{"row": index // columns + 1, "col": index % columns + 1} for index in range(len(panels))]
    for index, place in enumerate(places):
        figure.update_xaxes(title_text=text(x if isinstance(x, str) else x[index]), **place)
        if place["col"] == 1 or not isinstance(y, str):
            figure.update_yaxes(title_text=text(y if isinstance(y, str) else y[index]), **place)
    return figure, places


def add_line(
    figure: Figure,
    x: ArrayLike,
    y: ArrayLike,
    name: str,
    *,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    colour: str = theme.BLUE,
    dash: str = "solid",
    markers: bool = True,
    notes: Sequence[Any] | None = None,
    row: int | None = None,
    col: int | None = None,
) -> None:
    """Add a line, with a band from `low` to `high` wherever both are finite, and a hover note for each point.

    Lines of one name share one legend entry, across panels too.
    """
    xs, ys, label = np.asarray(x), np.asarray(y, float), text(name)
    listed = any(trace.name == label and trace.showlegend for trace in figure.data)
    hover = [""] * len(ys) if notes is None else [f"<br>{text(note)}" for note in notes]
    if low is not None and high is not None:
        lows, highs = np.asarray(low, float), np.asarray(high, float)
        known = np.isfinite(lows) & np.isfinite(highs)
        for index in np.flatnonzero(known):
            hover[index] = f" ({lows[index]:.3g} to {highs[index]:.3g}){hover[index]}"
        for run in np.split(np.flatnonzero(known), np.flatnonzero(np.diff(np.flatnonzero(known)) > 1) + 1):
            if len(run):
                figure.add_trace(_band(xs[run], lows[run], highs[run], label, colour), row=row, col=col)
    line = go.Scatter(
        x=xs,
        y=ys,
        name=label,
        legendgroup=label,
        showlegend=not listed,
        mode="lines+markers" if markers or len(ys) == 1 else "lines",
        line={"color": colour, "dash": dash, "width": 2},
        hovertext=hover if any(hover) else None,
        hovertemplate="%{x}: %{y:.4~g}" + "%{hovertext}" * any(hover),
    )
    figure.add_trace(line, row=row, col=col)


def _band(x: np.ndarray, low: np.ndarray, high: np.ndarray, group: str, colour: str) -> go.Scatter:
    """A filled outline. Around a lone point it has no area, and is drawn as a thick stroke."""
    return go.Scatter(
        x=np.concatenate([x, x[::-1]]),
        y=np.concatenate([high, low[::-1]]),
        mode="lines",
        fill="toself",
        fillcolor=theme.faded(colour),
        line={"width": 8 if len(x) == 1 else 0, "color": theme.faded(colour, 0.3)},
        legendgroup=group,
        showlegend=False,
        hoverinfo="skip",
    )
