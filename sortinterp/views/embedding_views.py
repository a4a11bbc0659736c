"""A model's token and position embeddings, in two dimensions."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from sortinterp.probes.hooks import probed
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import label, position_label
from sortinterp.views.core.figures import Figure, new_panels


def embeddings(model: Any) -> Figure:
    """The token and the position embeddings, each on its first two principal components and joined in order.

    Example:
        >>> figure = si.views.embeddings(si.reference_agent(length=6))
    """
    subject = probed(model)
    adapter, weights = subject.adapter, subject.network.weights()
    groups = {"Tokens": (weights["embed.W_E"][list(adapter.token_ids)], [label(value) for value in adapter.vocab])}
    if "pos_embed.W_pos" in weights:  # rotary positions have no embedding
        positions = adapter.positions(len(adapter.prefix) + adapter.max_length)
        groups["Positions"] = (weights["pos_embed.W_pos"][: len(positions)], list(map(position_label, positions)))
    planes = [principal_plane(vectors.astype(np.float64)) for vectors, _ in groups.values()]
    figure, places = new_panels(
        "Embeddings",
        list(groups),
        [f"first component ({shares[0]:.0%} of variance)" for _, shares in planes],
        [f"second component ({shares[1]:.0%})" for _, shares in planes],
        subtitle="A line joins neighbours. Both axes of a panel have one scale.",
        panel_height=340,
    )
    for number, ((points, _), (_, labels), place) in enumerate(zip(planes, groups.values(), places, strict=True), 1):
        figure.add_trace(_path(points, labels), **place)
        figure.update_yaxes(scaleanchor="x" if number == 1 else f"x{number}", **place)
    return figure


def principal_plane(
    vectors: Float[np.ndarray, "item width"],
) -> tuple[Float[np.ndarray, "item 2"], Float[np.ndarray, " 2"]]:
    """Coordinates on the first two principal components, and the share of the variance that each holds."""
    left, sizes, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    missing = max(0, 2 - len(sizes))
    points, variances = np.pad(left * sizes, [(0, 0), (0, missing)])[:, :2], np.pad(sizes**2, (0, missing))
    points *= np.where(points[-1] < points[0], -1, 1)  # a component's sign is arbitrary: let the order run rightwards
    return points, variances[:2] / (variances.sum() or 1)


def _path(points: Float[np.ndarray, "item 2"], labels: list[str]) -> go.Scatter:
    return go.Scatter(
        x=points[:, 0],
        y=points[:, 1],
        text=[theme.text(each) for each in labels],
        mode="lines+markers+text" if len(labels) <= 64 else "markers",
        textposition="top center",
        line={"color": theme.faded(theme.GREY, 0.5), "width": 1},
        marker={"color": theme.BLUE, "size": 9},
        hovertemplate="%{text}<extra></extra>",
        cliponaxis=False,
        showlegend=False,
    )
