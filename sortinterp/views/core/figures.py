"""Plotly figures in the theme, and the lines and bands that many of them share. All labels here are plain text."""

import html
import json
import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
import plotly.io as pio
from numpy.typing import ArrayLike

from sortinterp import checks
from sortinterp.files import PathLike, as_path, writable_file, write_atomically
from sortinterp.views.core import theme
from sortinterp.views.core.fitting import fitted
from sortinterp.views.core.theme import text
from sortinterp.views.core.view import SCRIPT_URL_VARIABLE, Drawing, View

IMAGE_FORMATS = (".pdf", ".svg", ".png")
PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"

_SUBTITLE_WIDTH = 92  # characters that fit a figure in a notebook
_NARROW_WIDTHS, _FULL_WIDTH = (280, 340, 480, 680), 900  # a page holds an arrangement for each, in pixels
_PIXELS_PER_INCH = 108  # so that ticks print at about 8 points
_PNG_DOTS_PER_INCH, _CSS_PIXELS_PER_INCH = 300, 96


class Figure(go.Figure, View):
    """A Plotly figure that is also a `View`. It saves as a page, or as a PDF, an SVG or a PNG for a paper.

    Example:
        >>> figure = si.views.attention_matrix(si.reference_agent(length=4))
        >>> figure.update_layout(title="My title").save("matrix.html").name
        'matrix.html'
    """

    def save(self, path: PathLike, *, width: float | None = None, height: float | None = None) -> Path:
        """Write a page that needs no network or, if the name ends in `.pdf`, `.svg` or `.png`, an image.

        An image is laid out for its width, with ticks at about 8 points. It needs Kaleido, which is the extra
        `images`, and Chrome or Chromium.

        Args:
            path: The file.
            width: An image's width in inches; 6.5 unless given. One column of a two-column paper is about 3.25.
            height: An image's height in inches; as much as the panels and labels need unless given.
        """
        suffix = as_path(path).suffix.lower()
        if suffix not in IMAGE_FORMATS:
            if (width, height) != (None, None):
                raise ValueError("width and height size an image, but a page fits its window. End the name in .pdf.")
            return View.save(self, path)
        width = checks.real("width, in inches,", 6.5 if width is None else width, 2.5, 30)
        height = None if height is None else checks.real("height, in inches,", height, 1, 30)
        writable_file(path)
        return write_atomically(path, self._image(suffix[1:], width, height))

    def _image(self, kind: str, inches: float, height: float | None) -> bytes:
        try:
            import kaleido
            import kaleido.errors
        except ImportError:
            remedy = 'pip install "kaleido>=1.1" (the extra sortinterp[images])'
            raise ModuleNotFoundError(f"saving a {kind.upper()} needs Kaleido. Install it with: {remedy}.") from None

        width = max(round(inches * _PIXELS_PER_INCH), self._least_width())
        layout, changes = fitted(self, width, height and height * width / inches)
        data = [trace | change for trace, change in zip(self.to_dict()["data"], changes, strict=True)]
        scale = inches / width * (_PNG_DOTS_PER_INCH if kind == "png" else _CSS_PIXELS_PER_INCH)
        options = {"format": kind, "width": width, "height": layout.get("height", theme.HEIGHT), "scale": scale}
        drawn = _as_json({"data": data, "layout": layout})
        try:  # Kaleido would fetch MathJax from the network
            return kaleido.calc_fig_sync(drawn, opts=options, kopts={"mathjax": False})
        except kaleido.errors.ChromeNotFoundError:
            raise RuntimeError(
                f"saving a {kind.upper()} needs Chrome or Chromium, and none was found. Install one, set BROWSER_PATH "
                "to where it is, or run kaleido_get_chrome, which downloads it."
            ) from None

    def _least_width(self) -> int:
        """The pixels below which a figure cannot be rearranged, and is shrunk. A view sets them in `layout.meta`."""
        meta = self.layout.meta
        return meta.get("min_width", 0) if isinstance(meta, dict) else 0

    def _plotly_json(self) -> dict[str, Any]:
        data = json.loads(self.to_json(validate=False))
        data["layout"].setdefault("height", theme.HEIGHT)
        return data

    def _drawing(self) -> Drawing:
        widths = [] if self.layout.width else sorted({max(each, self._least_width()) for each in _NARROW_WIDTHS})
        narrow = [{"width": width, **fitted(self, width)._asdict()} for width in widths]
        for each in narrow:
            each["layout"].pop("template", None)  # the script takes it from the full layout
        data = self._plotly_json() | {"narrow": _as_json(narrow), "full_width": _FULL_WIDTH, "dark": theme.DARK}
        return Drawing("plotly", self._title(), data)

    def _title(self) -> str:
        return html.unescape(self.layout.title.text or "Figure")

    _ipython_display_ = None  # Plotly's own puts its 5 MB script into the notebook

    def _repr_html_(self) -> str | None:
        return View._repr_html_(self) if os.environ.get(SCRIPT_URL_VARIABLE) else None

    def _repr_mimebundle_(self, *_: Any, **__: Any) -> dict[str, Any]:
        bundle = {"text/plain": f"<Figure {self._title()!r}: show it in a notebook, or call .save('figure.html')>"}
        if os.environ.get(SCRIPT_URL_VARIABLE):
            return bundle  # IPython adds `_repr_html_`
        if (renderer := pio.renderers.default) and renderer != "browser" and "plotly_mimetype" not in renderer:
            return bundle | go.Figure._repr_mimebundle_(self)  # the user's choice, or Plotly's for such as Colab
        return bundle | {PLOTLY_MIME_TYPE: self._plotly_json() | {"config": {"displaylogo": False}}}


def _as_json(value: Any) -> Any:
    """`value` with its arrays and NumPy numbers as plain lists and numbers."""
    return json.loads(pio.json.to_json_plotly(value))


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


def words_alone(title: str, words: str) -> Figure:
    """A figure with no axes, for a result that has no numbers to draw."""
    return new_figure(title, subtitle=words, height=100).update_xaxes(visible=False).update_yaxes(visible=False)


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

    `x` and `y` are one axis title for all panels, or one for each. With no panels, the figure says that it is empty.
    """
    if not panels:
        return words_alone(title, "There is nothing to draw here."), []
    columns = min(columns, len(panels))
    rows, gap = math.ceil(len(panels) / columns), 100
    inner_height = rows * panel_height + (rows - 1) * gap
    figure = new_figure(title, subtitle=subtitle, height=inner_height + 190)
    room_for_y_axis = 0.27 if isinstance(y, str) else 0.42  # its ticks, or those and a title
    spacing = 0.1 if share_y else room_for_y_axis
    figure.set_subplots(
        rows,
        columns,
        shared_yaxes=share_y,
        vertical_spacing=gap / inner_height,
        horizontal_spacing=min(spacing / columns, 0.15),
    )
    titles = [_panel_title(panel, number) for number, panel in enumerate(panels, start=1) if panel]
    if titles:
        figure.update_layout(annotations=titles, margin_t=figure.layout.margin.t + 20)
    places = [{"row": index // columns + 1, "col": index % columns + 1} for index in range(len(panels))]
    for index, place in enumerate(places):
        figure.update_xaxes(title_text=text(x if isinstance(x, str) else x[index]), **place)
        if place["col"] == 1 or not isinstance(y, str):
            figure.update_yaxes(title_text=text(y if isinstance(y, str) else y[index]), **place)
    return figure, places


def _panel_title(words: str, number: int) -> dict[str, Any]:
    """An annotation that is tied to its panel's axes, and so moves with them."""
    axis = "" if number == 1 else number
    place = {"xref": f"x{axis} domain", "yref": f"y{axis} domain", "x": 0.5, "y": 1, "yanchor": "bottom", "yshift": 4}
    return place | {"name": "panel title", "text": text(words), "showarrow": False, "font": {"size": 13}}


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

    Lines of one name share one legend entry, across panels too. Values of `x` that are text become categories.
    """
    xs, ys, label = np.asarray(x), np.asarray(y, float), text(name)
    if any(isinstance(each, str) for each in xs):
        xs = np.array(theme.texts(xs), object)
        figure.update_xaxes(type="category", row=row, col=col)  # or Plotly would read "1e3" as a number
    listed = any(trace.name == label and trace.showlegend for trace in figure.data)
    hover = [""] * len(ys) if notes is None else [f"<br>{text(note)}" for note in notes]
    if low is not None and high is not None:
        lows, highs = np.asarray(low, float), np.asarray(high, float)
        known = np.flatnonzero(np.isfinite(lows) & np.isfinite(highs))
        for index in known:
            hover[index] = f" ({lows[index]:.3g} to {highs[index]:.3g}){hover[index]}"
        for run in np.split(known, np.flatnonzero(np.diff(known) > 1) + 1):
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
        hovertemplate="%{x}: %{y:.4~g}%{hovertext}" if any(hover) else "%{x}: %{y:.4~g}",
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
