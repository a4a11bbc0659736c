"""The picture of `ablate_heads`."""

import pandas as pd

from sortinterp.views.core.arguments import probe_table
from sortinterp.views.core.figures import Figure
from sortinterp.views.core.heatmaps import Grid, heatmap

_PANELS = {
    "accuracy_without": "Accuracy without the head",
    "accuracy_alone": "Accuracy with the head alone",
    "changed": "Choices that change without the head",
}
_NULLS = {"accuracy": "all heads", "accuracy_no_heads": "no heads"}


def ablate_heads(table: pd.DataFrame) -> Figure:
    """A table from `ablate_heads`: accuracy without each head and with it alone, by swap if the table is.

    Example:
        >>> figure = si.views.ablate_heads(si.ablate_heads(si.reference_agent(length=5), by_swap=True))
    """
    table = probe_table(table, "sortinterp.ablate_heads", ["layer", "head", *_PANELS, *_NULLS])
    if "swap" not in table:
        table = table.assign(swap="any")
    grids = []
    for column, title in _PANELS.items():
        heads = table.pivot_table(column, ["layer", "head"], "swap", dropna=False)
        rows = heads.set_axis([f"L{layer} H{head}" for layer, head in heads.index])
        if column != "changed":
            rows = pd.concat([rows, table.groupby("swap")[list(_NULLS)].mean().rename(columns=_NULLS).T])
        grids.append(
            Grid(rows, list(rows.columns), list(rows.index), "swap that the whole agent chooses", "head", title)
        )
    subtitle = "A head is removed by putting its mean output in its place."
    return heatmap("Head ablations", grids, "share of inputs", subtitle=subtitle, limits=(0, 1), columns=2)
