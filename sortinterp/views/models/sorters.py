"""Figures of one sorter: its benchmarks over training, its attention entropy, and its scores at low rank."""

import pandas as pd

from sortinterp.models.sorter import Sorter
from sortinterp.tasks.sequence import BENCHMARKS
from sortinterp.views.core import theme
from sortinterp.views.core.arguments import probe_table
from sortinterp.views.core.figures import Figure, add_line, new_figure

SHARE_RANGE = [-0.03, 1.03]
_ACCURACIES = ("accuracy", "sorted_share", "token_accuracy", "sequence_accuracy")


def benchmarks(sorter: Sorter, *, threshold: float = 0.9) -> Figure:
    """A sorter's four benchmarks over training, with the step from which each stays at `threshold` or above.

    Example:
        >>> sorter = si.train_sorter(si.sorter_config(length=3, vocab=3, n_layers=1), steps=20)
        >>> figure = si.views.benchmarks(sorter)
    """
    if not isinstance(sorter, Sorter):
        raise TypeError(f"this view draws a sorter's history, but got {type(sorter).__name__}. See train_sorter.")
    history, milestones = sorter.history, sorter.milestones(threshold=threshold).set_index("benchmark")
    level = milestones.threshold.iloc[0]
    subtitle = (
        f"On held-out inputs. A diamond marks the step from which a benchmark stays at {100 * level:g}% or above."
    )
    figure = new_figure("Benchmarks over training", "training step", "share", subtitle=subtitle)
    for index, name in enumerate(BENCHMARKS):
        words, colour = name.replace("_", " "), theme.colour(index)
        add_line(figure, history.step, history[name], words, colour=colour, markers=False)
        if pd.notna(step := milestones.stays_met[name]):
            marker = {"symbol": "diamond", "size": 11, "color": colour}
            figure.add_scatter(x=[step], y=[level], name=words, legendgroup=words, showlegend=False, marker=marker)
    figure.add_hline(level, line={"color": theme.GREY, "dash": "dot", "width": 1})
    return figure.update_yaxes(range=SHARE_RANGE)


def attention_entropy(table: pd.DataFrame) -> Figure:
    """A table from `attention_entropy`: each head's entropy, beside that of uniform attention.

    Example:
        >>> figure = si.views.attention_entropy(si.attention_entropy(si.reference_agent(length=4)))
    """
    table = probe_table(table, "sortinterp.attention_entropy", ["layer", "head", "entropy", "uniform_entropy"])
    subtitle = "Mean over inputs and output positions. Lower is more focused."
    figure = new_figure("Attention entropy", "layer", "entropy (nats)", subtitle=subtitle)
    for index, (head, rows) in enumerate(table.groupby("head")):
        figure.add_bar(x=rows.layer, y=rows.entropy, name=f"head {head}", marker_color=theme.colour(index))
    uniform = table.groupby("layer").uniform_entropy.mean()
    edges = [layer + side for layer in uniform.index for side in (-0.5, 0.5)]
    add_line(figure, edges, uniform.repeat(2), "uniform attention", colour=theme.GREY, dash="dot", markers=False)
    return figure.update_xaxes(tickvals=list(uniform.index), showgrid=False)


def low_rank(table: pd.DataFrame) -> Figure:
    """A table from `low_rank`: the model's accuracy against the rank that its weights are cut to.

    Example:
        >>> figure = si.views.low_rank(si.low_rank(si.reference_agent(length=4)))
    """
    table = probe_table(table, "sortinterp.low_rank", ["rank", "energy"])
    figure = new_figure("Accuracy at low rank", "rank of each weight matrix", "share")
    for index, name in enumerate(name for name in _ACCURACIES if name in table):
        add_line(figure, table["rank"], table[name], name.replace("_", " "), colour=theme.colour(index))
    add_line(
        figure,
        table["rank"],
        table.energy,
        "squared singular values kept",
        colour=theme.GREY,
        dash="dot",
        markers=False,
    )
    return figure.update_yaxes(range=SHARE_RANGE)
