"""The one look of every figure. It is set on each figure, and never on Plotly's global defaults."""

import html
from collections.abc import Iterable
from typing import Any

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, MUTED, GREY, GRID, PAPER = "#1F2933", "#52606D", "#7B8794", "#E4E7EB", "#FFFFFF"
DARK = {INK: "#E4E7EB", MUTED: "#B0B9C3", GRID: "#3A414C", PAPER: "#1E2129", BLUE: "#3D9BE0"}  # on a dark page
COLOURS = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, INK, GREY)
DASHES = ("solid", "dash", "dot", "dashdot")

SEQUENTIAL = [[0, "#F7FBFF"], [0.25, "#C6DBEF"], [0.5, "#6BAED6"], [0.75, "#2171B5"], [1, "#08306B"]]
DIVERGING = [[0, "#8C3A00"], [0.25, "#F1A340"], [0.5, "#FAFAFA"], [0.75, "#6BAED6"], [1, "#08306B"]]
# Where cells are written on, the scales end in colours on which black has a contrast of 5 to 1.
LIGHT_SEQUENTIAL = [[0, "#F7FBFF"], [0.5, "#9ECAE1"], [1, "#3585C0"]]
LIGHT_DIVERGING = [[0, "#D06A10"], [0.25, "#F6BE7A"], [0.5, "#FAFAFA"], [0.75, "#9ECAE1"], [1, "#3585C0"]]

HEIGHT = 420
SHARE_RANGE = [-0.03, 1.03]
PERCENT_AXIS = {"range": [0, 1.08], "tickformat": ".0%", "dtick": 0.25}

_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "linecolor": GREY,
    "showline": True,
    "ticks": "outside",
    "ticklen": 4,
    "tickcolor": GREY,
    "title": {"standoff": 10, "font": {"size": 14}},
    "zeroline": False,
}

TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "title": {
            "font": {"size": 17},
            "subtitle": {"font": {"size": 12, "color": MUTED}},
            "x": 0,
            "xref": "container",
            "y": 1,
            "yref": "container",
            "yanchor": "top",
            "pad": {"l": 12, "t": 16},
        },
        "colorway": COLOURS,
        "colorscale": {"sequential": SEQUENTIAL, "diverging": DIVERGING},
        "coloraxis": {"colorbar": {"thickness": 14, "outlinewidth": 0, "title": {"side": "right"}}},
        "paper_bgcolor": PAPER,
        "plot_bgcolor": PAPER,
        "margin": {"l": 64, "r": 24, "t": 84, "b": 56},
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "hoverlabel": {"namelength": -1},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


def text(value: Any) -> str:
    """`value` for a Plotly title, name, tick or hover, where tags, `%{...}` and `$...$` would be interpreted."""
    return html.escape(str(value), quote=False).replace("%", "&#37;").replace("$", "&#36;")


def texts(values: Iterable[Any]) -> list[str]:
    """`text` of each value."""
    return [text(value) for value in values]


def colour(index: int) -> str:
    """The colour of the series with this index."""
    return COLOURS[index % len(COLOURS)]


def faded(hex_colour: str, opacity: float = 0.18) -> str:
    """A `#RRGGBB` colour made translucent."""
    red, green, blue = bytes.fromhex(hex_colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"
