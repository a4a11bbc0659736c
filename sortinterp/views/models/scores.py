"""Scores beside their baselines: as bars, or as lines against the length of the input."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from sortinterp.result import counted, percent
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import probe_table
from sortinterp.views.core.figures import Figure, add_line, new_figure, new_panels, words_alone
from sortinterp.views.core.heatmaps import pivot

if TYPE_CHECKING:
    from sortinterp.explanations.hypotheses import Hypothesis
    from sortinterp.probes.agents.scores import Scores
    from sortinterp.probes.sorter_scores import SorterScores
    from sortinterp.proofs.certificates import Certificate

_SHARES = """accuracy sorted_share order vote_order top1 top2 token_accuracy all_ascending contains_all_inputs
unique_accuracy unchanged agreement""".split()  # noqa: SIM905
_PARTS = ("target", "length", "layer", "head")
_LINES = {
    "accuracy": ("whole answers", theme.BLUE, "solid"),
    "token_accuracy": ("tokens", theme.ORANGE, "dash"),
    "token_accuracy_null": ("baseline for tokens: the best answer that ignores the input", theme.GREY, "dot"),
}
_MOST_TICKS = 8
_VERDICTS = {True: "Proved right", False: "A counterexample", None: "Not decided"}


def share_bars(figure: Figure, labels: Sequence[str], bars: ArrayLike, diamonds: ArrayLike, names: list[str]) -> Figure:
    """Add a bar and a diamond for each label, which may hold Plotly's tags. `names` are theirs in the legend."""
    shares, shared = pd.Series(bars, dtype=float), {"hovertemplate": "%{x:.2%}"}
    written = shares.map(percent, na_action="ignore").fillna("")
    y = [f"{label} <b>{share}</b>" for label, share in zip(labels, written, strict=True)]
    figure.add_bar(x=shares, y=y, orientation="h", name=names[0], marker_color=theme.faded(theme.SKY, 0.75), **shared)
    if pd.Series(diamonds, dtype=float).notna().any():
        marker = {"symbol": "diamond", "size": 13, "color": theme.VERMILION, "line": {"color": "white", "width": 1}}
        figure.add_scatter(x=diamonds, y=y, mode="markers", name=names[1], marker=marker, **shared)
    figure.update_xaxes(**theme.PERCENT_AXIS).update_yaxes(type="category", autorange="reversed", showgrid=False)
    return figure.update_layout(height=figure.layout.margin.t + 106 + 42 * len(y))


def _shares(title: str, subtitle: str, parts: Mapping[str, Mapping[Any, Any]]) -> Figure:
    """Bars for the shares among each part's numbers. A part's key starts its labels."""
    rows = [
        (theme.text(part + name), numbers[name], numbers.get(f"{name}_null", math.nan))
        for part, numbers in parts.items()
        for name in _SHARES
        if pd.notna(numbers.get(name))
    ]
    if not rows:
        raise ValueError(f"there is no share to draw. Keep one of: {', '.join(_SHARES)}.")
    labels, values, nulls = zip(*rows, strict=True)
    return share_bars(new_figure(title, "share", subtitle=subtitle), labels, values, nulls, ["this model", "baseline"])


def scores(result: Scores | SorterScores) -> Figure:
    return score_table(result.to_frame())


def score_table(table: pd.DataFrame) -> Figure:
    table = probe_table(table, "to_frame() of sortinterp.evaluate", [*_PARTS, "n_inputs", "metric", "value"])
    if table["head"].isna().any():  # an agent's own rows repeat those of its best-ordered head
        table = table[table["head"].isna()]
    wide = pivot(table, [*_PARTS, "n_inputs"], "metric", "value").reset_index()
    least, most = wide.n_inputs.min(), wide.n_inputs.max()
    inputs = counted(most, "input") if least == most else f"{least:,} to {most:,} inputs"
    if wide.length.nunique() > 1:
        return _by_length(wide.sort_values("length"), f"On {inputs} of each length.")
    rows = wide.to_dict("records")
    starts = ["".join(f"{part} {row[part]}, " for part in _PARTS if pd.notna(row[part])) for row in rows]
    return _shares("Scores", f"On {inputs}.", dict(zip(starts, rows, strict=True)))


def _by_length(table: pd.DataFrame, subtitle: str) -> Figure:
    targets = dict(list(table.groupby(table.target.fillna(""), sort=False)))
    figure, places = new_panels(
        "Accuracy by length", list(map(str, targets)), "items in the input", "share right", subtitle=subtitle
    )
    for rows, place in zip(targets.values(), places, strict=True):
        for column in table.columns.intersection(list(_LINES)):
            name, colour, dash = _LINES[column]
            add_line(figure, rows.length.astype(int), rows[column], name, colour=colour, dash=dash, **place)
    if table.length.nunique() <= _MOST_TICKS:
        figure.update_xaxes(tickvals=table.length.unique().tolist())
    return figure.update_yaxes(range=theme.SHARE_RANGE, tickformat=".0%")


def scores_of_inputs(table: pd.DataFrame) -> Figure:
    table = probe_table(table, "sortinterp.evaluate_inputs", ["correct"])
    means = table.select_dtypes(["number", "bool"]).mean().rename({"correct": "accuracy", "sorted": "sorted_share"})
    return _shares("Scores", f"The means over the table's {counted(len(table), 'row')}.", {"": means.to_dict()})


def hypothesis(result: Hypothesis) -> Figure:
    subtitle = f"On {counted(result.n_pairs, 'held-out pair')}. The baseline is an untrained model."
    return _shares(f"A hypothesis about layer {result.layer}'s {result.site}", subtitle, {"": vars(result)})


def certificate(result: Certificate) -> Figure:
    """The verdict, with a bar for what was proved. A search proves nothing, and a bar of 0% would read as a score."""
    title, words = _VERDICTS[result.holds], " ".join(repr(result).split())
    if (result.method == "bounds" and result.proved_share > 0) or result.completed == 1:
        name, share = "inputs proved right", result.proved_share
    elif result.holds is None and result.method in ("solver", "enumeration"):
        name, share = "proof done", result.completed
    else:
        return words_alone(title, words)
    return share_bars(new_figure(title, "share", subtitle=words), [name], [share], [], ["this model"])
