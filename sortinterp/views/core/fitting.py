"""Rearranging a figure for a given width, such as a phone's screen or a column of a paper, at the same size of type.

Panels move to fewer columns, text wraps, ticks turn or thin out, and colour bars go under their panels. Plotly does
none of this itself. Sizes are in pixels, and those of text are estimates that suit a wide font.
"""

import base64
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

_LETTER, _LINE = 0.6, 1.3  # the width of a letter and the height of a line, in font sizes
_TICK_FONT, _TITLE_FONT, _SUBTITLE_FONT, _AXIS_FONT = 12, 16, 12, 13
_PAD, _COLOUR_BAR = 14, 66
_RIGHT_MARGIN = 22  # holds half of a last tick's label
_PIECE = re.compile(r"<[^>]*>|&#?\w+;|.", re.DOTALL)  # a tag, or one visible character

Settings = dict[str, Any]


class Fitted(NamedTuple):
    """A figure's layout at another width, and what to change in each of its traces."""

    layout: Settings
    changes: list[Settings]


@dataclass
class _Panel:
    """One pair of axes. Its dicts are parts of the layout, and are edited in place."""

    x: Settings
    y: Settings
    title: Settings
    traces: dict[int, Any]
    height: float


def fitted(figure: go.Figure, width: float, height: float | None = None) -> Fitted:
    """`figure` arranged for `width`. Unless `height` is given, it grows as tall as its panels and labels need."""
    layout, changes = figure.layout.to_plotly_json(), [Settings() for _ in figure.data]
    if not figure.data and "annotations" not in layout:  # there are only words
        top = _fit_title(layout, width)
        return Fitted(layout | {"margin": {"t": top, "b": 0}, "height": math.ceil(height or top + 20)}, changes)
    rows = _rows_of_panels(figure, layout)
    if not rows:
        return Fitted(layout | ({"height": height} if height else {}), changes)
    rows = _regrouped(rows, width)
    columns = max(map(len, rows))
    lefts = [
        max(_fit_y_axis(row[column], 0.38 * width / columns) for row in rows if column < len(row))
        for column in range(columns)
    ]
    across = (width - sum(lefts) - _RIGHT_MARGIN + _PAD) / columns - _PAD
    paper_width = width - lefts[0] - _RIGHT_MARGIN
    for row in rows:
        for column, panel in enumerate(row):
            start = sum(lefts[1 : column + 1]) + column * (across + _PAD)
            panel.x["domain"] = [start / paper_width, min((start + across) / paper_width, 1)]
            for number, trace in panel.traces.items():
                if _cells_are_too_small(trace, across):
                    changes[number]["texttemplate"] = ""
    margin = {"l": lefts[0], "r": _RIGHT_MARGIN, "t": _fit_title(layout, width), "b": 4}
    margins = margin["t"] + margin["b"] + _fit_legend(figure, changes, width)  # Plotly adds the legend to the margin
    paper_height = _stack(rows, layout, across, height and height - margins)
    layout["legend"] = layout.get("legend", {}) | {"traceorder": "normal", "font": {"size": _TICK_FONT}, "maxheight": 1}
    if "x" not in layout["legend"]:
        layout["legend"] |= {"x": 0, "xref": "container"}
    return Fitted(layout | {"margin": margin, "height": math.ceil(paper_height + margins)}, changes)


def _rows_of_panels(figure: go.Figure, layout: Settings) -> list[list[_Panel]]:
    """The panels as they stand now; none if the figure is not a plain grid of them."""
    if not all("xaxis" in trace for trace in figure.data):
        return []
    margin = layout.get("template", {}).get("layout", {}).get("margin", {}) | layout.get("margin", {})
    paper_height = layout.get("height", 420) - margin.get("t", 80) - margin.get("b", 80)
    traces: dict[tuple[str, str], dict[int, Any]] = {}
    for number, trace in enumerate(figure.data):
        traces.setdefault((trace.xaxis or "x", trace.yaxis or "y"), {})[number] = trace
    titles = {
        (note["xref"].split()[0], note["yref"].split()[0]): note
        for note in layout.get("annotations", [])
        if note.get("name") == "panel title"
    }
    panels = []
    for names in dict.fromkeys([*traces, *titles]):
        x, y = (layout.setdefault(f"{name[0]}axis{name[1:]}", {}) for name in names)
        if "overlaying" in x or "overlaying" in y:
            return []
        x.setdefault("domain", [0, 1])
        bottom, top = y.setdefault("domain", [0, 1])
        panels.append(_Panel(x, y, titles.get(names, {}), traces.get(names, {}), (top - bottom) * paper_height))
    used = [id(axis) for panel in panels for axis in (panel.x, panel.y)]
    for name in [name for name in layout if re.fullmatch(r"[xy]axis\d+", name) and id(layout[name]) not in used]:
        del layout[name]  # the empty end of the grid
    panels.sort(key=lambda panel: (-panel.y["domain"][1], panel.x["domain"][0]))
    return [list(row) for _, row in itertools.groupby(panels, lambda panel: panel.y["domain"][1])]


def _regrouped(rows: list[list[_Panel]], width: float) -> list[list[_Panel]]:
    """The same rows where they fit, and otherwise shorter ones, in which every panel has its own ticks."""
    shares_y = any(panel.y.get("showticklabels") is False for row in rows for panel in row)
    if width / max(map(len, rows)) >= (130 if shares_y and width > 560 else 195):
        return rows
    for row in rows:
        for panel in row:
            panel.y["showticklabels"] = True
            if not _title(panel.y):
                panel.y["title"] = dict(row[0].y.get("title", {}))
    panels, columns = [panel for row in rows for panel in row], max(1, int(width // 280))
    return [panels[start : start + columns] for start in range(0, len(panels), columns)]


def _stack(rows: list[list[_Panel]], layout: Settings, across: float, height: float | None) -> float:
    """Put each row, with its labels and any colour bar, under the one before. Returns the height of them all."""
    last_row_of_scale = {
        trace.coloraxis: number
        for number, row in enumerate(rows)
        for panel in row
        for trace in panel.traces.values()
        if getattr(trace, "coloraxis", None)
    }
    above = [max(_wrap(panel.title, across, _AXIS_FONT) for panel in row) + 10 for row in rows]
    below = [max(_fit_x_axis(panel, across) for panel in row) for row in rows]
    tall = np.array([max(panel.height for panel in row) for row in rows])
    labels = sum(above) + sum(below) + _COLOUR_BAR * len(last_row_of_scale)
    if height is not None:
        if height - labels < 40 * len(rows):
            raise ValueError("the titles, labels and legend leave no room at that height. Raise it, or leave it out.")
        tall *= (height - labels) / tall.sum()
    total, used = labels + float(tall.sum()), 0.0
    for number, row in enumerate(rows):
        used += above[number]
        for panel in row:
            panel.y["domain"] = [max(1 - (used + tall[number]) / total, 0), 1 - used / total]
        used += tall[number] + below[number]
        for name in (name for name, last in last_row_of_scale.items() if last == number):
            bar = layout.setdefault(name, {}).setdefault("colorbar", {})
            bar |= {"orientation": "h", "x": 1, "xanchor": "right", "y": 1 - used / total}
            bar |= {"yanchor": "top", "lenmode": "pixels", "len": 250, "thickness": 10, "nticks": 5}
            bar["title"] = bar.get("title", {}) | {"side": "bottom", "font": {"size": _TICK_FONT}}
            used += _COLOUR_BAR
    return total


def _fit_title(layout: Settings, width: float) -> float:
    """Wrap the title and the subtitle. Returns the room that they need."""
    title = layout.setdefault("title", {})
    subtitle = title.setdefault("subtitle", {})
    subtitle["text"] = subtitle.get("text", "").replace("<br>", " ")
    title["font"] = {"size": _TITLE_FONT} | title.get("font", {})
    room = _wrap(title, width - 24, title["font"]["size"]) + _wrap(subtitle, width - 24, _SUBTITLE_FONT)
    return room + 32 if room else 2


def _fit_legend(figure: go.Figure, changes: list[Settings], width: float) -> float:
    """Wrap the names in the legend. Returns the room that it needs under the panels."""
    listed = {
        number: trace.name
        for number, trace in enumerate(figure.data)
        if trace.name and trace.showlegend is not False and trace.type != "heatmap"
    }
    is_shown = figure.layout.showlegend
    if is_shown is None:
        is_shown = len(listed) > 1 or any(trace.showlegend for trace in figure.data)
    if not (is_shown and listed):
        return 0
    for number, name in listed.items():
        changes[number]["name"] = listed[number] = wrapped(name, width - 130, _TICK_FONT)
    widths, heights = np.array([_size(name, _TICK_FONT) for name in listed.values()]).T + np.array([[45], [4]])
    in_a_row = len(listed) if widths.sum() < width - 80 else max(1, int((width - 80) // widths.max()))
    return 12 + sum(heights[start : start + in_a_row].max() for start in range(0, len(listed), in_a_row))


def _fit_y_axis(panel: _Panel, room: float) -> float:
    """Wrap the ticks to `room`, and make the panel tall enough for them. Returns the room needed on its left."""
    axis = panel.y
    if axis.get("visible") is False:
        return _PAD
    font, labels = _ticks(panel, "y")
    ticks = 0.0 if axis.get("showticklabels") is False else 5 * _LETTER * font
    if labels and ticks:
        axis["ticktext"] = [wrapped(each, max(room, 80), font) for each in labels]
        ticks, tallest = np.max([_size(each, font) for each in axis["ticktext"]], axis=0)
        if axis["ticktext"] != labels:
            panel.height = max(panel.height, len(labels) * (tallest + 10))
    title = _wrap(axis.get("title", {}), panel.height + 30, _AXIS_FONT)
    return ticks + 8 + (title + 14 if title else 0)


def _fit_x_axis(panel: _Panel, across: float) -> float:
    """Turn or thin the ticks where they would touch. Returns the room needed under the panel."""
    axis = panel.x
    if axis.get("visible") is False:
        return 4
    font, labels = _ticks(panel, "x")
    depth = _LINE * font
    if labels:
        places, gap = _tick_places(axis) * across, 7 if axis.get("type") == "log" else 3
        widths, heights = np.array([_size(each, font) for each in labels]).T
        is_turned = not _clear(places, widths + gap).all() and axis.get("type") != "log"
        kept = _clear(places, heights - 1 if is_turned else widths + gap)
        axis["tickvals"] = list(itertools.compress(axis["tickvals"], kept))
        axis["ticktext"] = list(itertools.compress(labels, kept))
        axis["tickangle"], depth = (-90, widths.max()) if is_turned else (0, heights.max())
    else:
        axis["tickangle"] = 0
        axis.setdefault("nticks", max(3, int(across // 55)))
    title = _wrap(axis.get("title", {}), across + 10, _AXIS_FONT)
    return depth + 16 + (title + 12 if title else 0)


def _ticks(panel: _Panel, letter: str) -> tuple[float, list[str]]:
    """Set an axis's smaller fonts. Returns the size of its ticks, and their labels unless Plotly chooses them."""
    axis = getattr(panel, letter)
    if _title(axis):
        axis["title"].setdefault("font", {"size": _AXIS_FONT})
    font = axis.setdefault("tickfont", {}).setdefault("size", _TICK_FONT)
    if "tickvals" in axis:
        axis["tickvals"] = _listed(axis["tickvals"])
    elif axis.get("type") == "category":
        values = (value for trace in panel.traces.values() for value in _listed(trace[letter]))
        ordered = dict.fromkeys([*_listed(axis.get("categoryarray")), *values])
        axis["tickvals"] = [each for each in ordered if each is not None]
    labels = axis.get("ticktext", axis.get("tickvals", []))
    return font, [f"{each:g}" if isinstance(each, float) else str(each) for each in labels]


def _listed(values: Any) -> list[Any]:
    """An array of Plotly's as a list. In a figure that was copied or unpickled, it may be encoded."""
    if isinstance(values, dict):
        return np.frombuffer(base64.b64decode(values["bdata"]), values["dtype"]).tolist()
    return [] if values is None else list(values)


def _tick_places(axis: Settings) -> np.ndarray:
    """Where the ticks are, as shares of the axis, if it reaches about half a step beyond the outer ones."""
    count = len(axis["tickvals"])
    values = np.asarray(axis["tickvals"])
    if axis.get("type") == "category" or values.dtype.kind not in "iuf":
        values = np.arange(count)
    values = np.log(np.maximum(values, 1e-300)) if axis.get("type") == "log" else values.astype(float)
    return values / (np.ptp(values) or 1) * (count - 1) / count


def _clear(places: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which labels to keep, from the left, so that none touches the one before."""
    kept, edge = np.zeros(len(places), bool), -math.inf
    for index in places.argsort():
        if places[index] - sizes[index] / 2 >= edge:
            kept[index], edge = True, places[index] + sizes[index] / 2
    return kept


def _cells_are_too_small(trace: Any, across: float) -> bool:
    if trace.type != "heatmap" or not trace.texttemplate or trace.text is None:
        return False
    return max(_size(str(cell), 8)[0] for row in trace.text for cell in row) > across / len(trace.text[0]) - 2


def _title(axis: Settings) -> str:
    return axis.get("title", {}).get("text", "")


def _wrap(holder: Settings, room: float, font: float) -> float:
    """Wrap the text of a title or an annotation in place. Returns its height."""
    if not holder.get("text"):
        return 0
    holder["text"] = wrapped(holder["text"], room, font)
    return _size(holder["text"], font)[1]


def _letters(markup: str) -> int:
    return sum(not piece.startswith("<") for piece in _PIECE.findall(markup))


def _size(markup: str, font: float) -> tuple[float, float]:
    lines = markup.split("<br>")
    return max(map(_letters, lines)) * _LETTER * font, len(lines) * _LINE * font


def wrapped(markup: str, room: float, font: float) -> str:
    """Plotly's markup with line breaks where `room` ends: at a space or an underscore, never in a tag or an entity."""
    most, lines = max(4, int(room / (_LETTER * font))), []
    for given in markup.split("<br>"):
        line: list[str] = []
        for piece in _PIECE.findall(given):
            line.append(piece)
            if _letters("".join(line)) > most:
                space = max((at for at, each in enumerate(line) if each == " "), default=0)
                end = space or max((at for at, each in enumerate(line[:-1], 1) if each == "_"), default=-1)
                lines.append("".join(line[:end]))
                line = line[space + 1 :] if space else line[end:]
        lines.append("".join(line))
    return "<br>".join(lines)
