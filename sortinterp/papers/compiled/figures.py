"""The figures of the compiled-vs-trained study: many sorters, by the strength of their L1 penalty."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from sortinterp.papers.compiled.design import strength
from sortinterp.views.core import theme
from sortinterp.views.core.figures import Figure, add_line, new_figure, new_panels
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.theme import SHARE_RANGE
from sortinterp.views.models.llc import MEASURE, add_unreliable
from sortinterp.views.runs.sweeps import add_means

RESIDUAL = {"residual_size": "Mean absolute value", "sparsity": "Hoyer sparsity"}
_STEP_TICKS = [5, 15, 50, 150, 500, 1500]
_OVER_SEEDS = "Mean over seeds, with its 95% interval."
_STAGES = {"resid_pre": "embedding", "resid_mid": "attention {}", "resid_post": "MLP {}"}


def _by_strength(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, str, str]]:
    """The rows of each L1 strength, with its name and colour."""
    for index, l1 in enumerate(sorted(table.l1.unique())):
        yield table[table.l1 == l1], f"L1 {strength(l1)}", theme.colour(index)


def history_panels(history: pd.DataFrame, title: str, panels: Mapping[str, str], columns: int) -> Figure:
    """Columns of the history against the step. `panels` holds each column's words."""
    subtitle = "On held-out inputs. Lines are medians over seeds, and bands run from the lowest seed to the highest."
    figure, places = new_panels(
        title, list(panels.values()), "training step", subtitle=subtitle, columns=columns, panel_height=210
    )
    for column, place in zip(panels, places, strict=True):
        for rows, name, colour in _by_strength(history[history.step > 0]):
            seeds = rows.groupby("step")[column].agg(["median", "min", "max"])
            band: dict[str, Any] = {"low": seeds["min"], "high": seeds["max"], "markers": False}
            add_line(figure, seeds.index, seeds["median"], name, colour=colour, **band, **place)
        scale = {"type": "log", "dtick": 1} if column in ("loss", "residual_size") else {"range": SHARE_RANGE}
        figure.update_yaxes(**scale, **place)
    return figure.update_xaxes(type="log", tickvals=_STEP_TICKS)


def residual_stream(history: pd.DataFrame, compiled_sparsity: float) -> Figure:
    """The stream's size and sparsity over training, beside the compiled sort's sparsity."""
    figure, steps = history_panels(history, "The residual stream", RESIDUAL, 2), history.step[history.step > 0]
    style: dict[str, Any] = {"colour": theme.GREY, "dash": "dot", "markers": False, "row": 1, "col": 2}
    add_line(figure, [steps.min(), steps.max()], [compiled_sparsity] * 2, "The compiled sort", **style)
    return figure


def llc_panels(llc: pd.DataFrame) -> Figure:
    """The LLC over training, a panel for each strength and a line for each seed."""
    groups = list(_by_strength(llc))
    subtitle = "A line for each seed, through its reliable estimates. Each panel has its own scale."
    figure, places = new_panels(
        "The LLC over training",
        [name for _, name, _ in groups],
        "training step",
        MEASURE,
        subtitle=subtitle,
        columns=2,
        panel_height=210,
    )
    for (rows, name, colour), place in zip(groups, places, strict=True):
        for seed, run in rows.groupby("seed"):
            sound, notes = run.llc.where(run.reliable.astype(bool)), [f"seed {seed}"] * len(run)
            add_line(figure, run.step, sound, name, colour=colour, notes=notes, row=place["row"], col=place["col"])
        add_unreliable(figure, rows, "step", colour, **place)
    return figure.update_xaxes(type="log", tickvals=sorted(llc.step.unique())).update_yaxes(rangemode="tozero")


def means_by_strength(table: pd.DataFrame, x: str, y: str, title: str, x_words: str, y_words: str) -> Figure:
    """A share against a whole-number column, a line for each strength."""
    figure = new_figure(title, x_words, y_words, subtitle=_OVER_SEEDS)
    for rows, name, colour in _by_strength(table):
        add_means(figure, rows, x, y, name, colour=colour)
    return figure.update_xaxes(tickvals=sorted(table[x].unique())).update_yaxes(range=SHARE_RANGE)


def patching_panels(effects: Mapping[str, pd.DataFrame]) -> Figure:
    """Tables from `patch`, by the name of the corrupted input."""
    grids = []
    for name, table in effects.items():
        distinct = table[(table.site != "resid_pre") | (table.layer == 0)]  # a later resid_pre is a resid_post
        values = distinct.pivot(index=["layer", "site"], columns="position", values="value")
        stages = sorted(values.index, key=lambda stage: (stage[0], list(_STAGES).index(stage[1])))
        rows = [_STAGES[site].format(layer) for layer, site in stages]
        grids.append(Grid(values.loc[stages], list(values.columns), rows, "position", "", f"From {name}"))
    subtitle = "Each cell replaces the residual stream at one position, after one stage, in the run on sorted input."
    return heatmap("Activation patching", grids, "KL divergence", subtitle=subtitle, diverging=False, columns=2)


def lens_panels(lenses: Mapping[str, pd.DataFrame], title: str) -> Figure:
    """Tables from `logit_lens`, each of one input, by the input's name."""
    grids = []
    for name, table in lenses.items():
        stages = table.groupby(["layer", "site"], sort=False).size().index
        likeliest = table.loc[table.groupby(["layer", "site", "position"], sort=False).probability.idxmax()]
        values, cells = (likeliest[column].to_numpy().reshape(len(stages), -1) for column in ("probability", "output"))
        rows = [_STAGES[site].format(layer) for layer, site in stages]
        grids.append(Grid(values, range(values.shape[1]), rows, "position", "", name, cells))
    subtitle = "Each cell names the likeliest output, were the model to stop there."
    return heatmap(title, grids, "its probability", subtitle=subtitle, limits=(0, 1), columns=2)
