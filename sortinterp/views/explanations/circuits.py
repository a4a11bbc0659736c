"""A circuit as a diagram, its faithfulness curve, and the effect of each path."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from sortinterp import checks
from sortinterp.explanations.circuits import NULL_DRAWS, Circuit
from sortinterp.rasp.compiled import compiled_behind
from sortinterp.result import counted
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import only_metric, probe_result, probe_table, shortened
from sortinterp.views.core.figures import Figure, add_line, new_figure
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.theme import text

_USUAL_EDGES, _MOST_EDGES = 40, 300
_ROW_HEIGHT = 84
_END_DEPTHS = {"embed": (-1.0, 0), "pos": (-1.0, 1), "logits": (np.inf, 0)}
_LEANS = {"a": -0.3, "m": 0.3}  # of a head or an MLP that is alone in its row
_KINDS = {  # by a target's ending: its name in the legend, its colour, and how far its curve moves aside
    "q": ("into queries", theme.ORANGE, -0.12),
    "k": ("into keys", theme.GREEN, 0.12),
    "v": ("into values", theme.BLUE, 0.0),
    "": ("into an MLP or the logits", theme.GREY, 0.0),
}

Point = Float[np.ndarray, "2"]


def circuit_diagram(circuit: Circuit, edges: int | None = None) -> Figure:
    """The top edges of a circuit, from the embeddings up to the logits. A compiled model's nodes name their operations.

    Args:
        circuit: The result of `find_circuit`.
        edges: How many to draw. Unless given, those of `circuit.top(0.99)`, and at most 40.

    Example:
        >>> figure = si.views.circuit_diagram(si.find_circuit(si.reference_agent(length=4)))
    """
    circuit = probe_result(circuit, "sortinterp.find_circuit", Circuit)
    if edges is None:
        edges = min(len(circuit.top(0.99)), int(circuit.curve.edges[circuit.curve.edges <= _USUAL_EDGES].max()))
    shown = circuit.edges.head(checks.whole("edges", edges, 1, _MOST_EDGES))
    heads, kinds = zip(*map(_node_and_kind, shown.target), strict=True)
    places = _places({*shown.source, *heads})
    opposes = shown.score * circuit.effect < 0
    subtitle = _subtitle(circuit, len(shown))
    if opposes.any():
        subtitle += " Dotted edges work against the others."
    rows = 1 + max(place[1] for place in places.values())
    figure = new_figure("The circuit", subtitle=subtitle, height=int(170 + _ROW_HEIGHT * rows))
    widths = 1 + 6 * np.sqrt(shown.score.abs() / (shown.score.abs().max() or 1))
    for edge, head, kind, width, dotted in zip(shown.itertuples(), heads, kinds, widths, opposes, strict=True):
        name, colour, aside = _KINDS[kind]
        x, y = _curve(places[str(edge.source)], places[head], aside, np.array(list(places.values()))).T
        line = {"color": colour, "width": width, "dash": "dot" if dotted else "solid"}
        hover = f"{edge.source} to {edge.target}: {edge.score:.3g}<extra></extra>"
        figure.add_scatter(x=x, y=y, mode="lines", line=line, hovertemplate=hover, legendgroup=name, showlegend=False)
    for name, colour, _ in (style for kind, style in _KINDS.items() if kind in kinds):
        key = go.Scatter(x=[None], y=[None], mode="lines", line={"color": colour, "width": 3}, name=name)
        figure.add_trace(key.update(legendgroup=name, showlegend=True))
    box = {"showarrow": False, "bgcolor": theme.PAPER, "bordercolor": theme.GREY, "borderpad": 3, "font": {"size": 12}}
    labels = [{"x": x, "y": y, "text": _label(node, circuit.model), **box} for node, (x, y) in places.items()]
    figure.update_xaxes(visible=False, range=[-1.1, 1.1]).update_yaxes(visible=False, range=[-0.4, rows - 0.6])
    widest = np.bincount([int(place[1]) for place in places.values()]).max()
    least_width = int(widest * (95 if compiled_behind(circuit.model) is None else 165))
    return figure.update_layout(annotations=labels, margin_l=24, meta={"min_width": least_width})


def _node_and_kind(target: str) -> tuple[str, str]:
    return (target[:-2], target[-1]) if target[-2:] in (".q", ".k", ".v") else (target, "")


def _subtitle(circuit: Circuit, count: int) -> str:
    point = circuit.curve[circuit.curve.edges == count]
    words = f"The top {count:,} of {len(circuit.edges):,} edges"
    if len(point):
        words += f": faithfulness {point.faithfulness.item():z.2f}"
        words += f", baseline {point.faithfulness_null.item():z.2f} (as many random edges)"
    if left_out := circuit.edges.needed[count:].sum():
        words += f". They leave out {counted(left_out, 'edge')} that the model needs"
    words += f". Each leads upwards, and a thicker one has a greater {circuit.method} score."
    return f"{words} a1.h0 is head 0 of layer 1, and m1 that layer's MLP."


def _depth(node: str) -> tuple[float, int]:
    """A node's step in the forward pass, and its place among those of that step."""
    if node in _END_DEPTHS:
        return _END_DEPTHS[node]
    layer, _, head = node[1:].partition(".h")
    return (2 * int(layer), int(head)) if head else (2 * int(layer) + 1, 0)


def _places(nodes: set[str]) -> dict[str, Point]:
    """A row for each step. Rows of one node lean left and right in turn, so that edges can pass them."""
    places = {}
    for y, (_, group) in enumerate(itertools.groupby(sorted(nodes, key=_depth), lambda node: _depth(node)[0])):
        row = list(group)
        for number, node in enumerate(row):
            lean = _LEANS.get(node[0], 0) if len(row) == 1 else 0
            places[node] = np.array([(2 * number + 1) / len(row) - 1 + lean, y])
    return places


def _curve(start: Point, end: Point, aside: float, nodes: Float[np.ndarray, "node 2"]) -> Float[np.ndarray, "point 2"]:
    """An arc from `start` to `end`, with the least bend that keeps it clear of the nodes in the rows between."""
    between = nodes[(nodes[:, 1] > start[1]) & (nodes[:, 1] < end[1])]

    def across(share: np.ndarray, bend: float) -> np.ndarray:
        return start[0] + share * (end[0] - start[0]) + 4 * share * (1 - share) * (bend + aside)

    def clearance(bend: float) -> float:
        x = across((between[:, 1] - start[1]) / (end[1] - start[1]), bend)
        return float(np.abs(x - between[:, 0]).min(initial=0.28))

    shares = np.linspace(0, 1, 25)
    bends = [each for each in sorted(np.linspace(-1, 1, 21), key=abs) if np.abs(across(shares, each)).max() < 1.08]
    return np.column_stack([across(shares, max(bends, key=clearance)), start[1] + shares * (end[1] - start[1])])


def _label(node: str, model: Any) -> str:
    """A node's name, over those of the operations that the compiler put there."""
    if (program := compiled_behind(model)) is None:
        return f"<b>{node}</b>"
    names = []
    for each in program.operations:
        if node == (f"m{each.layer}" if each.neurons else f"a{each.layer}.h{each.head}"):
            names.append(shortened(each.name, 20))
    shown = names if len(names) <= 2 else [names[0], f"and {len(names) - 1} more"]
    return "<br>".join([f"<b>{node}</b>", *map(text, shown)])


def faithfulness(circuit: Circuit) -> Figure:
    """A circuit's faithfulness by the number of edges kept, beside that of as many random edges.

    Example:
        >>> figure = si.views.faithfulness(si.find_circuit(si.reference_agent(length=4)))
    """
    curve = probe_result(circuit, "sortinterp.find_circuit", Circuit).curve
    needed = circuit.edges.needed.sum()
    subtitle = "All other edges carry the corrupted run's values. Faithfulness is 1 with every edge, and 0 with none."
    if needed > 1:
        subtitle += f" The model needs each of the first {needed:,}, so fewer score well only where corruptions cancel."
    figure = new_figure("How much the top edges keep", "edges kept", "faithfulness", subtitle=subtitle)
    if is_long := len(circuit.edges) > 100:
        curve = curve[curve.edges > 0]
    add_line(figure, curve.edges, curve.faithfulness, f"top edges, by {circuit.method} score")
    baseline = f"baseline: random edges, mean of {NULL_DRAWS}"
    add_line(figure, curve.edges, curve.faithfulness_null, baseline, colour=theme.ORANGE, dash="dash")
    return figure.update_xaxes(type="log" if is_long else "linear")


def path_patching(table: pd.DataFrame) -> Figure:
    """A table from `patch_path`: each path's effect, by source and target. With a row a pair, their mean is drawn.

    Example:
        >>> figure = si.views.path_patching(si.patch_path(si.reference_agent(length=4)))
    """
    table = probe_table(table, "sortinterp.patch_path", ["source", "target", "effect"])
    effects = table.groupby(["target", "source"]).effect.mean().unstack()
    effects = effects.loc[table.target.unique(), sorted(effects.columns, key=_depth)]
    grid = Grid(effects, list(effects.columns), list(effects.index), "source", "target")
    subtitle = "Each cell is a run in which only that target reads what that source wrote in the other run."
    measure = f"change in {only_metric(table)}"
    return heatmap("The effect of each path", grid, measure, subtitle=subtitle, columns=1)
