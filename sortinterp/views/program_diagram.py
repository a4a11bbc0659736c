"""A RASP program as a graph, from its inputs at the top to its output at the bottom."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

from sortinterp.rasp.compiled import compiled_behind
from sortinterp.rasp.graph import Names, Operation, operations_of, walk
from sortinterp.rasp.language import RASPExpr
from sortinterp.views.core.figures import Figure, new_figure
from sortinterp.views.core.theme import text
from sortinterp.views.program_colours import operation_colours

Node = tuple[str, int]  # an operation in its own row, or a point that its outgoing edges pass in a later row
_ROW_HEIGHT, _BOX = 84, 0.26  # in pixels, and half a box's height in rows


def program_graph(program: Any) -> Figure:
    """The operations of a program and what each reads. For a compiled model, each box also says where it is computed.

    Args:
        program: A RASP program or a compiled model. A model from Tracr shows no selectors, as it does not keep them.

    Example:
        >>> si.views.program_graph(si.rasp.sort()).save("program.html").name
        'program.html'
    """
    if isinstance(program, RASPExpr):
        steps = walk([program])
        operations = operations_of(steps, names := Names(steps))
        output = names[program]
    elif compiled := compiled_behind(program):
        operations, output = list(compiled.operations), compiled.output
    else:
        raise TypeError(
            f"expected a RASP program such as rasp.sort(), or a compiled model, but got {type(program).__name__}."
        )
    colours, shown = operation_colours(operations), _without_helpers(operations, output)
    rows = _rows(shown)
    edges = {
        edge
        for each in shown
        for source in each.inputs
        for edge in itertools.pairwise(
            [*((source, row) for row in range(rows[source], rows[each.name])), (each.name, rows[each.name])]
        )
    }
    across = _across([(each.name, rows[each.name]) for each in shown], sorted(edges))
    subtitle = "Selectors are grey, and the output has a thick border."
    figure = new_figure(f"The program {output}", subtitle=subtitle, height=130 + _ROW_HEIGHT * (max(rows.values()) + 1))
    figure.add_traces([_edge(*edge, across, rows, colours[edge[0][0]]) for edge in sorted(edges)])
    boxes = [
        _box(each, across[each.name, rows[each.name]], rows[each.name], colours[each.name], output) for each in shown
    ]
    figure.update_xaxes(visible=False, range=[0, 1]).update_yaxes(visible=False, range=[max(rows.values()) + 0.5, -0.5])
    return figure.update_layout(annotations=boxes, showlegend=False, margin={"l": 12, "r": 12, "b": 12})


def _without_helpers(operations: Sequence[Operation], output: str) -> list[Operation]:
    """The program's own operations. One that reads a helper reads what that helper does."""
    helpers = {each.name: each for each in operations if each.kind == "helper"}
    shown = []
    for each in operations:
        if each.name not in helpers:
            through = [helpers[name] for name in each.inputs if name in helpers]
            read = [*each.inputs, *(name for helper in through for name in helper.inputs)]
            shown.append(replace(each, inputs=tuple(name for name in dict.fromkeys(read) if name not in helpers)))
    needed = {output, *(name for each in shown for name in each.inputs)}
    return [each for each in shown if each.inputs or each.name in needed]


def _rows(operations: Sequence[Operation]) -> dict[str, int]:
    """Each operation is one row below the lowest of its inputs."""
    rows = dict.fromkeys((each.name for each in operations), 0)
    for _ in operations:
        previous = rows
        rows = {each.name: max((previous[name] + 1 for name in each.inputs), default=0) for each in operations}
        if rows == previous:
            return rows
    raise ValueError("the operations of this model read each other in a circle, so they are no program.")


def _across(boxes: list[Node], edges: list[tuple[Node, Node]]) -> dict[Node, float]:
    """Each node's place from left to right. Sweeps down and up put it near its neighbours, so that few edges cross."""
    nodes = list(dict.fromkeys([*boxes, *itertools.chain(*edges)]))
    rows = [[node for node in nodes if node[1] == row] for row in range(max(row for _, row in nodes) + 1)]
    above = {node: [start for start, end in edges if end == node] for node in nodes}
    below = {node: [end for start, end in edges if start == node] for node in nodes}
    across = dict.fromkeys(nodes, 0.5)
    for order, neighbours in [(rows, above), (rows[::-1], below)] * 3 + [(rows, above)]:
        for row in order:
            pull = {node: float(np.mean([across[other] for other in neighbours[node] or [node]])) for node in row}
            row.sort(key=pull.__getitem__)
            widths = np.array([1.0 if node in boxes else 0.35 for node in row])
            centres = (widths.cumsum() - widths / 2 - widths.sum() / 2) / max(widths.sum(), 4) + 0.5
            across.update(zip(row, centres.tolist(), strict=True))
    return across


def _edge(start: Node, end: Node, across: dict[Node, float], rows: dict[str, int], colour: str) -> go.Scatter:
    """An S-shaped line from one row to the next, with an arrowhead if it ends at a box."""
    arrives = rows[end[0]] == end[1]
    along = np.linspace(0, 1, 15)
    top, bottom = start[1] + _BOX, end[1] - _BOX - 0.08
    return go.Scatter(
        x=[*(across[start] + (across[end] - across[start]) * along**2 * (3 - 2 * along)), across[end]],
        y=[*(top + (bottom - top) * along), bottom if arrives else end[1] + _BOX],
        mode="lines+markers",
        line={"color": colour, "width": 1.5},
        marker={"symbol": "triangle-down", "size": [0] * 15 + [10 * arrives], "opacity": 1, "line": {"width": 0}},
        hoverinfo="skip",
    )


def _box(operation: Operation, x: float, row: int, colour: str, output: str) -> dict[str, Any]:
    details = [operation.kind.replace("_", " ")] if operation.inputs else ["input"]
    details += ["numerical"] * (operation.encoding == "numerical")
    parts = [f"head {operation.head}"] * (operation.head is not None) + ["MLP"] * bool(operation.neurons)
    if operation.layer is not None:
        details = [*details[operation.kind in ("attention", "mlp") :], f"layer {operation.layer} {' + '.join(parts)}"]
    return {
        "x": x,
        "y": row,
        "text": f'<b>{text(operation.name)}</b><br><span style="font-size:10px">{text(", ".join(details))}</span>',
        "hovertext": text(f"reads {', '.join(operation.inputs) or 'the input'}"),
        "showarrow": False,
        "bgcolor": "white",
        "bordercolor": colour,
        "borderwidth": 4 if operation.name == output else 1.5,
        "borderpad": 4,
    }
