"""A sweep's table, cell by cell."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from sortinterp.sweeps.kinds import KINDS


def varied_settings(runs: pd.DataFrame) -> list[str]:
    """The settings that differ between the runs of a sweep, but for the seed and any that only follows another."""
    columns = list(runs.columns)
    kinds = KINDS.values() if "engine" in columns else ()
    if (kind := next((each for each in kinds if set(each.defaults) <= set(columns)), None)) is None:
        return []
    following = {name for name, other in kind.follows.items() if runs[name].equals(runs[other])}
    return [name for name in kind.defaults if name not in {"seed", *following} and runs[name].nunique(dropna=False) > 1]


def cell_means(runs: pd.DataFrame, scores: Sequence[str]) -> pd.DataFrame:
    """A row for each cell of the grid: its settings, its number of finished `runs`, and the mean of each score."""
    keys = varied_settings(runs) or ["d_model"]
    cells = runs.dropna(subset=list(scores), how="all").groupby(keys, dropna=False)
    return pd.concat([cells.size().rename("runs"), cells[list(scores)].mean()], axis=1).reset_index()
