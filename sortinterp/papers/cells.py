"""Choosing the rows of a study's table by their settings, and reducing them to a value for each seed."""

from typing import Any

import pandas as pd

from sortinterp.papers.width.design import ACCURATE


def where(table: pd.DataFrame, **settings: Any) -> pd.DataFrame:
    """The rows with these values."""
    return table[(table[list(settings)] == pd.Series(settings, dtype=object)).all(axis=1)]


def accurate(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.accuracy >= ACCURATE]


def by_seed(table: pd.DataFrame, column: str, **settings: Any) -> pd.Series:
    """Each seed's mean of `column`, over the rows with these values."""
    return (where(table, **settings) if settings else table).groupby("seed")[column].mean()
