"""The width study's figures, from its table of agents. Each length has its own panels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from sortinterp.papers.width.claims import Agents
from sortinterp.papers.width.design import ACCURATE, LONG_STEPS
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, add_line, new_figure, new_panels
from sortinterp.views.runs.sweeps import add_means, add_null, grid_axis, in_words

_X = "d_model"
_MEANS = "Mean over seeds, with its 95% interval"
_COUNTS = f"{_MEANS}. Numbers count the accurate agents"

Draw = Callable[[Figure, pd.DataFrame, str, dict[str, Any]], None]


def _pooled(runs: pd.DataFrame, subtitle: str) -> str:
    """The subtitle of a figure that draws short and long runs as one."""
    return f"{subtitle}. Short and long runs are pooled" if (runs.steps == LONG_STEPS).nunique() > 1 else subtitle


def _panels(runs: pd.DataFrame, title: str, subtitle: str, scores: Mapping[str, str], draw: Draw) -> Figure:
    """A row of panels for each of `scores`, which gives their axis titles, and a column for each length."""
    lengths = sorted(runs.length.unique())
    cells = [(score, length) for score in scores for length in lengths]
    figure, places = new_panels(
        title,
        [f"Length {length}" for _, length in cells],
        in_words(_X),
        [scores[score] if length == lengths[0] else "" for score, length in cells],
        subtitle=subtitle,
        columns=len(lengths),
        share_y=True,
    )
    for (score, length), place in zip(cells, places, strict=True):
        draw(figure, runs[runs.length == length], score, place)
    grid_axis(figure, runs[_X])
    return figure


def _accurate_only(runs: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    return runs.assign(**{name: runs[name].where(runs.accuracy >= ACCURATE) for name in columns})


def _by_duration(figure: Figure, runs: pd.DataFrame, score: str, **style: Any) -> None:
    for long, group in runs.groupby(runs.steps == LONG_STEPS):
        name, colour = ("Long runs", theme.BLUE) if long else ("Short runs", theme.ORANGE)
        add_means(figure, group, _X, score, name, colour=colour, **style)


def _accurate_and_all(figure: Figure, runs: pd.DataFrame, score: str, place: Mapping[str, Any]) -> None:
    add_means(figure, runs, _X, score, "All agents", within="steps", colour=theme.ORANGE, dash="dash", **place)
    add_means(figure, _accurate_only(runs, [score]), _X, score, "Accurate agents", within="steps", counts=True, **place)


def accuracy(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        _by_duration(figure, group, score, **place)
        add_null(figure, group, _X, "accuracy_null", "Baseline: a random swap", **place)

    return _panels(runs, "Figure 1. Accuracy against width", _MEANS, {"accuracy": "Accuracy"}, draw)


def perfect_share(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        _by_duration(figure, group, score, shares=True, **place)

    subtitle = "With Wilson's 95% interval"
    table, scores = runs.assign(perfect=runs.accuracy == 1), {"perfect": "Share of agents"}
    return _panels(table, "Agents that are right on every input", subtitle, scores, draw)


def _against_untrained(figure: Figure, runs: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
    _accurate_and_all(figure, runs, score, place)
    add_null(figure, runs, _X, f"{score}_null", "Baseline: untrained agents", **place)


def order(runs: pd.DataFrame) -> Figure:
    scores = {"order": in_words("order")}
    return _panels(runs, "Figure 2. Order against width", _pooled(runs, _COUNTS), scores, _against_untrained)


def vote_order(runs: pd.DataFrame) -> Figure:
    scores = {"vote_order": "Token pairs ranked in order"}
    return _panels(runs, "Order in attention and values together", _pooled(runs, _COUNTS), scores, _against_untrained)


def top_k(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        _accurate_and_all(figure, group, score, place)
        null, name = f"{score}_null", "Baseline: a random correct swap"
        add_null(figure, _accurate_only(group, [null]), _X, null, f"{name} (accurate)", colour=theme.BLUE, **place)
        add_null(figure, group, _X, null, f"{name} (all)", colour=theme.ORANGE, **place)

    scores = {"top1": "Top-1: at the largest gap", "top2": "Top-2: at one of the two largest"}
    return _panels(runs, "Figure 3. Where the chosen swap lies among the gaps", _pooled(runs, _COUNTS), scores, draw)


def top_k_above_null(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        _accurate_and_all(figure, group, score, place)
        add_null(figure, group.assign(zero=0), _X, "zero", "Baseline: a random correct swap", **place)

    excess = runs.assign(top1=runs.top1 - runs.top1_null, top2=runs.top2 - runs.top2_null)
    scores = {"top1": "Top-1 minus its baseline", "top2": "Top-2 minus its baseline"}
    return _panels(excess, "Top-k above its baseline", _pooled(runs, _COUNTS), scores, draw)


def top1_against_order(runs: pd.DataFrame) -> Figure:
    line, null = (Agents(runs).top1_against_order(name) for name in ("top1", "top1_null"))
    subtitle = _pooled(
        runs,
        f"One fit to all {len(runs)} agents, of every width and length: r² = {line.r2.value:.2f} "
        f"({line.r2.low:.2f} to {line.r2.high:.2f}), and {null.r2.value:.2f} for the baseline",
    )
    title = "Figure 4. Top-1 against order"
    figure = new_figure(title, in_words("order"), in_words("top1"), subtitle=subtitle, height=500)
    for index, (length, group) in enumerate(runs.groupby("length")):
        points = go.Scatter(x=group.order, y=group.top1, name=f"Length {length}", mode="markers")
        marker = {"color": theme.colour(index), "symbol": ("circle", "diamond")[index % 2], "opacity": 0.65}
        notes = [f"d_model {row.d_model}, seed {row.seed}, accuracy {row.accuracy:.4f}" for row in group.itertuples()]
        figure.add_trace(points.update(marker=marker, hovertext=notes))
    span = np.linspace(runs.order.min(), runs.order.max(), 30)
    band = line.band(span)
    name = "Fit, with its 95% band"
    add_line(figure, span, band.value, name, low=band.low, high=band.high, colour=theme.INK, markers=False)
    name = "Baseline: the fit for a random correct swap"
    add_line(figure, span, null.band(span).value, name, colour=theme.GREY, dash="dot", markers=False)
    return figure


def reversed_share(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        add_means(figure, group, _X, score, "Attention falls with the token", shares=True, **place)
        add_null(figure, group.assign(half=0.5), _X, "half", "Baseline: either direction alike", **place)

    table, scores = runs.assign(falls=runs.orientation < 0), {"falls": "Share of agents"}
    subtitle = _pooled(runs, "All agents, with Wilson's 95% interval")
    return _panels(table, "Agents that encode the order in reverse", subtitle, scores, draw)


def alterations(runs: pd.DataFrame, title: str, lines: Mapping[str, str], null: tuple[str, str]) -> Figure:
    """Accuracy under some causal tests, for the accurate agents. `lines` and `null` pair columns with their names."""

    def draw(figure: Figure, group: pd.DataFrame, _: str, place: dict[str, Any]) -> None:
        accurate = _accurate_only(group, [*lines, null[0]])
        for index, (column, name) in enumerate(lines.items()):
            style: dict[str, Any] = place | {"colour": theme.colour(index), "dash": theme.DASHES[index % 2]}
            add_means(figure, accurate, _X, column, name, within="steps", counts=index == 0, **style)
        add_null(figure, accurate, _X, *null, **place)

    return _panels(runs, title, _pooled(runs, _COUNTS), {"accuracy": "Accuracy when altered"}, draw)


def failure_modes(runs: pd.DataFrame) -> Figure:
    def draw(figure: Figure, group: pd.DataFrame, score: str, place: dict[str, Any]) -> None:
        add_means(figure, group, _X, score, "Agents", within="steps", counts=score != "looping", **place)
        if score == "largest_gap":
            add_null(figure, group, _X, "largest_gap_null", "Baseline: a random wrong swap", **place)

    scores = {
        "looping": "Inputs that end in a loop",
        "largest_gap": "Wrong swaps at the largest gap",
        "longest_loop": "States in the longest loop",
    }
    subtitle = _pooled(runs, f"{_MEANS}. Numbers count the agents that fail so")
    table = runs.assign(looping=1 - runs.sorted_share, longest_loop=runs.longest_loop.where(runs.n_loops > 0))
    return _panels(table, "How agents fail", subtitle, scores, draw)
